//! Whether a plan's gradients add up to those of one device.

use hashbrown::HashSet;
use shardwright_ir::{Error, GradientPlan, Layout, Move, NodePlan, Op, Plan, Reduction, Route, Step, ValueId};

use super::{Checker, require, step};
use crate::train::trained_values;

impl<'a> Checker<'a> {
    pub(super) fn gradients(&mut self, plan: &'a Plan) -> Result<(), Error> {
        let (graph, nodes) = (self.graph, &plan.stages[0].nodes);
        let flows = if plan.training.is_some() { trained_values(graph)? } else { vec![false; nodes.len()] };
        let mut seen = HashSet::new();
        for (value, node) in graph.values().zip(nodes) {
            let mut checked = || {
                let needs_a_plan = flows[value.index()] || (plan.training.is_some() && graph.node(value).is_frozen());
                require(node.gradient.is_some() == needs_a_plan, || {
                    format!("it must have {} gradient", if needs_a_plan { "a" } else { "no" })
                })?;
                let Some(gradient) = &node.gradient else { return Ok(()) };
                let (op, operands) = (graph.node(value).op(), graph.node(value).operands());
                require(gradient.operands.len() == operands.len(), || "its gradient has other operands".to_owned())?;
                for (index, (operand, route)) in operands.iter().zip(&gradient.operands).enumerate() {
                    let sum = nodes[operand.index()]
                        .gradient
                        .as_ref()
                        .filter(|_| op.differentiates(index) && flows[operand.index()]);
                    require(route.as_ref().map(Route::to) == sum.map(|sum| &sum.result.from), || {
                        format!(
                            "the gradient of {} does not end where its others are added up",
                            graph.describe(*operand)
                        )
                    })?;
                }
                let seeded = value != graph.outputs()[0].value || gradient.result.from == Layout::replicated();
                require(seeded, || "the loss's own gradient must be whole".to_owned())?;
                let known = !seen.insert((std::sync::Arc::as_ptr(node), op, graph.types(value)));
                if known { Ok(()) } else { self.gradient(value, node, gradient) }
            };
            checked().map_err(|error| error.within(format!("the plan is wrong at {}", graph.describe(value))))?;
        }
        Ok(())
    }

    fn gradient(&mut self, value: ValueId, node: &NodePlan, gradient: &'a GradientPlan) -> Result<(), Error> {
        let (ty, types) = (self.graph.ty(value), self.graph.types(value));
        let is_a_sum = |layout: &Layout| layout.reduction().is_none_or(|kind| kind == Reduction::Sum);
        self.route(ty, &gradient.result)?;
        require(is_a_sum(&gradient.result.from), || "gradients can be added up only as sums".to_owned())?;
        let (produced, end) = (&node.result.from, gradient.result.to());
        if let Some(zero) = &gradient.zero {
            require(*self.graph.node(value).op() == Op::Parameter, || "ZeRO splits only weights".to_owned())?;
            self.route(ty, &zero.gather)?;
            let joined = zero.gather.from == *end && zero.gather.to() == produced && end.reduction().is_none();
            require(joined, || "ZeRO must gather from where the gradient ends to where the weight is read".to_owned())?;
            let slice = Step::new(Move::Slice, self.mesh.axes().collect(), end.clone());
            let inside = step::check(ty, produced, &slice, self.mesh, &self.sample).is_ok();
            require(inside, || "ZeRO's shard is not a part of the weight that its rank reads".to_owned())?;
        } else {
            require(*end == produced.resolved(), || "its gradient does not end in its own splits".to_owned())?;
        }
        if *self.graph.node(value).op() == Op::Parameter {
            let local = gradient.result.from.resolved() == *produced;
            return require(local, || "its gradient must be added up in the splits that it is read in".to_owned());
        }
        require(is_a_sum(produced), || "the gradient of a largest or smallest term needs it finished".to_owned())?;
        let layouts = || node.operands.iter().map(Route::to).chain([produced]);
        for ((read, route), ty) in layouts().zip(&gradient.operands).zip(types) {
            let Some(route) = route else { continue };
            self.route(ty, route)?;
            let splits = route.from.resolved() == read.resolved() && is_a_sum(&route.from);
            require(splits, || "an operand's gradient does not start in its splits".to_owned())?;
            // Ranks that read the same elements for different work each get a term. Over half an axis, the backward
            // itself adds those up.
            for axis in self.mesh.axes().filter(|axis| axis.size() > 1) {
                let ways = |layout: &Layout| {
                    let parts = layout.splits().iter().filter(|split| split.axis.overlaps(axis));
                    if layout.is_pending_on(axis) {
                        axis.size()
                    } else {
                        parts.map(|split| split.axis.size()).product()
                    }
                };
                let terms = ways(read) == 1 && layouts().any(|layout| ways(layout) == axis.size());
                require(route.from.is_pending_on(axis) == terms, || {
                    format!(
                        "an operand's gradient must{} be pending over {}",
                        if terms { "" } else { " not" },
                        self.mesh.name(axis)
                    )
                })?;
            }
        }
        Ok(())
    }
}
