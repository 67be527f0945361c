//! The time of a kernel: a launch, then a roofline.

use shardwright_ir::{DType, Quantization};

use super::{KernelKinds, ramped};
use crate::Cluster;
use crate::cluster::{Cpu, Gpu, Processor};

/// Tensor cores work on whole tiles of m, n and k, so a matmul pays for the padding.
const TILE: [u64; 3] = [64, 64, 16];

/// The work of one kernel on one device.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Kernel {
    /// The type that it computes in.
    pub dtype: DType,
    /// Floating-point operations; a multiply-add is two.
    pub flops: f64,
    /// Bytes read plus bytes written.
    pub bytes: f64,
    /// The part of `bytes` that is weights or KV cache, which no CPU cache holds.
    pub streamed_bytes: f64,
    /// Batch, m, n and k of the local shard, if it is a matmul.
    pub matmul: Option<[u64; 4]>,
    /// Whether it runs on the matrix units without being a plain matmul, as attention does.
    pub matrix_units: bool,
    /// Whether it is part of a training step, in which a GPU sustains less than it reaches on a lone kernel.
    pub training: bool,
    /// What it costs a CPU in place of `flops`, as operations of a plain matmul, where a CPU has a method of its own.
    pub cpu_flops: Option<f64>,
    /// In a mixture of experts, the part of `bytes` that is moved before, between and after the grouped matmuls.
    #[doc(hidden)]
    pub routed_bytes: f64,
    /// The storage of its weight, if it multiplies in FP8 on a GPU that can.
    #[doc(hidden)]
    pub fp8: Option<Quantization>,
}

impl Kernel {
    /// A kernel that streams no weights and uses no matrix units. Set the other fields for one that does.
    pub const fn new(dtype: DType, flops: f64, bytes: f64) -> Self {
        Self {
            dtype,
            flops,
            bytes,
            streamed_bytes: 0.0,
            matmul: None,
            matrix_units: false,
            training: false,
            cpu_flops: None,
            routed_bytes: 0.0,
            fp8: None,
        }
    }

    /// The operations that are carried out when m, n and k are rounded up to `tile`.
    fn padded_flops(&self, tile: [u64; 3]) -> f64 {
        let pad = |size: u64, tile: u64| size.div_ceil(tile) as f64 * tile as f64;
        let padded =
            |[batch, m, n, k]: [u64; 4]| 2.0 * batch as f64 * pad(m, tile[0]) * pad(n, tile[1]) * pad(k, tile[2]);
        self.flops.max(self.matmul.map_or(0.0, padded))
    }

    /// Its FLOP/s, given those of a plain matmul, the share of them that attention reaches, and those of other kernels.
    fn rate(&self, matmul: f64, attention_efficiency: f64, other: f64) -> f64 {
        match (self.matmul, self.matrix_units) {
            (Some(_), _) => matmul,
            (None, true) => matmul * attention_efficiency,
            (None, false) => other,
        }
    }
}

impl Cluster {
    /// The seconds that a kernel takes on one device, while all the others are busy too.
    pub fn kernel_seconds(&self, kernel: &Kernel) -> f64 {
        self.kernel_seconds_under(kernel, &KernelKinds::fitted())
    }

    /// The same under other constants, for the fit.
    #[doc(hidden)]
    pub fn kernel_seconds_under(&self, kernel: &Kernel, kinds: &KernelKinds) -> f64 {
        match &self.device.processor {
            Processor::Gpu(gpu) => on_gpu(gpu, kernel, kinds),
            Processor::Cpu(cpu) => on_cpu(cpu, self.devices, kernel),
        }
    }
}

/// Forward and backward, FlashAttention takes 7 products of a tile. Ours takes up to 10, so that it adds nothing with atomics.
const NATIVE_ATTENTION_IN_TRAINING: f64 = 7.0 / 10.0;

fn on_gpu(gpu: &Gpu, kernel: &Kernel, kinds: &KernelKinds) -> f64 {
    // An f32 matmul stays off the tensor cores, as it does in PyTorch unless TF32 is switched on.
    let (peak, flops) = match kernel.dtype {
        DType::Bf16 | DType::F16 => (gpu.matmul_flops, kernel.padded_flops(TILE)),
        _ => (gpu.f32_flops, kernel.padded_flops([1; 3])),
    };
    let [matmul, attention, traffic] =
        if kernel.training { [gpu.training_matmul, gpu.training_attention, gpu.training_memory] } else { [1.0; 3] };
    let efficiency = match gpu.native_attention {
        Some(own) if kernel.training => own * NATIVE_ATTENTION_IN_TRAINING,
        own => own.unwrap_or(gpu.attention_efficiency),
    };
    let rate = kernel.rate(peak, efficiency, gpu.f32_flops) * kernel.rate(1.0, attention, 1.0);
    let mut compute = flops / (gpu.compute_efficiency * rate * if kernel.matmul.is_some() { matmul } else { 1.0 });
    let bandwidth = gpu.memory_bandwidth * gpu.memory_efficiency * traffic;
    let memory = (kernel.bytes - kernel.routed_bytes).max(0.0) / bandwidth;

    let mut routed_bytes = kernel.routed_bytes;
    if let Some(stored) = kernel.fp8.filter(|_| gpu.has_fp8 && kernel.matmul.is_some()) {
        compute /= kinds.fp8_speedup;
        // With no blocks to scale, the experts' tokens are rounded once, and then moved in 8 bits.
        routed_bytes /= if stored.block == [1, 1] { 2.0 } else { 1.0 };
    }
    // The kernels that run before and after it, and so overlap with nothing.
    let mut around = 0.0;
    if routed_bytes > 0.0 {
        compute /= kinds.grouped_compute;
        around = kinds.grouped_launches * gpu.launch + routed_bytes / (bandwidth * kinds.grouped_traffic);
    }
    // A small matmul has too few tiles to fill the GPU, and a middling one ends on a part-filled wave.
    gpu.launch + around + roofline(ramped(compute, gpu.launch, gpu.ramp), memory)
}

fn on_cpu(cpu: &Cpu, ranks: usize, kernel: &Kernel) -> f64 {
    let compute = match kernel.cpu_flops {
        Some(flops) => flops / cpu.matmul_flops,
        None => kernel.padded_flops([1; 3]) / kernel.rate(cpu.matmul_flops, cpu.attention_efficiency, cpu.other_flops),
    };
    let bytes = kernel.bytes.max(0.0);
    let streamed = kernel.streamed_bytes.max(0.0).min(bytes);
    let share = cpu.total_memory_bandwidth.map_or(f64::INFINITY, |total| total / ranks as f64);
    // Every byte passes through the cache; a streamed one also waits for memory, if that is slower.
    let wait = (1.0 / cpu.memory_bandwidth.min(share) - 1.0 / cpu.cache_bandwidth).max(0.0);
    cpu.launch + roofline(compute, bytes / cpu.cache_bandwidth + streamed * wait)
}

/// The larger of two times, with the corner rounded: near the ridge, arithmetic and loads do not overlap perfectly.
fn roofline(compute: f64, memory: f64) -> f64 {
    let (compute, memory) = (compute * compute, memory * memory);
    (compute * compute + memory * memory).sqrt().sqrt()
}
