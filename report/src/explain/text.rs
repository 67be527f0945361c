//! Explanations, alternatives and comparisons as text.

use std::collections::BTreeMap;
use std::fmt;

use shardwright_comm::{format_bytes, format_seconds};

use super::names::or_root;
use super::{Alternative, Change, CollectiveCause, Comparison, Explanation, ModuleCost, Obstacle, Why};
use crate::summary::columns;

/// The most rows of a list that are printed.
pub(crate) const MOST_ROWS: usize = 32;
pub(crate) const HIDDEN: &str = "Hidden time runs behind compute, and adds nothing to the step.";
const PREDICTED: &str = "Times are predictions for one step, not measurements. Bytes are those of the fullest rank.";

pub(crate) fn share(part: f64, whole: f64) -> String {
    match 100.0 * part / whole {
        percent if percent >= 0.05 => format!("{percent:.1}%"),
        percent if percent > 0.0 => "<0.1%".to_owned(),
        _ => "-".to_owned(),
    }
}

pub(crate) fn seconds(seconds: f64) -> String {
    if seconds > 0.0 { format_seconds(seconds) } else { "-".to_owned() }
}

pub(crate) fn bytes(bytes: u64) -> String {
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

pub(crate) fn more(count: usize) -> Option<String> {
    (count > MOST_ROWS).then(|| format!("and {} smaller ones; --json has them all\n", count - MOST_ROWS))
}

impl Explanation {
    /// The modules that matter most for time or for memory, in the graph's order.
    pub(crate) fn main_modules(&self) -> Vec<&ModuleCost> {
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

    pub(crate) fn module_header(&self) -> &'static [&'static str] {
        if self.trains() {
            &["module", "compute", "collectives", "share", "hidden", "weights", "gradients", "optimizer", "transients"]
        } else {
            &["module", "compute", "collectives", "share", "weights", "KV cache", "transients"]
        }
    }

    pub(crate) fn module_cells(&self, module: &ModuleCost) -> Vec<String> {
        let mut cells = vec![or_root(&module.path).to_owned()];
        cells.extend([module.compute_seconds, module.collective_seconds].map(seconds));
        cells.push(share(module.seconds(), self.plan.step_seconds));
        if self.trains() {
            cells.push(seconds(module.hidden_seconds));
            cells.extend([module.parameter_bytes, module.gradient_bytes, module.optimizer_bytes].map(bytes));
        } else {
            cells.extend([module.parameter_bytes, module.cache_bytes].map(bytes));
        }
        cells.push(bytes(module.transient_bytes));
        cells
    }

    pub(crate) const TRAFFIC_HEADER: [&'static str; 6] = ["collectives of", "part", "count", "step", "share", "hidden"];

    /// A training step's collectives, summed by what they carry and when.
    pub(crate) fn traffic(&self) -> Vec<Vec<String>> {
        let mut sums = BTreeMap::new();
        for cause in &self.collectives {
            let place = self.parts.iter().position(|&part| part == cause.part);
            let sum = sums.entry((place, cause.part, cause.carries)).or_insert((0, 0.0, 0.0));
            *sum = (cause.step_count.saturating_add(sum.0), sum.1 + cause.seconds, sum.2 + cause.hidden_seconds);
        }
        let row = |((_, part, carries), (count, exposed, hidden)): ((_, &str, &str), (usize, f64, f64))| {
            let share = share(exposed, self.plan.step_seconds);
            vec![carries.to_owned(), part.to_owned(), count.to_string(), seconds(exposed), share, seconds(hidden)]
        };
        sums.into_iter().map(row).collect()
    }

    /// A column for each part of a training step, or for each phase if there are several.
    fn time_table(&self) -> String {
        let (step, hidden) = (self.plan.step_seconds, self.hidden_seconds());
        let phases = if self.plan.phases.len() > 1 { &self.plan.phases[..] } else { &[] };
        let mut header = vec!["time by kind", "step", "share"];
        header.extend(phases.iter().map(|phase| &*phase.name).chain(self.parts.iter().copied()));
        header.extend((hidden > 0.0).then_some("hidden"));
        let row = |name: &str, total: f64, pieces: &[f64], behind: f64| {
            let rest = pieces.iter().copied().chain((hidden > 0.0).then_some(behind)).map(seconds);
            [name.to_owned(), seconds(total), share(total, step)].into_iter().chain(rest).collect()
        };
        let rows = self.time_by_kind.iter().map(|kind| {
            let pieces = [&kind.phase_seconds[..phases.len()], &kind.part_seconds].concat();
            row(&kind.kind, kind.seconds, &pieces, kind.hidden_seconds)
        });
        let parts: Vec<f64> = (0..self.parts.len()).map(|part| self.part_seconds(part)).collect();
        columns(&header, rows.chain(self.trains().then(|| row("all", step, &parts, hidden))).collect())
    }
}

impl CollectiveCause {
    /// Training counts a whole step, since some collectives run on only one of its micro-batches.
    pub(crate) fn title(&self, trains: bool) -> String {
        let count = if trains { self.step_count } else { self.count };
        format!("{count} x {} over {}", self.kind.replace('_', "-"), self.axes.join(", "))
    }

    pub(crate) fn consumer_list(&self) -> String {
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

        if let Some(stages) = &self.stages {
            writeln!(f, "{stages}")?;
        }
        writeln!(f, "{}", self.time_table())?;

        let kinds = self.memory_by_kind.iter();
        let rows = kinds.map(|kind| vec![kind.kind.into(), bytes(kind.bytes), share(kind.bytes as f64, peak as f64)]);
        writeln!(f, "{}", columns(&["memory by kind", "at the peak", "share"], rows.collect()))?;

        if !self.has_modules() {
            return write!(f, "{HIDDEN}\n{PREDICTED}");
        }
        let rows = self.main_modules().into_iter().map(|module| self.module_cells(module)).collect();
        writeln!(f, "{}{}", columns(self.module_header(), rows), more(self.modules.len()).unwrap_or_default())?;

        match (self.collectives.is_empty(), self.trains()) {
            (true, _) => writeln!(f, "no collectives")?,
            (_, true) => writeln!(f, "{}\ncollectives in a step", columns(&Self::TRAFFIC_HEADER, self.traffic()))?,
            (_, false) => writeln!(f, "collectives in a run")?,
        }
        for cause in self.collectives.iter().take(MOST_ROWS) {
            let part = if self.trains() { format!(" ({})", cause.part) } else { String::new() };
            let exposed = (cause.seconds > 0.0 || cause.hidden_seconds == 0.0)
                .then(|| format!("{} a step ({})", format_seconds(cause.seconds), share(cause.seconds, step)));
            let hidden = (cause.hidden_seconds > 0.0).then(|| format!("{} hidden", seconds(cause.hidden_seconds)));
            let (size, time) = (format_bytes(cause.bytes), Vec::from_iter(exposed.into_iter().chain(hidden)));
            writeln!(f, "{}{part}, up to {size} each: {}", cause.title(self.trains()), time.join(", and "))?;
            writeln!(f, "  from  {}, as {}", cause.producer, cause.has)?;
            writeln!(f, "  for   {}, as {}", cause.consumer_list(), cause.needs)?;
            if cause.route.len() > 1 {
                writeln!(f, "  via   {}", cause.route.join(", then "))?;
            }
        }
        writeln!(f, "{}", more(self.collectives.len()).unwrap_or_default())?;
        if self.hidden_seconds() > 0.0 {
            writeln!(f, "{HIDDEN}")?;
        }
        if let Some(note) = self.note_on_modules() {
            writeln!(f, "{note}")?;
        }
        f.write_str(PREDICTED)
    }
}

/// The commonest first, with their counts if there are several.
fn layout_list(layouts: &BTreeMap<String, usize>) -> Vec<String> {
    let mut sorted: Vec<_> = layouts.iter().collect();
    sorted.sort_by_key(|layout| std::cmp::Reverse(layout.1));
    let counted =
        |(layout, count): (&String, _)| if layouts.len() > 1 { format!("{count} x {layout}") } else { layout.clone() };
    sorted.into_iter().map(counted).collect()
}

impl Alternative {
    fn cells(&self, step: f64) -> Vec<String> {
        let over = |what: &str, needs: u64, budget: u64| {
            format!("does not fit: {what} at least {} of {}", format_bytes(needs), format_bytes(budget))
        };
        let note = match self.ruled_out {
            None => if self.chosen { "the plan" } else { "" }.to_owned(),
            Some(Obstacle::Pin) => "ruled out by the plan's recipe, hints, pins or --zero".to_owned(),
            Some(Obstacle::Memory { needs, budget }) => over("needs", needs, budget),
            Some(Obstacle::ParamMemory { needs, budget }) => over("weights need", needs, budget),
        };
        let change = self.step_seconds.map_or("-".to_owned(), |other| difference(step, other, format_seconds));
        let layouts = match &layout_list(&self.layouts)[..] {
            [] => "-".to_owned(),
            [only] => only.clone(),
            [commonest, ..] => format!("{commonest}, ..."),
        };
        let figures = [layouts, seconds(self.step_seconds.unwrap_or(0.0)), change, bytes(self.peak_bytes.unwrap_or(0))];
        self.placements.iter().cloned().chain(figures).chain([note]).collect()
    }
}

/// An alternative that takes less than this share of the plan's step calls for a reason.
const MUCH_FASTER: f64 = 0.98;

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = ["layout", "step", "vs plan", "per rank", ""];
        let header: Vec<&str> = self.axes.iter().map(String::as_str).chain(figures).collect();
        for decision in &self.decisions {
            let layouts = layout_list(&decision.layouts);
            let gap = if layouts.len() > 1 { "\n  " } else { " " };
            writeln!(f, "{}: {}, planned as{gap}{}", decision.name, decision.shape, layouts.join(gap))?;
            let rows = decision.alternatives.iter().map(|one| one.cells(self.step_seconds)).collect();
            writeln!(f, "{}", columns(&header, rows))?;
        }
        if let Some(first) = self.skipped.first() {
            writeln!(f, "{} more match, from {first} on; narrow the pattern to see them.\n", self.skipped.len())?;
        }
        let step = format_seconds(self.step_seconds);
        writeln!(f, "Each row is the best whole plan found with that placement on this mesh. The plan takes {step}.")?;
        if let Some(count) = self.micro_batches {
            writeln!(f, "The number of micro-batches stays {count}; ZeRO stages and recompute are free to adapt.")?;
        }
        let mut all = self.decisions.iter().flat_map(|decision| &decision.alternatives);
        let fitting = all.clone().filter(|one| one.ruled_out.is_none()).filter_map(|one| one.step_seconds);
        if fitting.fold(f64::INFINITY, f64::min) < MUCH_FASTER * self.step_seconds {
            writeln!(
                f,
                "A row need not keep to degrees that were fixed for the plan, such as --ep, and so may beat it."
            )?;
        }
        if all.any(|one| one.ruled_out.is_some() && one.step_seconds.is_some()) {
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
        let words = |one: &Change<String>| vec![one.name.clone(), one.this.clone(), one.other.clone()];
        if !self.training.is_empty() {
            write!(f, "\n{}", columns(&["training", "this", "other"], self.training.iter().map(words).collect()))?;
        }
        let hidden = Some(&self.hidden_seconds).filter(|hidden| hidden.this + hidden.other > 0.0);
        write!(f, "\n{}", columns(&header("time"), self.seconds.iter().chain(hidden).map(time).collect()))?;
        write!(f, "\n{}", columns(&header("memory"), self.bytes.iter().map(size).collect()))?;
        for (title, changes) in [("time by kind", &self.time_by_kind), ("time by module", &self.time_by_module)] {
            let rows: Vec<_> = changes.iter().map(time).filter(|row| row[3] != "same").collect();
            if !rows.is_empty() {
                let shown = columns(&header(title), rows.iter().take(MOST_ROWS).cloned().collect());
                write!(f, "\n{shown}{}", more(rows.len()).unwrap_or_default())?;
            }
        }
        let rows = self.layouts.iter().map(words);
        if self.layouts.is_empty() {
            writeln!(f, "\nNo weight or cache that both have is stored differently.")?;
        } else {
            write!(f, "\n{}", columns(&["stored differently", "this", "other"], rows.collect()))?;
        }
        write!(f, "\n{PREDICTED}")
    }
}
