//! On workloads of real size, more memory or more freedom never gives a much slower plan.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Folder;

const MOST_SLOWDOWN: f64 = 1.02;

fn seconds(folder: &Folder, flags: &str) -> f64 {
    folder.json(&format!("plan {flags}"))["step_seconds"].as_f64().unwrap()
}

/// A workload that fits, with the flags that limit it in one way each.
fn random_workload(random: &mut ChaCha8Rng) -> (String, Vec<String>) {
    let model = ["llama-3.2-1b", "llama-3.1-8b", "qwen2.5-7b", "mistral-7b", "qwen3-8b"].choose(random).unwrap();
    let device = ["h100", "h200", "a100-80g", "pcie"].choose(random).unwrap();
    let devices = 8 << random.random_range(0..3);
    let batch = (devices / 2) << random.random_range(0..4);
    let seq = 2048 << random.random_range(0..3);
    let mut flags = format!("{model} --cluster {device}:{devices} --batch {batch} --seq {seq}");
    let mut limits = vec!["--tp 2".to_owned(), "--tp 4".to_owned(), format!("--mesh dp={},tp=4", devices / 4)];
    if random.random_ratio(2, 3) {
        flags += " --train";
        limits.extend(["--cp 2", "--zero 3", "--recompute full"].map(str::to_owned));
    }
    (flags, limits)
}

/// `SWEEP_CASES` looks further.
#[test]
fn in_a_seeded_sweep_less_memory_or_less_freedom_is_never_much_faster() {
    let folder = Folder::new();
    for seed in 0..std::env::var("SWEEP_CASES").map_or(6, |cases| cases.parse().unwrap()) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (flags, limits) = random_workload(&mut random);
        let free = folder.json(&format!("plan {flags}"));
        let step = free["step_seconds"].as_f64().unwrap();
        let budget = (free["peak_bytes"].as_f64().unwrap() * random.random_range(0.7..1.0)) as u64;
        for limit in [&format!("--memory {budget}"), limits.choose(&mut random).unwrap()] {
            let limited = folder.run(&format!("plan {flags} {limit} --json"));
            let limited: serde_json::Value = serde_json::from_str(&limited.stdout).unwrap();
            match limited["step_seconds"].as_f64() {
                Some(limited) => {
                    assert!(step <= MOST_SLOWDOWN * limited, "{flags}: {step} s, but {limited} s with {limit}")
                }
                None => {
                    assert!(limited["error"].as_str().unwrap().contains("no plan fits"), "{flags} {limit}: {limited}")
                }
            }
        }
    }
}

#[test]
fn a_budget_for_the_weights_is_used_up_where_layers_must_change_their_boundary() {
    let flags = "llama-3.1-70b --cluster h100:16 --mesh dp=2,tp=8 --batch 16 --param-memory 14189448457";
    let plan = Folder::new().json(&format!("plan {flags}"));
    assert!(plan["step_seconds"].as_f64().unwrap() <= 1.01 * plan["lower_bound"].as_f64().unwrap());
}

#[test]
fn more_memory_is_no_slower() {
    let folder = Folder::new();
    for (flags, mebibytes) in [
        ("qwen2.5-7b --cluster pcie --mesh tp=4 --batch 4 --seq 4096 --train", [41000, 50776, 56111, 70000]),
        ("llama-3.1-8b --cluster h100:8 --batch 16 --seq 8192 --train", [21000, 24500, 33000, 61000]),
        ("mistral-7b --cluster h100:16 --batch 7 --seq 8192", [1834, 2100, 3300, 9000]),
        ("llama-3.1-70b --cluster h100:16 --mesh dp=2,tp=8 --batch 16", [10240, 11000, 14336, 20000]),
    ] {
        let mut fastest = f64::INFINITY;
        for budget in mebibytes {
            let step = seconds(&folder, &format!("{flags} --memory {budget}MiB"));
            assert!(step <= MOST_SLOWDOWN * fastest, "{flags}: {step} s in {budget} MiB, and {fastest} s in less");
            fastest = fastest.min(step);
        }
    }
}

#[test]
fn more_freedom_is_no_slower() {
    let folder = Folder::new();
    let flags = "llama-3.1-8b --train --cluster a100-40g:16 --batch 32 --seq 4096";
    let free = seconds(&folder, flags);
    for limit in ["--zero 3 --recompute selective", "--tp 4", "--cp 2", "--accumulate 2", "--mesh dp=16"] {
        let limited = seconds(&folder, &format!("{flags} {limit}"));
        assert!(free <= MOST_SLOWDOWN * limited, "{free} s, but {limited} s with {limit}");
    }
}

#[test]
fn more_freedom_is_no_slower_in_a_pipeline() {
    let folder = Folder::new();
    for (flags, limit) in [
        // Its kernels are so small at one sequence that these degrees look hopeless there.
        ("llama-3.1-70b --pp 8 --cluster b200:256 --batch 128 --seq 1024", "--cp 4"),
        // The best ep takes two nodes, and needs a larger micro-batch or degrees other than those with the least work.
        ("gpt-oss-120b --pp 2 --cluster h100:128 --batch 256 --seq 1024", "--micro-batch 4 --ep 16"),
        ("gpt-oss-120b --pp 2 --cluster b200:128 --batch 64 --seq 4096", "--tp 1 --cp 2"),
        // A chunk of one layer sends its gradient on before it accumulates those of its weights.
        ("qwen3-30b-a3b --pp 16 --cluster a100-80g:16 --batch 4 --seq 1024", "--schedule interleaved"),
    ] {
        let free = seconds(&folder, &format!("{flags} --train"));
        let limited = seconds(&folder, &format!("{flags} --train {limit}"));
        assert!(free <= MOST_SLOWDOWN * limited, "{flags}: {free} s, but {limited} s with {limit}");
    }
}

#[test]
fn a_batch_whose_logits_no_one_graph_can_hold_is_planned_in_micro_batches() {
    let folder = Folder::new();
    let flags = "llama-3.1-8b --train --cluster h100:64 --batch 32768 --seq 8192 --tp 1 --cp 1";
    assert!(seconds(&folder, flags) <= MOST_SLOWDOWN * seconds(&folder, &format!("{flags} --micro-batch 1")));
}

#[test]
fn a_budget_that_full_recompute_fits_is_not_refused_without_it() {
    let folder = Folder::new();
    let flags =
        "llama-3.2-1b --cluster a100-80g --mesh dp=32 --batch 32 --seq 1024 --train --memory 729MiB --accumulate 16";
    assert!(seconds(&folder, flags) <= MOST_SLOWDOWN * seconds(&folder, &format!("{flags} --recompute full")));
}
