//! The program: one list of instructions for all ranks, over buffers at fixed offsets.

use std::sync::Arc;

use shardwright_comm::Hop;
use shardwright_ir::{
    Axis, Collective, Layout, Mesh, Move, Op, Optimizer, RunTimeSize, Shard, Step, TensorType, Training, ValueId,
};
use smallvec::SmallVec;

use crate::Memory;
use crate::stages::{Channel, Stages};

/// Where a buffer's contents come from, when no instruction writes them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The rank's slice of this input, copied in at each run.
    Input(String),
    /// The rank's slice of this weight, read once.
    Parameter(String),
    /// Zeros at first, then whatever earlier runs wrote.
    State,
    /// The rank's slice of this weight in f32, read once. The optimizer updates it, and rounds it into the weight.
    Master(String),
    /// One of the optimizer's averages: zeros at first.
    Moment,
    /// A weight's gradient, which lasts until the update.
    Gradient,
}

impl Source {
    /// Whether the buffer has bytes of its own outside the arena.
    pub fn lasts(&self) -> bool {
        !matches!(self, Self::Input(_))
    }
}

/// A value in one layout, at an offset of a rank's memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Buffer {
    /// The type of the whole value.
    pub ty: TensorType,
    /// The part that each rank holds.
    pub layout: Layout,
    /// Its first byte. Every rank uses the same offsets, which leave room for the largest shard.
    pub offset: usize,
    /// What fills it, if no instruction does.
    pub source: Option<Source>,
    /// The buffer that owns its bytes: itself, unless it is a reshape or an update in place.
    pub(crate) owner: usize,
    /// Where it starts within its owner, which for a bucket of gradients holds several.
    pub(crate) within: usize,
    /// Whether it holds weights or state, which are too large to stay in a cache.
    pub(crate) cold: bool,
    /// Set for a block that has travelled round a ring.
    pub(crate) shift: Option<Shift>,
}

/// Each rank holds the part that the layout gives to the rank so many places before it on an axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shift {
    pub(crate) axis: Axis,
    pub(crate) places: usize,
}

impl Buffer {
    /// The elements that a rank has in it. For a block on its way round a ring, those are another rank's by the layout.
    #[doc(hidden)]
    pub fn shard(&self, mesh: &Mesh, rank: usize) -> Shard {
        let origin = |Shift { axis, places }| {
            mesh.moved(rank, axis, (mesh.coordinate(rank, axis) + axis.size() - places) % axis.size())
        };
        self.layout.shard(&self.ty, mesh, self.shift.map_or(rank, origin))
    }

    /// How many places round a ring its block has travelled.
    #[doc(hidden)]
    pub fn places_travelled(&self) -> usize {
        self.shift.map_or(0, |shift| shift.places)
    }
}

/// What an instruction does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Action {
    /// Runs an op on the rank's own shards.
    Compute(Op),
    /// One hop of ring attention. It reads the queries and a block of keys and values, and after the first hop the two outputs
    /// of the hop before. It writes the result over all blocks so far, and each query's log-sum-exp of their scores.
    #[doc(hidden)]
    #[non_exhaustive]
    AttendBlock {
        op: Op,
        /// The pairs of a query and a key that one head of one sequence has on the busiest rank.
        visible_pairs: f64,
    },
    /// Changes the layout of the one input. A permute along one axis passes a block of ring attention on.
    #[non_exhaustive]
    Convert {
        /// The change.
        step: Step,
        /// Room to arrange the input as a piece for each peer, if it is not so already.
        pack: Option<usize>,
        /// Room to receive the peers' pieces, if they cannot land in place.
        unpack: Option<usize>,
    },
    /// Writes the loss's own gradient, an f32 scalar: the loss scale over the step's count.
    Seed,
    /// Gives the gradients of some of an op's operands, from the result's gradient and then the `saved` tensors.
    ///
    /// Every element of every output is written, even where the inputs are empty. On a CPU all floating-point tensors
    /// are f32, except a matmul's saved right side.
    #[non_exhaustive]
    Backward {
        /// The forward op.
        op: Op,
        /// The types of its operands, and then of its result.
        types: Arc<[TensorType]>,
        /// Which of those each input after the first is.
        saved: SmallVec<[usize; 5]>,
        /// The operand that each output is the gradient of. There are at most three.
        wanted: SmallVec<[usize; 3]>,
        /// For an embedding, the row of the whole table whose gradient is zero.
        #[doc(hidden)]
        padding_row: Option<usize>,
        /// Set for one hop of ring attention, whose last saved tensor is the log-sum-exp.
        #[doc(hidden)]
        visible_pairs: Option<f64>,
    },
    /// Writes the sum of one or two inputs, element by element, in any floating-point types.
    Sum,
    /// Adds the one input to the output in place, in any floating-point types.
    #[non_exhaustive]
    Accumulate {
        /// Whether a step's first micro-batch overwrites the output instead.
        restart: bool,
    },
    /// Adds the squares of a gradient to an f32 scalar. Of the ranks that hold the same shard, only the first does.
    #[non_exhaustive]
    Square {
        /// Whether the scalar starts from zero.
        restart: bool,
        /// False for a stage's copy of a weight that an earlier stage counts. The input is then not read.
        #[doc(hidden)]
        is_counted: bool,
    },
    /// From a gradient and the sum of all gradients' squares, updates an f32 weight and then the optimizer's moments,
    /// in place. If that sum is not finite, they stay as they are.
    #[non_exhaustive]
    Update {
        /// The rule.
        optimizer: Optimizer,
        /// Whether one more output gets the weight, rounded to 16 bits. It does so even if nothing changed.
        copy: bool,
    },
    /// Waits for the background instructions that use its inputs, which live until then.
    Wait,
    /// Copies its inputs into the outbox for another pipeline stage, once there is room.
    #[doc(hidden)]
    Send(Channel),
    /// Waits for the next message from another pipeline stage, which fills its outputs.
    #[doc(hidden)]
    Receive(Channel),
    /// Writes the sum of its one input over the ranks at the same position of these pipeline stages.
    #[doc(hidden)]
    SumOverStages(Arc<[usize]>),
}

/// The part of a step that an instruction belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Part {
    /// The graph itself.
    Forward,
    /// Forward work that is done again for the backward pass.
    Recompute,
    /// The gradients, and their reduction.
    Backward,
    /// The gradients' norm, and the optimizer.
    Update,
}

/// The micro-batches of a step that an instruction runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum When {
    /// All of them.
    Always,
    /// The first.
    First,
    /// The last.
    Last,
}

impl When {
    /// Whether it runs on a micro-batch that is the step's first, or its last, or both or neither.
    pub fn includes(self, is_first: bool, is_last: bool) -> bool {
        match self {
            Self::Always => true,
            Self::First => is_first,
            Self::Last => is_last,
        }
    }

    /// The same for a step of so many micro-batches, whose only one is its first and its last too.
    #[doc(hidden)]
    pub fn among(self, micro_batches: usize) -> Self {
        if micro_batches == 1 { Self::Always } else { self }
    }

    /// How often it runs in so many micro-batches.
    pub fn times(self, micro_batches: usize) -> usize {
        if self == Self::Always { micro_batches } else { micro_batches.min(1) }
    }
}

/// One kernel or one change of layout. Buffers are indices into [`Program::buffers`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Instruction {
    /// The graph's value that it computes or converts.
    pub value: ValueId,
    /// What it does.
    pub action: Action,
    /// What it reads.
    pub inputs: SmallVec<[usize; 4]>,
    /// What it writes. Only an update in place writes the bytes of an input, its first.
    pub outputs: SmallVec<[usize; 2]>,
    /// Its part of the step.
    pub part: Part,
    /// The micro-batches that it runs on.
    pub when: When,
    /// Whether a GPU runs it on another stream, while the others go on until a [`Action::Wait`].
    pub background: bool,
}

/// A weight that a program trains, with its buffers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trained {
    /// Its name.
    pub name: String,
    /// The weight at its full precision: its master, if it has one.
    pub weight: usize,
    /// Its gradient after a step's last micro-batch, times the loss scale. Nothing is pending.
    pub gradient: usize,
    /// The optimizer's moments: for AdamW the mean, and then the mean square.
    pub moments: Vec<usize>,
}

/// What makes a program a training step. It runs once for each micro-batch, and its first output is that one's loss.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainingStep {
    /// The optimizer, and the number of micro-batches.
    pub training: Training,
    /// Whether gradients pass through f16, so that the loss must be scaled to keep them from vanishing.
    pub scales_loss: bool,
    /// The weights that the loss depends on.
    pub weights: Vec<Trained>,
    /// The f32 scalar that holds the sum of all gradients' squares, on every rank, after the last micro-batch.
    pub squares: usize,
    /// The first instruction after the forward pass.
    pub(crate) backward_start: usize,
    /// Always 1: the objective charges in full the time by which background work holds up the step.
    pub exposure: f64,
}

/// Where a GPU runs an instruction. Each stream runs its own in order.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Main,
    /// The gathers of weights, and the reductions of their gradients.
    Weights,
    /// The blocks of ring attention, which must not wait behind the next layer's weights.
    Ring,
}

impl Lane {
    pub const COUNT: usize = 3;
}

impl Instruction {
    /// The stream that a GPU runs it on.
    #[doc(hidden)]
    pub fn lane(&self) -> Lane {
        match &self.action {
            _ if !self.background => Lane::Main,
            Action::Convert { step, .. } if self.collective() == Some(Collective::Permute) && step.axes.len() == 1 => {
                Lane::Ring
            }
            _ => Lane::Weights,
        }
    }

    /// The collective that it is, if any.
    pub fn collective(&self) -> Option<Collective> {
        match self.action {
            Action::Convert { step: Step { kind: Move::Collective(kind), .. }, .. } => Some(kind),
            _ => None,
        }
    }

    /// Whether it is a collective, or moves anything between pipeline stages.
    #[doc(hidden)]
    pub fn communicates(&self) -> bool {
        self.collective().is_some() || self.is_between_stages()
    }

    #[doc(hidden)]
    pub fn is_between_stages(&self) -> bool {
        matches!(self.action, Action::Send(_) | Action::Receive(_) | Action::SumOverStages(_))
    }

    /// Every buffer that must be alive while it runs.
    pub(crate) fn touches(&self) -> impl Iterator<Item = usize> {
        let staging = match self.action {
            Action::Convert { pack, unpack, .. } => [pack, unpack],
            _ => [None, None],
        };
        self.inputs.iter().chain(&self.outputs).copied().chain(staging.into_iter().flatten())
    }
}

/// What every rank runs. Only [`Program::new`] makes one, so its plan has passed the [`check`](crate::check).
///
/// That of a pipeline lists the instructions and the buffers of one stage after another. A rank runs only its own stage's.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) mesh: Mesh,
    pub(crate) sizes: Vec<RunTimeSize>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) inputs: Vec<(String, TensorType)>,
    pub(crate) outputs: Vec<(String, usize)>,
    pub(crate) memory: Memory,
    pub(crate) for_cpu: bool,
    pub(crate) step: Option<TrainingStep>,
    pub(crate) stages: Option<Stages>,
}

impl Program {
    /// The mesh that it runs on. Each pipeline stage has one like it.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// Gives the axes other names. A mesh of another shape or device order is ignored.
    #[doc(hidden)]
    pub fn rename_axes(&mut self, mesh: &Mesh) {
        let has_same_devices = || (0..mesh.ranks()).all(|rank| mesh.device(rank) == self.mesh.device(rank));
        if mesh.axes().eq(self.mesh.axes()) && has_same_devices() {
            self.mesh = mesh.clone();
        }
    }

    /// The run-time sizes.
    pub fn sizes(&self) -> &[RunTimeSize] {
        &self.sizes
    }

    /// The buffers.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// The instructions, in order.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// The name and type of each input.
    pub fn inputs(&self) -> &[(String, TensorType)] {
        &self.inputs
    }

    /// The name and buffer of each output.
    pub fn outputs(&self) -> &[(String, usize)] {
        &self.outputs
    }

    /// The memory of the fullest rank.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// Whether it was made for CPU ranks, whose kernels compute in f32.
    pub fn is_for_cpu(&self) -> bool {
        self.for_cpu
    }

    /// Set if it trains.
    pub fn training(&self) -> Option<&TrainingStep> {
        self.step.as_ref()
    }

    /// How many collectives of a kind one run makes. In training, those of one micro-batch and those made once a step.
    pub fn count(&self, kind: Collective) -> usize {
        self.instructions.iter().filter(|instruction| instruction.collective() == Some(kind)).count()
    }

    /// The change of layout that an instruction makes, if it makes one.
    pub fn hop<'a>(&'a self, instruction: &'a Instruction) -> Option<Hop<'a>> {
        let Action::Convert { step, .. } = &instruction.action else { return None };
        let input = &self.buffers[instruction.inputs[0]];
        Some(Hop::new(&input.ty, &input.layout, step))
    }
}
