//! Faults in training that users of other systems reported, each as a small case with the right value.

use shardwright_exec::Held;
use shardwright_ir::{Binary, DType, Mask, Optimizer, Recompute, Unary};
use shardwright_passes::Part;

use super::case::{Case, batch, filled, floats, integers, waves};
use super::plans::Regime;
use super::{assert_close, lower};

#[track_caller]
fn assert_near(ours: &[f32], wanted: &[f32]) {
    assert_close(ours, wanted, 1e-6, String::new);
}

/// The sum of a batch's rows times a weight, with the batch split.
pub(super) fn weighted_rows(mesh: &str, rows: usize, weight: shardwright_ir::Tensor) -> Case {
    Case::new(mesh, |draft| {
        let x = draft.input("x", weight.dtype(), &[rows, weight.shape()[0]], "S0");
        let w = draft.weight("w", weight, "R");
        draft.b.binary(Binary::Mul, x, w)
    })
}

#[test]
fn a_bias_on_a_pending_sum_gets_its_whole_gradient() {
    let case = Case::new("tp=2", |draft| {
        let (x, w) = (draft.input("x", DType::F32, &[1, 4], "S1"), draft.weight("w", filled(&[1, 4], 1.0), "S1"));
        let bias = draft.weight("b", floats(&[1], &[100.0]), "R");
        draft.b.linear(x, w, Some(bias))
    });
    let mut run = case.start(Regime::default());
    assert_eq!(run.step(&[batch([("x", floats(&[1, 4], &[1.0, 2.0, 3.0, 4.0]))])], 1.0).loss, 110.0);
    assert_eq!(run.get("b", Held::Gradient), [1.0]);
}

#[test]
fn a_loss_over_a_split_batch_is_weighed_as_a_whole() {
    let case = Case::new("dp=2", |draft| {
        let (losses, shares) =
            (draft.weight("losses", floats(&[2], &[1.0, 3.0]), "S0"), draft.input("x", DType::F32, &[2], "S0"));
        draft.b.binary(Binary::Mul, losses, shares)
    });
    let mut run = case.start(Regime::default());
    assert_eq!(run.step(&[batch([("x", floats(&[2], &[1.0, 3.0]))])], 4.0).loss, 2.5);
    assert_eq!(run.get("losses", Held::Gradient), [0.25, 0.75]);
}

/// Tokens whose losses are their ids, if their label is 0.
fn token_losses(tokens: usize) -> Case {
    let logits: Vec<f32> = (0..5).flat_map(|loss| [0.0, (loss as f32).exp_m1().max(1e-9).ln()]).collect();
    Case::new("dp=2", |draft| {
        let [ids, labels] = ["ids", "labels"].map(|name| draft.input(name, DType::I32, &[tokens], "S0"));
        let table = draft.weight("table", floats(&[5, 2], &logits), "R");
        let logits = draft.b.embedding(table, ids, DType::F32)?;
        draft.b.cross_entropy(logits, labels)
    })
}

fn tokens(ids: &[i32], labels: &[i32]) -> crate::random_graph::Tensors {
    batch([("ids", integers(ids)), ("labels", integers(labels))])
}

#[test]
fn ignored_labels_do_not_count_on_any_rank() {
    let case = token_losses(6);
    let mut run = case.start(Regime::default());
    assert_near(&[run.step(&[tokens(&[1, 4, 4, 3, 3, 3], &[0, -100, -1, 0, 0, 0])], 4.0).loss], &[2.5]);
    assert_eq!(run.get("table", Held::Gradient)[8..], [0.0; 2]);
}

#[test]
fn an_accumulated_loss_is_weighed_by_counted_tokens() {
    let (case, nothing) = (token_losses(3), tokens(&[2; 3], &[-100; 3]));
    let mut run = case.start(Regime { optimizer: Optimizer::AdamW, accumulation: 3, ..Regime::default() });
    let outcome = run.step(&[tokens(&[4, 2, 2], &[0, -100, -100]), nothing.clone(), tokens(&[1; 3], &[0; 3])], 4.0);
    assert_near(&[outcome.loss], &[1.75]);
    let (one, four) = (0.75 * (1.0 - (-1f32).exp()), 0.25 * (1.0 - (-4f32).exp()));
    assert_near(&run.get("table", Held::Gradient), &[0.0, 0.0, -one, one, 0.0, 0.0, 0.0, 0.0, -four, four]);

    let outcome = run.step(&vec![nothing; 3], 0.0);
    assert_eq!((outcome.loss, outcome.grad_norm, outcome.skipped), (0.0, 0.0, false));
    assert!(run.get("table", Held::Weight).iter().all(|weight| weight.is_finite()));
}

#[test]
fn a_vocabulary_that_does_not_divide_is_not_padded() {
    // On four ranks, the last holds no class at all.
    for mesh in ["tp=2", "tp=4"] {
        let case = Case::new(mesh, |draft| {
            let (logits, labels) =
                (draft.weight("logits", filled(&[1, 5], 0.0), "S1"), draft.input("labels", DType::I32, &[1], "R"));
            draft.b.cross_entropy(logits, labels)
        });
        assert!(!lower(&case.graph, &case.plan(Regime::default())).to_string().contains("all-gather"));
        let mut run = case.start(Regime::default());
        assert_near(&[run.step(&[batch([("labels", integers(&[4]))])], 1.0).loss], &[5f32.ln()]);
        assert_near(&run.get("logits", Held::Gradient), &[0.2, 0.2, 0.2, 0.2, -0.8]);
    }
}

#[test]
fn a_kv_head_on_two_ranks_gets_the_gradients_of_both() {
    let gradients = |mesh| {
        let case = Case::new(mesh, |draft| {
            let q = draft.weight("q", waves(&[1, 3, 4, 2], 0), "S2");
            let k = draft.weight("k", waves(&[1, 3, 2, 2], 1), "(None, None, tp/2, None)");
            let v = draft.weight("v", waves(&[1, 3, 2, 2], 2), "(None, None, tp/2, None)");
            draft.b.attention([q, k, v], None, Mask::Causal, 1.0)
        });
        let program = lower(&case.graph, &case.plan(Regime::default())).to_string();
        assert_eq!(program.contains("all-reduce[tp%2]"), case.mesh.ranks() > 1, "{program}");
        let mut run = case.start(Regime::default());
        let norm = run.step(&[batch([])], 8.0).grad_norm;
        [vec![norm], ["q", "k", "v"].map(|name| run.get(name, Held::Gradient)).concat()].concat()
    };
    assert_near(&gradients("tp=4"), &gradients("tp=1"));
}

#[test]
fn a_tied_embedding_is_stored_once_and_gets_both_gradients() {
    for (layout, stage, bytes) in [("S0", 0, 16), ("S1", 0, 16), ("R", 0, 32), ("R", 3, 16)] {
        let case = Case::new("tp=2", |draft| {
            let table = draft.weight("E", floats(&[4, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]), layout);
            let ids = draft.input("ids", DType::I32, &[1], "R");
            let row = draft.b.module("layers.0", |b| b.embedding(table, ids, DType::F32))?;
            draft.b.linear(row, table, None)
        });
        let regime = Regime { stage, ..Regime::default() };
        assert_eq!(lower(&case.graph, &case.plan(regime)).memory().parameters, bytes);
        let mut run = case.start(regime);
        assert_eq!(run.step(&[batch([("ids", integers(&[0]))])], 1.0).loss, 56.0);
        assert_eq!(run.get("E", Held::Gradient), [17.0, 22.0, 1.0, 2.0, 1.0, 2.0, 1.0, 2.0]);
    }
}

#[test]
fn a_replicated_weight_gets_the_gradient_of_the_whole_batch_on_every_rank() {
    let case = weighted_rows("dp=2", 2, filled(&[2], 1.0));
    let mut run = case.start(Regime::default());
    run.step(&[batch([("x", floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0]))])], 1.0);
    for rank in 0..2 {
        let bytes = run.trainer.with_shard(rank, "w", Held::Gradient, |_, _, bytes| bytes.to_vec()).unwrap();
        assert_eq!(bytes, floats(&[2], &[4.0, 6.0]).bytes());
    }
}

#[test]
fn clipping_counts_each_replica_once() {
    // Over half an axis, two ranks hold each of the split gradient's elements.
    for (mesh, split) in [("tp=2", "S0"), ("tp=4", "(tp/2)"), ("tp=4", "(tp%2)")] {
        let case = Case::new(mesh, |draft| {
            let (a, x) = (draft.weight("a", filled(&[2], 0.0), split), draft.input("x", DType::F32, &[2], split));
            let b = draft.weight("b", filled(&[1], 0.0), "R");
            let (a, b) = (draft.b.binary(Binary::Mul, a, x)?, draft.b.unary(Unary::Scale(12.0.into()), b)?);
            draft.b.concat(&[a, b], 0)
        });
        let mut run = case.start(Regime::default());
        (run.settings.learning_rate, run.settings.clip) = (1.0, Some(6.5));
        assert_eq!(run.step(&[batch([("x", floats(&[2], &[3.0, 4.0]))])], 1.0).grad_norm, 13.0);
        assert_near(&[run.get("a", Held::Weight), run.get("b", Held::Weight)].concat(), &[-1.5, -2.0, -6.0]);
        assert_eq!(run.get("b", Held::Gradient), [12.0]);
    }
}

#[test]
fn every_zero_stage_accumulates_alike() {
    let case = weighted_rows("dp=2", 2, filled(&[2], 10.0));
    let batches = [[1.0, 3.0], [2.0, 6.0]].map(|[a, b]| batch([("x", floats(&[2, 2], &[a, a, b, b]))]));
    for stage in 0..=3 {
        let mut run = case.start(Regime { accumulation: 2, stage, ..Regime::default() });
        run.settings.learning_rate = 1.0;
        for wanted in [7.0, 4.0] {
            run.step(&batches, 4.0);
            assert_eq!(run.get("w", Held::Weight), [wanted; 2], "at stage {stage}");
        }
    }
}

#[test]
fn a_dropout_mask_does_not_depend_on_the_layout() {
    let mask = |mesh, layout| {
        let case = Case::new(mesh, |draft| {
            let ones = draft.weight("ones", filled(&[4, 64], 1.0), layout);
            draft.b.dropout(ones, 0.5)
        });
        let mut run = case.start(Regime::default());
        let (loss, mask) = (run.step(&[batch([])], 1.0).loss, run.get("ones", Held::Gradient));
        assert_eq!(loss, mask.iter().sum::<f32>());
        mask
    };
    let whole = mask("a=1", "R");
    assert!((100..156).contains(&whole.iter().filter(|&&kept| kept == 2.0).count()));
    assert!(whole[..32] != whole[32..64] && whole[..128] != whole[128..]);
    for layout in ["(a, b)", "(b, a)", "(None, a)", "(None, (b, a))"] {
        assert_eq!(mask("a=2,b=2", layout), whole, "{layout}");
    }
}

#[test]
fn recompute_draws_the_same_mask_again() {
    // The gradient of the second weight is the recomputed y, and that of the first is dx.
    let case = Case::new("dp=2", |draft| {
        let [x, after] = ["x", "after"].map(|name| draft.weight(name, filled(&[4, 64], 1.0), "S0"));
        draft.b.module("layers.0", |b| b.dropout(x, 0.5).and_then(|y| b.binary(Binary::Mul, y, after)))
    });
    for recompute in [Recompute::Selective, Recompute::Full] {
        let regime = Regime { recompute, ..Regime::default() };
        assert!(lower(&case.graph, &case.plan(regime)).instructions().iter().any(|one| one.part == Part::Recompute));
        let mut run = case.start(regime);
        let (loss, y) = (run.step(&[batch([])], 1.0).loss, run.get("after", Held::Gradient));
        assert!(y.contains(&0.0) && y.contains(&2.0));
        assert_eq!((run.get("x", Held::Gradient), loss), (y.clone(), y.iter().sum()));
    }
}

#[test]
fn an_overflow_on_one_rank_skips_the_step_on_all() {
    let case = weighted_rows("dp=2", 2, filled(&[2], 1.0).cast(DType::F16).unwrap());
    let mut run = case.start(Regime { optimizer: Optimizer::AdamW, stage: 2, ..Regime::default() });
    let batches = [batch([("x", floats(&[2, 2], &[0.5, 2.5, 0.5, 2.5]).cast(DType::F16).unwrap())])];
    assert!(run.step(&batches, 4.0).skipped);
    assert_eq!(run.get("w", Held::Gradient), [0.25, f32::INFINITY]);
    assert_eq!([run.get("w", Held::Weight), run.get("w", Held::Moment(0))], [[1.0; 2], [0.0; 2]]);
    let counters = run.trainer.counters();
    assert_eq!((counters.steps, counters.updates, counters.loss_scale), (1, 0, Some(32768.0)));

    let outcome = run.step(&batches, 4.0);
    assert_eq!((outcome.loss, outcome.skipped), (1.5, false));
    assert_eq!(run.get("w", Held::Gradient), [0.25, 1.25]);
    // This is Adam's first update, which moves a weight by the learning rate.
    assert_near(&run.get("w", Held::Weight), &[1.0 - 1e-5 - 1e-3; 2]);
}
