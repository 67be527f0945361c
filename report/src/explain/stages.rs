//! A pipeline's stages side by side, and its schedule as a timeline.

use std::ops::Range;

use shardwright_base::Error;
use shardwright_comm::{format_bytes, format_seconds};
use shardwright_passes::stages::{Task, Timeline, Work};
use shardwright_planner::Planned;

use super::text::share;
use crate::summary::columns;
use crate::summary::stages::{stages, timeline};

/// The characters of a stage's row in the timeline.
const WIDTH: usize = 100;
/// Where a step has too many passes for that, so many of them show its end, and the others its start.
const WIDTH_OF_THE_END: usize = 30;

/// The header of a table with a row for each stage, and those rows.
pub(crate) fn table(planned: &Planned, timeline: &Timeline) -> (Vec<&'static str>, Vec<Vec<String>>) {
    let program = &planned.program;
    let timetable = program.stages().map(|stages| &stages.timetable).filter(|_| planned.plan.training.is_some());
    let mut header = vec!["stage", "ranks", "layers", "busy", "peak", "weights", "activations"];
    header.extend(timetable.map(|_| "micro-batches in flight"));
    let ranks = program.mesh().ranks();
    let row = |(stage, report): (usize, &crate::StageReport)| {
        let memory = program.memory_of(stage);
        let first = stage * ranks;
        let own = if ranks == 1 { first.to_string() } else { format!("{first}-{}", first + ranks - 1) };
        let working: f64 = timeline.stages[stage].iter().map(|task| task.end - task.start).sum();
        let mut cells = vec![stage.to_string(), own, report.layers.to_string(), share(working, timeline.seconds())];
        cells.extend([memory.peak, memory.parameters, memory.arena].map(format_bytes));
        cells.extend(
            timetable.map(|timetable| format!("{}", (100.0 * timetable.shape.in_flight(stage)).round() / 100.0)),
        );
        cells
    };
    (header, stages(planned).iter().enumerate().map(row).collect())
}

fn tasks_of(planned: &Planned, stage: usize) -> &[Task] {
    planned.program.stages().map_or(&[], |stages| &stages.timetable.tasks[stage])
}

/// The task that a stage runs at the middle of each of so many slices of some seconds of the step.
pub(crate) fn slices(
    planned: &Planned,
    timeline: &Timeline,
    stage: usize,
    seconds: &Range<f64>,
    count: usize,
) -> Vec<Option<Task>> {
    let tasks = tasks_of(planned, stage);
    let timed = &timeline.stages[stage];
    let at = |slice: usize| {
        let time = seconds.start + (seconds.end - seconds.start) * (slice as f64 + 0.5) / count as f64;
        let next = timed.partition_point(|task| task.end <= time);
        (timed.get(next)?.start <= time).then(|| tasks[next])
    };
    (0..count).map(at).collect()
}

/// The mean seconds of the shortest kind of pass, over all stages. With no more to a character, few passes are skipped.
fn seconds_of_a_short_pass(planned: &Planned, timeline: &Timeline) -> f64 {
    let mean = |work: Work| {
        let all =
            timeline.stages.iter().enumerate().flat_map(|(stage, timed)| tasks_of(planned, stage).iter().zip(timed));
        let seconds: Vec<f64> =
            all.filter(|(task, _)| task.work == work).map(|(_, timed)| timed.end - timed.start).collect();
        (!seconds.is_empty()).then(|| seconds.iter().sum::<f64>() / seconds.len() as f64)
    };
    [Work::Forward, Work::Backward, Work::WeightGradients].into_iter().filter_map(mean).fold(f64::INFINITY, f64::min)
}

/// Nothing for a plan without stages.
pub(super) fn text(planned: &Planned) -> Result<Option<String>, Error> {
    let Some(timeline) = timeline(planned)? else { return Ok(None) };
    let (header, rows) = table(planned, &timeline);
    let letter = |task: Option<Task>| match task.map(|task| task.work) {
        Some(Work::Forward) => 'F',
        Some(Work::Backward) => 'B',
        Some(Work::WeightGradients) => 'W',
        Some(Work::Update) => 'U',
        None => '.',
    };
    let step = timeline.seconds();
    let character = seconds_of_a_short_pass(planned, &timeline).min(step / WIDTH as f64);
    let is_whole = character >= step / WIDTH as f64;
    let letters = |stage: usize, start: f64, count: usize| -> String {
        let seconds = start..start + character * count as f64;
        slices(planned, &timeline, stage, &seconds, count).into_iter().map(letter).collect()
    };
    let row = |stage: usize| {
        let start = letters(stage, 0.0, WIDTH - WIDTH_OF_THE_END);
        let end = letters(stage, step - character * WIDTH_OF_THE_END as f64, WIDTH_OF_THE_END);
        vec![stage.to_string(), format!("{start}{}{end}", if is_whole { "" } else { " ~ " })]
    };
    let key = if planned.plan.training.is_some() {
        "F forward, B backward, W weights' gradients, U update"
    } else {
        "F forward"
    };
    let cut = if is_whole { "" } else { ", ~ left out" };
    let title = format!("{} a letter: {key}, . waiting{cut}", format_seconds(character));
    let chart = columns(&["stage", &title], (0..timeline.stages.len()).map(row).collect());
    Ok(Some(format!("{}\n{chart}", columns(&header, rows))))
}
