//! The outer branch and bound, over meshes and numbers of micro-batches. Until there is a plan, it works on what has the lowest
//! bound. Then it works on all that could beat that plan at once.
//!
//! A *round* is one graph: training has one for each number of micro-batches, and inference has just one. More micro-batches
//! only save activations, so a mesh goes on to the next round only if it could win with those left out.

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use shardwright_base::deadline;
use shardwright_base::parallel::{self, lock};
use shardwright_ir::Error;

use crate::jobs::Job;
use crate::task::{State, Task};
use crate::{Candidate, Found, Limits, Search};
use shardwright_fit::{Budgets, Finalist, Multipliers, ROUNDING, Turn};

/// So many jobs take a turn at once. The number is fixed, so that the result does not depend on the threads.
const WAVE: usize = 4;
/// The same where their order does not matter.
const WIDE_WAVE: usize = 16;
/// With at most so many tasks, spaces are built whole at once, since hardly any would be ruled out.
const FEW_TASKS: usize = 4;
/// Until there is a plan, the spaces whose bounds are within this share of the lowest are completed side by side.
const WORTH_COMPLETING: f64 = 0.08;
/// Until there is a plan, a space is let go once its bound is so many times the lowest. It is built again if it is reached.
const WORTH_KEEPING: f64 = 1.8;
/// A job's turn lasts until its bound is this share above that of the best job that waits.
const PATIENCE: f64 = 0.01;
/// More micro-batches are not tried on a mesh where they could gain less than this share of the step.
const LEAST_GAIN: f64 = 1e-3;
/// Where any plan will do and none has fitted, so many rounds are skipped. `tp` alone on thousands of GPUs needs the fifth or a later one.
const ROUNDS_TO_SKIP: usize = 3;
/// A regular plan is preferred to one that is at most this share faster.
pub(crate) const REGULAR_MARGIN: f64 = 5e-3;

/// The graphs that one branch and bound is over, each with more micro-batches than the one before.
pub(crate) trait RoundSource<'a>: Sync {
    fn count(&self) -> usize;

    /// Whether each mesh belongs to one round alone, so that all rounds are searched from the start.
    fn has_meshes_of_one_round(&self) -> bool {
        false
    }

    /// A round's search, or none if it cannot be made.
    fn search(&self, round: usize) -> Option<&Search<'a>>;

    /// A round's number of micro-batches.
    fn micro_batches(&self, round: usize) -> usize;

    /// A round's meshes, each with its pins.
    fn candidates(&self, round: usize) -> Vec<Candidate>;
}

pub(crate) struct OneRound<'r, 'a> {
    pub(crate) search: &'r Search<'a>,
    pub(crate) candidates: &'r [Candidate],
}

impl<'a> RoundSource<'a> for OneRound<'_, 'a> {
    fn count(&self) -> usize {
        1
    }

    fn search(&self, _: usize) -> Option<&Search<'a>> {
        Some(self.search)
    }

    fn micro_batches(&self, _: usize) -> usize {
        self.search.micro_batches().unwrap_or(1)
    }

    fn candidates(&self, _: usize) -> Vec<Candidate> {
        self.candidates.to_vec()
    }
}

/// What a search is for, in seconds.
#[derive(Clone, Copy)]
pub(crate) struct Goal<'g> {
    /// Only a plan that takes less is of use.
    pub(crate) to_beat: f64,
    /// If every plan takes more, the first that fits will do.
    pub(crate) too_slow_to_matter: f64,
    /// The multipliers of an earlier search of the same request.
    pub(crate) guess: Option<&'g Multipliers>,
}

impl Goal<'_> {
    pub(crate) const FASTEST: Self = Self { to_beat: f64::INFINITY, too_slow_to_matter: f64::INFINITY, guess: None };
}

/// A task whose mesh has yet to go on to the next round.
struct Successor {
    task: usize,
    bound: f64,
}

/// Whether two rounds' candidates differ only in their micro-batches.
fn is_the_same_split(earlier: &Candidate, later: &Candidate) -> bool {
    earlier.mesh == later.mesh && earlier.settings == later.settings
}

pub(crate) struct Outer<'r, 'a> {
    source: &'r dyn RoundSource<'a>,
    pub(crate) limits: Limits<'r>,
    pub(crate) budgets: Budgets,
    pub(crate) tasks: Vec<Task<'r, 'a>>,
    /// For each round that has been reached, the candidates that have no task yet.
    candidates: HashMap<usize, Vec<Candidate>>,
    successors: Vec<Successor>,
    is_untied: bool,
    pub(crate) goal: Goal<'r>,
    /// Where a task starts pricing: at the multipliers of the best one that has been solved.
    pub(crate) guess: Option<Multipliers>,
    /// The best plans, each with the position of its task.
    pub(crate) finalists: Vec<(usize, Finalist)>,
    pub(crate) timed_out: bool,
}

impl<'r, 'a> Outer<'r, 'a> {
    /// Searches until no task could beat the best plan. Fails if no candidate's pins can be met.
    pub(crate) fn run(source: &'r dyn RoundSource<'a>, limits: &Limits<'r>) -> Result<Self, Error> {
        Self::run_towards(source, limits, Goal::FASTEST)
    }

    /// As [`run`](Self::run), for no more than a goal asks.
    pub(crate) fn run_towards(
        source: &'r dyn RoundSource<'a>,
        limits: &Limits<'r>,
        goal: Goal<'r>,
    ) -> Result<Self, Error> {
        let tied = Self::run_with(source, limits, goal, false)?;
        let Some(conflict) = tied.conflict() else { return Ok(tied) };
        // No way to tie the axes meets the pins, so it is worth the larger tables.
        let untied =
            tied.tasks.iter().any(|task| task.job.is_tied()).then(|| Self::run_with(source, limits, goal, true));
        untied.transpose()?.filter(|untied| untied.conflict().is_none()).ok_or(conflict)
    }

    fn run_with(
        source: &'r dyn RoundSource<'a>,
        limits: &Limits<'r>,
        goal: Goal<'r>,
        is_untied: bool,
    ) -> Result<Self, Error> {
        let search = source.search(0).ok_or_else(|| Error::new("there is no graph to search"))?;
        let mut outer = Self {
            source,
            limits: *limits,
            budgets: search.budgets(limits),
            tasks: Vec::new(),
            candidates: HashMap::new(),
            successors: Vec::new(),
            is_untied,
            goal,
            guess: goal.guess.cloned(),
            finalists: Vec::new(),
            timed_out: false,
        };
        for round in 0..if source.has_meshes_of_one_round() { source.count() } else { 1 } {
            let candidates = source.candidates(round);
            if let Some(search) = source.search(round).filter(|_| !candidates.is_empty()) {
                outer.add_tasks(round, search, search.jobs(&candidates, is_untied)?, 0.0);
            }
        }
        if outer.tasks.is_empty() {
            return Err(Error::new("there is no mesh to search"));
        }
        let has_many = outer.tasks.len() > FEW_TASKS;
        for task in &mut outer.tasks {
            task.begins_in_part = has_many;
        }
        while let Some(wave) = outer.next_wave() {
            outer.take_turns(&wave)?;
            if outer.has_settled_for_any() {
                break;
            }
        }
        if outer.incumbent().is_infinite() {
            outer.try_the_smallest_plans()?;
        }
        outer.limits.progress.inspect(|progress| progress(outer.tasks.len(), outer.tasks.len()));
        Ok(outer)
    }

    fn add_tasks(&mut self, round: usize, search: &'r Search<'a>, jobs: Vec<Job>, bound: f64) {
        let has_successor = round + 1 < self.source.count() && !self.source.has_meshes_of_one_round();
        let next_micro_batches = has_successor.then(|| self.source.micro_batches(round + 1));
        self.tasks.extend(jobs.into_iter().map(|job| Task {
            round,
            search,
            job,
            next_micro_batches,
            state: State::Waiting(bound),
            begins_in_part: false,
            work: None,
        }));
    }

    /// The first task's conflict, if all have one.
    fn conflict(&self) -> Option<Error> {
        let mut conflicts =
            self.tasks.iter().map(|task| if let State::Conflict(error) = &task.state { Some(error) } else { None });
        conflicts.clone().all(|conflict| conflict.is_some()).then(|| conflicts.next().flatten().cloned()).flatten()
    }

    /// The seconds of the best plan so far.
    pub(crate) fn incumbent(&self) -> f64 {
        self.finalists.iter().map(|(_, finalist)| finalist.found.step_seconds).fold(self.goal.to_beat, f64::min)
    }

    /// Whether it has a plan, and has shown that all are so slow that any will do.
    pub(crate) fn has_settled_for_any(&self) -> bool {
        !self.finalists.is_empty() && self.is_too_slow_to_matter()
    }

    fn is_too_slow_to_matter(&self) -> bool {
        self.incumbent() > self.goal.too_slow_to_matter && self.lower_bound() > self.goal.too_slow_to_matter
    }

    /// The tasks that could beat the incumbent, each with its bound, the lowest first.
    fn promising(&self) -> Vec<(f64, usize)> {
        let incumbent = self.incumbent();
        let promise = |(position, task): (usize, &Task<'_, '_>)| Some((task.promise(incumbent)?, position));
        let mut promising: Vec<(f64, usize)> = self.tasks.iter().enumerate().filter_map(promise).collect();
        promising.sort_by(|a, b| a.0.total_cmp(&b.0));
        // Rounding must not decide between two spellings of one plan, so the earlier candidate goes first.
        if let Some(&(least, _)) = promising.first() {
            let ties = promising.partition_point(|&(bound, _)| bound <= least * (1.0 + ROUNDING));
            promising[..ties].sort_by_key(|&(_, position)| position);
        }
        promising
    }

    /// The tasks to work on next, each with how far it may go.
    fn next_wave(&mut self) -> Option<Vec<(usize, Turn<'static>)>> {
        let incumbent = self.incumbent();
        let turn = Turn { incumbent, deadline: self.limits.deadline, ..Turn::UNLIMITED };
        if deadline::has_passed(self.limits.deadline) {
            let could_gain = self.successors.iter().any(|successor| successor.bound * (1.0 + LEAST_GAIN) < incumbent);
            self.timed_out |= could_gain || !self.promising().is_empty();
            if incumbent.is_finite() {
                return None;
            }
            // Any plan comes before a better one, and the most micro-batches are the likeliest to fit.
            self.open_successors(f64::INFINITY);
            let urgency = |&(_, position): &(f64, usize)| {
                let task = &self.tasks[position];
                (task.round, task.fit().is_some(), task.is_begun())
            };
            let likeliest = self.promising().into_iter().rev().max_by_key(urgency)?;
            return Some(vec![(likeliest.1, turn)]);
        }
        let lowest = self.promising().first().map_or(f64::INFINITY, |&(bound, _)| bound);
        // Once there is a plan, whatever could beat it must be searched anyway, so the order hardly matters.
        let has_a_plan = incumbent.is_finite();
        if lowest.is_infinite() || !self.is_too_slow_to_matter() {
            self.open_successors(if has_a_plan { incumbent } else { lowest } / (1.0 + LEAST_GAIN));
        }
        let promising = self.promising();
        let &(lowest, leader) = promising.first()?;
        // Each task first gets a bound to be ranked by. With a plan to beat, it goes on until it is solved or ruled out.
        let first = Turn { yield_at: if has_a_plan { f64::INFINITY } else { 0.0 }, may_lower: false, ..turn };
        let unbounded =
            promising.iter().filter(|&&(bound, position)| bound == 0.0 && !self.tasks[position].has_a_space());
        let wave: Vec<_> = unbounded.take(WIDE_WAVE).map(|&(_, position)| (position, first)).collect();
        if !wave.is_empty() {
            return Some(wave);
        }
        if self.tasks[leader].is_begun() && !has_a_plan {
            let near = promising.iter().take_while(|&&(bound, _)| bound <= lowest * (1.0 + WORTH_COMPLETING));
            let begun = near.filter(|&&(_, position)| self.tasks[position].is_begun());
            return Some(begun.take(WIDE_WAVE).map(|&(_, position)| (position, first)).collect());
        }
        let waits_to_lower =
            |position: usize| self.tasks[position].fit().is_some_and(|fit| fit.waits_to_lower(incumbent));
        let followers = promising[1..].iter().filter(|&&(_, position)| !waits_to_lower(position));
        let is_near = |&&(bound, _): &&(f64, usize)| has_a_plan || bound < lowest * (1.0 + PATIENCE);
        let most = if has_a_plan { WIDE_WAVE } else { WAVE };
        let followers: Vec<usize> = followers.take(most - 1).take_while(is_near).map(|pair| pair.1).collect();
        let waiting = promising[1..].iter().filter(|(_, position)| !followers.contains(position)).map(|pair| pair.0);
        let next_bound = waiting.fold(f64::INFINITY, f64::min);
        let yield_at = if has_a_plan { f64::INFINITY } else { next_bound * (1.0 + PATIENCE) };
        // The leader lowers a plan only once no other has a lower bound.
        let is_solved = waits_to_lower(leader);
        let followers = followers.into_iter().map(|position| (position, Turn { yield_at, may_lower: false, ..turn }));
        Some([(leader, Turn { yield_at, may_lower: is_solved, ..turn })].into_iter().chain(followers).collect())
    }

    /// Takes the meshes whose bounds are below `most` on to their next rounds.
    fn open_successors(&mut self, most: f64) {
        let successors: Vec<Successor> = self.successors.extract_if(.., |successor| successor.bound < most).collect();
        let skipped = if !successors.is_empty() && self.is_too_slow_to_matter() { ROUNDS_TO_SKIP } else { 0 };
        for Successor { task, bound } in successors {
            let earlier = self.tasks[task].job.candidate.clone();
            let source = self.source;
            let follows = |later: &Candidate| is_the_same_split(&earlier, later);
            let next = self.tasks[task].round + 1;
            let furthest = (next + skipped).min(source.count() - 1);
            // A mesh has no candidate in a round whose micro-batch is too small for it.
            let has_a_place = |&later: &usize| {
                self.unopened(later).iter().any(follows)
                    || self.tasks.iter().any(|task| task.round == later && follows(&task.job.candidate))
            };
            let round = (next + 1..=furthest).rfind(has_a_place).unwrap_or(next);
            self.lower_waiting_bounds(round, follows, bound);
            let candidates: Vec<Candidate> = self.unopened(round).extract_if(.., |later| follows(later)).collect();
            // A mark may suit one size of micro-batch and not another.
            if let Some(search) = source.search(round) {
                self.add_tasks(round, search, search.jobs(&candidates, self.is_untied).unwrap_or_default(), bound);
            }
        }
    }

    fn unopened(&mut self, round: usize) -> &mut Vec<Candidate> {
        self.candidates.entry(round).or_insert_with(|| self.source.candidates(round))
    }

    /// A mesh with several jobs comes to a round once for each, and only the lowest of their bounds holds for all.
    fn lower_waiting_bounds(&mut self, round: usize, follows: impl Fn(&Candidate) -> bool, bound: f64) {
        for task in self.tasks.iter_mut().filter(|task| task.round == round && follows(&task.job.candidate)) {
            if let State::Waiting(own) = &mut task.state {
                *own = own.min(bound);
            }
        }
    }

    /// Whether the next round already has a task for all that a successor leads to.
    fn is_reached(&self, successor: &Successor) -> bool {
        let Task { round, job, .. } = &self.tasks[successor.task];
        let follows = |later: &Candidate| is_the_same_split(&job.candidate, later);
        self.candidates.get(&(round + 1)).is_some_and(|unopened| !unopened.iter().any(follows))
    }

    fn take_turns(&mut self, wave: &[(usize, Turn<'_>)]) -> Result<(), Error> {
        let budgets = self.budgets;
        let limits = self.limits;
        let guess = self.guess.as_ref();
        let total = self.tasks.len();
        let started = Mutex::new(self.tasks.iter().filter(|task| !matches!(task.state, State::Waiting(_))).count());
        let tasks: Vec<Mutex<&mut Task<'r, 'a>>> = self.tasks.iter_mut().map(Mutex::new).collect();
        let take_turn = |&(position, turn): &(usize, Turn<'_>)| {
            let mut task = lock(&tasks[position]);
            if matches!(task.state, State::Waiting(_)) {
                if !turn.may_lower && deadline::has_passed(turn.deadline) {
                    return Ok(None);
                }
                let mut started = lock(&started);
                limits.progress.inspect(|progress| progress(*started, total));
                *started += 1;
            }
            task.take_turn(budgets, Turn { guess, ..turn })
        };
        let results = parallel::map(wave, limits.threads, take_turn);
        drop(tasks);
        for (&(position, _), result) in wave.iter().zip(results) {
            self.finalists.extend(result?.map(|finalist| (position, finalist)));
            let task = &mut self.tasks[position];
            let floor = if let State::Open(fit) = &mut task.state { fit.take_floor() } else { None };
            if let Some(bound) = floor {
                self.successors.push(Successor { task: position, bound });
            }
        }
        let solved = self.tasks.iter().filter_map(Task::fit).filter(|fit| fit.multipliers.is_some());
        if let Some(lowest) = solved.min_by(|a, b| a.bound().total_cmp(&b.bound())) {
            self.guess.clone_from(&lowest.multipliers);
        }
        self.drop_what_cannot_matter();
        self.let_go_of_distant_spaces();
        Ok(())
    }

    fn drop_what_cannot_matter(&mut self) {
        let most = self.incumbent() * (1.0 + REGULAR_MARGIN);
        self.finalists.retain(|(_, finalist)| finalist.found.step_seconds <= most);
        for task in self.tasks.iter_mut().filter(|task| task.has_a_space() && task.bound() >= most) {
            task.state = State::Closed(task.bound());
        }
    }

    /// While tasks still wait for their first bounds, their spaces would add to those of all that are far behind.
    fn let_go_of_distant_spaces(&mut self) {
        let is_starting = self.tasks.iter().any(|task| task.bound() == 0.0);
        // Past the deadline, tasks take their turns out of order, and one that is let go would start over for ever.
        if !is_starting || self.incumbent().is_finite() || deadline::has_passed(self.limits.deadline) {
            return;
        }
        let lowest = self.tasks.iter().map(Task::bound).filter(|&bound| bound > 0.0).fold(f64::INFINITY, f64::min);
        for task in self.tasks.iter_mut().filter(|task| task.has_a_space() && task.bound() > WORTH_KEEPING * lowest) {
            task.state = State::Waiting(task.bound());
        }
    }

    /// Where nothing has been found and nothing proves that there is no plan, the smallest may still fit.
    fn try_the_smallest_plans(&mut self) -> Result<(), Error> {
        let open: Vec<usize> = (0..self.tasks.len()).filter(|&position| self.tasks[position].fit().is_some()).collect();
        let last_resort = |&position: &usize| {
            let task = &self.tasks[position];
            task.fit().map_or(Ok(None), |fit| task.search.last_resort(fit, &task.job, self.budgets))
        };
        let results = parallel::map(&open, self.limits.threads, last_resort);
        for (position, result) in open.into_iter().zip(results) {
            self.finalists.extend(result?.map(|finalist| (position, finalist)));
        }
        Ok(())
    }

    /// No plan of any round and any candidate that fits takes less.
    pub(crate) fn lower_bound(&self) -> f64 {
        self.bound_of_its_tasks().min(self.incumbent())
    }

    /// The same, but it may be above the seconds that the search had to beat.
    pub(crate) fn bound_of_its_tasks(&self) -> f64 {
        let of_task = |task: &Task<'_, '_>| {
            let bound = if task.job.is_tied() && task.work.is_some() { task.compute_bound() } else { task.bound() };
            if bound > 0.0 { bound } else { task.search.rough_bound(&task.job.candidate.mesh) }
        };
        let unreached = self.successors.iter().filter(|successor| !self.is_reached(successor));
        let unstarted = self.tasks.iter().find(|task| task.bound() == 0.0);
        let tasks = self.tasks.iter().filter(|task| task.bound() > 0.0).chain(unstarted);
        tasks.map(of_task).chain(unreached.map(|successor| successor.bound)).fold(f64::INFINITY, f64::min)
    }

    /// The task of the fastest plan.
    pub(crate) fn leader(&self) -> Option<&Task<'r, 'a>> {
        Some(&self.tasks[self.finalists[self.fastest_position()?].0])
    }

    /// The position of the fastest finalist. Of equals, the one found first wins.
    pub(crate) fn fastest_position(&self) -> Option<usize> {
        let most = self.incumbent() * (1.0 + 1e-9);
        self.finalists.iter().position(|(_, finalist)| finalist.found.step_seconds <= most)
    }

    /// The fastest plan, with the bound that holds over all that was searched.
    pub(crate) fn fastest(mut self) -> Option<Found> {
        let bound = self.lower_bound();
        let (_, finalist) = self.finalists.swap_remove(self.fastest_position()?);
        Some(Arc::unwrap_or_clone(finalist.found).bounded(bound, self.timed_out))
    }
}
