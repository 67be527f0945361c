//! Stored plans and partitions of a model with a sliding window. Version 1 cached the whole context, and version 2
//! caches the window.
//!
//! The fixtures are never made anew. Each came from `plan` or `partition` of the tiny Mistral with
//! `--ranks 2 --recipe tp --batch 2 --seq 12 --max-new-tokens 12`, and those of version 1 from the release `880ff6a`.

use std::path::{Path, PathBuf};

use shardwright::{Generator, Options, Partition, PlanFile, Planned, partition, plan};
use shardwright_fixtures::{fixture, likeliest, on_cpus, open};

use crate::read_json;

const SIZES: [usize; 3] = [2, 12, 12];
const WINDOW: usize = 7;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The tokens that follow one prompt that is longer than the window, and one that is shorter.
fn tokens(mut generator: Generator) -> Vec<Vec<u32>> {
    let next = |logits: &[f32]| logits.chunks(logits.len() / 2).map(likeliest).collect::<Vec<_>>();
    let mut steps = vec![next(generator.prefill(&[Vec::from_iter(20..32), vec![9, 4]]).unwrap())];
    for step in 0..SIZES[2] {
        steps.push(next(generator.decode(&steps[step]).unwrap()));
    }
    steps
}

fn cached_positions(planned: &Planned) -> usize {
    let graph = planned.graph();
    graph.ty(graph.find("model.layers.0.self_attn.key_cache").unwrap()).shape(&[])[1]
}

fn version(plan: &PlanFile) -> serde_json::Value {
    serde_json::from_str::<serde_json::Value>(&plan.to_json()).unwrap()["version"].take()
}

#[test]
fn both_versions_open_whole_and_give_the_same_tokens() {
    let model = open(&fixture("mistral"));
    let checkpoint = model.checkpoint().unwrap();
    let expected = tokens(Generator::new(&plan(&model, &on_cpus("1", SIZES)).unwrap(), &checkpoint).unwrap());
    for (number, positions) in [(1, SIZES[1] + SIZES[2]), (2, WINDOW)] {
        let mut options = Options::default();
        options.plan = Some(PlanFile::open(&stored(&format!("window-plan-v{number}.json"))).unwrap());
        let planned = plan(&model, &options).unwrap();
        assert_eq!(cached_positions(&planned), positions);
        assert_eq!(version(&planned.to_file()), number);
        assert_eq!(tokens(Generator::new(&planned, &checkpoint).unwrap()), expected);

        let fresh = tempfile::tempdir().unwrap();
        partition(&model, &options, fresh.path()).unwrap();
        for folder in [fresh.path(), &stored(&format!("window-partition-v{number}"))] {
            assert_eq!(read_json(&folder.join("program.json"))["version"], number);
            let opened = Partition::open(folder).unwrap();
            assert_eq!(tokens(opened.generator().unwrap()), expected);
        }
    }
}

#[test]
fn a_window_that_covers_the_context_needs_only_version_1() {
    let planned = plan(&open(&fixture("mistral")), &on_cpus("1", [1, 3, WINDOW - 3])).unwrap();
    assert_eq!(version(&planned.to_file()), 1);
}
