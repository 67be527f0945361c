//! Puts a step's pieces in order. A block's weights are gathered while the block before it runs, and its gradients are
//! reduced while the next one does, so the buffers of two blocks are alive at a time.

use std::ops::Range;

use shardwright_ir::{Axis, DType, Error};

use super::weight::{BUCKET_BYTES, Weight, finish};
use super::{Pipeline, Slot};
use crate::{Action, Instruction, Part, Program, TrainingStep, arena};

/// Small gradients that wait for each other: what they agree in, their weights with their terms, and their bytes.
struct Bucket {
    key: (Vec<Axis>, DType, bool),
    members: Vec<(usize, usize)>,
    bytes: usize,
}

impl Pipeline<'_> {
    /// The program that the passes so far have made.
    pub fn finish(self) -> Result<Program, Error> {
        let Self { lowering, flow, mut slots, weights, training, scales_loss, .. } = self;
        let (mut program, blocks) = (lowering.program, flow.blocks());
        program.instructions.reserve(slots.iter().map(|slot| 2 * slot.work.len()).sum::<usize>() + 8 * weights.len());
        let mut complete = vec![Vec::new(); slots.len()];
        for (index, weight) in weights.iter().enumerate().rev() {
            complete[2 * blocks - 1 - flow.first_block(weight.value)].push(index);
        }

        let mut gradients = vec![0; weights.len()];
        let (mut buckets, mut reductions, mut backward_start) = (Vec::<Bucket>::new(), 0..0, 0);
        let mut gathers = program.issue(std::mem::take(&mut slots[0].gathers));
        for index in 0..slots.len() {
            backward_start = if index == blocks { program.instructions.len() } else { backward_start };
            program.wait(gathers);
            gathers = program
                .issue(slots.get_mut(index + 1).map(|next| std::mem::take(&mut next.gathers)).unwrap_or_default());
            let Slot { work, .. } = std::mem::take(&mut slots[index]);
            program.instructions.extend(work);

            let backward = program.instructions.len();
            program.wait(reductions);
            let start = program.instructions.len();
            let terms: Vec<usize> =
                complete[index].iter().map(|&weight| program.terms(&weights[weight], training)).collect();
            for (&weight, terms) in complete[index].iter().zip(terms) {
                match weights[weight].bucket_step(&program) {
                    Some(step) => program.add_to_bucket(&mut buckets, &step.axes, (weight, &weights[weight]), terms),
                    None => gradients[weight] = program.reduce(&weights[weight], terms, None, training),
                }
            }
            for bucket in buckets.extract_if(.., |bucket| bucket.bytes >= BUCKET_BYTES || index + 1 == slots.len()) {
                let members: Vec<_> = bucket.members.iter().map(|&(weight, terms)| (&weights[weight], terms)).collect();
                let reduced = program.reduce_bucket(&members, &bucket.key.0, training);
                bucket.members.iter().zip(reduced).for_each(|(member, gradient)| gradients[member.0] = gradient);
            }
            reductions = start..program.instructions.len();
            program.instructions[backward..].iter_mut().for_each(|one| one.part = Part::Backward);
        }
        program.wait(reductions);

        let (update, terms) = (program.instructions.len(), program.squares(flow.graph().ty(flow.loss())));
        for (index, (weight, &gradient)) in weights.iter().zip(&gradients).enumerate() {
            program.emit(weight.value, Action::Square { restart: index == 0 }, &[gradient], terms);
        }
        let squares = program.convert(flow.loss(), terms, &finish(&program.buffers[terms].layout), None);
        let (mut trained, mut gathers) = (vec![None; weights.len()], 0..0);
        for block in complete.iter().rev().filter(|block| !block.is_empty()) {
            let mut shards = Vec::new();
            for &index in block.iter().rev() {
                let (buffers, shard) = program.update(&weights[index], gradients[index], squares, training);
                trained[index] = Some(buffers);
                shards.extend(shard.map(|shard| (&weights[index], shard)));
            }
            program.wait(gathers);
            let start = program.instructions.len();
            for (weight, shard) in shards {
                program.gather(weight, shard, Some(weight.stored));
            }
            gathers = start..program.instructions.len();
        }
        program.wait(gathers);
        program.mark_update(update);

        let weights = trained.into_iter().flatten().collect();
        program.step = Some(TrainingStep { training, scales_loss, weights, squares, backward_start, exposure: 1.0 });
        program.memory = arena::place(&mut program)?;
        Ok(program)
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
