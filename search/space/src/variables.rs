//! Makes the variables of a graph, block by block.

use hashbrown::HashMap;
use shardwright_comm::Pricer;
use shardwright_ir::{Demand, Error, Layout, Op, ValueId};
use shardwright_passes::{Flow, StepPricer};
use shardwright_rules::{Roles, Rules};

use crate::domains::{DomainKey, Holding, PortOf};
use crate::fold::{BlockId, Demands, Folded, Port};
use crate::pool::Pool;
use crate::weights::UnpricedWeight;
use crate::{DomainId, Space, Variable, VariableId};

/// What does not change while the variables are made.
pub(crate) struct Context<'c> {
    pub(crate) folded: &'c Folded,
    pub(crate) flow: Option<&'c Flow<'c>>,
    pub(crate) demands: &'c Demands,
    pub(crate) roles: Option<Roles<'c>>,
    pub(crate) ties: &'c [Option<bool>],
}

impl Context<'_> {
    pub(crate) fn flows(&self, value: ValueId) -> bool {
        self.flow.is_some_and(|flow| flow.flows(value))
    }

    fn held_demands(&self, value: ValueId) -> impl Iterator<Item = &Demand> {
        self.demands.on(self.folded.origin(value)).filter(|(port, _)| *port == Port::Held).map(|(_, demand)| demand)
    }

    /// The layouts that pins name in full.
    pub(crate) fn pinned_layouts(&self, value: ValueId) -> impl Iterator<Item = &Layout> {
        self.held_demands(value)
            .filter_map(|demand| if let Demand::Layout(layout) = demand { Some(layout) } else { None })
    }

    fn is_pinned(&self, value: ValueId) -> bool {
        self.held_demands(value).next().is_some()
    }

    /// Whether it is an input, of which each op takes the slice that it needs.
    pub(crate) fn is_sliced(&self, value: ValueId) -> bool {
        *self.folded.graph.node(value).op() == Op::Input && !self.is_pinned(value)
    }
}

pub(crate) struct Builder<'b, 'a> {
    pub(crate) space: &'b mut Space<'a>,
    pub(crate) context: &'b Context<'b>,
    pub(crate) pricer: &'b Pricer<'a>,
    /// Set if it trains.
    pub(crate) step_pricer: Option<StepPricer<'b>>,
    pub(crate) can_fill_a_bucket: bool,
    pub(crate) rules: Rules,
    /// For each value, whether it can be held as a pending reduction.
    pub(crate) may_be_pending: Vec<bool>,
    /// For each value that layers of a stack hand on, the stack's number.
    stacks: Vec<Option<usize>>,
    pub(crate) known: HashMap<DomainKey<'b>, DomainId>,
    pub(crate) unpriced: Vec<UnpricedWeight>,
}

/// The domains of the ops and of the outputs, from which those of the values between them follow.
struct Users {
    ops: Vec<Option<DomainId>>,
    outputs: Vec<Option<DomainId>>,
}

/// Returns the trained weights, whose options are still to be priced.
pub(crate) fn add(space: &mut Space<'_>, context: &Context<'_>) -> Vec<UnpricedWeight> {
    let graph = &context.folded.graph;
    let mut pools = HashMap::new();
    let mut pool_of = |ty| *pools.entry(ty).or_insert_with(|| space.pools.push(Pool::new(Clone::clone(ty))));
    space.pool_of = graph.values().map(|value| pool_of(graph.ty(value))).collect();
    build(space, context, |builder| {
        let users = builder.users();
        for block in context.folded.blocks.indices() {
            builder.add_block(block, &users);
        }
        builder.add_overhead();
        std::mem::take(&mut builder.unpriced)
    })
}

/// Gives those weights their true options.
pub(crate) fn price_weights(
    space: &mut Space<'_>,
    context: &Context<'_>,
    weights: &[UnpricedWeight],
) -> Result<(), Error> {
    build(space, context, |builder| weights.iter().try_for_each(|weight| builder.price_weight(weight)))
}

fn build<T>(space: &mut Space<'_>, context: &Context<'_>, work: impl FnOnce(&mut Builder<'_, '_>) -> T) -> T {
    let pricer = space.pricer.clone();
    let result = work(&mut Builder {
        step_pricer: context.flow.zip(space.training).map(|(flow, training)| StepPricer::new(flow, &pricer, training)),
        space,
        context,
        pricer: &pricer,
        can_fill_a_bucket: context.can_fill_a_bucket(),
        rules: Rules::new(),
        may_be_pending: vec![false; context.folded.graph.values().len()],
        stacks: stacks(context.folded),
        known: HashMap::new(),
        unpriced: Vec::new(),
    });
    // It remembers how the groups of ranks lie on the nodes.
    space.pricer = pricer;
    result
}

fn stacks(folded: &Folded) -> Vec<Option<usize>> {
    let mut stacks = vec![None; folded.graph.values().len()];
    for (number, boundary) in folded.blocks.iter().filter_map(|block| block.boundary).enumerate() {
        let stack = *stacks[boundary.entry.index()].get_or_insert(number);
        stacks[boundary.exit.index()] = Some(stack);
    }
    stacks
}

impl Builder<'_, '_> {
    fn users(&mut self) -> Users {
        let graph = &self.context.folded.graph;
        let mut ops = vec![None; graph.values().len()];
        for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
            let domain = self.op_domain(value, self.may_regather(value));
            let result = PortOf { domain, port: graph.node(value).operands().len() };
            let is_pending = |layout: &Layout| layout.reduction().is_some();
            // The layers of a stack must all have the same options, whatever the block before them can give.
            self.may_be_pending[value.index()] = self.layouts(result).any(is_pending)
                || self.context.pinned_layouts(value).any(is_pending)
                || self.stacks[value.index()].is_some();
            ops[value.index()] = Some(domain);
        }
        let mut outputs = Vec::new();
        for output in graph.outputs() {
            outputs.push((!self.context.is_sliced(output.value)).then(|| self.output_domain(output)));
        }
        Users { ops, outputs }
    }

    fn add_block(&mut self, block: BlockId, users: &Users) {
        let folded = self.context.folded;
        for &value in &folded.blocks[block].members {
            let producer = users.ops[value.index()].map(|domain| self.add_variable(value, domain, block));
            let holder = self.holder_domain(value, users).map(|domain| self.add_variable(value, domain, block));
            self.space.producers[value.index()] = producer.or(holder);
            self.space.holders[value.index()] = holder.or(producer);
        }
        // The outputs of a training step are converted in the last block's forward pass.
        let outputs = match self.context.flow {
            None => folded.blocks[block].outputs.clone(),
            Some(_) if block == folded.blocks.last_idx() => (0..users.outputs.len()).collect(),
            Some(_) => Vec::new(),
        };
        for output in outputs {
            let value = folded.graph.outputs()[output].value;
            self.space.outputs[output] = users.outputs[output].map(|domain| self.add_variable(value, domain, block));
        }
    }

    fn add_variable(&mut self, value: ValueId, domain: DomainId, block: BlockId) -> VariableId {
        self.space.variables.push(Variable { value, domain, block })
    }

    /// The domain of the variable that holds a value, unless the value is simply held as it is produced.
    fn holder_domain(&mut self, value: ValueId, users: &Users) -> Option<DomainId> {
        let graph = &self.context.folded.graph;
        if self.context.is_sliced(value) || !(graph.node(value).op().is_source() || self.has_holder(value)) {
            return None;
        }
        // All values that a stack hands on have one domain, so that its layers can follow each other in any order.
        let stack = self.stacks[value.index()];
        let mut values = vec![value];
        if stack.is_some() {
            values = graph.values().filter(|other| self.stacks[other.index()] == stack).collect();
        }
        let mut holding = Holding { is_boundary: stack.is_some(), ..Holding::default() };
        for &value in &values {
            let readers = graph.users(value).map(|(user, port)| (users.ops[user.index()], port));
            let returned = graph.outputs().iter().zip(&users.outputs).filter(|(output, _)| output.value == value);
            let producer = (users.ops[value.index()], graph.node(value).operands().len());
            let ports = readers.chain(returned.map(|(_, &domain)| (domain, 0))).chain([producer]);
            holding.ports.extend(ports.filter_map(|(domain, port)| Some(PortOf { domain: domain?, port })));
            holding.pinned.extend(self.context.pinned_layouts(value).cloned());
            holding.is_open |= self.context.held_demands(value).any(|demand| matches!(demand, Demand::Reached(..)));
        }
        holding.ports.sort_unstable();
        holding.ports.dedup();
        holding.may_regather = self.may_regather(value);
        Some(self.value_domain(values[0], holding))
    }

    fn has_holder(&self, value: ValueId) -> bool {
        let folded = self.context.folded;
        let returns = folded.graph.outputs().iter().filter(|output| output.value == value).count();
        folded.graph.users(value).count() + returns > 1
            || self.stacks[value.index()].is_some()
            || self.context.is_pinned(value)
            || !self.space.allows(|limit| !limit.is_held(folded.origin(value)))
    }

    /// Whether a value that its users save could be saved as its op produces it. Selective recompute marks the values for
    /// which that is worth it: those with a cheap op before them.
    fn may_regather(&self, value: ValueId) -> bool {
        let Some(flow) = self.context.flow.filter(|_| self.space.restriction.is_none()) else { return false };
        let node = flow.graph().node(value);
        flow.flows(value)
            && flow.reruns(value, shardwright_ir::Recompute::Selective)
            && flow.graph().users(value).any(|(user, port)| flow.converts_again(user, port))
            && !node.op().reuses_operand()
            && !flow.saved(value).contains(&node.operands().len())
    }

    fn add_overhead(&mut self) {
        if let (Some(pricer), Some(last)) = (&mut self.step_pricer, self.space.blocks.last_mut()) {
            last.overhead.backward = pricer.seed();
            last.overhead.update = pricer.norm();
        }
    }
}
