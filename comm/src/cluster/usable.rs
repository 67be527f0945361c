//! How much of a GPU's memory a process can really give to tensors.

use super::Cluster;

/// What is left of a GPU for the driver's context and cuBLAS's kernels; and with NCCL, which takes about 0.7 GB for each of
/// up to six communicators.
const RESERVE: u64 = 1 << 30;
const RESERVE_WITH_NCCL: u64 = 6 << 30;
/// The reserve is never more than one part in so many of the GPU.
const LARGEST_RESERVE: u64 = 8;
/// The driver keeps one part in so many of the datasheet's capacity for itself: an H100's 80 GiB show as 79.6.
const DRIVER_SHARE: u64 = 200;

/// The bytes for tensors on a GPU whose driver reports so many.
#[doc(hidden)]
pub fn usable_gpu_memory(reported: u64, uses_nccl: bool) -> u64 {
    let reserve = if uses_nccl { RESERVE_WITH_NCCL } else { RESERVE };
    reported - reserve.min(reported / LARGEST_RESERVE)
}

impl Cluster {
    /// The bytes of a GPU that its driver reports.
    #[doc(hidden)]
    pub fn reported_memory(&self) -> u64 {
        self.memory() - self.memory() / DRIVER_SHARE
    }

    /// The bytes of one device that are left once the driver and NCCL have theirs.
    #[doc(hidden)]
    pub fn usable_memory(&self) -> u64 {
        if self.is_cpu() {
            return self.memory();
        }
        usable_gpu_memory(self.reported_memory(), self.devices() > 1)
    }
}
