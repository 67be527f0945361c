//! The `partition` workflow: a model in, and a folder out from which each rank loads only its own weights.

mod loaded;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use shardwright_ir::Weights;
use shardwright_models::{Checkpoint, Model};
use shardwright_planner::{self as planner, plan_beside};
use shardwright_report::report;
use shardwright_store::partition::{Programs, Writer};

pub use self::loaded::{LoadedRank, Partition, load_partition};
use crate::plan::plan_stored;
use crate::{Error, ErrorKind, Options, Planned, Report};

/// The result of [`partition`]. It serialises as the `--json` of `shardwright partition`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Partitioned {
    /// The bytes of each file beside the manifest, by its name.
    pub files: BTreeMap<String, u64>,
    /// For a language model, the most tokens in a row of `run`'s input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_tokens: Option<usize>,
    /// The plan. A language model's is the one that generates.
    pub plan: Report,
}

/// Plans a model, and writes it to a folder from which each rank loads only its own weights.
///
/// The weights stream through a small buffer. The folder must be new or empty, or hold a partition, which stays whole
/// until the new one is. Other files beside a partition are left alone.
///
/// ```no_run
/// use std::path::Path;
/// use shardwright::{Model, Options, Partition, Progress, load_tensors};
///
/// let model = Model::open("timm/resnet18.a1_in1k", Progress::default())?;
/// let mut options = Options::default();
/// (options.ranks, options.batch, options.param_memory) = (Some(2), Some(32), Some(24 << 20));
/// shardwright::partition(&model, &options, Path::new("parts"))?;
///
/// let inputs = load_tensors(Path::new("in.safetensors"))?;
/// let outputs = Partition::open(Path::new("parts"))?.runner()?.run(&inputs)?;
/// # Ok::<(), shardwright::Error>(())
/// ```
pub fn partition(model: &Model, options: &Options, folder: &Path) -> Result<Partitioned, Error> {
    options.check_infers("be partitioned")?;
    if !model.has_files() {
        let cause = format!("{} has no weights to partition", model.name());
        return Err(Error::bad(cause).help("give a Hub name or a model's folder; `plan` and `verify` need no weights"));
    }
    let writer = Writer::claim(folder)?;
    let checkpoint = model.checkpoint()?;
    let planned = plan_stored(model, options, Some(&checkpoint))?;
    let Some(workload) = planned.task.workload.generation() else {
        return write(writer, &Programs { run: planned, generate: None }, &checkpoint, &[]);
    };
    let (run, tokens) = longest_run(&planned, model, workload.seq, options, &checkpoint)?;
    let written = write(writer, &Programs { run, generate: Some(planned) }, &checkpoint, &model.companion_files()?)?;
    Ok(Partitioned { run_tokens: Some(tokens), ..written })
}

impl Planned {
    /// Writes a plan for a plain network, or for a graph of your own, as [`partition`] does.
    pub fn partition(&self, weights: &dyn Weights, folder: &Path) -> Result<Partitioned, Error> {
        if self.0.task.workload.generates_or_trains() || self.plan().training.is_some() {
            return Err(Error::bad("the plan generates or trains, and is not for one forward pass")
                .help("give a language model to `shardwright::partition`, with its plan as `options.plan`"));
        }
        write(Writer::claim(folder)?, &Programs { run: self.0.clone(), generate: None }, weights, &[])
    }
}

/// The logits of all positions may not fit a budget that generating does, so the tokens are halved until they do.
fn longest_run(
    generating: &planner::Planned,
    model: &Model,
    mut tokens: usize,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<(planner::Planned, usize), Error> {
    loop {
        match plan_beside(generating, model, tokens, options.target, &options.effort(), Some(checkpoint)) {
            Err(error) if error.kind() == ErrorKind::NoFit && tokens > 1 => tokens /= 2,
            outcome => return Ok((outcome?, tokens)),
        }
    }
}

fn write(
    writer: Writer,
    programs: &Programs,
    weights: &dyn Weights,
    companions: &[(String, Vec<u8>)],
) -> Result<Partitioned, Error> {
    let plan = report(programs.main())?;
    Ok(Partitioned { files: writer.write(programs, weights, companions)?, run_tokens: None, plan })
}
