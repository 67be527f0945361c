//! Builds a graph of its own, plans it under a budget that forces a split, runs it, and checks it against one rank.
//!
//!     cargo xtask run-example mlp
#![expect(clippy::print_stdout, reason = "an example reports on a terminal")]

use shardwright::ir::{Binary, Builder, DType, Error, Graph, Tensor, Unary};
use shardwright::{Options, SeededWeights, plan_graph};

const WIDTH: usize = 512;

/// Four residual blocks, for any batch of up to 64 rows.
fn mlp() -> Result<Graph, Error> {
    let mut b = Builder::new();
    let rows = b.size("rows", 64)?;
    let mut x = b.input("x", DType::F32, [rows, WIDTH.into()])?;
    for block in 0..4 {
        x = b.module(&format!("blocks.{block}"), |b| {
            let hidden = b.module("up", |b| {
                let weight = b.parameter("weight", DType::Bf16, [4 * WIDTH, WIDTH])?;
                let bias = b.parameter("bias", DType::F32, [4 * WIDTH])?;
                b.linear(x, weight, Some(bias))
            })?;
            let hidden = b.unary(Unary::GeluTanh, hidden)?;
            let update = b.module("down", |b| {
                let weight = b.parameter("weight", DType::Bf16, [WIDTH, 4 * WIDTH])?;
                b.linear(hidden, weight, None)
            })?;
            b.binary(Binary::Add, x, update)
        })?;
    }
    b.output("y", x)?;
    b.finish()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The weights are 16 MiB, so no rank can hold them all.
    let mut options = Options::default();
    (options.ranks, options.param_memory) = (Some(2), Some(9 << 20));
    let sharded = plan_graph(mlp()?, &[], &[], &options)?;
    println!("{}\n", sharded.report()?);

    (options.ranks, options.param_memory) = (Some(1), None);
    let alone = plan_graph(mlp()?, &[], &[], &options)?;

    // Any `Weights` will do, such as a map from names to tensors.
    let weights = SeededWeights::new(sharded.graph(), 0);
    let elements: Vec<f32> = (0..40 * WIDTH).map(|index| (index as f32).sin()).collect();
    let x = Tensor::from_f32(&[40, WIDTH], &elements)?;
    let ours = sharded.session(&weights)?.run(&[("x", &x)])?[0].to_f32();
    let theirs = alone.session(&weights)?.run(&[("x", &x)])?[0].to_f32();

    let error = ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0);
    println!("check      {} values differ from one rank's by at most {error:.1e}", ours.len());
    if error < 1e-4 { Ok(()) } else { Err("the sharded run differs from one rank".into()) }
}
