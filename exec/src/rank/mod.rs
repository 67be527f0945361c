//! One rank: its memory, and the program resolved to its own shards.

mod carve;
mod host;
mod itinerary;

use std::ops::Range;

use shardwright_cpu::{Extent, Key, Rule, View};
use shardwright_ir::{DType, Error, Layout, Mesh, Shape, Tensor};
use shardwright_passes::{Buffer, Program, Source, When};

pub(crate) use self::host::Host;
use self::itinerary::Itinerary;
use crate::copy::Transfer;
use crate::error::Halt;
use crate::likeliest::Likeliest;

/// This rank's shard of a buffer.
pub(crate) struct Slot {
    pub(crate) offset: usize,
    pub(crate) dtype: DType,
    pub(crate) extent: Extent,
    /// The local shape at the current run-time sizes, and its bytes.
    pub(crate) shape: Shape,
    pub(crate) length: usize,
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
pub(crate) struct MicroBatch {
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

/// What a run is like for one rank, on any device.
pub(crate) struct Frame {
    pub(crate) slots: Vec<Slot>,
    pub(crate) sizes: Vec<usize>,
    pub(crate) micro_batch: Option<MicroBatch>,
    /// Each run-time size, summed over the step's earlier micro-batches.
    pub(crate) earlier: Vec<usize>,
    /// The instructions to run: all of the rank's, or in a pipeline those of one task.
    pub(crate) section: Range<usize>,
}

impl Frame {
    /// At the bounds of the run-time sizes.
    pub(crate) fn new(program: &Program, rank: usize) -> Self {
        let slot = |buffer: &Buffer| {
            let extent = Extent::new(&buffer.ty, &buffer.shard(program.mesh(), program.position_of(rank)));
            let mut slot =
                Slot { offset: buffer.offset, dtype: buffer.ty.dtype(), extent, shape: Shape::new(), length: 0 };
            slot.resize(&[]);
            slot
        };
        let sizes: Vec<usize> = program.sizes().iter().map(|size| size.bound).collect();
        Self {
            slots: program.buffers().iter().map(slot).collect(),
            micro_batch: None,
            earlier: vec![0; sizes.len()],
            section: program.instructions_of(program.stage_of_rank(rank)),
            sizes,
        }
    }

    /// The section, among instructions that are counted from this one.
    fn section_from(&self, first: usize) -> Range<usize> {
        self.section.start - first..self.section.end - first
    }

    /// Says whether the run-time sizes were others.
    fn resize(&mut self, sizes: &[usize]) -> bool {
        let differ = self.sizes != sizes;
        if differ {
            self.sizes.copy_from_slice(sizes);
            self.slots.iter_mut().for_each(|slot| slot.resize(sizes));
        }
        differ
    }

    /// Whether instructions of this kind run now.
    pub(crate) fn includes(&self, when: When) -> bool {
        self.micro_batch.is_none_or(|micro_batch| when.includes(micro_batch.index == 0, micro_batch.is_last))
    }
}

/// What holds a rank's buffers and carries out its instructions.
pub(crate) trait Device: Send {
    /// Takes note of the sizes and the offsets that the frame's section has now. None of the rank's work is under way.
    fn resize(&mut self, frame: &Frame) -> Result<(), Error>;

    /// Has `fill` write a buffer's bytes.
    fn write(&mut self, slot: &Slot, fill: &dyn Fn(&mut [u8])) -> Result<(), Error>;

    /// Runs the frame's section to its end, and returns the bytes taken from other ranks.
    fn run(&mut self, frame: &Frame) -> Result<u64, Halt>;

    fn read(&mut self, slot: &Slot) -> Result<&[u8], Error>;

    /// The largest element of each of so many rows of a buffer, which is not empty.
    fn likeliest(&mut self, slot: &Slot, rows: usize) -> Result<Vec<Likeliest>, Error> {
        let mut row = vec![0.0; slot.length / slot.dtype.bytes() / rows];
        let of_row = |bytes: &[u8]| {
            slot.dtype.widen(bytes, &mut row);
            Likeliest::of(&row)
        };
        Ok(self.read(slot)?.chunks(slot.length / rows).map(of_row).collect())
    }

    /// Says that a pipeline's last task has run.
    fn flush(&mut self) {}

    /// Chooses the instruction set, if it is a CPU.
    #[cfg(test)]
    fn choose(&mut self, _cpu: shardwright_cpu::Cpu) {}
}

pub(crate) struct Rank {
    rank: usize,
    frame: Frame,
    pub(crate) device: Box<dyn Device>,
    /// Whether the device has taken note of the frame's sizes.
    is_sized: bool,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Set in a pipeline.
    itinerary: Option<Itinerary>,
    /// The bytes taken from other ranks in the last run.
    pub(crate) received: u64,
}

impl Rank {
    pub(crate) fn new(program: &Program, rank: usize, frame: Frame, device: Box<dyn Device>) -> Self {
        let mesh = program.mesh();
        let position = program.position_of(rank);
        let own_buffers = program.buffers_of(program.stage_of_rank(rank));
        let shards =
            |buffer: &Buffer| [&Layout::replicated(), &buffer.layout].map(|one| one.shard(&buffer.ty, mesh, position));
        let input = |slot: usize| {
            let buffer = &program.buffers()[slot];
            let Some(Source::Input(name)) = &buffer.source else { return None };
            let (tensor, [whole, own]) = (program.inputs().iter().position(|input| input.0 == *name)?, shards(buffer));
            Some(Port { tensor, slot, transfer: Transfer::new(&buffer.ty, &whole, &own) })
        };
        // Of the ranks that hold the same part of an output, the first supplies it.
        let output = |(tensor, &(_, slot)): (usize, &(String, usize))| {
            let buffer = &program.buffers()[slot];
            let [whole, own] = shards(buffer);
            let transfer = Transfer::new(&buffer.ty, &own, &whole);
            let supplies = own_buffers.contains(&slot) && is_first_holder(&buffer.layout, mesh, position);
            supplies.then_some(Port { tensor, slot, transfer })
        };
        let inputs: Vec<Port> = own_buffers.clone().filter_map(input).collect();
        let itinerary = Itinerary::new(program, rank, &frame, &inputs);
        let outputs = program.outputs().iter().enumerate().filter_map(output).collect();
        Self { rank, frame, device, is_sized: false, inputs, outputs, itinerary, received: 0 }
    }

    /// Takes the next run's sizes, and this rank's slices of its inputs. A pipeline's run has every micro-batch's.
    pub(crate) fn feed<'a>(
        &mut self,
        sizes: &[usize],
        input: impl Fn(usize) -> &'a Tensor,
        micro_batch: Option<MicroBatch>,
    ) -> Result<(), crate::Error> {
        if let Some(itinerary) = &mut self.itinerary {
            itinerary.feed(&self.inputs, sizes, input, micro_batch);
            return Ok(());
        }
        let (frame, continues, failed) =
            (&mut self.frame, micro_batch.is_some_and(|micro_batch| micro_batch.index > 0), blame(self.rank));
        frame
            .earlier
            .iter_mut()
            .zip(&frame.sizes)
            .for_each(|(sum, size)| *sum = if continues { *sum + size } else { 0 });
        frame.micro_batch = micro_batch;
        // Decode steps all have the same sizes, so shapes and pieces are found only when those change.
        if frame.resize(sizes) || !self.is_sized {
            self.is_sized = false;
            self.device.resize(frame).map_err(failed)?;
            self.is_sized = true;
        }
        for Port { tensor, slot, transfer } in &self.inputs {
            let fill = |out: &mut [u8]| transfer.copy(sizes, input(*tensor).bytes(), out);
            self.device.write(&frame.slots[*slot], &fill).map_err(failed)?;
        }
        Ok(())
    }

    pub(crate) fn run(&mut self) -> Result<(), Halt> {
        self.received = match &mut self.itinerary {
            Some(itinerary) => itinerary.run(&mut *self.device, &mut self.frame, &self.inputs)?,
            None => self.device.run(&self.frame)?,
        };
        Ok(())
    }

    /// On a pipeline's last stage, the sum of the last run's losses.
    pub(crate) fn summed_loss(&self) -> f64 {
        self.itinerary.as_ref().map_or(0.0, |itinerary| itinerary.summed_loss)
    }

    /// Writes this rank's parts of the last run's outputs.
    pub(crate) fn collect(&mut self, outputs: &mut [Tensor]) -> Result<(), crate::Error> {
        for Port { tensor, slot, transfer } in &self.outputs {
            let shard = self.device.read(&self.frame.slots[*slot]).map_err(blame(self.rank))?;
            transfer.copy(&self.frame.sizes, shard, outputs[*tensor].bytes_mut());
        }
        Ok(())
    }

    /// Improves on each sequence's token with this rank's part of the first output, which has a row of logits for each.
    pub(crate) fn offer_likeliest(&mut self, best: &mut [Likeliest]) -> Result<(), crate::Error> {
        let port = self.outputs.iter().find(|port| port.tensor == 0);
        let Some(slot) = port.map(|port| &self.frame.slots[port.slot]).filter(|slot| slot.length > 0) else {
            return Ok(());
        };
        let [first_row, first_token] = [0, slot.shape.len() - 1].map(|dim| slot.extent.indices(dim).start);
        let found = self.device.likeliest(slot, slot.shape[0]).map_err(blame(self.rank))?;
        for (best, found) in best[first_row..].iter_mut().zip(found) {
            *best = best.or(Likeliest { token: first_token as u32 + found.token, ..found });
        }
        Ok(())
    }

    /// This rank's shard of a buffer.
    pub(crate) fn shard(&mut self, buffer: usize) -> Result<&[u8], crate::Error> {
        self.device.read(&self.frame.slots[buffer]).map_err(blame(self.rank))
    }
}

fn blame(rank: usize) -> impl Fn(Error) -> crate::Error + Copy {
    move |cause| crate::Error::Rank { rank, cause }
}

/// Whether a rank is the first of those that hold its shard: it is at 0 on every axis, or half of one, that splits nothing.
pub(crate) fn is_first_holder(layout: &Layout, mesh: &Mesh, rank: usize) -> bool {
    let halves = layout.splits().iter().filter_map(|split| split.axis.complement());
    mesh.axes().chain(halves).all(|axis| layout.is_split_on(axis) || mesh.coordinate(rank, axis) == 0)
}
