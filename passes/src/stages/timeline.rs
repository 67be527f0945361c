//! Plays a timetable whose tasks take known times.

use shardwright_ir::Error;

use super::{Channel, Task, Timetable, Work};

/// The seconds of one task, less any waiting.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// Until it needs its message. An update needs the other stages' norms.
    pub until_receive: f64,
    /// For that to arrive, once both sides are ready.
    pub transfer: f64,
    /// From there until it has sent its result.
    pub until_send: f64,
    /// From there to its end.
    pub after_send: f64,
}

/// When a task ran.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timed {
    /// When it would have started, had it never waited.
    pub start: f64,
    /// When it ended.
    pub end: f64,
    /// How long it waited for its message.
    pub wait_to_receive: f64,
    /// How long it waited for room in its outbox.
    pub wait_to_send: f64,
}

/// A simulated step of a pipeline.
#[derive(Clone, Debug)]
pub struct Timeline {
    /// For each stage, an entry for each of its tasks.
    pub stages: Vec<Vec<Timed>>,
    /// For each stage and direction, the most messages that were in its outbox at once.
    pub(super) most_waiting: Vec<[usize; 2]>,
}

impl Timing {
    /// A task of so many seconds, which starts with its receive and ends with its send.
    pub fn of(seconds: f64) -> Self {
        Self { until_send: seconds, ..Self::default() }
    }

    fn seconds(&self) -> f64 {
        self.until_receive + self.transfer + self.until_send + self.after_send
    }
}

impl Timeline {
    /// The length of the step.
    pub fn seconds(&self) -> f64 {
        self.stages.iter().filter_map(|tasks| tasks.last()).map(|task| task.end).fold(0.0, f64::max)
    }

    /// The seconds of the step in which a stage has nothing to do.
    pub fn idle_seconds(&self, stage: usize) -> f64 {
        let tasks = &self.stages[stage];
        let waits: f64 = tasks.iter().map(|task| task.wait_to_receive + task.wait_to_send).sum();
        waits + self.seconds() - tasks.last().map_or(0.0, |task| task.end)
    }

    /// The idle seconds of the busiest stage.
    pub fn bubble_seconds(&self) -> f64 {
        (0..self.stages.len()).map(|stage| self.idle_seconds(stage)).fold(f64::INFINITY, f64::min)
    }
}

/// When each message of a channel was sent, and when it had been received.
#[derive(Clone, Default)]
struct Log {
    sent: Vec<f64>,
    received: Vec<f64>,
}

struct Player<'t, F> {
    timetable: &'t Timetable,
    timing: F,
    logs: Vec<[Log; 2]>,
    played: Vec<Vec<Timed>>,
    /// For each stage that waits to send, how long its task has waited to receive.
    half_played: Vec<Option<f64>>,
}

impl Timetable {
    /// Every task starts as soon as it can. Fails if the stages wait for each other.
    pub fn play(&self, timing: impl Fn(&Task) -> Timing) -> Result<Timeline, Error> {
        let stages = self.tasks.len();
        let mut player = Player {
            timetable: self,
            timing,
            logs: vec![Default::default(); stages],
            played: self.tasks.iter().map(|tasks| Vec::with_capacity(tasks.len())).collect(),
            half_played: vec![None; stages],
        };
        while (0..stages).filter(|&stage| player.advance(stage)).count() > 0 {}
        player.play_the_updates();
        if player.played.iter().zip(&self.tasks).any(|(played, tasks)| played.len() < tasks.len()) {
            return Err(Error::new("the stages of the schedule wait for each other"));
        }
        let most_waiting = player.logs.iter().map(|logs| logs.each_ref().map(Log::most_waiting)).collect();
        Ok(Timeline { stages: player.played, most_waiting })
    }
}

impl Log {
    fn most_waiting(&self) -> usize {
        let waiting =
            |(index, &sent): (usize, &f64)| 1 + index - self.received[..index].partition_point(|&at| at < sent);
        self.sent.iter().enumerate().map(waiting).max().unwrap_or(0)
    }
}

impl<F: Fn(&Task) -> Timing> Player<'_, F> {
    fn now(&self, stage: usize) -> f64 {
        self.played[stage].last().map_or(0.0, |task| task.end)
    }

    fn next_task(&self, stage: usize) -> Option<Task> {
        self.timetable.tasks[stage].get(self.played[stage].len()).copied()
    }

    fn log(&mut self, channel: Channel) -> &mut Log {
        &mut self.logs[channel.from][channel.direction as usize]
    }

    /// Plays a stage until it must wait for another, and says whether it got any further.
    fn advance(&mut self, stage: usize) -> bool {
        let mut has_advanced = false;
        while let Some(task) = self.next_task(stage).filter(|task| task.work != Work::Update) {
            let timing = (self.timing)(&task);
            let now = self.now(stage);
            if self.half_played[stage].is_none() {
                self.half_played[stage] = self.receive(&task, now + timing.until_receive, timing.transfer);
                has_advanced |= self.half_played[stage].is_some();
            }
            let Some(wait_to_receive) = self.half_played[stage] else { break };
            let ready = now + wait_to_receive + timing.until_receive + timing.transfer + timing.until_send;
            let Some(wait_to_send) = self.send(&task, ready) else { break };
            let end = ready + wait_to_send + timing.after_send;
            self.played[stage].push(Timed { start: end - timing.seconds(), end, wait_to_receive, wait_to_send });
            self.half_played[stage] = None;
            has_advanced = true;
        }
        has_advanced
    }

    /// The wait, if it is known yet.
    fn receive(&mut self, task: &Task, ready: f64, transfer: f64) -> Option<f64> {
        let Some(channel) = self.timetable.shape.incoming(task.work, task.chunk) else { return Some(0.0) };
        let log = self.log(channel);
        let start = log.sent.get(log.received.len())?.max(ready);
        log.received.push(start + transfer);
        Some(start - ready)
    }

    /// The wait, if it is known yet.
    fn send(&mut self, task: &Task, ready: f64) -> Option<f64> {
        let Some(channel) = self.timetable.shape.outgoing(task.work, task.chunk) else { return Some(0.0) };
        let depth = self.timetable.depths[channel.from][channel.direction as usize];
        let log = self.log(channel);
        let sent = match log.sent.len().checked_sub(depth) {
            Some(oldest) => log.received.get(oldest)?.max(ready),
            None => ready,
        };
        log.sent.push(sent);
        Some(sent - ready)
    }

    /// No stage updates a weight before all have given their part of the norm.
    fn play_the_updates(&mut self) {
        let update = |stage: usize| self.next_task(stage).filter(|task| task.work == Work::Update);
        let timings = (0..self.played.len()).map(|stage| Some((self.timing)(&update(stage)?)));
        let Some(timings) = timings.collect::<Option<Vec<Timing>>>() else { return };
        let ready: Vec<f64> =
            timings.iter().enumerate().map(|(stage, timing)| self.now(stage) + timing.until_receive).collect();
        let meeting = ready.iter().copied().fold(0.0, f64::max);
        for ((played, timing), ready) in self.played.iter_mut().zip(timings).zip(ready) {
            let start = meeting - timing.until_receive;
            played.push(Timed {
                start,
                end: start + timing.seconds(),
                wait_to_receive: meeting - ready,
                wait_to_send: 0.0,
            });
        }
    }
}
