//! Kernels that training needs beside the gradients: dropout, the loss, the gradients' norm and the optimizers.

use std::mem::offset_of;

use shardwright_ir::{Error, HeldIndices, MAX_DIMS, Optimizer};

use super::abi::{Field, structs};
use super::common::{Data, Divisor};
use super::fault::Cause;
use super::lookup::Indices;
use super::modules::entry;
use super::pointwise::{Function, Term};
use super::reduce::{Ending, Reduce};
use super::step::Patch;
use super::{Address, Operand, Rule, Script, THREADS, no_kernel};

/// 64 bits that are no address.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(super) struct Hash(u64);

impl Field for Hash {
    fn declare(name: &str) -> String {
        format!("u64 {name}")
    }

    fn put(&self, out: &mut [u8]) {
        self.0.put(out);
    }
}

structs! {
    /// One op's dropout mask, for a shard whose `first` index of dim 0 is this. A hash below the threshold drops.
    Draw { key: Hash, first: usize, threshold: u32, scale: f32, drops: bool }

    /// The indices that a shard holds of a dim: so many from the start, and the others after a gap.
    Held { start: usize, first_length: usize, gap: usize }

    /// Each of the `outer` dims has a stride in rows.
    Dropout {
        draw: Draw, items: usize, quads: Divisor, length: usize, outer: i32, strides: [Divisor; MAX_DIMS],
        held: [Held; MAX_DIMS], x: Data, out: Data,
    }

    Loss { rows: usize, quads: Divisor, labels: Indices, logits: Data, largest: Data, sums: Data, incoming: Data, out: Data }

    Seed { value: f32, out: Data }

    Spoil { record: Address, squares: Data }

    #[derive(Default)]
    Numbers {
        learning_rate: f32, betas: [f32; 2], epsilon: f32, weight_decay: f32, clip: f32, loss_scale: f32, corrections: [f32; 2],
    }

    Update { rule: Numbers, elements: usize, adam: bool, squares: Data, gradient: Data, weight: Data, moments: [Data; 2], copy: Data }
}

impl Draw {
    pub(super) const NONE: Self = Self { key: Hash(0), first: 0, threshold: 0, scale: 1.0, drops: false };

    pub(super) fn new(key: u64, first: usize, rate: f32) -> Self {
        let threshold = (f64::from(rate) * 4_294_967_296.0) as u32;
        Self { key: Hash(key), first, threshold, scale: 1.0 / (1.0 - rate), drops: true }
    }
}

impl From<HeldIndices> for Held {
    fn from(HeldIndices { start, first_length, gap }: HeldIndices) -> Self {
        Self { start, first_length, gap }
    }
}

impl From<Rule> for Numbers {
    fn from(Rule { learning_rate, betas, epsilon, weight_decay, clip, loss_scale, corrections }: Rule) -> Self {
        Self {
            learning_rate,
            betas,
            epsilon,
            weight_decay,
            clip: clip.unwrap_or(f32::INFINITY),
            loss_scale,
            corrections,
        }
    }
}

impl Script {
    /// The patch of a [`Draw`] at this offset, for dropout that follows the elements of `x`.
    pub(super) fn draw(&self, offset: usize, x: &Operand, rate: f32) -> Patch {
        let start = x.held.first().map_or(0, |held| held.start);
        if rate > 0.0 { Patch::Draw { offset, node: self.node, rate, start, leading: x.leading } } else { Patch::None }
    }

    pub(super) fn dropout(&mut self, x: &Operand, rate: f32, out: &Operand) {
        let (length, outer) = (x.width(), x.shape.len().saturating_sub(1));
        let dropout = Dropout {
            draw: Draw::NONE,
            items: x.elements() / length * length.div_ceil(4),
            quads: length.div_ceil(4).into(),
            length,
            outer: outer as i32,
            strides: std::array::from_fn(|dim| if dim < outer { x.elements_from(dim + 1) / length } else { 1 }.into()),
            held: std::array::from_fn(|dim| x.held.get(dim).copied().unwrap_or_default().into()),
            x: x.data(),
            out: out.data(),
        };
        let patch = self.draw(offset_of!(Dropout, draw), x, rate);
        self.launch_patched(entry::dropout, [dropout.items.div_ceil(THREADS), 1], dropout, patch);
    }

    /// Each row's loss; or with an `incoming` gradient, that of the logits.
    pub(super) fn cross_entropy(
        &mut self,
        [logits, labels, largest, sums]: [&Operand; 4],
        incoming: Option<&Operand>,
        out: &Operand,
    ) {
        let (rows, quads) = (labels.elements(), logits.width().div_ceil(4));
        let labels = self.indices(labels, Cause::Label, logits, logits.shape.len() - 1);
        let [logits, largest, sums, out] = [logits, largest, sums, out].map(Operand::data);
        let loss =
            Loss { rows, quads: quads.into(), labels, logits, largest, sums, incoming: Data::optional(incoming), out };
        match incoming {
            None => self.each(entry::cross_entropy, rows, loss),
            Some(_) => self.each(entry::cross_entropy_backward, rows * quads, loss),
        }
    }

    pub(super) fn seed(&mut self, out: &Operand) {
        self.launch_patched(
            entry::seed,
            [1, 1],
            Seed { value: 0.0, out: out.data() },
            Patch::Seed(offset_of!(Seed, value)),
        );
    }

    pub(super) fn square(&mut self, gradient: Option<&Operand>, restart: bool, out: &Operand) {
        if restart {
            self.clear(out);
            self.launch(entry::spoil, 1, Spoil { record: self.alarm.record, squares: out.data() });
        }
        if let Some(gradient) = gradient.filter(|gradient| gradient.elements() > 0) {
            let inputs = [gradient.data(), Data::NONE, Data::NONE];
            let sum = Reduce::sum(&[(gradient.elements(), [1, 0, 0, 0])], |_| true, inputs, out.data());
            let ending = Ending { beta: 1.0, addend: out.data(), ..Ending::PLAIN };
            self.fold(Reduce { term: Term::of(Function::Square, 1), ending, ..sum }, true);
        }
    }

    pub(super) fn update(
        &mut self,
        optimizer: Optimizer,
        copy: bool,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<(), Error> {
        let adam = match optimizer {
            Optimizer::AdamW => true,
            Optimizer::Sgd => false,
            other => return Err(no_kernel(&other)),
        };
        let (state, copy) = outputs.split_at(outputs.len() - usize::from(copy));
        let update = Update {
            rule: Numbers::default(),
            elements: state[0].elements(),
            adam,
            squares: inputs[1].data(),
            gradient: inputs[0].data(),
            weight: state[0].data(),
            moments: [1, 2].map(|index| Data::optional(state.get(index))),
            copy: Data::optional(copy.first()),
        };
        let blocks = update.elements.div_ceil(4 * THREADS);
        self.launch_patched(entry::update, [blocks, 1], update, Patch::Rule(offset_of!(Update, rule)));
        Ok(())
    }
}
