//! The checker. It shares no logic with the rules, the route finder or the search.
//!
//! It asks which elements each rank holds, and from that alone whether each op and each step yields what the plan
//! says. Nodes and steps that repeat are checked once.

mod cuts;
mod gradient;
mod op;
mod ring;
mod step;
mod timetable;

use hashbrown::HashSet;
use shardwright_ir::{Error, Graph, Layout, Mesh, NodePlan, Op, Plan, Route, Step, TensorType, ValueId};

pub use self::timetable::check_timetable;

/// A mesh of more ranks than this is checked on a sample of them, since the work grows with ranks times peers.
const EXHAUSTIVE_RANKS: usize = 32;

/// Fails, naming the node and the fault, unless running the plan gives what one device would.
pub fn check(graph: &Graph, plan: &Plan) -> Result<(), Error> {
    let [stage] = &plan.stages[..] else {
        return Err(Error::new(format!(
            "the plan has {} entries in `stages`, and its pipeline stages must share one",
            plan.stages.len()
        )));
    };
    let (planned, real) = ((stage.nodes.len(), stage.outputs.len()), (graph.values().len(), graph.outputs().len()));
    require(planned == real, || {
        format!("the plan has {} nodes and {} outputs, the graph {} and {}", planned.0, planned.1, real.0, real.1)
    })?;
    require(stage.first_device == 0, || "a plan with one stage must start at device 0".to_owned())?;
    let ranks = stage.mesh.ranks();
    let sample = match ranks {
        ..=EXHAUSTIVE_RANKS => (0..ranks).collect(),
        _ => vec![0, 1, ranks / 3, ranks / 2 + 1, ranks - 1],
    };
    let mut checker = Checker { graph, mesh: &stage.mesh, sample, held: Vec::new(), steps: HashSet::new() };
    let mut ops = HashSet::new();
    for (value, node) in graph.values().zip(&stage.nodes) {
        // Nodes that share a plan, an op and types need only be joined to their own operands.
        let known = !ops.insert((std::sync::Arc::as_ptr(node), graph.node(value).op(), graph.types(value)));
        let checked = checker.node(value, node, known);
        checked.map_err(|error| error.within(format!("the plan is wrong at {}", graph.describe(value))))?;
        checker.held.push(node.result.to());
    }
    for (output, route) in graph.outputs().iter().zip(&stage.outputs) {
        let end = route.to();
        let whole = end.reduction().is_none() && end.splits().iter().all(|split| output.batched && split.dim == 0);
        (checker.start(output.value, route))
            .and_then(|()| checker.route(graph.ty(output.value), route))
            .and_then(|()| require(whole, || "it does not end up whole".to_owned()))
            .map_err(|error| error.within(format!("the plan is wrong at output `{}`", output.name)))?;
    }
    checker.gradients(plan)?;
    let Some(pipelining) = &plan.pipelining else { return Ok(()) };
    cuts::check(graph, plan, pipelining).map_err(|error| error.within("the plan's pipeline is wrong"))
}

fn require(holds: bool, fault: impl FnOnce() -> String) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::new(fault())) }
}

struct Checker<'a> {
    graph: &'a Graph,
    mesh: &'a Mesh,
    sample: Vec<usize>,
    held: Vec<&'a Layout>,
    steps: HashSet<(&'a TensorType, &'a Layout, &'a Step)>,
}

impl<'a> Checker<'a> {
    fn node(&mut self, value: ValueId, plan: &'a NodePlan, known: bool) -> Result<(), Error> {
        let node = self.graph.node(value);
        let (planned, real) = (plan.operands.len(), node.operands().len());
        require(planned == real, || format!("it has {real} operands, not {planned}"))?;
        node.operands().iter().zip(&plan.operands).try_for_each(|(&operand, route)| self.start(operand, route))?;
        if known {
            return Ok(());
        }
        let types = self.graph.types(value);
        let routes = plan.operands.iter().chain([&plan.result]);
        types.iter().zip(routes).try_for_each(|(ty, route)| self.route(ty, route))?;
        if node.op().is_source() {
            let plain = plan.result.steps.is_empty() && plan.result.from.reduction().is_none();
            return require(plain, || "it must be held as it is stored, with nothing pending".to_owned());
        }
        let copied = node.op().updates_in_place() && !plan.operands[0].steps.is_empty();
        require(!copied, || "it would update a converted copy, not the state itself".to_owned())?;
        let layouts: Vec<&Layout> = plan.operands.iter().map(Route::to).chain([&plan.result.from]).collect();
        let signature = self.graph.signature(value);
        let after_a_lap = ring::after_a_lap(&signature, &types, &layouts)?;
        let layouts = after_a_lap.as_ref().map_or(layouts, |layouts| layouts.iter().collect());
        op::check(&signature, &types, &layouts, self.mesh, &self.sample)
    }

    /// A route must start from the layout that its value is held in.
    fn start(&self, value: ValueId, route: &Route) -> Result<(), Error> {
        let sliced = *self.graph.node(value).op() == Op::Input && route.from.reduction().is_none();
        let fault = || format!("{} is not held in the layout that it is read from", self.graph.describe(value));
        require(sliced || route.from == *self.held[value.index()], fault)
    }

    fn route(&mut self, ty: &'a TensorType, route: &'a Route) -> Result<(), Error> {
        let mut layouts = [&route.from].into_iter().chain(route.steps.iter().map(|step| &step.to));
        let foreign = || format!("a layout was not made for {ty} on {}", self.mesh);
        require(layouts.all(|layout| layout.suits(ty, self.mesh)), foreign)?;
        for (from, step) in route.hops() {
            if self.steps.insert((ty, from, step)) {
                step::check(ty, from, step, self.mesh, &self.sample).map_err(|error| {
                    let (from, to) = (from.text(ty, self.mesh), step.to.text(ty, self.mesh));
                    error.within(format!("no {} leads from {from} to {to}", step.kind))
                })?;
            }
        }
        Ok(())
    }
}
