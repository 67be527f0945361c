//! Commands that fail: with status 2 for bad input, and 1 when nothing fits.

use std::fs;

use crate::Folder;

#[test]
fn bad_or_conflicting_flags_are_named() {
    let folder = Folder::new();
    for (line, says) in [
        ("plan llama3 --ranks 2 --cluster h100:8", "--ranks"),
        ("plan llama3 --ranks 3 --mesh dp=2,tp=2", "4 ranks"),
        ("plan llama3 --cluster h100:8 --mesh dp=2,tp=2", "4 ranks"),
        ("plan llama3 --cluster h100:8 --device cpu", "--cluster is for 8 x H100, and the device is `cpu`"),
        ("plan llama3 --device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("plan llama3 --mesh dp=2 --recipe tp", "axis named `tp`"),
        ("plan llama3 --ranks 3 --recipe fsdp+tp", "two mesh axes"),
        ("plan llama3 --mesh a=2,b=2,c=2,d=2,e=2", "limit is 4"),
        ("plan llama3 --mesh dp=0", "size 0"),
        ("plan llama3 --ranks 0", "--ranks"),
        ("plan llama3 --dtype i32", "i32"),
        ("plan llama3 --memory -1", "--memory"),
        ("plan llama3 --time-limit -1", "--time-limit"),
        ("plan llama3 --rank 2", "--ranks"),
        ("plan llama-3.1-8", "llama-3.1-8b"),
        ("verify llama3 --tolerance -1", "tolerance"),
        ("generate llama3", "--prompt"),
        ("generate llama3 --prompt a --temperature -1", "temperature"),
        ("generate llama3 --prompt a --cluster h100:2", "use --device cuda"),
        ("generate llama3 --prompt a b --batch 1", "--batch"),
        ("generate llama-3.2-1b --prompt a", "no weights"),
    ] {
        folder.fails(line, 2, says);
    }
}

#[test]
fn absurd_sizes_are_refused_and_never_overflow() {
    let folder = Folder::new();
    for huge in [1 << 40, u64::MAX] {
        for flag in ["--ranks ", "--batch ", "--seq ", "--max-new-tokens ", "--cluster h100:", "--mesh dp=4,tp="] {
            folder.fails(&format!("plan llama-3.1-8b {flag}{huge}"), 2, "");
        }
        folder.fails(&format!("plan llama-3.1-8b --memory {huge}TiB"), 2, "--memory");
        folder.fails(&format!("generate llama3 --prompt a --max-new-tokens {huge}"), 2, "too long");
    }
    folder.fails("plan llama-3.1-405b --cluster h100:8 --batch 16777216 --seq 131000", 2, "limit");
    folder.fails("plan llama-3.2-1b --cluster h100:2 --batch 16000 --seq 131000", 1, "the smallest needs");
}

#[test]
fn an_over_long_prompt_is_refused() {
    let folder = Folder::new();
    folder.fails(&format!("generate llama3 --prompt {}", "7#".repeat(300)), 2, "384 positions");
    folder.fails("generate llama3 --prompt 7#7#7#7# --seq 4", 2, "too long");
}

#[test]
fn truncated_or_missing_weights_are_named() {
    let folder = Folder::new();
    let path = folder.path("llama3/model.safetensors");
    let bytes = fs::read(&path).unwrap();
    for length in [bytes.len() - 1, 100, 0] {
        fs::write(&path, &bytes[..length]).unwrap();
        folder.fails("generate llama3 --prompt a", 2, "model.safetensors");
        folder.fails("verify llama3", 2, "model.safetensors");
    }
    folder.json("plan llama3 --ranks 1");
    fs::remove_file(path).unwrap();
    folder.fails("generate llama3 --prompt a", 2, "weights");
}

/// The flags that an error says would fit.
fn advice(error: &str) -> Vec<(&str, &str)> {
    let words: Vec<&str> = error.split_once("help:").unwrap().1.split_whitespace().collect();
    words.windows(2).filter(|pair| pair[0].starts_with("--")).map(|pair| (pair[0], pair[1])).collect()
}

#[test]
fn when_nothing_fits_the_advised_budget_does() {
    let folder = Folder::new();
    for (model, budgets) in [
        ("qwen3 --ranks 2", &[("--memory", "1000")][..]),
        ("qwen3 --ranks 3", &[("--param-memory", "1000")]),
        ("qwen3 --mesh dp=2,tp=2 --batch 3", &[("--memory", "1000"), ("--param-memory", "40000")]),
        ("qwen3 --ranks 2", &[("--memory", "1000"), ("--param-memory", "1000")]),
        ("qwen3 --ranks 2 --recipe fsdp --batch 2", &[("--memory", "1000")]),
        ("llama-3.2-1b --cluster h100:2", &[("--memory", "1GiB")]),
        ("llama-3.2-1b --cluster h100:2", &[("--param-memory", "1GiB")]),
    ] {
        let line = |budgets: &[(&str, &str)]| {
            budgets.iter().fold(format!("plan {model}"), |line, (flag, size)| format!("{line} {flag} {size}"))
        };
        let error = folder.fails(&line(budgets), 1, "the smallest needs");
        let mut advised = advice(&error);
        let kept: Vec<_> = budgets.iter().filter(|(flag, _)| advised.iter().all(|new| new.0 != *flag)).collect();
        advised.extend(kept);
        let plan = folder.json(&line(&advised));
        for (flag, size) in advised {
            let used = plan[if flag == "--memory" { "peak_bytes" } else { "parameter_bytes" }].as_u64().unwrap();
            assert!(used <= shardwright::parse_bytes(size).unwrap(), "{error}");
        }
    }
}

#[test]
fn when_nothing_fits_the_advised_ranks_do() {
    let folder = Folder::new();
    let line = |devices| format!("plan llama-3.2-1b --cluster h100:{devices} --memory 1GiB");
    folder.fails(&line(1), 1, "4 ranks would fit");
    folder.json(&line(4));
}

#[test]
fn where_nothing_fits_the_advice_is_the_nearest_way_out() {
    let folder = Folder::new();
    for (flags, says) in [
        ("llama-3.1-70b --train --cluster h100:8", "16 ranks would fit"),
        ("llama-3.1-70b --train --batch 128 --memory 1GiB --ranks 1", "--cluster h100:64"),
        ("llama-3.1-8b --cluster h100:8 --memory 80", "write 80GiB"),
        ("llama-3.1-70b --train --cluster h100:32 --batch 32 --tp 1 --zero 1", "--pp auto"),
    ] {
        folder.fails(&format!("plan {flags}"), 1, says);
    }
    let too_many_weights =
        folder.fails("plan llama-3.1-70b --cluster l40s:3 --memory 20GiB --pp 3", 1, "larger devices");
    assert!(!too_many_weights.contains("--pp auto"), "{too_many_weights}");
}
