//! From the solver's choices to a plan.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Error, Layout, Move, NodePlan, Output, Plan, Route, Step, ValueId};
use shardwright_passes::Program;
use smallvec::SmallVec;

use super::{Pinned, Space};
use crate::Found;

/// A route by its pool and two layouts there. With no start, it is an input that is sliced as needed.
type Leg = (usize, Option<usize>, usize);

/// How an op gets an input in the layout that it needs: by taking that slice, and deferring it if need be.
pub(super) fn input_route(layout: &Layout) -> Route {
    let defer = layout.reduction().map(|_| Step::new(Move::Defer, layout.pending().to_vec(), layout.clone()));
    Route::new(layout.resolved(), defer.into_iter().collect())
}

impl Pinned<'_, '_> {
    pub(crate) fn plan(&self, choices: &[usize]) -> Result<Plan, Error> {
        let space = self.space;
        let routers = &space.routes()?.routers;
        let layout = |variable: usize, port: usize| {
            let port = &space.menu(variable).ports[port];
            (port.pool, port.layouts[choices[variable]])
        };
        let result = |variable: usize| layout(variable, space.menu(variable).ports.len() - 1);
        let leg =
            |value: ValueId, (pool, to): (usize, usize)| (pool, space.holders[value.index()].map(|h| result(h).1), to);
        let route = |&(pool, from, to): &Leg| match from {
            None => Ok(input_route(&space.pools[pool].layouts[to])),
            Some(from) => routers[pool].route(from, to).ok_or_else(|| Error::new("the solver chose a missing route")),
        };
        let whole = || Route::new(Layout::replicated(), Vec::new());

        let mut known: HashMap<SmallVec<[Leg; 5]>, Arc<NodePlan>> = HashMap::new();
        let mut nodes = Vec::new();
        for value in space.graph.values() {
            let mut legs = SmallVec::new();
            if let (Some(producer), Some(holder)) = (space.producers[value.index()], space.holders[value.index()]) {
                let operands = space.graph.node(value).operands().iter().enumerate();
                legs.extend(operands.map(|(port, &operand)| leg(operand, layout(producer, port))));
                legs.push((result(holder).0, Some(result(producer).1), result(holder).1));
            }
            if !known.contains_key(&legs) {
                let mut routes = legs.iter().map(route).collect::<Result<Vec<_>, _>>()?;
                let result = routes.pop().unwrap_or_else(whole);
                known.insert(legs.clone(), Arc::new(NodePlan::new(routes, result)));
            }
            nodes.push(known[&legs].clone());
        }
        let output = |(output, variable): (&Output, &Option<usize>)| {
            variable.map_or_else(|| Ok(whole()), |variable| route(&leg(output.value, result(variable))))
        };
        let outputs = space.graph.outputs().iter().zip(&space.outputs).map(output).collect::<Result<_, _>>()?;
        Ok(Plan::new(self.mesh.clone(), nodes, outputs))
    }

    pub(crate) fn lower(&self, choices: &[usize]) -> Result<Found, Error> {
        self.space.lower(self.plan(choices)?)
    }
}

impl Space<'_> {
    /// A plan with its program and its times, and no bound yet.
    pub(super) fn lower(&self, plan: Plan) -> Result<Found, Error> {
        let (cluster, phases) = (self.pricer.cluster(), self.pricer.phases());
        let program = Program::new(self.graph, &plan, cluster)?;
        let objective = program.objective(cluster, phases)?;
        let step_seconds = if plan.training.is_some() { program.step_seconds(cluster, phases)? } else { objective };
        Ok(Found { plan, program, objective, step_seconds, lower_bound: 0.0, timed_out: false })
    }
}
