//! Collectives between the processes of a job, made of transfers between pairs.
//!
//! They take the same steps as those between threads, and so give the same bits.

use std::ops::Range;

use shardwright_cpu::Cpu;
use shardwright_ir::{Collective, DType, Reduction};

use crate::communicator::{Communicator, Exchange, chunk, fold};
use crate::error::Halt;
use crate::job::{Job, window};

/// The room for the terms of a reduction on their way in. Longer ones come in rounds.
const LANDING_BYTES: usize = 2 << 20;

pub(crate) struct Processes {
    job: &'static Job,
    cpu: Cpu,
    /// Words, so that it is aligned for any element.
    landing: Vec<u64>,
}

impl Processes {
    pub(crate) fn new(job: &'static Job) -> Self {
        Self { job, cpu: Cpu::best(), landing: vec![0; (LANDING_BYTES / 8).max(job.ranks())] }
    }

    /// Sends each of the group its part of `send`, and combines the parts that they send this rank into `out`.
    fn reduce(
        &mut self,
        how: (Reduction, DType),
        (group, position): (&[usize], usize),
        (send, part): (&[u8], impl Fn(usize) -> Range<usize>),
        out: &mut [u8],
    ) -> Result<u64, Halt> {
        let block = self.landing.len() / group.len() * 8;
        let landing: &mut [u8] = bytemuck::cast_slice_mut(&mut self.landing);
        let others = (0..group.len()).filter(|&place| place != position);
        for start in (0..(0..group.len()).map(|place| part(place).len()).max().unwrap_or(0)).step_by(block) {
            let own = window(&(0..out.len()), start, block);
            let sends = others.clone().map(|place| (group[place], window(&part(place), start, block)));
            let receives = others.clone().map(|place| (group[place], place * block..place * block + own.len()));
            self.job.transfer((send, sends), (landing, receives));
            let term = |place: usize| {
                Ok(if place == position {
                    &send[window(&part(place), start, block)]
                } else {
                    &landing[place * block..]
                })
            };
            fold(self.cpu, how, group.len(), term, &mut out[own])?;
        }
        Ok((out.len() * (group.len() - 1)) as u64)
    }
}

impl Communicator for Processes {
    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<u64, Halt> {
        let Exchange { kind, reduction, group, position, send, send_parts, receive, receive_parts } = exchange;
        let (job, length) = (self.job, receive.len());
        let others = (0..group.len()).filter(|&place| group[place] != job.rank());
        match reduction {
            // A reduce-scatter and then an all-gather, so that a rank gets twice the buffer whatever the group's size.
            Some(how) if kind == Collective::AllReduce && group.len() > 2 => {
                let chunk = |place| chunk(length, how.1, group.len(), place);
                let own = chunk(position);
                let part = |place: usize| window(&send_parts[place], chunk(place).start, chunk(place).len());
                let taken = self.reduce(how, (group, position), (send, part), &mut receive[own.clone()])?;
                // The finished chunk lies between those that are still to come, so they come in two transfers.
                let (before, rest) = receive.split_at_mut(own.start);
                let (finished, after) = rest.split_at_mut(own.len());
                let (lower, upper) = (0..position, position + 1..group.len());
                let to = |place: usize| (group[place], 0..own.len());
                let from = |place: usize| (group[place], chunk(place));
                job.transfer((finished, upper.clone().map(to)), (before, lower.clone().map(from)));
                let from = |place: usize| (group[place], chunk(place).start - own.end..chunk(place).end - own.end);
                job.transfer((finished, lower.map(to)), (after, upper.map(from)));
                Ok(taken + (length - own.len()) as u64)
            }
            Some(how) => self.reduce(how, (group, position), (send, |place: usize| send_parts[place].clone()), receive),
            None => {
                let sends = others.clone().map(|place| (group[place], send_parts[place].clone()));
                let receives = others.clone().map(|place| (group[place], receive_parts[place].clone()));
                job.transfer((send, sends), (receive, receives));
                if let Some(own) = group.iter().position(|&peer| peer == job.rank()) {
                    receive[receive_parts[own].clone()].copy_from_slice(&send[send_parts[own].clone()]);
                }
                Ok(others.map(|place| receive_parts[place].len() as u64).sum())
            }
        }
    }
}
