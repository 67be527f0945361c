//! Explanations add up, alternatives are real searches, and the page keeps to itself.

mod breakdown;
mod page;
mod training;
mod why;

use shardwright::ir::{Binary, Builder, DType, Error, Graph, Pin, Unary};
use shardwright::{Cluster, Model, Options, Planned, Progress, plan, plan_graph};

/// Residual MLPs, each `up` and then `down`, under `{prefix}.N`.
fn stack(prefix: &str, layers: usize) -> Graph {
    let build = || -> Result<Graph, Error> {
        let mut b = Builder::new();
        let mut x = b.input("x", DType::Bf16, [64, 4096])?;
        for layer in 0..layers {
            x = b.module(&format!("{prefix}.{layer}"), |b| {
                let linear = |b: &mut Builder, x, shape: [usize; 2]| {
                    let weight = b.parameter("weight", DType::Bf16, shape)?;
                    b.linear(x, weight, None)
                };
                let hidden = b.module("up", |b| linear(b, x, [32768, 4096]))?;
                let hidden = b.module("act", |b| b.unary(Unary::Relu, hidden))?;
                let y = b.module("down", |b| linear(b, hidden, [4096, 32768]))?;
                b.binary(Binary::Add, x, y)
            })?;
        }
        b.output("y", x)?;
        b.finish()
    };
    build().unwrap()
}

fn on(mesh: &str) -> Options {
    let mut options = Options::default();
    options.mesh = Some(mesh.parse().unwrap());
    options.cluster = Some(Cluster::preset(&format!("h100:{}", options.mesh.as_ref().unwrap().ranks())).unwrap());
    options
}

fn plan_stack(layers: usize, pins: &[Pin], options: &Options) -> Planned {
    plan_graph(stack("layers", layers), &[], pins, options).unwrap()
}

fn plan_preset(name: &str, options: &Options) -> Planned {
    plan(&Model::open(name, Progress::default()).unwrap(), options).unwrap()
}

#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() <= 1e-9 * expected, "{found} is not {expected}");
}
