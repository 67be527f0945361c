//! Strategies: one choice for each mesh axis, turned into a layout for every operand and the result.

use hashbrown::HashSet;
use shardwright_ir::{Axis, Layout, Mesh, Reduction, Role, Signature, Split, TensorType};

use crate::choice::Choice;

/// Layouts in which every rank can run an op on its own shards, with no communication. Only the roles of
/// context parallelism also give strategies that run as a ring.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strategy {
    /// The operands', then the result's.
    layouts: Vec<Layout>,
}

impl Strategy {
    /// The layout that each operand must have.
    pub fn operands(&self) -> &[Layout] {
        &self.layouts[..self.layouts.len() - 1]
    }

    /// The layout that the result then has.
    pub fn result(&self) -> &Layout {
        &self.layouts[self.layouts.len() - 1]
    }

    /// The strategy as text, given the types of the operands and the result.
    pub fn text(&self, types: &[&TensorType], mesh: &Mesh) -> String {
        let mut layouts: Vec<String> = self.layouts.iter().zip(types).map(|(l, ty)| l.text(ty, mesh)).collect();
        let result = layouts.pop().unwrap_or_default();
        format!("{} -> {result}", layouts.join(", "))
    }
}

/// Every distinct, valid way to take one choice for each axis. Where axes share a factor, the earlier is major.
///
/// A split that leaves the largest shard as it was only idles ranks, and is dropped unless it is an axis's only choice.
pub(crate) fn combine(signature: &Signature, types: &[&TensorType], axes: &[(Axis, Vec<Choice>)]) -> Vec<Strategy> {
    let replicated = Strategy { layouts: vec![Layout::replicated(); types.len()] };
    let mut partial = vec![(Vec::new(), replicated)];
    for (axis, choices) in axes {
        let mut longer = Vec::with_capacity(partial.len() * choices.len());
        for (taken, before) in &partial {
            for choice in choices {
                let taken: Vec<(Axis, &Choice)> = taken.iter().copied().chain([(*axis, choice)]).collect();
                let Some(after) = realise(signature, types, &taken) else { continue };
                let shrinks = |((before, after), ty): ((&Layout, &Layout), &&TensorType)| {
                    after.local_bytes(ty, &[]) < before.local_bytes(ty, &[])
                };
                let idle = matches!(choice, Choice::Split(_))
                    && !before.layouts.iter().zip(&after.layouts).zip(types).any(shrinks);
                if !idle || choices.len() == 1 {
                    longer.push((taken, after));
                }
            }
        }
        partial = longer;
    }
    let mut seen = HashSet::new();
    partial.into_iter().map(|(_, strategy)| strategy).filter(|strategy| seen.insert(strategy.clone())).collect()
}

fn realise(signature: &Signature, types: &[&TensorType], taken: &[(Axis, &Choice)]) -> Option<Strategy> {
    let result = types.len() - 1;
    let mut splits = vec![Vec::new(); types.len()];
    let mut pending = vec![Vec::new(); types.len()];
    let mut reduction = Reduction::Sum;
    for &(axis, choice) in taken {
        match choice {
            Choice::Replicate => {}
            Choice::Pass(set) => signature.linear()[*set].iter().chain([&result]).for_each(|&t| pending[t].push(axis)),
            Choice::Split(cuts) => {
                for cut in cuts {
                    for (tensor, dim, outer, unit) in signature.uses(cut.factor) {
                        let mut split = Split::on_factor(dim, cut.axis, outer * cut.outer, unit * cut.unit);
                        split.is_zigzag = cut.is_zigzag;
                        splits[tensor].push(split);
                    }
                }
                if let Role::Reduced(kind) = signature.factors()[cuts[0].factor].role {
                    reduction = kind;
                    // The addend is pending too: whole on every rank, it would be added once by each.
                    signature.addend().into_iter().chain([result]).for_each(|tensor| pending[tensor].push(axis));
                }
            }
        }
    }
    let layout = |((splits, pending), ty): ((Vec<Split>, Vec<Axis>), &&TensorType)| {
        Layout::new(ty, splits).ok()?.with_pending(reduction, pending).ok()
    };
    splits.into_iter().zip(pending).zip(types).map(layout).collect::<Option<_>>().map(|layouts| Strategy { layouts })
}
