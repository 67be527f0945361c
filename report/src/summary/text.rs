//! A plan as one screen of text.

use shardwright_comm::{format_bytes, format_seconds};
use shardwright_ir::{Layout, Mesh, Op, TensorType};
use shardwright_planner::{Planned, RecipeReport, memory_breakdown};
use shardwright_targets::torch::Calls;

use super::Report;
use super::training::{collective_rows, zero_text};
use shardwright_planner::fold::{Folded, fold};

/// The most rows of weights, and of collectives, that are listed.
const MOST_ROWS: usize = 24;
/// The most ops that are named in a line.
const MOST_NAMES: usize = 3;

pub(super) fn screen(planned: &Planned, report: &Report, calls: Option<&Calls>) -> String {
    let Planned { task, program, result, .. } = planned;
    let mut text = format!("{}: {} parameters", report.model, count(report.parameters));
    text += &format!(" on {}, mesh {}\n", report.cluster, program.mesh());
    text.extend(task.sizes().map(|sizes| format!("{sizes}\n")));
    text += &hints(report);
    text += &format!("\n{}\n{}", tensors(planned), collectives(planned, calls));
    if let ops @ [_, ..] = &report.unsplittable[..] {
        let more = if ops.len() > MOST_NAMES { format!(" and {} more", ops.len() - MOST_NAMES) } else { String::new() };
        let listed = ops[..ops.len().min(MOST_NAMES)].join(", ");
        text += &format!("\nreplicated, with no way to split: {listed}{more}\n");
    }
    text.extend(report.training.as_ref().map(|training| format!("\nrecompute  {}", training.recompute_text())));

    let budget = format_bytes(task.memory);
    text += &format!("\nper rank   {} (of {budget})\n", memory_breakdown(&program.memory()));
    let phase = |phase: &super::PhaseReport| match phase.repeats {
        1 => format!("{} {}", phase.name, format_seconds(phase.seconds)),
        repeats => format!("{} {repeats} x {}", phase.name, format_seconds(phase.seconds)),
    };
    let phases: Vec<String> = report.phases.iter().map(phase).collect();
    let phases = if phases.len() > 1 { format!(": {}", phases.join(", ")) } else { String::new() };
    let rate = task.workload.training().map(|workload| {
        let tokens = workload.batch as f64 * workload.seq as f64 / report.step_seconds;
        let waiting = report.phases[0].collective_seconds / report.phases[0].seconds;
        format!(": {} tokens a second, {:.0}% of it in collectives", count(tokens.round() as u64), 100.0 * waiting)
    });
    text += &format!("predicted  {} a step{}\n", format_seconds(report.step_seconds), rate.unwrap_or(phases));
    let gap = 100.0 * (report.objective / report.lower_bound - 1.0);
    let quality = match gap {
        f64::INFINITY => "no bound is known".to_owned(),
        50.0.. => format!("at most {:.1}x the optimum", (10.0 + gap / 10.0).ceil() / 10.0),
        gap if gap > 0.0 => format!("within {:.2}% of optimal", (gap * 100.0).ceil() / 100.0),
        _ => "optimal".to_owned(),
    };
    let under = match (&result.recipe, report.hints.is_empty()) {
        (Some(recipe), true) => format!(" under the recipe {recipe}"),
        (Some(recipe), false) => format!(" under the recipe {recipe} and the hints"),
        (None, false) => " under the hints".to_owned(),
        (None, true) => String::new(),
    };
    let stopped = if report.timed_out { "; stopped at the time limit" } else { "" };
    text += &format!("search     {quality}{under}{stopped}");
    if let Some(target) = &report.target {
        let cost = match target.native_step_seconds.map(|native| (native, report.step_seconds / native)) {
            Some((_, ..1.005)) => ", whose limits cost nothing here".to_owned(),
            Some((native, ratio)) => {
                format!(", whose limits cost {ratio:.2}x: a native plan takes {}", format_seconds(native))
            }
            None => String::new(),
        };
        text += &format!("\ntarget     {}{cost}", target.name);
    }

    if program.mesh().ranks() > 1 && !report.recipes.is_empty() {
        let row = |recipe: &RecipeReport| {
            let ratio = format!("{:.2}x", recipe.step_seconds / report.step_seconds);
            let peak = format_bytes(recipe.peak_bytes) + if recipe.fits { "" } else { ", does not fit" };
            vec![recipe.name.clone(), recipe.mesh.clone(), format_seconds(recipe.step_seconds), ratio, peak]
        };
        let rows = table(&["recipe", "mesh", "step", "vs plan", "per rank"], report.recipes.iter().map(row).collect());
        text += &format!("\n\n{}", rows.trim_end());
    }
    text
}

/// The hints by number, and then their notes. Every note is shown, since each says that a hint does less than it reads.
fn hints(report: &Report) -> String {
    if report.hints.is_empty() {
        return String::new();
    }
    let numbered = || (1usize..).zip(&report.hints);
    let rows =
        numbered().map(|(number, hint)| vec![number.to_string(), hint.hint.clone(), hint.matches.len().to_string()]);
    let notes =
        numbered().flat_map(|(number, hint)| hint.notes.iter().map(move |note| format!("hint {number} {note}\n")));
    format!("\n{}{}", table(&["#", "hint", "matches"], rows.collect()), notes.collect::<String>())
}

fn tensors(Planned { graph, plan, program, .. }: &Planned) -> String {
    let mesh = program.mesh();
    let persistent = graph.values().filter(|&value| matches!(graph.node(value).op(), Op::Parameter | Op::State));
    let rows = persistent.map(|value| {
        let (node, own) = (graph.node(value), &plan.stages[0].nodes[value.index()]);
        let tied = *node.op() == Op::Parameter && graph.users(value).count() > 1;
        let zero = plan.training.map(|_| zero_text(own, mesh));
        (node.path(), (own.stored(), node.ty().shape(&[]), tied, node.ty().dtype(), zero))
    });
    let folded = fold(rows, graph.values().map(|value| graph.node(value).path()));
    let rows = folded.into_iter().filter_map(|folded| {
        let (layout, shape, tied, dtype, zero) = folded.row;
        let ty = TensorType::new(dtype, shape).ok()?;
        let name = folded.path + if tied { " (tied)" } else { "" };
        let bytes = format_bytes(layout.local_bytes(&ty, &[]) * folded.count as u64);
        Some([name, layout.text(&ty, mesh), shards(layout, &ty, mesh), bytes].into_iter().chain(zero).collect())
    });
    let header = ["tensor", "layout", "shards", "per rank", "ZeRO"];
    table(&header[..if plan.training.is_some() { 5 } else { 4 }], rows.collect())
}

/// The local shape. An uneven dim shows each share, as in `384+192 x 576`, or the largest if there are many.
fn shards(layout: &Layout, ty: &TensorType, mesh: &Mesh) -> String {
    let largest = layout.local_shape(ty, &[]);
    let dim = |dim: usize| {
        let axes: Vec<_> = layout.splits().iter().filter(|split| split.dim == dim).map(|split| split.axis).collect();
        let parts: usize = axes.iter().map(|axis| axis.size()).product();
        let share = |rank: usize| layout.shard(ty, mesh, rank).shape()[dim].to_string();
        match parts {
            _ if largest[dim] * parts == ty.sizes()[dim].bound() => largest[dim].to_string(),
            ..=4 => mesh.group(0, &axes).into_iter().map(share).collect::<Vec<_>>().join("+"),
            _ => format!("<={}", largest[dim]),
        }
    };
    (0..ty.dims()).map(dim).collect::<Vec<_>>().join(" x ")
}

fn collectives(Planned { graph, plan, program, .. }: &Planned, calls: Option<&Calls>) -> String {
    let micro_batches = plan.training.map(|training| training.accumulation);
    if let Some(rows) = calls.map(|calls| calls.rows(program.mesh(), micro_batches.unwrap_or(1))) {
        let title = if micro_batches.is_some() { "collectives in a step" } else { "collectives in a run" };
        return if rows.is_empty() {
            "no collectives\n".into()
        } else {
            table(&[title, "over", "of", "at most"], rows)
        };
    }
    if program.training().is_some() {
        return table(&["collectives in a step", "over", "of", "at most"], collective_rows(graph, program));
    }
    let rows = program.instructions().iter().filter_map(|instruction| {
        let (kind, hop, node) = (instruction.collective()?, program.hop(instruction)?, graph.node(instruction.value));
        let axes: Vec<String> = hop.axes.iter().map(|&axis| program.mesh().name(axis)).collect();
        Some((node.path(), (kind, axes.join(", "), node.op().to_string(), hop.bytes(&[]))))
    });
    let row = |folded: Folded<(_, String, String, u64)>| {
        let (kind, axes, op, bytes) = folded.row;
        let value = if folded.path.is_empty() { op } else { format!("{} ({op})", folded.path) };
        vec![format!("{} x {kind}", folded.count), axes, value, format_bytes(bytes)]
    };
    let rows: Vec<_> = fold(rows, graph.values().map(|value| graph.node(value).path())).into_iter().map(row).collect();
    if rows.is_empty() {
        "no collectives\n".into()
    } else {
        table(&["collectives in a run", "over", "of", "at most"], rows)
    }
}

fn table(header: &[&str], mut rows: Vec<Vec<String>>) -> String {
    let hidden = rows.len().saturating_sub(MOST_ROWS);
    rows.truncate(MOST_ROWS);
    let more = (hidden > 0).then(|| format!("and {hidden} more rows; the plan file has them all\n"));
    columns(header, rows) + &more.unwrap_or_default()
}

/// Rows under a header, in aligned columns.
pub(crate) fn columns(header: &[&str], mut rows: Vec<Vec<String>>) -> String {
    rows.insert(0, header.iter().map(ToString::to_string).collect());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

fn count(count: u64) -> String {
    let unit = [(1e12, "T"), (1e9, "B"), (1e6, "M")].into_iter().find(|unit| count as f64 >= unit.0);
    unit.map_or(count.to_string(), |(scale, name)| format!("{:.1}{name}", count as f64 / scale))
}
