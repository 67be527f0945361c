//! Runs a small mixture of experts on four CPU ranks in three ways against one rank, and plans DeepSeek-V3 for GPUs.
//!
//!     cargo xtask run-example moe
#![expect(clippy::print_stdout, reason = "an example reports on a terminal")]

use std::error::Error;

use shardwright::{Cluster, Generator, Model, Options, Planned, Progress, SeededWeights, plan};

/// Six experts do not divide among four ranks.
const CONFIG: &str = r#"{
    "model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 128, "vocab_size": 512,
    "num_attention_heads": 4, "num_key_value_heads": 4,
    "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64
}"#;
const BATCH: u32 = 4;
const TOKENS: u32 = 16;
const TOLERANCE: f32 = 1e-4;

fn planned(model: &Model, [dp, tp, ep]: [usize; 3]) -> Result<Planned, shardwright::Error> {
    let mut options = Options::default();
    options.ranks = Some(dp * tp);
    (options.dp, options.tp, options.ep) = (Some(dp), Some(tp), Some(ep));
    (options.batch, options.seq) = (Some(BATCH as usize), Some(TOKENS as usize));
    plan(model, &options)
}

fn logits(planned: &Planned) -> Result<Vec<f32>, shardwright::Error> {
    let prompts: Vec<Vec<u32>> = (0..BATCH).map(|row| (row * TOKENS..(row + 1) * TOKENS).collect()).collect();
    let mut generator = Generator::new(planned, &SeededWeights::new(planned.graph(), 0))?;
    Ok(generator.prefill(&prompts)?.to_vec())
}

/// A report opens with its heading, and then its answer.
fn answer(planned: &Planned) -> Result<String, shardwright::Error> {
    Ok(planned.report()?.to_string().split("\n\n").take(2).collect::<Vec<_>>().join("\n"))
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("config.json");
    std::fs::write(&config, CONFIG)?;
    let model = Model::open(&config.to_string_lossy(), Progress::default())?;

    let wanted = logits(&planned(&model, [1, 1, 1])?)?;
    for degrees @ [dp, tp, ep] in [[4, 1, 4], [1, 4, 1], [2, 2, 2]] {
        let planned = planned(&model, degrees)?;
        let differences = logits(&planned)?.into_iter().zip(&wanted).map(|(ours, wanted)| (ours - wanted).abs());
        let error = differences.max_by(f32::total_cmp).unwrap_or(f32::NAN);
        println!("--dp {dp} --tp {tp} --ep {ep}: the logits differ from one rank's by at most {error:.1e}");
        answer(&planned)?.lines().filter(|line| line.starts_with("experts")).for_each(|line| println!("  {line}"));
        if error.is_nan() || error > TOLERANCE {
            return Err("the plan differs from one rank".into());
        }
    }

    let mut options = Options::default();
    options.cluster = Some(Cluster::preset("h200:16")?);
    (options.batch, options.seq) = (Some(64), Some(1024));
    let deepseek = Model::open("deepseek-v3", Progress::default())?;
    println!("\n{}", answer(&plan(&deepseek, &options)?)?);
    Ok(())
}
