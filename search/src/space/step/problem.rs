//! A training step under pins, as a problem for the solver.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Demand, Error, Pin, Recompute};

use super::{StepMenu, StepOption, StepSpace};
use crate::space::{Link, Pinned};
use crate::{Choice, Problem, ZeroPin};

/// Which bytes a problem counts against the budget.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counting {
    /// Weights, gradients and optimizer state alone. Recompute then gains nothing, and is left out if it may be.
    State,
    /// Those and what the backward pass keeps: all that is certain.
    Kept,
    /// Those and a guess at the rest.
    All,
}

impl StepOption {
    fn bytes(&self, counting: Counting) -> u64 {
        match counting {
            Counting::State => self.state[0],
            Counting::Kept => self.state[0] + self.kept,
            Counting::All => self.state[0] + self.kept + self.transient,
        }
    }
}

/// A training step with the options that break a pin ruled out.
pub(crate) struct PinnedStep<'s, 'a> {
    pub(super) forward: Pinned<'s, 'a>,
    pub(super) step: &'s StepSpace,
    /// Menus, with the options that are left of each.
    masks: Vec<(usize, Vec<bool>)>,
    pub(super) mask_of: Vec<usize>,
}

impl<'s, 'a> PinnedStep<'s, 'a> {
    /// Fails if the pins leave some variable no option.
    pub(crate) fn new(
        forward: Pinned<'s, 'a>,
        step: &'s StepSpace,
        pins: &[Pin],
        zero: Option<ZeroPin>,
    ) -> Result<Self, Error> {
        let space = forward.space;
        let mut marked = vec![false; space.variables.len()];
        let exact = pins.iter().filter(|pin| matches!(pin.demand, Demand::Layout(_)));
        exact.filter_map(|pin| space.holders[pin.value.index()]).for_each(|holder| marked[holder] = true);
        let (mut masks, mut mask_of, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for (variable, marked) in marked.into_iter().enumerate() {
            let (menu, base) = (step.menu_of[variable], forward.mask_of[variable]);
            let mask = *known.entry((menu, base, marked)).or_insert(masks.len());
            mask_of.push(mask);
            if mask < masks.len() {
                continue;
            }
            let pool = &space.pools[space.menu(variable).ports[0].pool];
            // An exact layout binds the gradient too, unless a ZeRO stage that was asked for splits it further.
            let binds = |option: &StepOption| match (&option.weight, option.gradients[0]) {
                (Some(weight), _) => weight.stage() != 2 || zero.is_some(),
                (None, gradient) => gradient.is_none_or(|layout| pool.layouts[layout].reduction().is_none()),
            };
            let meets = |option: &StepOption| forward.masks[base].1[option.judged] && (!marked || binds(option));
            let mut allowed: Vec<bool> = step.menus[menu].options.iter().map(meets).collect();
            if let Some(zero) = zero {
                hold_to(zero, &step.menus[menu], &mut allowed, space.restriction.is_some(), marked);
            }
            if !allowed.contains(&true) {
                let (what, mesh) = (space.graph.describe(space.variables[variable].value), forward.mesh);
                let stage = zero.map(|zero| format!(" at ZeRO stage {}", zero.stage)).unwrap_or_default();
                let cause = format!("no way to train {what} on {mesh}{stage} meets its pins");
                return Err(Error::new(cause).with_help("drop one of them, or use another mesh"));
            }
            masks.push((menu, allowed));
        }
        Ok(Self { forward, step, masks, mask_of })
    }

    /// The least that any plan has of the bytes counted, and of weights.
    pub(crate) fn least_memory(&self, counting: Counting) -> [u64; 2] {
        let least = |(menu, allowed): &(usize, Vec<bool>)| {
            let options =
                || self.step.menus[*menu].options.iter().zip(allowed).filter(|pair| *pair.1).map(|pair| pair.0);
            [options().map(|option| option.bytes(counting)).min(), options().map(|option| option.state[1]).min()]
        };
        let least: Vec<_> = self.masks.iter().map(least).collect();
        [0, 1]
            .map(|kind| self.mask_of.iter().fold(0u64, |sum, &mask| sum.saturating_add(least[mask][kind].unwrap_or(0))))
    }

    /// No plan takes less.
    pub(crate) fn compute_bound(&self) -> f64 {
        self.step.compute_bound(self.forward.space)
    }

    /// The bytes counted of these choices.
    pub(crate) fn bytes(&self, choices: &[usize], counting: Counting) -> u64 {
        let bytes = |(variable, &option): (usize, &usize)| self.step.menu(variable).options[option].bytes(counting);
        choices.iter().enumerate().map(bytes).fold(0, u64::saturating_add)
    }

    /// Each byte counted costs `price` seconds.
    pub(crate) fn problem(&self, counting: Counting, price: f64) -> Result<Problem, Error> {
        let node = |(menu, allowed): &(usize, Vec<bool>)| -> Arc<[Choice]> {
            let options = &self.step.menus[*menu].options;
            let fastest = options.first().map_or(Recompute::None, |option| option.mode);
            let choice = |(option, &allowed): (&StepOption, &bool)| {
                let offered = allowed && (counting != Counting::State || option.mode == fastest);
                let cost = if offered { option.seconds + price * option.bytes(counting) as f64 } else { f64::INFINITY };
                Choice { cost, memory: [option.bytes(counting), option.state[1]] }
            };
            options.iter().zip(allowed).map(choice).collect()
        };
        let (nodes, tables): (Vec<_>, _) =
            (self.masks.iter().map(node).collect(), self.step.tables(self.forward.space)?);
        let mut problem = Problem::new();
        for &mask in &self.mask_of {
            problem.add_node(nodes[mask].clone());
        }
        for &Link { from, to, table } in &self.step.links {
            problem.add_edge(from, to, tables[table].clone()).map_err(|error| Error::new(error.to_string()))?;
        }
        Ok(problem)
    }
}

/// Rules out the options of a weight that are not at the stage, or not split along every axis that must carry it. A
/// weight that cannot be split along an axis, because it is read split there or is too small, need not be. Pins that leave it no
/// such option win, unless it `must` hold.
fn hold_to(zero: ZeroPin, menu: &StepMenu, allowed: &mut [bool], must: bool, is_marked: bool) {
    let carriers = if zero.stage == 0 { 0 } else { zero.axis.map_or(usize::MAX, |axis| 1 << axis.index()) };
    let carried =
        |option: &StepOption| option.weight.as_ref().map_or(0, |weight| (weight.spread & carriers).count_ones());
    let mut most: HashMap<usize, u32> = HashMap::new();
    for option in &menu.options {
        most.entry(option.base).and_modify(|most| *most = carried(option).max(*most)).or_insert(carried(option));
    }
    let holds = |option: &StepOption| {
        let at_stage = option.weight.as_ref().is_none_or(|weight| weight.spread == 0 || weight.stage() == zero.stage);
        // Ops read a weight whole along the axis of stage 0, so one that a mark splits there has to be gathered.
        let is_gathered =
            option.weight.as_ref().zip(zero.axis).is_some_and(|(weight, axis)| {
                zero.stage == 0 && weight.stage() == 3 && weight.spread == 1 << axis.index()
            });
        (at_stage && carried(option) == most[&option.base]) || (is_gathered && is_marked && !must)
    };
    // Judged among the options that could carry it, if any could: ops may have to read the weight whole.
    let left = || menu.options.iter().zip(&*allowed).filter(|pair| *pair.1).map(|pair| pair.0);
    let could_carry = left().any(|option| most[&option.base] > 0);
    if must || left().any(|option| holds(option) && (most[&option.base] > 0 || !could_carry)) {
        menu.options.iter().zip(allowed).for_each(|(option, allowed)| *allowed &= holds(option));
    }
}
