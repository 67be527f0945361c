//! Memory over a run, and what more or less of it would do to the step.

use shardwright_base::Error;
use shardwright_comm::{format_bytes, format_seconds};
use shardwright_planner::Planned;

use super::plot::{self, BOTTOM, LEFT, RIGHT, Scale, TOP, Unit};
use super::svg::{Colour, bar, clip, escape, legend, note, table};
use crate::explain::curve::{Point, point_of, time_memory_curve};
use crate::explain::holdings::{Bytes, FIRST_TRANSIENT, KINDS, Kind};
use crate::explain::ledger::{Ledger, PARTS, part_of};
use crate::explain::names::{layer_path, or_root};
use crate::explain::{Explanation, KindMemory};

/// The timeline is cut into so many slices, and each shows its fullest moment, so that no peak is lost.
const SLICES: usize = 228;
/// So many instructions around the peak are shown one by one.
const CLOSE_UP: usize = 48;
/// The timeline ends with the step, and shows at most so many micro-batches.
const MOST_MICRO_BATCHES: usize = 4;
const COLOURS: [Colour; KINDS.len()] = [
    Colour::BLUE,
    Colour::TEAL,
    Colour::TEAL,
    Colour::Grey,
    Colour::AMBER,
    Colour::Hue(26),
    Colour::Hue(145),
    Colour::VIOLET,
    Colour::RED,
];

pub(super) fn section(ledger: &Ledger<'_>, explanation: &Explanation) -> Result<String, Error> {
    let used = (0..KINDS.len()).filter(|&kind| ledger.live.iter().any(|live| live[kind] > 0));
    let entries = used.map(|kind| match ledger.live[ledger.fullest][kind] {
        0 => (COLOURS[kind], KINDS[kind].to_owned()),
        bytes => (COLOURS[kind], format!("{} {}", KINDS[kind], format_bytes(bytes))),
    });
    let gaps = explanation.memory_by_kind.iter().find(|kind| kind.kind == "gaps");
    let gaps = gaps.map(|gaps| format!(", with {} of gaps", format_bytes(gaps.bytes))).unwrap_or_default();
    Ok(format!("<div class=\"pair\"><div>{}</div><div>{}</div></div>", timeline(ledger)?, close_up(ledger))
        + &legend(entries, "strong")
        + &note(&format!("Figures are those at the peak{gaps}.")))
}

/// Under a framework, only the peak is known.
pub(super) fn at_the_peak(explanation: &Explanation) -> String {
    let row = |held: &KindMemory| {
        let colour = KINDS.iter().position(|&kind| kind == held.kind).map_or(Colour::Grey, |kind| COLOURS[kind]);
        let bytes = format_bytes(held.bytes);
        vec![
            escape(held.kind),
            bar([(colour, held.bytes as f64 / explanation.plan.peak_bytes as f64, bytes.clone())]),
            bytes,
        ]
    };
    table("bars", &[], explanation.memory_by_kind.iter().map(row))
}

/// Each moment that is shown, with its start and its end in seconds from the first.
fn moments(Planned { task, plan, program, .. }: &Planned) -> Result<Vec<(usize, f64, f64)>, Error> {
    let (mut moments, mut start) = (Vec::new(), 0.0);
    let (Some(phase), runs) = (task.phases.first(), plan.training.map_or(1, |training| training.accumulation)) else {
        return Ok(moments);
    };
    for run in runs.saturating_sub(MOST_MICRO_BATCHES)..runs {
        let clock = program.clock(&task.cluster, phase, run)?;
        let end = clock.last().copied().unwrap_or(0.0);
        for (moment, at) in clock.iter().enumerate() {
            if program.instructions().get(moment).is_none_or(|one| one.when.includes(run == 0, run + 1 == runs)) {
                moments.push((moment, start + at, start + clock.get(moment + 1).unwrap_or(&end)));
            }
        }
        start += end;
    }
    Ok(moments)
}

fn timeline(Ledger { planned, live, .. }: &Ledger<'_>) -> Result<String, Error> {
    let (memory, budget, moments) = (planned.program.memory(), planned.task.memory, moments(planned)?);
    let total = moments.last().map_or(0.0, |last| last.2).max(f64::MIN_POSITIVE);
    let slice = |time: f64| ((time / total * SLICES as f64) as usize).min(SLICES - 1);
    let mut slices = [Bytes::default(); SLICES];
    for (moment, start, end) in moments {
        for fullest in &mut slices[slice(start)..=slice(end)] {
            *fullest = std::cmp::max_by_key(*fullest, live[moment], |kinds| kinds.iter().sum::<u64>());
        }
    }

    // A budget far above the peak would flatten everything else.
    let near = budget / 2 <= memory.peak;
    let y = Scale::new(Unit::Bytes, 0.0, 1.06 * if near { budget } else { memory.peak } as f64);
    let mut svg = plot::start(Some(Scale::new(Unit::Seconds, 0.0, total)), y);
    for kind in (0..KINDS.len()).rev() {
        if slices.iter().all(|live| live[kind] == 0) {
            continue;
        }
        let x = |slice: usize| LEFT + (RIGHT - LEFT) * slice as f64 / SLICES as f64;
        let tops: Vec<f64> = slices.iter().map(|live| y.y(live[..=kind].iter().sum::<u64>() as f64)).collect();
        let mut start = 0;
        let tops = tops.chunk_by(|a, b| a == b).flat_map(|level| {
            start += level.len();
            [(x(start - level.len()), level[0]), (x(start), level[0])]
        });
        svg.line("strong", COLOURS[kind], [(LEFT, BOTTOM)].into_iter().chain(tops).chain([(RIGHT, BOTTOM)]));
    }
    let (name, limit) = if near { ("budget", budget) } else { ("allocated", memory.peak) };
    svg.line("limit", Colour::Grey, [(LEFT, y.y(limit as f64)), (RIGHT, y.y(limit as f64))]);
    svg.text("faint end", (RIGHT, y.y(limit as f64) - 9.0), &format!("{name} {}", format_bytes(limit)));
    let about = match (planned.plan.training.map(|training| training.accumulation), &planned.task.phases[..]) {
        (Some(1), _) => "Through the step: forward, backward and the update.".to_owned(),
        (Some(count @ ..=MOST_MICRO_BATCHES), _) => format!("Through the step: {count} micro-batches, and the update."),
        (Some(count), _) => format!("Through the last {MOST_MICRO_BATCHES} of {count} micro-batches, and the update."),
        (None, [first, _, ..]) => format!("Through one {}. The other phases use the same buffers.", first.name),
        (None, _) => "Through one run.".to_owned(),
    };
    Ok(plot::finish(svg) + &note(&about))
}

fn close_up(ledger @ Ledger { planned, live, fullest, .. }: &Ledger<'_>) -> String {
    let (graph, instructions, trains) =
        (&planned.graph, planned.program.instructions(), planned.plan.training.is_some());
    let path = |moment: usize| instructions.get(moment).map_or("", |one| graph.node(one.value).path());
    let name = |moment: usize| match instructions.get(moment) {
        Some(one) if trains => format!("{} in {} ({})", ledger.work(one), or_root(path(moment)), PARTS[part_of(one)]),
        Some(one) => format!("{} in {}", ledger.work(one), or_root(path(moment))),
        None => "the end of the run".to_owned(),
    };
    // What the backward pass keeps would dwarf the rest, and the timeline shows it well.
    let shown = if trains { Kind::Activations as usize } else { FIRST_TRANSIENT };
    let first = fullest.saturating_sub(CLOSE_UP / 2).min(live.len().saturating_sub(CLOSE_UP));
    let moments = first..live.len().min(first + CLOSE_UP);
    let tallest = live[moments.clone()].iter().map(|live| live[shown..].iter().sum::<u64>()).max().unwrap_or(0);
    let y = Scale::new(Unit::Bytes, 0.0, 1.06 * tallest as f64);
    let (mut svg, width) = (plot::start(None, y), (RIGHT - LEFT) / moments.len() as f64);
    let mut labelled = f64::NEG_INFINITY;
    for moment in moments {
        let (x, mut below) = (LEFT + (moment - first) as f64 * width, 0.0);
        for (kind, &bytes) in live[moment].iter().enumerate().skip(shown).filter(|kind| *kind.1 > 0) {
            let (bottom, top) = (y.y(below), y.y(below + bytes as f64));
            let tip = format!("{}: {} of {}", name(moment), format_bytes(bytes), KINDS[kind]);
            svg.rect("strong", COLOURS[kind], [x + 0.5, top, width - 1.0, bottom - top], &tip);
            below += bytes as f64;
        }
        let layer =
            layer_path(path(moment)).filter(|&layer| moment == 0 || layer_path(path(moment - 1)) != Some(layer));
        if let Some(layer) = layer.filter(|_| x > labelled + 120.0 && x < RIGHT - 90.0) {
            svg.line("axis", Colour::Grey, [(x, BOTTOM), (x, BOTTOM + 18.0)]);
            svg.text("faint", (x + 4.0, BOTTOM + 13.0), &clip(layer, 20));
            labelled = x;
        }
    }
    let what = if trains { "What lies above the kept activations" } else { "Transients alone" };
    plot::finish(svg) + &note(&format!("{what}, a bar an instruction, around the peak: {}.", name(*fullest)))
}

pub(super) fn curve(planned: &Planned) -> Result<String, Error> {
    let (points, own, budget) = (time_memory_curve(planned)?, point_of(planned), planned.task.memory);
    let (smallest, fastest) = (points[0], points[points.len() - 1]);
    let most = fastest.bytes.max(own.bytes);
    let near = budget / 2 <= most;
    let (low, high) = (smallest.bytes as f64, if near { most.max(budget) } else { most } as f64);
    let margin = (0.08 * (high - low)).max(0.02 * high);
    let x = Scale::fitting(Unit::Bytes, (low - margin).max(0.85 * low), high + margin);
    // The smallest training plans are so slow that they would flatten all those worth having.
    let slow = |point: &Point| planned.plan.training.is_some() && point.seconds > 2.0 * own.seconds;
    let (above, drawn) = points.split_at(points.partition_point(slow));
    let slowest = drawn.iter().map(|point| point.seconds).fold(own.seconds, f64::max);
    let y = Scale::fitting(Unit::Seconds, 0.9 * fastest.seconds, 1.1 * slowest);
    let at = |point: Point| (x.x(point.bytes as f64), y.y(point.seconds));

    let mut svg = plot::start(Some(x), y);
    svg.rect("pale shade", Colour::Grey, [LEFT, TOP, at(smallest).0 - LEFT, BOTTOM - TOP], "no plan was found");
    if near {
        let at = x.x(budget as f64);
        svg.line("limit", Colour::Grey, [(at, TOP), (at, BOTTOM)]);
        svg.text("faint middle", (at, TOP - 8.0), "budget");
    }
    // Stairs, since a budget between two points is only known to allow the smaller plan.
    let entry = drawn.first().filter(|_| !above.is_empty()).map(|&first| (at(first).0, TOP));
    let stairs = drawn.windows(2).flat_map(|pair| [at(pair[0]), (at(pair[1]).0, at(pair[0]).1)]);
    svg.line("curve", Colour::BLUE, entry.into_iter().chain(stairs).chain([at(fastest), (RIGHT, at(fastest).1)]));
    let tip = |point: Point| format!("{} in {}", format_seconds(point.seconds), format_bytes(point.bytes));
    drawn.iter().for_each(|&point| svg.dot("strong", Colour::BLUE, at(point), &tip(point)));
    svg.dot("strong ring", Colour::AMBER, at(own), &format!("this plan: {}", tip(own)));
    let (anchor, shift) = if at(own).0 > RIGHT - 70.0 { ("end", -8.0) } else { ("", 8.0) };
    svg.text(&format!("halo {anchor}"), (at(own).0 + shift, at(own).1 - 12.0), "this plan");

    let held = match planned.plan.training.map(|training| training.accumulation) {
        Some(1) => " with one micro-batch".to_owned(),
        Some(count) => format!(" with {count} micro-batches"),
        None => String::new(),
    };
    let range = match points.len() {
        1 => format!("The fastest plan found on this mesh{held} is also the smallest: {}.", tip(fastest)),
        _ => format!("Searched again on this mesh{held}, from {} to {}.", tip(smallest), tip(fastest)),
    };
    let off = if above.is_empty() { "" } else { " The smallest plans lie above the chart." };
    Ok(plot::finish(svg) + &note(&range) + &note(&format!("No plan was found for a budget in the grey band.{off}")))
}
