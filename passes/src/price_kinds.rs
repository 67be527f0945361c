//! Sorts a program's instructions into kinds that have one price. Equal layers have equal instructions, so there are few.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use hashbrown::HashMap;
use shardwright_comm::Pricer;

use crate::{Action, Buffer, Instruction, Program};

pub(crate) struct PriceKinds<'p> {
    program: &'p Program,
    numbers: HashMap<Key<'p>, usize>,
    /// The first instruction of each kind.
    firsts: Vec<Key<'p>>,
    /// With debug assertions, every instruction with the number of its kind.
    all: Vec<(Key<'p>, usize)>,
}

/// An instruction, which equals those of its program that are certain to have its price.
#[derive(Clone, Copy)]
struct Key<'p> {
    buffers: &'p [Buffer],
    instruction: &'p Instruction,
    dilution: f64,
}

impl<'p> PriceKinds<'p> {
    pub(crate) fn new(program: &'p Program) -> Self {
        Self { program, numbers: HashMap::new(), firsts: Vec::new(), all: Vec::new() }
    }

    /// The number of an instruction's kind. Its collective, if any, goes out in a call of `dilution` times its bytes.
    pub(crate) fn add(&mut self, instruction: &'p Instruction, dilution: f64) -> usize {
        let key = Key { buffers: &self.program.buffers, instruction, dilution };
        let mut new_kind = || {
            self.firsts.push(key);
            self.firsts.len() - 1
        };
        let is_alone = instruction.is_between_stages() || matches!(instruction.action, Action::Wait);
        let number = if is_alone { new_kind() } else { *self.numbers.entry(key).or_insert_with(new_kind) };
        if cfg!(debug_assertions) {
            self.all.push((key, number));
        }
        number
    }

    /// The seconds of each kind, when the run-time sizes have these values.
    pub(crate) fn prices(&self, pricer: &Pricer<'_>, sizes: &[usize]) -> Vec<f64> {
        let price = |key: &Key<'_>| self.program.price(pricer, key.instruction, sizes, key.dilution);
        let prices: Vec<f64> = self.firsts.iter().map(price).collect();
        debug_assert!(
            self.all.iter().all(|(key, number)| price(key).to_bits() == prices[*number].to_bits()),
            "the key lacks something that the price depends on"
        );
        prices
    }
}

impl Key<'_> {
    fn have_equal_tensors(&self, ours: &[usize], theirs: &[usize]) -> bool {
        let tensor = |&buffer: &usize| {
            let Buffer { ty, layout, cold, .. } = &self.buffers[buffer];
            (ty, layout, cold)
        };
        ours.iter().map(tensor).eq(theirs.iter().map(tensor))
    }
}

impl PartialEq for Key<'_> {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self.instruction, other.instruction];
        self.dilution.to_bits() == other.dilution.to_bits()
            && ours.background == theirs.background
            && self.have_equal_tensors(&ours.inputs, &theirs.inputs)
            && self.have_equal_tensors(&ours.outputs, &theirs.outputs)
            && do_equal_work(&ours.action, &theirs.action)
    }
}

impl Eq for Key<'_> {}

impl Hash for Key<'_> {
    /// Its kind and its first output tell nearly all instructions apart.
    fn hash<H: Hasher>(&self, state: &mut H) {
        discriminant(&self.instruction.action).hash(state);
        if let Some(&output) = self.instruction.outputs.first() {
            self.buffers[output].ty.hash(state);
            self.buffers[output].layout.hash(state);
        }
    }
}

/// Whether two actions take as long on equal tensors.
fn do_equal_work(ours: &Action, theirs: &Action) -> bool {
    let bits = |pairs: &Option<f64>| pairs.map(f64::to_bits);
    match ours {
        Action::Compute(op) => matches!(theirs, Action::Compute(other) if op == other),
        Action::Convert { step, .. } => matches!(theirs, Action::Convert { step: other, .. } if step == other),
        Action::AttendBlock { visible_pairs, .. } => {
            matches!(theirs, Action::AttendBlock { visible_pairs: other, .. } if visible_pairs.to_bits() == other.to_bits())
        }
        Action::Backward { op, wanted, visible_pairs, .. } => {
            let Action::Backward { op: their_op, wanted: they_want, visible_pairs: their_pairs, .. } = theirs else {
                return false;
            };
            op == their_op && wanted == they_want && bits(visible_pairs) == bits(their_pairs)
        }
        // A program has one optimizer.
        Action::Seed | Action::Sum | Action::Accumulate { .. } | Action::Square { .. } | Action::Update { .. } => {
            discriminant(ours) == discriminant(theirs)
        }
        Action::Wait | Action::Send(_) | Action::Receive(_) | Action::SumOverStages(_) => std::ptr::eq(ours, theirs),
    }
}
