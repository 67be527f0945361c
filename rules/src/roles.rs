//! Roles of mesh axes. An axis with a role has few choices for an op, so the product over several axes stays small.

use shardwright_ir::{Axis, ContextComm, Graph, Layout, Mesh, Op, Role, Signature, TensorType, Unary, ValueId};

use crate::choice::{Choice, Cut, choices};
use crate::labels::{Labels, OpFactor};
use crate::strategy::{Strategy, combine};

/// What a mesh axis is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AxisRole {
    /// Anything.
    Free,
    /// Data parallelism: it splits the batch.
    Data,
    /// Context parallelism: it splits the sequence, or anything but the batch in an op that needs a sequence whole.
    Context,
    /// Tensor parallelism: it splits the weights of the heavy ops, and anything but the batch elsewhere.
    Tensor,
}

/// What a user may fix about the roles. The search chooses whatever is left unset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RoleSettings {
    /// Whether tensor parallelism splits the sequence between the heavy ops.
    pub sequence_parallel: Option<bool>,
    /// How attention gets at the sequence that context parallelism splits.
    pub cp_comm: Option<ContextComm>,
    /// Into how many parts the experts are split, by axes of any role.
    pub ep: Option<usize>,
}

/// How context parallelism may split a graph's sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContextSplit {
    /// In plain chunks, with attention on gathered keys or between two all-to-alls.
    Chunks,
    /// The same, or with attention as a ring.
    ChunksOrRing,
    /// In any of those ways, with a zigzag split in place of plain chunks.
    ZigzagOrRing,
}

impl ContextSplit {
    /// The best of them for a graph, which keeps to one kind of split throughout.
    pub fn best_for(graph: &Graph) -> Self {
        let attentions = graph.values().filter(|&value| graph.node(value).op().can_run_as_a_ring());
        let mut rings = attentions.filter_map(|value| graph.shared_signature(value).ring());
        if rings.any(|ring| ring.favours_zigzag) { Self::ZigzagOrRing } else { Self::ChunksOrRing }
    }
}

/// The roles of a mesh's axes in one graph.
#[derive(Clone, Copy, Debug)]
pub struct Roles<'a> {
    /// The role of each axis.
    pub axes: &'a [AxisRole],
    /// What the user has fixed.
    pub settings: RoleSettings,
    /// How context parallelism may split the sequence.
    pub context: ContextSplit,
    /// Where the batch lies.
    pub batch: &'a Labels,
    /// Where the sequence lies.
    pub sequence: &'a Labels,
}

/// All that the roles need to know of one op.
struct Labelled<'g> {
    signature: &'g Signature,
    batch: Vec<OpFactor>,
    sequence: Vec<OpFactor>,
    is_heavy: bool,
    /// The positions of the operands that are weights.
    weights: Vec<usize>,
}

impl Roles<'_> {
    /// Every strategy of a node in which each axis keeps to its role.
    pub fn strategies(&self, graph: &Graph, value: ValueId, mesh: &Mesh) -> Vec<Strategy> {
        let op = self.label(graph, value);
        let types = graph.types(value);
        let offer = |axis: Axis| (axis, self.choices(&op, &types, axis));
        let mut axes: Vec<(Axis, Vec<Choice>)> = mesh.axes().map(offer).collect();
        if let Some(experts) = op.signature.experts() {
            return self.expert_strategies(op.signature, experts, &types, &axes);
        }
        let mut strategies = combine(op.signature, &types, &axes);
        if op.needs_a_whole_sequence() && self.axes.contains(&AxisRole::Context) {
            // An all-to-all cuts the heads that tensor parallelism has left to a rank, so there its axis is the minor one.
            axes.sort_by_key(|(axis, _)| self.axes[axis.index()] == AxisRole::Context);
            for strategy in combine(op.signature, &types, &axes) {
                if !strategies.contains(&strategy) {
                    strategies.push(strategy);
                }
            }
        }
        strategies
    }

    /// Any of the axes that split the tokens may split the experts in their place. The tokens are then gathered along those.
    fn expert_strategies(
        &self,
        signature: &Signature,
        experts: usize,
        types: &[&TensorType],
        usual: &[(Axis, Vec<Choice>)],
    ) -> Vec<Strategy> {
        let splits_tokens =
            |axis: &Axis| axis.size() > 1 && matches!(self.axes[axis.index()], AxisRole::Data | AxisRole::Context);
        let mut offers = vec![usual.to_vec()];
        for axis in usual.iter().map(|(axis, _)| *axis).filter(splits_tokens) {
            for mut offer in offers.clone() {
                offer[axis.index()].1 = vec![Choice::Split(vec![Cut::new(experts, axis, 1, 1)])];
                offers.push(offer);
            }
        }
        let mut strategies: Vec<Strategy> = offers.iter().flat_map(|offer| combine(signature, types, offer)).collect();
        let parts = |strategy: &Strategy| expert_parts(signature, strategy.operands().iter());
        match self.settings.ep {
            Some(fixed) => strategies.retain(|strategy| parts(strategy) == fixed),
            None => {
                keep_if_any(&mut strategies, |strategy| parts(strategy) <= signature.factors()[experts].size.bound())
            }
        }
        strategies
    }

    /// Whether a layout splits a value only as the roles allow. It may leave the value whole along any axis.
    pub fn admits(&self, value: ValueId, layout: &Layout) -> bool {
        layout.splits().iter().all(|split| {
            let splits = |labels: &Labels| {
                labels.of(value).is_some_and(|label| (label.dim, label.outer) == (split.dim, split.outer))
            };
            match self.axes[split.axis.index()] {
                AxisRole::Free => true,
                AxisRole::Data => splits(self.batch),
                AxisRole::Context => splits(self.sequence),
                AxisRole::Tensor => !splits(self.batch),
            }
        })
    }

    fn label<'g>(&self, graph: &'g Graph, value: ValueId) -> Labelled<'g> {
        let signature = graph.shared_signature(value);
        let node = graph.node(value);
        let is_weight = |&position: &usize| *graph.node(graph.storage(node.operands()[position])).op() == Op::Parameter;
        Labelled {
            batch: self.batch.factors(graph, value, signature),
            sequence: self.sequence.factors(graph, value, signature),
            is_heavy: node.op().is_heavy() && !is_a_bottleneck(graph, value),
            weights: (0..node.operands().len()).filter(is_weight).collect(),
            signature,
        }
    }

    fn choices(&self, op: &Labelled<'_>, types: &[&TensorType], axis: Axis) -> Vec<Choice> {
        let all = choices(op.signature, types, axis);
        let keeps_the_batch = |choice: &Choice| !cuts_any(choice, &op.batch);
        match self.axes[axis.index()] {
            AxisRole::Free => all,
            AxisRole::Data => op.splitting_only(&op.batch, all),
            AxisRole::Context if op.needs_a_whole_sequence() => {
                let ring = op.ring(axis).filter(|_| self.context != ContextSplit::Chunks);
                let mut choices: Vec<Choice> = all.into_iter().filter(keeps_the_batch).chain(ring).collect();
                if let Some(comm) = self.settings.cp_comm {
                    keep_if_any(&mut choices, |choice| op.comm_of(choice) == Some(comm));
                }
                self.in_zigzag(op, choices)
            }
            AxisRole::Context => self.in_zigzag(op, op.splitting_only(&op.sequence, all)),
            AxisRole::Tensor => self.tensor_choices(op, all.into_iter().filter(keeps_the_batch).collect()),
        }
    }

    /// Turns the cuts of the sequence into zigzag ones, if those are wanted and the op can follow them.
    fn in_zigzag(&self, op: &Labelled<'_>, mut choices: Vec<Choice>) -> Vec<Choice> {
        for choice in choices.iter_mut().filter(|_| self.context == ContextSplit::ZigzagOrRing) {
            if let Choice::Split(cuts) = choice
                && cuts.iter().all(|cut| op.can_zigzag(cut))
            {
                cuts.iter_mut().for_each(|cut| cut.is_zigzag = true);
            }
        }
        choices
    }

    fn tensor_choices(&self, op: &Labelled<'_>, mut choices: Vec<Choice>) -> Vec<Choice> {
        let splits_sequence = |choice: &Choice| cuts_any(choice, &op.sequence);
        if op.is_heavy && !op.weights.is_empty() {
            keep_if_any(&mut choices, |choice| op.splits_a_weight(choice) && !splits_sequence(choice));
        } else if self.settings.sequence_parallel == Some(false) {
            choices.retain(|choice| !splits_sequence(choice));
        } else if self.settings.sequence_parallel == Some(true) && !op.is_heavy && choices.iter().any(splits_sequence) {
            choices.retain(|choice| matches!(choice, Choice::Split(_)));
        }
        choices
    }
}

impl Labelled<'_> {
    fn needs_a_whole_sequence(&self) -> bool {
        self.sequence.iter().any(|label| self.signature.factors()[label.factor].role == Role::Whole)
    }

    fn ring(&self, axis: Axis) -> Option<Choice> {
        let ring = self.signature.ring().filter(|_| axis.size() > 1)?;
        Some(Choice::Split([ring.queries, ring.keys].map(|factor| Cut::new(factor, axis, 1, 1)).into()))
    }

    /// The kind of context parallelism that a choice is, for attention.
    fn comm_of(&self, choice: &Choice) -> Option<ContextComm> {
        let Choice::Split(cuts) = choice else { return None };
        let is_ring = self.signature.ring().is_some_and(|ring| cuts.iter().any(|cut| cut.factor == ring.keys));
        Some(match (is_ring, cuts_any(choice, &self.sequence)) {
            (true, _) => ContextComm::Ring,
            (false, true) => ContextComm::AllGather,
            (false, false) => ContextComm::AllToAll,
        })
    }

    fn can_zigzag(&self, cut: &Cut) -> bool {
        let factor = self.signature.factors()[cut.factor];
        self.sequence.contains(&OpFactor { factor: cut.factor, outer: 1 })
            && factor.size.symbol().is_some()
            && (!factor.positional || factor.follows_zigzag)
            && cut.axis.is_whole()
            && cut.outer * cut.unit == 1
            && self.signature.uses(cut.factor).all(|(_, _, outer, unit)| outer * unit == 1)
    }

    fn splits_a_weight(&self, choice: &Choice) -> bool {
        let indexes_a_weight = |cut: &Cut| self.signature.uses(cut.factor).any(|used| self.weights.contains(&used.0));
        matches!(choice, Choice::Split(cuts) if cuts.iter().any(indexes_a_weight))
    }

    /// The plain split of a labelled factor. An op without one replicates, or passes a pending sum on.
    fn splitting_only(&self, factors: &[OpFactor], mut choices: Vec<Choice>) -> Vec<Choice> {
        let is_plain = |choice: &Choice| {
            matches!(choice, Choice::Split(cuts) if cuts.len() == 1 && cuts[0].axis.is_whole())
                && cuts_any(choice, factors)
        };
        match choices.iter().position(is_plain) {
            Some(position) => vec![choices.swap_remove(position)],
            None => choices.into_iter().filter(|choice| !matches!(choice, Choice::Split(_))).collect(),
        }
    }
}

/// Whether a projection narrows a normed value to a latent or to a router's scores, which are next needed whole. Megatron and
/// vLLM keep such a weight on every rank.
fn is_a_bottleneck(graph: &Graph, value: ValueId) -> bool {
    let node = graph.node(value);
    let (Op::MatMul { .. }, &[input, ..]) = (node.op(), node.operands()) else { return false };
    let width = |value: ValueId| graph.ty(value).sizes().last().map_or(0, |size| size.bound());
    let needs_it_whole = |(user, _)| {
        let op = graph.node(user).op();
        matches!(op, Op::Norm { .. } | Op::Slice { .. } | Op::Softmax { .. } | Op::Cast(_) | Op::Unary(Unary::Sigmoid))
    };
    matches!(graph.node(input).op(), Op::Norm { .. } | Op::Cast(_))
        && 2 * width(value) <= width(input)
        && graph.users(value).any(needs_it_whole)
}

/// Into how many parts an op's experts are split, if its operands have these layouts.
pub fn expert_parts<'l>(signature: &Signature, mut operands: impl Iterator<Item = &'l Layout>) -> usize {
    let Some((tensor, dim, ..)) = signature.experts().and_then(|experts| signature.uses(experts).next()) else {
        return 1;
    };
    operands.nth(tensor).map_or(1, |layout| layout.splits_of(dim).iter().map(|split| split.axis.size()).product())
}

fn cuts_any(choice: &Choice, factors: &[OpFactor]) -> bool {
    let is_labelled = |cut: &Cut| factors.contains(&OpFactor { factor: cut.factor, outer: cut.outer });
    matches!(choice, Choice::Split(cuts) if cuts.iter().any(is_labelled))
}

/// Keeps the wanted choices, unless there is none.
fn keep_if_any<T>(choices: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool) {
    if choices.iter().any(&is_wanted) {
        choices.retain(is_wanted);
    }
}
