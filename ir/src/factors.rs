//! Carries factors from reshapes and attention into the types around them, since a matmul knows no heads.

use hashbrown::{HashMap, HashSet};
use petgraph::graph::NodeIndex;
use smallvec::SmallVec;

use crate::{Graph, Signature, TensorType, ValueId};

/// The types of a node's operands, and then of its result.
type Types = SmallVec<[TensorType; 5]>;

impl Graph {
    /// Gives each type all the factors that reach it.
    pub(crate) fn spread_factors(&mut self) {
        self.share_types();
        let mut waiting: Vec<ValueId> = self.values().filter(|&value| !self.node(value).op.is_source()).collect();
        let mut is_waiting = vec![true; self.values().len()];
        // Equal layers ask the same again. A signature is known by its address, since equal ones are shared.
        let mut known: HashMap<(*const Signature, Types), Option<Types>> = HashMap::new();
        while let Some(value) = waiting.pop() {
            is_waiting[value.index()] = false;
            let signature = self.shared_signature(value);
            let before: Types = self.types(value).into_iter().cloned().collect();
            let entry = known.entry((signature, before));
            let Some(after) = entry.or_insert_with_key(|(_, before)| with_shared_factors(signature, before)) else {
                continue;
            };
            let tensors = self.node(value).operands.iter().copied().chain([value]);
            let changes: SmallVec<[_; 5]> =
                tensors.zip(&*after).filter(|(tensor, ty)| self.ty(*tensor) != *ty).collect();
            for (tensor, ty) in changes {
                self.nodes[NodeIndex::new(tensor.index())].ty = ty.clone();
                for neighbour in self.users(tensor).map(|(user, _)| user).chain([tensor]) {
                    if !std::mem::replace(&mut is_waiting[neighbour.index()], true) {
                        waiting.push(neighbour);
                    }
                }
            }
        }
        self.share_types();
    }

    /// Lets equal types be one in memory, which makes comparing them quick.
    fn share_types(&mut self) {
        let mut known: HashSet<TensorType> = HashSet::new();
        for node in self.nodes.node_weights_mut() {
            match known.get(&node.ty) {
                Some(first) => node.ty.clone_from(first),
                None => _ = known.insert(node.ty.clone()),
            }
        }
    }
}

/// An op's types with the factors that they have in common, unless they all have those already.
fn with_shared_factors(signature: &Signature, before: &Types) -> Option<Types> {
    let mut types = before.clone();
    for factor in 0..signature.factors().len() {
        let cuts = signature.cuts(factor, &types.iter().collect::<Vec<_>>());
        for (tensor, dim, _, inner) in signature.uses(factor) {
            for cut in cuts.iter().chain(&[1]) {
                types[tensor].add_cut(dim, cut * inner);
            }
        }
    }
    (types != *before).then_some(types)
}
