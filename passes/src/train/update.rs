//! The end of a step: the gradients' norm, and the optimizer.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwright_ir::{Graph, Pipelining, Training, ValueId};

use super::Flow;
use super::weight::{Weight, finish};
use crate::{Action, Program, Trained};

/// A weight whose gradient has been reduced over the mesh.
pub(crate) struct Reduced {
    pub(super) weight: Weight,
    /// The buffer that the update reads.
    pub(super) gradient: usize,
    /// The block whose backward completes it.
    pub(super) block: usize,
}

/// The stage of a pipeline that an update is for.
#[derive(Clone, Copy)]
pub(crate) struct Sharing<'p> {
    pub(crate) pipelining: &'p Pipelining,
    pub(crate) stage: usize,
}

pub(crate) struct Update {
    pub(crate) trained: BTreeMap<ValueId, Trained>,
    /// The buffer of the sum of all gradients' squares.
    pub(crate) squares: usize,
}

impl Sharing<'_> {
    /// The stages that have a copy of a weight, ascending.
    fn holders(self, graph: &Graph, weight: ValueId) -> Vec<usize> {
        let readers = self.pipelining.readers(graph, weight);
        let mut stages: Vec<usize> = readers.into_iter().map(|chunk| self.pipelining.stage_of_chunk(chunk)).collect();
        stages.sort_unstable();
        stages
    }
}

impl Program {
    pub(crate) fn emit_update(
        &mut self,
        flow: &Flow<'_>,
        reduced: &[Reduced],
        training: Training,
        sharing: Option<Sharing<'_>>,
    ) -> Update {
        let start = self.instructions.len();
        // All stages must sum their tied weights in one order.
        let mut reduced: Vec<&Reduced> = reduced.iter().collect();
        reduced.sort_by_key(|one| one.weight.value);
        let squares = self.emit_norm(flow, &reduced, sharing);

        reduced.sort_by_key(|one| one.block);
        let mut trained = BTreeMap::new();
        let mut gathers = 0..0;
        for block in reduced.chunk_by(|a, b| a.block == b.block) {
            let mut shards = Vec::new();
            for Reduced { weight, gradient, .. } in block {
                let (buffers, shard) = self.update(weight, *gradient, squares, training);
                trained.insert(weight.value, buffers);
                shards.extend(shard.map(|shard| (weight, shard)));
            }
            self.wait(gathers);
            let first_gather = self.instructions.len();
            for (weight, shard) in shards {
                self.gather(weight, shard, Some(weight.stored));
            }
            gathers = first_gather..self.instructions.len();
        }
        self.wait(gathers);
        self.mark_update(start);
        Update { trained, squares }
    }

    /// Returns the buffer of the sum of all gradients' squares. A tied weight first gets the gradients of its other copies.
    fn emit_norm(&mut self, flow: &Flow<'_>, reduced: &[&Reduced], sharing: Option<Sharing<'_>>) -> usize {
        let terms = self.squares(flow.graph().ty(flow.loss()));
        for (index, &&Reduced { ref weight, gradient, .. }) in reduced.iter().enumerate() {
            let mut is_counted = true;
            if let Some(sharing) = sharing {
                let holders = sharing.holders(flow.graph(), weight.value);
                is_counted = holders[0] == sharing.stage;
                if holders.len() > 1 {
                    let sum = self.sum_over_stages(weight.value, gradient, holders.into());
                    self.emit(weight.value, Action::Sum, &[sum], gradient);
                }
            }
            self.emit(weight.value, Action::Square { restart: index == 0, is_counted }, &[gradient], terms);
        }
        if reduced.is_empty() {
            self.emit(flow.loss(), Action::Square { restart: true, is_counted: false }, &[terms], terms);
        }
        let squares = self.convert(flow.loss(), terms, &finish(&self.buffers[terms].layout), None);
        match sharing {
            Some(sharing) => self.sum_over_stages(flow.loss(), squares, (0..sharing.pipelining.stages).collect()),
            None => squares,
        }
    }

    fn sum_over_stages(&mut self, value: ValueId, term: usize, stages: Arc<[usize]>) -> usize {
        let sum = self.like(term, self.buffers[term].ty.dtype(), None);
        self.emit(value, Action::SumOverStages(stages), &[term], sum)
    }
}
