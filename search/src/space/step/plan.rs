//! From the solver's choices to a plan that trains.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Error, GradientPlan, NodePlan, Plan, Recompute, Route};
use smallvec::SmallVec;

use super::{PinnedStep, StepOption, WeightOption};
use crate::space::Link;

impl PinnedStep<'_, '_> {
    fn option(&self, choices: &[usize], variable: usize) -> &StepOption {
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

    /// Puts layers that could swap their plans in order, with those that keep the least first.
    ///
    /// The solver cannot tell them apart, but the peak can: by the time that an early layer runs again, the later ones
    /// have freed what they kept. It also makes the plan fold into few lines.
    pub(crate) fn tidy(&self, choices: &mut Vec<usize>) -> Result<(), Error> {
        let (space, tables) = (self.forward.space, self.step.tables(self.forward.space)?);
        let handover = |variable: usize| {
            let (option, port) = (self.option(choices, variable), space.menu(variable).ports.last());
            (port.map(|port| (port.pool, port.layouts[option.base])), option.gradients.last().copied())
        };
        let passes_through =
            |layer: &Range<usize>| layer.start > 0 && handover(layer.start - 1) == handover(layer.end - 1);
        let can_swap = |a: &Range<usize>, b: &Range<usize>| {
            a.end == b.start
                && passes_through(a)
                && passes_through(b)
                && self.mask_of[a.clone()] == self.mask_of[b.clone()]
        };
        let mut sorted = choices.clone();
        for run in self.step.layers.chunk_by(can_swap) {
            let mut order = run.to_vec();
            order.sort_by_cached_key(|layer| {
                let options = || layer.clone().map(|variable| self.option(choices, variable));
                let mode = options().map(|option| option.mode).max().unwrap_or(Recompute::None);
                let stages: Vec<u8> =
                    options().filter_map(|option| option.weight.as_deref().map(WeightOption::stage)).collect();
                (
                    Reverse(mode),
                    options().map(|option| option.kept).sum::<u64>(),
                    Reverse(stages),
                    choices[layer.clone()].to_vec(),
                )
            });
            for (to, from) in run.iter().zip(order) {
                sorted[to.clone()].copy_from_slice(&choices[from]);
            }
        }
        let cost = |choices: &[usize]| {
            let cost = |&Link { from, to, table }: &Link| {
                tables[table][choices[from] * self.step.menu(to).options.len() + choices[to]]
            };
            self.step.links.iter().map(cost).sum::<f64>()
        };
        // Layers that are joined by more than their last value may not swap for free.
        if (cost(&sorted) - cost(choices)).abs() <= cost(choices) * 1e-12 {
            *choices = sorted;
        }
        Ok(())
    }

    pub(crate) fn lower(&self, plan: Plan) -> Result<crate::Found, Error> {
        self.forward.space.lower(plan)
    }
}
