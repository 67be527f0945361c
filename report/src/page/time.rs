//! Where the time goes: by kind, by module and by collective, and beside the recipes.

use shardwright_comm::{format_bytes, format_seconds};
use shardwright_planner::RecipeReport;

use super::svg::{Colour, bar, escape, legend, note, table};
use crate::explain::text::{HIDDEN, MOST_ROWS, more, seconds, share};
use crate::explain::{CollectiveCause, Explanation, KindTime, ModuleCost};

/// So many kinds of op get a colour of their own. Collectives always do.
const NAMED_OPS: usize = 4;
const MOST_PHASES: usize = 6;
/// A recipe's bar ends at so many times the plan's, so that one hopeless recipe does not flatten the close ones.
const LONGEST_BAR: f64 = 2.0;
const SILENT: &str = "The ranks never communicate.";

pub(super) fn kinds(explanation: &Explanation) -> String {
    let Explanation { plan, time_by_kind, .. } = explanation;
    let (talk, work): (Vec<&KindTime>, Vec<&KindTime>) = time_by_kind.iter().partition(|kind| kind.collective);
    let (named, rest) = work.split_at(work.len().min(NAMED_OPS));
    let cool = [Colour::BLUE, Colour::TEAL, Colour::VIOLET, Colour::Hue(100)];
    let warm = [Colour::RED, Colour::Hue(32), Colour::Hue(335), Colour::Hue(50), Colour::Hue(305)];
    fn alone<'a>((kind, colour): (&'a &'a KindTime, Colour)) -> (Colour, &'a str, &'a [&'a KindTime]) {
        (colour, &kind.kind, std::slice::from_ref(kind))
    }
    let mut parts: Vec<_> = named.iter().zip(cool).map(alone).collect();
    parts.extend((!rest.is_empty()).then_some((Colour::Grey, "other ops", rest)));
    parts.extend(talk.iter().zip(warm.into_iter().cycle()).map(alone));

    let sum = |kinds: &[&KindTime], of: &dyn Fn(&KindTime) -> f64| -> f64 { kinds.iter().map(|kind| of(kind)).sum() };
    let row = |name: &str, of: &dyn Fn(&KindTime) -> f64| {
        let total: f64 = parts.iter().map(|part| sum(part.2, of)).sum();
        let pieces = parts.iter().map(|&(colour, name, kinds)| {
            let time = sum(kinds, of);
            (colour, time / plan.step_seconds, format!("{name}: {} ({})", seconds(time), share(time, total)))
        });
        vec![escape(name), bar(pieces), seconds(total)]
    };
    let mut rows = vec![row("step", &|kind| kind.seconds)];
    for (index, phase) in plan.phases.iter().enumerate().filter(|_| plan.phases.len() > 1).take(MOST_PHASES) {
        let name = if phase.repeats == 1 { phase.name.clone() } else { format!("{} × {}", phase.name, phase.repeats) };
        rows.push(row(&name, &|kind| kind.phase_seconds[index]));
    }
    for (index, part) in explanation.parts.iter().enumerate().filter(|part| explanation.part_seconds(part.0) > 0.0) {
        rows.push(row(part, &|kind| kind.part_seconds[index]));
    }
    let overlaps = explanation.hidden_seconds() > 0.0;
    rows.extend(overlaps.then(|| row("hidden", &|kind| kind.hidden_seconds)));
    let entries = parts.iter().map(|&(colour, name, kinds)| {
        let time = sum(kinds, &|kind| kind.seconds);
        (colour, format!("{name} {}", if time > 0.0 { share(time, plan.step_seconds) } else { "0%".to_owned() }))
    });
    table("bars", &[], rows.into_iter())
        + &legend(entries, "strong")
        + &if overlaps { note(HIDDEN) } else { String::new() }
}

pub(super) fn traffic(explanation: &Explanation) -> String {
    if explanation.collectives.is_empty() {
        return note(SILENT);
    }
    let rows = explanation.traffic().into_iter().map(|row| row.iter().map(|cell| escape(cell)).collect());
    table("words", &Explanation::TRAFFIC_HEADER, rows)
}

pub(super) fn recipes(mesh: String, Explanation { plan, .. }: &Explanation) -> String {
    if plan.recipes.is_empty() {
        return note("None to compare: recipes are priced when a model is planned, and hold while its costs do.");
    }

    let own = RecipeReport::new("this plan".to_owned(), mesh, true, plan.objective, plan.step_seconds, plan.peak_bytes);
    let slowest = plan.recipes.iter().map(|recipe| recipe.step_seconds).fold(plan.step_seconds, f64::max);
    let longest = slowest.min(LONGEST_BAR * plan.step_seconds);
    let cut = (longest < slowest).then(|| note(&format!("Bars are cut off at {LONGEST_BAR}× the plan's.")));
    let row = |(index, recipe): (usize, &RecipeReport)| {
        let (time, peak) = (format_seconds(recipe.step_seconds), format_bytes(recipe.peak_bytes));
        let length = recipe.step_seconds.min(longest) / longest;
        vec![
            escape(&recipe.name),
            bar([(if index == 0 { Colour::BLUE } else { Colour::Grey }, length, time.clone())]),
            time,
            format!("{:.2}×", recipe.step_seconds / plan.step_seconds),
            if recipe.fits { peak } else { format!("<em>{peak}, too large</em>") },
            escape(&recipe.mesh),
        ]
    };
    let rows = [&own].into_iter().chain(&plan.recipes).enumerate().map(row);
    table("bars", &["", "", "step", "vs plan", "per rank", "mesh"], rows) + &cut.unwrap_or_default()
}

pub(super) fn collectives(explanation: &Explanation) -> String {
    let (Explanation { plan, collectives, .. }, trains) = (explanation, explanation.trains());
    if collectives.is_empty() {
        return note(SILENT);
    }
    let side = |who: &str, layout: &str| format!("{}<br><code>{}</code>", escape(who), escape(layout));
    let row = |cause: &CollectiveCause| {
        let via = if cause.route.len() > 1 { note(&format!("via {}", cause.route.join(", then "))) } else { "".into() };
        let part = if trains { note(cause.part) } else { String::new() };
        let mut cells = vec![
            escape(&cause.title(trains)) + &part + &via,
            format_bytes(cause.bytes),
            seconds(cause.seconds),
            escape(&share(cause.seconds, plan.step_seconds)),
        ];
        cells.extend(trains.then(|| seconds(cause.hidden_seconds).replace(' ', "&nbsp;")));
        cells.extend([side(&cause.producer, &cause.has), side(&cause.consumer_list(), &cause.needs)]);
        cells
    };
    let mut header = vec![if trains { "in a step" } else { "in a run" }, "each, up to", "a step", "share"];
    header.extend(trains.then_some("hidden").into_iter().chain(["the producer has", "the consumer needs"]));
    let rest = more(collectives.len()).map(|more| note(&more)).unwrap_or_default();
    table("words", &header, collectives.iter().take(MOST_ROWS).map(row)) + &rest
}

pub(super) fn modules(explanation: &Explanation) -> String {
    let longest = explanation.modules.iter().map(ModuleCost::seconds).fold(0.0, f64::max);
    let row = |module: &ModuleCost| {
        let part = |colour, name: &str, time: f64| (colour, time / longest, format!("{name}: {}", seconds(time)));
        let mut cells: Vec<_> = explanation.module_cells(module).iter().map(|cell| escape(cell)).collect();
        let compute = part(Colour::BLUE, "compute", module.compute_seconds);
        cells.insert(1, bar([compute, part(Colour::RED, "collectives", module.collective_seconds)]));
        cells
    };
    let mut header = explanation.module_header().to_vec();
    header.insert(1, "");
    let rest = more(explanation.modules.len()).map(|more| note(&more)).unwrap_or_default();
    let about = "A row sums a module over its layers, without its submodules. Transients are those alive at the peak.";
    table("bars", &header, explanation.main_modules().into_iter().map(row))
        + &rest
        + &note(about)
        + &explanation.note_on_modules().map(note).unwrap_or_default()
}
