//! Puts a step's pieces in order. A block's weights are gathered while the block before it runs, and its gradients are
//! reduced while the next one does, so the buffers of two blocks are alive at a time.

use std::ops::Range;

use shardwright_ir::{Axis, DType, Error, Training};

use super::update::Reduced;
use super::weight::{BUCKET_BYTES, Weight};
use super::{Pipeline, Slot, slots_of, weight_gradients};
use crate::stages::{ChunkCode, Work};
use crate::{Instruction, Part, Program, TrainingStep, arena};

/// Small gradients that wait for each other: what they agree in, their weights with their terms, and their bytes.
struct Bucket {
    key: (Vec<Axis>, DType, bool),
    members: Vec<(usize, usize)>,
    bytes: usize,
}

/// A chunk of a pipeline, added to a program.
pub(crate) struct EmittedChunk {
    pub(crate) program: Program,
    pub(crate) code: ChunkCode,
    pub(crate) gradients: Vec<Reduced>,
    pub(crate) scales_loss: bool,
}

/// Adds slots to a program, with their gathers before them and their reductions behind.
struct Emitter {
    program: Program,
    weights: Vec<Weight>,
    training: Training,
    /// For each weight, the block whose backward completes its gradient, and then the buffer of that once it is reduced.
    blocks: Vec<usize>,
    gradients: Vec<usize>,
}

/// A slot, with the weights whose gradients are complete after it.
struct Turn {
    slot: Slot,
    completed: Vec<usize>,
}

impl Pipeline<'_> {
    /// The program that the passes so far have made.
    pub fn finish(self) -> Result<Program, Error> {
        let (flow, scales_loss, training) = (self.flow.clone(), self.scales_loss, self.training);
        let (mut emitter, turns) = self.into_turns();
        let backward_start = emitter.emit(turns)[flow.blocks()];
        let (mut program, reduced) = emitter.finish();
        let update = program.emit_update(&flow, &reduced, training, None);
        let weights = update.trained.into_values().collect();
        let squares = update.squares;
        program.step = Some(TrainingStep { training, scales_loss, weights, squares, backward_start, exposure: 1.0 });
        program.memory = arena::place(&mut program)?;
        Ok(program)
    }

    /// Emits a chunk's sections up to `last`, behind some earlier instructions. No background work outlasts its section.
    pub(crate) fn emit_chunk(mut self, earlier: Vec<Instruction>, last: Work) -> EmittedChunk {
        let blocks = self.blocks.len();
        let scales_loss = self.scales_loss;
        if last == Work::WeightGradients {
            let put_off =
                weight_gradients::put_off(self.flow.graph(), &self.lowering.program, &mut self.slots[blocks..]);
            self.slots.extend(put_off);
        }
        self.lowering.program.instructions = earlier;
        let (mut emitter, turns) = self.into_turns();
        let mut turns = turns.into_iter();
        let [forward, backward, weight_gradients] = std::array::from_fn(|_| {
            let start = emitter.program.instructions.len();
            emitter.emit(turns.by_ref().take(blocks).collect());
            start..emitter.program.instructions.len()
        });
        let (program, gradients) = emitter.finish();
        let code = ChunkCode { forward, backward, weight_gradients, ..ChunkCode::default() };
        EmittedChunk { program, code, gradients, scales_loss }
    }

    fn into_turns(self) -> (Emitter, Vec<Turn>) {
        let Self { lowering, flow, blocks: all, slots, mut weights, training, .. } = self;
        weights.retain(|weight| !weight.is_frozen);
        let mut program = lowering.program;
        program.instructions.reserve(slots.iter().map(|slot| 2 * slot.work.len()).sum::<usize>() + 8 * weights.len());
        // Where the weights' gradients were put off, their slots follow the backward's in the same order.
        let put_off = slots.len() - 2 * all.len();
        let mut turns: Vec<Turn> = slots.into_iter().map(|slot| Turn { slot, completed: Vec::new() }).collect();
        let blocks: Vec<usize> = weights.iter().map(|weight| flow.first_block_among(weight.value, &all)).collect();
        for (weight, &block) in blocks.iter().enumerate().rev() {
            let [_, backward] = slots_of(block, &all);
            turns[backward + put_off].completed.push(weight);
        }
        (Emitter { program, gradients: vec![0; weights.len()], weights, training, blocks }, turns)
    }
}

impl Emitter {
    /// Returns the instruction at which each turn starts.
    fn emit(&mut self, mut turns: Vec<Turn>) -> Vec<usize> {
        let gathers_of = |turns: &mut [Turn], index: usize| {
            turns.get_mut(index).map(|turn| std::mem::take(&mut turn.slot.gathers)).unwrap_or_default()
        };
        let mut starts = Vec::with_capacity(turns.len());
        let mut buckets = Vec::new();
        let mut reductions = 0..0;
        let mut gathers = self.program.issue(gathers_of(&mut turns, 0));
        for index in 0..turns.len() {
            starts.push(self.program.instructions.len());
            self.program.wait(gathers);
            gathers = self.program.issue(gathers_of(&mut turns, index + 1));
            self.program.instructions.extend(std::mem::take(&mut turns[index].slot.work));

            let end_of_work = self.program.instructions.len();
            self.program.wait(reductions);
            reductions = self.reduce(&turns[index].completed, &mut buckets, index + 1 == turns.len());
            self.program.instructions[end_of_work..].iter_mut().for_each(|one| one.part = Part::Backward);
        }
        self.program.wait(reductions);
        starts
    }

    /// Starts the reductions of some weights' gradients, and of the buckets that are due. Returns those instructions.
    fn reduce(&mut self, completed: &[usize], buckets: &mut Vec<Bucket>, is_last: bool) -> Range<usize> {
        let Self { program, weights, training, gradients, .. } = self;
        let start = program.instructions.len();
        let terms: Vec<usize> = completed.iter().map(|&weight| program.terms(&weights[weight], *training)).collect();
        for (&weight, terms) in completed.iter().zip(terms) {
            match weights[weight].bucket_step(program) {
                Some(step) => program.add_to_bucket(buckets, &step.axes, (weight, &weights[weight]), terms),
                None => gradients[weight] = program.reduce(&weights[weight], terms, None, *training),
            }
        }
        for bucket in buckets.extract_if(.., |bucket| bucket.bytes >= BUCKET_BYTES || is_last) {
            let members: Vec<_> = bucket.members.iter().map(|&(weight, terms)| (&weights[weight], terms)).collect();
            let reduced = program.reduce_bucket(&members, &bucket.key.0, *training);
            bucket.members.iter().zip(reduced).for_each(|(member, gradient)| gradients[member.0] = gradient);
        }
        start..program.instructions.len()
    }

    fn finish(self) -> (Program, Vec<Reduced>) {
        let all = self.weights.into_iter().zip(self.gradients).zip(self.blocks);
        (self.program, all.map(|((weight, gradient), block)| Reduced { weight, gradient, block }).collect())
    }
}

impl Program {
    fn issue(&mut self, instructions: Vec<Instruction>) -> Range<usize> {
        let start = self.instructions.len();
        self.instructions.extend(instructions);
        start..self.instructions.len()
    }

    fn add_to_bucket(&self, buckets: &mut Vec<Bucket>, axes: &[Axis], (index, weight): (usize, &Weight), terms: usize) {
        let buffer = &self.buffers[terms];
        let key = (axes.to_vec(), buffer.ty.dtype(), weight.is_reduced_once());
        let place = buckets.iter().position(|bucket| bucket.key == key).unwrap_or(buckets.len());
        if place == buckets.len() {
            buckets.push(Bucket { key, members: Vec::new(), bytes: 0 });
        }
        buckets[place].members.push((index, terms));
        buckets[place].bytes += buffer.layout.local_bytes(&buffer.ty, &[]) as usize;
    }
}
