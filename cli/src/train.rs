//! The `train` command.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use shardwright::{TrainSettings, TrainStep, format_seconds};

use crate::planning::{Planning, positive};
use crate::{Failure, progress};

#[derive(Args)]
pub(crate) struct Train {
    /// Plain text, or JSON records of `text`, `messages`, `prompt` and `completion`, or `input_ids`. It is read in order, starting over at its end
    #[arg(long, value_name = "FILE", required_unless_present = "resume")]
    data: Option<PathBuf>,
    /// The step to stop after, counting resumed steps too
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    steps: usize,
    /// The learning rate [default: 0.001]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    lr: Option<f32>,
    /// The weight decay [default: 0.01 for adamw, 0 for sgd]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    weight_decay: Option<f32>,
    /// Clip the gradients to this global norm [default: 0, which does not clip]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    clip: Option<f32>,
    /// The seed of dropout, and of the weights of a preset or a bare config [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Save a checkpoint here after the last step, in place of any earlier one
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Also save after every Nth step
    #[arg(long, value_name = "N", value_parser = positive, requires = "save")]
    save_every: Option<usize>,
    /// Go on from this checkpoint, under any plan. Its settings replace the defaults
    #[arg(long, value_name = "DIR")]
    resume: Option<PathBuf>,
    /// Write the trained model here, as a folder that transformers loads
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    #[command(flatten)]
    planning: Planning,
}

impl Train {
    /// The result as JSON, and as text.
    pub(crate) fn run(self) -> Result<(Value, String), Failure> {
        let mut settings = TrainSettings::new(self.steps as u64);
        (settings.data, settings.optimizer, settings.seed) = (self.data, self.planning.optimizer, self.seed);
        (settings.learning_rate, settings.weight_decay, settings.clip) = (self.lr, self.weight_decay, self.clip);
        (settings.save, settings.resume, settings.export) = (self.save, self.resume, self.export);
        settings.save_every = self.save_every.map(|every| every as u64);

        let mut options = self.planning.training_options()?;
        crate::partition::refuse(&self.planning.model)?;
        let model = progress::open_model(&self.planning.model)?;
        options.progress = progress::search();
        let trained = shardwright::train(&model, &options, &settings, progress::training(settings.steps))?;
        let text = summary(&trained.steps).unwrap_or_else(|| format!("all {} steps were done already", self.steps));
        Ok((json!(trained), text))
    }
}

fn summary(steps: &[TrainStep]) -> Option<String> {
    let (first, last) = steps.first().zip(steps.last())?;
    let seconds: f64 = steps.iter().map(|step| step.seconds).sum();
    let tokens: usize = steps.iter().map(|step| step.tokens).sum();
    let losses = match steps {
        [only] => format!("step {}: loss {:.4}", only.step, only.loss),
        _ => format!("steps {} to {}: loss {:.4} to {:.4}", first.step, last.step, first.loss, last.loss),
    };
    let skipped = match steps.iter().filter(|step| step.skipped).count() {
        0 => String::new(),
        count => format!("; {count} skipped for overflow in f16"),
    };
    let (time, speed) = (format_seconds(seconds), tokens as f64 / seconds);
    Some(format!("{losses}; {tokens} tokens in {time}, {speed:.0} tokens/s{skipped}"))
}
