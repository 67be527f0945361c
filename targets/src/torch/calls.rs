//! The collectives that PyTorch makes for a plan.
//!
//! Those of activations are the plan's own. Those of weights are the plan's too, but go out as one call a unit. The
//! loss and the gradients' norm are the training loop's to reduce, so they are left out.

use std::collections::BTreeMap;

use shardwright_comm::{Hop, format_bytes};
use shardwright_ir::{Axis, Collective, Move, Op, Placement, Route, ValueId};

use super::Applied;
use super::sites::layer;

const FORWARD: (u8, &str) = (0, "activations, forward");
const RECOMPUTED: (u8, &str) = (1, "activations, recomputed");
const BACKWARD: (u8, &str) = (2, "activations, backward");
const WEIGHTS: (u8, &str) = (3, "weights");
const GRADIENTS: (u8, &str) = (4, "weights' gradients");

/// What calls carry, their kind, their axis, and whether they are made once a step rather than once a micro-batch.
type Key = ((u8, &'static str), Collective, Axis, bool);

/// How many calls there are of each sort, and the bytes of the largest.
#[derive(Default)]
pub struct Calls(BTreeMap<Key, (usize, u64)>);

impl Calls {
    /// Counts the calls of one plan.
    pub fn new(applied: &Applied<'_>) -> Self {
        let mut calls = Self::default();
        calls.activations(applied);
        calls.weights(applied);
        calls
    }

    /// The calls of one micro-batch, and those made once a step.
    pub fn count(&self, kind: Collective) -> usize {
        self.0.iter().filter(|(key, _)| key.1 == kind).map(|(_, calls)| calls.0).sum()
    }

    /// The report's table of a step of so many micro-batches.
    pub fn rows(&self, mesh: &shardwright_ir::Mesh, micro_batches: usize) -> Vec<Vec<String>> {
        let row = |(&((_, what), kind, axis, once), &(count, bytes)): (&Key, &(usize, u64))| {
            let count = if once { count } else { count * micro_batches };
            vec![format!("{count} x {kind}"), mesh.name(axis), what.to_owned(), format_bytes(bytes)]
        };
        self.0.iter().map(row).collect()
    }

    fn add(&mut self, key: Key, bytes: u64) {
        let calls = self.0.entry(key).or_default();
        *calls = (calls.0 + 1, calls.1.max(bytes));
    }

    fn route(&mut self, applied: &Applied<'_>, what: (u8, &'static str), value: ValueId, route: &Route) {
        let node = applied.planned.graph.node(value);
        for (from, step) in route.hops().filter(|_| *node.op() != Op::Parameter) {
            if let (Move::Collective(kind), Some(axis)) = (step.kind, applied.axes.tensor)
                && step.axes.contains(&axis)
            {
                self.add((what, kind, axis, false), Hop::new(node.ty(), from, step).bytes(&[]));
            }
        }
    }

    fn activations(&mut self, applied: &Applied<'_>) {
        let (graph, stage) = (applied.planned.graph, &applied.planned.plan.stages[0]);
        // A checkpoint runs its layer again as far as the last op that keeps anything.
        let keeps = |&value: &ValueId| {
            let saves = applied.sites.flow.as_ref().is_some_and(|flow| !flow.saved(value).is_empty());
            saves || matches!(graph.node(value).op(), Op::Dropout { .. })
        };
        let checkpoint = |value| layer(graph.node(value).path()).filter(|layer| applied.recomputed.contains(layer));
        let ends: BTreeMap<&str, ValueId> =
            graph.values().filter(keeps).filter_map(|value| Some((checkpoint(value)?, value))).collect();
        for value in graph.values() {
            let (own, operands) = (applied.node(value), graph.node(value).operands());
            let end = checkpoint(value).and_then(|layer| ends.get(layer));
            let reads = operands.iter().zip(&own.operands).map(|(&operand, route)| (operand, route));
            for (tensor, route) in reads.chain([(value, &own.result)]) {
                self.route(applied, FORWARD, tensor, route);
                if end.is_some_and(|&end| value <= end && tensor != end) {
                    self.route(applied, RECOMPUTED, tensor, route);
                }
            }
            let Some(gradient) = &own.gradient else { continue };
            let gives = operands.iter().zip(&gradient.operands).filter_map(|(&to, route)| Some((to, route.as_ref()?)));
            gives.chain([(value, &gradient.result)]).for_each(|(to, route)| self.route(applied, BACKWARD, to, route));
        }
        for (output, route) in graph.outputs().iter().zip(&stage.outputs) {
            self.route(applied, FORWARD, output.value, route);
        }
    }

    fn weights(&mut self, applied: &Applied<'_>) {
        let (Applied { axes, units, .. }, graph) = (applied, applied.planned.graph);
        let (trains, stage) = (applied.sites.flow.is_some(), units.stage);
        for (unit, axis) in units.list.iter().filter_map(|unit| Some((unit, axes.shard()?))) {
            let gathers = usize::from(stage > 0) + usize::from(stage == 3 && trains && unit.reshards);
            (0..gathers).for_each(|_| self.add((WEIGHTS, Collective::AllGather, axis, stage < 3), unit.bytes));
            let reduction = if stage == 0 { Collective::AllReduce } else { Collective::ReduceScatter };
            if unit.trained_bytes == 0 {
                continue;
            }
            self.add((GRADIENTS, reduction, axis, stage < 2), unit.trained_bytes);
            if let (true, &[replicas, _]) = (stage > 0, &axes.data[..]) {
                self.add(
                    (GRADIENTS, Collective::AllReduce, replicas, stage < 2),
                    unit.trained_bytes / axis.size() as u64,
                );
            }
        }
        for weight in graph.parameters() {
            let terms = applied.node(weight).gradient.as_ref().map(|gradient| &gradient.result.from);
            if let Some((terms, axis)) = terms.zip(axes.tensor)
                && matches!(axes.along(terms), Placement::Pending(_))
            {
                self.add((GRADIENTS, Collective::AllReduce, axis, stage < 2), terms.local_bytes(graph.ty(weight), &[]));
            }
        }
    }
}
