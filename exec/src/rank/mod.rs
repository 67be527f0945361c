//! One rank: its memory, and the program resolved to its own shards.

mod carve;
mod task;

use std::ops::Range;

use memmap2::MmapMut;
use shardwright_ir::{DType, Error, Layout, Mesh, Shape, Tensor, Weights};
use shardwright_passes::{Program, Source};

use self::task::Task;
use crate::communicator::Communicator;
use crate::copy::{Extent, Transfer};
use crate::cpu::{Cpu, Key, Rule, Scratch, View};
use crate::load;

/// This rank's shard of a buffer.
struct Slot {
    offset: usize,
    dtype: DType,
    extent: Extent,
    /// The local shape at the current run-time sizes, and its bytes.
    shape: Shape,
    length: usize,
}

impl Slot {
    fn resize(&mut self, sizes: &[usize]) {
        self.shape = self.extent.shape(sizes);
        self.length = self.shape.iter().product::<usize>() * self.dtype.bytes();
    }

    fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.length
    }

    fn view<'a>(&'a self, bytes: &'a [u8], sizes: &'a [usize]) -> View<'a> {
        View { bytes, dtype: self.dtype, shape: &self.shape, extent: &self.extent, sizes }
    }
}

/// What a rank must know of the training step, to run one of its micro-batches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    /// The number of micro-batches before this one.
    pub(crate) index: usize,
    pub(crate) is_last: bool,
    /// The loss's own gradient.
    pub(crate) seed: f32,
    /// What the step's dropout masks are drawn from.
    pub(crate) key: Key,
    pub(crate) rule: Rule,
}

/// A buffer that is copied from an input, or into an output.
struct Port {
    tensor: usize,
    slot: usize,
    transfer: Transfer,
}

pub(crate) struct Rank {
    memory: MmapMut,
    slots: Vec<Slot>,
    tasks: Vec<Task>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    sizes: Vec<usize>,
    turn: Option<Turn>,
    /// Each run-time size, summed over the step's earlier micro-batches.
    earlier: Vec<usize>,
    pub(crate) cpu: Cpu,
    scratch: Box<Scratch>,
    peers: Box<dyn Communicator + Send>,
    /// The bytes taken from other ranks in the last run.
    pub(crate) received: u64,
}

impl Rank {
    /// Maps the rank's memory, and reads its slices of the weights and of any moments.
    pub(crate) fn load(
        program: &Program,
        rank: usize,
        weights: &dyn Weights,
        moments: &[&dyn Weights],
        peers: Box<dyn Communicator + Send>,
    ) -> Result<Self, Error> {
        let (mesh, peak) = (program.mesh(), program.memory().peak);
        let mut memory = MmapMut::map_anon(usize::try_from(peak).unwrap_or(usize::MAX).max(1)).map_err(|error| {
            Error::new(format!("cannot allocate {peak} bytes: {error}")).with_help("plan under a smaller memory budget")
        })?;
        // Huge pages spare the weights' stream a page walk every 4 KiB. Without them it is only slower.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);

        let (mut slots, mut inputs) = (Vec::new(), Vec::new());
        let whole = |ty| Layout::replicated().shard(ty, mesh, rank);
        for (index, buffer) in program.buffers().iter().enumerate() {
            let shard = buffer.layout.shard(&buffer.ty, mesh, rank);
            let (dtype, extent) = (buffer.ty.dtype(), Extent::new(&buffer.ty, &shard));
            let mut slot = Slot { offset: buffer.offset, dtype, extent, shape: Shape::new(), length: 0 };
            slot.resize(&[]);
            match &buffer.source {
                Some(Source::Parameter(name) | Source::Master(name)) => {
                    load::read(weights, name, (&buffer.ty, &buffer.layout), (mesh, rank), &mut memory[slot.bytes()])?;
                }
                Some(Source::Input(name)) => {
                    let tensor = program.inputs().iter().position(|input| input.0 == *name);
                    let transfer = Transfer::new(&buffer.ty, &whole(&buffer.ty), &shard);
                    inputs.extend(tensor.map(|tensor| Port { tensor, slot: index, transfer }));
                }
                _ => {}
            }
            slots.push(slot);
        }
        for trained in program.training().iter().flat_map(|step| &step.weights) {
            for (&source, &index) in moments.iter().zip(&trained.moments) {
                let (buffer, out) = (&program.buffers()[index], &mut memory[slots[index].bytes()]);
                load::read(source, &trained.name, (&buffer.ty, &buffer.layout), (mesh, rank), out)?;
            }
        }
        // Of the ranks that hold the same part of an output, the first supplies it.
        let output = |(tensor, &(_, slot)): (usize, &(String, usize))| {
            let buffer = &program.buffers()[slot];
            let transfer = Transfer::new(&buffer.ty, &buffer.layout.shard(&buffer.ty, mesh, rank), &whole(&buffer.ty));
            is_first_holder(&buffer.layout, mesh, rank).then_some(Port { tensor, slot, transfer })
        };
        let mut loaded = Self {
            outputs: program.outputs().iter().enumerate().filter_map(output).collect(),
            tasks: program.instructions().iter().map(|i| Task::new(program, i, rank)).collect::<Result<_, _>>()?,
            sizes: program.sizes().iter().map(|size| size.bound).collect(),
            turn: None,
            earlier: vec![0; program.sizes().len()],
            cpu: Cpu::best(),
            scratch: Scratch::new(),
            received: 0,
            memory,
            slots,
            inputs,
            peers,
        };
        loaded.resize();
        Ok(loaded)
    }

    fn resize(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.resize(&self.sizes));
        self.tasks.iter_mut().for_each(|task| task.resize(&self.sizes));
    }

    /// Takes the next run's sizes, and this rank's slices of its inputs.
    pub(crate) fn feed<'a>(&mut self, sizes: &[usize], input: impl Fn(usize) -> &'a Tensor, turn: Option<Turn>) {
        let continues = turn.is_some_and(|turn| turn.index > 0);
        self.earlier.iter_mut().zip(&self.sizes).for_each(|(sum, size)| *sum = if continues { *sum + size } else { 0 });
        self.turn = turn;
        // Decode steps all have the same sizes, so shapes and pieces are found only when those change.
        if self.sizes != sizes {
            self.sizes.copy_from_slice(sizes);
            self.resize();
        }
        for Port { tensor, slot, transfer } in &self.inputs {
            transfer.copy(sizes, input(*tensor).bytes(), &mut self.memory[self.slots[*slot].bytes()]);
        }
    }

    /// Writes this rank's parts of the last run's outputs.
    pub(crate) fn collect(&self, outputs: &mut [Tensor]) {
        for Port { tensor, slot, transfer } in &self.outputs {
            let shard = &self.memory[self.slots[*slot].bytes()];
            transfer.copy(&self.sizes, shard, outputs[*tensor].bytes_mut());
        }
    }

    /// This rank's shard of a buffer.
    pub(crate) fn shard(&self, buffer: usize) -> &[u8] {
        &self.memory[self.slots[buffer].bytes()]
    }
}

/// Whether a rank is the first of those that hold its shard: it is at 0 on every axis, or half of one, that splits nothing.
pub(crate) fn is_first_holder(layout: &Layout, mesh: &Mesh, rank: usize) -> bool {
    let halves = layout.splits().iter().filter_map(|split| split.axis.complement());
    mesh.axes().chain(halves).all(|axis| layout.is_split_on(axis) || mesh.coordinate(rank, axis) == 0)
}
