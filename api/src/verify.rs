//! The `verify` workflow: the sharded model against the same model on one rank.

use serde::Serialize;
use shardwright_comm::Cluster;
use shardwright_ir::{DType, Mesh, Weights};
use shardwright_models::Model;
use shardwright_passes::Program;
use shardwright_search::{Candidate, Limits, Search};

use crate::planning::plan_stored;
use crate::seeded::mix;
use crate::workload::Workload;
use crate::{Error, Generator, Options, Planned, Report, SeededWeights};

/// Every decode step runs the same instructions, so a few stand for all.
const DECODE_STEPS: usize = 4;

/// The result of [`verify`]. It serialises as the `--json` of `shardwright verify`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// Whether the error is within the tolerance.
    pub matches: bool,
    /// The largest difference between any two logits. If either side is not finite, it is the largest f32.
    pub max_abs_error: f32,
    /// The tolerance that was applied.
    pub tolerance: f32,
    /// Whether the weights were made up, for lack of a checkpoint.
    pub seeded_weights: bool,
    /// The plan that was checked.
    pub plan: Report,
}

/// Runs a plan and one rank on the same seeded tokens, through a full prefill and some decode steps, and compares all
/// logits. A plan for GPUs runs on as many CPU threads.
///
/// The default tolerance is 0.001 in f32. In 16 bits, where sums in another order round differently, it is a share
/// of the largest logit: a tenth in bf16, and an eightieth in f16.
pub fn verify(model: &Model, options: &Options, tolerance: Option<f32>) -> Result<Verified, Error> {
    if let Some(tolerance) = tolerance.filter(|tolerance| !(tolerance.is_finite() && *tolerance >= 0.0)) {
        return Err(Error::bad(format!("the tolerance is {tolerance}, and must be 0 or more")));
    }
    let checkpoint = model.has_files().then(|| model.checkpoint()).transpose()?;
    let planned = plan_stored(model, options, checkpoint.as_ref())?;
    let workload = planned.subject.workload.ok_or_else(|| Error::bad("the plan is not for a language model"))?;
    let seeded = SeededWeights::new(&planned.graph, 0);
    let weights = checkpoint.as_ref().map_or(&seeded as &dyn Weights, |checkpoint| checkpoint);

    let threads = Cluster::cpu(planned.program.mesh().ranks(), u64::MAX)?;
    let sharded = Program::new(&planned.graph, &planned.plan, &threads)?;
    let alone = [Candidate::new(Mesh::new([("tp", 1)])?)];
    let whole =
        Search::new(&planned.graph, &threads, &planned.subject.phases).best(&alone, &Limits::default())?.program;
    // One after the other, so that the machine need not hold both.
    let ours = logits(&planned, &sharded, weights, workload, model.vocabulary())?;
    let theirs = logits(&planned, &whole, weights, workload, model.vocabulary())?;

    let error = |(a, b): (&f32, &f32)| Some((a - b).abs()).filter(|error| error.is_finite()).unwrap_or(f32::MAX);
    let max_abs_error = ours.iter().zip(&theirs).map(error).fold(0.0, f32::max);
    let largest = theirs.iter().filter(|logit| logit.is_finite()).fold(0.0, |largest, logit| logit.abs().max(largest));
    let tolerance = tolerance.unwrap_or(match workload.dtype {
        DType::Bf16 => largest / 10.0,
        DType::F16 => largest / 80.0,
        _ => 1e-3,
    });
    let (matches, seeded_weights) = (max_abs_error <= tolerance && max_abs_error < f32::MAX, checkpoint.is_none());
    Ok(Verified { matches, max_abs_error, tolerance, seeded_weights, plan: planned.report()? })
}

fn logits(
    planned: &Planned,
    program: &Program,
    weights: &dyn Weights,
    Workload { batch, seq, new_tokens, .. }: Workload,
    vocabulary: usize,
) -> Result<Vec<f32>, Error> {
    let mut generator = Generator::running(planned, program, weights)?;
    let mut tokens = (0..).map(|index| (mix(index) % vocabulary as u64) as u32);
    // The first prompt fills every shard of the sequence, and the others are ragged.
    let prompts: Vec<Vec<u32>> = (0..batch).map(|row| tokens.by_ref().take(seq - row % seq).collect()).collect();
    let mut logits = generator.prefill(&prompts)?.to_vec();
    for _ in 0..new_tokens.min(DECODE_STEPS) {
        logits.extend(generator.decode(&tokens.by_ref().take(batch).collect::<Vec<_>>())?);
    }
    Ok(logits)
}
