//! A plan as one screen of text.

use shardwright_comm::{format_bytes, format_seconds};
use shardwright_ir::{Layout, Mesh, Op, Split, TensorType};
use shardwright_planner::fold::{Folded, fold};
use shardwright_planner::{Planned, RecipeReport};
use shardwright_search::Parallelism;
use shardwright_targets::torch::Calls;

use super::Report;
use super::answer::{Line, answer};
use super::training::{collective_rows, zero_text};

/// The most rows of weights, and of collectives, that are listed.
const MOST_ROWS: usize = 24;
/// The most ops that are named in a line.
const MOST_NAMES: usize = 3;

/// The table of tensors, and that of collectives.
pub(super) fn tables(planned: &Planned, calls: Option<&Calls>) -> String {
    format!("{}\n{}", tensors(planned), collectives(planned, calls))
}

pub(super) fn screen(planned: &Planned, report: &Report, parallelism: &Parallelism, tables: &str) -> String {
    let Planned { task, program, .. } = planned;
    let mut text = format!("{}: {} parameters", report.model, count(report.parameters));
    text += &format!(" on {}, mesh {}\n", report.cluster, mesh_text(planned));
    text.extend(task.sizes().map(|sizes| format!("{sizes}\n")));
    text += "\n";
    text += &labelled(&answer(planned, report, parallelism));
    if program.ranks() > 1 && !report.recipes.is_empty() {
        text += &format!("\n{}", recipes(report));
    }
    text += &hints(report);
    text += &format!("\n{tables}");
    if let ops @ [_, ..] = &report.unsplittable[..] {
        let more = if ops.len() > MOST_NAMES { format!(" and {} more", ops.len() - MOST_NAMES) } else { String::new() };
        let listed = ops[..ops.len().min(MOST_NAMES)].join(", ");
        text += &format!("\nreplicated, with no way to split: {listed}{more}\n");
    }
    text.trim_end().to_owned()
}

pub(crate) fn labelled(lines: &[Line]) -> String {
    lines.iter().map(|(label, line)| format!("{label:<11}{line}\n")).collect()
}

/// The mesh as `--mesh` takes it, with the stages as its first axis.
pub(crate) fn mesh_text(Planned { plan, .. }: &Planned) -> String {
    match plan.pipeline_stages() {
        1 => plan.mesh().to_string(),
        stages if plan.mesh().ranks() == 1 => format!("pp={stages}"),
        stages => format!("pp={stages},{}", plan.mesh()),
    }
}

pub(crate) fn recipes(report: &Report) -> String {
    let row = |recipe: &RecipeReport| {
        let ratio = format!("{:.2}x", recipe.step_seconds / report.step_seconds);
        let peak = format_bytes(recipe.peak_bytes) + if recipe.fits { "" } else { ", does not fit" };
        vec![recipe.name.clone(), recipe.mesh.clone(), format_seconds(recipe.step_seconds), ratio, peak]
    };
    table(&["recipe", "mesh", "step", "vs plan", "per rank"], report.recipes.iter().map(row).collect())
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
        let (node, own) = (graph.node(value), plan.node(value));
        let tied = *node.op() == Op::Parameter && graph.users(value).count() > 1;
        let zero = plan.training.map(|_| zero_text(own, mesh));
        (node.path(), (own.stored(), node.ty().shape(&[]), tied, node.ty().dtype(), node.ty().quantization(), zero))
    });
    let folded = fold(rows, graph.values().map(|value| graph.node(value).path()));
    let rows = folded.into_iter().filter_map(|folded| {
        let (layout, shape, tied, dtype, stored, zero) = folded.row;
        let ty = TensorType::new(dtype, shape).ok()?.quantized(stored);
        let name = folded.path + if tied { " (tied)" } else { "" };
        let bytes = format_bytes(layout.local_bytes(&ty, &[]) * folded.count as u64);
        Some([name, split_in_words(layout, mesh), shards(layout, &ty, mesh), bytes].into_iter().chain(zero).collect())
    });
    let bytes = if plan.pipelining.is_some() { "over all stages" } else { "per rank" };
    let header = ["tensor", "split", "shard", bytes, "ZeRO"];
    table(&header[..if plan.training.is_some() { 5 } else { 4 }], rows.collect())
}

/// `whole`, or each dim that is split with its axes, major first: `dim 0 over dp, tp`.
fn split_in_words(layout: &Layout, mesh: &Mesh) -> String {
    let of_dim = |splits: &[Split]| {
        let axes: Vec<String> = splits.iter().map(|split| mesh.name(split.axis)).collect();
        format!("dim {} over {}", splits[0].dim, axes.join(", "))
    };
    let dims: Vec<String> = layout.splits().chunk_by(|a, b| a.dim == b.dim).map(of_dim).collect();
    if dims.is_empty() { "whole".to_owned() } else { dims.join("; ") }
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
            table(&[title, "over", "carrying", "largest"], rows)
        };
    }
    if program.training().is_some() {
        let rows = collective_rows(graph, program);
        return if rows.is_empty() {
            "no collectives\n".into()
        } else {
            table(&["collectives in a step", "over", "carrying", "largest"], rows)
        };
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
        table(&["collectives in a run", "over", "carrying", "largest"], rows)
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

pub(crate) fn count(count: u64) -> String {
    let unit = [(1e12, "T"), (1e9, "B"), (1e6, "M")].into_iter().find(|unit| count as f64 >= unit.0);
    unit.map_or(count.to_string(), |(scale, name)| format!("{:.1}{name}", count as f64 / scale))
}
