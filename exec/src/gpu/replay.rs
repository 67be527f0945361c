//! When a rank's runs are launched as one CUDA graph.
//!
//! A decode step is hundreds of short kernels, which the host cannot launch as fast as the GPU runs them. The first run at some
//! sizes is launched plainly, which also has cuBLAS and NCCL load what they need. A second one at those sizes is recorded.

use shardwright_cuda::Graph;
use shardwright_passes::{Lane, Program};

pub(super) enum Replay {
    /// Every run is launched plainly.
    Never,
    AfterNextRun,
    Due,
    /// With the bytes that a run takes from other ranks.
    Ready(Graph, u64),
}

impl Replay {
    /// Training patches its kernels at each step, and threads meet around each collective. A graph can do neither.
    pub(super) fn new(program: &Program, is_job: bool) -> Self {
        let has_one_stream = program.instructions().iter().all(|instruction| instruction.lane() == Lane::Main);
        let repeats = program.training().is_none() && program.stages().is_none();
        if repeats && has_one_stream && (is_job || program.ranks() == 1) { Self::AfterNextRun } else { Self::Never }
    }

    /// The launches have changed.
    pub(super) fn forget(&mut self) {
        if !matches!(self, Self::Never) {
            *self = Self::AfterNextRun;
        }
    }
}
