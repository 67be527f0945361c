//! Explanations, alternatives and comparisons as text.

use std::collections::BTreeMap;
use std::fmt;

use shardwright_comm::{format_bytes, format_seconds};

use super::names::or_root;
use super::{Alternative, Change, CollectiveCause, Comparison, Explanation, ModuleCost, Obstacle, Why};
use crate::report::columns;

/// The most rows of a list that are printed.
pub(super) const MOST_ROWS: usize = 32;
const PREDICTED: &str = "Times are predictions for one step, not measurements. Bytes are those of the fullest rank.";

pub(super) fn share(part: f64, whole: f64) -> String {
    match 100.0 * part / whole {
        percent if percent >= 0.05 => format!("{percent:.1}%"),
        percent if percent > 0.0 => "<0.1%".to_owned(),
        _ => "-".to_owned(),
    }
}

pub(super) fn seconds(seconds: f64) -> String {
    if seconds > 0.0 { format_seconds(seconds) } else { "-".to_owned() }
}

pub(super) fn bytes(bytes: u64) -> String {
    if bytes > 0 { format_bytes(bytes) } else { "-".to_owned() }
}

/// How `other` differs from `this`, with its sign and its share: `+1.20 ms (+3.5%)`.
fn difference(this: f64, other: f64, format: impl Fn(f64) -> String) -> String {
    let (gap, sign) = ((other - this).abs(), if other > this { '+' } else { '-' });
    match share(gap, this) {
        _ if gap <= 1e-9 * this => "same".to_owned(),
        share if this > 0.0 && !share.starts_with('<') => format!("{sign}{} ({sign}{share})", format(gap)),
        _ => format!("{sign}{}", format(gap)),
    }
}

pub(super) fn more(count: usize) -> Option<String> {
    (count > MOST_ROWS).then(|| format!("and {} smaller ones; --json has them all\n", count - MOST_ROWS))
}

impl Explanation {
    /// The modules that matter most for time or for memory, in the graph's order.
    pub(super) fn main_modules(&self) -> Vec<&ModuleCost> {
        let weight = |index: usize| {
            let module = &self.modules[index];
            (module.seconds() / self.plan.step_seconds).max(module.bytes() as f64 / self.plan.peak_bytes as f64)
        };
        let mut kept: Vec<usize> = (0..self.modules.len()).collect();
        kept.sort_by(|&a, &b| weight(b).total_cmp(&weight(a)));
        kept.truncate(MOST_ROWS);
        kept.sort_unstable();
        kept.into_iter().map(|index| &self.modules[index]).collect()
    }
}

impl ModuleCost {
    pub(super) const HEADER: [&str; 7] =
        ["module", "compute", "collectives", "share", "weights", "KV cache", "transients"];

    pub(super) fn cells(&self, step: f64) -> Vec<String> {
        let times = [seconds(self.compute_seconds), seconds(self.collective_seconds), share(self.seconds(), step)];
        let sizes = [self.parameter_bytes, self.cache_bytes, self.transient_bytes].map(bytes);
        [or_root(&self.path).to_owned()].into_iter().chain(times).chain(sizes).collect()
    }
}

impl CollectiveCause {
    pub(super) fn title(&self) -> String {
        format!("{} x {} over {}", self.count, self.kind.replace('_', "-"), self.axes.join(", "))
    }

    pub(super) fn consumer_list(&self) -> String {
        match &self.consumers[..] {
            [] => "the plan".to_owned(),
            [first, _, _, _, _, ..] => format!("{first} and {} others", self.consumers.len() - 1),
            few => few.join(", "),
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (step, peak) = (self.plan.step_seconds, self.plan.peak_bytes);
        writeln!(f, "{}\n{} a step, {} per rank\n", self.heading, format_seconds(step), format_bytes(peak))?;

        let phases = if self.plan.phases.len() > 1 { &self.plan.phases[..] } else { &[] };
        let header = ["time by kind", "step", "share"].into_iter().chain(phases.iter().map(|phase| &*phase.name));
        let rows = self.time_by_kind.iter().map(|kind| {
            let in_phases = kind.phase_seconds.iter().take(phases.len()).copied().map(seconds);
            [kind.kind.clone(), seconds(kind.seconds), share(kind.seconds, step)].into_iter().chain(in_phases).collect()
        });
        writeln!(f, "{}", columns(&header.collect::<Vec<_>>(), rows.collect()))?;

        let kinds = self.memory_by_kind.iter();
        let rows = kinds.map(|kind| vec![kind.kind.into(), bytes(kind.bytes), share(kind.bytes as f64, peak as f64)]);
        writeln!(f, "{}", columns(&["memory by kind", "at the peak", "share"], rows.collect()))?;

        let rows = self.main_modules().into_iter().map(|module| module.cells(step)).collect();
        writeln!(f, "{}{}", columns(&ModuleCost::HEADER, rows), more(self.modules.len()).unwrap_or_default())?;

        writeln!(f, "{}", if self.collectives.is_empty() { "no collectives" } else { "collectives in a run" })?;
        for cause in self.collectives.iter().take(MOST_ROWS) {
            let (size, time) = (format_bytes(cause.bytes), format_seconds(cause.seconds));
            writeln!(f, "{}, up to {size} each: {time} a step ({})", cause.title(), share(cause.seconds, step))?;
            writeln!(f, "  from  {}, as {}", cause.producer, cause.has)?;
            writeln!(f, "  for   {}, as {}", cause.consumer_list(), cause.needs)?;
            if cause.route.len() > 1 {
                writeln!(f, "  via   {}", cause.route.join(", then "))?;
            }
        }
        write!(f, "{}\n{PREDICTED}", more(self.collectives.len()).unwrap_or_default())
    }
}

fn layout_list(layouts: &BTreeMap<String, usize>) -> String {
    let counted =
        |(layout, count): (&String, _)| if layouts.len() > 1 { format!("{count} x {layout}") } else { layout.clone() };
    layouts.iter().map(counted).collect::<Vec<_>>().join(", ")
}

impl Alternative {
    fn cells(&self, step: f64) -> Vec<String> {
        let over = |what: &str, needs: u64, budget: u64| {
            format!("does not fit: {what} at least {} of {}", format_bytes(needs), format_bytes(budget))
        };
        let note = match self.ruled_out {
            None => if self.chosen { "the plan" } else { "" }.to_owned(),
            Some(Obstacle::Pin) => "ruled out by the plan's recipe, hints or pins".to_owned(),
            Some(Obstacle::Memory { needs, budget }) => over("needs", needs, budget),
            Some(Obstacle::ParamMemory { needs, budget }) => over("weights need", needs, budget),
        };
        let change = self.step_seconds.map_or("-".to_owned(), |other| difference(step, other, format_seconds));
        let layouts = if self.layouts.is_empty() { "-".to_owned() } else { layout_list(&self.layouts) };
        let figures = [layouts, seconds(self.step_seconds.unwrap_or(0.0)), change, bytes(self.peak_bytes.unwrap_or(0))];
        self.placements.iter().cloned().chain(figures).chain([note]).collect()
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = ["layout", "step", "vs plan", "per rank", ""];
        let header: Vec<&str> = self.axes.iter().map(String::as_str).chain(figures).collect();
        for decision in &self.decisions {
            writeln!(f, "{}: {}, planned as {}", decision.name, decision.shape, layout_list(&decision.layouts))?;
            let rows = decision.alternatives.iter().map(|one| one.cells(self.step_seconds)).collect();
            writeln!(f, "{}", columns(&header, rows))?;
        }
        if let Some(first) = self.skipped.first() {
            writeln!(f, "{} more match, from {first} on; narrow the pattern to see them.\n", self.skipped.len())?;
        }
        let step = format_seconds(self.step_seconds);
        writeln!(f, "Each row is the best whole plan found with that placement on this mesh. The plan takes {step}.")?;
        let all = self.decisions.iter().flat_map(|decision| &decision.alternatives);
        if all.into_iter().any(|one| one.ruled_out.is_some() && one.step_seconds.is_some()) {
            writeln!(f, "A row that does not fit shows what it would take with no budget.")?;
        }
        f.write_str(PREDICTED)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "this   {}\nother  {}", self.settings.this, self.settings.other)?;
        if !self.same_work {
            writeln!(f, "The two do different work: their models, sizes or types differ.")?;
        }
        let time = |Change { name, this, other }: &Change<f64>| {
            vec![or_root(name).to_owned(), seconds(*this), seconds(*other), difference(*this, *other, format_seconds)]
        };
        let size = |Change { name, this, other }: &Change<u64>| {
            let change = difference(*this as f64, *other as f64, |gap| format_bytes(gap as u64));
            vec![name.clone(), bytes(*this), bytes(*other), change]
        };
        let header = |title| [title, "this", "other", "other vs this"];
        write!(f, "\n{}", columns(&header("time"), self.seconds.iter().map(time).collect()))?;
        write!(f, "\n{}", columns(&header("memory"), self.bytes.iter().map(size).collect()))?;
        for (title, changes) in [("time by kind", &self.time_by_kind), ("time by module", &self.time_by_module)] {
            let rows: Vec<_> = changes.iter().map(time).filter(|row| row[3] != "same").collect();
            if !rows.is_empty() {
                let shown = columns(&header(title), rows.iter().take(MOST_ROWS).cloned().collect());
                write!(f, "\n{shown}{}", more(rows.len()).unwrap_or_default())?;
            }
        }
        let rows = self.layouts.iter().map(|one| vec![one.name.clone(), one.this.clone(), one.other.clone()]);
        if self.layouts.is_empty() {
            writeln!(f, "\nNo weight or cache that both have is stored differently.")?;
        } else {
            write!(f, "\n{}", columns(&["stored differently", "this", "other"], rows.collect()))?;
        }
        write!(f, "\n{PREDICTED}")
    }
}
