//! Memory over a run, and what more or less of it would do to the step.

use shardwright_comm::{format_bytes, format_seconds};

use super::plot::{self, BOTTOM, LEFT, RIGHT, Scale, TOP, Unit};
use super::svg::{Colour, clip, legend, note};
use crate::explain::Explanation;
use crate::explain::curve::Point;
use crate::explain::ledger::{Ledger, TRANSIENTS, work};
use crate::explain::names::{layer_path, or_root};
use crate::{Error, Planned};

/// The timeline is cut into so many slices, and each shows its fullest moment, so that no peak is lost.
const SLICES: usize = 228;
/// So many instructions around the peak are shown one by one.
const CLOSE_UP: usize = 48;
const KINDS: [&str; 5] = ["weights", "KV cache", TRANSIENTS[0], TRANSIENTS[1], TRANSIENTS[2]];
const COLOURS: [Colour; 5] = [Colour::BLUE, Colour::TEAL, Colour::AMBER, Colour::VIOLET, Colour::RED];

pub(super) fn section(ledger: &Ledger<'_>, explanation: &Explanation) -> String {
    let entries = explanation.memory_by_kind.iter().filter_map(|kind| {
        let colour = COLOURS[KINDS.iter().position(|&name| name == kind.kind)?];
        Some((colour, format!("{} {} at the peak", kind.kind, format_bytes(kind.bytes))))
    });
    let is_listed = |name: &str| explanation.memory_by_kind.iter().any(|kind| kind.kind == name);
    let off_peak = (0..3).filter(|&k| !is_listed(TRANSIENTS[k]) && ledger.live.iter().any(|live| live[k] > 0));
    let entries = entries.chain(off_peak.map(|kind| (COLOURS[2 + kind], TRANSIENTS[kind].to_owned())));
    format!("<div class=\"pair\"><div>{}</div><div>{}</div></div>", timeline(ledger), close_up(ledger))
        + &legend(entries, "strong")
}

fn timeline(Ledger { planned, seconds, live, .. }: &Ledger<'_>) -> String {
    let (memory, budget) = (planned.program.memory(), planned.subject.memory);
    let run = seconds.first().map_or(&[][..], Vec::as_slice);
    let total = run.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let slice = |time: f64| ((time / total * SLICES as f64) as usize).min(SLICES - 1);
    let (mut slices, mut now) = ([[0; 3]; SLICES], 0.0);
    for (live, seconds) in live.iter().zip(run.iter().chain([&0.0])) {
        for fullest in &mut slices[slice(now)..=slice(now + seconds)] {
            *fullest = std::cmp::max_by_key(*fullest, *live, |kinds| kinds.iter().sum::<u64>());
        }
        now += seconds;
    }

    // A budget far above the peak would flatten everything else.
    let near = budget / 2 <= memory.peak;
    let y = Scale::new(Unit::Bytes, 0.0, 1.06 * if near { budget } else { memory.peak } as f64);
    let mut svg = plot::start(Some(Scale::new(Unit::Seconds, 0.0, total)), y);
    for kind in (0..KINDS.len()).rev() {
        let parts = |live: &[u64; 3]| [memory.parameters, memory.cache, live[0], live[1], live[2]];
        if slices.iter().all(|live| parts(live)[kind] == 0) {
            continue;
        }
        let x = |slice: usize| LEFT + (RIGHT - LEFT) * slice as f64 / SLICES as f64;
        let tops = slices.iter().enumerate().flat_map(|(slice, live)| {
            let top = y.y(parts(live)[..=kind].iter().sum::<u64>() as f64);
            [(x(slice), top), (x(slice + 1), top)]
        });
        svg.line("strong", COLOURS[kind], [(LEFT, BOTTOM)].into_iter().chain(tops).chain([(RIGHT, BOTTOM)]));
    }
    let (name, limit) = if near { ("budget", budget) } else { ("allocated", memory.peak) };
    svg.line("limit", Colour::Grey, [(LEFT, y.y(limit as f64)), (RIGHT, y.y(limit as f64))]);
    svg.text("faint end", (RIGHT, y.y(limit as f64) - 9.0), &format!("{name} {}", format_bytes(limit)));
    let about = match &planned.subject.phases[..] {
        [first, _, ..] => format!("Through one {}. The other phases use the same buffers.", first.name),
        _ => "Through one run.".to_owned(),
    };
    plot::finish(svg) + &note(&about)
}

fn close_up(Ledger { planned, live, fullest, .. }: &Ledger<'_>) -> String {
    let (graph, instructions) = (&planned.graph, planned.program.instructions());
    let path = |moment: usize| instructions.get(moment).map_or("", |one| graph.node(one.value).path());
    let name = |moment: usize| match instructions.get(moment) {
        Some(instruction) => format!("{} in {}", work(instruction), or_root(path(moment))),
        None => "the end of the run".to_owned(),
    };
    let first = fullest.saturating_sub(CLOSE_UP / 2).min(live.len().saturating_sub(CLOSE_UP));
    let moments = first..live.len().min(first + CLOSE_UP);
    let y = Scale::new(Unit::Bytes, 0.0, 1.06 * live[*fullest].iter().sum::<u64>() as f64);
    let (mut svg, width) = (plot::start(None, y), (RIGHT - LEFT) / moments.len() as f64);
    let mut labelled = f64::NEG_INFINITY;
    for moment in moments {
        let (x, mut below) = (LEFT + (moment - first) as f64 * width, 0.0);
        for (kind, &bytes) in live[moment].iter().enumerate().filter(|kind| *kind.1 > 0) {
            let (bottom, top) = (y.y(below), y.y(below + bytes as f64));
            let tip = format!("{}: {} of {}", name(moment), format_bytes(bytes), TRANSIENTS[kind]);
            svg.rect("strong", COLOURS[2 + kind], [x + 0.5, top, width - 1.0, bottom - top], &tip);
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
    plot::finish(svg) + &note(&format!("Transients alone, a bar an instruction, around the peak: {}.", name(*fullest)))
}

pub(super) fn curve(planned: &Planned) -> Result<String, Error> {
    let (points, own, budget) = (planned.curve()?, planned.point(), planned.subject.memory);
    let (smallest, fastest) = (points[0], points[points.len() - 1]);
    let most = fastest.bytes.max(own.bytes);
    let near = budget / 2 <= most;
    let (low, high) = (smallest.bytes as f64, if near { most.max(budget) } else { most } as f64);
    let margin = (0.08 * (high - low)).max(0.02 * high);
    let x = Scale::fitting(Unit::Bytes, (low - margin).max(0.85 * low), high + margin);
    let y = Scale::fitting(Unit::Seconds, 0.9 * fastest.seconds, 1.1 * smallest.seconds.max(own.seconds));
    let at = |point: Point| (x.x(point.bytes as f64), y.y(point.seconds));

    let mut svg = plot::start(Some(x), y);
    svg.rect("pale shade", Colour::Grey, [LEFT, TOP, at(smallest).0 - LEFT, BOTTOM - TOP], "no plan was found");
    if near {
        let at = x.x(budget as f64);
        svg.line("limit", Colour::Grey, [(at, TOP), (at, BOTTOM)]);
        svg.text("faint middle", (at, TOP - 8.0), "budget");
    }
    // Stairs, since a budget between two points is only known to allow the smaller plan.
    let stairs = points.windows(2).flat_map(|pair| [at(pair[0]), (at(pair[1]).0, at(pair[0]).1)]);
    svg.line("curve", Colour::BLUE, stairs.chain([at(fastest), (RIGHT, at(fastest).1)]));
    let tip = |point: Point| format!("{} in {}", format_seconds(point.seconds), format_bytes(point.bytes));
    points.iter().for_each(|&point| svg.dot("strong", Colour::BLUE, at(point), &tip(point)));
    svg.dot("strong ring", Colour::AMBER, at(own), &format!("this plan: {}", tip(own)));
    let (anchor, shift) = if at(own).0 > RIGHT - 70.0 { ("end", -8.0) } else { ("", 8.0) };
    svg.text(&format!("halo {anchor}"), (at(own).0 + shift, at(own).1 - 12.0), "this plan");

    let range = match points.len() {
        1 => format!("The fastest plan found on this mesh is also the smallest: {}.", tip(fastest)),
        _ => format!("Searched again on this mesh, from {} to {}.", tip(smallest), tip(fastest)),
    };
    Ok(plot::finish(svg) + &note(&range) + &note("No plan was found for a budget in the grey band."))
}
