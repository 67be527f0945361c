//! The mesh: its ranks, the nodes that they lie on, and what each axis is used for.

use shardwright_ir::{Axis, Op};
use shardwright_planner::Planned;

use super::svg::{Colour, Svg, escape, note, table};
use crate::explain::Explanation;
use crate::explain::text::seconds;

const MOST_COLUMNS: usize = 16;
const MOST_ROWS: usize = 6;
const ROW: f64 = 25.0;

/// The positions that are drawn: all of them, or the first few, a gap and the last.
fn shown(count: usize, most: usize) -> Vec<Option<usize>> {
    if count <= most {
        return (0..count).map(Some).collect();
    }
    (0..most - 2).map(Some).chain([None, Some(count - 1)]).collect()
}

pub(super) fn section(planned: &Planned, explanation: &Explanation) -> String {
    let Planned { graph, task, plan, program, .. } = planned;
    let (mesh, cluster) = (program.mesh(), &task.cluster);
    let node_of = |rank: usize| if cluster.is_cpu() { 0 } else { mesh.device(rank) / cluster.devices_per_node() };
    let axes: Vec<Axis> = mesh.axes().collect();
    let Some((&minor, major)) = axes.split_last() else { return String::new() };

    let (rows, columns) = (shown(mesh.ranks() / minor.size(), MOST_ROWS), shown(minor.size(), MOST_COLUMNS));
    let place = |rank: usize, axes: &[Axis]| {
        let coordinates = axes.iter().map(|&axis| format!("{} {}", mesh.name(axis), mesh.coordinate(rank, axis)));
        coordinates.collect::<Vec<_>>().join(", ")
    };
    let left = 6.5 * place(mesh.ranks() - 1, major).len() as f64 + if major.is_empty() { 0.0 } else { 8.0 };
    let pitch = 10.0 + 7.0 * (mesh.ranks() - 1).to_string().len().max(3) as f64;
    let mut svg = Svg::default();
    svg.text("faint", (left, 7.0), &format!("{} →", mesh.name(minor)));
    for (line, row) in rows.iter().enumerate() {
        let y = 18.0 + line as f64 * ROW;
        row.inspect(|row| svg.text("faint end", (left - 6.0, y + 11.0), &place(row * minor.size(), major)));
        for (index, column) in columns.iter().enumerate() {
            let x = left + index as f64 * pitch;
            let rank = row.zip(*column).map(|(row, column)| row * minor.size() + column);
            if let Some(rank) = rank {
                let tip = format!("rank {rank}: {}; node {}", place(rank, &axes), node_of(rank));
                svg.rect("pale round", Colour::nth(node_of(rank) % 8), [x, y, pitch - 3.0, ROW - 3.0], &tip);
            }
            svg.text(
                "small middle",
                (x + pitch / 2.0 - 1.5, y + 11.0),
                &rank.map_or("…".to_owned(), |rank| rank.to_string()),
            );
        }
    }
    let drawing = svg.finish(left + columns.len() as f64 * pitch, 18.0 + rows.len() as f64 * ROW);

    let row = |&axis: &Axis| {
        let mut nodes: Vec<usize> = mesh.group(0, &[axis]).into_iter().map(node_of).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let spans = if nodes.len() > 1 { format!("{} nodes", nodes.len()) } else { "one node".to_owned() };
        let splits = |kind: fn(&Op) -> bool| {
            let mut values = graph.values().filter(|&value| kind(graph.node(value).op()));
            values.any(|value| plan.node(value).stored().is_split_on(axis))
        };
        let split = [
            ("weights", splits(|op| *op == Op::Parameter)),
            ("KV cache", splits(|op| *op == Op::State)),
            ("activations", splits(|op| !op.is_source())),
        ];
        let split: Vec<&str> = split.iter().filter(|kind| kind.1).map(|kind| kind.0).collect();
        let over_it = |name: &String| mesh.axis(name).is_ok_and(|other| other.whole() == axis);
        let causes = explanation.collectives.iter().filter(|cause| cause.axes.iter().any(over_it));
        let split = if split.is_empty() { "nothing".to_owned() } else { split.join(", ") };
        let time = seconds(causes.map(|cause| cause.seconds).sum());
        vec![escape(&format!("{}={}", mesh.name(axis), axis.size())), spans, split, time]
    };
    let header = [
        "axis",
        "a group spans",
        "splits",
        if explanation.hidden_seconds() > 0.0 { "exposed collectives" } else { "collectives over it" },
    ];
    let whose = if plan.pipelining.is_some() { "The first stage's ranks" } else { "Ranks" };
    drawing
        + &note(&format!("{whose}, coloured by the node that they are on."))
        + &table("words", &header, axes.iter().map(row))
}
