//! The prices of a program's instructions so far. Equal layers have equal instructions, so few need working out.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use hashbrown::HashMap;
use shardwright_comm::Pricer;

use crate::{Action, Buffer, Instruction, Program};

pub(crate) struct PriceMemo<'p> {
    program: &'p Program,
    pricer: &'p Pricer<'p>,
    sizes: &'p [usize],
    known: HashMap<Key<'p>, f64>,
}

/// An instruction, which equals those of its program that are certain to have its price.
struct Key<'p> {
    buffers: &'p [Buffer],
    instruction: &'p Instruction,
    dilution: f64,
}

impl<'p> PriceMemo<'p> {
    pub(crate) fn new(program: &'p Program, pricer: &'p Pricer<'p>, sizes: &'p [usize]) -> Self {
        Self { program, pricer, sizes, known: HashMap::new() }
    }

    /// As [`Program::price`].
    pub(crate) fn price(&mut self, instruction: &'p Instruction, dilution: f64) -> f64 {
        let price = || self.program.price(self.pricer, instruction, self.sizes, dilution);
        if instruction.is_between_stages() || matches!(instruction.action, Action::Wait) {
            return price();
        }
        let key = Key { buffers: &self.program.buffers, instruction, dilution };
        let seconds = *self.known.entry(key).or_insert_with(price);
        debug_assert_eq!(seconds.to_bits(), price().to_bits(), "the key lacks something that the price depends on");
        seconds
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
