//! A seeded Llama on several GPU ranks against one CPU rank: its logits, its gradients, and some steps of training.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shardwright::ir::{ContextComm, DType, Optimizer, Schedule, Tensor};
use shardwright::{
    Device, Held, Hyperparameters, Model, Options, PipelineDegree, Planned, Progress, SeededWeights, TrainOptions,
    ZeroStage,
};

use tempfile::TempDir;

use crate::checks::{Checks, compare};
use crate::machine::narrow_type;

const SEQ: usize = 20;
const BATCH: usize = 4;

/// Llama 3.2 1B's shape, or a small one that few rank counts divide.
pub(crate) fn config(is_small: bool) -> Value {
    let [layers, hidden, inner, heads, kv_heads, vocabulary] =
        if is_small { [2, 48, 70, 6, 2, 203] } else { [16, 2048, 8192, 32, 8, 128_256] };
    json!({
        "model_type": "llama", "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
        "max_position_embeddings": 8192, "tie_word_embeddings": true, "rms_norm_eps": 1e-5, "rope_theta": 10000.0,
    })
}

/// The model, and the folder that holds its config.
pub(crate) fn open(config: &Value) -> Result<(Model, TempDir)> {
    let folder = TempDir::new()?;
    let path = folder.path().join("config.json");
    std::fs::write(&path, config.to_string())?;
    Ok((Model::open(&path.to_string_lossy(), Progress::default())?, folder))
}

/// Takes steps on one seeded batch, and tells `each` the loss of each.
pub(crate) fn train(planned: &Planned, steps: usize, mut each: impl FnMut(f32)) -> Result<shardwright::Trainer> {
    let (program, mut trainer) = (planned.program(), planned.trainer(&SeededWeights::new(planned.graph(), 0))?);
    let (shape, parts) =
        (program.inputs()[0].1.shape(&[]), program.training().map_or(1, |step| step.training.accumulation));
    let tokens = shape[0] * shape[1];
    let tensor = |part: usize, element: &dyn Fn(usize) -> usize| {
        Tensor::from_i32(&shape, &Vec::from_iter((part * tokens..).take(tokens).map(|at| element(at) as i32)))
    };
    let token = |at: usize| at * at % 199;
    let part =
        |part| Ok([tensor(part, &token)?, tensor(part, &|at| at % shape[1])?, tensor(part, &|at| token(at + 1))?]);
    let tensors = (0..parts).map(part).collect::<Result<Vec<_>>>()?;
    let named: Vec<Vec<_>> =
        tensors.iter().map(|part| ["input_ids", "positions", "labels"].into_iter().zip(part).collect()).collect();
    let (batches, mut settings) =
        (Vec::from_iter(named.iter().map(Vec::as_slice)), Hyperparameters::new(Optimizer::AdamW));
    (settings.learning_rate, settings.epsilon, settings.clip) = (1e-2, 1e-3, Some(1.0));
    for _ in 0..steps {
        each(trainer.step(&batches, (parts * tokens) as f32, &settings)?.loss);
    }
    Ok(trainer)
}

pub(crate) fn options(device: Device, mesh: &str, dtype: DType, zero: Option<u8>) -> Result<Options> {
    let mut options = Options::default();
    (options.device, options.mesh, options.dtype) = (Some(device), Some(mesh.parse()?), Some(dtype));
    (options.batch, options.seq) = (Some(BATCH), Some(SEQ));
    // So small a model is fastest unsplit, so a recipe splits it.
    let recipe = match mesh.split(['=', ',']).collect::<Vec<_>>()[..] {
        ["dp", _] => "ddp",
        ["tp", _] => "tp",
        _ => "fsdp+tp",
    };
    options.recipe = Some(recipe.parse()?);
    options.train = zero.map(|stage| {
        let mut train = TrainOptions::default();
        (train.zero, train.accumulate) = (mesh.starts_with("dp").then(|| ZeroStage::new(stage)), Some(2));
        train
    });
    Ok(options)
}

pub(crate) fn with_context_split(cp: usize, comm: ContextComm, dtype: DType) -> Options {
    let mut options = Options::default();
    (options.device, options.ranks, options.dtype) = (Some(Device::Cuda), Some(cp), Some(dtype));
    (options.cp, options.cp_comm) = (Some(cp), Some(comm));
    (options.batch, options.seq, options.train) = (Some(2), Some(SEQ), Some(TrainOptions::default()));
    options
}

pub(crate) fn with_stages(schedule: Schedule, dtype: DType) -> Options {
    let mut options = Options::default();
    (options.device, options.ranks, options.dtype) = (Some(Device::Cuda), Some(2), Some(dtype));
    (options.pp, options.schedule) = (Some(PipelineDegree::Exactly(2)), Some(schedule));
    let mut train = TrainOptions::default();
    train.accumulate = Some(4);
    (options.batch, options.seq, options.train) = (Some(BATCH), Some(SEQ), Some(train));
    options
}

pub(crate) fn verify(model: &Model, options: Result<Options>) -> Result<String> {
    let verified = shardwright::verify(model, &options?, None)?;
    let found = format!("differ by {:.1e}, with a tolerance of {:.1e}", verified.max_abs_error, verified.tolerance);
    ensure!(verified.matches, found);
    Ok(found)
}

/// The losses of three steps, and the weights afterwards.
pub(crate) fn losses_and_weights(model: &Model, options: &Options) -> Result<[Vec<f32>; 2]> {
    let planned = shardwright::plan(model, options)?;
    let mut losses = Vec::new();
    let trainer = train(&planned, 3, |loss| losses.push(loss))?;
    let graph = planned.graph();
    let weights =
        graph.parameters().map(|weight| Ok(trainer.gather(graph.node(weight).path(), Held::Weight)?.to_f32()));
    Ok([losses, weights.collect::<Result<Vec<_>>>()?.concat()])
}

fn steps(model: &Model, mesh: &str, stage: u8) -> Result<String> {
    let run = |device, mesh| losses_and_weights(model, &options(device, mesh, DType::F32, Some(stage))?);
    let (gpu, cpu) = (run(Device::Cuda, mesh)?, run(Device::Cpu, "tp=1")?);
    let (losses, weights) = (compare(&gpu[0], &cpu[0], 1e-4)?, compare(&gpu[1], &cpu[1], 1e-4)?);
    Ok(format!("losses {losses:.0e}, weights {weights:.0e}"))
}

pub(crate) fn check(gpus: usize, checks: &mut Checks) -> Result<()> {
    let (model, _folder) = open(&config(true))?;
    let narrow = narrow_type()?;
    // With two or three GPUs, only a smaller mesh goes through NCCL.
    let tp = if (2..4).contains(&gpus) { "tp=2" } else { "tp=4" };
    for (mesh, dtype) in [(tp, DType::F32), ("dp=2,tp=2", narrow), ("tp=1", DType::F16)] {
        checks.run(&format!("Llama's logits on {mesh} in {dtype}"), || {
            verify(&model, options(Device::Cuda, mesh, dtype, None))
        });
    }
    for (mesh, dtype, stage) in [(tp, DType::F32, 0), ("dp=2,tp=2", narrow, 3), ("dp=2", narrow, 1)] {
        let name = format!("Llama's gradients on {mesh} in {dtype}, ZeRO {stage}");
        checks.run(&name, || verify(&model, options(Device::Cuda, mesh, dtype, Some(stage))));
    }
    for (cp, comm, dtype) in
        [(2, ContextComm::Ring, narrow), (3, ContextComm::Ring, DType::F32), (2, ContextComm::AllGather, narrow)]
    {
        let name = format!("Llama's gradients on cp={cp} by {comm} in {dtype}");
        checks.run(&name, || verify(&model, Ok(with_context_split(cp, comm, dtype))));
    }
    for schedule in [Schedule::OneForwardOneBackward, Schedule::ZeroBubble] {
        let name = format!("Llama's gradients on two stages under {schedule}");
        checks.run(&name, || verify(&model, Ok(with_stages(schedule, narrow))));
    }
    for (mesh, stage) in [("dp=2,tp=2", 3), ("dp=2", 2), ("dp=2", 0)] {
        checks.run(&format!("Llama's training on {mesh}, ZeRO {stage}"), || steps(&model, mesh, stage));
    }
    Ok(())
}
