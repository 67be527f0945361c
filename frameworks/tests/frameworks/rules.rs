use shardwright_frameworks::{Engine, Job, Megatron, Setup, Torchtitan, check};
use shardwright_ir::{ContextComm, Recompute, Schedule};

use crate::{ENGINES, job, setup};

#[track_caller]
fn assert_refused(engine: &dyn Engine, job: &Job, setup: &Setup, rule: &str) {
    let broken = check(engine, job, setup).unwrap_err();
    assert!(broken.contains(rule), "{}: {broken}", engine.name());
}

#[test]
fn what_does_not_divide_is_refused_by_name() {
    let dense = job("llama-3.1-8b", "h100:48", 96, 8192);
    for engine in ENGINES {
        let good = setup(engine, &dense, 2, 2);
        assert_eq!(check(engine, &dense, &good), Ok(()));
        for (bad, rule) in [
            (Setup { dp: 11, ..good.clone() }, "the number of GPUs"),
            (Setup { tp: 3, dp: 8, ..good.clone() }, "the attention heads"),
            (Setup { cp: 3, dp: 4, ..good.clone() }, "the sequence"),
            (Setup { micro_batch: 3, ..good.clone() }, "the batch"),
            (Setup { chunks: vec![16, 15], ..good.clone() }, "all the layers"),
            (Setup { chunks: vec![16, 8, 8], ..good.clone() }, "as many chunks"),
            (Setup { chunks: vec![8; 4], ..good.clone() }, "interleaved"),
            (Setup { ep: 2, ..good.clone() }, "no experts"),
            (Setup { recompute: Recompute::Full, recomputed_layers: 17, ..good.clone() }, "that number of layers"),
        ] {
            assert_refused(engine, &dense, &bad, rule);
        }
    }
}

#[test]
fn heads_by_all_to_all_and_experts_must_be_dealt_out_evenly() {
    let routed = job("mixtral-8x7b", "h100:96", 96, 4096);
    for engine in ENGINES {
        let good = Setup { ep: 8, ..setup(engine, &routed, 4, 1) };
        assert_eq!(check(engine, &routed, &good), Ok(()));
        assert_refused(engine, &routed, &Setup { ep: 6, ..good.clone() }, "the experts");
        assert_refused(engine, &routed, &Setup { sequence_parallel: false, ..good.clone() }, "sequence parallelism");
        assert_refused(engine, &routed, &Setup { cp: 4, dp: 6, cp_comm: ContextComm::AllToAll, ..good }, "KV heads");
    }
}

#[test]
fn each_framework_has_limits_that_the_other_lacks() {
    let tied = job("llama-3.2-1b", "h100:16", 16, 2048);
    assert_eq!(check(&Megatron, &tied, &setup(&Megatron, &tied, 16, 1)), Ok(()));
    assert_refused(&Torchtitan, &tied, &setup(&Torchtitan, &tied, 16, 1), "KV heads");
    assert_eq!(check(&Megatron, &tied, &setup(&Megatron, &tied, 1, 2)), Ok(()));
    assert_refused(&Torchtitan, &tied, &setup(&Torchtitan, &tied, 1, 2), "tied embeddings");

    let untied = job("llama-3.1-8b", "h100:8", 12, 2048);
    let interleaved =
        |engine| Setup { chunks: vec![4; 8], schedule: Schedule::Interleaved, ..setup(engine, &untied, 1, 4) };
    assert_eq!(check(&Torchtitan, &untied, &interleaved(&Torchtitan)), Ok(()));
    assert_refused(&Megatron, &untied, &interleaved(&Megatron), "pp must divide the number of micro-batches");
}

#[test]
fn no_number_of_a_stored_setup_causes_a_panic() {
    let routed = job("mixtral-8x7b", "h100:16", 16, 4096);
    for engine in ENGINES {
        for wrong in [0, usize::MAX / 2 + 1, usize::MAX] {
            for field in 0..9 {
                let mut bad = Setup { ep: 4, ..setup(engine, &routed, 2, 2) };
                let Setup { dp, cp, tp, ep, expert_tp, pp, micro_batch, copies, chunks, .. } = &mut bad;
                *[dp, cp, tp, ep, expert_tp, pp, micro_batch, copies, &mut chunks[0]][field] = wrong;
                assert!(check(engine, &routed, &bad).is_err(), "{bad:?}");
            }
        }
    }
}
