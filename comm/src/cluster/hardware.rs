//! The parts of a cluster, in bytes, seconds and FLOPs. Rates are positive and finite; latencies may be zero.

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) memory: u64,
    pub(crate) processor: Processor,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Processor {
    Gpu(Gpu),
    Cpu(Cpu),
}

/// A GPU's datasheet, and how much of it kernels reach.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Gpu {
    /// Dense, in 16-bit types.
    pub(crate) matmul_flops: f64,
    pub(crate) f32_flops: f64,
    /// Whether its tensor cores multiply in FP8.
    pub(crate) has_fp8: bool,
    /// Whether they multiply in NVFP4 too.
    pub(crate) has_fp4: bool,
    pub(crate) memory_bandwidth: f64,
    pub(crate) compute_efficiency: f64,
    pub(crate) memory_efficiency: f64,
    /// The share of a matmul's rate that attention reaches.
    pub(crate) attention_efficiency: f64,
    /// Set if our own ranks' attention reaches another share. It then holds, until a target that has other kernels clears it.
    pub(crate) native_attention: Option<f64>,
    pub(crate) launch: f64,
    pub(crate) ramp: f64,
    /// The shares of a lone kernel's rate that a training step sustains: in matmuls, in attention, and in memory traffic.
    pub(crate) training_matmul: f64,
    pub(crate) training_attention: f64,
    pub(crate) training_memory: f64,
}

/// One core, by the rates that it really reaches.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cpu {
    pub(crate) matmul_flops: f64,
    pub(crate) other_flops: f64,
    pub(crate) attention_efficiency: f64,
    pub(crate) memory_bandwidth: f64,
    /// What all cores share; absent if only a core's own rate limits it.
    pub(crate) total_memory_bandwidth: Option<f64>,
    pub(crate) cache_bandwidth: f64,
    pub(crate) launch: f64,
}

/// What joins the devices of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Link {
    /// Of one device, in one direction.
    pub(crate) bandwidth: f64,
    pub(crate) efficiency: f64,
    /// Two ranks alone get fewer channels on NVLink, and meet less contention on PCIe.
    pub(crate) pair_efficiency: f64,
    /// The fixed cost of any collective.
    pub(crate) latency: f64,
    pub(crate) hop_latency: f64,
    pub(crate) ramp: f64,
    /// Zero if the switch cannot reduce.
    pub(crate) in_switch_efficiency: f64,
    pub(crate) in_switch_latency: f64,
}

/// What joins the nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Network {
    /// One device's share of its node's rate, in one direction.
    pub(crate) bandwidth: f64,
    pub(crate) efficiency: f64,
    pub(crate) hop_latency: f64,
    pub(crate) ramp: f64,
}
