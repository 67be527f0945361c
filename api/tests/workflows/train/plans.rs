//! However a step is planned, it computes what one rank does.

use serde_json::json;
use shardwright::ir::{DType, Optimizer, Recompute};
use shardwright::{Options, Recipe};
use shardwright_fixtures::fixture;

use super::{Job, assert_close, figures, on};

/// A tiny model is fastest unsplit, so the batch is pinned to `dp`, and these modules to `tp`.
fn every_combination_matches_one_rank(model: &str, mesh: &str, styles: &[(&str, &str)]) {
    let job = Job::new(model);
    let mut settings = job.settings(3);
    (settings.learning_rate, settings.clip) = (Some(0.01), Some(1.0));
    let alone = figures(&job.run(&on("1", 0, 1), &settings));
    for (zero, accumulate) in (0..=3).flat_map(|zero| [(zero, 1), (zero, 2)]) {
        for &recompute in Recompute::ALL {
            let mut options = on(mesh, zero, accumulate);
            (options.train.as_mut().unwrap().recompute, options.recipe) = (Some(recompute), Some(Recipe::Ddp));
            for (pattern, style) in styles {
                options.hints.parallelize_module(pattern, style);
            }
            let case = format!("ZeRO {zero}, recompute {recompute}, {accumulate} micro-batches");
            let trained = shardwright::train(&job.model, &options, &settings, |_| {}).expect(&case);
            assert_close(&trained.steps, &alone, 1e-4, &case);
            let ran = trained.plan.training.unwrap();
            assert_eq!((ran.zero.values().max(), ran.accumulation), (Some(&zero), accumulate), "{case}");
            assert!(ran.recompute.values().any(|mode| *mode == recompute.to_string()), "{case}");
        }
    }
}

#[test]
fn every_combination_on_one_axis_matches_one_rank() {
    every_combination_matches_one_rank("llama3", "dp=2", &[]);
}

#[test]
fn every_combination_on_two_axes_matches_one_rank() {
    let styles = [
        ("model.layers.*.self_attn.q_proj", "colwise@tp"),
        ("model.layers.*.self_attn.o_proj", "rowwise@tp"),
        ("model.layers.*.mlp.up_proj", "colwise@tp"),
        ("model.layers.*.mlp.down_proj", "rowwise@tp"),
        ("lm_head", "colwise@tp"),
    ];
    every_combination_matches_one_rank("llama3", "dp=2,tp=2", &styles);
}

#[test]
fn every_combination_with_dropout_and_a_rank_with_no_sequence_matches_one_rank() {
    every_combination_matches_one_rank("gpt2_bare", "dp=3", &[]);
}

#[test]
fn sixteen_bits_match_within_their_precision() {
    let job = Job::new("llama3");
    // Each batch is all the data twice, so a step that f16 skips only puts the others off.
    let updates = |mut options: Options, dtype| {
        (options.batch, options.dtype) = (Some(22), Some(dtype));
        job.run(&options, &job.settings(7)).into_iter().filter(|step| !step.skipped).take(4).collect::<Vec<_>>()
    };
    let exact = figures(&updates(on("1", 0, 1), DType::F32));
    for (dtype, tolerance) in [(DType::Bf16, 0.05), (DType::F16, 0.01)] {
        for (mesh, zero, accumulate) in [("1", 0, 1), ("dp=2", 1, 2), ("dp=2", 2, 1), ("dp=2,tp=2", 3, 2)] {
            let steps = updates(on(mesh, zero, accumulate), dtype);
            assert_close(&steps, &exact, tolerance, &format!("{dtype} on {mesh} at ZeRO {zero}"));
            assert_ne!(figures(&steps), exact);
        }
    }
}

#[test]
fn a_step_weighs_each_target_alike_and_padding_not_at_all() {
    let lines = [json!({ "input_ids": [5, 6] }), json!({ "input_ids": [7, 8, 9, 10] })];
    let masked = json!({ "input_ids": [1, 2, 3], "labels": [-100, -100, -100] });
    let job = Job::on(&fixture("qwen3"), lines.into_iter().chain([masked.clone(), masked]));
    let (mut settings, mut singly) = (job.settings(3), on("1", 0, 1));
    (settings.learning_rate, singly.batch) = (Some(0.0), Some(1));
    let single = job.run(&singly, &settings);
    assert_eq!(single.iter().map(|step| step.tokens).collect::<Vec<_>>(), [1, 3, 0]);
    assert_eq!(figures(&single)[2], [0.0, 0.0]);
    let mean = (single[0].loss + 3.0 * single[1].loss) / 4.0;
    for accumulate in [1, 2, 4] {
        let step = &job.run(&on("2", 2, accumulate), &settings)[0];
        assert!(step.tokens == 4 && (step.loss - mean).abs() < 1e-5, "{step:?} is not {mean}");
    }
}

#[test]
fn clipping_scales_the_update_and_not_the_reported_norm() {
    let job = Job::new("qwen3");
    let (mut clipped, options) = (job.settings(2), on("dp=2", 3, 1));
    (clipped.optimizer, clipped.learning_rate, clipped.clip) = (Some(Optimizer::Sgd), Some(1.0), Some(0.25));
    let steps = job.run(&options, &clipped);
    assert!(steps[0].grad_norm > 0.5);
    let mut slowed = clipped.clone();
    (slowed.learning_rate, slowed.clip) = (Some(0.25 / steps[0].grad_norm), None);
    assert_close(&steps, &figures(&job.run(&options, &slowed)), 1e-4, "clipped");
}
