//! Partitions: a planned model on disk, as a manifest, a program and one file of weights for each rank.

mod loaded;
mod manifest;
mod program;
mod shards;
mod store;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use shardwright_ir::Weights;
use shardwright_models::{Checkpoint, Model};

pub use self::loaded::{LoadedRank, Partition, load_partition};
use self::manifest::{Entry, MAX_RANKS, PROGRAM, rank_file};
use self::program::Programs;
use self::store::Store;
use crate::planning::{plan_beside, plan_stored};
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
    let store = Store::claim(folder)?;
    let checkpoint = model.checkpoint()?;
    let planned = plan_stored(model, options, Some(&checkpoint))?;
    let Some(workload) = planned.subject.workload else {
        return write(store, &Programs { run: planned, generate: None }, &checkpoint, &[]);
    };
    let (run, tokens) = longest_run(&planned, model, workload.seq, options, &checkpoint)?;
    let written = write(store, &Programs { run, generate: Some(planned) }, &checkpoint, &model.companion_files()?)?;
    Ok(Partitioned { run_tokens: Some(tokens), ..written })
}

impl Planned {
    /// Writes a plan for a plain network, or for a graph of your own, as [`partition`] does.
    pub fn partition(&self, weights: &dyn Weights, folder: &Path) -> Result<Partitioned, Error> {
        if self.subject.workload.is_some() || self.plan.training.is_some() {
            return Err(Error::bad("the plan generates or trains, and is not for one forward pass")
                .help("give a language model to `shardwright::partition`, with its plan as `options.plan`"));
        }
        write(Store::claim(folder)?, &Programs { run: self.clone(), generate: None }, weights, &[])
    }
}

/// The logits of all positions may not fit a budget that generating does, so the tokens are halved until they do.
fn longest_run(
    generating: &Planned,
    model: &Model,
    mut tokens: usize,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<(Planned, usize), Error> {
    loop {
        match plan_beside(generating, model, tokens, options, Some(checkpoint)) {
            Err(error) if error.kind() == ErrorKind::NoFit && tokens > 1 => tokens /= 2,
            outcome => return Ok((outcome?, tokens)),
        }
    }
}

fn write(
    store: Store,
    programs: &Programs,
    weights: &dyn Weights,
    companions: &[(String, Vec<u8>)],
) -> Result<Partitioned, Error> {
    let (planned, mesh) = (programs.generate.as_ref().unwrap_or(&programs.run), programs.run.program.mesh());
    if mesh.ranks() > MAX_RANKS {
        let cause = format!("the plan has {} ranks, and a partition at most {MAX_RANKS}", mesh.ranks());
        return Err(Error::bad(cause).help("plan for fewer"));
    }
    let (plan, program) = (planned.report()?, programs.to_bytes()?);
    let small =
        || [(PROGRAM, &program)].into_iter().chain(companions.iter().map(|(name, bytes)| (name.as_str(), bytes)));
    let names: Vec<String> = small().map(|file| file.0.to_owned()).chain((0..mesh.ranks()).map(rank_file)).collect();
    let files = store.replace(&planned.subject.name, mesh, &names, |staging| {
        let mut files = shards::write(planned, weights, staging)?;
        for (name, bytes) in small() {
            store::write_file(&staging.join(name), bytes)?;
            files.insert(name.to_owned(), Entry::of(bytes));
        }
        Ok(files)
    })?;
    Ok(Partitioned {
        files: files.into_iter().map(|(name, entry)| (name, entry.bytes)).collect(),
        run_tokens: None,
        plan,
    })
}
