//! Faults that users of other systems reported, each as a small case with the right value.

use std::collections::BTreeMap;

use shardwright::{Options, Planned, plan_graph};
use shardwright_comm::Cluster;
use shardwright_ir::{Builder, DType, Demand, Error, Layout, Mask, Mesh, Pin, Reduction, Tensor, Unary, ValueId};
use shardwright_passes::Program;

use crate::plans::cpus;

/// A graph whose inputs are pinned to layouts, so that the search must start from those.
#[derive(Default)]
struct Case {
    b: Builder,
    inputs: Vec<(String, Tensor)>,
    pins: Vec<(ValueId, &'static str)>,
    memory: Option<u64>,
}

fn count(n: usize) -> Vec<f32> {
    (0..n).map(|index| index as f32).collect()
}

impl Case {
    fn tensor(&mut self, tensor: Tensor) -> ValueId {
        let name = format!("x{}", self.inputs.len());
        let value = self.b.input(&name, tensor.dtype(), tensor.shape().iter().copied()).unwrap();
        self.inputs.push((name, tensor));
        value
    }

    fn input(&mut self, shape: &[usize], elements: &[f32], layout: &'static str) -> ValueId {
        let value = self.tensor(Tensor::from_f32(shape, elements).unwrap());
        self.pinned(Ok(value), layout)
    }

    fn pinned(&mut self, value: Result<ValueId, Error>, layout: &'static str) -> ValueId {
        let value = value.unwrap();
        self.pins.push((value, layout));
        value
    }

    fn run(mut self, mesh: &str, build: impl FnOnce(&mut Self) -> Result<ValueId, Error>) -> (Vec<f32>, Planned) {
        let output = build(&mut self).unwrap();
        self.b.output("y", output).unwrap();
        let (graph, mesh) = (self.b.finish().unwrap(), mesh.parse::<Mesh>().unwrap());
        let pin =
            |&(value, text)| Pin::new(value, Demand::Layout(Layout::parse(text, graph.ty(value), &mesh).unwrap()));
        let pins: Vec<Pin> = self.pins.iter().filter(|_| mesh.ranks() > 1).map(pin).collect();
        let mut options = Options::default();
        (options.cluster, options.mesh, options.memory) = (Some(cpus(&mesh)), Some(mesh), self.memory);
        let planned = plan_graph(graph, &[], &pins, &options).unwrap();
        let inputs: Vec<_> = self.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        (planned.session(&BTreeMap::new()).unwrap().run(&inputs).unwrap()[0].to_f32(), planned)
    }
}

fn result(mesh: &str, build: impl FnOnce(&mut Case) -> Result<ValueId, Error>) -> Vec<f32> {
    Case::default().run(mesh, build).0
}

fn program(planned: &Planned) -> String {
    Program::new(planned.graph(), planned.plan(), &Cluster::cpu(4, 1 << 30).unwrap()).unwrap().to_string()
}

#[test]
fn a_bias_on_a_pending_sum_is_added_once() {
    let (y, planned) = Case::default().run("tp=2", |case| {
        let x = case.input(&[1, 4], &[1.0, 2.0, 3.0, 4.0], "S1");
        let (weight, bias) = (case.input(&[1, 4], &[1.0; 4], "S1"), case.input(&[1], &[100.0], "R"));
        let y = case.b.linear(x, weight, Some(bias));
        Ok(case.pinned(y, "P"))
    });
    assert_eq!(y, [110.0]);
    insta::assert_snapshot!(program(&planned));
}

/// The sum of a split vector, held pending, and then a function of it.
fn of_a_pending_sum(terms: &[f32], function: Unary) -> Vec<f32> {
    result("tp=2", |case| {
        let x = case.input(&[terms.len()], terms, "S0");
        let sum = case.b.reduce(Reduction::Sum, x, &[0], false);
        let sum = case.pinned(sum, "P");
        case.b.unary(function, sum)
    })
}

#[test]
fn a_scalar_on_a_pending_sum_is_added_once() {
    assert_eq!(of_a_pending_sum(&count(10), Unary::Offset(10.0.into())), [55.0]);
}

#[test]
fn a_non_linear_op_waits_for_a_pending_sum() {
    assert_eq!(of_a_pending_sum(&[3.0, -5.0], Unary::Relu), [0.0]);
}

#[test]
fn a_mean_of_uneven_or_empty_shards_weighs_each_element_alike() {
    for (rows, mean) in [(3, 5.5), (1, 1.5)] {
        let y = result("tp=2", |case| {
            let x = case.input(&[rows, 4], &count(4 * rows), "S0");
            let mean = case.b.mean(x, &[0, 1], false);
            Ok(case.pinned(mean, "P"))
        });
        assert!((y[0] - mean).abs() < 1e-6, "{y:?}");
    }
}

#[test]
fn a_reshape_across_a_split_dim_keeps_the_order() {
    let y = result("tp=4", |case| {
        let x = case.input(&[12, 8], &count(96), "S1");
        case.b.reshape(x, [16, 6])
    });
    assert_eq!(y, count(96));
}

#[test]
fn nested_splits_keep_their_order() {
    let mesh: Mesh = "dp=2,tp=2".parse().unwrap();
    for (length, held) in [(8, "01 45 23 67"), (5, "01 3 2 4"), (6, "01 34 2 5")] {
        let (y, planned) = Case::default().run("dp=2,tp=2", |case| {
            let x = case.input(&[length], &count(length), "((tp, dp))");
            case.b.unary(Unary::Abs, x)
        });
        assert_eq!(y, count(length));
        let (ty, layout) = (planned.graph().ty(planned.graph().outputs()[0].value), &planned.plan().stages[0].nodes[0]);
        let digits = |rank| -> String {
            layout
                .result
                .from
                .shard(ty, &mesh, rank)
                .ranges(0)
                .iter()
                .cloned()
                .flatten()
                .map(|i| i.to_string())
                .collect()
        };
        assert_eq!([0, 1, 2, 3].map(digits).join(" "), held);
    }
}

#[test]
fn fewer_kv_heads_than_ranks_are_shared() {
    let attend = |mesh| {
        Case::default().run(mesh, |case| {
            let wave = |n, rate: f32| count(n).iter().map(|x| (x * rate).sin()).collect::<Vec<_>>();
            let q = case.input(&[1, 3, 16], &wave(48, 0.7), "S2");
            let [k, v] = [1.3, 2.1].map(|rate| case.input(&[1, 3, 8], &wave(24, rate), "(None, None, tp/2)"));
            let heads =
                [case.b.reshape(q, [1, 3, 4, 4])?, case.b.reshape(k, [1, 3, 2, 4])?, case.b.reshape(v, [1, 3, 2, 4])?];
            let y = case.b.attention(heads, None, Mask::Causal, 0.5);
            Ok(case.pinned(y, "S2"))
        })
    };
    let ((one, _), (four, planned)) = (attend("tp=1"), attend("tp=4"));
    assert!(one.iter().zip(&four).all(|(one, four)| (one - four).abs() < 1e-6), "{one:?} {four:?}");
    insta::assert_snapshot!(program(&planned));
}

#[test]
fn the_budget_counts_activations() {
    let (y, planned) = Case { memory: Some(12 << 10), ..Case::default() }.run("tp=4", |case| {
        let ids = case.tensor(Tensor::from_i32(&[8, 16], &[3; 128])?);
        let table = case.tensor(Tensor::from_f32(&[16, 32], &count(512))?);
        let rows = case.b.embedding(table, ids, DType::F32)?;
        case.b.reduce(Reduction::Sum, rows, &[0, 1, 2], false)
    });
    assert_eq!(y, [128.0 * count(128)[96..].iter().sum::<f32>()]);
    assert!(planned.report().unwrap().peak_bytes <= 12 << 10);
}
