//! Two wildcard hints split a stack of MLPs as Megatron does, with one all-reduce a layer.
//!
//! `[1]` is a set of one character, as in PyTorch, so `layers.*.net[1]` selects `net1` in every layer.

use std::error::Error;

use shardwright::ir::{self, Builder, DType, Graph, Tensor, Unary, ValueId};
use shardwright::{Options, Planned, SeededWeights, Style, plan_graph};

const LAYERS: usize = 4;
const BATCH: usize = 8;
const WIDTH: usize = 64;

fn linear(b: &mut Builder, name: &str, x: ValueId, [inputs, outputs]: [usize; 2]) -> Result<ValueId, ir::Error> {
    b.module(name, |b| {
        let weight = b.parameter("weight", DType::F32, [outputs, inputs])?;
        let bias = b.parameter("bias", DType::F32, [outputs])?;
        b.linear(x, weight, Some(bias))
    })
}

fn stacked_mlp() -> Result<Graph, ir::Error> {
    let mut b = Builder::new();
    let mut x = b.input("x", DType::F32, [BATCH, WIDTH])?;
    for layer in 0..LAYERS {
        x = b.module(&format!("layers.{layer}"), |b| {
            let wide = linear(b, "net1", x, [WIDTH, 4 * WIDTH])?;
            let wide = b.unary(Unary::Relu, wide)?;
            linear(b, "net2", wide, [4 * WIDTH, WIDTH])
        })?;
    }
    b.output("y", x)?;
    b.finish()
}

fn plan(ranks: usize) -> Result<Planned, Box<dyn Error>> {
    let mut options = Options::default();
    options.mesh = Some(format!("tp={ranks}").parse()?);
    options.hints.parallelize_module("layers.*.net[1]", Style::colwise());
    options.hints.parallelize_module("layers.*.net[2]", Style::rowwise());
    Ok(plan_graph(stacked_mlp()?, &[], &[], &options)?)
}

fn run(planned: &Planned) -> Result<Vec<f32>, Box<dyn Error>> {
    let x: Vec<f32> = (0..BATCH * WIDTH).map(|index| (index as f32).sin()).collect();
    let mut session = planned.session(&SeededWeights::new(planned.graph(), 0))?;
    Ok(session.run(&[("x", &Tensor::from_f32(&[BATCH, WIDTH], &x)?)])?[0].to_f32())
}

fn difference_from_one_rank(planned: &Planned) -> Result<f32, Box<dyn Error>> {
    let differences = run(planned)?.into_iter().zip(run(&plan(1)?)?).map(|(a, b)| (a - b).abs());
    Ok(differences.max_by(f32::total_cmp).unwrap_or_default())
}

#[expect(clippy::print_stdout, reason = "an example shows its result")]
fn main() -> Result<(), Box<dyn Error>> {
    let planned = plan(4)?;
    println!("{}", planned.report()?);
    println!("\nthe result differs from one rank's by at most {:.1e}", difference_from_one_rank(&planned)?);
    Ok(())
}

#[test]
fn each_layer_has_one_all_reduce_and_the_result_is_one_ranks() {
    for ranks in 2..=4 {
        let planned = plan(ranks).unwrap();
        let collectives = planned.report().unwrap().collectives;
        assert_eq!((collectives["all_reduce"], collectives.values().sum()), (LAYERS, LAYERS), "{ranks} ranks");
        assert!(difference_from_one_rank(&planned).unwrap() < 1e-4);
    }
}
