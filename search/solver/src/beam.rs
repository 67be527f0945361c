//! A beam search that closes the gap which prices leave.
//!
//! Prices treat equal layers alike, but the optimum often shards some and not others, to use up the budget. The beam
//! decides one node at a time. A *label* is a partial assignment; its *state* is the options of the live nodes, which
//! is all that the rest of the problem can see of it. A label goes if it cannot fit, if its bound reaches the ceiling,
//! or if another in its state is no worse in cost and memory. Only then is the beam cut to its width.
//!
//! Invariant: an optimum below the ceiling is matched by the completion of a label in the beam, or costs at least
//! the least bound that was cut.

use std::ops::Range;
use std::time::Instant;

use hashbrown::HashMap;

use shardwright_base::deadline;

use crate::moves::{BEST, Estimate, FREE, Moves};
use crate::walk::Walk;

/// With two budgets, how many of the labels kept before it a label is compared with.
const MOST_COMPARED: usize = 16;

#[derive(Clone, Copy)]
struct Label {
    estimate: Estimate,
    state: u32,
}

/// A label after a move, before it is known to stay. All four numbers are at least zero, and kept as bits, which
/// sort as the numbers do.
#[derive(Clone, Copy)]
struct Candidate {
    /// The parent's state without the nodes that die here, then the new option if that stays live.
    state: u64,
    memory: [u64; 2],
    cost: u64,
    bound: u64,
    parent: u32,
    step: u32,
}

/// What one run of the beam may spend.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub(crate) width: usize,
    /// Past this much work, the beam finishes at `least_width`.
    pub(crate) work: usize,
    pub(crate) least_width: usize,
    pub(crate) deadline: Option<Instant>,
}

/// What one run of the beam found.
pub(crate) struct Outcome {
    /// The best assignment below the ceiling.
    pub(crate) options: Option<Vec<u32>>,
    /// The least bound of any label that was cut for width; infinite if none was.
    pub(crate) cut_bound: f64,
    /// Roughly, the candidates made.
    pub(crate) work: usize,
}

pub(crate) struct Beam<'a> {
    walk: Walk,
    moves: Moves<'a>,
    room: [f64; 2],
    /// Scratch: an option for every node, of which only the current context is meaningful.
    options: Vec<u32>,
    live: Vec<u32>,
    /// For each state, the options of the nodes in `live`.
    states: Vec<u32>,
    labels: Vec<Label>,
    /// For each state, its moves and the first state that equals it once the dying nodes are gone.
    prospects: Vec<(Range<usize>, u32)>,
    candidates: Vec<Candidate>,
    /// For each visit and label in turn, its parent among the labels before and the option that it took.
    trail: Vec<(u32, u32)>,
    work: usize,
}

impl<'a> Beam<'a> {
    pub(crate) fn new(walk: Walk, moves: Moves<'a>, room: [f64; 2]) -> Self {
        Self {
            options: vec![0; moves.free_pass().schedule.order.len()],
            walk,
            moves,
            room,
            live: Vec::new(),
            states: Vec::new(),
            labels: Vec::new(),
            prospects: Vec::new(),
            candidates: Vec::new(),
            trail: Vec::new(),
            work: 0,
        }
    }

    pub(crate) fn visits(&self) -> usize {
        self.walk.visits.len()
    }

    /// Looks for an assignment that fits and costs less than `ceiling`, which must not rise between runs.
    /// Gives nothing if the deadline comes first.
    pub(crate) fn run(&mut self, effort: Effort, ceiling: f64) -> Option<Outcome> {
        self.work = 0;
        self.live.clear();
        self.states.clear();
        self.trail.clear();
        self.labels = vec![Label { estimate: self.moves.start, state: 0 }];
        let mut cut_bound = f64::INFINITY;
        let mut trail_starts = Vec::with_capacity(self.visits());
        for visit in 0..self.visits() {
            if deadline::has_passed(effort.deadline) {
                return None;
            }
            self.survey(visit, ceiling);
            self.expand(visit, ceiling);
            self.drop_dominated();
            let width = if self.work <= effort.work { effort.width } else { effort.least_width };
            cut_bound = cut_bound.min(self.cut(width));
            if self.candidates.is_empty() {
                return Some(Outcome { options: None, cut_bound, work: self.work });
            }
            trail_starts.push(self.trail.len());
            self.advance(visit);
        }

        let cost = |label: usize| self.labels[label].estimate.bounds[FREE];
        let mut label = (0..self.labels.len()).fold(0, |best, next| if cost(next) < cost(best) { next } else { best });
        let mut options = self.options.clone();
        for (&node, start) in self.walk.visits.iter().zip(trail_starts).rev() {
            let (parent, option) = self.trail[start + label];
            options[node as usize] = option;
            label = parent as usize;
        }
        self.moves.free_pass().complete(&mut options, |node| self.walk.skips(node));
        Some(Outcome { options: Some(options), cut_bound, work: self.work })
    }

    /// Finds the moves of each state, and which states this visit will merge.
    fn survey(&mut self, index: usize, ceiling: f64) {
        let node = self.walk.visits[index];
        let stays_live = self.walk.is_live_after(node, index);
        let slots = self.live.len();
        let state_count = self.labels.last().map_or(0, |label| label.state as usize + 1);
        let still_live: Vec<usize> =
            (0..slots).filter(|&slot| self.walk.is_live_after(self.live[slot], index)).collect();
        let mut remainders = Vec::with_capacity(state_count * still_live.len());
        self.moves.trim();
        self.prospects.clear();
        for state in 0..state_count {
            let values = &self.states[state * slots..][..slots];
            for (&node, &option) in self.live.iter().zip(values) {
                self.options[node as usize] = option;
            }
            remainders.extend(still_live.iter().map(|&slot| values[slot]));
            let moves = self.moves.of(node, stays_live, &self.options, ceiling, &mut self.work);
            self.prospects.push((moves, state as u32));
        }
        self.work += state_count * (1 + slots / 16);
        if still_live.len() < slots && state_count > 1 {
            let mut first = HashMap::with_capacity(state_count);
            for (state, (_, merged)) in self.prospects.iter_mut().enumerate() {
                *merged = *first.entry(&remainders[state * still_live.len()..][..still_live.len()]).or_insert(*merged);
            }
        }
    }

    fn expand(&mut self, visit: usize, ceiling: f64) {
        let stays_live = self.walk.is_live_after(self.walk.visits[visit], visit);
        self.candidates.clear();
        for (parent, label) in self.labels.iter().enumerate() {
            let (moves, merged) = self.prospects[label.state as usize].clone();
            for (index, step) in moves.clone().zip(&self.moves.list[moves]) {
                let estimate = label.estimate.plus(&step.rise);
                if estimate.bounds[BEST] >= ceiling {
                    break;
                }
                self.work += 1;
                let bound = estimate.bound();
                if bound < ceiling && estimate.memory[0] <= self.room[0] && estimate.memory[1] <= self.room[1] {
                    self.candidates.push(Candidate {
                        state: u64::from(merged) << 32 | u64::from(if stays_live { step.option } else { 0 }),
                        memory: estimate.memory.map(f64::to_bits),
                        cost: estimate.bounds[FREE].to_bits(),
                        bound: bound.to_bits(),
                        parent: parent as u32,
                        step: index as u32,
                    });
                }
            }
        }
    }

    /// Leaves the candidates sorted by state, then memory.
    fn drop_dominated(&mut self) {
        self.candidates.sort_by_key(|candidate| (candidate.state, candidate.memory, candidate.cost));
        // With one budget the costs kept in a state only fall, so the last is the one to beat.
        let compared = if self.room.iter().all(|&room| room > 0.0) { MOST_COMPARED } else { 1 };
        let mut kept = 0;
        for index in 0..self.candidates.len() {
            let candidate = self.candidates[index];
            let is_dominated = (self.candidates[..kept].iter().rev().take(compared))
                .take_while(|other| other.state == candidate.state)
                .any(|other| other.cost <= candidate.cost && other.memory[1] <= candidate.memory[1]);
            if !is_dominated {
                self.candidates[kept] = candidate;
                kept += 1;
            }
        }
        self.candidates.truncate(kept);
    }

    /// Keeps `width` candidates, in their order, and returns the least bound among the rest.
    fn cut(&mut self, width: usize) -> f64 {
        if self.candidates.len() <= width {
            return f64::INFINITY;
        }
        let mut ranks: Vec<(u64, u32)> = self.candidates.iter().zip(0..).map(|(each, at)| (each.bound, at)).collect();

        // The lowest bounds tend to be small variations of one plan. The best of each band of memory stays too, so
        // that some label ends near the budget, whatever the sizes of the choices still to come.
        let size = |candidate: &Candidate| f64::from_bits(candidate.memory[0]) + f64::from_bits(candidate.memory[1]);
        let sizes = self.candidates.iter().map(size);
        let (low, high) = sizes.fold((f64::INFINITY, 0.0_f64), |(low, high), size| (low.min(size), high.max(size)));
        let mut champions = vec![(u64::MAX, u32::MAX); width.div_ceil(2)];
        let bands_per_byte = champions.len() as f64 / (high - low + 1.0);
        for (candidate, &rank) in self.candidates.iter().zip(&ranks) {
            let band = (((size(candidate) - low) * bands_per_byte) as usize).min(champions.len() - 1);
            champions[band] = champions[band].min(rank);
        }
        for &(_, at) in champions.iter().filter(|champion| champion.1 != u32::MAX) {
            ranks[at as usize].0 = 0;
        }

        let first_cut = *ranks.clone().select_nth_unstable(width).1;
        let mut ranks = ranks.into_iter();
        let mut least = u64::MAX;
        self.candidates.retain(|candidate| {
            let stays = ranks.next().is_some_and(|rank| rank < first_cut);
            if !stays {
                least = least.min(candidate.bound);
            }
            stays
        });
        f64::from_bits(least)
    }

    /// Makes the candidates the new labels.
    fn advance(&mut self, visit: usize) {
        let node = self.walk.visits[visit];
        let stays_live = self.walk.is_live_after(node, visit);
        let slots = self.live.len();
        let still_live: Vec<usize> =
            (0..slots).filter(|&slot| self.walk.is_live_after(self.live[slot], visit)).collect();
        let mut states = Vec::with_capacity(self.candidates.len() * (still_live.len() + 1));
        let mut labels = Vec::with_capacity(self.candidates.len());
        for (state, candidates) in self.candidates.chunk_by(|a, b| a.state == b.state).enumerate() {
            let before = &self.states[(candidates[0].state >> 32) as usize * slots..][..slots];
            states.extend(still_live.iter().map(|&slot| before[slot]));
            states.extend(stays_live.then_some(candidates[0].state as u32));
            for candidate in candidates {
                let step = &self.moves.list[candidate.step as usize];
                let estimate = self.labels[candidate.parent as usize].estimate.plus(&step.rise);
                labels.push(Label { estimate, state: state as u32 });
                self.trail.push((candidate.parent, step.option));
            }
        }
        self.live.retain(|&node| self.walk.is_live_after(node, visit));
        self.live.extend(stays_live.then_some(node));
        (self.states, self.labels) = (states, labels);
    }
}
