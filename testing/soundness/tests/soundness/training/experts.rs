//! Faults with experts that users of other systems reported, each as a small case with the right value.

use shardwright_exec::Held;
use shardwright_ir::{Binary, DType, Error, Experts, Gating, Optimizer, Recompute, Reduction, Routing, Unary, ValueId};
use shardwright_passes::Part;

use super::case::{Case, Draft, batch, filled, floats, waves};
use super::plans::Regime;
use super::{assert_close, lower};

#[track_caller]
fn assert_near(ours: &[f32], wanted: &[f32]) {
    assert_close(ours, wanted, 1e-6, String::new);
}

/// Two experts, one to a rank, each of which multiplies a token by its element of the weight `w`.
fn two_experts(draft: &mut Draft, [x, gates]: [ValueId; 2], w: [f32; 2]) -> Result<ValueId, Error> {
    let down = draft.weight("w", floats(&[2, 1, 1], &w), "S0");
    // The gate is 1 whatever the token, and the up projection takes away the 1 that the gating adds.
    let gate_up = draft.b.constant(floats(&[2, 1, 2], &[0.0, 1.0, 0.0, 1.0]));
    let bias = draft.b.constant(floats(&[2, 2], &[1.0, -1.0, 1.0, -1.0]));
    let [gate_up, bias] = [gate_up, bias].map(|constant| draft.placed(constant, "S0"));
    let gating = Gating::Clamped { alpha: 50.0.into(), limit: 1e3.into() };
    let how = Experts { top: 2, gating, is_interleaved: true, imbalance: 1.0.into() };
    draft.b.experts([x, gates, gate_up, down], Some(bias), how)
}

/// Each rank starts with one token.
fn two_tokens(draft: &mut Draft) -> Result<ValueId, Error> {
    let inputs = [("x", 1), ("gates", 2)].map(|(name, width)| draft.input(name, DType::F32, &[2, width], "S0"));
    two_experts(draft, inputs, [1.0; 2])
}

#[test]
fn an_experts_gradient_covers_all_ranks_tokens_even_if_a_rank_gets_none() {
    let case = Case::new("ep=2", two_tokens);
    let batches = [batch([("x", floats(&[2, 1], &[1.0, 3.0])), ("gates", floats(&[2, 2], &[1.0, 0.0, 1.0, 0.0]))])];
    let mut run = case.start(Regime { optimizer: Optimizer::AdamW, ..Regime::default() });
    (run.settings.learning_rate, run.settings.weight_decay) = (0.1, 0.1);
    assert_near(&[run.step(&batches, 2.0).loss], &[2.0]);
    assert_near(&run.get("w", Held::Gradient), &[2.0, 0.0]);
    assert_near(&run.get("w", Held::Weight), &[0.89, 0.99]);
}

#[test]
fn the_gradient_below_the_experts_is_summed_over_them() {
    let case = Case::new("ep=2", |draft| {
        let (x, gates) = (draft.weight("x", filled(&[1, 1], 1.0), "R"), draft.b.constant(filled(&[1, 2], 0.5))?);
        two_experts(draft, [x, gates], [2.0, 4.0])
    });
    let mut run = case.start(Regime::default());
    assert_near(&[run.step(&[batch([])], 1.0).loss], &[3.0]);
    assert_near(&run.get("x", Held::Gradient), &[3.0]);
}

#[test]
fn the_norm_covers_all_experts_and_counts_a_shared_weight_once() {
    let case = Case::new("ep=2", |draft| {
        let routed = two_tokens(draft)?;
        let shared = draft.weight("shared", filled(&[1, 1], 0.0), "R");
        let shared = draft.b.unary(Unary::Scale(12.0.into()), shared)?;
        draft.b.concat(&[routed, shared], 0)
    });
    let batches = [batch([("x", floats(&[2, 1], &[3.0, 4.0])), ("gates", floats(&[2, 2], &[1.0, 0.0, 0.0, 1.0]))])];
    assert_near(&[case.start(Regime::default()).step(&batches, 1.0).grad_norm], &[13.0]);
}

fn recomputing(case: &Case) -> Regime<'static> {
    let regime = Regime { recompute: Recompute::Full, ..Regime::default() };
    assert!(lower(&case.graph, &case.plan(regime)).instructions().iter().any(|one| one.part == Part::Recompute));
    regime
}

#[test]
fn recompute_breaks_a_tie_as_the_forward_pass_did() {
    let case = Case::new("ep=2", |draft| {
        let [x, scores] =
            [("x", 1), ("scores", 2)].map(|(name, width)| draft.input(name, DType::F32, &[1, width], "R"));
        let scale = draft.weight("scale", filled(&[1, 2], 1.0), "R");
        let gates = draft.b.module("layers.0", |b| {
            let choices = b.route(scores, Routing::top(1))?;
            let gates = b.binary(Binary::Mul, scores, choices)?;

            b.binary(Binary::Mul, gates, scale)
        })?;
        two_experts(draft, [x, gates], [2.0, 5.0])
    });

    let mut run = case.start(recomputing(&case));
    let batches = [batch([("x", filled(&[1, 1], 1.0)), ("scores", filled(&[1, 2], 0.5))])];
    assert_near(&[run.step(&batches, 1.0).loss], &[1.0]);
    assert_near(&run.get("w", Held::Gradient), &[0.5, 0.0]);
    // This gradient is made from the recomputed gates.
    assert_near(&run.get("scale", Held::Gradient), &[1.0, 0.0]);
}

#[test]
fn recompute_does_not_count_the_load_again() {
    let case = Case::new("dp=2", |draft| {
        let (scores, w) = (draft.input("scores", DType::F32, &[3, 2], "S0"), draft.weight("w", filled(&[2], 1.0), "R"));
        draft.b.module("layers.0", |b| {
            let choices = b.route(scores, Routing::top(1))?;
            let load = b.reduce(Reduction::Sum, choices, &[0], false)?;
            b.binary(Binary::Mul, load, w)
        })
    });
    let mut run = case.start(recomputing(&case));
    run.step(&[batch([("scores", floats(&[3, 2], &[0.9, 0.1, 0.8, 0.2, 0.3, 0.7]))])], 1.0);
    assert_eq!(run.get("w", Held::Gradient), [2.0, 1.0]);
}

/// With 450 tokens, an expert has more than a CPU takes at a time.
#[test]
fn many_tokens_give_the_sum_of_what_each_part_of_them_gives() {
    let gradients = |mesh, layout| {
        let case = Case::new(mesh, |draft| {
            let x = draft.weight("x", waves(&[450, 9], 0), layout);
            let scores = draft.weight("scores", waves(&[450, 3], 1), layout);
            let choices = draft.b.route(scores, Routing::top(2))?;
            let gates = draft.b.binary(Binary::Mul, scores, choices)?;
            let gate_up = draft.weight("gate_up", waves(&[3, 14, 9], 2), "R");
            let down = draft.weight("down", waves(&[3, 9, 7], 3), "R");
            let how = Experts { top: 2, gating: Gating::Silu, is_interleaved: false, imbalance: 1.0.into() };
            draft.b.experts([x, gates, gate_up, down], None, how)
        });
        let mut run = case.start(Regime::default());
        let loss = run.step(&[batch([])], 1.0).loss;
        (loss, ["x", "scores", "gate_up", "down"].map(|name| run.get(name, Held::Gradient)))
    };
    let (whole, parts) = (gradients("dp=1", "R"), gradients("dp=5", "S0"));
    assert_close(&[whole.0], &[parts.0], 1e-4, String::new);
    for (whole, parts) in whole.1.iter().zip(&parts.1) {
        assert_close(whole, parts, 1e-4, String::new);
    }
}
