//! What to train on, for how long, and where the result goes.

use std::path::PathBuf;

use shardwright_exec::Hyperparameters;
use shardwright_ir::Optimizer;
use shardwright_store::checkpoint::Run;

use crate::Error;

/// The settings of [`train`](crate::train). Make them with [`new`](Self::new), and set what you need.
///
/// A hyperparameter that is `None` is the checkpoint's when resuming, and otherwise PyTorch's default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainSettings {
    /// Plain text, or JSON records of `text`, `messages`, `prompt` and `completion`, or `input_ids`.
    /// Only a resumed run with no step left can do without.
    pub data: Option<PathBuf>,
    /// The step to stop after. It counts resumed steps too.
    pub steps: u64,
    /// The optimizer, in place of the one in [`Options::train`](crate::Options::train). If both are left at their
    /// defaults, a resumed run keeps its checkpoint's.
    pub optimizer: Option<Optimizer>,
    /// The learning rate, which is constant.
    pub learning_rate: Option<f32>,
    /// AdamW's decay rates for its two moments.
    pub betas: Option<[f32; 2]>,
    /// What AdamW adds to its denominator.
    pub epsilon: Option<f32>,
    /// The weight decay, which applies to every weight.
    pub weight_decay: Option<f32>,
    /// The largest global norm of the gradients. 0 turns clipping off.
    pub clip: Option<f32>,
    /// The seed of dropout, and of the weights of a model that has none.
    pub seed: Option<u64>,
    /// A folder to save a checkpoint to after the last step, in place of any that it holds.
    pub save: Option<PathBuf>,
    /// Also save after each step whose number is a multiple of this.
    pub save_every: Option<u64>,
    /// A checkpoint to go on from, under this or any other plan. It may be the folder in `save`.
    pub resume: Option<PathBuf>,
    /// A folder to write the trained model to, in the form that transformers loads.
    pub export: Option<PathBuf>,
}

impl TrainSettings {
    /// Train until this step, with nothing else set.
    pub fn new(steps: u64) -> Self {
        Self {
            data: None,
            steps,
            optimizer: None,
            learning_rate: None,
            betas: None,
            epsilon: None,
            weight_decay: None,
            clip: None,
            seed: None,
            save: None,
            save_every: None,
            resume: None,
            export: None,
        }
    }

    /// Fails on what is wrong whatever the model and the data are.
    pub(super) fn check(&self) -> Result<(), Error> {
        let amounts = [("--lr", self.learning_rate), ("--weight-decay", self.weight_decay), ("--clip", self.clip)];
        for (name, value) in amounts {
            if let Some(value) = value.filter(|value| !(value.is_finite() && *value >= 0.0)) {
                return Err(Error::bad(format!("{name} is {value}, and must be a finite number, 0 or more")));
            }
        }
        if self.steps == 0 || self.save_every == Some(0) {
            return Err(Error::bad("--steps and --save-every must be 1 or more"));
        }
        if self.save_every.is_some() && self.save.is_none() {
            return Err(Error::bad("--save-every has nowhere to save").help("add --save DIR"));
        }
        if self.save.is_some() && self.save == self.export {
            return Err(Error::bad("--save and --export name the same folder").help("give each its own"));
        }
        Ok(())
    }

    pub(super) fn hyperparameters(&self, optimizer: Optimizer, resumed: Option<&Run>) -> Hyperparameters {
        let mut chosen = Hyperparameters::new(optimizer);
        if let Some(run) = resumed {
            (chosen.learning_rate, chosen.betas, chosen.epsilon) = (run.learning_rate, run.betas, run.epsilon);
            (chosen.weight_decay, chosen.clip, chosen.seed) = (run.weight_decay, run.clip, run.seed);
        }
        chosen.learning_rate = self.learning_rate.unwrap_or(chosen.learning_rate);
        chosen.betas = self.betas.unwrap_or(chosen.betas);
        chosen.epsilon = self.epsilon.unwrap_or(chosen.epsilon);
        chosen.weight_decay = self.weight_decay.unwrap_or(chosen.weight_decay);
        chosen.clip = self.clip.or(chosen.clip).filter(|&clip| clip > 0.0);
        chosen.seed = self.seed.unwrap_or(chosen.seed);
        chosen
    }
}
