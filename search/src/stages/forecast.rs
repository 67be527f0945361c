//! What the relaxations say of the pipelines of one mesh, number of stages and number of micro-batches, before any is lowered.

use shardwright_fit::{Fit, Stager};
use shardwright_ir::{Error, Schedule};
use shardwright_passes::stages::Shape;
use shardwright_space::Chain;

use super::model::Model;

/// An estimate is about so much off, so whatever is estimated within this share of the best may be better.
pub(super) const ESTIMATES_ERROR: f64 = 0.08;

/// Bounding shapes together takes about so many rounds of pricing, and each by itself at least one.
const SHAPES_TO_BOUND_TOGETHER: usize = 4;

/// What the relaxations say of some pipelines.
#[derive(Clone, Copy, Debug)]
pub(super) struct Forecast {
    /// None that fits takes less, of those that [the model](super::model) covers. It is infinite if none fits.
    pub(super) bound: f64,
    /// No pipeline at all does, since its main stream alone does not.
    pub(super) work: f64,
    /// A guess at the best one. It is infinite if none is likely to fit, or to come near the best so far.
    pub(super) estimate: f64,
    /// The same under the zero-bubble schedule, where that is one of several. It often needs more memory than is foreseen,
    /// so it must not crowd the others out.
    pub(super) zero_bubble: f64,
}

/// Layouts to try, with their estimates.
pub(super) struct LayoutCandidate {
    pub(super) chain: Chain,
    pub(super) forecast: Forecast,
    /// The estimate under each shape.
    pub(super) estimates: Vec<f64>,
}

pub(super) struct Forecaster<'f, 'a> {
    stager: Stager<'f, 'a>,
    models: Vec<Model<'f>>,
    /// All stages' main streams take at least so many seconds.
    work: f64,
}

impl Forecast {
    pub(super) fn of(seconds: f64) -> Self {
        Self { bound: seconds, work: seconds, estimate: seconds, zero_bubble: seconds }
    }

    pub(super) fn least(self, other: Self) -> Self {
        Self {
            bound: self.bound.min(other.bound),
            work: self.work.min(other.work),
            estimate: self.estimate.min(other.estimate),
            zero_bubble: self.zero_bubble.min(other.zero_bubble),
        }
    }

    /// The lower of its two estimates.
    pub(super) fn least_estimate(self) -> f64 {
        self.estimate.min(self.zero_bubble)
    }
}

/// Puts the most promising first. The best by either estimate take turns, and those with neither are dropped.
pub(super) fn rank<T>(items: &mut Vec<T>, forecast: impl Fn(&T) -> Forecast) {
    items.retain(|item| forecast(item).least_estimate().is_finite());
    items.sort_by(|a, b| forecast(a).estimate.total_cmp(&forecast(b).estimate));
    for place in (1..items.len()).step_by(2) {
        let best = (place..items.len())
            .min_by(|&a, &b| forecast(&items[a]).least_estimate().total_cmp(&forecast(&items[b]).least_estimate()));
        items[place..=best.unwrap_or(place)].rotate_right(1);
    }
}

impl<'f, 'a> Forecaster<'f, 'a> {
    /// `work` is as in a [`Forecast`]. Any lower figure will do.
    pub(super) fn new(fit: &'f Fit<'a>, shapes: &[Shape], segments: usize, work: f64) -> Self {
        let models: Vec<Model<'f>> = shapes.iter().map(|&shape| Model::new(&fit.space, shape, segments)).collect();
        Self { stager: Stager::new(fit), work: models[0].plain().relaxed(work), models }
    }

    /// No bound or estimate is worked out further than it takes to show that it cannot matter beside `best`.
    pub(super) fn forecast(&mut self, best: Forecast) -> Result<Forecast, Error> {
        let mut own = Forecast::of(f64::INFINITY);
        let under_any_shape = self.bound_under_any_shape(best)?;
        for position in 0..self.models.len() {
            let best = best.least(own);
            let formula = self.models[position].for_a_bound();
            let mut bound = formula.least(self.work).max(self.models[position].plain().step(under_any_shape));
            if bound < best.bound {
                bound = bound.max(formula.step(self.stager.bound(formula.staging, formula.relaxed(best.bound))?));
            }
            let most = best.estimate * (1.0 + ESTIMATES_ERROR);
            let estimate = if bound < most { self.estimate(position, most)? } else { f64::INFINITY };
            let work = self.models[position].plain().least(self.work);
            own = own.least(Forecast { bound, work, ..self.of_an_estimate(position, estimate) });
        }
        Ok(own)
    }

    /// The least seconds of all the stages, without their waits. One relaxation often rules out every shape.
    fn bound_under_any_shape(&mut self, best: Forecast) -> Result<f64, Error> {
        let could_matter = |model: &&Model<'_>| model.for_a_bound().least(self.work) < best.bound;
        if best.bound.is_infinite() || self.models.iter().filter(could_matter).count() < SHAPES_TO_BOUND_TOGETHER {
            return Ok(0.0);
        }
        let plain = self.models[0].plain();
        self.stager.try_to_reach(plain.staging, plain.relaxed(best.estimate * (1.0 + ESTIMATES_ERROR)))
    }

    /// An optimistic step with so many micro-batches, if any relaxation has been solved.
    pub(super) fn optimistic_step(&self, count: usize) -> Option<f64> {
        let usage = self.stager.latest_usage.as_ref()?;
        self.models.iter().map(|model| model.optimistic_step(usage, count)).reduce(f64::min)
    }

    fn of_an_estimate(&self, model: usize, seconds: f64) -> Forecast {
        let none = Forecast::of(f64::INFINITY);
        if self.models.len() > 1 && self.models[model].shape.schedule == Some(Schedule::ZeroBubble) {
            Forecast { zero_bubble: seconds, ..none }
        } else {
            Forecast { estimate: seconds, ..none }
        }
    }

    fn estimate(&mut self, model: usize, most: f64) -> Result<f64, Error> {
        let formula = self.models[model].for_an_estimate();
        if formula.least(self.work) > most {
            return Ok(f64::INFINITY);
        }
        let relaxed = self.stager.estimate(formula.staging, formula.relaxed(most))?;
        Ok(relaxed.map_or(f64::INFINITY, |estimate| self.models[model].step(&estimate)))
    }

    /// The layouts that the relaxations come upon, the most promising first.
    pub(super) fn candidates(&mut self) -> Result<Vec<LayoutCandidate>, Error> {
        let mut best = f64::INFINITY;
        for position in 0..self.models.len() {
            let seconds = self.estimate(position, best * (1.0 + ESTIMATES_ERROR))?;
            best = best.min(self.of_an_estimate(position, seconds).estimate);
        }
        let mut candidates = Vec::new();
        for layouts in self.stager.layouts()? {
            let estimate = |model: &Model<'_>| {
                let estimate = self.stager.estimate_with(&layouts, model.for_an_estimate().staging);
                estimate.map_or(f64::INFINITY, |estimate| model.step(&estimate))
            };
            let estimates: Vec<f64> = self.models.iter().map(estimate).collect();
            let forecasts = estimates.iter().enumerate().map(|(model, &seconds)| self.of_an_estimate(model, seconds));
            let forecast = forecasts.fold(Forecast::of(f64::INFINITY), Forecast::least);
            candidates.push(LayoutCandidate { chain: layouts.chain, forecast, estimates });
        }
        rank(&mut candidates, |candidate| candidate.forecast);
        Ok(candidates)
    }
}
