//! A cache of only the sliding window, against one of the whole context.

use serde_json::json;
use shardwright::ir::{DType, Tensor};
use shardwright::{Cluster, Error, Model, Options, Recipe, Session, plan, plan_graph};
use shardwright_fixtures::{fixture, on_cpus, open};
use shardwright_models::DecoderShape;

const BATCH: usize = 3;
const SEQ: usize = 17;
const NEW_TOKENS: usize = 30;

/// Runs `counts[b]` more tokens of sequence `b` from position `starts[b]` on, padded to the longest.
fn feed(session: &mut Session, starts: [usize; BATCH], counts: [usize; BATCH], salt: i32) -> Result<Vec<f32>, Error> {
    let tokens = counts.into_iter().max().unwrap();
    let positions: Vec<i32> = starts.into_iter().flat_map(|start| (start as i32..).take(tokens)).collect();
    let ids: Vec<i32> = positions.iter().zip(salt..).map(|(position, index)| (position * 7 + index) % 90).collect();
    let ids = Tensor::from_i32(&[BATCH, tokens], &ids)?;
    let positions = Tensor::from_i32(&[BATCH, tokens], &positions)?;
    let last = Tensor::from_i32(&[BATCH], &counts.map(|count| count as i32 - 1))?;
    Ok(session.run(&[("input_ids", &ids), ("positions", &positions), ("last", &last)])?[0].to_f32())
}

/// The logits of each run of three texts in turn: long ragged prompts, short ones, and prompts that come in chunks.
fn all_logits(session: &mut Session) -> Vec<f32> {
    let texts: [&[[usize; BATCH]]; 3] = [&[[SEQ, 2, 7]], &[[1, 3, 2]], &[[5, 9, 1], [11, 2, 8], [3, 3, 12]]];
    let mut logits = Vec::new();
    for (salt, chunks) in (0..).zip(texts) {
        let mut lengths = [0; BATCH];
        for &counts in chunks.iter().chain(&[[1; BATCH]; 16]) {
            logits.extend(feed(session, lengths, counts, salt).unwrap());
            lengths = std::array::from_fn(|sequence| lengths[sequence] + counts[sequence]);
        }
    }
    logits
}

/// Mistral has a window in every layer, and Qwen2 in some.
#[test]
fn the_logits_are_those_of_a_whole_cache() {
    for name in ["mistral", "qwen2"] {
        let model = open(&fixture(name));
        let checkpoint = model.checkpoint().unwrap();
        let shape = DecoderShape::new(BATCH, SEQ, SEQ + NEW_TOKENS, DType::F32);
        let graph = model.decoder(&shape, Some(&checkpoint)).unwrap().into_graph();
        let mut one_rank = Options::default();
        one_rank.cluster = on_cpus("1", [1; 3]).cluster;
        let whole = plan_graph(graph, &[], &[], &one_rank).unwrap();
        let expected = all_logits(&mut whole.session(&checkpoint).unwrap());
        for (ranks, recipe) in [("1", None), ("4", Some(Recipe::Tp)), ("dp=2,tp=2", Some(Recipe::FsdpTp))] {
            let mut options = on_cpus(ranks, [BATCH, SEQ, NEW_TOKENS]);
            options.recipe = recipe;
            let planned = plan(&model, &options).unwrap();
            assert!(planned.report().unwrap().cache_bytes < whole.report().unwrap().cache_bytes);
            let logits = all_logits(&mut planned.session(&checkpoint).unwrap());
            assert!(logits.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4), "{name} on {ranks}");
        }
    }
}

#[test]
fn positions_that_the_cache_cannot_take_are_refused() {
    let model = open(&fixture("mistral"));
    let planned = plan(&model, &on_cpus("1", [1, 3, 6])).unwrap();
    let mut session = planned.session(&model.checkpoint().unwrap()).unwrap();
    let ids = Tensor::from_i32(&[1, 3], &[1; 3]).unwrap();
    let last = Tensor::from_i32(&[1], &[2]).unwrap();
    for positions in [[0, 1, 2], [3, 4, 5], [4, 5, 6]] {
        let positions = Tensor::from_i32(&[1, 3], &positions).unwrap();
        let last = Tensor::from_i32(&[1], &[if positions.to_i64()[0] == 3 { 0 } else { 2 }]).unwrap();
        session.run(&[("input_ids", &ids), ("positions", &positions), ("last", &last)]).unwrap();
    }
    for (positions, says) in [
        ([0, 1, 3], "position 3 should be 2"),
        ([7, 8, 9], "position 9 is outside the 9 keys"),
        ([8, 9, 10], "sequence 0 skips from position 7 to 8"),
    ] {
        let positions = Tensor::from_i32(&[1, 3], &positions).unwrap();
        let error = session.run(&[("input_ids", &ids), ("positions", &positions), ("last", &last)]).unwrap_err();
        assert!(error.to_string().contains(says), "{error}");
    }
}

/// Whether a run is refused depends on the window, so every way back from every length is tried.
#[test]
fn going_back_gives_the_logits_of_a_whole_cache_or_is_refused() {
    let model = open(&fixture("mistral"));
    let checkpoint = model.checkpoint().unwrap();
    let options = on_cpus("1", [BATCH, SEQ, NEW_TOKENS]);
    let mut ring = plan(&model, &options).unwrap().session(&checkpoint).unwrap();
    let shape = DecoderShape::new(BATCH, SEQ, SEQ + NEW_TOKENS, DType::F32);
    let graph = model.decoder(&shape, Some(&checkpoint)).unwrap().into_graph();
    let mut one_rank = Options::default();
    one_rank.cluster = options.cluster;
    let mut whole = plan_graph(graph, &[], &[], &one_rank).unwrap().session(&checkpoint).unwrap();

    let mut refusals = 0;
    for length in 2..=SEQ {
        for back_to in 1..length {
            let [expected, found] = [&mut whole, &mut ring].map(|session| {
                feed(session, [0; BATCH], [length; BATCH], 0).unwrap();
                feed(session, [length, back_to, length], [1; BATCH], 5)
            });
            match found {
                Ok(logits) => assert!(logits.iter().zip(expected.unwrap()).all(|(a, b)| (a - b).abs() <= 1e-4)),
                Err(error) => {
                    assert!(error.to_string().contains(&format!("sequence 1 goes back to position {back_to}")));
                    assert!(back_to + 1 < length, "the last position can always be repeated");
                    refusals += 1;
                }
            }
        }
    }
    assert!(refusals > 0);
}

#[test]
fn mistral_7b_serves_24_sequences_of_32k_tokens_on_one_gpu() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({"model_type": "mistral", "dtype": "bfloat16", "sliding_window": 4096});
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let model: Model = open(folder.path().join("config.json").to_str().unwrap());
    for seq in [128, 8192] {
        let mut options = on_cpus("1", [24, seq, 32768 - seq]);
        options.cluster = Some(Cluster::preset("h100:1").unwrap());
        assert_eq!(plan(&model, &options).unwrap().report().unwrap().cache_bytes, 12 << 30);
    }
}
