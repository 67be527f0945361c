//! The `verify` workflow: the sharded model against the same model on one rank.

use serde::Serialize;
use shardwright_comm::Cluster;
use shardwright_exec::{Held, Hyperparameters, Trainer};
use shardwright_ir::{DType, Graph, Mesh, Tensor, Training, Weights};
use shardwright_models::Model;
use shardwright_passes::Program;
use shardwright_planner::inputs::token_ids;
use shardwright_planner::{GenerationSizes, Planned, TrainingSizes, Workload};
use shardwright_report::report;
use shardwright_search::{Candidate, Limits};

use crate::damage::damaged_weight;
use crate::job::check_room;
use crate::plan::plan_stored;
use crate::seeded::{mix, seeded_inputs};
use crate::{Device, Error, Generator, Options, Report, Runner, SeededWeights, Tensors};

/// Every decode step runs the same instructions, so a few stand for all.
const DECODE_STEPS: usize = 4;
/// In f16, the loss scale may halve so many times before the gradients fit.
const SCALINGS: usize = 24;

/// The result of [`verify`]. It serialises as the `--json` of `shardwright verify`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// Whether the error is within the tolerance.
    pub matches: bool,
    /// The largest difference between any two logits or outputs, or in training any two gradients or losses. If either side is not finite, it is the largest f32.
    pub max_abs_error: f32,
    /// The tolerance that was applied.
    pub tolerance: f32,
    /// Whether the weights were made up, for lack of a checkpoint.
    pub seeded_weights: bool,
    /// The plan that was checked.
    pub plan: Report,
}

/// Runs a plan and one rank on the same seeded tokens, through a full prefill and some decode steps, and compares all
/// logits. A plan that trains runs one step, and compares the loss and every gradient. The one rank is a CPU's. So are the
/// plan's, even if it is for GPUs, unless `options.device` is CUDA.
/// Any other network makes one forward pass, and all its outputs are compared. `options.inputs` replace the seeded ones.
///
/// The default tolerance is 0.001 in f32. In 16 bits, where sums in another order round differently, it is a share
/// of the largest value: a tenth in bf16, and an eightieth in f16 unless it trains.
pub fn verify(model: &Model, options: &Options, tolerance: Option<f32>) -> Result<Verified, Error> {
    crate::job::check_alone("`verify`")?;
    if let Some(tolerance) = tolerance.filter(|tolerance| !(tolerance.is_finite() && *tolerance >= 0.0)) {
        return Err(Error::bad(format!("the tolerance is {tolerance}, and must be 0 or more")));
    }
    let is_on_gpus = options.device == Some(Device::Cuda);
    is_on_gpus.then(|| options.check_runs_here()).transpose()?;
    let checkpoint = model.has_files().then(|| model.checkpoint()).transpose()?;
    // CPU threads check a plan for any cluster.
    let device = options.device.filter(|_| is_on_gpus);
    let planned = plan_stored(model, &Options { device, ..options.clone() }, checkpoint.as_ref())?;
    let seeded = SeededWeights::new(&planned.graph, 0);
    let weights = checkpoint.as_ref().map_or(&seeded as &dyn Weights, |checkpoint| checkpoint);

    let threads = Cluster::cpu(planned.program.ranks(), u64::MAX)?;
    let sharded =
        Program::new(&planned.graph, &planned.plan, if is_on_gpus { &planned.task.cluster } else { &threads })?;
    let alone = [Candidate::new(Mesh::new([("tp", 1)])?)];
    let whole = planned.task.search(&planned.graph, &threads)?.best(&alone, &Limits::default())?.program;
    let given = options.inputs.as_ref();
    let run = |program| match (&planned.task.workload, planned.plan.training) {
        (Workload::Train(_), _) if given.is_some() => {
            Err(Error::bad("--input conflicts with --train").help("a training step is checked on seeded tokens"))
        }
        (&Workload::Train(workload), Some(training)) => {
            gradients(program, weights, workload, training, model.vocabulary())
        }
        (&Workload::Generate(workload), _) => logits(&planned, program, weights, workload, model.vocabulary(), given),
        _ => outputs(&planned, program, weights, given),
    };
    // One after the other, so that the machine need not hold both.
    let (ours, theirs) = (run(&sharded)?, run(&whole)?);

    let is_language = planned.task.workload.generates_or_trains();
    let is_broken = |value: &f32| value.is_nan() || (is_language && value.is_infinite());
    if theirs.iter().any(is_broken) {
        if let Some(error) = damaged_weight(&planned.graph, weights) {
            return Err(error);
        }
        if is_language && planned.task.workload.dtype() == Some(DType::F16) {
            return Err(Error::failed("the model overflows f16, even on one rank").help("use --dtype bf16"));
        }
    }
    // A network may well give infinities, as masked scores are.
    let distance = |a: f32, b: f32| if a == b && !is_language { 0.0 } else { (a - b).abs() };
    let error = |(&a, &b): (&f32, &f32)| Some(distance(a, b)).filter(|error| error.is_finite()).unwrap_or(f32::MAX);
    let max_abs_error = ours.iter().zip(&theirs).map(error).fold(0.0, f32::max);
    // A loss would dwarf its gradients.
    let largest = theirs
        .iter()
        .skip(usize::from(planned.plan.training.is_some()))
        .filter(|logit| logit.is_finite())
        .fold(0.0, |largest, logit| logit.abs().max(largest));
    let tolerance = tolerance.unwrap_or(
        match planned.task.workload.dtype().filter(|_| is_language).unwrap_or_else(|| coarsest(&planned.graph)) {
            DType::Bf16 => largest / 10.0,
            // A rounding that tips a ReLU over changes a gradient by a whole term, however fine the type.
            DType::F16 if planned.plan.training.is_some() => largest / 10.0,
            DType::F16 => largest / 80.0,
            _ => 1e-3,
        },
    );
    let (matches, seeded_weights) = (max_abs_error <= tolerance && max_abs_error < f32::MAX, checkpoint.is_none());
    Ok(Verified { matches, max_abs_error, tolerance, seeded_weights, plan: report(&planned)? })
}

/// The least precise floating-point type that a graph computes in.
fn coarsest(graph: &Graph) -> DType {
    let computes =
        |dtype: &DType| graph.values().any(|v| graph.ty(v).dtype() == *dtype && !graph.node(v).op().is_source());
    [DType::Bf16, DType::F16].into_iter().find(computes).unwrap_or(DType::F32)
}

/// All elements of all outputs of one forward pass.
fn outputs(
    planned: &Planned,
    program: &Program,
    weights: &dyn Weights,
    given: Option<&Tensors>,
) -> Result<Vec<f32>, Error> {
    let seeded = if given.is_none() { seeded_inputs(planned)? } else { Tensors::new() };
    let outputs = Runner::running(planned, program, weights)?.run(given.unwrap_or(&seeded))?;
    Ok(outputs.values().flat_map(Tensor::to_f32).collect())
}

/// The loss and then every gradient, of one step in which the rows have ever fewer labels.
fn gradients(
    program: &Program,
    weights: &dyn Weights,
    TrainingSizes { batch, seq, .. }: TrainingSizes,
    Training { optimizer, accumulation, .. }: Training,
    vocabulary: usize,
) -> Result<Vec<f32>, Error> {
    check_room(program)?;
    let (mut trainer, mut settings) = (Trainer::new(program, weights)?, Hyperparameters::new(optimizer));
    settings.learning_rate = 0.0;
    let (rows, token) = (batch / accumulation, |index: usize| (mix(index as u64) % vocabulary as u64) as i32);
    let label = |index: usize| if index % seq < seq - index / seq % seq { token(index + 1) } else { -1 };
    let inputs = |part: usize| -> Result<_, Error> {
        let tensor = |element: &dyn Fn(usize) -> i32| {
            Tensor::from_i32(&[rows, seq], &(part * rows * seq..).take(rows * seq).map(element).collect::<Vec<_>>())
        };
        Ok([
            ("input_ids", tensor(&token)?),
            ("positions", tensor(&|index| (index % seq) as i32)?),
            ("labels", tensor(&label)?),
        ])
    };
    let inputs = (0..accumulation).map(inputs).collect::<Result<Vec<_>, _>>()?;
    let inputs: Vec<_> = inputs.iter().map(|part| part.each_ref().map(|(name, tensor)| (*name, tensor))).collect();
    let inputs: Vec<&[_]> = inputs.iter().map(|part| &part[..]).collect();
    let count = (0..batch * seq).filter(|&index| label(index) >= 0).count() as f32;
    let mut outcome = trainer.step(&inputs, count, &settings)?;
    let scales_loss = program.training().is_some_and(|step| step.scales_loss);
    while outcome.skipped && scales_loss && trainer.counters().steps < SCALINGS as u64 {
        outcome = trainer.step(&inputs, count, &settings)?;
    }
    let mut values = vec![outcome.loss];
    for weight in program.training().iter().flat_map(|step| &step.weights) {
        values.extend(trainer.gather(&weight.name, Held::Gradient)?.to_f32());
    }
    Ok(values)
}

fn logits(
    planned: &Planned,
    program: &Program,
    weights: &dyn Weights,
    GenerationSizes { batch, seq, new_tokens, .. }: GenerationSizes,
    vocabulary: usize,
    given: Option<&Tensors>,
) -> Result<Vec<f32>, Error> {
    let mut generator = Generator::running(planned, program, weights)?;
    let mut tokens = (0..).map(|index| (mix(index) % vocabulary as u64) as u32);
    // The first prompt fills every shard of the sequence, and the others are ragged.
    let mut prompts: Vec<Vec<u32>> = (0..batch).map(|row| tokens.by_ref().take(seq - row % seq).collect()).collect();
    if let Some(given) = given {
        let ids = token_ids(given, vocabulary)?;
        let rows = ids.to_i64();
        prompts = rows.chunks(ids.shape()[1]).map(|row| row.iter().map(|&id| id as u32).collect()).collect();
    }
    let mut logits = generator.prefill(&prompts)?.to_vec();
    for _ in 0..new_tokens.min(DECODE_STEPS) {
        logits.extend(generator.decode(&tokens.by_ref().take(prompts.len()).collect::<Vec<_>>())?);
    }
    Ok(logits)
}
