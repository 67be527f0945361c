//! Makes the options of ops, of the values between them, and of outputs.

use std::sync::Arc;

use hashbrown::HashSet;
use index_vec::IndexVec;
use shardwright_comm::Hop;
use shardwright_ir::{Axis, Layout, Op, Output, Reduction, ValueId};
use shardwright_passes::{OpCost, gradient_layout, node_cost};
use shardwright_rules::{Label, Strategy};
use smallvec::{SmallVec, smallvec};

use crate::plan::input_route;
use crate::pool::PoolId;
use crate::variables::Builder;
use crate::weights::UnpricedWeight;
use crate::{Domain, DomainId, ExtraBytes, Overheads, TIE_BREAK, VariableOption};

/// One port of every variable with this domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct PortOf {
    pub(crate) domain: DomainId,
    pub(crate) port: usize,
}

/// All that decides in which layouts a value may be held.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Holding {
    /// The ports that produce it or read it.
    pub(crate) ports: Vec<PortOf>,
    /// The layouts that pins name in full.
    pub(crate) pinned: Vec<Layout>,
    /// Whether a pin may need it in a layout that no op around it uses.
    pub(crate) is_open: bool,
    /// Whether the layers of a stack hand it on.
    pub(crate) is_boundary: bool,
    pub(crate) may_regather: bool,
}

/// All that a domain depends on about one of its tensors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tensor {
    pool: PoolId,
    is_persistent: bool,
    is_weight: bool,
    is_frozen: bool,
    is_sliced: bool,
    may_be_pending: bool,
    has_gradient: bool,
    batch: Option<Label>,
    sequence: Option<Label>,
}

/// Variables with equal keys share a domain. `class` is the value's under the restriction.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum DomainKey<'a> {
    Op { op: &'a Op, tensors: Vec<Tensor>, may_regather: bool, may_copy: bool, class: usize },
    Value { source: Option<&'a Op>, tensor: Tensor, holding: Holding, is_loss: bool, dilution: u64, class: usize },
    Output { tensor: Tensor, is_batched: bool, class: usize },
}

impl<'b> Builder<'b, '_> {
    pub(crate) fn op_domain(&mut self, value: ValueId, may_regather: bool) -> DomainId {
        let node = self.context.folded.graph.node(value);
        let mut tensors = Vec::with_capacity(node.operands().len() + 1);
        for (port, &operand) in node.operands().iter().enumerate() {
            let has_gradient = self.context.flow.is_some_and(|flow| flow.wants(value, port));
            tensors.push(Tensor { has_gradient, ..self.tensor(operand) });
        }
        tensors.push(self.tensor(value));
        let may_copy = self.views_a_saved_value(value);
        let key =
            DomainKey::Op { op: node.op(), tensors: tensors.clone(), may_regather, may_copy, class: self.class(value) };
        if let Some(&domain) = self.known.get(&key) {
            return domain;
        }
        let mut options = Vec::new();
        let mut least_untied = f64::INFINITY;
        for layouts in self.strategies(value, &tensors) {
            let forward = self.forward_cost(value, &layouts, &tensors);
            least_untied = least_untied.min(forward.seconds);
            if self.is_tied(&layouts) {
                options.extend(self.op_option(value, &layouts, &tensors, forward));
            }
        }
        if may_copy {
            let both = |option: &VariableOption| {
                [false, true].map(|is_copy| VariableOption { is_copy: Some(is_copy), ..option.clone() })
            };
            options = options.iter().flat_map(both).collect();
        }
        let least_offered = options.iter().map(|option| option.forward).fold(f64::INFINITY, f64::min);
        let domain = Domain {
            pools: tensors.iter().map(|tensor| tensor.pool).collect(),
            options: with_regathering(options, may_regather),
            untied_share: if least_offered > 0.0 { least_untied / least_offered } else { 1.0 },
        };
        self.remember(key, domain)
    }

    /// Whether a value is a view of one that is saved for the backward pass by its own op, and by the view's one user too.
    fn views_a_saved_value(&self, value: ValueId) -> bool {
        let Some(flow) = self.context.flow else { return false };
        let graph = flow.graph();
        let node = graph.node(value);
        let saves_itself = |&viewed: &ValueId| flow.saved(viewed).contains(&graph.node(viewed).operands().len());
        let saves_it_as_read = |(user, port)| flow.saved(user).contains(&port) && !flow.converts_again(user, port);
        node.op().reuses_operand()
            && node.operands().first().is_some_and(saves_itself)
            && graph.users(value).any(saves_it_as_read)
    }

    /// The layouts of the operands and the result, under each strategy that is worth having.
    fn strategies(&mut self, value: ValueId, tensors: &[Tensor]) -> Vec<SmallVec<[Layout; 5]>> {
        let folded = self.context.folded;
        let mesh = self.pricer.mesh();
        let all: Arc<[Strategy]> = match &self.context.roles {
            Some(roles) => roles.strategies(&folded.graph, value, mesh).into(),
            None => self.rules.strategies(&folded.graph, value, mesh),
        };
        let addend = folded.graph.shared_signature(value).addend();
        // Deferring a finished value only to pass it through an op gains nothing.
        let defers_nothing_in_vain = |strategy: &&Strategy| {
            mesh.axes().all(|axis| {
                let operands = strategy.operands().iter().enumerate();
                let passed = operands.filter(|&(port, layout)| layout.is_pending_on(axis) && Some(port) != addend);
                passed.map(|(port, _)| tensors[port].may_be_pending).reduce(|a, b| a || b).unwrap_or(true)
            })
        };
        let layouts = |strategy: &Strategy| strategy.operands().iter().chain([strategy.result()]).cloned().collect();
        let mut strategies: Vec<SmallVec<[Layout; 5]>> =
            all.iter().filter(defers_nothing_in_vain).map(layouts).collect();
        strategies.retain(|layouts| self.space.allows(|limit| limit.runs(folded.origin(value), layouts, mesh)));
        strategies
    }

    fn forward_cost(&self, value: ValueId, layouts: &[Layout], tensors: &[Tensor]) -> OpCost {
        let (result, operands) = layouts.split_last().expect("an op has a result");
        let mut cost = node_cost(self.pricer, &self.context.folded.graph, value, operands, result);
        for (layout, tensor) in layouts.iter().zip(tensors).filter(|(_, tensor)| tensor.is_sliced) {
            for (from, step) in input_route(layout).hops() {
                cost.seconds += self.pricer.hop(&Hop::new(&self.space.pools[tensor.pool].ty, from, step));
            }
        }
        if operands.iter().any(|layout| layout.reduction().is_some()) {
            cost.seconds *= 1.0 + TIE_BREAK;
        }
        cost
    }

    fn op_option(
        &mut self,
        value: ValueId,
        layouts: &[Layout],
        tensors: &[Tensor],
        forward: OpCost,
    ) -> Option<VariableOption> {
        let result = layouts.len() - 1;
        let mut option = VariableOption {
            forward: forward.seconds,
            gradients: smallvec![None; layouts.len()],
            ..Default::default()
        };
        let mut backward_overhead = None;
        if let Some(step_pricer) = self.step_pricer.as_mut().filter(|_| tensors[result].has_gradient) {
            // The gradient of a largest term goes where the finished one came from, which no rank knows alone.
            if layouts[result].reduction().is_some_and(|reduction| reduction != Reduction::Sum) {
                return None;
            }
            let layouts: SmallVec<[&Layout; 5]> = layouts.iter().collect();
            let backward = step_pricer.backward(value, &layouts);
            option.backward = backward.seconds;
            backward_overhead = backward.overhead;
            for (port, tensor) in tensors.iter().enumerate().filter(|(_, tensor)| tensor.has_gradient) {
                let gradient = if port == result {
                    layouts[result].resolved()
                } else {
                    gradient_layout(&layouts, port, self.pricer.mesh())
                };
                option.gradients[port] = Some(self.space.pools[tensor.pool].intern(&gradient));
            }
        }
        option.overheads = forward
            .overhead
            .map(|forward| Arc::new(Overheads { forward, backward: backward_overhead.unwrap_or_default() }));
        if let Some(limit) = self.space.restriction.as_ref().filter(|_| tensors[result].has_gradient) {
            let extra = limit.extra_bytes(self.context.folded.origin(value), &layouts.iter().collect::<Vec<_>>());
            option.overheads = (extra != ExtraBytes::default()).then(|| Arc::new(Overheads::of_a_framework(extra)));
        }
        let ports = layouts.iter().zip(tensors);
        option.layouts = ports.map(|(layout, tensor)| self.space.pools[tensor.pool].intern(layout)).collect();
        Some(option)
    }

    /// The domain of a source, or of a value with several users.
    pub(crate) fn value_domain(&mut self, value: ValueId, holding: Holding) -> DomainId {
        let source = Some(self.context.folded.graph.node(value).op()).filter(|op| op.is_source());
        let tensor = self.tensor(value);
        let is_under_zero = self.context.flow.is_some_and(|flow| flow.is_under_zero(value));
        let is_loss = self.context.flow.is_some_and(|flow| flow.loss() == value);
        let key = DomainKey::Value {
            source,
            tensor,
            holding: holding.clone(),
            is_loss,
            dilution: if is_under_zero { self.dilution(value).to_bits() } else { 0 },
            class: self.class(value),
        };
        if let Some(&domain) = self.known.get(&key) {
            return domain;
        }
        let mut options = Vec::new();
        if is_under_zero {
            options = self.unpriced_options(value, &holding);
        } else {
            for layout in &self.held_layouts(value, source, &holding) {
                let option = self.plain_option(value, layout, source.is_some());
                if tensor.has_gradient {
                    options.extend(self.with_gradient_sums(value, &option, is_loss, holding.is_boundary));
                } else {
                    options.push(option);
                }
            }
        }
        let options = with_regathering(options, holding.may_regather);
        let domain = self.remember(key, Domain { pools: smallvec![tensor.pool], options, untied_share: 1.0 });
        self.unpriced.extend(is_under_zero.then_some(UnpricedWeight { value, domain, holding }));
        domain
    }

    /// A value with several users is only worth holding in a layout that it is produced or used in.
    pub(crate) fn held_layouts(&self, value: ValueId, source: Option<&Op>, holding: &Holding) -> Vec<Layout> {
        let used = || holding.ports.iter().flat_map(|&port| self.layouts(port));
        let ty = self.context.folded.graph.ty(value);
        let mut layouts = match (source, &self.context.roles) {
            (Some(Op::Parameter), Some(_)) => self.chunks_of(ty, used()),
            // ZeRO may split a weight along one of two axes that otherwise act alike.
            (Some(Op::Parameter), None) if self.context.flow.is_some() => self.rules.layouts(ty, self.pricer.mesh()),
            (Some(Op::State), Some(_)) => Vec::new(),
            _ if source.is_some() || holding.is_open => self.any_layouts(value),
            _ => Vec::new(),
        };
        layouts.extend(used().chain(&holding.pinned).cloned());
        let mut seen = HashSet::new();
        layouts.retain(|layout| (source.is_none() || layout.reduction().is_none()) && seen.insert(layout.clone()));
        // The values that a stack hands on share a domain, so the restriction rules their options out later.
        if !holding.is_boundary {
            layouts.retain(|layout| self.may_hold(value, layout));
        }
        layouts
    }

    /// Gradients are added up in the splits that the value is held in, and may stay pending over any axis that those
    /// leave free.
    fn with_gradient_sums(
        &mut self,
        value: ValueId,
        option: &VariableOption,
        is_loss: bool,
        is_boundary: bool,
    ) -> Vec<VariableOption> {
        let mesh = self.pricer.mesh();
        let pool = self.space.pool_of[value.index()];
        let held = self.space.pools[pool].layouts[option.layouts[0]].clone();
        let is_free =
            |&axis: &Axis| axis.size() > 1 && !held.is_split_on(axis) && !held.is_pending_on(axis) && !is_loss;
        let free: Vec<Axis> = mesh.axes().filter(is_free).collect();
        let origin = self.context.folded.origin(value);
        let mut options = Vec::new();
        for pending in subsets(&free) {
            let Ok(gradient) = held.with_pending(Reduction::Sum, pending) else { continue };
            if is_boundary || self.space.allows(|limit| limit.sums(origin, &gradient, mesh)) {
                options.push(VariableOption {
                    addition: self.step_pricer.as_mut().map_or(0.0, |pricer| pricer.addition(value, &gradient)),
                    gradients: smallvec![Some(self.space.pools[pool].intern(&gradient))],
                    ..option.clone()
                });
            }
        }
        options
    }

    pub(crate) fn output_domain(&mut self, output: &Output) -> DomainId {
        let tensor = self.tensor(output.value);
        let key = DomainKey::Output { tensor, is_batched: output.batched, class: self.class(output.value) };
        if let Some(&domain) = self.known.get(&key) {
            return domain;
        }
        let mut layouts = if output.batched { self.any_layouts(output.value) } else { vec![Layout::replicated()] };
        layouts
            .retain(|layout| layout.splits().iter().all(|split| split.dim == 0) && self.may_hold(output.value, layout));
        let options = layouts.iter().map(|layout| self.plain_option(output.value, layout, false)).collect();
        self.remember(key, Domain { pools: smallvec![tensor.pool], options, untied_share: 1.0 })
    }

    /// The option to hold a value in a layout, with no gradient.
    pub(crate) fn plain_option(&mut self, value: ValueId, layout: &Layout, is_source: bool) -> VariableOption {
        let tensor = self.tensor(value);
        let pool = &mut self.space.pools[tensor.pool];
        let layout = pool.intern(layout);
        VariableOption {
            layouts: smallvec![layout],
            gradients: smallvec![None],
            persistent: if is_source && tensor.is_persistent { pool.bytes(layout) } else { 0 },
            parameters: if tensor.is_weight { pool.local_bytes(layout) } else { 0 },
            ..Default::default()
        }
    }

    fn tensor(&self, value: ValueId) -> Tensor {
        let graph = &self.context.folded.graph;
        Tensor {
            pool: self.space.pool_of[value.index()],
            is_persistent: graph.is_persistent(value),
            is_weight: *graph.node(value).op() == Op::Parameter,
            is_frozen: graph.node(value).is_frozen(),
            is_sliced: self.context.is_sliced(value),
            may_be_pending: self.may_be_pending[value.index()],
            has_gradient: self.context.flows(value),
            batch: self.context.roles.and_then(|roles| roles.batch.of(value)),
            sequence: self.context.roles.and_then(|roles| roles.sequence.of(value)),
        }
    }

    fn class(&self, value: ValueId) -> usize {
        self.space.restriction.as_ref().map_or(0, |limit| limit.class(self.context.folded.origin(value)))
    }

    fn remember(&mut self, key: DomainKey<'b>, domain: Domain) -> DomainId {
        let id = self.space.domains.push(domain);
        self.known.insert(key, id);
        id
    }

    pub(crate) fn layouts(&self, PortOf { domain, port }: PortOf) -> impl Iterator<Item = &Layout> {
        let domain = &self.space.domains[domain];
        let pool = &self.space.pools[domain.pools[port]];
        domain.options.iter().map(move |option| &pool.layouts[option.layouts[port]])
    }

    /// Every layout of a value that the roles and the ties allow.
    fn any_layouts(&self, value: ValueId) -> Vec<Layout> {
        let mut layouts = self.rules.layouts(self.context.folded.graph.ty(value), self.pricer.mesh());
        layouts.retain(|layout| {
            self.is_tied(std::slice::from_ref(layout))
                && self.context.roles.is_none_or(|roles| roles.admits(value, layout))
        });
        layouts
    }

    fn may_hold(&self, value: ValueId, layout: &Layout) -> bool {
        self.space.allows(|limit| limit.holds(self.context.folded.origin(value), layout, self.pricer.mesh()))
    }

    fn is_tied(&self, layouts: &[Layout]) -> bool {
        let groups = self.pricer.mesh().axes().zip(self.context.ties);
        let tied = groups.filter_map(|(axis, group)| Some((axis, (*group)?)));
        tied.clone().all(|(axis, group)| {
            let mut partners = tied.clone().filter(|other| other.1 == group);
            partners
                .all(|(partner, _)| layouts.iter().all(|layout| layout.placement(axis) == layout.placement(partner)))
        })
    }
}

fn with_regathering(options: Vec<VariableOption>, may_regather: bool) -> IndexVec<crate::OptionId, VariableOption> {
    let regathering =
        options.iter().filter(|_| may_regather).map(|option| VariableOption { regathers: true, ..option.clone() });
    options.iter().cloned().chain(regathering).collect()
}

/// Every subset of some axes, the empty one first.
pub(crate) fn subsets(axes: &[Axis]) -> impl Iterator<Item = Vec<Axis>> {
    let subset =
        |bits: usize| axes.iter().enumerate().filter(|(bit, _)| bits >> bit & 1 == 1).map(|pair| *pair.1).collect();
    (0..1 << axes.len()).map(subset)
}
