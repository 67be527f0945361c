//! A plan as PyTorch carries it out, or the reason that it cannot.

use std::collections::BTreeSet;

use shardwright_base::Error;
use shardwright_ir::{Layout, Move, NodePlan, Op, Placement, Recompute, Route, ValueId};
use shardwright_search::{Passage, Restriction};

use super::rules::Allowed;
use super::sites::layer;
use super::units::{Refusal, Units};
use super::{Axes, Site, Sites};
use crate::{PlanView, Target};

/// How a tensor lies along `tp` outside a module. The last dim is -1, since a model may have more dims than its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lies {
    Whole,
    Cut(isize),
}

/// How a module's own work is split along `tp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Split {
    None,
    Columns,
    Rows,
    /// A norm works on its own part of this dim.
    Along(isize),
}

/// What one module does along `tp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Styled {
    pub(crate) site: Site,
    pub(crate) split: Split,
    /// How its input arrives, and how its output leaves.
    pub(crate) input: Lies,
    pub(crate) output: Lies,
    /// Whether each of those is a DTensor.
    pub(crate) takes_dtensor: bool,
    pub(crate) gives_dtensor: bool,
}

/// A plan that PyTorch can carry out.
pub struct Applied<'a> {
    pub(crate) planned: PlanView<'a>,
    pub(crate) sites: Sites<'a>,
    pub(crate) axes: Axes,
    /// The layers that are checkpointed.
    pub(crate) recomputed: BTreeSet<&'a str>,
    pub(crate) units: Units<'a>,
}

impl<'a> Applied<'a> {
    /// Fails, naming the place and the reason, unless PyTorch can carry the plan out.
    pub fn new(planned: PlanView<'a>) -> Result<Self, Error> {
        planned.check_has_one_stage()?;
        let PlanView { graph, plan, program, .. } = planned;
        if graph.sizes().is_empty() && !planned.is_described || planned.sizes.is_none() {
            return Err(super::no_modules(planned.model));
        }
        let sites = Sites::new(graph, planned.batch, plan.training.is_some())?;
        let axes = Axes::of(program.mesh());
        sites.admits(program.mesh())?;
        let mut applied = Self { planned, sites, axes, recomputed: BTreeSet::new(), units: Units::default() };
        for value in graph.values() {
            applied.check(value).map_err(|why| applied.refusal(value, why))?;
            let reruns =
                applied.sites.flow.as_ref().is_some_and(|flow| flow.reruns(value, applied.node(value).recompute));
            applied.recomputed.extend(layer(graph.node(value).path()).filter(|_| reruns));
        }
        applied.units =
            Units::new(&applied.sites, plan).map_err(|Refusal(weight, why)| applied.refusal(weight, why))?;
        Ok(applied)
    }

    /// The one ZeRO stage of all weights.
    pub fn zero_stage(&self) -> u8 {
        self.units.stage
    }

    pub(super) fn refusal(&self, value: ValueId, why: &str) -> Error {
        let node = self.planned.graph.node(value);
        let place = match node.op() {
            op if op.is_source() => self.planned.graph.describe(value),
            op if node.path().is_empty() => format!("a {op} in the root module"),
            op => format!("`{}` ({op})", node.path()),
        };
        let is_native = self.planned.target == Target::Native;
        Error::bad(format!("PyTorch cannot carry out this plan, because of {place}\n  {why}")).help(if is_native {
            "plan again with --target torch"
        } else {
            "plan again with other flags or hints"
        })
    }

    pub(super) fn node(&self, value: ValueId) -> &'a NodePlan {
        self.planned.plan.node(value)
    }

    /// The routes from a value to all that use it.
    fn uses(&self, value: ValueId) -> Vec<(Passage, &'a Route)> {
        let PlanView { graph, plan, .. } = self.planned;
        let read =
            graph.users(value).map(|(user, port)| (Passage::Operand(user, port), &self.node(user).operands[port]));
        let outputs = graph.outputs().iter().zip(&plan.stages[0].outputs).filter(|(output, _)| output.value == value);
        read.chain(outputs.map(|(_, route)| (Passage::Output, route))).collect()
    }

    /// The layout in which a value leaves its module. A native plan converts a value with one user on the way there,
    /// which comes to the same as a hook on its output.
    fn held(&self, value: ValueId) -> &'a Layout {
        let own = &self.node(value).result;
        match self.uses(value)[..] {
            [(passage, route)] if self.sites.site(value) != Site::Inner && own.steps.is_empty() => {
                let has_hook = matches!(passage, Passage::Operand(user, 0) if self.sites.site(user) == Site::Linear);
                if has_hook && own.from.reduction().is_none() { own.to() } else { route.to() }
            }
            _ => own.to(),
        }
    }

    fn check(&self, value: ValueId) -> Allowed {
        let (Self { sites, axes, .. }, own, held) = (self, self.node(value), self.held(value));
        if !sites.op(value).is_source() {
            let layouts: Vec<Layout> = own.operands.iter().map(Route::to).chain([&own.result.from]).cloned().collect();
            sites.may_run(value, &layouts, axes)?;
            if !sites.recomputes(own.recompute) {
                return Err(if own.recompute == Recompute::Full {
                    "a layer can be checkpointed only if each is a module that is called once"
                } else {
                    "a layer is checkpointed whole or not at all"
                });
            }
        }
        let uses = self.uses(value);
        uses.iter().map(|(_, route)| *route).chain([&own.result]).try_for_each(is_direct)?;
        if *sites.op(value) == Op::Input {
            let is_sliced = uses.iter().all(|(_, route)| route.steps.iter().all(|step| step.kind == Move::Slice));
            return if is_sliced { Ok(()) } else { Err("inputs must be whole along `tp`") };
        }
        sites.may_hold(value, held, axes)?;
        sites.may_hold(value, if *sites.op(value) == Op::Parameter { own.stored() } else { held }, axes)?;
        axes.converts(sites.rule_at(value, Passage::Result), &own.result.from, held)?;
        for &(passage, route) in &uses {
            axes.converts(sites.rule_at(value, passage), held, route.to())?;
        }
        let Some(gradient) = own.gradient.as_ref().filter(|_| *sites.op(value) != Op::Parameter) else { return Ok(()) };
        if gradient.regathers {
            return Err("the backward pass cannot gather again");
        }
        sites.may_sum(value, &gradient.result.from, axes)?;
        is_direct(&gradient.result)?;
        axes.converts_gradient(sites.rule_at(value, Passage::Result), &gradient.result.from, gradient.result.to())?;
        for (passage, _) in uses {
            let Passage::Operand(user, port) = passage else { continue };
            let Some(route) = self.node(user).gradient.as_ref().and_then(|of| of.operands[port].as_ref()) else {
                continue;
            };
            is_direct(route)?;
            let passage = if held == own.result.to() { passage } else { Passage::Result };
            axes.converts_gradient(sites.rule_at(value, passage), &route.from, route.to())?;
        }
        Ok(())
    }

    fn lies(&self, value: ValueId, layout: &Layout) -> Lies {
        match self.axes.along(layout) {
            Placement::Split(dim) if dim + 1 == self.planned.graph.ty(value).dims() => Lies::Cut(-1),
            Placement::Split(dim) => Lies::Cut(dim.cast_signed()),
            _ => Lies::Whole,
        }
    }

    fn is_dtensor(&self, value: ValueId) -> bool {
        let gradient = self.node(value).gradient.as_ref();
        self.sites.cuts_tokens(value, self.held(value), &self.axes)
            || gradient.is_some_and(|of| matches!(self.axes.along(&of.result.from), Placement::Pending(_)))
    }

    /// Each module that could take a style, in the order that they run.
    pub(crate) fn styles(&self) -> impl Iterator<Item = (&'a str, Styled)> {
        let graph = self.planned.graph;
        graph.values().filter(|&value| self.sites.site(value) != Site::Inner).map(move |value| {
            let (site, own, operands) = (self.sites.site(value), self.node(value), graph.node(value).operands());
            let (x, weight) = if site == Site::Embedding { (operands[1], 0) } else { (operands[0], 1) };
            let input = if *graph.node(x).op() == Op::Input { Lies::Whole } else { self.lies(x, self.held(x)) };
            let split = match (site, self.axes.along(own.operands[weight].to()), input) {
                (Site::Norm, _, Lies::Cut(dim)) => Split::Along(dim),
                (Site::Linear, Placement::Split(0), _) | (Site::Embedding, Placement::Split(1), _) => Split::Columns,
                (_, Placement::Split(_), _) => Split::Rows,
                _ => Split::None,
            };
            let (takes_dtensor, gives_dtensor) = (self.is_dtensor(x), self.is_dtensor(value));
            let output = self.lies(value, self.held(value));
            (graph.node(value).path(), Styled { site, split, input, output, takes_dtensor, gives_dtensor })
        })
    }

    /// The modules with hooks whose outputs the model changes in place. A hook returns a view, which autograd either
    /// refuses to let change or, under `fully_shard`, then gives wrong gradients.
    pub(crate) fn overwritten(&self) -> BTreeSet<&'a str> {
        let styled = self
            .styles()
            .filter(|(_, style)| style.split != Split::None || style.output != Lies::Whole || style.gives_dtensor);
        let hooked: BTreeSet<&str> =
            styled.map(|one| one.0).chain(self.units.list.iter().map(|unit| unit.path)).collect();
        let written = |value| if let Op::Foreign(op) = self.sites.op(value) { &op.overwrites[..] } else { &[] };
        self.planned.graph.values().flat_map(written).map(String::as_str).filter(|path| hooked.contains(path)).collect()
    }

    /// The modules whose style starts a collective on their output, and returns before it ends.
    pub(crate) fn in_flight(&self) -> BTreeSet<&'a str> {
        let converts = |style: &Styled| match style.split {
            Split::Rows => true,
            Split::Columns => style.output != Lies::Cut(-1),
            Split::None | Split::Along(_) => false,
        };
        self.styles().filter(|(_, style)| converts(style)).map(|(path, _)| path).collect()
    }

    /// transformers' options that return inner tensors, where a rank has only its part of those.
    pub(crate) fn partial_outputs(&self) -> Vec<&'static str> {
        let graph = self.planned.graph;
        let is_part = |value: ValueId| self.lies(value, self.held(value)) != Lies::Whole && !self.is_dtensor(value);
        let is_attention = |value: ValueId| match self.sites.op(value) {
            Op::Foreign(op) => ["scaled_dot_product_attention", "softmax"].contains(&op.name.as_str()),
            op => matches!(op, Op::Attention { .. }),
        };
        let is_hidden_state = |value: ValueId| match layer(graph.node(value).path()) {
            _ if self.sites.op(value).is_source() => false,
            None => matches!(self.sites.site(value), Site::Norm | Site::Embedding),
            own => graph.users(value).any(|(user, _)| layer(graph.node(user).path()) != own),
        };
        let mut options = Vec::new();
        if graph.values().any(|value| is_attention(value) && is_part(value)) {
            options.push("output_attentions");
        }
        if graph.values().any(|value| is_hidden_state(value) && is_part(value)) {
            options.push("output_hidden_states");
        }
        options
    }
}

fn is_direct(route: &Route) -> Allowed {
    let mut collectives = route.steps.iter().filter(|step| matches!(step.kind, Move::Collective(_)));
    if collectives.nth(1).is_none() { Ok(()) } else { Err("DTensor converts a value with one collective") }
}
