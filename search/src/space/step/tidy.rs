//! Puts the choices of layers that are alike in order.
//!
//! The solver cannot tell such layers apart, but the peak can: by the time that an early layer runs again, the later
//! ones have freed what they kept. So those that keep the least go first. That also folds the plan into few lines.
//!
//! Invariant: neither the cost nor the bytes counted grow.

use std::cmp::Reverse;
use std::ops::Range;

use shardwright_ir::{Error, Recompute};

use super::{Counting, PinnedStep, StepOption, WeightOption};
use crate::space::Link;

type Layer = Range<usize>;

impl PinnedStep<'_, '_> {
    pub(crate) fn tidy(&self, choices: &mut Vec<usize>) -> Result<(), Error> {
        let (space, tables) = (self.forward.space, self.step.tables(self.forward.space)?);
        let cost = |choices: &[usize]| {
            let link = |&Link { from, to, table }: &Link| {
                tables[table][choices[from] * self.step.menu(to).options.len() + choices[to]]
            };
            let own = (0..choices.len()).map(|variable| self.option(choices, variable).seconds);
            self.step.links.iter().map(link).chain(own).sum::<f64>()
        };
        let handover = |variable: usize| {
            let (option, port) = (self.option(choices, variable), space.menu(variable).ports.last());
            (port.map(|port| (port.pool, port.layouts[option.base])), option.gradients.last().copied())
        };
        let passes_through = |layer: &Layer| layer.start > 0 && handover(layer.start - 1) == handover(layer.end - 1);
        let (before, bytes) = (cost(choices), self.bytes(choices, Counting::Kept));
        // The last layer ends differently, as its result has fewer users. It is left out if it does not swap for free.
        let sorted = [1, 0].into_iter().find_map(|ends: usize| {
            let can_swap = |a: &Layer, b: &Layer| {
                let body = |layer: &Layer| {
                    &self.mask_of[layer.clone()][..if ends > 0 { a.len().min(b.len()) - ends } else { layer.len() }]
                };
                a.end == b.start && passes_through(a) && passes_through(b) && body(a) == body(b)
            };
            let mut sorted = choices.clone();
            for run in self.step.layers.chunk_by(can_swap).filter(|run| run.len() > 1) {
                self.sort_layers(run, choices, &mut sorted)?;
                self.sort_weights(run, &mut sorted);
            }
            ((cost(&sorted) - before).abs() <= before * 1e-12 && self.bytes(&sorted, Counting::Kept) <= bytes)
                .then_some(sorted)
        });
        sorted.into_iter().for_each(|sorted| *choices = sorted);
        Ok(())
    }

    fn sort_layers(&self, run: &[Layer], choices: &[usize], sorted: &mut [usize]) -> Option<()> {
        let body = run.iter().map(Layer::len).min()? - 1;
        let options = |layer: &Layer| (layer.start..layer.start + body).map(|variable| self.option(choices, variable));
        let mode = |layer: &Layer| options(layer).map(|option| option.mode).max().unwrap_or(Recompute::None);
        let mut order = run.to_vec();
        order.sort_by_cached_key(|layer| {
            let layouts: Vec<usize> = options(layer).map(|option| option.base).collect();
            (Reverse(mode(layer)), options(layer).map(|option| option.kept).sum::<u64>(), layouts)
        });
        for (to, from) in run.iter().zip(&order) {
            for (offset, variable) in to.clone().enumerate() {
                let source = Some(from.start + offset).filter(|source| from.contains(source));
                sorted[variable] = match source.filter(|&source| self.mask_of[source] == self.mask_of[variable]) {
                    Some(source) => choices[source],
                    None => self.in_mode(variable, choices, mode(from))?,
                };
            }
        }
        Some(())
    }

    /// The option that differs from a variable's own only in its mode.
    fn in_mode(&self, variable: usize, choices: &[usize], mode: Recompute) -> Option<usize> {
        let (own, menu) = (self.option(choices, variable), self.step.menu(variable));
        let is_twin =
            |other: &StepOption| other.mode == mode && other.base == own.base && other.gradients == own.gradients;
        if menu.modal { menu.options.iter().position(is_twin) } else { Some(choices[variable]) }
    }

    /// Among the layers that read a weight alike, gives the highest ZeRO stages to the first.
    fn sort_weights(&self, run: &[Layer], choices: &mut [usize]) {
        for offset in 0..run.iter().map(Layer::len).min().unwrap_or(0) {
            let column = run.iter().map(|layer| layer.start + offset);
            let mut column: Vec<usize> =
                column.filter(|&variable| self.option(choices, variable).weight.is_some()).collect();
            let kind = |variable: &usize, choices: &[usize]| {
                (self.mask_of[*variable], self.option(choices, *variable).gradients[0])
            };
            column.sort_by_key(|variable| kind(variable, choices));
            let alike: Vec<&[usize]> = column.chunk_by(|a, b| kind(a, choices) == kind(b, choices)).collect();
            for variables in alike {
                let options = &self.step.menu(variables[0]).options;
                let mut taken: Vec<usize> = variables.iter().map(|&variable| choices[variable]).collect();
                taken.sort_by_key(|&option| {
                    (Reverse(options[option].weight.as_deref().map(WeightOption::stage)), option)
                });
                variables.iter().zip(taken).for_each(|(&variable, option)| choices[variable] = option);
            }
        }
    }
}
