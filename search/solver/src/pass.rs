//! One run of the schedule, on a weighted sum of cost and memory.
//!
//! Invariant: a step's table holds, for each choice of its scope, at most the least weighted sum of all that was
//! eliminated into it, and exactly that unless the step is bounded.

use std::sync::Arc;

use crate::kernel::Kernel;
use crate::problem::Choice;
use crate::reduce::Reduced;
use crate::schedule::{Part, Schedule};

#[derive(Clone)]
pub(crate) struct Pass<'a> {
    pub(crate) problem: &'a Reduced,
    pub(crate) schedule: &'a Schedule,
    /// If not, a cost only says what is forbidden.
    counts_cost: bool,
    /// The weight of each kind of memory.
    pub(crate) prices: [f64; 2],
    /// The problem's tables, then the steps'.
    tables: Vec<Arc<[f64]>>,
    /// The least weighted sum of any assignment, or a lower bound on it.
    pub(crate) least: f64,
}

impl<'a> Pass<'a> {
    /// Minimises cost alone.
    pub(crate) fn of_cost(problem: &'a Reduced, schedule: &'a Schedule) -> Self {
        Self { problem, schedule, counts_cost: true, prices: [0.0; 2], tables: problem.tables.clone(), least: 0.0 }
            .run(None)
    }

    /// Minimises priced memory alone, over the assignments that are allowed.
    pub(crate) fn of_memory(problem: &'a Reduced, schedule: &'a Schedule, prices: [f64; 2]) -> Self {
        let mask = |cost: &f64| if cost.is_finite() { 0.0 } else { f64::INFINITY };
        let tables = problem.tables.iter().map(|table| table.iter().map(mask).collect()).collect();
        Self { problem, schedule, counts_cost: false, prices, tables, least: 0.0 }.run(None)
    }

    /// The same pass at other prices. It shares the tables that the change cannot reach.
    pub(crate) fn repriced(&self, prices: [f64; 2]) -> Self {
        let tables = self.tables[..self.problem.tables.len()].to_vec();
        Self { prices, tables, ..*self }.run(Some(self))
    }

    fn run(mut self, earlier: Option<&Self>) -> Self {
        let mut kernel = Kernel::default();
        let mut own = Vec::new();
        for step in &self.schedule.steps {
            let is_unchanged = |earlier: &&Self| {
                (0..2).all(|kind| step.depends & 1 << kind == 0 || earlier.prices[kind] == self.prices[kind])
            };
            let table = match earlier.filter(is_unchanged) {
                Some(earlier) => earlier.tables[self.tables.len()].clone(),
                None => {
                    own.clear();
                    if let Some(class) = step.class {
                        own.extend(self.problem.classes[class].choices.iter().map(|choice| self.weigh(choice)));
                    }
                    own.resize(step.options, 0.0);
                    kernel.run(step, &own, &self.tables)
                }
            };
            self.tables.push(table);
        }
        let roots = self.schedule.parts.iter().filter(|part| part.scope.is_empty());
        self.least = roots.fold(0.0, |sum, part| sum + self.result(part, &[]));
        self
    }

    pub(crate) fn weigh(&self, choice: &Choice) -> f64 {
        let cost = if self.counts_cost { choice.cost } else { 0.0 };
        cost + self.prices[0] * choice.memory[0] as f64 + self.prices[1] * choice.memory[1] as f64
    }

    /// The lower bound that this pass puts on the cost of any assignment whose memory is within `room`.
    pub(crate) fn bound(&self, room: [f64; 2]) -> f64 {
        let refund = self.prices[0] * room[0] + self.prices[1] * room[1];
        // High prices leave the cost as a small difference of large sums, so their rounding must not count as proof.
        self.least - refund * (1.0 + 1e-13)
    }

    /// Where in a part's table the options of its scope are.
    pub(crate) fn entry(&self, part: &Part, options: &[u32]) -> usize {
        let axes = part.scope.iter().zip(&self.schedule.steps[part.step].shape);
        axes.fold(0, |entry, (&node, length)| entry * length + options[node as usize] as usize)
    }

    /// The value of a part's table at the options of its scope.
    pub(crate) fn result(&self, part: &Part, options: &[u32]) -> f64 {
        self.tables[self.problem.tables.len() + part.step][self.entry(part, options)]
    }

    /// For each option of a node, the sum of its bucket, given the options of the nodes eliminated after it.
    pub(crate) fn bucket_sums(&self, node: u32, bucket: &[Part], options: &[u32], sums: &mut Vec<f64>) {
        sums.clear();
        sums.extend(self.problem.choices(node as usize).iter().map(|choice| self.weigh(choice)));
        for part in bucket {
            for input in &self.schedule.steps[part.step].inputs {
                let axes = part.scope.iter().zip(&input.strides);
                let start: usize = axes.map(|(&axis, stride)| options[axis as usize] as usize * stride).sum();
                let table = &self.tables[input.table][start..];
                sums.iter_mut().enumerate().for_each(|(option, sum)| *sum += table[option * input.stride]);
            }
        }
    }

    /// The option with the least sum. Ties go to less memory, then to the lower index.
    fn best_option(&self, node: u32, bucket: &[Part], options: &[u32], sums: &mut Vec<f64>) -> u32 {
        self.bucket_sums(node, bucket, options, sums);
        let choices = self.problem.choices(node as usize);
        let key = |option: usize| (sums[option], choices[option].memory);
        (1..sums.len()).fold(0, |best, option| if key(option) < key(best) { option } else { best }) as u32
    }

    /// Gives each open node its best option, last eliminated first.
    ///
    /// With bounded tables the result may miss the least sum, or even be forbidden.
    pub(crate) fn complete(&self, options: &mut [u32], is_open: impl Fn(u32) -> bool) {
        let mut sums = Vec::new();
        // Layers mostly repeat their neighbour's choices, so each step remembers the last one that it made.
        let mut remembered: Vec<Option<(&Part, u32)>> = vec![None; self.schedule.steps.len()];
        for &node in self.schedule.order.iter().rev().filter(|&&node| is_open(node)) {
            let bucket = self.schedule.bucket(node);
            if let [part] = bucket
                && let Some((twin, option)) = remembered[part.step]
                && part.scope.iter().zip(&twin.scope).all(|(&a, &b)| options[a as usize] == options[b as usize])
            {
                options[node as usize] = option;
                continue;
            }
            options[node as usize] = self.best_option(node, bucket, options, &mut sums);
            if let [part] = bucket {
                remembered[part.step] = Some((part, options[node as usize]));
            }
        }
    }

    /// The options that reach the least sum.
    pub(crate) fn best_options(&self) -> Vec<u32> {
        let mut options = vec![0; self.schedule.order.len()];
        self.complete(&mut options, |_| true);
        options
    }

    /// The options that would be best without the tables that split buckets set apart.
    pub(crate) fn best_options_of_first_parts(&self) -> Vec<u32> {
        let (mut options, mut sums) = (vec![0; self.schedule.order.len()], Vec::new());
        for &node in self.schedule.order.iter().rev() {
            options[node as usize] = self.best_option(node, &self.schedule.bucket(node)[..1], &options, &mut sums);
        }
        options
    }
}
