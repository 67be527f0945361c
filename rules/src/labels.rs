//! Where the batch and the sequence lie in each value. They are labelled on a graph's inputs, and spread by factors.

use shardwright_ir::{Graph, Op, Role, Signature, ValueId};

/// A factor of a tensor: its dim, and the product of the factors before it in that dim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    /// The dim.
    pub dim: usize,
    /// The product of the factors before it.
    pub outer: usize,
}

/// A factor of an op, or a part of one: the product of the parts before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OpFactor {
    pub(crate) factor: usize,
    pub(crate) outer: usize,
}

/// Where one factor, such as the batch, lies in each value of a graph.
#[derive(Clone, Debug)]
pub struct Labels {
    values: Vec<Option<Label>>,
}

impl Labels {
    /// Follows the factor that leads this dim of these inputs. Weights never have it.
    pub fn new(graph: &Graph, inputs: &[ValueId], dim: usize) -> Self {
        let mut labels = Self { values: vec![None; graph.values().len()] };
        for input in inputs {
            labels.values[input.index()] = Some(Label { dim, outer: 1 });
        }
        // The way back reaches what no input leads to, such as a cache.
        let ops = || graph.values().filter(|&value| !graph.node(value).op().is_source() && !inputs.is_empty());
        for value in ops().chain(ops().rev()) {
            labels.spread(graph, value);
        }
        labels
    }

    /// The factor's place in a value, if it has it.
    pub fn of(&self, value: ValueId) -> Option<Label> {
        self.values[value.index()]
    }

    /// The factors of an op that stand for the labelled one. Attention has two for the sequence: queries and keys.
    pub(crate) fn factors(&self, graph: &Graph, value: ValueId, signature: &Signature) -> Vec<OpFactor> {
        let mut found = Vec::new();
        for (position, &tensor) in graph.node(value).operands().iter().chain([&value]).enumerate() {
            let factor = self.of(tensor).and_then(|label| factor_at(signature, position, label));
            found.extend(factor.filter(|factor| !found.contains(factor)));
        }
        found
    }

    fn spread(&mut self, graph: &Graph, value: ValueId) {
        let operands = graph.node(value).operands();
        let is_weight = |tensor: ValueId| *graph.node(graph.storage(tensor)).op() == Op::Parameter;
        if operands.iter().chain([&value]).all(|&tensor| self.of(tensor).is_some() || is_weight(tensor)) {
            return;
        }
        let signature = graph.shared_signature(value);
        for OpFactor { factor, outer: within } in self.factors(graph, value, signature) {
            // Where an op sums over the factor, or needs it whole, the other tensors index something else by it.
            let role = signature.factors()[factor].role;
            for (position, dim, outer, _) in signature.uses(factor) {
                let tensor = operands.get(position).copied().unwrap_or(value);
                if !is_weight(tensor) && (role != Role::Whole || tensor == value) {
                    self.values[tensor.index()].get_or_insert(Label { dim, outer: outer * within });
                }
            }
        }
    }
}

/// The op's factor in which a label of one of its tensors lies.
fn factor_at(signature: &Signature, tensor: usize, label: Label) -> Option<OpFactor> {
    let mut outer = 1;
    for &factor in signature.dim(tensor, label.dim) {
        let size = signature.factors()[factor].size.bound();
        if label.outer < outer * size {
            return label.outer.is_multiple_of(outer).then(|| OpFactor { factor, outer: label.outer / outer });
        }
        outer *= size;
    }
    None
}
