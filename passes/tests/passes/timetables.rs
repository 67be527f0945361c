//! Pipeline schedules against their textbook formulas, and the checker against spoilt ones.

use shardwright_ir::Schedule;
use shardwright_passes::check_timetable;
use shardwright_passes::stages::{Shape, Task, Timetable, Timing, Work};

const FORWARD: f64 = 1.0;
const INPUT_GRADIENT: f64 = 1.25;
const WEIGHT_GRADIENT: f64 = 0.75;

fn timetable(schedule: Schedule, stages: usize, virtual_stages: usize, micro_batches: usize) -> Timetable {
    Timetable::new(Shape { stages, virtual_stages, micro_batches, schedule: Some(schedule) }).unwrap()
}

fn bubble(timetable: &Timetable) -> f64 {
    let shape = timetable.shape;
    let timing = |task: &Task| {
        let seconds = match task.work {
            Work::Forward => FORWARD,
            Work::Backward if shape.schedule == Some(Schedule::ZeroBubble) => INPUT_GRADIENT,
            Work::Backward => INPUT_GRADIENT + WEIGHT_GRADIENT,
            Work::WeightGradients => WEIGHT_GRADIENT,
            Work::Update => 0.0,
        };
        Timing::of(seconds / shape.virtual_stages as f64)
    };
    timetable.play(timing).unwrap().bubble_seconds()
}

/// The most micro-batches that a stage's tasks hold at once, counted in passes over all its chunks.
fn most_held(timetable: &Timetable, stage: usize) -> f64 {
    let mut held = 0_usize;
    let mut most = 0;
    for task in &timetable.tasks[stage] {
        held += usize::from(task.work == Work::Forward);
        most = most.max(held);
        held -= usize::from(task.work == timetable.shape.last_work());
    }
    most as f64 / timetable.shape.virtual_stages as f64
}

#[test]
fn equal_stages_have_the_bubbles_and_the_micro_batches_in_flight_of_the_formulas() {
    let whole = FORWARD + INPUT_GRADIENT + WEIGHT_GRADIENT;
    for (p, m) in [(2, 2), (2, 8), (3, 6), (4, 4), (4, 16), (8, 24), (16, 128)] {
        let check = |schedule, v: usize, each_stage_adds: f64, in_flight: &dyn Fn(usize) -> f64| {
            let timetable = timetable(schedule, p, v, m);
            let ours = bubble(&timetable);
            assert!((ours - (p - 1) as f64 * each_stage_adds).abs() < 1e-9, "{schedule} {p} x {v} on {m}: {ours}");
            for stage in 0..p {
                assert_eq!(most_held(&timetable, stage), timetable.shape.in_flight(stage));
                assert_eq!(most_held(&timetable, stage), in_flight(stage).min(m as f64), "{schedule} {p} x {v} on {m}");
                assert!(timetable.slot_users(stage).len() as f64 <= v as f64 * most_held(&timetable, stage) + 1.0);
            }
        };
        check(Schedule::GPipe, 1, whole, &|_| m as f64);
        check(Schedule::OneForwardOneBackward, 1, whole, &|r| (p - r) as f64);
        check(Schedule::ZeroBubble, 1, FORWARD + INPUT_GRADIENT - WEIGHT_GRADIENT, &|_| p as f64);
        for v in 2..=4 {
            check(Schedule::Interleaved, v, whole / v as f64, &|r| {
                (2 * (p - r - 1) + (v - 1) * p + 1) as f64 / v as f64
            });
        }
    }
}

#[test]
fn every_schedule_passes_the_checker_whatever_its_micro_batches() {
    for (stages, micro_batches) in (2..=7).flat_map(|stages| (1..=23).map(move |count| (stages, count))) {
        let plain =
            [Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::ZeroBubble].map(|schedule| (schedule, 1));
        for (schedule, virtual_stages) in plain.into_iter().chain((1..=4).map(|count| (Schedule::Interleaved, count))) {
            let timetable = timetable(schedule, stages, virtual_stages, micro_batches);
            assert_eq!(check_timetable(&timetable), Ok(()), "{:?}", timetable.shape);
        }
    }
}

#[test]
fn the_checker_refuses_a_deadlock_a_live_slot_and_a_missing_pass() {
    let refusal = |spoil: &dyn Fn(&mut Timetable)| {
        let mut timetable = timetable(Schedule::OneForwardOneBackward, 3, 1, 4);
        spoil(&mut timetable);
        check_timetable(&timetable).unwrap_err().to_string()
    };
    let says = |error: String, words: &str| assert!(error.contains(words), "{error}");
    // The first stage waits for a gradient before it has sent what the second needs for its warm-up.
    says(refusal(&|timetable| timetable.tasks[0][1..4].rotate_right(1)), "would deadlock: stage 0");
    says(refusal(&|timetable| timetable.depths[1] = [0, 2]), "would deadlock");
    says(refusal(&|timetable| timetable.tasks[0][1].slot = 0), "takes a slot that is still in use");
    says(refusal(&|timetable| timetable.tasks[0][3].slot = 1), "is not in the slot of its forward pass");
    says(refusal(&|timetable| timetable.tasks[2].swap(0, 1)), "is out of order");
    says(refusal(&|timetable| drop(timetable.tasks[2].drain(6..8))), "leaves out a pass");
    says(refusal(&|timetable| timetable.tasks[1].truncate(8)), "does not end with the update");
}
