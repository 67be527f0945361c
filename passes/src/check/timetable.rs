//! Whether the stages of a pipeline can all get through their tasks, each on the right data.
//!
//! It runs the timetable on tokens. Each channel has one sender and one receiver, and a stage waits for one thing at a time. So
//! the outcome does not depend on how fast the stages are, and one run proves that none deadlocks.

use std::collections::VecDeque;

use hashbrown::HashMap;
use shardwright_ir::{Error, Schedule};

use super::require;
use crate::stages::{Task, Timetable, Work};

/// Fails, naming the stage and the task, unless a timetable does each pass once, reuses no live slot, and cannot deadlock.
pub fn check_timetable(timetable: &Timetable) -> Result<(), Error> {
    for (stage, tasks) in timetable.tasks.iter().enumerate() {
        check_stage(timetable, stage, tasks)
            .map_err(|error| error.within(format!("the schedule is wrong on stage {stage}")))?;
    }
    check_messages(timetable)
}

fn describe(task: &Task) -> String {
    let work = match task.work {
        Work::Forward => "the forward pass",
        Work::Backward => "the backward pass",
        Work::WeightGradients => "the weights' gradients",
        Work::Update => return "the update".to_owned(),
    };
    format!("{work} of chunk {} on micro-batch {}", task.chunk, task.micro_batch)
}

fn check_stage(timetable: &Timetable, stage: usize, tasks: &[Task]) -> Result<(), Error> {
    let shape = timetable.shape;
    let works: &[Work] = match shape.schedule {
        None => &[Work::Forward],
        Some(Schedule::ZeroBubble) => &[Work::Forward, Work::Backward, Work::WeightGradients],
        Some(_) => &[Work::Forward, Work::Backward],
    };
    let passes = match tasks.split_last() {
        Some((last, passes)) if last.work == Work::Update && shape.schedule.is_some() => passes,
        _ if shape.schedule.is_none() => tasks,
        _ => return Err(Error::new("it does not end with the update")),
    };
    // For each chunk, the micro-batches that each work has been through.
    let mut done = vec![[0; 3]; shape.stages * shape.virtual_stages];
    let mut tenants: HashMap<usize, (usize, usize)> = HashMap::new();
    for task in passes {
        let fault = |fault: &str| format!("{} {fault}", describe(task));
        let is_own = task.chunk < done.len() && task.chunk % shape.stages == stage;
        let turn = works.iter().position(|&work| work == task.work).filter(|_| is_own);
        let turn = turn.ok_or_else(|| Error::new(fault("does not belong there")))?;
        // The first micro-batch starts the sums of the gradients, and the last reduces them.
        let done = &mut done[task.chunk];
        let is_due = task.micro_batch == done[turn] && (turn == 0 || done[turn] < done[turn - 1]);
        require(is_due, || fault("is out of order"))?;
        done[turn] += 1;

        let tenant = (task.chunk, task.micro_batch);
        if turn == 0 {
            require(tenants.insert(task.slot, tenant).is_none(), || fault("takes a slot that is still in use"))?;
        }
        require(tenants.get(&task.slot) == Some(&tenant), || fault("is not in the slot of its forward pass"))?;
        if turn + 1 == works.len() {
            tenants.remove(&task.slot);
        }
    }
    let mut own = done.iter().skip(stage).step_by(shape.stages);
    let is_complete = own.all(|done| done[..works.len()].iter().all(|&count| count == shape.micro_batches));
    require(is_complete, || "it leaves out a pass".to_owned())
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    task: usize,
    has_received: bool,
}

fn check_messages(timetable: &Timetable) -> Result<(), Error> {
    let stages = timetable.tasks.len();
    let chunks = stages * timetable.shape.virtual_stages;
    // A message names the chunk and the micro-batch that it is for.
    let mut outboxes: Vec<[VecDeque<(usize, usize)>; 2]> = vec![Default::default(); stages];
    let mut cursors = vec![Cursor::default(); stages];
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (stage, cursor) in cursors.iter_mut().enumerate() {
            while let Some(task) = timetable.tasks[stage].get(cursor.task) {
                let earlier = task.chunk.checked_sub(1);
                let later = Some(task.chunk + 1).filter(|&later| later < chunks);
                let (sender, receiver, direction) = match task.work {
                    Work::Forward => (earlier, later, 0),
                    Work::Backward => (later, earlier, 1),
                    Work::WeightGradients | Work::Update => (None, None, 0),
                };
                if let Some(sender) = sender.filter(|_| !cursor.has_received) {
                    let Some(message) = outboxes[sender % stages][direction].pop_front() else { break };
                    require(message == (task.chunk, task.micro_batch), || {
                        format!("the schedule is wrong on stage {stage}: {} gets another's message", describe(task))
                    })?;
                    cursor.has_received = true;
                    has_moved = true;
                }
                if let Some(receiver) = receiver {
                    if outboxes[stage][direction].len() >= timetable.depths[stage][direction] {
                        break;
                    }
                    outboxes[stage][direction].push_back((receiver, task.micro_batch));
                }
                *cursor = Cursor { task: cursor.task + 1, has_received: false };
                has_moved = true;
            }
        }
    }
    let stuck = (0..stages).find_map(|stage| Some((stage, timetable.tasks[stage].get(cursors[stage].task)?)));
    stuck.map_or(Ok(()), |(stage, task)| {
        Err(Error::new(format!("the schedule would deadlock: stage {stage} never gets through {}", describe(task))))
    })
}
