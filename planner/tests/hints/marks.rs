//! Random marks on random graphs.

use std::ops::Range;

use proptest::prelude::*;
use shardwright::ir::{self, Binary, Builder, DType, Graph, Mesh, Reduction, Tensor, Unary, ValueId};
use shardwright::{Cluster, Options, PlanFile, Planned, SeededWeights, plan_graph};
use shardwright_passes::Program;

use crate::{held, options, tiny};

const MESHES: [&str; 5] = ["a=2", "a=3", "a=2,b=2", "a=3,b=2", "a=2,b=1,c=2"];

/// Adds an op, chosen by `kind`, on the latest value and perhaps an earlier one of its shape.
fn random_op(b: &mut Builder, values: &[ValueId], kind: u8, pick: usize) -> Result<ValueId, ir::Error> {
    let x = values[values.len() - 1];
    let shape = b.ty(x).shape(&[]).to_vec();
    let (dim, last) = (pick % shape.len(), shape[shape.len() - 1]);
    let alike: Vec<ValueId> = values.iter().copied().filter(|&value| b.ty(value) == b.ty(x)).collect();
    match kind {
        0 | 1 => {
            let weight = b.parameter("weight", DType::F32, [1 + pick % 7, last])?;
            let bias = (kind == 1).then(|| b.parameter("bias", DType::F32, [1 + pick % 7])).transpose()?;
            b.linear(x, weight, bias)
        }
        2 => b.binary(Binary::Add, x, alike[pick % alike.len()]),
        3 => b.binary(Binary::Mul, x, alike[pick % alike.len()]),
        4 => b.softmax(x, dim),
        5 => b.parameter("weight", DType::F32, [last]).and_then(|weight| b.rms_norm(x, weight, 0.1)),
        6 => b.transpose(x, &(0..shape.len()).map(|at| (at + 1) % shape.len()).collect::<Vec<_>>()),
        7 => b.reduce(if pick.is_multiple_of(2) { Reduction::Sum } else { Reduction::Max }, x, &[dim], true),
        8 if shape.len() == 3 => b.reshape(x, [shape[0], shape[1] * last]),
        8 if last.is_multiple_of(2) => b.reshape(x, [shape[0], 2, last / 2]),
        _ => b.unary(Unary::Tanh, x),
    }
}

/// A graph with each op in a module of its own, and all that a mark can name in it.
fn random_graph(shape: &[usize], ops: &[(u8, usize)]) -> (Graph, Vec<(String, ValueId)>) {
    let mut b = Builder::new();
    let mut values = vec![b.input("x", DType::F32, shape.iter().copied()).unwrap()];
    for (index, &(kind, pick)) in ops.iter().enumerate() {
        values.push(b.module(&format!("ops.{index}"), |b| random_op(b, &values, kind, pick)).unwrap());
    }
    b.output("y", values[ops.len()]).unwrap();
    let graph = b.finish().unwrap();
    let named = graph.values().map(|value| (graph.node(value).path().to_owned(), value));
    let names = named.chain([("y".to_owned(), values[ops.len()])]).collect();
    (graph, names)
}

/// For each dim, the axes that split it, major first. Each axis draws a dim or none, and a place in the order.
fn random_spec(dims: usize, mesh: &Mesh, draws: &[(usize, u8)]) -> Vec<Vec<usize>> {
    let mut axes: Vec<usize> = (0..mesh.axes().len()).collect();
    axes.sort_by_key(|&axis| draws[axis].1);
    (0..dims).map(|dim| axes.iter().copied().filter(|&axis| draws[axis].0 % (dims + 1) == dim).collect()).collect()
}

/// The spec as Python prints it, with every other axis by its name.
fn as_python(spec: &[Vec<usize>]) -> String {
    let axis = |&axis: &usize| ["'a'", "1", "'c'"][axis];
    let entry = |axes: &Vec<usize>| match &axes[..] {
        [] => "None,".to_owned(),
        [only] => format!("{},", axis(only)),
        nested => format!("({}),", nested.iter().map(axis).collect::<Vec<_>>().join(", ")),
    };
    format!("({})", spec.iter().map(entry).collect::<Vec<_>>().join(" "))
}

/// The indices of a dim that a rank should hold: nested chunks, each ceil-sized.
fn chunk(length: usize, axes: &[usize], mesh: &Mesh, rank: usize) -> Range<usize> {
    axes.iter().filter_map(|&axis| mesh.axes().nth(axis)).fold(0..length, |range, axis| {
        let step = range.len().div_ceil(axis.size());
        let start = range.end.min(range.start + step * mesh.coordinate(rank, axis));
        start..range.end.min(start + step)
    })
}

fn run(planned: &Planned, shape: &[usize]) -> Vec<f32> {
    let x: Vec<f32> = (0..shape.iter().product()).map(|index: usize| (index as f32 * 1.7).sin()).collect();
    let mut session = planned.session(&SeededWeights::new(planned.graph(), 1)).unwrap();
    session.run(&[("x", &Tensor::from_f32(shape, &x).unwrap())]).unwrap()[0].to_f32()
}

proptest! {
    #[test]
    fn each_marked_value_runs_in_exactly_its_layout_and_the_result_is_one_ranks(
        mesh in prop::sample::select(&MESHES[..]),
        shape in prop::collection::vec(1..7usize, 2..=3),
        ops in prop::collection::vec((0..10u8, 0..420usize), 1..7),
        marks in prop::collection::vec((0..420usize, prop::array::uniform3((0..12usize, 0..9u8))), 1..6),
    ) {
        let (mesh, (graph, names)): (Mesh, _) = (mesh.parse().unwrap(), random_graph(&shape, &ops));
        let mut options = Options::default();
        options.ranks = Some(1);
        let alone = plan_graph(graph.clone(), &[], &[], &options).unwrap();
        (options.ranks, options.mesh) = (None, Some(mesh.clone()));
        let mut wanted = std::collections::BTreeMap::new();
        for (pick, draws) in marks {
            let (name, value) = &names[pick % names.len()];
            let spec = random_spec(graph.ty(*value).dims(), &mesh, &draws);
            options.hints.mark_sharding(name, &as_python(&spec));
            wanted.insert(*value, spec);
        }
        // By way of its file, which must keep the marks and agree that the plan meets them.
        let json = plan_graph(graph.clone(), &[], &[], &options).unwrap().to_file().to_json();
        let mut options = Options::default();
        options.plan = Some(PlanFile::from_json(&json).unwrap());
        let planned = plan_graph(graph.clone(), &[], &[], &options).unwrap();

        let program = Program::new(&graph, planned.plan(), &Cluster::cpu(mesh.ranks(), 1 << 30).unwrap()).unwrap();
        for (value, spec) in wanted {
            let (ty, layout) = (graph.ty(value), planned.plan().stages[0].nodes[value.index()].result.to());
            prop_assert_eq!(layout.reduction(), None);
            prop_assert!(program.buffers().iter().any(|buffer| buffer.ty == *ty && buffer.layout == *layout));
            for (rank, dim) in (0..mesh.ranks()).flat_map(|rank| (0..ty.dims()).map(move |dim| (rank, dim))) {
                let found: Vec<usize> = layout.shard(ty, &mesh, rank).ranges(dim).iter().cloned().flatten().collect();
                prop_assert_eq!(found, chunk(ty.sizes()[dim].bound(), &spec[dim], &mesh, rank).collect::<Vec<_>>());
            }
        }
        let (ours, theirs) = (run(&planned, &shape), run(&alone, &shape));
        let scale = theirs.iter().fold(1.0, |largest: f32, y| largest.max(y.abs()));
        // Sums of sums that are squared again and again may overflow on any number of ranks.
        prop_assume!(scale < 1e30);
        prop_assert_eq!(ours.len(), theirs.len());
        prop_assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= 1e-3 * scale), "{ours:?} {theirs:?}");
    }
}

#[test]
fn a_spec_reads_as_pasted_from_python() {
    let cases = [
        ("(dp,None,tp)", "(dp, None, tp)"),
        ("('dp', None, \"tp\")", "(dp, None, tp)"),
        ("(0, None, 1,)", "(dp, None, tp)"),
        ("['dp', None, ('tp',)]", "(dp, None, tp)"),
        ("jax.sharding.PartitionSpec('dp', (), 'tp')", "(dp, None, tp)"),
        ("P(None, ('tp', 0), None)", "(None, (tp, dp), None)"),
        ("('dp',), None, ('tp',)", "(dp, None, tp)"),
    ];
    for (spec, layout) in cases {
        let mut options = options("dp=2,tp=2", &[]);
        options.hints.mark_sharding("model.layers.0", spec);
        assert_eq!(held(&shardwright::plan(&tiny("llama3"), &options).unwrap(), "model.layers.0"), layout, "{spec}");
    }
}
