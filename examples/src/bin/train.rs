//! Fine-tunes SmolLM2 on a page of text, and shows what each ZeRO stage does to a rank's memory.
//!
//!     cargo xtask run-example train [--ranks N] [--steps N] [--model NAME]
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "an example reports on a terminal")]

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use shardwright::ir::{Mesh, Recompute};
use shardwright::{
    Generation, Model, Options, Progress, Recipe, TrainEvent, TrainOptions, TrainSettings, ZeroStage, format_bytes,
    format_seconds,
};

/// Made up, so that no model knows it already.
const TEXT: &str = "\
The lighthouse of Orrin Skerry is kept by a grey goat named Tamsin, who climbs its ninety steps each evening to wind \
the lamp. Ships that pass the skerry pay their toll in turnips, which they send ashore in a red bucket. When the fog \
comes in, Tamsin rings a bell made from the lid of a soup pot, and the herring boats answer with two short whistles. \
Nobody on the mainland remembers who hired her, but no ship has been lost there since.
";
const PROMPT: &str = "The lighthouse of Orrin Skerry is kept by";
const SEQ: usize = 32;
const BATCH: usize = 4;

/// Fine-tunes a model for a few steps, and shows the memory per rank at each ZeRO stage.
#[derive(Parser)]
struct Arguments {
    /// The number of data-parallel ranks
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// The number of steps
    #[arg(long, default_value_t = 8)]
    steps: u64,
    /// A Hugging Face name, or a model's folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(Arguments { ranks, steps, model }: &Arguments) -> Result<ExitCode, Box<dyn Error>> {
    let downloads = Progress::new(|file, done, total| {
        if done == total {
            eprintln!("downloaded {file} ({})", format_bytes(total));
        }
    });
    let model = Model::open(model, downloads)?;

    println!("{} on {ranks} data-parallel ranks, {BATCH} x {SEQ} tokens a step, AdamW in f32\n", model.name());
    println!("ZeRO    weights   + gradients, optimizer   peak a rank   predicted step");
    for stage in 0..=3 {
        let plan = shardwright::plan(&model, &data_parallel(*ranks, stage)?)?.report()?;
        let [weights, state, peak] = [plan.parameter_bytes, plan.state_bytes, plan.peak_bytes].map(format_bytes);
        println!("{stage:4} {weights:>10} {state:>24} {peak:>13} {:>16}", format_seconds(plan.step_seconds));
    }

    let folder = tempfile::tempdir()?;
    let (data, tuned) = (folder.path().join("lighthouse.txt"), folder.path().join("tuned"));
    std::fs::write(&data, TEXT)?;
    let mut settings = TrainSettings::new(*steps);
    (settings.data, settings.export) = (Some(data), Some(tuned.clone()));
    (settings.learning_rate, settings.clip) = (Some(3e-4), Some(1.0));
    println!("\ntraining at ZeRO 3");
    let trained = shardwright::train(&model, &data_parallel(*ranks, 3)?, &settings, |event| {
        if let TrainEvent::Step(step) = event {
            println!("step {:2}  loss {:.3}  {:.0} tokens/s", step.step, step.loss, step.tokens as f64 / step.seconds);
        }
    })?;

    let tuned = Model::open(&tuned.to_string_lossy(), Progress::default())?;
    println!("\nbefore  {PROMPT}{}", continuation(&model, *ranks)?);
    println!("after   {PROMPT}{}", continuation(&tuned, *ranks)?);
    if let [first, .., last] = &trained.steps[..]
        && last.loss >= first.loss
    {
        println!("check   FAILED: the loss did not fall");
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// Left to itself the search would choose all of this, layer by layer. Here only the stage differs between plans.
fn data_parallel(ranks: usize, stage: u8) -> Result<Options, Box<dyn Error>> {
    let mut train = TrainOptions::default();
    (train.zero, train.recompute, train.accumulate) = (Some(ZeroStage::new(stage)), Some(Recompute::None), Some(1));
    let mut options = Options::default();
    (options.mesh, options.recipe) = (Some(Mesh::new([("dp", ranks)])?), Some(Recipe::Ddp));
    (options.batch, options.seq, options.train) = (Some(BATCH), Some(SEQ), Some(train));
    Ok(options)
}

fn continuation(model: &Model, ranks: usize) -> Result<String, shardwright::Error> {
    let mut options = Options::default();
    (options.ranks, options.max_new_tokens) = (Some(ranks), Some(16));
    Ok(shardwright::generate(model, &options, &Generation::new([PROMPT]), |_, _| {})?.first.text.replace('\n', " "))
}
