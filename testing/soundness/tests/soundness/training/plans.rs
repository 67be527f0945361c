//! Adds gradients, ZeRO and recompute to a plan that was made by hand.

use std::sync::Arc;

use shardwright_ir::{
    GradientPlan, Graph, Layout, Mesh, NodePlan, Op, Optimizer, Plan, Recompute, Reduction, Route, Split, Training,
    ValueId, Zero,
};
use shardwright_passes::{Flow, gradient_layout};

use crate::dice::Dice;
use crate::plans::Planner;

/// What a plan's training is like. The default is one micro-batch of SGD, with no ZeRO and no recompute.
#[derive(Clone, Copy)]
pub(super) struct Regime<'a> {
    pub(super) optimizer: Optimizer,
    pub(super) accumulation: usize,
    pub(super) stage: u8,
    pub(super) recompute: Recompute,
    /// With these, each weight's stage, each layer's mode and the layouts in which gradients add up are random.
    pub(super) dice: Option<&'a Dice>,
}

impl Default for Regime<'_> {
    fn default() -> Self {
        Self { optimizer: Optimizer::Sgd, accumulation: 1, stage: 0, recompute: Recompute::None, dice: None }
    }
}

impl Regime<'_> {
    pub(super) fn on_one_rank(self, graph: &Graph) -> Plan {
        let mesh = "a=1".parse().unwrap();
        let planner = Planner::new(graph, &mesh, |_| 1.0);
        self.train(&planner, planner.plan(&planner.replicated()))
    }

    pub(super) fn train(self, planner: &Planner<'_>, mut plan: Plan) -> Plan {
        let (graph, mesh, flow) = (planner.graph, planner.mesh, Flow::new(planner.graph).unwrap());
        let forward = plan.stages[0].nodes.clone();
        let left_by = |user: ValueId, operand: usize| {
            let NodePlan { operands, result, .. } = &*forward[user.index()];
            gradient_layout(&operands.iter().map(Route::to).chain([&result.from]).collect::<Vec<_>>(), operand, mesh)
        };
        let added_in = |value: ValueId| {
            let user = graph.users(value).find(|&(user, operand)| flow.wants(user, operand));
            let Some((user, operand)) = user else { return Layout::replicated() };
            let (left, made) = (left_by(user, operand), &forward[value.index()].result.from);
            match self.dice.filter(|dice| dice.one_in(3)) {
                dice if *graph.node(value).op() == Op::Parameter => {
                    let pending = |&axis: &_| dice.map_or(left.is_pending_on(axis), |dice| dice.one_in(2));
                    let free = mesh.axes().filter(|&axis| !made.is_split_on(axis));
                    made.with_pending(Reduction::Sum, free.filter(pending)).unwrap()
                }
                Some(dice) => dice.layout(graph.ty(value), mesh, Some(Reduction::Sum), false),
                None => left,
            }
        };
        let sums: Vec<Layout> = graph.values().map(added_in).collect();
        let modes: Vec<_> =
            (0..flow.blocks()).map(|_| self.dice.map_or(self.recompute, |d| d.pick(Recompute::ALL))).collect();
        for (value, node) in graph.values().zip(&mut plan.stages[0].nodes) {
            let node = Arc::make_mut(node);
            node.recompute = if flow.is_in_layer(value) { modes[flow.block_of(value)] } else { Recompute::None };
            if !flow.flows(value) {
                continue;
            }
            let route = |(index, &operand): (usize, &ValueId)| {
                flow.wants(value, index).then(|| planner.route(operand, &left_by(value, index), &sums[operand.index()]))
            };
            let (operands, made) =
                (graph.node(value).operands().iter().enumerate().map(route).collect(), node.result.from.resolved());
            let stage = self.dice.map_or(self.stage, |dice| dice.pick(&[0, 1, 2, 3]));
            let finer =
                (stage > 0 && *graph.node(value).op() == Op::Parameter).then(|| self.finer(graph, mesh, value, &made));
            let finer = finer.filter(|finer| *finer != made);
            let mut gradient = GradientPlan::new(
                operands,
                planner.route(value, &sums[value.index()], finer.as_ref().unwrap_or(&made)),
            );
            gradient.zero = finer.map(|finer| Zero::new(stage, planner.route(value, &finer, &made)));
            gradient.regathers = self.dice.is_some_and(|dice| dice.one_in(3));
            node.gradient = Some(gradient);
        }
        plan.training = Some(Training::new(self.optimizer, self.accumulation));
        plan
    }

    /// A weight's layout, cut into plain chunks along axes that it leaves free.
    fn finer(self, graph: &Graph, mesh: &Mesh, weight: ValueId, read: &Layout) -> Layout {
        let ty = graph.ty(weight);
        let axes = mesh.axes().filter(|_| ty.dims() > 0 && self.dice.is_none_or(|dice| !dice.one_in(4)));
        axes.fold(read.clone(), |layout, axis| {
            let split = Split::new(self.dice.map_or(0, |dice| dice.below(ty.dims())), axis);
            layout.with_split(ty, split).filter(|_| !layout.is_split_on(axis)).unwrap_or(layout)
        })
    }
}
