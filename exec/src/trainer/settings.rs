//! What a training step takes and gives, beside its data.

use shardwright_cpu::Rule;
use shardwright_ir::{Error, Optimizer};

/// The loss scale that f16 training starts with, and the steps without overflow after which it doubles. Both are those
/// of PyTorch's `GradScaler`.
const FIRST_SCALE: f32 = 65536.0;
const GROWTH_INTERVAL: u64 = 2000;

/// The settings of one step. They may change from step to step, as a schedule for the learning rate needs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// The size of a step.
    pub learning_rate: f32,
    /// How much of the gradient's mean, and of its mean square, AdamW keeps at each step.
    pub betas: [f32; 2],
    /// What AdamW adds to the root mean square before it divides by that.
    pub epsilon: f32,
    /// The share of each weight that a step takes away, per unit of learning rate.
    pub weight_decay: f32,
    /// The largest norm of all gradients together. Larger ones are scaled down to it.
    pub clip: Option<f32>,
    /// What dropout masks are drawn from.
    pub seed: u64,
}

impl Hyperparameters {
    /// PyTorch's defaults for this optimizer, with no clipping.
    pub fn new(optimizer: Optimizer) -> Self {
        let weight_decay = if optimizer == Optimizer::AdamW { 0.01 } else { 0.0 };
        Self { learning_rate: 1e-3, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay, clip: None, seed: 0 }
    }

    /// The numbers for the update with this number, from 1.
    pub(super) fn rule(&self, loss_scale: f32, update: u64) -> Rule {
        let Self { learning_rate, betas, epsilon, weight_decay, clip, .. } = *self;
        let [mean, square] = betas.map(|beta| 1.0 / (1.0 - f64::from(beta).powf(update as f64)));
        let corrections = [mean as f32, square.sqrt() as f32];
        Rule { learning_rate, betas, epsilon, weight_decay, clip, loss_scale, corrections }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        not_negative("the learning rate", self.learning_rate)?;
        not_negative("the weight decay", self.weight_decay)?;
        // With none, a weight whose gradient has always been zero would become 0 / 0.
        positive("epsilon", self.epsilon)?;
        for beta in self.betas {
            require("a beta", beta, (0.0..1.0).contains(&beta), "at least 0 and below 1")?;
        }
        self.clip.map_or(Ok(()), |clip| require("the norm to clip to", clip, clip > 0.0, "above 0"))
    }
}

/// What a run of training has counted. With the weights and the moments, it is all that resuming needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Counters {
    /// The steps taken. Dropout masks depend on it.
    pub steps: u64,
    /// The steps that were not skipped: Adam's `t`.
    pub updates: u64,
    /// What the loss is multiplied by when gradients pass through f16. None starts at 65536.
    pub loss_scale: Option<f32>,
    /// The steps since the loss scale last changed.
    pub good_steps: u64,
}

impl Counters {
    pub(super) fn check(&self) -> Result<(), Error> {
        self.loss_scale.map_or(Ok(()), |scale| positive("the loss scale", scale))
    }

    pub(super) fn scale(&self, scales_loss: bool) -> f32 {
        if scales_loss { self.loss_scale.unwrap_or(FIRST_SCALE) } else { 1.0 }
    }

    pub(super) fn count(&mut self, skipped: bool, scales_loss: bool) {
        self.steps = self.steps.saturating_add(1);
        self.updates = self.updates.saturating_add(u64::from(!skipped));
        if scales_loss {
            let (factor, good_steps) = match self.good_steps.saturating_add(1) {
                _ if skipped => (0.5, 0),
                GROWTH_INTERVAL.. => (2.0, 0),
                good_steps => (1.0, good_steps),
            };
            let scale = self.scale(true);
            // A scale that reached zero or infinity could never come back.
            self.loss_scale = Some(if (scale * factor).is_normal() { scale * factor } else { scale });
            self.good_steps = good_steps;
        }
    }
}

/// What a step found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepOutcome {
    /// The loss before the update.
    pub loss: f32,
    /// The norm of all gradients together, without the loss scale and before clipping.
    pub grad_norm: f32,
    /// Whether that norm was not finite, so that the weights and moments stayed as they were.
    pub skipped: bool,
}

/// One of the tensors that ranks hold for a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Held {
    /// The weight at its full precision: its f32 master, if it has one.
    Weight,
    /// Its gradient in the last step.
    Gradient,
    /// One of the optimizer's moments: for AdamW, 0 is the mean and 1 the mean square.
    Moment(usize),
}

pub(super) fn not_negative(name: &str, value: f32) -> Result<(), Error> {
    require(name, value, value.is_finite() && value >= 0.0, "finite and at least 0")
}

fn positive(name: &str, value: f32) -> Result<(), Error> {
    require(name, value, value.is_finite() && value > 0.0, "finite and above 0")
}

fn require(name: &str, value: f32, holds: bool, range: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::new(format!("{name} is {value}, and must be {range}"))) }
}
