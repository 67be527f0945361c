//! Plans that split every op, which a search would not do to tensors as small as a test's.

use std::sync::Arc;

use shardwright::ir::{Graph, Layout, Mesh, Move, NodePlan, Op, Plan, Route, Step, ValueId, Weights};
use shardwright::{Cluster, Program, Session, Tensors};
use shardwright_comm::Router;
use shardwright_rules::{Rules, Strategy};

/// Plans in which, between them, each op takes each of its strategies. Those that only pass a pending sum on are left
/// out, as a search leaves them out where nothing is pending.
pub(crate) fn every_strategy(graph: &Graph, mesh: &Mesh) -> Vec<Plan> {
    let mut rules = Rules::new();
    let own = |value: ValueId| {
        let addend = graph.signature(value).addend();
        let starts_whole = |strategy: &&Strategy| {
            strategy
                .operands()
                .iter()
                .enumerate()
                .all(|(at, layout)| layout.reduction().is_none() || Some(at) == addend)
        };
        rules.strategies(graph, value, mesh).iter().filter(starts_whole).cloned().collect()
    };
    let strategies: Vec<Vec<Strategy>> = graph.values().map(own).collect();
    let plan = |round: usize| {
        let chosen =
            |value: ValueId| &strategies[value.index()][(round + value.index()) % strategies[value.index()].len()];
        let read = |value: ValueId, to: &Layout| {
            if *graph.node(value).op() == Op::Input {
                let defer = to.reduction().map(|_| Step::new(Move::Defer, to.pending().to_vec(), to.clone()));
                return Route::new(to.resolved(), defer.into_iter().collect());
            }
            let ends = vec![chosen(value).result().clone(), to.clone()];
            if ends[0] == ends[1] {
                return Route::new(to.clone(), Vec::new());
            }
            Router::new(graph.ty(value), mesh, ends, |_| 1.0).unwrap().route(0, 1).unwrap()
        };
        let node = |value: ValueId| {
            let operands = graph.node(value).operands().iter().zip(chosen(value).operands());
            let operands = operands.map(|(&operand, to)| read(operand, to)).collect();
            Arc::new(NodePlan::new(operands, Route::new(chosen(value).result().clone(), Vec::new())))
        };
        let outputs = graph.outputs().iter().map(|output| read(output.value, &Layout::replicated()));
        Plan::new(mesh.clone(), graph.values().map(node).collect(), outputs.collect())
    };
    (0..strategies.iter().map(Vec::len).max().unwrap_or(0)).map(plan).collect()
}

pub(crate) fn run(graph: &Graph, plan: &Plan, weights: &dyn Weights, inputs: &Tensors) -> Result<Tensors, String> {
    let cluster = Cluster::cpu(plan.stages[0].mesh.ranks(), 1 << 30).unwrap();
    let program = Program::new(graph, plan, &cluster).map_err(|error| error.to_string())?;
    let fed: Vec<_> = program.inputs().iter().map(|(name, _)| (name.as_str(), &inputs[name])).collect();
    let mut session = Session::new(&program, weights).map_err(|error| error.to_string())?;
    let outputs = session.run(&fed).map_err(|error| error.to_string())?;
    Ok(graph.outputs().iter().map(|output| output.name.clone()).zip(outputs.iter().cloned()).collect())
}
