//! Random graphs under random plans, against one rank over three steps.

use shardwright_exec::{Counters, Held, Hyperparameters, Trainer};
use shardwright_ir::{DType, Mesh, Op, Optimizer, Plan, Reduction, ValueId};
use shardwright_passes::Program;
use shardwright_rules::Rules;

use super::gradients::Confirmed;
use super::pipeline::assert_background_work_is_undisturbed;
use super::plans::Regime;
use super::{assert_close, gather, largest, lower, try_step};
use crate::dice::{Dice, for_cases};
use crate::plans::{Placed, Planner};
use crate::random_graph::{KINDS, RandomGraph, TrainingCase};

const MESHES: &[&str] = &["a=2", "a=2", "a=3", "a=4", "a=2,b=2", "a=3,b=2", "a=2,b=2@0,2,1,3"];

/// A few layers of a few ops, with perhaps an op outside them on either side.
pub(super) fn random_training_case(dice: &Dice, dtype: DType) -> TrainingCase {
    let mut random_graph = RandomGraph::new(dice);
    (random_graph.trains, random_graph.dtype) = (true, dtype);
    let ops = |random_graph: &mut RandomGraph<'_>, count| {
        (0..count).map(|_| random_graph.op(dice.below(KINDS))).collect::<Vec<ValueId>>()
    };
    let mut values = ops(&mut random_graph, dice.below(2));
    for layer in 0..1 + dice.below(3) {
        values.extend(
            random_graph.module(&format!("layers.{layer}"), |random_graph| ops(random_graph, 1 + dice.below(4))),
        );
    }
    values.extend(ops(&mut random_graph, dice.below(2)));
    random_graph.training_case(&values.into_iter().rev().step_by(1 + dice.below(3)).collect::<Vec<_>>())
}

pub(super) fn random_plan(training_case: &TrainingCase, mesh: &Mesh, dice: &Dice, regime: Regime<'_>) -> Plan {
    let (graph, mut rules) = (&training_case.graph, Rules::new());
    let planner = Planner::whimsical(graph, mesh, dice);
    let mut placed = planner.replicated();
    for value in graph.values() {
        let (op, ty, own) = (graph.node(value).op(), graph.ty(value), &mut placed[value.index()]);
        match op {
            Op::Input => {}
            Op::Parameter => own.held = dice.layout(ty, mesh, None, false),
            _ => {
                let mut strategies = rules.strategies(graph, value, mesh).to_vec();
                strategies
                    .retain(|one| *op == Op::LogitMax || one.result().reduction().is_none_or(|r| r == Reduction::Sum));
                *own = Placed::by(&dice.pick(&strategies));
                if dice.one_in(4) {
                    own.held = dice.layout(ty, mesh, Some(Reduction::Sum), false);
                }
            }
        }
    }
    Regime { dice: Some(dice), ..regime }.train(&planner, planner.plan(&placed))
}

#[test]
fn random_graphs_have_the_right_gradients() {
    for_cases(60, |dice| {
        let (mesh, training_case) = (dice.mesh(MESHES), random_training_case(dice, DType::F32));
        Confirmed::new(&training_case).check(&random_plan(&training_case, &mesh, dice, Regime::default()));
    });
}

/// For each of three steps: the loss and the norm, then all gradients, and then how far all weights have moved.
pub(super) fn history(training_case: &TrainingCase, program: &Program, settings: &Hyperparameters) -> Vec<Vec<f32>> {
    let (step, weights) = (program.training().unwrap(), training_case.weights());
    let zeros =
        weights.iter().map(|(name, w)| (name.clone(), shardwright_ir::Tensor::zeros(DType::F32, w.shape()).unwrap()));
    let (zeros, mut counters): (crate::random_graph::Tensors, _) = (zeros.collect(), Counters::default());
    // The usual scale would overflow, and skip all three steps.
    counters.loss_scale = Some(4.0);
    let mut trainer =
        Trainer::resume(program, &weights, &vec![&zeros as _; step.training.optimizer.moments()], counters).unwrap();
    let mut history = Vec::new();
    for number in 0..3 {
        let count = step.training.accumulation;
        let batches: Vec<_> = (0..count).map(|index| training_case.batch(number * count + index)).collect();
        let outcome = try_step(&mut trainer, &batches, count as f32, settings);
        let outcome = outcome.unwrap_or_else(|error| panic!("{error} on {}\n{program}", program.mesh()));
        assert!(!outcome.skipped, "{outcome:?}\n{program}");
        let all = |held| {
            step.weights.iter().flat_map(|one| gather(&trainer, program.mesh(), &one.name, held)).collect::<Vec<_>>()
        };
        let first = step.weights.iter().flat_map(|one| weights[&one.name].to_f32());
        let moved =
            all(Held::Weight).iter().zip(first).map(|(now, first)| (now - first) / settings.learning_rate).collect();
        history.extend([vec![outcome.loss, outcome.grad_norm], all(Held::Gradient), moved]);
    }
    history
}

fn random_plans_train_as_one_rank_does(dtype: DType, tolerance: f32, cases: u32) {
    for_cases(cases, |dice| {
        let (mesh, training_case) = (dice.mesh(MESHES), random_training_case(dice, dtype));
        let (optimizer, accumulation) = (dice.pick(&[Optimizer::AdamW, Optimizer::Sgd]), 1 + dice.below(3));
        let (regime, mut settings) =
            (Regime { optimizer, accumulation, ..Regime::default() }, Hyperparameters::new(optimizer));
        // With a small epsilon, Adam would turn the rounding noise in a gradient of zero into a full step.
        (settings.learning_rate, settings.epsilon, settings.weight_decay) = (1.0 / 128.0, 1.0, 0.1);
        (settings.clip, settings.seed) = (Some(dice.pick(&[0.5, 4.0])), 7);
        let wanted =
            history(&training_case, &lower(&training_case.graph, &regime.on_one_rank(&training_case.graph)), &settings);
        let program = lower(&training_case.graph, &random_plan(&training_case, &mesh, dice, regime));
        assert_background_work_is_undisturbed(&program);
        for (index, (ours, wanted)) in history(&training_case, &program, &settings).iter().zip(&wanted).enumerate() {
            let what = ["the loss and the norm", "the gradients", "the weights"][index % 3];
            let context = || format!("{what} of step {} on {mesh} at {:?}\n{program}", index / 3, training_case.sizes);
            assert_close(ours, wanted, tolerance * largest(wanted).max(1.0), context);
        }
    });
}

#[test]
fn random_plans_train_as_one_rank_does_in_f32() {
    random_plans_train_as_one_rank_does(DType::F32, 2e-4, 120);
}

#[test]
fn random_plans_train_as_one_rank_does_in_bf16() {
    random_plans_train_as_one_rank_does(DType::Bf16, 0.06, 40);
}

#[test]
fn random_plans_train_as_one_rank_does_in_f16() {
    random_plans_train_as_one_rank_does(DType::F16, 0.01, 40);
}
