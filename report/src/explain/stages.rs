//! A pipeline's stages side by side, and its schedule as a timeline.

use shardwright_base::Error;
use shardwright_comm::{format_bytes, format_seconds};
use shardwright_passes::stages::{Task, Timeline, Work};
use shardwright_planner::Planned;

use super::text::share;
use crate::summary::columns;
use crate::summary::stages::{stages, timeline};

/// The characters of a stage's row in the timeline.
const WIDTH: usize = 100;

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

/// The task that a stage runs at the middle of each of so many slices of the step.
pub(crate) fn slices(planned: &Planned, timeline: &Timeline, stage: usize, count: usize) -> Vec<Option<Task>> {
    let tasks = planned.program.stages().map_or(&[][..], |stages| &stages.timetable.tasks[stage]);
    let timed = &timeline.stages[stage];
    let at = |slice: usize| {
        let time = timeline.seconds() * (slice as f64 + 0.5) / count as f64;
        let next = timed.partition_point(|task| task.end <= time);
        (timed.get(next)?.start <= time).then(|| tasks[next])
    };
    (0..count).map(at).collect()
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
    let row = |stage: usize| {
        vec![stage.to_string(), slices(planned, &timeline, stage, WIDTH).into_iter().map(letter).collect()]
    };
    let key = if planned.plan.training.is_some() {
        "F forward, B backward, W weights' gradients, U update"
    } else {
        "F forward"
    };
    let title = format!("{} in {WIDTH} samples: {key}, . waiting", format_seconds(timeline.seconds()));
    let chart = columns(&["stage", &title], (0..timeline.stages.len()).map(row).collect());
    Ok(Some(format!("{}\n{chart}", columns(&header, rows))))
}
