//! Plans a real Llama, generates text with it on several ranks, and checks the text against one rank.
//!
//!     cargo xtask run-example llama [--ranks N] [--device cpu|cuda] [--model NAME] [--prompt TEXT]
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "an example reports on a terminal")]

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use shardwright::ir::DType;
use shardwright::{Device, Generation, Model, Options, Progress, format_seconds};

/// Plans a Llama, generates text on several ranks, and checks it against one rank.
#[derive(Parser)]
struct Arguments {
    /// The number of ranks
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// What they run on. Ranks share GPUs if there are fewer of those
    #[arg(long, value_name = "cpu|cuda", default_value = "cpu")]
    device: Device,
    /// A Hugging Face name, or a model's folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The text to continue
    #[arg(long, default_value = "The capital of France is")]
    prompt: String,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(Arguments { ranks, device, model, prompt }: &Arguments) -> Result<ExitCode, Box<dyn std::error::Error>> {
    let bar =
        ProgressBar::no_length().with_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}")?);
    let downloads = Progress::new(move |file, done, total| {
        if done == total {
            return bar.finish_and_clear();
        }
        if bar.message() != file {
            bar.reset();
            bar.set_length(total);
            bar.set_message(file.to_owned());
        }
        bar.set_position(done);
    });
    let model = Model::open(model, downloads)?;

    let mut options = Options::default();
    // In 16 bits, sums in another order may tip a close choice of token.
    (options.ranks, options.device, options.dtype) = (Some(*ranks), Some(*device), Some(DType::F32));
    options.seq = Some(model.tokenizer()?.encode(prompt)?.len().max(1));
    println!("{}\n", shardwright::plan(&model, &options)?.report()?);

    model.checkpoint()?;
    let generation = Generation::new([prompt]);
    print!("{prompt}");
    let sharded = shardwright::generate(&model, &options, &generation, |_, text| {
        print!("{text}");
        let _ = std::io::stdout().flush();
    })?;
    options.ranks = Some(1);
    let alone = shardwright::generate(&model, &options, &generation, |_, _| {})?;

    let [ours, theirs] = [&sharded, &alone].map(|run| format_seconds(run.decode_seconds_per_token));
    println!("\n\nmeasured   {ours} a token on {}, and {theirs} on one", sharded.plan.cluster);
    if *device == Device::Cuda {
        // Unless it is told otherwise, a plan has a rank for each GPU.
        options.ranks = None;
        let gpus = shardwright::plan(&model, &options)?.program().ranks();
        println!("GPUs       {} used of {gpus}, for {ranks} ranks", gpus.min(*ranks));
    }
    if sharded.first.ids != alone.first.ids {
        println!("check      FAILED: one rank wrote {:?}", alone.first.text);
        return Ok(ExitCode::FAILURE);
    }
    println!("check      all {} tokens are the same as on one rank", sharded.first.ids.len());
    Ok(ExitCode::SUCCESS)
}
