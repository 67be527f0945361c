//! One rank: its memory, and the program resolved to its own shards.

use std::ops::Range;

use memmap2::MmapMut;
use shardwright_ir::{DType, Error, Layout, Move, Op, Shape, Tensor, ValueId, Weights};
use shardwright_passes::{Action, Instruction, Program, Source};

use crate::communicator::Communicator;
use crate::convert::{Local, Remote};
use crate::copy::{Extent, Transfer};
use crate::cpu::{Call, Cpu, Scratch, View};
use crate::error::Halt;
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
}

enum Work {
    Compute(Op),
    Local(Local),
    Remote { remote: Remote, pack: Option<usize>, unpack: Option<usize> },
}

struct Task {
    value: ValueId,
    work: Work,
    inputs: Vec<usize>,
    output: usize,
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
    cpu: Cpu,
    scratch: Box<Scratch>,
    peers: Box<dyn Communicator + Send>,
    /// The bytes taken from other ranks in the last run.
    pub(crate) received: u64,
}

impl Rank {
    /// Maps the rank's memory, and reads its slices of the weights.
    pub(crate) fn load(
        program: &Program,
        rank: usize,
        weights: &dyn Weights,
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
                Some(Source::Parameter(name)) => {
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
        // Of the ranks that hold the same part of an output, the first supplies it.
        let output = |(tensor, &(_, slot)): (usize, &(String, usize))| {
            let buffer = &program.buffers()[slot];
            let mut copies = mesh.axes().filter(|&axis| !buffer.layout.is_split_on(axis));
            let transfer = Transfer::new(&buffer.ty, &buffer.layout.shard(&buffer.ty, mesh, rank), &whole(&buffer.ty));
            copies.all(|axis| mesh.coordinate(rank, axis) == 0).then_some(Port { tensor, slot, transfer })
        };
        let mut loaded = Self {
            outputs: program.outputs().iter().enumerate().filter_map(output).collect(),
            tasks: program.instructions().iter().map(|i| Task::new(program, i, rank)).collect::<Result<_, _>>()?,
            sizes: program.sizes().iter().map(|size| size.bound).collect(),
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
        for task in &mut self.tasks {
            if let Work::Remote { remote, .. } = &mut task.work {
                remote.locate(&self.sizes);
            }
        }
    }

    /// Takes the next run's sizes, and this rank's slices of its inputs.
    pub(crate) fn feed<'a>(&mut self, sizes: &[usize], input: impl Fn(usize) -> &'a Tensor) {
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

    pub(crate) fn run(&mut self) -> Result<(), Halt> {
        let Self { memory, slots, sizes, .. } = self;
        self.received = 0;
        for Task { value, work, inputs, output } in &self.tasks {
            let bytes = |slot: usize| slots[slot].bytes();
            match work {
                Work::Compute(op) => {
                    let (rest, out) = Rest::around(memory, bytes(*output));
                    let view = |slot: usize, bytes| {
                        let Slot { dtype, extent, shape, .. } = &slots[slot];
                        View { bytes, dtype: *dtype, shape, extent, sizes }
                    };
                    // An operand that is updated in place is reached through the result.
                    let operand = |index: usize| match index {
                        0 if op.updates_in_place() => view(inputs[0], &[]),
                        _ => view(inputs[index], rest.get(bytes(inputs[index]))),
                    };
                    let call = Call { op, operands: inputs.len(), operand: &operand, result: view(*output, &[]) };
                    self.cpu.run(&call, out, &mut self.scratch).map_err(|e| e.within(format!("{value} ({op})")))?;
                }
                Work::Local(local) => {
                    let (rest, out) = Rest::around(memory, bytes(*output));
                    local.run(sizes, rest.get(bytes(inputs[0])), out);
                }
                Work::Remote { remote, pack, unpack } => {
                    if let Some(pack) = *pack {
                        let (rest, out) = Rest::around(memory, bytes(pack));
                        remote.sent.stage(sizes, rest.get(bytes(inputs[0])), out);
                    }
                    let (rest, out) = Rest::around(memory, bytes(unpack.unwrap_or(*output)));
                    self.received +=
                        remote.exchange(&mut *self.peers, rest.get(bytes(pack.unwrap_or(inputs[0]))), out)?;
                    if let Some(unpack) = *unpack {
                        let (rest, out) = Rest::around(memory, bytes(*output));
                        remote.received.stage(sizes, rest.get(bytes(unpack)), out);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Task {
    fn new(program: &Program, instruction: &Instruction, rank: usize) -> Result<Self, Error> {
        let work = match instruction.action {
            Action::Compute(ref op) => Work::Compute(op.clone()),
            Action::Convert { ref step, pack, unpack, .. } => {
                let (input, mesh) = (&program.buffers()[instruction.inputs[0]], program.mesh());
                match step.kind {
                    Move::Collective(kind) => {
                        let staged = [pack.is_some(), unpack.is_some()];
                        let remote = Remote::new(kind, (&input.ty, &input.layout, step), staged, mesh, rank);
                        Work::Remote { remote, pack, unpack }
                    }
                    _ => Work::Local(Local::new(&input.ty, &input.layout, step, mesh, rank)),
                }
            }
            ref other => return Err(Error::new(format!("CPU ranks cannot run {other:?}"))),
        };
        Ok(Self { value: instruction.value, work, inputs: instruction.inputs.to_vec(), output: instruction.outputs[0] })
    }
}

/// A rank's memory, less the one range that is being written.
struct Rest<'a> {
    before: &'a [u8],
    after: &'a [u8],
    resume: usize,
}

impl<'a> Rest<'a> {
    fn around(memory: &'a mut [u8], written: Range<usize>) -> (Self, &'a mut [u8]) {
        // An empty buffer may have its offset inside another, which must not be cut in two.
        let written = if written.is_empty() { 0..0 } else { written };
        let (before, rest) = memory.split_at_mut(written.start);
        let (out, after) = rest.split_at_mut(written.len());
        (Self { before, after, resume: written.end }, out)
    }

    fn get(&self, range: Range<usize>) -> &'a [u8] {
        match range.start.checked_sub(self.resume) {
            _ if range.is_empty() => &self.before[..0],
            Some(start) => &self.after[start..][..range.len()],
            None => &self.before[range],
        }
    }
}
