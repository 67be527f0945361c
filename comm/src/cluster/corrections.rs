//! The same cluster at other rates: for a fit, for a slower engine, or as its user has measured it.

use super::{Cluster, Gpu, Processor, presets};

/// The constants of a GPU that are fitted to attention and to training runs, named as in a cluster file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrainingRates {
    /// The share of a matmul's rate that attention reaches.
    pub attention_efficiency: f64,
    /// The share of a lone matmul's rate that a training step sustains.
    pub training_matmul: f64,
    /// The same for attention.
    pub training_attention: f64,
    /// The same for memory traffic.
    pub training_memory: f64,
}

#[doc(hidden)]
impl Cluster {
    #[must_use]
    pub fn with_training_rates(&self, rates: TrainingRates) -> Self {
        self.with_gpu(|gpu| {
            gpu.attention_efficiency = rates.attention_efficiency;
            gpu.native_attention = None;

            gpu.training_matmul = rates.training_matmul;
            gpu.training_attention = rates.training_attention;
            gpu.training_memory = rates.training_memory;
        })
    }

    /// The cluster under any target but our own ranks.
    #[must_use]
    pub fn with_tuned_attention(&self) -> Self {
        self.with_gpu(|gpu| gpu.native_attention = None)
    }

    /// The cluster as eager PyTorch trains on it, with no fused elementwise ops.
    #[must_use]
    pub fn with_eager_kernels(&self) -> Self {
        self.with_gpu(|gpu| gpu.training_memory = gpu.training_memory.min(presets::eager_training_memory()))
    }

    /// Multiplies the rates of a GPU's kernels: those of a training step, or else all. None passes its peak.
    #[must_use]
    pub fn with_kernels_scaled(&self, factor: f64, in_training: bool) -> Self {
        self.with_gpu(|gpu| {
            let mut of_lone_kernels = [factor; 2];
            if in_training {
                // What a step would sustain beyond a lone kernel's rate goes to that rate.
                of_lone_kernels = [gpu.training_matmul, gpu.training_memory].map(|share| (share * factor).max(1.0));
                for share in [&mut gpu.training_matmul, &mut gpu.training_attention, &mut gpu.training_memory] {
                    *share = (*share * factor).min(1.0);
                }
            }
            gpu.compute_efficiency = (gpu.compute_efficiency * of_lone_kernels[0]).min(1.0);
            gpu.memory_efficiency = (gpu.memory_efficiency * of_lone_kernels[1]).min(1.0);
        })
    }

    /// Multiplies the rate and the latencies of the network, or else of the links within a node.
    #[must_use]
    pub fn with_fabric_scaled(&self, is_network: bool, rate: f64, latency: f64) -> Self {
        let mut cluster = self.clone();
        match cluster.network.as_mut().filter(|_| is_network) {
            Some(network) => {
                network.bandwidth *= rate;
                network.hop_latency *= latency;
            }
            None => {
                let link = &mut cluster.link;
                link.bandwidth *= rate;
                link.latency *= latency;
                link.hop_latency *= latency;
                link.in_switch_latency *= latency;
            }
        }
        cluster
    }

    fn with_gpu(&self, change: impl FnOnce(&mut Gpu)) -> Self {
        let mut cluster = self.clone();
        if let Processor::Gpu(gpu) = &mut cluster.device.processor {
            change(gpu);
        }
        cluster
    }
}
