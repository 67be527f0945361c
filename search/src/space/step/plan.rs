//! From the solver's choices to a plan that trains.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Error, GradientPlan, NodePlan, Plan, Route};
use smallvec::SmallVec;

use super::{PinnedStep, StepOption};

impl PinnedStep<'_, '_> {
    pub(super) fn option(&self, choices: &[usize], variable: usize) -> &StepOption {
        &self.step.menu(variable).options[choices[variable]]
    }

    pub(crate) fn plan(&self, choices: &[usize]) -> Result<Plan, Error> {
        let space = self.forward.space;
        let routers = &space.routes()?.routers;
        let forward: Vec<usize> = (0..choices.len()).map(|variable| self.option(choices, variable).base).collect();
        let mut plan = self.forward.plan(&forward)?;
        plan.training = Some(self.step.training);
        let summed = |variable: usize| self.option(choices, variable).gradients.last().copied().flatten();
        let mut known = HashMap::new();
        for (value, node) in space.graph.values().zip(&mut plan.stages[0].nodes) {
            let (Some(producer), Some(holder)) = (space.producers[value.index()], space.holders[value.index()]) else {
                continue;
            };
            let (option, ports) = (self.option(choices, producer), &space.menu(producer).ports);
            // Where each gradient goes: the operands' to their holders, and this value's from its own.
            let holders = space
                .graph
                .node(value)
                .operands()
                .iter()
                .map(|operand| space.holders[operand.index()].and_then(summed));
            let others: SmallVec<[Option<usize>; 5]> = holders.chain([summed(holder)]).collect();
            let key = (Arc::as_ptr(node), self.step.menu_of[producer], choices[producer], others.clone());
            if let Some((_, trained)) = known.get(&key) {
                *node = Arc::clone(trained);
                continue;
            }
            let route = |port: usize, from: Option<usize>, to: Option<usize>| -> Result<Option<Route>, Error> {
                let missing = || Error::new("the solver chose a missing route");
                from.zip(to).map(|(from, to)| routers[ports[port].pool].route(from, to).ok_or_else(missing)).transpose()
            };
            let last = ports.len() - 1;
            let operands =
                (0..last).map(|port| route(port, option.gradients[port], others[port])).collect::<Result<_, _>>()?;
            let result = route(last, others[last], option.gradients[last])?;
            let mut trained = NodePlan::clone(node);
            trained.recompute = option.mode;
            trained.gradient = option
                .weight
                .as_ref()
                .map(|weight| weight.plan.clone())
                .or(result.map(|result| GradientPlan::new(operands, result)));
            trained.gradient.iter_mut().for_each(|gradient| gradient.regathers = option.regathers);
            // The forward plan stays alive, so that no other takes its address.
            let forward = std::mem::replace(node, Arc::new(trained));
            known.insert(key, (forward, node.clone()));
        }
        Ok(plan)
    }

    pub(crate) fn lower(&self, plan: Plan) -> Result<crate::Found, Error> {
        self.forward.space.lower(plan)
    }
}
