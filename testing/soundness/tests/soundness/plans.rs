//! Plans made by hand from a layout for each tensor, and running them against the reference.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use shardwright_comm::{Cluster, Hop, Router};
use shardwright_exec::Session;
use shardwright_ir::{
    Collective, DType, Graph, Layout, Mesh, Move, NodePlan, Op, Pipelining, Plan, Route, Schedule, Split, Step,
    TensorType, ValueId,
};
use shardwright_passes::Program;
use shardwright_rules::Strategy;

use crate::dice::Dice;
use crate::gpus::are_tested;
use crate::random_graph::Sample;
use crate::reference::{Array, evaluate};

/// The layouts in which a node reads its operands, makes its result, and holds it.
#[derive(Clone, Debug)]
pub(crate) struct Placed {
    pub(crate) operands: Vec<Layout>,
    pub(crate) result: Layout,
    pub(crate) held: Layout,
}

impl Placed {
    pub(crate) fn new(operands: Vec<Layout>, result: Layout) -> Self {
        Self { operands, held: result.clone(), result }
    }

    pub(crate) fn by(strategy: &Strategy) -> Self {
        Self::new(strategy.operands().to_vec(), strategy.result().clone())
    }
}

type Cost<'a> = Box<dyn Fn(&Hop<'_>) -> f64 + 'a>;

/// Joins layouts up with routes.
pub(crate) struct Planner<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) mesh: &'a Mesh,
    cost: Cost<'a>,
    routes: RefCell<HashMap<(&'a TensorType, [Layout; 2]), Route>>,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(graph: &'a Graph, mesh: &'a Mesh, cost: impl Fn(&Hop<'_>) -> f64 + 'a) -> Self {
        Self { graph, mesh, cost: Box::new(cost), routes: RefCell::default() }
    }

    /// Gives each collective a random price, so that every kind is sometimes the cheapest.
    pub(crate) fn whimsical(graph: &'a Graph, mesh: &'a Mesh, dice: &Dice) -> Self {
        let prices: HashMap<_, _> = Collective::ALL.iter().map(|&kind| (kind, dice.pick(&[0.1, 1.0, 10.0]))).collect();
        Self::new(graph, mesh, move |hop| match hop.kind {
            Move::Collective(kind) => prices[&kind] * (16 + hop.bytes(&[])) as f64,
            _ => 1.0,
        })
    }

    /// Everything replicated, but for the probes, of which each rank computes its own row.
    pub(crate) fn replicated(&self) -> Vec<Placed> {
        let placed = |value| {
            let node = self.graph.node(value);
            let rows = |value| Layout::new(self.graph.ty(value), self.mesh.axes().map(|a| Split::new(0, a))).unwrap();
            match node.path() {
                "probe" => Placed::new(vec![rows(node.operands()[0]), Layout::replicated()], rows(value)),
                _ => Placed::new(vec![Layout::replicated(); node.operands().len()], Layout::replicated()),
            }
        };
        self.graph.values().map(placed).collect()
    }

    /// A reduction of terms that ends in `layout`, where each rank has terms of its own for what is pending.
    pub(crate) fn terms(&self, value: ValueId, layout: &Layout) -> Placed {
        let ty = self.graph.ty(self.graph.node(value).operands()[0]);
        let shifted = layout.splits().iter().copied().map(|mut split| {
            split.dim += 1;
            split
        });
        let terms = Layout::new(ty, layout.pending().iter().map(|&axis| Split::new(0, axis)).chain(shifted));
        Placed::new(vec![terms.unwrap()], layout.clone())
    }

    /// A plan in which one op has these layouts, and its operands are made in them with no conversion.
    pub(crate) fn around(&self, value: ValueId, op: Placed) -> Plan {
        let mut placed = self.replicated();
        for (&operand, layout) in self.graph.node(value).operands().iter().zip(&op.operands) {
            if self.graph.node(operand).path() == "terms" {
                placed[operand.index()] = self.terms(operand, layout);
            }
        }
        placed[value.index()] = op;
        self.plan(&placed)
    }

    pub(crate) fn plan(&self, placed: &[Placed]) -> Plan {
        // State is stored as its one writer reads it.
        let held = |value: ValueId| match (self.graph.node(value).op(), self.graph.users(value).next()) {
            (Op::State, Some((writer, _))) => &placed[writer.index()].operands[0],
            _ => &placed[value.index()].held,
        };
        let read = |value: ValueId, to: &Layout| {
            if *self.graph.node(value).op() != Op::Input {
                return self.route(value, held(value), to);
            }
            let defer = to.reduction().map(|_| Step::new(Move::Defer, to.pending().to_vec(), to.clone()));
            Route::new(to.resolved(), defer.into_iter().collect())
        };
        let node = |(value, own): (ValueId, &Placed)| {
            let node = self.graph.node(value);
            let operands = node.operands().iter().zip(&own.operands).map(|(&operand, to)| read(operand, to)).collect();
            let made = if node.op().is_source() { held(value) } else { &own.result };
            Arc::new(NodePlan::new(operands, self.route(value, made, held(value))))
        };
        let whole = Layout::replicated();
        let outputs =
            self.graph.outputs().iter().map(|o| read(o.value, if o.batched { held(o.value) } else { &whole }));
        Plan::new(self.mesh.clone(), self.graph.values().zip(placed).map(node).collect(), outputs.collect())
    }

    pub(crate) fn route(&self, value: ValueId, from: &Layout, to: &Layout) -> Route {
        if from == to {
            return Route::new(from.clone(), Vec::new());
        }
        let (ty, ends) = (self.graph.ty(value), [from.clone(), to.clone()]);
        let find = |(_, ends): &(_, [Layout; 2])| {
            let name = format!("{} to {} of {ty} on {}", from.text(ty, self.mesh), to.text(ty, self.mesh), self.mesh);
            let router = Router::new(ty, self.mesh, ends.to_vec(), &self.cost);
            router.ok().and_then(|router| router.route(0, 1)).unwrap_or_else(|| panic!("no route from {name}"))
        };
        self.routes.borrow_mut().entry((ty, ends)).or_insert_with_key(find).clone()
    }
}

pub(crate) fn cpus(mesh: &Mesh) -> Cluster {
    Cluster::cpu(mesh.ranks(), 1 << 30).unwrap()
}

/// What the plans under test run on.
pub(crate) fn devices(mesh: &Mesh) -> Cluster {
    if are_tested() { Cluster::preset(&format!("h100:{}", mesh.ranks())).unwrap() } else { cpus(mesh) }
}

/// The same for all the stages of a plan.
pub(crate) fn devices_of(plan: &Plan) -> Cluster {
    devices(plan.mesh()).with_devices(plan.mesh().ranks() * plan.pipeline_stages()).unwrap()
}

/// The plan cut at random nodes, unless the checker refuses every try.
pub(crate) fn in_random_stages(graph: &Graph, plan: &Plan, dice: &Dice) -> Option<Plan> {
    let attempt = |_| {
        let stages = 2 + dice.below(if plan.mesh().ranks() > 2 { 1 } else { 3 });
        let schedule = dice.pick(SCHEDULES);
        let virtual_stages =
            if schedule == Schedule::Interleaved && plan.training.is_some() { 1 + dice.below(3) } else { 1 };
        let mut cuts = dice.shuffled(1..graph.values().len());
        cuts.truncate(stages * virtual_stages - 1);
        cuts.sort_unstable();
        let mut staged = plan.clone();
        staged.pipelining = Some(Pipelining::new(stages, cuts, schedule));
        shardwright_passes::check(graph, &staged).is_ok().then_some(staged)
    };
    (0..8).find_map(attempt)
}

pub(crate) const SCHEDULES: &[Schedule] =
    &[Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::Interleaved, Schedule::ZeroBubble];

/// A sample with the reference's outputs.
pub(crate) struct Expected<'a> {
    sample: &'a Sample,
    outputs: Vec<Array>,
    /// As a share of the largest output, or of 1.
    tolerance: f64,
}

impl<'a> Expected<'a> {
    pub(crate) fn new(sample: &'a Sample) -> Self {
        let graph = &sample.graph;
        let rounds = |dtype| graph.values().any(|v| graph.ty(v).dtype() == dtype && !graph.node(v).op().is_source());
        let tolerance = [(DType::Bf16, 0.04), (DType::F16, 0.005)].iter().find(|t| rounds(t.0)).map_or(1e-4, |t| t.1);
        Self { sample, outputs: evaluate(graph, &sample.sources, &sample.sizes), tolerance }
    }

    /// For a graph whose arithmetic never rounds.
    pub(crate) fn exactly(self) -> Self {
        Self { tolerance: 0.0, ..self }
    }

    /// Panics unless the plan passes the checker and gives these outputs. Returns what each rank received.
    pub(crate) fn check(&self, plan: &Plan) -> (Program, Vec<u64>) {
        let (Sample { graph, sources, sizes }, mesh) = (self.sample, &plan.stages[0].mesh);
        let program =
            Program::new(graph, plan, &devices_of(plan)).unwrap_or_else(|e| panic!("{e}\non {mesh}\n{graph}"));
        let context = || format!("on {mesh} at {sizes:?}\n{program}");
        let inputs: Vec<_> = program.inputs().iter().map(|(name, _)| (name.as_str(), &sources[name])).collect();
        let mut session = Session::new(&program, sources).unwrap();
        // The second run finds the arena full of the first one's values.
        for _ in 0..2 {
            let outputs = session.run(&inputs).unwrap_or_else(|error| panic!("{error} {}", context()));
            for (ours, theirs) in outputs.iter().zip(&self.outputs) {
                assert_eq!(ours.shape(), theirs.shape, "{}", context());
                let allowed = self.tolerance * theirs.elements.iter().fold(1.0, |most, x| x.abs().max(most));
                for (at, (ours, theirs)) in ours.to_f32().into_iter().zip(&theirs.elements).enumerate() {
                    let close = (f64::from(ours) - theirs).abs() <= allowed;
                    assert!(close, "element {at} is {ours} and not {theirs} {}", context());
                }
            }
        }
        (program, session.bytes_received())
    }
}
