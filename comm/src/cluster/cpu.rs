//! Clusters whose ranks are threads of one process, with a core each.

use shardwright_base::units::Quantity;
use shardwright_ir::Error;

use super::{Cluster, Cpu, Device, Link, Processor, check_count};

/// What a calibration measures on one machine. Rates are per second, and for one core unless named total.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CpuMeasurements {
    /// The number of ranks.
    pub ranks: usize,
    /// The bytes that each rank may use.
    pub memory_per_rank: u64,
    /// The FLOP/s of a large f32 matmul.
    pub matmul_flops: f64,
    /// The FLOP/s of kernels other than matmuls and attention.
    pub other_flops: f64,
    /// The bytes a second that one core streams from memory while the others are idle.
    pub memory_bandwidth: f64,
    /// The bytes a second that all cores stream together. Busy ranks share it.
    pub total_memory_bandwidth: f64,
    /// The bytes a second that a core reads plus writes in data that its cache holds, as it does activations.
    pub cache_bandwidth: f64,
    /// The seconds of a kernel that has no work.
    pub launch_seconds: f64,
    /// The seconds of a collective that has no data. With one rank it may be left at zero.
    pub collective_seconds: f64,
    /// The bytes a second that a rank takes from the others: an all-reduce of `b` bytes over `n` ranks lasts
    /// `collective_seconds + 2 (n - 1) / n * b / link_bandwidth`. With one rank it may be left at zero.
    pub link_bandwidth: f64,
}

const ORDINARY_CORE: Cpu = Cpu {
    matmul_flops: 80e9,
    other_flops: 10e9,
    attention_efficiency: 0.5,
    memory_bandwidth: 15e9,
    total_memory_bandwidth: None,
    cache_bandwidth: 40e9,
    launch: 0.15e-6,
};

const SHARED_MEMORY: Link = Link {
    bandwidth: 10e9,
    efficiency: 1.0,
    pair_efficiency: 1.0,
    latency: 1e-6,
    hop_latency: 0.0,
    ramp: 0.0,
    in_switch_efficiency: 0.0,
    in_switch_latency: 0.0,
};

impl Cluster {
    /// `ranks` threads of one process, each on an ordinary server core: 80 GFLOP/s in a matmul and 15 GB/s from memory.
    ///
    /// # Errors
    /// If there are no ranks or too many, or they have no memory.
    pub fn cpu(ranks: usize, memory_per_rank: u64) -> Result<Self, Error> {
        if memory_per_rank == 0 {
            return Err(Error::new("a rank needs some memory").with_help("give each rank a size such as `4 GiB`"));
        }
        let device = Device { name: "CPU".into(), memory: memory_per_rank, processor: Processor::Cpu(ORDINARY_CORE) };
        Ok(Self { devices: check_count(ranks)?, devices_per_node: ranks, device, link: SHARED_MEMORY, network: None })
    }

    /// Like [`Cluster::cpu`], with measured rates. They are kept to four digits, more than any timing is good for.
    ///
    /// # Errors
    /// If a measurement is missing, negative or not finite; the error names it.
    pub fn measured_cpu(measured: &CpuMeasurements) -> Result<Self, Error> {
        let take = |name: &str, value: f64, quantity: Quantity| {
            let rounded = format!("{value:.3e}").parse().unwrap_or(value);
            quantity.check(rounded).map_err(|error| error.within(format!("the measured `{name}`")))
        };
        let mut cluster = Self::cpu(measured.ranks, measured.memory_per_rank)?;
        let total = take("total_memory_bandwidth", measured.total_memory_bandwidth, Quantity::Bandwidth)?;
        cluster.device.processor = Processor::Cpu(Cpu {
            matmul_flops: take("matmul_flops", measured.matmul_flops, Quantity::Flops)?,
            other_flops: take("other_flops", measured.other_flops, Quantity::Flops)?,
            memory_bandwidth: take("memory_bandwidth", measured.memory_bandwidth, Quantity::Bandwidth)?,
            total_memory_bandwidth: Some(total),
            cache_bandwidth: take("cache_bandwidth", measured.cache_bandwidth, Quantity::Bandwidth)?,
            launch: take("launch_seconds", measured.launch_seconds, Quantity::Seconds)?,
            ..ORDINARY_CORE
        });
        if measured.ranks > 1 || measured.link_bandwidth != 0.0 {
            cluster.link.bandwidth = take("link_bandwidth", measured.link_bandwidth, Quantity::Bandwidth)?;
            cluster.link.latency = take("collective_seconds", measured.collective_seconds, Quantity::Seconds)?;
        }
        Ok(cluster)
    }
}
