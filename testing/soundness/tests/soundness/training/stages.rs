//! Training in pipeline stages: random graphs against one rank, and the faults that users of other systems reported.

use std::cell::Cell;

use shardwright_exec::{Held, Hyperparameters};
use shardwright_ir::{Binary, DType, Optimizer, Schedule, Tensor, Unary};

use super::case::{Case, batch, filled, floats, integers};
use super::plans::Regime;
use super::steps::{history, random_plan, random_training_case};
use super::{assert_close, largest, lower, try_step};
use crate::dice::for_cases;
use crate::plans::{SCHEDULES, in_random_stages};

fn random_pipelines_train_as_one_rank_does(dtype: DType, tolerance: f32, cases: u32) {
    let drawn = Cell::new(0);
    let cut = Cell::new(0);
    for_cases(cases, |dice| {
        let mesh = dice.mesh(&["a=1", "a=2", "a=2", "a=3", "a=2,b=2"]);
        let case = random_training_case(dice, dtype);
        let optimizer = dice.pick(&[Optimizer::AdamW, Optimizer::Sgd]);
        let regime = Regime { optimizer, accumulation: 1 + dice.below(7), ..Regime::default() };
        let mut settings = Hyperparameters::new(optimizer);
        (settings.learning_rate, settings.epsilon, settings.clip) = (1.0 / 128.0, 1.0, Some(dice.pick(&[0.5, 4.0])));
        drawn.set(drawn.get() + 1);
        let Some(plan) = in_random_stages(&case.graph, &random_plan(&case, &mesh, dice, regime), dice) else { return };
        cut.set(cut.get() + 1);

        let wanted = history(&case, &lower(&case.graph, &regime.on_one_rank(&case.graph)), &settings);
        let program = lower(&case.graph, &plan);
        for (index, (ours, wanted)) in history(&case, &program, &settings).iter().zip(&wanted).enumerate() {
            let context = || format!("figures {index} on {mesh} in {:?}\n{program}", plan.pipelining);
            assert_close(ours, wanted, tolerance * largest(wanted).max(1.0), context);
        }
    });
    assert!(2 * cut.get() > drawn.get(), "only {cut:?} of {drawn:?} graphs could be cut");
}

#[test]
fn random_pipelines_train_as_one_rank_does_in_f32() {
    random_pipelines_train_as_one_rank_does(DType::F32, 2e-4, 160);
}

#[test]
fn random_pipelines_train_as_one_rank_does_in_16_bits() {
    random_pipelines_train_as_one_rank_does(DType::Bf16, 0.06, 24);
    random_pipelines_train_as_one_rank_does(DType::F16, 0.01, 24);
}

#[track_caller]
fn assert_near(ours: &[f32], wanted: &[f32]) {
    assert_close(ours, wanted, 1e-6, String::new);
}

/// A layer for each of some weights, which multiplies by it.
fn products(mesh: &str, rows: usize, weights: &[Tensor]) -> Case {
    Case::new(mesh, |draft| {
        let mut x = draft.input("x", weights[0].dtype(), &[rows, 1], "S0");
        for (layer, weight) in weights.iter().enumerate() {
            let weight = draft.weight(&format!("w{layer}"), weight.clone(), "R");
            x = draft.b.module(&format!("layers.{layer}"), |b| b.binary(Binary::Mul, x, weight))?;
        }
        Ok(x)
    })
}

#[test]
fn a_weight_that_is_tied_across_stages_gets_both_gradients_on_both() {
    for (&schedule, (mesh, stage)) in SCHEDULES.iter().zip([("dp=1", 0), ("dp=2", 1), ("dp=2", 2), ("dp=2", 3)]) {
        let case = Case::new(mesh, |draft| {
            let table = draft.weight("E", floats(&[4, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]), "R");
            let ids = draft.input("ids", DType::I32, &[1], "R");
            let row = draft.b.module("layers.0", |b| b.embedding(table, ids, DType::F32))?;
            draft.b.module("layers.1", |b| b.linear(row, table, None))
        });
        let mut run = case.start_in_stages(Regime { stage, ..Regime::default() }, 2, schedule);
        run.settings.learning_rate = 0.1;
        let outcome = run.step(&[batch([("ids", integers(&[0]))])], 1.0);
        // The logits are 5, 11, 17 and 23, and the norm counts the one gradient once.
        assert_eq!((outcome.loss, outcome.grad_norm), (56.0, 788f32.sqrt()));
        assert!(run.trainer.holds(0, "E") && run.trainer.holds(case.mesh.ranks(), "E"));
        assert_near(&run.get("E", Held::Weight)[..2], &[-0.7, -0.2]);
    }
}

#[test]
fn clipping_goes_by_the_norm_of_all_stages() {
    let case = Case::new("dp=1", |draft| {
        let x = draft.input("x", DType::F32, &[2], "R");
        let a = draft.weight("a", filled(&[2], 0.0), "R");
        let b = draft.weight("b", filled(&[1], 0.0), "R");
        let first = draft.b.module("layers.0", |builder| builder.binary(Binary::Mul, a, x))?;
        let second = draft.b.module("layers.1", |builder| builder.unary(Unary::Scale(12.0.into()), b))?;
        draft.b.concat(&[first, second], 0)
    });
    let mut run = case.start_in_stages(Regime::default(), 2, Schedule::default());
    (run.settings.learning_rate, run.settings.clip) = (13.0, Some(1.0));
    assert_eq!(run.step(&[batch([("x", floats(&[2], &[3.0, 4.0]))])], 1.0).grad_norm, 13.0);
    let weights = [run.get("a", Held::Weight), run.get("b", Held::Weight)].concat();
    assert_close(&weights, &[-3.0, -4.0, -12.0], 1e-5, String::new);
    assert!(!run.trainer.holds(0, "b") && !run.trainer.holds(1, "a"));
}

#[test]
fn the_loss_is_divided_once_by_the_count_of_the_whole_step() {
    let ones = [filled(&[1], 1.0), filled(&[1], 1.0)];
    let steps: [(&[[f32; 3]], f32); 2] = [
        (&[[4.0, 0.0, 0.0], [1.0; 3]], 1.75),
        (&[[1.0, 0.0, 0.0], [3.0, 0.0, 0.0], [5.0, 0.0, 0.0], [7.0, 0.0, 0.0]], 4.0),
    ];
    for &schedule in SCHEDULES {
        for (rows, mean) in steps {
            let case = products("dp=2", 3, &ones);
            let mut run = case.start_in_stages(Regime { accumulation: rows.len(), ..Regime::default() }, 2, schedule);
            let batches: Vec<_> = rows.iter().map(|rows| batch([("x", floats(&[3, 1], rows))])).collect();
            assert_eq!(run.step(&batches, 4.0).loss, mean, "{schedule}");
            assert_eq!(["w0", "w1"].map(|name| run.get(name, Held::Gradient)), [[mean]; 2], "{schedule}");
        }
    }
}

#[test]
fn fewer_micro_batches_than_stages_do_not_hang() {
    let case = products("dp=1", 1, &vec![filled(&[1], 2.0); 4]);
    let shapes = SCHEDULES.iter().map(|&schedule| (4, schedule)).chain([(2, Schedule::Interleaved)]);
    for (stages, schedule) in shapes {
        let mut run = case.start_in_stages(Regime::default(), stages, schedule);
        assert_eq!(run.step(&[batch([("x", filled(&[1, 1], 1.0))])], 1.0).loss, 16.0);
        assert_eq!(["w0", "w1", "w2", "w3"].map(|name| run.get(name, Held::Gradient)), [[8.0]; 4]);
    }
}

#[test]
fn an_overflow_on_one_stage_skips_the_step_on_all() {
    // With the loss's gradient scaled to 16384, only the first weight's is beyond f16.
    let weights = [2f32.powi(-10), 2.0].map(|weight| filled(&[1], weight).cast(DType::F16).unwrap());
    let case = products("dp=1", 1, &weights);
    let mut run = case.start_in_stages(Regime::default(), 2, Schedule::default());
    assert!(run.step(&[batch([("x", filled(&[1, 1], 4.0).cast(DType::F16).unwrap())])], 4.0).skipped);
    assert!(run.get("w1", Held::Gradient)[0].is_finite() && run.get("w0", Held::Gradient)[0].is_infinite());
    assert_eq!(run.get("w1", Held::Weight), [2.0]);
}

#[test]
fn bad_input_on_a_late_stage_names_its_rank_and_changes_no_weight() {
    let case = Case::new("dp=1", |draft| {
        let scale = draft.weight("scale", filled(&[1], 2.0), "R");
        let table = draft.weight("table", floats(&[2, 1], &[3.0, 5.0]), "R");
        let ids = draft.input("ids", DType::I32, &[1], "R");
        let scale = draft.b.module("layers.0", |b| b.unary(Unary::Neg, scale))?;
        let row = draft.b.module("layers.1", |b| b.embedding(table, ids, DType::F32))?;
        draft.b.binary(Binary::Mul, row, scale)
    });
    let mut run = case.start_in_stages(Regime { accumulation: 3, ..Regime::default() }, 2, Schedule::default());
    let batches = |ids: [i32; 3]| ids.map(|id| batch([("ids", integers(&[id]))]));
    let error = try_step(&mut run.trainer, &batches([0, 9, 1]), 1.0, &run.settings).unwrap_err().to_string();
    assert!(error.starts_with("rank 1 failed"), "{error}");
    assert_eq!(run.get("scale", Held::Weight), [2.0]);
    assert_eq!(run.step(&batches([0, 1, 1]), 1.0).loss, -26.0);
}

#[test]
fn each_micro_batch_keeps_its_own_length_and_its_own_dropout() {
    let case = Case::new("dp=1", |draft| {
        let rows = draft.b.size("rows", 8)?;
        let mut x = draft.b.input("x", DType::F32, [rows, 16.into()])?;
        for layer in 0..4 {
            let weight = draft.weight(&format!("w{layer}"), filled(&[16], 0.5), "R");
            x = draft.b.module(&format!("layers.{layer}"), |b| {
                b.binary(Binary::Mul, x, weight).and_then(|y| b.dropout(y, 0.2))
            })?;
        }
        Ok(x)
    });
    let regime = Regime { accumulation: 5, ..Regime::default() };
    let batches = [3, 8, 1, 5, 2].map(|rows| batch([("x", super::case::waves(&[rows, 16], rows))]));
    let figures =
        |mut run: super::case::Run<'_>| [vec![run.step(&batches, 1.0).loss], run.get("w0", Held::Gradient)].concat();
    let wanted = figures(case.start(regime));
    for &schedule in SCHEDULES {
        let stages = if schedule == Schedule::Interleaved { 2 } else { 4 };
        assert_near(&figures(case.start_in_stages(regime, stages, schedule)), &wanted);
    }
}
