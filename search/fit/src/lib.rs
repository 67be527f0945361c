//! The fastest plan of one space within a memory budget, and a bound on it.
//!
//! Neither the time of a step nor its memory is a sum. A block takes the longer of its own work and the collectives beside
//! it, and memory is the most that is alive at any moment. But each is a maximum of sums, and so a set of linear
//! `constraints`.
//!
//! 1. The `relaxation` puts Lagrange multipliers on those. `pricing` finds the cheapest plan at any multipliers exactly,
//!    which gives the lower bound, and a plan for each block that no other beats at those prices.
//! 2. Those plans make up each block's `frontier`, and the `chain` DP picks one of them for each layer.
//! 3. The result is lowered, and counts only on the true peak and the simulated step of its program.
//! 4. Where a gap is left, `branching` splits the space in two, and each half is solved again.
//!
//! In training, the `floor` also bounds the plans that have more micro-batches.
//!
//! This crate is internal, and may change in any release.

mod branching;
mod cells;
mod chain;
mod constraints;
mod contention;
mod descent;
mod floor;
mod found;
mod frontier;
mod overlap;
mod pricing;
mod realise;
mod regular;
mod relaxation;
mod smallest;
mod stager;
mod staging;
mod subspace;
mod timing;
mod work;

use std::sync::Arc;
use std::time::Instant;

use shardwright_base::deadline;
use shardwright_ir::Error;
use shardwright_space::{Allowed, Chain, Space};

pub use self::chain::{Chooser, Proposal};
use self::floor::Floor;
pub use self::found::Found;
pub use self::pricing::problem;
pub use self::realise::Attempts;
pub use self::relaxation::Multipliers;
use self::relaxation::{Progress, Relaxation};
pub use self::stager::{Estimate, Layouts, Stager};
pub use self::staging::{ByPass, Staging};
pub use self::work::Work;

/// Plans this close, as a share of their time, differ only by rounding and by the breaking of ties.
pub const ROUNDING: f64 = 1e-6;
/// A space is not worth solving for less than this share of the step, unless its graph is small.
const LEAST_GAIN: f64 = 1e-3;
/// A gap of this share is not worth branching for. It is about what one layer's choice makes of a deep model's step.
const SETTLED_GAP: f64 = 5e-3;
/// The most relaxations that are solved for one space whose graph is not small.
const MOST_NODES: usize = 16;
/// The same for a small graph. Where only the arena's gaps tell plans apart, proving the best takes a node for each plan.
const MOST_NODES_IF_SMALL: usize = 384;

/// Branching ends after so many nodes that each leave more than this share of the gap. That gap then lies in the folded
/// layers' mix of plans, which no branch splits. After one more, the nodes that are open are given up too.
const MOST_FRUITLESS_NODES: usize = 2;
const FRUITLESS: f64 = 0.85;
/// While a gap is larger than this share of the bound, no node counts as fruitless. A better plan was seen to be found
/// for most such gaps. With overlap the bound itself is weaker, by up to about 8%.
const TOLERABLE_GAP: f64 = 0.01;
const TOLERABLE_GAP_WITH_OVERLAP: f64 = 0.1;

/// Bytes on one rank.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    /// For everything.
    pub memory: u64,
    /// For the weights.
    pub parameters: u64,
}

impl Budgets {
    /// Whether a plan keeps to both.
    pub fn hold(self, found: &Found) -> bool {
        found.memory.peak <= self.memory && found.program.most_parameter_bytes() <= self.parameters
    }
}

/// Makes the program of a chain, and simulates it.
pub type Lower<'l> = &'l dyn Fn(&Chain) -> Result<Arc<Found>, Error>;

/// A plan that fits, with the choices that it was made from.
#[derive(Clone, Debug)]
pub struct Finalist {
    /// The choices.
    pub chain: Chain,
    /// The plan.
    pub found: Arc<Found>,
}

/// How far one turn of a [`Fit`] may go.
#[derive(Clone, Copy, Debug)]
pub struct Turn<'t> {
    /// The seconds of the best plan so far, or infinity.
    pub incumbent: f64,
    /// Once its bound is above this, another space is more promising.
    pub yield_at: f64,
    /// Whether it may lower a plan, which takes much longer than a relaxation does.
    pub may_lower: bool,
    /// From then on, it ends as soon as there is an incumbent.
    pub deadline: Option<Instant>,
    /// Where to start pricing.
    pub guess: Option<&'t Multipliers>,
}

impl Turn<'_> {
    /// It goes on until a plan is lowered, or none can be.
    pub const UNLIMITED: Self =
        Self { incumbent: f64::INFINITY, yield_at: f64::INFINITY, may_lower: true, deadline: None, guess: None };

    /// Whether work on something with this bound should pause.
    fn is_over(&self, bound: f64) -> bool {
        bound > self.yield_at || (self.incumbent.is_finite() && deadline::has_passed(self.deadline))
    }
}

/// The branch and bound over one space, which goes on a turn at a time.
pub struct Fit<'a> {
    /// Its space.
    pub space: Arc<Space<'a>>,
    /// What the pins leave of that.
    pub allowed: Allowed,
    budgets: Budgets,
    /// The parts of the space that could still hold a better plan.
    open: Vec<Relaxation>,
    /// The least bound of all other parts.
    closed_bound: f64,
    solved_nodes: usize,
    /// The seconds between the incumbent and the bound after the latest node, and how many nodes have left that much as it was.
    gap: f64,
    fruitless_nodes: usize,
    contention_splits: usize,
    /// Whether a node has been solved again, with room for the excess of its programs.
    has_left_room: bool,
    /// The bound on plans with more micro-batches, until it is taken.
    floor: Option<Floor>,
    /// Those of the latest relaxation that was solved or split.
    pub multipliers: Option<Multipliers>,
    /// What it has lowered so far.
    pub attempts: Attempts,
}

impl<'a> Fit<'a> {
    /// With `next_micro_batches`, it also bounds the plans that have so many or more.
    pub fn new(space: Arc<Space<'a>>, allowed: Allowed, budgets: Budgets, next_micro_batches: Option<usize>) -> Self {
        // If the persistent bytes alone are over the budget, nothing is searched. More micro-batches never need fewer.
        let has_room = space.least_persistent_bytes(&allowed) <= budgets.memory;
        let root = has_room.then(|| Relaxation::new(&space, allowed.clone(), budgets));
        let floor =
            next_micro_batches.filter(|_| has_room).map(|count| Floor::new(&space, allowed.clone(), budgets, count));
        Self {
            space,
            allowed,
            budgets,
            open: root.into_iter().collect(),
            closed_bound: f64::INFINITY,
            solved_nodes: 0,
            gap: f64::INFINITY,
            fruitless_nodes: 0,
            contention_splits: 0,
            has_left_room: false,
            floor,
            multipliers: None,
            attempts: Attempts::default(),
        }
    }

    /// No plan of the space that fits takes less. It is infinite if none fits.
    pub fn bound(&self) -> f64 {
        self.open_bound().min(self.closed_bound)
    }

    fn open_bound(&self) -> f64 {
        self.open.iter().map(|node| node.bound).fold(f64::INFINITY, f64::min)
    }

    /// The bound of the most promising part, if that could still beat the incumbent.
    pub fn promise(&self, incumbent: f64) -> Option<f64> {
        let own = Some(self.open_bound()).filter(|&bound| bound < self.cutoff(incumbent));
        let floor = Some(self.floor_bound()).filter(|&bound| bound < incumbent / (1.0 + LEAST_GAIN));
        own.into_iter().chain(floor).reduce(f64::min)
    }

    /// No plan with more micro-batches takes less. It is infinite once that bound has been taken.
    pub fn floor_bound(&self) -> f64 {
        self.floor.as_ref().map_or(f64::INFINITY, |floor| floor.bound)
    }

    /// Tells the floor what is known of the space's work.
    pub fn raise_floor(&mut self, work: Work) {
        if let Some(floor) = &mut self.floor {
            floor.raise(work.with_more_micro_batches());
        }
    }

    fn floor_comes_next(&self, incumbent: f64) -> bool {
        self.promise(incumbent) == Some(self.floor_bound())
    }

    fn cutoff(&self, incumbent: f64) -> f64 {
        let gain = match self.solved_nodes {
            _ if self.space.is_small() => ROUNDING,
            0 if self.space.training.is_none() => ROUNDING,
            0 => LEAST_GAIN,
            _ => SETTLED_GAP,
        };
        incumbent / (1.0 + gain)
    }

    /// Whether its next turn can do nothing but lower a plan.
    pub fn waits_to_lower(&self, incumbent: f64) -> bool {
        let lowest = self.open.iter().min_by(|a, b| a.bound.total_cmp(&b.bound));
        lowest.is_some_and(Relaxation::is_solved) && !self.floor_comes_next(incumbent)
    }

    /// The bound for more micro-batches. It is given once, as soon as it is final.
    pub fn take_floor(&mut self) -> Option<f64> {
        self.floor.take_if(|floor| floor.is_final).map(|floor| floor.bound)
    }

    /// Works on the most promising parts for a turn, and returns any plan that beats the incumbent.
    pub fn advance(&mut self, turn: Turn<'_>, lower: Lower<'_>) -> Result<Option<Finalist>, Error> {
        let finalist = self.work_on_one_part(turn, lower)?;
        let goes_on = |fit: &Self| {
            fit.promise(turn.incumbent).is_some_and(|bound| !turn.is_over(bound))
                && !fit.waits_to_lower(turn.incumbent)
                && !fit.floor.as_ref().is_some_and(|floor| floor.is_final)
        };
        while finalist.is_none() && goes_on(self) {
            self.work_on_one_part(Turn { may_lower: false, ..turn }, lower)?;
        }
        Ok(finalist)
    }

    fn work_on_one_part(&mut self, turn: Turn<'_>, lower: Lower<'_>) -> Result<Option<Finalist>, Error> {
        let floor_comes_next = self.floor_comes_next(turn.incumbent);
        let yield_to_its_own_plans = if turn.incumbent.is_finite() { f64::INFINITY } else { self.open_bound() };
        if let Some(floor) = self.floor.as_mut().filter(|_| floor_comes_next) {
            let turn = Turn { yield_at: turn.yield_at.min(yield_to_its_own_plans), ..turn };
            floor.advance(&self.space, self.open.first(), turn.incumbent / (1.0 + LEAST_GAIN), turn)?;
            return Ok(None);
        }
        let lowest = (0..self.open.len()).min_by(|&a, &b| self.open[a].bound.total_cmp(&self.open[b].bound));
        let Some(mut node) = lowest.map(|position| self.open.remove(position)) else { return Ok(None) };
        let cutoff = self.cutoff(turn.incumbent);
        turn.guess.inspect(|guess| node.guess(&self.space, guess));
        while !node.is_solved() {
            match node.improve(&self.space)? {
                Progress::Infeasible => return Ok(None),
                Progress::Converged => self.multipliers = Some(node.multipliers(&self.space)),
                Progress::Improving => {}
            }
            if node.bound >= cutoff || turn.is_over(node.bound) {
                self.open.push(node);
                return Ok(None);
            }
            // The first plan is drawn from the columns, and is better for having all of them.
            if turn.incumbent.is_finite() && self.split_by_contention(&node, turn) {
                return Ok(None);
            }
        }
        if self.split_by_contention(&node, turn) {
            return Ok(None);
        }
        if !turn.may_lower {
            self.open.push(node);
            return Ok(None);
        }
        let finalist = self.round(&node, turn.incumbent, lower)?;
        self.solved_nodes += 1;
        let incumbent = finalist.as_ref().map_or(turn.incumbent, |finalist| finalist.found.step_seconds);
        let gap = incumbent - node.bound;
        let tolerable_gap = if self.space.overlaps() { TOLERABLE_GAP_WITH_OVERLAP } else { TOLERABLE_GAP };
        self.fruitless_nodes += usize::from(gap > FRUITLESS * self.gap && gap <= tolerable_gap * node.bound);
        self.gap = gap;
        let nodes = self.solved_nodes + self.open.len();
        let may_branch = if self.space.is_small() {
            nodes < MOST_NODES_IF_SMALL
        } else {
            nodes < MOST_NODES && self.fruitless_nodes < MOST_FRUITLESS_NODES
        };
        let children =
            (may_branch && node.bound < self.cutoff(incumbent)).then(|| branching::split(&self.space, &node));
        match children.flatten() {
            Some(children) => self.open.extend(children),
            // It is one plan, whose true time and memory are known.
            None if node.allowed.is_one_plan() && self.space.is_small() => {}
            None => self.closed_bound = self.closed_bound.min(node.bound),
        }
        if self.fruitless_nodes > MOST_FRUITLESS_NODES && !self.space.is_small() {
            self.closed_bound = self.bound();
            self.open.clear();
        }
        Ok(finalist)
    }

    /// Opens two halves in place of a part, if that would price its contention much more closely.
    fn split_by_contention(&mut self, node: &Relaxation, turn: Turn<'_>) -> bool {
        let may_split = self.contention_splits < MOST_NODES && !deadline::has_passed(turn.deadline);
        let Some(halves) = may_split.then(|| branching::split_by_contention(&self.space, node)).flatten() else {
            return false;
        };
        self.multipliers = Some(node.multipliers(&self.space));
        self.contention_splits += 1;
        self.open.extend(halves);
        true
    }

    /// Makes a plan of a solved relaxation, which may mix several.
    fn round(&mut self, node: &Relaxation, incumbent: f64, lower: Lower<'_>) -> Result<Option<Finalist>, Error> {
        let least_gain = if self.space.is_small() || !incumbent.is_finite() { ROUNDING } else { LEAST_GAIN };
        if let Some(chain) = node.single_plan(&self.space).filter(|chain| !self.attempts.lowered.contains(chain)) {
            let found = lower(&chain)?;
            self.attempts.lowered.push(chain.clone());
            if self.budgets.hold(&found) {
                return Ok((found.step_seconds < incumbent).then_some(Finalist { chain, found }));
            }
        }
        let to_beat = incumbent / (1.0 + least_gain);
        let finalist = self.realise_the_fastest(node, to_beat, lower)?;
        let is_far_off = incumbent > node.bound * (1.0 + TOLERABLE_GAP_WITH_OVERLAP);
        let Some(excess) = self.attempts.excess.filter(|_| finalist.is_none() && is_far_off && !self.has_left_room)
        else {
            return Ok(finalist);
        };
        // The frontiers were drawn for a budget that the arena's gaps do not leave, and may have nothing smaller.
        self.has_left_room = true;
        let mut smaller = node.narrowed(&self.space, node.part());
        smaller.budgets.memory = self.budgets.memory.saturating_sub(2 * excess);
        smaller.start_from(&self.space, &node.columns);
        if !smaller.solve(&self.space, f64::INFINITY)? {
            return Ok(None);
        }
        self.realise_the_fastest(&smaller, to_beat, lower)
    }

    fn realise_the_fastest(
        &mut self,
        node: &Relaxation,
        to_beat: f64,
        lower: Lower<'_>,
    ) -> Result<Option<Finalist>, Error> {
        let choosers = Chooser::for_fastest(&self.space, node)?;
        let seconds = |chooser: &Chooser<'_>| {
            chooser.choose(self.budgets).filter(|proposal| proposal.fits).map(|proposal| proposal.seconds)
        };
        let mut ranked: Vec<(f64, &Chooser<'_>)> = match &choosers[..] {
            [only] => vec![(0.0, only)],
            several => several.iter().filter_map(|chooser| Some((seconds(chooser)?, chooser))).collect(),
        };
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, chooser) in ranked {
            if let Some(finalist) = chooser.realise(self.budgets, to_beat, lower, &mut self.attempts)? {
                return Ok(Some(finalist));
            }
        }
        Ok(None)
    }
}
