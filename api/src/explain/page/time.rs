//! Where the time goes: by kind, by module and by collective, and beside the recipes.

use shardwright_comm::{format_bytes, format_seconds};

use super::svg::{Colour, bar, escape, legend, note, table};
use crate::explain::text::{MOST_ROWS, more, seconds, share};
use crate::explain::{CollectiveCause, Explanation, KindTime, ModuleCost};
use crate::{Planned, RecipeReport};

/// So many kinds of op get a colour of their own. Collectives always do.
const NAMED_OPS: usize = 4;
const MOST_PHASES: usize = 6;

pub(super) fn kinds(Explanation { plan, time_by_kind, .. }: &Explanation) -> String {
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

    let sum = |kinds: &[&KindTime], phase: Option<usize>| -> f64 {
        kinds.iter().map(|kind| phase.map_or(kind.seconds, |phase| kind.phase_seconds[phase])).sum()
    };
    let row = |name: String, phase: Option<usize>| {
        let total: f64 = parts.iter().map(|part| sum(part.2, phase)).sum();
        let pieces = parts.iter().map(|&(colour, name, kinds)| {
            let time = sum(kinds, phase);
            (colour, time / plan.step_seconds, format!("{name}: {} ({})", seconds(time), share(time, total)))
        });
        vec![escape(&name), bar(pieces), seconds(total)]
    };
    let phases = plan.phases.iter().enumerate().filter(|_| plan.phases.len() > 1).take(MOST_PHASES);
    let phases = phases.map(|(index, phase)| match phase.repeats {
        1 => row(phase.name.clone(), Some(index)),
        repeats => row(format!("{} × {repeats}", phase.name), Some(index)),
    });
    let entries =
        parts.iter().map(|part| (part.0, format!("{} {}", part.1, share(sum(part.2, None), plan.step_seconds))));
    table("bars", &[], [row("step".to_owned(), None)].into_iter().chain(phases)) + &legend(entries, "strong")
}

pub(super) fn recipes(planned: &Planned, Explanation { plan, .. }: &Explanation) -> String {
    if plan.recipes.is_empty() {
        return note("None to compare: recipes are priced when a model is planned, and hold while its costs do.");
    }
    let own = RecipeReport {
        name: "this plan".to_owned(),
        mesh: planned.program.mesh().to_string(),
        fits: true,
        objective: plan.objective,
        step_seconds: plan.step_seconds,
        peak_bytes: plan.peak_bytes,
    };
    let longest = plan.recipes.iter().map(|recipe| recipe.step_seconds).fold(plan.step_seconds, f64::max);
    let row = |(index, recipe): (usize, &RecipeReport)| {
        let (time, peak) = (format_seconds(recipe.step_seconds), format_bytes(recipe.peak_bytes));
        vec![
            escape(&recipe.name),
            bar([(if index == 0 { Colour::BLUE } else { Colour::Grey }, recipe.step_seconds / longest, time.clone())]),
            time,
            format!("{:.2}×", recipe.step_seconds / plan.step_seconds),
            if recipe.fits { peak } else { format!("<em>{peak}, too large</em>") },
            escape(&recipe.mesh),
        ]
    };
    let rows = [&own].into_iter().chain(&plan.recipes).enumerate().map(row);
    table("bars", &["", "", "step", "vs plan", "per rank", "mesh"], rows)
}

pub(super) fn collectives(Explanation { plan, collectives, .. }: &Explanation) -> String {
    if collectives.is_empty() {
        return note("The ranks never communicate.");
    }
    let side = |who: &str, layout: &str| format!("{}<br><code>{}</code>", escape(who), escape(layout));
    let row = |cause: &CollectiveCause| {
        let via = if cause.route.len() > 1 { note(&format!("via {}", cause.route.join(", then "))) } else { "".into() };
        vec![
            escape(&cause.title()) + &via,
            format_bytes(cause.bytes),
            seconds(cause.seconds),
            escape(&share(cause.seconds, plan.step_seconds)),
            side(&cause.producer, &cause.has),
            side(&cause.consumer_list(), &cause.needs),
        ]
    };
    let header = ["in a run", "each, up to", "a step", "share", "the producer has", "the consumer needs"];
    let rest = more(collectives.len()).map(|more| note(&more)).unwrap_or_default();
    table("words", &header, collectives.iter().take(MOST_ROWS).map(row)) + &rest
}

pub(super) fn modules(explanation: &Explanation) -> String {
    let longest = explanation.modules.iter().map(ModuleCost::seconds).fold(0.0, f64::max);
    let row = |module: &ModuleCost| {
        let part = |colour, name: &str, time: f64| (colour, time / longest, format!("{name}: {}", seconds(time)));
        let mut cells: Vec<_> = module.cells(explanation.plan.step_seconds).iter().map(|cell| escape(cell)).collect();
        let compute = part(Colour::BLUE, "compute", module.compute_seconds);
        cells.insert(1, bar([compute, part(Colour::RED, "collectives", module.collective_seconds)]));
        cells
    };
    let mut header = ModuleCost::HEADER.to_vec();
    header.insert(1, "");
    let rest = more(explanation.modules.len()).map(|more| note(&more)).unwrap_or_default();
    let about = "A row sums a module over its layers, without its submodules. Transients are those alive at the peak.";
    table("bars", &header, explanation.main_modules().into_iter().map(row)) + &rest + &note(about)
}
