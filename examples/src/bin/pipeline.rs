//! Trains a graph of its own in three pipeline stages under each schedule, and checks the losses against one rank.
//!
//!     cargo xtask run-example pipeline
#![expect(clippy::print_stdout, reason = "an example reports on a terminal")]

use std::error::Error;

use shardwright::ir::{self, Binary, Builder, DType, Graph, Optimizer, Reduction, Schedule, Tensor, Unary};
use shardwright::{Hyperparameters, Options, PipelineDegree, Planned, SeededWeights, TrainOptions, plan_graph};

const LAYERS: usize = 12;
const ROWS: usize = 64;
const WIDTH: usize = 256;
const STAGES: usize = 3;
const MICRO_BATCHES: usize = 6;
const STEPS: usize = 3;

/// One micro-batch through some residual layers. The loss is the sum of the squares of the result.
fn model() -> Result<Graph, ir::Error> {
    let mut b = Builder::new();
    let mut x = b.input("x", DType::F32, [ROWS, WIDTH])?;
    for layer in 0..LAYERS {
        x = b.module(&format!("layers.{layer}"), |b| {
            let weight = b.parameter("weight", DType::F32, [WIDTH, WIDTH])?;
            let update = b.linear(x, weight, None)?;
            let update = b.unary(Unary::Tanh, update)?;
            b.binary(Binary::Add, x, update)
        })?;
    }
    let squares = b.binary(Binary::Mul, x, x)?;
    let loss = b.reduce(Reduction::Sum, squares, &[0, 1], false)?;
    b.output("loss", loss)?;
    b.finish()
}

fn plan(stages: usize, schedule: Schedule) -> Result<Planned, Box<dyn Error>> {
    let mut train = TrainOptions::default();
    train.accumulate = Some(MICRO_BATCHES);
    let mut options = Options::default();
    options.ranks = Some(stages);
    options.pp = Some(PipelineDegree::Exactly(stages));
    options.schedule = Some(schedule);
    options.train = Some(train);
    Ok(plan_graph(model()?, &[], &[], &options)?)
}

fn losses(planned: &Planned) -> Result<Vec<f32>, Box<dyn Error>> {
    let rows = |batch: usize| Vec::from_iter((0..ROWS * WIDTH).map(|index| ((index * (batch + 1)) as f32).sin()));
    let tensors = (0..MICRO_BATCHES).map(|batch| Tensor::from_f32(&[ROWS, WIDTH], &rows(batch)));
    let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
    let inputs: Vec<_> = tensors.iter().map(|x| [("x", x)]).collect();
    let micro_batches: Vec<&[_]> = inputs.iter().map(|inputs| &inputs[..]).collect();

    let mut trainer = planned.trainer(&SeededWeights::new(planned.graph(), 0))?;
    let count = (MICRO_BATCHES * ROWS * WIDTH) as f32;
    let settings = Hyperparameters::new(Optimizer::AdamW);
    (0..STEPS).map(|_| Ok(trainer.step(&micro_batches, count, &settings)?.loss)).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let wanted = losses(&plan(1, Schedule::default())?)?;
    println!("one rank: the losses are {wanted:.4?}");
    for schedule in [Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::Interleaved, Schedule::ZeroBubble] {
        let planned = plan(STAGES, schedule)?;
        let ours = losses(&planned)?;
        println!("\n{schedule}: the losses are {ours:.4?}");
        // An explanation opens with its heading, the stages and their timeline.
        let explanation = planned.explain()?.to_string();
        println!("{}", explanation.split("\n\n").skip(1).take(2).collect::<Vec<_>>().join("\n\n"));
        if ours.iter().zip(&wanted).any(|(ours, wanted)| (ours - wanted).abs() > 1e-5 * wanted) {
            return Err(format!("{schedule} differs from one rank").into());
        }
    }
    println!("\ncheck      every schedule gives one rank's losses");
    Ok(())
}
