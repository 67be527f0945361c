//! Schedules as data: each stage's tasks in order, with their activation slots.
//!
//! Stages talk through channels, in which messages keep their order. A send waits only for room in its channel's outbox, and
//! a receive waits for its message.

use shardwright_ir::{Error, Schedule};

use super::Timing;

/// The most chunks times micro-batches in a step. Llama 3 405B was trained with about 2,000.
pub const MAX_TASKS: usize = 1 << 20;

/// With room for two messages, a stage can finish its next task while its last result is on its way.
const LEAST_DEPTH: usize = 2;

/// The section that a task runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// A chunk's forward pass.
    Forward,
    /// Its backward pass. Under a zero-bubble schedule, that leaves out the weights' gradients.
    Backward,
    /// Those gradients, and their reduction.
    WeightGradients,
    /// The norm and the optimizer, for all of a stage's chunks.
    Update,
}

/// One section, run on one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    /// What it does.
    pub work: Work,
    /// Its chunk. An update has its stage's first.
    pub chunk: usize,
    /// Its micro-batch. An update has the last.
    pub micro_batch: usize,
    /// The stage's activation slot that holds what this chunk keeps of this micro-batch.
    pub slot: usize,
}

/// The way that a message goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Activations, to the next chunk.
    Forward,
    /// Their gradients, to the chunk before.
    Backward,
}

/// The messages of one direction, from each rank of a stage to the rank at the same position of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channel {
    /// The stage that sends.
    pub from: usize,
    /// The stage that receives.
    pub to: usize,
    /// What they carry.
    pub direction: Direction,
}

/// All that a timetable follows from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The number of stages.
    pub stages: usize,
    /// The number of chunks on each.
    pub virtual_stages: usize,
    /// The number of micro-batches.
    pub micro_batches: usize,
    /// The order of a training step. Inference has none, and only forward passes.
    pub schedule: Option<Schedule>,
}

/// What every stage does in a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timetable {
    /// What it was made for.
    pub shape: Shape,
    /// Each stage's tasks, in order.
    pub tasks: Vec<Vec<Task>>,
    /// For each stage and [`Direction`], how many of its messages may wait to be received.
    pub depths: Vec<[usize; 2]>,
}

impl Shape {
    /// The number of chunks in all.
    pub fn chunks(&self) -> usize {
        self.stages * self.virtual_stages
    }

    /// The channel through which a chunk's pass gets what it starts from.
    pub fn incoming(&self, work: Work, chunk: usize) -> Option<Channel> {
        match work {
            Work::Forward => self.outgoing(work, chunk.checked_sub(1)?),
            Work::Backward if chunk + 1 < self.chunks() => self.outgoing(work, chunk + 1),
            _ => None,
        }
    }

    /// The channel through which it hands on its result.
    pub fn outgoing(&self, work: Work, chunk: usize) -> Option<Channel> {
        let (next, direction) = match work {
            Work::Forward if chunk + 1 < self.chunks() => (chunk + 1, Direction::Forward),
            Work::Backward => (chunk.checked_sub(1)?, Direction::Backward),
            _ => return None,
        };
        Some(Channel { from: chunk % self.stages, to: next % self.stages, direction })
    }

    /// The work after which a chunk has no more use for a micro-batch's slot.
    pub fn last_work(&self) -> Work {
        match self.schedule {
            None => Work::Forward,
            Some(Schedule::ZeroBubble) => Work::WeightGradients,
            Some(_) => Work::Backward,
        }
    }

    /// The most micro-batches that a stage holds at once, counted in passes over all its chunks.
    pub fn in_flight(&self, stage: usize) -> f64 {
        let passes = match self.schedule {
            None => 1,
            Some(Schedule::ZeroBubble) => self.stages,
            Some(schedule) => self.warm_up(schedule, stage).saturating_add(1),
        };
        passes.min(self.micro_batches * self.virtual_stages) as f64 / self.virtual_stages as f64
    }

    /// Micro-batches go through a stage's chunks in groups, which are no smaller than the pipeline is deep.
    fn groups(&self) -> usize {
        (self.micro_batches / self.stages).max(1)
    }

    /// A stage's passes of one direction, in order.
    fn passes(&self, work: Work, stage: usize) -> Vec<Task> {
        let groups = self.groups();
        let mut tasks = Vec::with_capacity(self.micro_batches * self.virtual_stages);
        let mut first = 0;
        for group in 0..groups {
            let size = (self.micro_batches - first).div_ceil(groups - group);
            for turn in 0..self.virtual_stages {
                let position = if work == Work::Forward { turn } else { self.virtual_stages - 1 - turn };
                let chunk = position * self.stages + stage;
                tasks.extend((first..first + size).map(|micro_batch| Task { work, chunk, micro_batch, slot: 0 }));
            }
            first += size;
        }
        tasks
    }

    /// The forward passes that a stage runs before it starts to alternate.
    fn warm_up(&self, schedule: Schedule, stage: usize) -> usize {
        let later_stages = self.stages - 1 - stage;
        match schedule {
            Schedule::GPipe => usize::MAX,
            Schedule::Interleaved => {
                2 * later_stages + (self.virtual_stages - 1) * self.micro_batches.div_ceil(self.groups())
            }
            _ => later_stages,
        }
    }

    fn tasks(&self, stage: usize) -> Vec<Task> {
        let mut forwards = self.passes(Work::Forward, stage).into_iter();
        let Some(schedule) = self.schedule else { return forwards.collect() };
        let backwards = self.passes(Work::Backward, stage);
        let put_off = if schedule == Schedule::ZeroBubble { &backwards[..] } else { &[] };
        let mut put_off = put_off.iter().map(|&task| Task { work: Work::WeightGradients, ..task });

        let mut tasks: Vec<Task> = forwards.by_ref().take(self.warm_up(schedule, stage)).collect();
        for (done, &backward) in backwards.iter().enumerate() {
            tasks.extend(forwards.next());
            tasks.push(backward);
            // A later stage has fewer forward passes in flight, and so has room to put off more.
            if done >= stage {
                tasks.extend(put_off.next());
            }
        }
        tasks.extend(put_off);
        tasks.push(Task { work: Work::Update, chunk: stage, micro_batch: self.micro_batches - 1, slot: 0 });
        self.assign_slots(&mut tasks);
        tasks
    }

    /// The last chunk keeps the logits, which can dwarf a layer. It gets slots of its own, so that the others stay small.
    fn assign_slots(&self, tasks: &mut [Task]) {
        let mut free: [Vec<usize>; 2] = Default::default();
        let mut slots = 0;
        let mut taken = vec![0; self.virtual_stages * self.micro_batches];
        for task in tasks.iter_mut().filter(|task| task.work != Work::Update) {
            let free = &mut free[usize::from(task.chunk + 1 == self.chunks())];
            let taken = &mut taken[task.chunk / self.stages * self.micro_batches + task.micro_batch];
            if task.work == Work::Forward {
                *taken = free.pop().unwrap_or(slots);
                slots = slots.max(*taken + 1);
            }
            task.slot = *taken;
            if task.work == self.last_work() {
                free.push(task.slot);
            }
        }
    }
}

impl Timetable {
    /// Fails if the step has too many tasks.
    pub fn new(shape: Shape) -> Result<Self, Error> {
        if shape.chunks().saturating_mul(shape.micro_batches) > MAX_TASKS {
            let (chunks, micro_batches) = (shape.chunks(), shape.micro_batches);
            let cause =
                format!("{chunks} chunks times {micro_batches} micro-batches are over the limit of {MAX_TASKS}");
            return Err(Error::new(cause).with_help("use fewer micro-batches, or fewer stages"));
        }
        let tasks = (0..shape.stages).map(|stage| shape.tasks(stage)).collect();
        let mut timetable = Self { shape, tasks, depths: vec![[usize::MAX; 2]; shape.stages] };
        // With equal stages, no send then ever waits.
        let backward = if shape.schedule == Some(Schedule::ZeroBubble) { 1.0 } else { 2.0 };
        let timeline = timetable.play(|task| Timing::of(if task.work == Work::Backward { backward } else { 1.0 }))?;
        let least = LEAST_DEPTH.min(shape.micro_batches * shape.virtual_stages);
        let depth = |waiting: usize| if waiting == 0 { 0 } else { waiting.max(least) };
        timetable.depths = timeline.most_waiting.iter().map(|waiting| waiting.map(depth)).collect();
        Ok(timetable)
    }

    /// For each of a stage's activation slots, the chunks that use it.
    pub fn slot_users(&self, stage: usize) -> Vec<Vec<usize>> {
        let mut users: Vec<Vec<usize>> = Vec::new();
        for task in self.tasks[stage].iter().filter(|task| task.work == Work::Backward) {
            users.resize(users.len().max(task.slot + 1), Vec::new());
            if !users[task.slot].contains(&task.chunk) {
                users[task.slot].push(task.chunk);
            }
        }
        users
    }
}
