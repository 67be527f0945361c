//! Holds the weights to a ZeRO stage that the user has asked for.

use hashbrown::HashMap;
use shardwright_ir::Axis;

use crate::pool::LayoutId;
use crate::{Domain, OptionId, VariableOption};

/// Holds every weight to one ZeRO stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ZeroPin {
    /// From 0 to 3.
    pub stage: u8,
    /// The axis that must carry it, though others may too. With none, every axis that a weight is read whole along must.
    pub axis: Option<Axis>,
}

impl ZeroPin {
    /// A stage along an axis.
    pub fn new(stage: u8, axis: Option<Axis>) -> Self {
        Self { stage, axis }
    }
}

/// What a user holds the weights to, beside their pins.
#[derive(Clone, Copy)]
pub struct ZeroRule {
    /// The stage.
    pub pin: ZeroPin,
    /// More axes that must carry it, a bit for each.
    pub also_along: usize,
}

/// Rules out the options of a weight that are not at the stage, or not split along every axis that must carry it. A weight
/// that cannot be split along an axis, because it is read split there or is too small, need not be. Pins that leave it no
/// such option win, unless the stage `must_hold`.
pub(crate) fn hold_to_stage(
    rule: ZeroRule,
    domain: &Domain,
    left: &mut Vec<OptionId>,
    must_hold: bool,
    is_marked: bool,
) {
    let zero = rule.pin;
    let carriers = match zero.axis {
        _ if zero.stage == 0 => 0,
        Some(axis) => 1 << axis.index() | rule.also_along,
        None => usize::MAX,
    };
    let carried =
        |option: &VariableOption| option.weight.as_ref().map_or(0, |weight| (weight.zero_axes & carriers).count_ones());
    // For each layout that the weight is read in, the most axes that can carry the stage.
    let mut most: HashMap<LayoutId, u32> = HashMap::new();
    for option in domain.options.iter().filter(|option| option.weight.is_some()) {
        let most = most.entry(option.layouts[0]).or_default();
        *most = carried(option).max(*most);
    }
    let most = |option: &VariableOption| option.weight.as_ref().map_or(0, |_| most[&option.layouts[0]]);
    let holds = |option: &VariableOption| {
        let Some(weight) = &option.weight else { return true };
        let is_at_stage = weight.zero_axes == 0 || weight.stage == zero.stage;
        // Ops read a weight whole along the axis of stage 0, so one that a mark splits there has to be gathered.
        let is_gathered =
            zero.stage == 0 && weight.stage == 3 && zero.axis.is_some_and(|axis| weight.zero_axes == 1 << axis.index());
        (is_at_stage && carried(option) == most(option)) || (is_gathered && is_marked && !must_hold)
    };
    // It is judged among the options that could carry the stage, if any could: ops may have to read the weight whole.
    let options = || left.iter().map(|&option| &domain.options[option]);
    let could_carry = options().any(|option| most(option) > 0);
    if must_hold || options().any(|option| holds(option) && (most(option) > 0 || !could_carry)) {
        left.retain(|&option| holds(&domain.options[option]));
    }
}
