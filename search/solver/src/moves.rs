//! What each option of a node does to the beam's estimates.
//!
//! A pass knows the least weighted sum that can still be reached from any partial assignment. Taking an option raises
//! that by the sum of the node's bucket less the bucket's result, which depends only on the step and its context. So
//! the list of moves is worked out once, and serves every label, every layer and every width of the beam.
//!
//! Invariant: no move lowers an estimate, and a list leaves out only options that are forbidden, dominated, or
//! too dear to beat the best assignment known.

use std::ops::Range;

use hashbrown::HashMap;

use crate::pass::Pass;

/// The most passes that bound the cost.
pub(crate) const BOUNDS: usize = 8;
/// The pass at the best prices.
pub(crate) const BEST: usize = 0;
/// The pass that leaves memory free.
pub(crate) const FREE: usize = 1;
/// The moves to remember before starting afresh.
const MOST_MOVES: usize = 1 << 19;

/// What the best completion of a partial assignment can reach.
#[derive(Clone, Copy, Default)]
pub(crate) struct Estimate {
    /// A lower bound on its cost within the budgets, from each pass.
    pub(crate) bounds: [f64; BOUNDS],
    /// The least memory of each kind that has a budget.
    pub(crate) memory: [f64; 2],
}

impl Estimate {
    pub(crate) fn plus(&self, rise: &Self) -> Self {
        Self {
            bounds: std::array::from_fn(|pass| self.bounds[pass] + rise.bounds[pass]),
            memory: std::array::from_fn(|kind| self.memory[kind] + rise.memory[kind]),
        }
    }

    pub(crate) fn bound(&self) -> f64 {
        // `f64::max` would pay for handling NaN, which cannot occur.
        self.bounds.iter().fold(0.0, |most, &bound| if bound > most { bound } else { most })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub(crate) option: u32,
    pub(crate) rise: Estimate,
}

pub(crate) struct Moves<'a> {
    /// [`BEST`], [`FREE`] and others, up to [`BOUNDS`].
    priced: Vec<Pass<'a>>,
    /// For each kind with a budget, the pass that minimises it.
    leanest: [Option<Pass<'a>>; 2],
    /// The estimate before any node is decided.
    pub(crate) start: Estimate,
    pub(crate) list: Vec<Move>,
    /// By step, whether the node stays live, and entry of the step's table.
    known: HashMap<(usize, bool, usize), Range<usize>>,
    sums: Vec<f64>,
    fresh: Vec<Move>,
}

impl<'a> Moves<'a> {
    pub(crate) fn new(priced: Vec<Pass<'a>>, leanest: [Option<Pass<'a>>; 2], room: [f64; 2]) -> Self {
        let mut start = Estimate::default();
        for (bound, pass) in start.bounds.iter_mut().zip(&priced) {
            *bound = pass.bound(room);
        }
        start.memory = [0, 1].map(|kind| leanest[kind].as_ref().map_or(0.0, |pass| pass.least));
        Self { priced, leanest, start, list: Vec::new(), known: HashMap::new(), sums: Vec::new(), fresh: Vec::new() }
    }

    pub(crate) fn free_pass(&self) -> &Pass<'a> {
        &self.priced[FREE]
    }

    /// Caps the memory held. Ranges handed out before are no longer valid.
    pub(crate) fn trim(&mut self) {
        if self.list.len() > MOST_MOVES {
            self.list.clear();
            self.known.clear();
        }
    }

    /// Where in `list` a node's moves are, given the options of its context, by rising bound at the best prices.
    ///
    /// `ceiling` must not rise between calls. `work` counts the table entries read.
    pub(crate) fn of(
        &mut self,
        node: u32,
        stays_live: bool,
        options: &[u32],
        ceiling: f64,
        work: &mut usize,
    ) -> Range<usize> {
        let key = match self.priced[BEST].schedule.bucket(node) {
            [part] => Some((part.step, stays_live, self.priced[BEST].entry(part, options))),
            _ => None,
        };
        if let Some(range) = key.and_then(|key| self.known.get(&key)) {
            return range.clone();
        }
        *work += self.list_all(node, options);
        self.fresh.retain(|step| {
            step.rise.memory.iter().all(|rise| rise.is_finite()) && self.start.plus(&step.rise).bound() < ceiling
        });
        let start = self.list.len();
        if stays_live {
            self.list.extend_from_slice(&self.fresh);
        } else {
            // All of these lead to one state, so only the front of cost against memory can matter.
            let key = |step: &Move| (step.rise.bounds[FREE], step.rise.memory);
            self.fresh.sort_by(|a, b| key(a).partial_cmp(&key(b)).expect("rises are finite"));
            for step in &self.fresh {
                let is_leaner = |other: &Move| (0..2).any(|kind| step.rise.memory[kind] < other.rise.memory[kind]);
                if self.list[start..].iter().rev().take(64).all(is_leaner) {
                    self.list.push(*step);
                }
            }
        }
        self.list[start..].sort_by(|a, b| a.rise.bounds[BEST].total_cmp(&b.rise.bounds[BEST]));
        if let Some(key) = key {
            self.known.insert(key, start..self.list.len());
        }
        start..self.list.len()
    }

    /// Fills `fresh` with a move for every option, and returns the work that it took.
    fn list_all(&mut self, node: u32, options: &[u32]) -> usize {
        let Pass { problem, schedule, .. } = self.priced[BEST];
        let bucket = schedule.bucket(node);
        let count = problem.choices(node as usize).len() as u32;
        self.fresh.clear();
        self.fresh.extend((0..count).map(|option| Move { option, rise: Estimate::default() }));
        let leanest = self.leanest.iter().enumerate().filter_map(|(kind, pass)| Some((BOUNDS + kind, pass.as_ref()?)));
        for (lane, pass) in self.priced.iter().enumerate().chain(leanest) {
            pass.bucket_sums(node, bucket, options, &mut self.sums);
            let expected: f64 = bucket.iter().map(|part| pass.result(part, options)).sum();
            // The kernel adds in another order, so its least can differ from this one by a rounding error. An exact
            // bucket is measured from its own least, which makes the best move free and keeps ties tied.
            let least = self.sums.iter().copied().fold(f64::INFINITY, f64::min);
            let base = if bucket.len() == 1 { least } else { expected.min(least) };
            for (step, sum) in self.fresh.iter_mut().zip(&self.sums) {
                let rise = if sum.is_finite() { sum - base } else { f64::INFINITY };
                match lane.checked_sub(BOUNDS) {
                    Some(kind) => step.rise.memory[kind] = rise,
                    None => step.rise.bounds[lane] = rise,
                }
            }
        }
        let inputs: usize = bucket.iter().map(|part| schedule.steps[part.step].inputs.len()).sum();
        self.fresh.len() * (1 + inputs / 4)
    }
}
