//! The program: one list of instructions for all ranks, over buffers at fixed offsets.

use std::fmt;

use shardwright_comm::Hop;
use shardwright_ir::{Collective, Layout, Mesh, Move, Op, RunTimeSize, Step, TensorType, ValueId};

use crate::Memory;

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
    /// Whether it holds weights or state, which are too large to stay in a cache.
    pub(crate) cold: bool,
}

/// What an instruction does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Action {
    /// Runs an op on the rank's own shards.
    Compute(Op),
    /// Changes the layout of the one input.
    #[non_exhaustive]
    Convert {
        /// The change.
        step: Step,
        /// Room to arrange the input as a piece for each peer, if it is not so already.
        pack: Option<usize>,
        /// Room to receive the peers' pieces, if they cannot land in place.
        unpack: Option<usize>,
    },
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
    pub inputs: Vec<usize>,
    /// What it writes. Only an update in place writes the bytes of an input, its first.
    pub output: usize,
}

impl Instruction {
    /// The collective that it is, if any.
    pub fn collective(&self) -> Option<Collective> {
        match self.action {
            Action::Convert { step: Step { kind: Move::Collective(kind), .. }, .. } => Some(kind),
            _ => None,
        }
    }

    /// Every buffer that must be alive while it runs.
    pub(crate) fn touches(&self) -> impl Iterator<Item = usize> {
        let staging = match self.action {
            Action::Convert { pack, unpack, .. } => [pack, unpack],
            Action::Compute(_) => [None, None],
        };
        self.inputs.iter().copied().chain([self.output]).chain(staging.into_iter().flatten())
    }
}

/// What every rank runs. Only [`Program::new`] makes one, so its plan has passed the [`check`](crate::check).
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
}

impl Program {
    /// The mesh that it runs on.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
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

    /// How many collectives of a kind one run makes.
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

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut defined = vec![None; self.buffers.len()];
        self.instructions.iter().for_each(|instruction| defined[instruction.output] = Some(instruction));
        for (index, (buffer, instruction)) in self.buffers.iter().zip(defined).enumerate() {
            let reads = |inputs: &[usize]| inputs.iter().map(|input| format!(" b{input}")).collect::<String>();
            let what = match (&buffer.source, instruction.map(|i| (&i.action, reads(&i.inputs)))) {
                (Some(Source::Input(name)), _) => format!("input {name}"),
                (Some(Source::Parameter(name)), _) => format!("parameter {name}"),
                (Some(Source::State), _) => "state".to_owned(),
                (_, Some((Action::Compute(op), reads))) => format!("{op}{reads}"),
                (_, Some((Action::Convert { step, .. }, reads))) => {
                    let axes: Vec<String> = step.axes.iter().map(|&axis| self.mesh.name(axis)).collect();
                    format!("{}[{}]{reads}", step.kind, axes.join(", "))
                }
                _ if buffer.owner != index => format!("view b{}", buffer.owner),
                _ => "staging".to_owned(),
            };
            writeln!(f, "b{index}: {} {} = {what}", buffer.ty, buffer.layout.text(&buffer.ty, &self.mesh))?;
        }
        self.outputs.iter().try_for_each(|(name, buffer)| writeln!(f, "output {name} = b{buffer}"))
    }
}
