use shardwright_frameworks::{Job, Kind, Megatron, Pricer, Setup, Torchtitan};
use shardwright_ir::{Recompute, Schedule};

use crate::{ENGINES, job, setup};

const LLAMA_8B: f64 = 8_030_261_248.0;

#[track_caller]
fn assert_near(found: f64, expected: f64, share: f64) {
    assert!((found / expected - 1.0).abs() <= share, "{found} is not near {expected}");
}

#[test]
fn a_weight_takes_the_bytes_that_each_framework_documents() {
    let job = job("llama-3.1-8b", "h100:16", 16, 2048);
    let state = |pricer: &Pricer<'_>, setup: Setup| {
        let stage = pricer.memory(&setup)[0];
        (stage.weights + stage.gradients + stage.optimizer) as f64 / LLAMA_8B
    };
    let megatron = Pricer::new(&Megatron, &job);
    assert_near(state(&megatron, Setup { zero: 0, ..setup(&Megatron, &job, 1, 1) }), 18.0, 1e-3);
    assert_near(state(&megatron, setup(&Megatron, &job, 1, 1)), 6.0 + 12.0 / 16.0, 1e-3);
    assert_near(state(&megatron, setup(&Megatron, &job, 4, 1)), (6.0 + 12.0 / 4.0) / 4.0, 1e-3);
    assert_near(state(&Pricer::new(&Torchtitan, &job), setup(&Torchtitan, &job, 1, 1)), 16.0 / 16.0, 1e-3);
}

#[test]
fn the_model_needs_six_flops_for_each_weight_and_token_and_those_of_attention() {
    let job = job("llama-3.1-8b", "h100:8", 8, 8192);
    let multiplied = LLAMA_8B - 128_256.0 * 4096.0;
    let of_a_token = 6.0 * multiplied + 6.0 * 32.0 * 8192.0 * 4096.0;
    assert_near(Pricer::new(&Megatron, &job).model_flops(), of_a_token * 8.0 * 8192.0, 1e-3);
}

#[test]
fn a_stage_holds_a_micro_batch_for_itself_and_each_later_stage() {
    let job = job("llama-3.1-8b", "h100:8", 64, 2048);
    let stages = Pricer::new(&Megatron, &job).memory(&setup(&Megatron, &job, 1, 8));
    for stage in 0..6 {
        assert_near(stages[stage].saved as f64 / stages[6].saved as f64, (8 - stage) as f64 / 2.0, 1e-6);
    }
}

#[test]
fn virtual_stages_divide_the_bubble_and_full_recompute_keeps_only_inputs() {
    let job = job("llama-2-70b", "h100:8", 16, 2048);
    for engine in ENGINES {
        let pricer = Pricer::new(engine, &job);
        let plain = setup(engine, &job, 2, 4);
        let bubble = |setup: &Setup| pricer.estimate(setup).by_kind()[Kind::Bubble];
        assert_near(bubble(&plain) / pricer.estimate(&plain).seconds(), 3.0 / (16.0 + 3.0), 0.1);
        let interleaved = Setup { chunks: vec![4; 20], schedule: Schedule::Interleaved, ..plain.clone() };
        assert_near(bubble(&interleaved), bubble(&plain) / 5.0, 1e-6);

        let full = Setup { recompute: Recompute::Full, recomputed_layers: 20, ..plain.clone() };
        assert_eq!(pricer.memory(&full)[0].saved, 4 * 20 * (2048 / 2) * 8192 * 2);
        assert_near(pricer.estimate(&full).seconds() / pricer.estimate(&plain).seconds(), 4.0 / 3.0, 0.06);
    }
}

#[test]
fn overlap_and_fp8_save_time_and_imbalance_costs_it() {
    let usual = job("mixtral-8x22b", "h100:128", 256, 4096);
    for engine in ENGINES {
        let setup = Setup { ep: 8, ..setup(engine, &usual, 2, 4) };
        let seconds = |job: &Job| Pricer::new(engine, job).estimate(&setup).seconds();
        assert!(seconds(&Job { overlaps: false, ..usual.clone() }) > 1.01 * seconds(&usual));
        assert!(seconds(&Job { in_fp8: true, ..usual.clone() }) < 0.9 * seconds(&usual));
        assert!(seconds(&Job { imbalance: 2.0, ..usual.clone() }) > 1.3 * seconds(&usual));
    }
}
