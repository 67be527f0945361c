//! A pipeline's schedule as a timeline, with the memory of each stage.

use shardwright_comm::format_seconds;
use shardwright_passes::stages::{Task, Timeline, Work};
use shardwright_planner::Planned;

use super::svg::{Colour, Svg, escape, legend, note, table};
use crate::explain::stages;

const LEFT: f64 = 56.0;
const WIDTH: f64 = 1000.0;
/// The slices of all rows together, so that the page does not grow with the stages. A row has at most one for each pixel.
const MOST_SLICES: usize = 4000;
/// The height of all rows together, and the most that one has.
const HEIGHT: f64 = 360.0;
const ROW: f64 = 22.0;

const WORKS: [(Work, Colour, &str); 4] = [
    (Work::Forward, Colour::BLUE, "forward"),
    (Work::Backward, Colour::TEAL, "backward"),
    (Work::WeightGradients, Colour::AMBER, "weights' gradients"),
    (Work::Update, Colour::VIOLET, "update"),
];

pub(super) fn section(planned: &Planned, timeline: &Timeline) -> String {
    let count = timeline.stages.len();
    let slices = (MOST_SLICES / count).clamp(1, WIDTH as usize);
    let pitch = ROW.min(HEIGHT / count as f64);
    let mut svg = Svg::default();
    let mut shown = Vec::new();
    for stage in 0..count {
        let top = stage as f64 * pitch;
        if stage.is_multiple_of((ROW / 2.0 / pitch).ceil() as usize) {
            svg.text("faint end", (LEFT - 6.0, top + pitch / 2.0), &format!("stage {stage}"));
        }
        let mut left = LEFT;
        for run in stages::slices(planned, timeline, stage, &(0.0..timeline.seconds()), slices).chunk_by(|a, b| a == b)
        {
            let width = WIDTH * run.len() as f64 / slices as f64;
            if let Some(task) = run[0] {
                let (_, colour, name) = WORKS[task.work as usize];
                let class = if task.micro_batch.is_multiple_of(2) { "strong" } else { "pale" };
                svg.rect(class, colour, [left, top, width, pitch * 0.85], &tip(name, task));
                shown.push(task.work);
            }
            left += width;
        }
    }
    let bottom = count as f64 * pitch + 8.0;
    svg.text("faint", (LEFT, bottom), "0");
    svg.text("faint end", (LEFT + WIDTH, bottom), &format_seconds(timeline.seconds()));
    let entries =
        WORKS.iter().filter(|(work, ..)| shown.contains(work)).map(|&(_, colour, name)| (colour, name.to_owned()));
    let (header, rows) = stages::table(planned, timeline);
    let rows = rows.into_iter().map(|cells| cells.iter().map(|cell| escape(cell)).collect());
    svg.finish(LEFT + WIDTH + 4.0, bottom + 10.0)
        + &legend(entries, "strong")
        + &note("Every other micro-batch is pale. In the gaps, a stage waits for another.")
        + &table("", &header, rows)
}

fn tip(name: &str, task: Task) -> String {
    match task.work {
        Work::Update => name.to_owned(),
        _ => format!("{name}: chunk {}, micro-batch {}", task.chunk, task.micro_batch),
    }
}
