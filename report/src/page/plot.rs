//! Axes for the page's charts.

use shardwright_comm::{format_bytes, format_seconds};

use super::svg::{Colour, Svg};

const WIDTH: f64 = 540.0;
const HEIGHT: f64 = 216.0;
pub(super) const LEFT: f64 = 62.0;
pub(super) const RIGHT: f64 = WIDTH - 22.0;
pub(super) const TOP: f64 = 16.0;
pub(super) const BOTTOM: f64 = HEIGHT - 22.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Bytes,
    Seconds,
    Count,
}

#[derive(Clone, Copy)]
pub(super) struct Scale {
    unit: Unit,
    low: f64,
    high: f64,
    logarithmic: bool,
}

impl Scale {
    /// An empty range is widened, so that there is always something to divide by.
    pub(super) fn new(unit: Unit, low: f64, high: f64) -> Self {
        Self { unit, low, high: if high > low { high } else { low + 1.0 }, logarithmic: false }
    }

    /// Logarithmic if the range is so wide that its low end would otherwise vanish.
    pub(super) fn fitting(unit: Unit, low: f64, high: f64) -> Self {
        Self { logarithmic: low > 0.0 && high > 5.0 * low, ..Self::new(unit, low, high) }
    }

    fn fraction(self, value: f64) -> f64 {
        let warp = |value: f64| if self.logarithmic { value.ln() } else { value };
        (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low))
    }

    pub(super) fn x(self, value: f64) -> f64 {
        LEFT + self.fraction(value) * (RIGHT - LEFT)
    }

    pub(super) fn y(self, value: f64) -> f64 {
        BOTTOM - self.fraction(value) * (BOTTOM - TOP)
    }

    /// A few round values in the range, each with its label.
    fn ticks(self) -> Vec<(f64, String)> {
        let values: Vec<f64> = if self.logarithmic {
            let all = |base: f64| {
                (self.low.log(base).floor() as i32..=self.high.log(base).ceil() as i32).map(move |n| base.powi(n))
            };
            let mut all: Vec<f64> = match self.unit {
                Unit::Bytes => all(2.0).collect(),
                Unit::Seconds | Unit::Count => {
                    all(10.0).flat_map(|power| [1.0, 2.0, 5.0].map(|times| times * power)).collect()
                }
            };
            all.retain(|value| (self.low..=self.high).contains(value));
            all.iter().copied().step_by(all.len().div_ceil(6).max(1)).collect()
        } else {
            let rough = (self.high - self.low) / 5.0;
            let unit = if self.unit == Unit::Bytes { 1024f64.powf(self.high.log(1024.0).floor()) } else { 1.0 };
            let power = unit * 10f64.powf((rough / unit).log10().floor());
            let step =
                [1.0, 2.0, 5.0].map(|m| m * power).into_iter().find(|&step| step >= rough).unwrap_or(10.0 * power);
            (0..=5).map(|index| ((self.low / step).ceil() + f64::from(index)) * step).collect()
        };
        let label = |value: f64| match self.unit {
            _ if value == 0.0 => "0".to_owned(),
            Unit::Bytes => format_bytes(value as u64),
            Unit::Seconds => format_seconds(value),
            Unit::Count => (value as f32).to_string(),
        };
        let inside = values.into_iter().filter(|value| (self.low..=self.high).contains(value));
        let mut ticks: Vec<_> = inside.map(|value| (value, label(value))).collect();
        ticks.dedup_by(|a, b| a.1 == b.1);
        ticks
    }
}

/// A drawing with grid lines and labels. With no `x`, the caller labels that axis.
pub(super) fn start(x: Option<Scale>, y: Scale) -> Svg {
    let mut svg = Svg::default();
    for (value, label) in y.ticks() {
        svg.line("grid", Colour::Grey, [(LEFT, y.y(value)), (RIGHT, y.y(value))]);
        svg.text("faint end", (LEFT - 7.0, y.y(value)), &label);
    }
    for (at, label) in x.into_iter().flat_map(|x| x.ticks().into_iter().map(move |tick| (x.x(tick.0), tick.1))) {
        svg.line("axis", Colour::Grey, [(at, BOTTOM), (at, BOTTOM + 4.0)]);
        svg.text("faint middle", (at, BOTTOM + 14.0), &label);
    }
    svg.line("axis", Colour::Grey, [(LEFT, BOTTOM), (RIGHT, BOTTOM)]);
    svg
}

pub(super) fn finish(svg: Svg) -> String {
    svg.finish(WIDTH, HEIGHT)
}
