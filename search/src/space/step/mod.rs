//! Every plan for a training step, as the forward space with richer options.
//!
//! An op's strategy fixes its backward, so one option covers both and the graph stays a chain. Options grow in three
//! ways. A value with several users also chooses the layout in which their gradients are added up. A weight chooses
//! that too, and its ZeRO stage and shard. And everything in a layer comes once for each mode of recompute, with links
//! that forbid two modes in one layer.
//!
//! An option's memory is what it is certain to hold as the backward pass begins: its state, and what it keeps.

mod claims;
mod links;
mod menus;
mod plan;
mod problem;
mod tidy;
mod weights;

use std::sync::{Arc, OnceLock};

use shardwright_ir::{Error, GradientPlan, Recompute, Training};
use smallvec::SmallVec;

use self::links::TableKey;
pub(crate) use self::problem::{Counting, PinnedStep};
use super::Link;

/// One option of a variable.
#[derive(Clone)]
struct StepOption {
    /// The forward option whose layouts it has, and the one that pins judge it by. They differ at ZeRO stage 3.
    base: usize,
    judged: usize,
    mode: Recompute,
    /// The value is kept as it is produced, and not as it is held. Its op and its holder must agree on that.
    regathers: bool,
    /// For each port with a gradient, its layout in the port's pool.
    gradients: SmallVec<[Option<usize>; 5]>,
    weight: Option<Arc<WeightOption>>,
    seconds: f64,
    /// The bytes of a weight with its gradient and optimizer state, and of the weight alone.
    state: [u64; 2],
    /// The bytes that it keeps for the backward pass.
    kept: u64,
    /// A guess at what it adds to the peak beyond those. Layers take turns, so each counts only its share.
    transient: u64,
}

struct WeightOption {
    plan: GradientPlan,
    /// The mesh axes that ZeRO splits it along, a bit for each.
    spread: usize,
}

impl WeightOption {
    fn stage(&self) -> u8 {
        self.plan.zero.as_ref().map_or(0, |zero| zero.stage)
    }
}

struct StepMenu {
    options: Vec<StepOption>,
    /// Whether its options come once for each mode.
    modal: bool,
    /// For each option, the seconds to add one more gradient to its value's. Empty unless it has several users.
    additions: Vec<f64>,
}

/// What training adds to a [`Space`](super::Space). Its variables are the space's.
pub(crate) struct StepSpace {
    training: Training,
    menus: Vec<StepMenu>,
    menu_of: Vec<usize>,
    links: Vec<Link>,
    keys: Vec<TableKey>,
    tables: OnceLock<Result<Vec<Arc<[f64]>>, Error>>,
    /// The variables of each layer.
    layers: Vec<std::ops::Range<usize>>,
}

impl StepSpace {
    fn menu(&self, variable: usize) -> &StepMenu {
        &self.menus[self.menu_of[variable]]
    }

    /// No plan takes less, since its ops and its updates alone do not.
    pub(super) fn compute_bound(&self, space: &super::Space<'_>) -> f64 {
        let least = |menu: &StepMenu| menu.options.iter().map(|option| option.seconds).fold(f64::INFINITY, f64::min);
        let least: Vec<f64> = self.menus.iter().map(least).collect();
        // Strategies that a wide mesh leaves out may be faster, in the backward as in the forward.
        let slack = |variable: usize| {
            let menu = space.menu(variable);
            let offered = menu.choices.iter().map(|choice| choice.cost).fold(f64::INFINITY, f64::min);
            if offered > 0.0 { menu.least_seconds / offered } else { 1.0 }
        };
        self.menu_of.iter().enumerate().map(|(variable, &menu)| least[menu] * slack(variable)).sum()
    }
}
