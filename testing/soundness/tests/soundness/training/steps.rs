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
use crate::sketch::{KINDS, Lesson, Sketch};

const MESHES: &[&str] = &["a=2", "a=2", "a=3", "a=4", "a=2,b=2", "a=3,b=2", "a=2,b=2@0,2,1,3"];

/// A few layers of a few ops, with perhaps an op outside them on either side.
pub(super) fn random_lesson(dice: &Dice, dtype: DType) -> Lesson {
    let mut sketch = Sketch::new(dice);
    (sketch.trains, sketch.dtype) = (true, dtype);
    let ops =
        |sketch: &mut Sketch<'_>, count| (0..count).map(|_| sketch.op(dice.below(KINDS))).collect::<Vec<ValueId>>();
    let mut values = ops(&mut sketch, dice.below(2));
    for layer in 0..1 + dice.below(3) {
        values.extend(sketch.module(&format!("layers.{layer}"), |sketch| ops(sketch, 1 + dice.below(4))));
    }
    values.extend(ops(&mut sketch, dice.below(2)));
    sketch.lesson(&values.into_iter().rev().step_by(1 + dice.below(3)).collect::<Vec<_>>())
}

pub(super) fn random_plan(lesson: &Lesson, mesh: &Mesh, dice: &Dice, regime: Regime<'_>) -> Plan {
    let (graph, mut rules) = (&lesson.graph, Rules::new());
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
        let (mesh, lesson) = (dice.mesh(MESHES), random_lesson(dice, DType::F32));
        Confirmed::new(&lesson).check(&random_plan(&lesson, &mesh, dice, Regime::default()));
    });
}

/// For each of three steps: the loss and the norm, then all gradients, and then how far all weights have moved.
fn history(lesson: &Lesson, program: &Program, settings: &Hyperparameters) -> Vec<Vec<f32>> {
    let (step, weights) = (program.training().unwrap(), lesson.weights());
    let zeros =
        weights.iter().map(|(name, w)| (name.clone(), shardwright_ir::Tensor::zeros(DType::F32, w.shape()).unwrap()));
    let (zeros, mut counters): (crate::sketch::Tensors, _) = (zeros.collect(), Counters::default());
    // The usual scale would overflow, and skip all three steps.
    counters.loss_scale = Some(4.0);
    let mut trainer =
        Trainer::resume(program, &weights, &vec![&zeros as _; step.training.optimizer.moments()], counters).unwrap();
    let mut history = Vec::new();
    for number in 0..3 {
        let count = step.training.accumulation;
        let batches: Vec<_> = (0..count).map(|index| lesson.batch(number * count + index)).collect();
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
        let (mesh, lesson) = (dice.mesh(MESHES), random_lesson(dice, dtype));
        let (optimizer, accumulation) = (dice.pick(&[Optimizer::AdamW, Optimizer::Sgd]), 1 + dice.below(3));
        let (regime, mut settings) =
            (Regime { optimizer, accumulation, ..Regime::default() }, Hyperparameters::new(optimizer));
        // With a small epsilon, Adam would turn the rounding noise in a gradient of zero into a full step.
        (settings.learning_rate, settings.epsilon, settings.weight_decay) = (1.0 / 128.0, 1.0, 0.1);
        (settings.clip, settings.seed) = (Some(dice.pick(&[0.5, 4.0])), 7);
        let wanted = history(&lesson, &lower(&lesson.graph, &regime.on_one_rank(&lesson.graph)), &settings);
        let program = lower(&lesson.graph, &random_plan(&lesson, &mesh, dice, regime));
        assert_background_work_is_undisturbed(&program);
        for (index, (ours, wanted)) in history(&lesson, &program, &settings).iter().zip(&wanted).enumerate() {
            let what = ["the loss and the norm", "the gradients", "the weights"][index % 3];
            let context = || format!("{what} of step {} on {mesh} at {:?}\n{program}", index / 3, lesson.sizes);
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
