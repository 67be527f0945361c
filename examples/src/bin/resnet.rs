//! Partitions a ResNet under a weight budget that is less than its weights, loads each rank, runs it, and checks the
//! logits against one rank.
//!
//!     cargo xtask run-example resnet [--ranks N] [--batch N] [--param-memory SIZE] [--model NAME]
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "an example reports on a terminal")]

use std::process::ExitCode;

use clap::Parser;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright::ir::Tensor;
use shardwright::{
    Device, Model, Options, Partition, Progress, Tensors, format_bytes, format_seconds, load_partition, parse_bytes,
};

const TOLERANCE: f32 = 1e-3;

/// Partitions a ResNet to disk, runs it on several ranks, and checks it against one rank.
#[derive(Parser)]
struct Arguments {
    /// The number of ranks
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// The number of images
    #[arg(long, default_value_t = 32)]
    batch: usize,
    /// The most that one rank's weights may take
    #[arg(long, default_value = "24MiB", value_parser = parse_bytes)]
    param_memory: u64,
    /// One of timm's ResNets: a Hugging Face name, or a folder
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(
    &Arguments { ranks, batch, param_memory, ref model }: &Arguments,
) -> Result<ExitCode, Box<dyn std::error::Error>> {
    let model = Model::open(model, Progress::default())?;
    let mut options = Options::default();
    (options.ranks, options.batch, options.param_memory) = (Some(ranks), Some(batch), Some(param_memory));
    let temporary = tempfile::tempdir()?;
    let folder = temporary.path().join("parts");
    let plan = shardwright::partition(&model, &options, &folder)?.plan;
    println!("{plan}\n");

    // Under `shardwright launch`, each process would load only its own rank.
    for rank in 0..ranks {
        let [held, whole] =
            [load_partition(&folder, rank, Device::Cpu)?.weight_bytes(), 4 * plan.parameters].map(format_bytes);
        println!("rank {rank:<6}loads {held} of the {whole} of weights");
    }

    let partition = Partition::open(&folder)?;
    let graph = partition.planned().graph();
    let shape = graph.ty(graph.find("input").ok_or("the model takes no images")?).shape(&[]);
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let pixels: Vec<f32> = (0..shape.iter().product()).map(|_: usize| random.random_range(-2.0..2.0)).collect();
    let inputs = Tensors::from([("input".to_owned(), Tensor::from_f32(&shape, &pixels)?)]);
    let sharded = partition.run(&Options::default(), &inputs)?;

    (options.ranks, options.param_memory) = (Some(1), None);
    let alone = shardwright::run(&model, &options, &inputs)?;
    let [ours, theirs] = [&sharded, &alone].map(|ran| format_seconds(ran.seconds));
    println!("measured   {ours} for a batch of {batch} on {}, and {theirs} on one", plan.cluster);

    let [ours, theirs] = [&sharded, &alone].map(|ran| ran.outputs["logits"].to_f32());
    let error = ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0);
    if error <= TOLERANCE {
        println!("check      all {} logits are within {error:.1e} of those on one rank", ours.len());
        return Ok(ExitCode::SUCCESS);
    }
    println!("check      FAILED: a logit is {error:.1e} from that on one rank");
    Ok(ExitCode::FAILURE)
}
