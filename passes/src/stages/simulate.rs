//! The time of a pipeline's step: each section is simulated on its streams, and then the timetable is played.

use std::ops::Range;

use hashbrown::HashMap;
use shardwright_comm::Cluster;
use shardwright_ir::{Error, Phase};

use super::{Stages, Task, Timeline, Timing, Work};
use crate::overlap::{Place, Run, Section};
use crate::{Action, Program};

/// A section by its work and its chunk, on a micro-batch that is the first or not, and the last or not.
type Key = (Work, usize, [bool; 2]);

struct Simulated {
    timeline: Timeline,
    /// Each instruction's share of its stage's step, with no waiting for other stages.
    busy: Vec<f64>,
}

/// The instructions at which a section may wait for other stages.
#[derive(Clone, Copy)]
struct Meetings {
    receive: Option<usize>,
    send: Option<usize>,
}

#[doc(hidden)]
impl Program {
    /// When each task of a pipeline runs, in a training step or in one run of inference at these sizes.
    pub fn timeline(&self, cluster: &Cluster, sizes: &[usize]) -> Result<Option<Timeline>, Error> {
        self.stages.as_ref().map(|stages| Ok(self.simulate_stages(stages, cluster, sizes)?.timeline)).transpose()
    }

    /// The stages that work at the same time. An instruction's seconds over that are its share of a step.
    pub fn concurrent_stages(&self) -> usize {
        if self.step.is_some() { self.stage_count() } else { 1 }
    }
}

impl Program {
    pub(crate) fn exposed_seconds_of_stages(
        &self,
        stages: &Stages,
        cluster: &Cluster,
        phase: &Phase,
    ) -> Result<Vec<f64>, Error> {
        let Simulated { timeline, busy: mut shares } = self.simulate_stages(stages, cluster, &phase.sizes)?;
        if self.step.is_none() {
            return Ok(shares.into_iter().map(|share| share * phase.repeats as f64).collect());
        }
        let step = timeline.seconds();
        let mut meetings = HashMap::new();
        for (tasks, timed) in stages.timetable.tasks.iter().zip(&timeline.stages) {
            for (task, timed) in tasks.iter().zip(timed) {
                let Meetings { receive, send } =
                    *meetings.entry((task.work, task.chunk)).or_insert_with(|| self.meetings(stages.section(task)));
                let after_the_end = if task.work == Work::Update { step - timed.end } else { 0.0 };
                for (instruction, wait) in
                    [(receive, timed.wait_to_receive + after_the_end), (send, timed.wait_to_send)]
                {
                    if let Some(instruction) = instruction {
                        shares[instruction] += wait;
                    }
                }
            }
        }
        Ok(shares.into_iter().map(|share| share / self.concurrent_stages() as f64).collect())
    }

    fn simulate_stages(&self, stages: &Stages, cluster: &Cluster, sizes: &[usize]) -> Result<Simulated, Error> {
        let seconds = self.seconds(cluster, sizes)?;
        let micro_batches = stages.timetable.shape.micro_batches;
        let section = |instructions: Range<usize>, buffers: Range<usize>| Section {
            instructions: &self.instructions[instructions.clone()],
            seconds: &seconds[instructions],
            buffers,
        };
        let mut busy = vec![0.0; seconds.len()];
        let mut timings: HashMap<Key, Timing> = HashMap::new();
        let mut stretches = Vec::new();
        for (stage, code) in stages.stages.iter().enumerate() {
            // The last micro-batch goes through every section once.
            for task in stages.timetable.tasks[stage].iter().filter(|task| task.micro_batch + 1 == micro_batches) {
                let instructions = stages.section(task);
                let mut places = Place::all(micro_batches);
                let mut buffers = stages.chunks[task.chunk].buffers.clone();
                if task.work == Work::Update {
                    places.retain(|(place, _)| place.is_last);
                    buffers = code.buffers.clone();
                }
                for (place, times) in places {
                    let run = section(instructions.clone(), buffers.clone()).simulate(cluster, place);
                    let timing = self.timing(instructions.clone(), &run);
                    timings.insert((task.work, task.chunk, [place.is_first, place.is_last]), timing);
                    for (total, own) in busy[instructions.clone()].iter_mut().zip(run.exposed) {
                        *total += times as f64 * own;
                    }
                }
            }
            let own = &mut busy[code.instructions.clone()];
            let uncontended: f64 = own.iter().sum();
            if uncontended > 0.0 && !cluster.is_cpu() && self.step.is_some() {
                let whole = section(code.instructions.clone(), code.buffers.clone());
                self.add_contention(&self.pricer(cluster, stage)?, &whole, micro_batches, uncontended, own);
            }
            stretches.push(if uncontended > 0.0 { own.iter().sum::<f64>() / uncontended } else { 1.0 });
        }
        let timing = |task: &Task| {
            let place = [task.micro_batch == 0, task.micro_batch + 1 == micro_batches];
            timings[&(task.work, task.chunk, place)].stretched(stretches[task.chunk % stretches.len()])
        };
        Ok(Simulated { timeline: stages.timetable.play(timing)?, busy })
    }

    /// An update meets all other stages at its last sum, which is that of the norm.
    fn meetings(&self, section: Range<usize>) -> Meetings {
        let last = |is_it: fn(&Action) -> bool| section.clone().rfind(|&index| is_it(&self.instructions[index].action));
        Meetings {
            receive: last(|action| matches!(action, Action::Receive(_) | Action::SumOverStages(_))),
            send: last(|action| matches!(action, Action::Send(_))),
        }
    }

    fn timing(&self, section: Range<usize>, run: &Run) -> Timing {
        let Meetings { receive, send } = self.meetings(section.clone());
        let at = |instruction: usize| run.clock[instruction - section.start];
        let end = at(section.end);
        let until_receive = receive.map_or(0.0, at);
        let received = receive.map_or(0.0, |receive| at(receive) + run.exposed[receive - section.start]);
        let sent = send.map_or(end, |send| at(send) + run.exposed[send - section.start]);
        Timing {
            until_receive,
            transfer: received - until_receive,
            until_send: sent - received,
            after_send: end - sent,
        }
    }
}

impl Timing {
    fn stretched(self, factor: f64) -> Self {
        Self {
            until_receive: self.until_receive * factor,
            transfer: self.transfer * factor,
            until_send: self.until_send * factor,
            after_send: self.after_send * factor,
        }
    }
}
