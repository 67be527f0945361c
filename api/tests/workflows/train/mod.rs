//! The `train` workflow on tiny models, and on SmolLM2 among the ignored tests.

mod export;
mod plans;
mod references;
mod resume;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use shardwright::{Cluster, Error, Model, Options, TrainEvent, TrainOptions, TrainSettings, TrainStep, ZeroStage};
use shardwright_fixtures::{fixture, open};
use tempfile::TempDir;

/// A model and its data, with a folder to write in.
struct Job {
    model: Model,
    folder: TempDir,
}

impl Job {
    /// Eleven lines of 2 to 10 tokens, so that batches are ragged and start over in mid-batch. Some labels are ignored.
    fn new(model: &str) -> Self {
        let vocabulary = open(&fixture(model)).vocabulary().min(97);
        let line = |row: usize| {
            let ids: Vec<i64> =
                (0..2 + (row * 5) % 9).map(|at| ((row * 31 + at * at * 7 + at) % vocabulary) as i64).collect();
            let labels: Vec<i64> = ids.iter().map(|&id| if id % 5 == 0 { -100 } else { id }).collect();
            json!({ "input_ids": ids, "labels": labels })
        };
        Self::on(&fixture(model), (0..11).map(line))
    }

    fn on(model: &str, lines: impl IntoIterator<Item = Value>) -> Self {
        let job = Self { model: open(model), folder: TempDir::new().unwrap() };
        fs::write(job.path("data.jsonl"), lines.into_iter().map(|line| format!("{line}\n")).collect::<String>())
            .unwrap();
        job
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn settings(&self, steps: u64) -> TrainSettings {
        let mut settings = TrainSettings::new(steps);
        settings.data = Some(self.path("data.jsonl"));
        settings
    }

    /// The steps, and the notes that came before them.
    fn attempt(&self, options: &Options, settings: &TrainSettings) -> Result<(Vec<TrainStep>, Vec<String>), Error> {
        let mut notes = Vec::new();
        let trained = shardwright::train(&self.model, options, settings, |event| {
            if let TrainEvent::Note(note) = event {
                notes.push(note.to_owned());
            }
        })?;
        Ok((trained.steps, notes))
    }

    fn run(&self, options: &Options, settings: &TrainSettings) -> Vec<TrainStep> {
        self.attempt(options, settings).unwrap_or_else(|error| panic!("{error}\n{options:?}")).0
    }

    fn refusal(&self, options: &Options, settings: &TrainSettings) -> String {
        self.attempt(options, settings).unwrap_err().to_string()
    }
}

/// A batch of 4 on CPU ranks that do not depend on this machine: a count, whose mesh is searched, or a mesh.
fn on(ranks: &str, zero: u8, accumulate: usize) -> Options {
    let mut options = shardwright_fixtures::on_cpus(ranks, [4, 0, 0]);
    options.cluster = Some(Cluster::cpu(options.cluster.unwrap().devices(), 8 << 30).unwrap());
    let mut train = TrainOptions::default();
    (train.zero, train.accumulate) = (Some(ZeroStage::new(zero)), Some(accumulate));
    (options.seq, options.max_new_tokens, options.train) = (None, None, Some(train));
    options
}

fn figures(steps: &[TrainStep]) -> Vec<[f32; 2]> {
    steps.iter().map(|step| [step.loss, step.grad_norm]).collect()
}

/// Each loss and norm must be within `tolerance` of the expected one, as a share of it.
#[track_caller]
fn assert_close(ours: &[TrainStep], expected: &[[f32; 2]], tolerance: f32, case: &str) {
    let ours = figures(ours);
    let close = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || (a - b).abs() <= tolerance * b.abs();
    let all_close = ours.len() == expected.len() && ours.as_flattened().iter().zip(expected.as_flattened()).all(close);
    assert!(all_close && !ours.is_empty(), "{case}\n     got {ours:?}\nexpected {expected:?}");
}
