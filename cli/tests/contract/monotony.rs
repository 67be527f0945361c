//! On workloads of real size, more memory or more freedom never gives a much slower plan.

use crate::Folder;

const MOST_SLOWDOWN: f64 = 1.02;

fn seconds(folder: &Folder, flags: &str) -> f64 {
    folder.json(&format!("plan {flags}"))["step_seconds"].as_f64().unwrap()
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
fn a_budget_that_full_recompute_fits_is_not_refused_without_it() {
    let folder = Folder::new();
    let flags =
        "llama-3.2-1b --cluster a100-80g --mesh dp=32 --batch 32 --seq 1024 --train --memory 729MiB --accumulate 16";
    assert!(seconds(&folder, flags) <= MOST_SLOWDOWN * seconds(&folder, &format!("{flags} --recompute full")));
}
