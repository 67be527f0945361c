//! A seeded mixture of experts on two CPU ranks: against transformers, and against the memory's own speed.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use shardwright::{Model, Progress};

use crate::run::{DECODE, PREFILL, REPEATS, ROUNDS, Table, json, measure, read_once};
use crate::shell::{python, target};
use crate::targets::Targets;

const LAYERS: usize = 8;
const HIDDEN: usize = 768;
const EXPERTS: usize = 32;
const TOP: usize = 4;
const INNER: usize = 384;
const VOCABULARY: usize = 8192;

pub(crate) fn bench(targets: &mut Targets, peers: bool) -> Result<()> {
    if !peers {
        println!("skipped the mixture of experts: transformers writes its weights");
        return Ok(());
    }
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "vocab_size": VOCABULARY,
        "num_experts": EXPERTS, "num_experts_per_tok": TOP, "moe_intermediate_size": INNER, "norm_topk_prob": true,
        "num_attention_heads": 12, "num_key_value_heads": 4,
    });
    let folder = target().join("bench/experts");
    let mut driver = Command::new(python(&["torch", "transformers"])?);
    driver.args(["-c", include_str!("experts_torch.py"), &config.to_string()]).arg(&folder);
    driver.args([PREFILL, DECODE, REPEATS].map(|count| count.to_string()));
    println!("\n{EXPERTS} experts, {TOP} to a token: {PREFILL} prompt tokens, {DECODE} decode steps, f32 arithmetic");

    let (mut table, mut reading) = (Table::default(), f64::INFINITY);
    for _ in 0..ROUNDS {
        let theirs = json(&mut driver)?;
        table.add_modes(&theirs["modes"], |mode| format!("transformers, 2 threads, {mode}"))?;
        let ours = measure(&Model::open(&folder.to_string_lossy(), Progress::default())?, 2, None)?;
        ensure!(theirs["tokens"] == json!(ours.tokens), "transformers generated other tokens than we did");
        table.add("Shardwright, 2 ranks", ours.times);

        // The time for the touched weights is their share of that for all, so that no cache holds them.
        let all = ours.report.parameters as usize;
        let untouched = LAYERS * (EXPERTS - TOP) * 3 * HIDDEN * INNER + VOCABULARY * HIDDEN;
        reading = reading.min(1e3 * read_once(2 * all)? * (all - untouched) as f64 / all as f64);
    }
    table.print();
    println!("{:36} {:8} {reading:8.2}", "reading the touched weights", "");

    let (ours, theirs) = table.best("Shardwright").zip(table.best("transformers")).context("there was no round")?;
    for (phase, name) in ["prefill", "decode"].into_iter().enumerate() {
        targets.at_least(&format!("experts, {name}: times faster than transformers"), theirs[phase] / ours[phase], 1.0);
    }
    targets.at_most("experts, decode over reading the touched weights once", ours[1] / reading, 1.5);
    Ok(())
}
