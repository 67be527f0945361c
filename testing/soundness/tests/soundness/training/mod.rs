//! Training under any plan must give the gradients that differences do, and take the steps that one rank would.

mod case;
mod checker;
mod context;
mod experts;
mod gradients;
mod pipeline;
mod pitfalls;
mod plans;
mod search;
mod stages;
mod steps;
mod trainer;

use shardwright_exec::{Held, Hyperparameters, StepOutcome, Trainer};
use shardwright_ir::{Graph, Mesh, Plan, Tensor};
use shardwright_passes::Program;

use crate::plans::devices_of;
use crate::random_graph::Tensors;

fn lower(graph: &Graph, plan: &Plan) -> Program {
    let mesh = &plan.stages[0].mesh;
    Program::new(graph, plan, &devices_of(plan)).unwrap_or_else(|error| panic!("{error}\non {mesh}\n{graph}"))
}

fn try_step(
    trainer: &mut Trainer,
    batches: &[Tensors],
    count: f32,
    settings: &Hyperparameters,
) -> Result<StepOutcome, shardwright_exec::Error> {
    let named: Vec<Vec<(&str, &Tensor)>> =
        batches.iter().map(|batch| batch.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()).collect();
    trainer.step(&named.iter().map(Vec::as_slice).collect::<Vec<_>>(), count, settings)
}

/// More than any plan of these tests has.
const MOST_STAGES: usize = 8;

/// A whole tensor, once it is certain that ranks with the same shard of it agree to the bit, on any stage.
fn gather(trainer: &Trainer, mesh: &Mesh, name: &str, held: Held) -> Vec<f32> {
    let copy = |rank: usize| {
        trainer.with_shard(rank, name, held, |ty, layout, bytes| {
            (layout.shard(ty, mesh, rank % mesh.ranks()), bytes.to_vec())
        })
    };
    let holders = (0..MOST_STAGES * mesh.ranks()).filter(|&rank| trainer.holds(rank, name));
    let copies: Vec<_> = holders.map(|rank| copy(rank).unwrap()).collect();
    for (rank, (shard, bytes)) in copies.iter().enumerate() {
        let agrees = copies[..rank].iter().all(|other| other.0 != *shard || other.1 == *bytes);
        assert!(agrees, "rank {rank} has drifted in the {held:?} of `{name}`");
    }
    trainer.gather(name, held).unwrap().to_f32()
}

fn largest(elements: &[f32]) -> f32 {
    elements.iter().fold(0.0, |most, element| element.abs().max(most))
}

#[track_caller]
fn assert_close(ours: &[f32], theirs: &[f32], allowed: f32, context: impl Fn() -> String) {
    assert_eq!(ours.len(), theirs.len(), "{}", context());
    for (at, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
        assert!((ours - theirs).abs() <= allowed, "element {at} is {ours} and not {theirs}: {}", context());
    }
}
