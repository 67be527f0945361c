//! What a trainer promises beside gradients: PyTorch's updates, its counters, resuming, and its errors.

use shardwright_exec::{Counters, Error, Held, Hyperparameters, Session, Trainer};
use shardwright_ir::{Binary, DType, Mask, Optimizer, Reduction, Size, Unary};

use super::case::{Case, batch, filled, floats, integers, waves};
use super::pitfalls::weighted_rows;
use super::plans::Regime;
use super::{assert_close, lower, try_step};
use crate::plans::Planner;
use crate::random_graph::Tensors;

#[test]
fn the_optimizers_follow_pytorchs_formulas() {
    // Each rank's shard is longer than the kernel's block.
    const WIDTH: usize = 2100;
    let case = weighted_rows("dp=2", 1, waves(&[WIDTH], 0));
    for (optimizer, clip) in [
        (Optimizer::AdamW, None),
        (Optimizer::AdamW, Some(2.0)),
        (Optimizer::Sgd, Some(2.0)),
        (Optimizer::Sgd, Some(99.0)),
    ] {
        let mut run = case.start(Regime { optimizer, stage: 1, ..Regime::default() });
        (run.settings.learning_rate, run.settings.weight_decay, run.settings.epsilon) = (0.1, 0.2, 1e-3);
        (run.settings.betas, run.settings.clip) = ([0.8, 0.95], clip);
        let mut state: Vec<[f64; 3]> = case.weights["w"].to_f32().iter().map(|&w| [w.into(), 0.0, 0.0]).collect();
        for t in 1..=3 {
            let x = waves(&[1, WIDTH], t as usize);
            let norm = x.to_f32().iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
            let factor = clip.map_or(1.0, |clip| (f64::from(clip) / (norm + 1e-6)).min(1.0));
            for ([w, m, v], g) in state.iter_mut().zip(x.to_f32()) {
                let g = f64::from(g) * factor;
                (*m, *v) = (0.8 * *m + 0.2 * g, 0.95 * *v + 0.05 * g * g);
                let adam = *m / (1.0 - 0.8f64.powi(t)) / ((*v / (1.0 - 0.95f64.powi(t))).sqrt() + 1e-3);
                *w -= 0.1 * (0.2 * *w + if optimizer == Optimizer::Sgd { g } else { adam });
            }
            assert_close(&[run.step(&[batch([("x", x)])], 1.0).grad_norm], &[norm as f32], 1e-5, String::new);
            let all = [Held::Weight, Held::Moment(0), Held::Moment(1)].into_iter().take(1 + optimizer.moments());
            for (index, held) in all.enumerate() {
                let wanted: Vec<f32> = state.iter().map(|state| state[index] as f32).collect();
                assert_close(&run.get("w", held), &wanted, 1e-6, || format!("{held:?} of {optimizer} at step {t}"));
            }
        }
    }
}

#[test]
fn a_master_gathers_steps_that_are_too_small_for_its_weight() {
    let one = filled(&[1, 2], 1.0).cast(DType::Bf16).unwrap();
    let case = weighted_rows("dp=2", 1, filled(&[2], 1.0).cast(DType::Bf16).unwrap());
    for stage in 0..=3 {
        let mut run = case.start(Regime { stage, ..Regime::default() });
        run.settings.learning_rate = 1.0 / 1024.0;
        let losses = [0; 4].map(|_| run.step(&[batch([("x", one.clone())])], 1.0).loss);
        assert_eq!(losses, [2.0, 2.0, 2.0, 2.0 - 2.0 / 256.0]);
        assert_eq!(run.get("w", Held::Weight), [1.0 - 4.0 / 1024.0; 2]);
    }
}

#[test]
fn the_loss_scale_doubles_after_two_thousand_good_steps() {
    let case = weighted_rows("dp=2", 1, filled(&[2], 1.0).cast(DType::F16).unwrap());
    let (program, mut counters) = (lower(&case.graph, &case.plan(Regime::default())), Counters::default());
    (counters.loss_scale, counters.good_steps) = (Some(8.0), 1998);
    let mut trainer = Trainer::resume(&program, &case.weights, &[], counters).unwrap();
    for wanted in [(Some(8.0), 1999), (Some(16.0), 0), (Some(16.0), 1)] {
        let batches = [batch([("x", floats(&[1, 2], &[3.0, 4.0]).cast(DType::F16).unwrap())])];
        assert_eq!(
            try_step(&mut trainer, &batches, 1.0, &Hyperparameters::new(Optimizer::Sgd)).unwrap().grad_norm,
            5.0
        );
        assert_eq!((trainer.counters().loss_scale, trainer.counters().good_steps), wanted);
        assert_eq!(trainer.gather("w", Held::Gradient).unwrap().to_f32(), [3.0, 4.0]);
    }
}

#[test]
fn corners_and_ties_have_pytorchs_gradients() {
    let gradient = |op: &dyn Fn(&mut shardwright_ir::Builder, _) -> _| {
        let case = Case::new("a=1", |draft| {
            let w = draft.weight("w", floats(&[5], &[0.0, 2.0, -1.0, 2.0, 2.0]), "R");
            op(&mut draft.b, w)
        });
        let mut run = case.start(Regime::default());
        run.step(&[batch([])], 1.0 / 6.0);
        run.get("w", Held::Gradient).into_iter().map(f32::round).collect::<Vec<_>>()
    };
    assert_eq!(gradient(&|b, w| b.reduce(Reduction::Max, w, &[0], false)), [0.0, 2.0, 0.0, 2.0, 2.0]);
    assert_eq!(gradient(&|b, w| b.unary(Unary::Relu, w)), [0.0, 6.0, 0.0, 6.0, 6.0]);
    assert_eq!(gradient(&|b, w| b.unary(Unary::Abs, w)), [0.0, 6.0, -6.0, 6.0, 6.0]);
    let with_zero = |b: &mut shardwright_ir::Builder, w| {
        b.unary(Unary::Scale(0.0.into()), w).and_then(|zero| b.binary(Binary::Max, w, zero))
    };
    assert_eq!(gradient(&with_zero), [3.0, 6.0, 0.0, 6.0, 6.0]);
}

/// Both kinds of dropout on `[rows, tokens, 2, 4]`. The rows are a run-time size too if `varies`.
fn dropping(mesh: &str, (rows, varies): (usize, bool), tokens: usize, layout: &'static str) -> Case {
    Case::new(mesh, |draft| {
        let rows = if varies { draft.b.size("rows", rows)? } else { Size::from(rows) };
        let sizes = [rows, draft.b.size("tokens", tokens)?, 2.into(), 4.into()];
        let x = draft.b.input("x", DType::F32, sizes);
        let (x, w) = (draft.placed(x, layout), draft.weight("w", waves(&[2, 4], 0), "R"));
        let x = draft.b.binary(Binary::Mul, x, w)?;
        let x = draft.b.dropout(x, 0.25)?;
        draft.b.attention_with_dropout([x; 3], Mask::Causal, 0.5, 0.25)
    })
}

/// Four sequences of five tokens, in micro-batches of so many.
fn sequences(parts: &[usize]) -> Vec<Tensors> {
    let mut all = waves(&[4, 5, 2, 4], 1).to_f32();
    parts.iter().map(|&rows| batch([("x", floats(&[rows, 5, 2, 4], all.drain(..rows * 40).as_slice()))])).collect()
}

#[test]
fn masks_change_with_the_seed_and_the_step_and_with_nothing_else() {
    let two_steps = |case: Case, parts: &[usize], seed| {
        let mut run = case.start(Regime { accumulation: parts.len(), ..Regime::default() });
        (run.settings.learning_rate, run.settings.seed) = (0.0, seed);
        [0; 2].map(|_| [vec![run.step(&sequences(parts), 4.0).loss], run.get("w", Held::Gradient)].concat())
    };
    let whole = two_steps(dropping("a=1", (4, false), 5, "R"), &[4], 0);
    let reseeded = two_steps(dropping("a=1", (4, false), 5, "R"), &[4], 1);
    assert!(whole[0] != whole[1] && reseeded[0] != whole[0] && reseeded[0] != whole[1]);
    for (rows, tokens, layout, parts) in [
        ((2, false), 5, "S0", &[2, 2][..]),
        ((1, false), 8, "S1", &[1, 1, 1, 1]),
        ((3, true), 16, "S0", &[1, 0, 3]),
        ((4, true), 16, "S2", &[3, 1]),
    ] {
        let split = two_steps(dropping("a=2", rows, tokens, layout), parts, 0);
        assert_close(&split.concat(), &whole.concat(), 1e-5, || format!("{layout} in {parts:?}"));
    }
}

#[test]
fn a_run_resumes_under_another_plan() {
    let regime = Regime { optimizer: Optimizer::AdamW, stage: 3, ..Regime::default() };
    let (before, after) = (dropping("a=2", (4, false), 5, "S0"), dropping("a=3", (2, false), 6, "S1"));
    let mut run = before.start(regime);
    run.settings.learning_rate = 0.1;
    (0..2).for_each(|_| _ = run.step(&sequences(&[4]), 4.0));
    let [weights, mean, square] = [Held::Weight, Held::Moment(0), Held::Moment(1)]
        .map(|held| batch([("w", run.trainer.gather("w", held).unwrap())]));
    let program = lower(&after.graph, &after.plan(Regime { stage: 1, accumulation: 2, ..regime }));
    let mut resumed = Trainer::resume(&program, &weights, &[&mean, &square], run.trainer.counters()).unwrap();
    for _ in 0..3 {
        let ours = try_step(&mut resumed, &sequences(&[2, 2]), 4.0, &run.settings).unwrap();
        let theirs = run.step(&sequences(&[4]), 4.0);
        assert_close(&[ours.loss, ours.grad_norm], &[theirs.loss, theirs.grad_norm], 1e-5, String::new);
    }
}

#[test]
fn errors_say_what_is_wrong_and_change_nothing() {
    let case = Case::new("dp=2", |draft| {
        draft.weight("unused", filled(&[2], 7.0), "S0");
        let (logits, labels) =
            (draft.weight("w", filled(&[2, 5], 0.0), "S0"), draft.input("labels", DType::I32, &[2], "S0"));
        draft.b.cross_entropy(logits, labels)
    });
    let regime = Regime { optimizer: Optimizer::AdamW, accumulation: 2, ..Regime::default() };
    let (program, mut run, weights) = (lower(&case.graph, &case.plan(regime)), case.start(regime), &case.weights);
    let planner = Planner::new(&case.graph, &case.mesh, |_| 1.0);
    let inference = lower(&case.graph, &planner.plan(&planner.replicated()));
    let labels = |second: &[i32]| [&[0, 1], second].map(|labels| batch([("labels", integers(labels))]));
    let (good, mut no_scale) = (labels(&[2, 3]), Counters::default());
    no_scale.loss_scale = Some(0.0);
    let mut errors: Vec<Error> = vec![
        Session::new(&program, weights).unwrap_err(),
        Trainer::new(&inference, weights).unwrap_err(),
        Trainer::resume(&program, weights, &[weights], Counters::default()).unwrap_err(),
        Trainer::resume(&program, weights, &[weights, &batch([("w", filled(&[5], 0.0))])], Counters::default())
            .unwrap_err(),
        Trainer::resume(&program, weights, &[weights, weights], no_scale).unwrap_err(),
        run.trainer.gather("v", Held::Weight).unwrap_err(),
        run.trainer.gather("unused", Held::Gradient).unwrap_err(),
        run.trainer.gather("w", Held::Moment(2)).unwrap_err(),
        run.trainer.with_shard(2, "w", Held::Weight, |_, _, _| ()).unwrap_err(),
    ];
    for (batches, count) in [(&good[..1], 4.0), (&good, -1.0), (&labels(&[2]), 4.0), (&labels(&[2, 5]), 4.0)] {
        errors.push(try_step(&mut run.trainer, batches, count, &run.settings).unwrap_err());
    }
    let spoilers: [fn(&mut Hyperparameters); 5] = [
        |s| s.learning_rate = f32::NAN,
        |s| s.betas[1] = 1.0,
        |s| s.epsilon = 0.0,
        |s| s.weight_decay = -0.1,
        |s| s.clip = Some(0.0),
    ];
    for spoil in spoilers {
        let mut settings = run.settings;
        spoil(&mut settings);
        errors.push(try_step(&mut run.trainer, &good, 4.0, &settings).unwrap_err());
    }
    insta::assert_snapshot!(errors.iter().map(|error| format!("{error}\n")).collect::<String>());

    assert_eq!((run.trainer.counters(), run.get("unused", Held::Weight)), (Counters::default(), vec![7.0; 2]));
    let mut fresh = case.start(regime);
    assert_eq!(
        (run.step(&good, 4.0), run.get("w", Held::Weight)),
        (fresh.step(&good, 4.0), fresh.get("w", Held::Weight))
    );
}
