//! The `train` workflow: data in; losses, checkpoints and a trained model out.

mod divergence;
mod ranks;
mod settings;
mod sizes;

use std::path::Path;
use std::time::Instant;

use serde::Serialize;
use shardwright_data::Data;
use shardwright_exec::together;
use shardwright_ir::DType;
use shardwright_models::Model;
use shardwright_report::report;
use shardwright_store::checkpoint::{Run, Saver, Stored};
use shardwright_store::model_folder::{self, Exporter};
use shardwright_store::read_whole;

use self::ranks::Ranks;
pub use self::settings::TrainSettings;
use crate::damage::damaged_weight;
use crate::plan::{common_plan, plan_stored};
use crate::{Error, Options, Report, SeededWeights, format_bytes};

/// One step of training.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainStep {
    /// Its number, from 1. A resumed run goes on counting.
    pub step: u64,
    /// The mean loss of its targets, before the update.
    pub loss: f32,
    /// The global norm of the gradients, before clipping.
    pub grad_norm: f32,
    /// Whether f16 overflowed, so that there was no update. Only then may the loss or the norm be other than finite.
    pub skipped: bool,
    /// The number of its targets: padding and ignored labels do not count.
    pub tokens: usize,
    /// Its measured seconds.
    pub seconds: f64,
}

/// What [`train`] tells of as it goes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TrainEvent<'a> {
    /// Something to know before the first step, such as that the weights are seeded.
    Note(&'a str),
    /// All input has been checked, and this plan will run.
    Planned(&'a Report),
    /// A step has ended.
    Step(&'a TrainStep),
    /// This folder holds a checkpoint of the latest step.
    Saved(&'a Path),
    /// This folder holds the trained model.
    Exported(&'a Path),
}

/// The result of [`train`]. It serialises as the `--json` of `shardwright train`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Trained {
    /// The steps of this run, without those that it resumed from.
    pub steps: Vec<TrainStep>,
    /// Whether it started from made-up weights, for lack of any others.
    pub seeded_weights: bool,
    /// What the user should know of how the data was read, as the first [`TrainEvent::Note`]s said.
    pub notes: Vec<String>,
    /// The plan that ran.
    pub plan: Report,
}

/// Plans a training step for the data, loads the model, and trains it. `options.train` is implied.
///
/// The settings, all of the data, the checkpoint to resume and the folders to write are checked before the first step.
///
/// In a [`Job`](crate::Job) every rank makes this call, and gets the same events. Each writes its own shard of a
/// checkpoint, so all must see the same folder; rank 0 writes the export.
///
/// ```no_run
/// use shardwright::{Model, Options, Progress, TrainEvent, TrainSettings};
///
/// let model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct", Progress::default())?;
/// let mut settings = TrainSettings::new(100);
/// (settings.data, settings.export) = (Some("notes.txt".into()), Some("tuned".into()));
/// settings.learning_rate = Some(1e-4);
/// shardwright::train(&model, &Options::default(), &settings, |event| {
///     if let TrainEvent::Step(step) = event {
///         println!("{} {}", step.step, step.loss);
///     }
/// })?;
/// # Ok::<(), shardwright::Error>(())
/// ```
pub fn train(
    model: &Model,
    options: &Options,
    settings: &TrainSettings,
    mut on_event: impl FnMut(TrainEvent<'_>),
) -> Result<Trained, Error> {
    model.check_language_model()?;
    settings.check()?;
    options.check_runs_here()?;
    // Hosts may have the same files under other paths. The rest is compared as it is used.
    let wanted = [&settings.save, &settings.resume, &settings.export].map(Option::is_some);
    together::agree("use of --steps, --save, --resume and --export", (settings.steps, settings.save_every, wanted))?;
    let stored = settings.resume.as_deref().map(Stored::open).transpose()?;
    let mut run = starting_point(model, settings, stored.as_ref())?;
    let data = settings.data.as_deref().map(|path| read(path, model, &mut on_event)).transpose()?;
    let mut notes = data.as_ref().map(Data::notes).unwrap_or_default();
    let digest = data.as_ref().map_or_else(|| run.data_digest.clone(), Data::digest);
    together::agree("training data", &digest)?;
    let same_data = digest == run.data_digest;
    if !same_data {
        (run.data_digest, run.data_cursor) = (digest, 0);
        notes.extend(stored.as_ref().map(|_| "the data is not the checkpoint's, so it is read from its start".into()));
    }
    let options = sizes::options(model, options, settings, data.as_ref(), stored.as_ref(), same_data)?;
    let mut saver = settings.save.as_deref().map(Saver::claim).transpose()?;
    let exporter = settings.export.as_deref().map(|path| Exporter::claim(path, model)).transpose()?;

    let checkpoint = model.has_files().then(|| model.checkpoint()).transpose()?;
    let search = || plan_stored(model, &options, checkpoint.as_ref());
    let planned = common_plan(model, &options, checkpoint.as_ref(), search)?;
    let sizes = planned.task.workload.training().zip(planned.plan.training);
    let (workload, training) = sizes.ok_or_else(|| Error::bad("the plan is not for training a language model"))?;
    data.iter().try_for_each(|data| sizes::check_planned(data, workload))?;
    if let Some(stored) = &stored {
        stored.check_weights(model.name(), &planned.graph)?;
        stored.check_optimizer(training.optimizer)?;
    }
    let hyperparameters = settings.hyperparameters(training.optimizer, stored.as_ref().map(Stored::run));
    if let Some(before) = stored.as_ref().map(|stored| stored.run().batch).filter(|&before| before != workload.batch) {
        notes.push(format!("the batch is now {}, and was {before} in the checkpoint's run", workload.batch));
    }
    ranks::record_settings(&mut run, training.optimizer, &hyperparameters, workload);
    let seeded_weights = checkpoint.is_none() && stored.is_none();
    if seeded_weights {
        notes.push(format!("{} has no weights, so it trains from seeded ones", model.name()));
    }
    let mut trained = Trained { steps: Vec::new(), seeded_weights, notes, plan: report(&planned)? };
    trained.notes.iter().for_each(|note| on_event(TrainEvent::Note(note)));
    on_event(TrainEvent::Planned(&trained.plan));

    let mut ranks = match (&stored, &checkpoint) {
        // With no step left and nothing to save, the files have all that an export needs.
        (Some(_), _) if run.steps == settings.steps && saver.is_none() => None,
        (Some(stored), _) => Some(Ranks::resume(&planned, training, stored)?),
        (None, Some(checkpoint)) => Some(Ranks::start(&planned, training, checkpoint)?),
        (None, None) => Some(Ranks::start(&planned, training, &SeededWeights::new(&planned.graph, run.seed))?),
    };
    // Open files would keep a replaced checkpoint's space in use.
    let stored = stored.filter(|_| ranks.is_none());
    while let Some(ranks) = &mut ranks {
        if let Some(data) = data.as_ref().filter(|_| run.steps < settings.steps) {
            let start = Instant::now();
            let (outcome, tokens) = ranks.step(data, workload, &mut run, &hyperparameters)?;
            let (loss, grad_norm, seconds) = (outcome.loss, outcome.grad_norm, start.elapsed().as_secs_f64());
            let skipped = outcome.skipped && workload.dtype == DType::F16;
            let step = TrainStep { step: run.steps, loss, grad_norm, skipped, tokens, seconds };
            // Before the first update, the weights are still those that were loaded.
            let loaded = checkpoint.as_ref().filter(|_| run.updates <= u64::from(!outcome.skipped));
            let blame = |error| loaded.and_then(|weights| damaged_weight(&planned.graph, weights)).unwrap_or(error);
            divergence::check(&trained.steps, &step, run.loss_scale, run.steps == settings.steps).map_err(blame)?;
            on_event(TrainEvent::Step(&step));
            trained.steps.push(step);
        }
        let last = run.steps == settings.steps;
        let due = last || settings.save_every.is_some_and(|every| run.steps.is_multiple_of(every));
        if let Some(saver) = saver.as_mut().filter(|_| due) {
            saver.save(run.clone(), ranks)?;
            on_event(TrainEvent::Saved(saver.path()));
        }
        if last {
            break;
        }
    }
    if !trained.steps.is_empty() && trained.steps.iter().all(|step| step.skipped) {
        on_event(TrainEvent::Note(
            "f16 overflowed in every step, so no weight has changed: train for more steps, or use --dtype bf16",
        ));
    }
    if let Some(exporter) = exporter {
        match (&ranks, &stored) {
            (Some(ranks), _) => exporter.export(&planned.graph, |name| ranks.weight(name))?,
            (None, Some(stored)) => exporter.export(&planned.graph, |name| read_whole(&stored.part(None), name))?,
            (None, None) => unreachable!("only a resumed run does without ranks"),
        }
        on_event(TrainEvent::Exported(exporter.path()));
    }
    Ok(trained)
}

/// The checkpoint's run, or a new one. Fails unless it is this model's, and can reach the last step.
fn starting_point(model: &Model, settings: &TrainSettings, stored: Option<&Stored>) -> Result<Run, Error> {
    let mut run = stored.map(Stored::run).cloned().unwrap_or_default();
    if stored.is_some() || settings.save.is_some() {
        (run.model, run.config) = (model.name().to_owned(), model_folder::config(&model.companion_files()?));
    }
    if let Some(stored) = stored {
        stored.check_config(model.name(), &run.config)?;
        if run.steps > settings.steps {
            let (shown, done, wanted) = (stored.path().display(), run.steps, settings.steps);
            return Err(Error::bad(format!("{shown} has done {done} steps, which is more than --steps {wanted}"))
                .help(format!("--steps counts resumed steps too: give {} for {wanted} more", done + wanted)));
        }
    }
    if run.steps < settings.steps && settings.data.is_none() {
        return Err(Error::bad("there is no data to train on").help("add --data FILE"));
    }
    Ok(run)
}

fn read(path: &Path, model: &Model, on_event: &mut impl FnMut(TrainEvent<'_>)) -> Result<Data, Error> {
    /// Enough to take seconds to tokenize.
    const LARGE: u64 = 8 << 20;
    if let Some(bytes) = path.metadata().ok().map(|metadata| metadata.len()).filter(|&bytes| bytes >= LARGE) {
        let (shown, size) = (path.display(), format_bytes(bytes));
        on_event(TrainEvent::Note(&format!("reading all {size} of {shown} before the first step")));
    }
    Data::read(path, model)
}
