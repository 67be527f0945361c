//! One rank's way through a pipeline's step: its stage's tasks, each on its own micro-batch and in its own activation slot.

use std::ops::Range;

use shardwright_ir::Tensor;
use shardwright_passes::Program;
use shardwright_passes::stages::{Task, Work};

use super::{Device, Frame, MicroBatch, Port};
use crate::error::Halt;

pub(super) struct Itinerary {
    /// Each task, with its instructions.
    tasks: Vec<(Task, Range<usize>)>,
    /// An entry for every chunk. Those of other stages are empty.
    chunks: Vec<Chunk>,
    slot_offsets: Vec<usize>,
    fed: Vec<Fed>,
    pub(super) summed_loss: f64,
}

#[derive(Clone, Default)]
struct Chunk {
    buffers: Range<usize>,
    /// The buffers that lie in an activation slot, each with its offset in the first.
    in_slot: Vec<(usize, usize)>,
    /// The buffer of the loss, if it computes that.
    loss: Option<usize>,
}

/// A micro-batch that waits on the host for its tasks.
struct Fed {
    micro_batch: Option<MicroBatch>,
    sizes: Vec<usize>,
    /// Each run-time size, summed over the micro-batches before it.
    earlier: Vec<usize>,
    /// The rank's slice for each of its input ports.
    slices: Vec<Vec<u8>>,
}

impl Itinerary {
    /// A program without stages needs none. The frame is at the bounds of the run-time sizes.
    pub(super) fn new(program: &Program, rank: usize, frame: &Frame, inputs: &[Port]) -> Option<Self> {
        let stages = program.stages()?;
        let stage = program.stage_of_rank(rank);
        let loss = program.training().map(|_| program.outputs()[0].1);
        let mut chunks = vec![Chunk::default(); stages.chunks.len()];
        for (number, code) in stages.chunks_of(stage) {
            chunks[number] = Chunk {
                buffers: code.buffers.clone(),
                in_slot: code.in_slot.iter().map(|&buffer| (buffer, program.buffers()[buffer].offset)).collect(),
                loss: loss.filter(|loss| code.buffers.contains(loss)),
            };
        }
        let empty = |_| Fed {
            micro_batch: None,
            sizes: frame.sizes.clone(),
            earlier: vec![0; frame.sizes.len()],
            slices: inputs.iter().map(|port| Vec::with_capacity(frame.slots[port.slot].length)).collect(),
        };
        Some(Self {
            tasks: stages.timetable.tasks[stage].iter().map(|task| (*task, stages.section(task))).collect(),
            chunks,
            slot_offsets: stages.stages[stage].slot_offsets.clone(),
            fed: (0..stages.timetable.shape.micro_batches).map(empty).collect(),
            summed_loss: 0.0,
        })
    }

    /// Micro-batches come in their order.
    pub(super) fn feed<'a>(
        &mut self,
        ports: &[Port],
        sizes: &[usize],
        input: impl Fn(usize) -> &'a Tensor,
        micro_batch: Option<MicroBatch>,
    ) {
        let (before, rest) = self.fed.split_at_mut(micro_batch.map_or(0, |micro_batch| micro_batch.index));
        let fed = &mut rest[0];
        fed.micro_batch = micro_batch;
        fed.sizes.copy_from_slice(sizes);
        for (size, sum) in fed.earlier.iter_mut().enumerate() {
            *sum = before.last().map_or(0, |previous| previous.earlier[size] + previous.sizes[size]);
        }
        for (Port { tensor, transfer, .. }, slice) in ports.iter().zip(&mut fed.slices) {
            slice.resize(transfer.bytes(sizes), 0);
            transfer.copy(sizes, input(*tensor).bytes(), slice);
        }
    }

    /// Runs every task, and returns the bytes taken from other ranks.
    pub(super) fn run(&mut self, device: &mut dyn Device, frame: &mut Frame, ports: &[Port]) -> Result<u64, Halt> {
        let mut received = 0;
        self.summed_loss = 0.0;
        for (task, section) in &self.tasks {
            let fed = &self.fed[task.micro_batch];
            let chunk = &self.chunks[task.chunk];
            frame.micro_batch = fed.micro_batch;
            frame.earlier.copy_from_slice(&fed.earlier);
            frame.section = section.clone();
            frame.resize(&fed.sizes);
            for &(buffer, offset) in &chunk.in_slot {
                frame.slots[buffer].offset = offset + self.slot_offsets[task.slot];
            }
            device.resize(frame)?;

            let is_forward = task.work == Work::Forward;
            for (port, slice) in ports.iter().zip(&fed.slices) {
                if is_forward && chunk.buffers.contains(&port.slot) {
                    device.write(&frame.slots[port.slot], &|bytes| bytes.copy_from_slice(slice))?;
                }
            }
            received += device.run(frame)?;
            if let Some(loss) = chunk.loss.filter(|_| is_forward) {
                self.summed_loss += f64::from(bytemuck::pod_read_unaligned::<f32>(device.read(&frame.slots[loss])?));
            }
        }
        device.flush();
        Ok(received)
    }
}
