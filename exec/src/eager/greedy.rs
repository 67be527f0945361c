//! The eager choice of a strategy: the least redistribution, and among equals the least work.

use std::fmt;
use std::sync::Arc;

use shardwright_comm::{Pricer, Router, format_seconds};
use shardwright_ir::{Error, Graph, Layout, NodePlan, Output, Phase, Plan, Route, TensorType, ValueId};
use shardwright_passes::node_cost;

use super::World;
use crate::panics::lock;

/// One strategy of an op, priced from where its operands are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StrategyCost {
    /// The layouts of its operands and result, as text.
    pub text: String,
    /// How each operand gets to the layout that it needs.
    pub routes: Vec<Route>,
    /// The layout of the result.
    pub result: Layout,
    /// The predicted seconds of those routes.
    pub redistribution_seconds: f64,
    /// The predicted seconds of the op itself.
    pub compute_seconds: f64,
}

/// The strategies of an op, starting with the one that it takes. It prints as a table.
#[derive(Clone, Debug)]
pub struct Strategies(Vec<StrategyCost>);

impl Strategies {
    /// All of them, cheapest first. There is always at least one.
    pub fn as_slice(&self) -> &[StrategyCost] {
        &self.0
    }

    pub(super) fn into_chosen(mut self) -> StrategyCost {
        self.0.swap_remove(0)
    }
}

impl fmt::Display for Strategies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>12} {:>10}  strategy", "redistribute", "compute")?;
        self.0.iter().try_for_each(|strategy| {
            let [moving, working] = [strategy.redistribution_seconds, strategy.compute_seconds].map(format_seconds);
            write!(f, "\n{moving:>12} {working:>10}  {}", strategy.text)
        })
    }
}

impl World {
    /// The plan that running a graph eagerly would follow, to set beside a searched one. `stored` gives the layout of
    /// each input, parameter and state, and routes are priced over `phases`.
    pub fn greedy_plan(
        &self,
        graph: &Graph,
        phases: &[Phase],
        stored: impl Fn(ValueId) -> Layout,
    ) -> Result<Plan, Error> {
        let mut nodes: Vec<Arc<NodePlan>> = Vec::new();
        for value in graph.values() {
            let node = graph.node(value);
            let (routes, result) = if node.op().is_source() {
                (Vec::new(), stored(value))
            } else {
                let held: Vec<_> = node.operands().iter().map(|operand| &nodes[operand.index()].result.from).collect();
                let chosen = self.price(graph, value, &held, phases)?.into_chosen();
                (chosen.routes, chosen.result)
            };
            nodes.push(Arc::new(NodePlan::new(routes, Route::new(result, Vec::new()))));
        }
        let output = |output: &Output| {
            let (ty, held) = (graph.ty(output.value), &nodes[output.value.index()].result.from);
            let kept = held.splits().iter().copied().filter(|split| output.batched && split.dim == 0);
            self.route(ty, held, &Layout::new(ty, kept)?, phases)
        };
        let outputs = graph.outputs().iter().map(output).collect::<Result<_, _>>()?;
        Ok(Plan::new(self.mesh().clone(), nodes, outputs))
    }

    pub(super) fn route(&self, ty: &TensorType, from: &Layout, to: &Layout, phases: &[Phase]) -> Result<Route, Error> {
        if from == to {
            return Ok(Route::new(from.clone(), Vec::new()));
        }
        let pricer = Pricer::new(&self.0.cluster, self.mesh(), phases)?;
        let router = Router::new(ty, self.mesh(), vec![from.clone(), to.clone()], |hop| pricer.hop(hop))?;
        router.route(0, 1).ok_or_else(|| Error::new(format!("no route reaches {}", to.text(ty, self.mesh()))))
    }

    pub(super) fn price(
        &self,
        graph: &Graph,
        value: ValueId,
        held: &[&Layout],
        phases: &[Phase],
    ) -> Result<Strategies, Error> {
        let (mesh, types, op) = (self.mesh(), graph.types(value), graph.node(value).op());
        let pricer = Pricer::new(&self.0.cluster, mesh, phases)?;
        let all = lock(&self.0.rules).strategies(graph, value, mesh);
        // In each operand's router, layout 0 is where it is, and layout i + 1 is where strategy i needs it.
        let router = |(operand, &from): (usize, &&Layout)| {
            let needed = all.iter().map(|strategy| strategy.operands()[operand].clone());
            Router::new(types[operand], mesh, [from.clone()].into_iter().chain(needed).collect(), |hop| pricer.hop(hop))
        };
        let routers = held.iter().enumerate().map(router).collect::<Result<Vec<_>, _>>()?;
        let usable = all.iter().enumerate().filter(|(_, s)| !op.updates_in_place() || s.operands()[0] == *held[0]);
        let priced = usable.filter_map(|(index, strategy)| {
            Some(StrategyCost {
                text: strategy.text(&types, mesh),
                routes: routers.iter().map(|router| router.route(0, index + 1)).collect::<Option<_>>()?,
                result: strategy.result().clone(),
                redistribution_seconds: routers.iter().map(|router| router.cost(0, index + 1)).sum(),
                compute_seconds: node_cost(&pricer, graph, value, strategy.operands(), strategy.result()).seconds,
            })
        });
        let mut priced: Vec<StrategyCost> = priced.collect();
        priced.sort_by(|a, b| {
            a.redistribution_seconds
                .total_cmp(&b.redistribution_seconds)
                .then(a.compute_seconds.total_cmp(&b.compute_seconds))
        });
        if priced.is_empty() {
            return Err(Error::new(format!("{} cannot update its state in that layout", graph.describe(value))));
        }
        Ok(Strategies(priced))
    }
}
