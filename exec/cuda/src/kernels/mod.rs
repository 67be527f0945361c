//! Our kernels' source, and the launches that carry out an instruction. It is all plain data: nothing here calls CUDA.
//!
//! Launches hold addresses and shapes, so they are made when a rank loads and whenever its run-time sizes change.
//! What changes with each step of training is [patched](Kernel::patch) into them.
//!
//! Sums are f32 whatever the tensors' types. No kernel adds with atomics, so a run always gives the same bits.

mod abi;
mod attention;
mod common;
mod dispatch;
mod experts;
mod fault;
mod fused;
mod fusion;
mod launch;
mod likeliest;
mod lookup;
mod matmul;
mod modules;
mod movement;
mod pointwise;
mod reduce;
mod rowwise;
mod spatial;
mod step;
mod tiling;
mod training;
mod trial;

use shardwright_ir::{DType, Error, HeldIndices, Shape, Size};

use self::abi::Field;
use self::common::Data;
use self::fault::Alarm;
pub use self::fault::{FAULT_BYTES, fault};
use self::fusion::Fusable;
pub use self::launch::{Address, Gemm, Kernel, Launch, Matrix};
use self::modules::Entry;
pub use self::modules::{Module, OPTIONS};
use self::step::Patch;
pub use self::step::{Rule, Step};
pub use self::tiling::Tiling;
pub use self::trial::{Compared, Trial};

/// The bytes of a rank's workspace. Copies, casts and sums do not use it, so they may run on another stream.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// The start of the workspace is for the parts of a reduction, and the rest for the kernel that comes before one.
const PARTS_BYTES: usize = 1 << 20;
/// The threads of a block, except on tensor cores.
const THREADS: usize = 256;
/// Enough blocks to fill any GPU many times over. Kernels loop where there is more to do.
const MOST_BLOCKS: usize = 1 << 16;
/// Work is cut finer until it makes so many blocks.
const ENOUGH_BLOCKS: usize = 512;

/// A rank's shard of a tensor, at this run's sizes. It lies row-major.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Its first byte.
    pub address: Address,
    /// The type of its elements.
    pub dtype: DType,
    /// Its own shape.
    pub shape: Shape,
    /// The indices that it holds of each dim.
    pub held: Vec<HeldIndices>,
    /// The shape of the whole tensor.
    pub whole: Shape,
    /// The size of the whole tensor's dim 0, if it has one.
    pub leading: Option<Size>,
}

impl Operand {
    /// A tensor that is not split.
    fn unsplit(address: Address, dtype: DType, shape: &[usize]) -> Self {
        let held = vec![HeldIndices::default(); shape.len()];
        let shape = Shape::from_slice(shape);
        Self { address, dtype, shape: shape.clone(), held, whole: shape, leading: None }
    }

    fn data(&self) -> Data {
        Data::new(self.address, self.dtype)
    }

    fn elements(&self) -> usize {
        self.elements_from(0)
    }

    /// The elements of all dims from this one on.
    fn elements_from(&self, dim: usize) -> usize {
        self.shape[dim..].iter().product()
    }

    /// The length of its last dim.
    fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }
}

/// Launches for one stream, in the making.
#[derive(Debug)]
pub struct Script {
    workspace: Address,
    alarm: Alarm,
    /// The graph's node that is being written, which dropout masks depend on.
    node: usize,
    launches: Vec<Launch>,
    /// The kernels for tensor cores that it may use.
    tilings: Vec<Tiling>,
    /// What could be fused of the launches that were taken last, and of those since.
    previous: Option<Fusable>,
    latest: Option<Fusable>,
}

impl Script {
    /// For a rank with [`WORKSPACE_BYTES`] of any contents, and [`FAULT_BYTES`] that are zero before a run. Both
    /// addresses are multiples of 256.
    pub fn new(workspace: Address, fault: Address) -> Self {
        Self {
            workspace,
            alarm: Alarm { record: fault, instruction: 0 },
            node: 0,
            launches: Vec::new(),
            tilings: Vec::new(),
            previous: None,
            latest: None,
        }
    }

    /// Lets attention use the kernels of these tilings, which have [passed their trial](crate::trusts).
    #[must_use]
    pub fn with_tilings(self, tilings: &[Tiling]) -> Self {
        Self { tilings: tilings.to_vec(), ..self }
    }

    /// Takes out the launches so far.
    pub fn take(&mut self) -> Vec<Launch> {
        self.previous = self.latest.take().filter(|_| self.launches.len() == 1);
        std::mem::take(&mut self.launches)
    }

    /// Adds a kernel, unless it has no blocks.
    fn launch<A: Field>(&mut self, entry: Entry<A>, blocks: usize, argument: A) {
        self.launch_patched(entry, [blocks, 1], argument, Patch::None);
    }

    /// Adds a kernel with a thread for each item.
    fn each<A: Field>(&mut self, entry: Entry<A>, items: usize, argument: A) {
        self.launch(entry, items.div_ceil(THREADS), argument);
    }

    fn launch_patched<A: Field>(&mut self, entry: Entry<A>, [blocks, parts]: [usize; 2], argument: A, patch: Patch) {
        if blocks > 0 {
            let mut arguments = vec![0; size_of::<A>().div_ceil(8)];
            argument.put(bytemuck::cast_slice_mut(&mut arguments));
            let (grid, block) =
                ([blocks.min(MOST_BLOCKS) as u32, parts as u32, 1], [entry.module.threads() as u32, 1, 1]);
            let Entry { module, name, .. } = entry;
            self.launches.push(Launch::Kernel(Kernel { module, name, grid, block, arguments, patch }));
        }
    }

    /// The part of the workspace that reductions leave alone, and its bytes.
    fn room(&self) -> (Address, usize) {
        (self.workspace + PARTS_BYTES as Address, WORKSPACE_BYTES - PARTS_BYTES)
    }
}

fn no_kernel(what: &dyn std::fmt::Debug) -> Error {
    Error::new(format!("there is no CUDA kernel for {what:?}"))
}
