//! What changes from one micro-batch of training to the next, and how it gets into a kernel's argument.

use shardwright_ir::Size;

use super::abi::Field;
use super::pointwise::{Function, Term};
use super::training::{Draw, Numbers};

/// What the kernels must know of a micro-batch of training.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// The number of micro-batches before this one.
    pub micro_batch: usize,
    /// Each run-time size, summed over those micro-batches.
    pub earlier: &'a [usize],
    /// The loss's own gradient.
    pub seed: f32,
    /// The hash of the seed, the step and a node, which that node's dropout mask is drawn from.
    pub key: &'a dyn Fn(usize) -> u64,
    /// The optimizer's numbers.
    pub rule: Rule,
}

/// The numbers of one step's update, which are the same for every weight.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// The size of a step.
    pub learning_rate: f32,
    /// How much of its mean, and of its mean square, AdamW keeps.
    pub betas: [f32; 2],
    /// What AdamW adds to the root mean square.
    pub epsilon: f32,
    /// The share of each weight that a step takes away, per unit of learning rate.
    pub weight_decay: f32,
    /// The largest norm of all gradients together.
    pub clip: Option<f32>,
    /// What the gradients have been multiplied by.
    pub loss_scale: f32,
    /// What AdamW multiplies the mean and the root mean square by, since they started at zero.
    pub corrections: [f32; 2],
}

/// The part of an argument that changes, with its offset.
#[derive(Clone, Copy, Debug)]
pub(super) enum Patch {
    None,
    Seed(usize),
    Rule(usize),
    /// A [`Term`] that copies its first input on a step's first micro-batch, and later adds the second.
    Restart(usize),
    /// A [`Draw`], for a shard that begins at `start` of a dim 0 of this size.
    Draw {
        offset: usize,
        node: usize,
        rate: f32,
        start: usize,
        leading: Option<Size>,
    },
}

impl Patch {
    pub(super) fn apply(self, step: &Step<'_>, argument: &mut [u8]) {
        match self {
            Self::None => {}
            Self::Seed(offset) => step.seed.put(&mut argument[offset..]),
            Self::Rule(offset) => Numbers::from(step.rule).put(&mut argument[offset..]),
            Self::Restart(offset) => {
                let term = if step.micro_batch == 0 { Term::scale(1.0) } else { Term::of(Function::Add, 2) };
                term.put(&mut argument[offset..]);
            }
            Self::Draw { offset, node, rate, start, leading } => {
                // Dim 0 counts through a step's micro-batches, as if they were one batch.
                let before =
                    |size: Size| size.symbol().map_or(step.micro_batch * size.bound(), |symbol| step.earlier[symbol]);
                let first = start + leading.map_or(step.micro_batch, before);
                Draw::new((step.key)(node), first, rate).put(&mut argument[offset..]);
            }
        }
    }
}
