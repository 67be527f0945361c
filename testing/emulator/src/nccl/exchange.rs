//! A group of NCCL's operations, as work on a stream.
//!
//! It begins by reading its inputs and spoiling its outputs, and ends only when every peer has begun its own side: even
//! a send waits for its receive. Its inputs must not change meanwhile. Where real NCCL would hang or mix up data because
//! ranks disagree, the communicator fails with `ncclInvalidUsage`, and its work hangs until it is aborted.

use std::ops::Range;

use super::INVALID_USAGE;
use super::reduce::{WIDTHS, around_ring};
use super::wire::{Kind, Message, Terms, Wire};
use crate::failure::{Failure, Result, require};
use crate::machine::{Handle, Machine};
use crate::memory::POISON;
use crate::settings::Effect;

#[derive(Clone, Debug)]
pub(super) struct Operation {
    pub(super) communicator: Handle,
    pub(super) terms: Terms,
    pub(super) input: Range<usize>,
    pub(super) output: Range<usize>,
}

#[derive(Clone)]
pub(crate) struct Exchange {
    gpu: usize,
    pub(crate) communicator: Handle,
    operations: Vec<Operation>,
    /// What the inputs held, once it has begun.
    inputs: Option<Vec<Vec<u8>>>,
    /// The machine's count of posts when it last looked.
    looked: u64,
}

impl Exchange {
    pub(super) fn new(gpu: usize, communicator: Handle, operations: Vec<Operation>) -> Self {
        Self { gpu, communicator, operations, inputs: None, looked: 0 }
    }

    /// Goes as far as it can, and returns whether it has ended.
    pub(crate) fn step(&mut self, machine: &mut Machine) -> Result<bool> {
        // An abort ends the kernels where they are.
        let Some(communicator) = machine.communicators.get(&self.communicator) else { return Ok(true) };
        if communicator.is_stuck || std::mem::replace(&mut self.looked, machine.posts) == machine.posts {
            return Ok(false);
        }
        if self.inputs.is_none() {
            match machine.strikes("exchange", Some(self.gpu)) {
                None => self.begin(machine)?,
                Some(Effect::Skip) => return Ok(true),
                Some(Effect::Stall) => return Ok(self.stick(machine, 0)),
                Some(Effect::Fail(code)) => return Ok(self.stick(machine, code)),
            }
        }
        let wire = &mut machine.communicator_mut(self.communicator).wire;
        wire.poll();
        match self.has_all(wire) {
            Ok(true) => self.end(machine).map(|()| true),
            Ok(false) => Ok(false),
            Err(failure) => Ok(self.stick(machine, failure.report("NCCL"))),
        }
    }

    fn stick(&self, machine: &mut Machine, code: i32) -> bool {
        let communicator = machine.communicator_mut(self.communicator);
        (communicator.is_stuck, communicator.error) = (true, code);
        false
    }

    fn read_inputs(&self, machine: &mut Machine) -> Result<Vec<Vec<u8>>> {
        let read = |Operation { input, .. }: &Operation| {
            Ok(machine.memory.bytes(self.gpu, input.start, input.len())?.to_vec())
        };
        self.operations.iter().map(read).collect()
    }

    fn begin(&mut self, machine: &mut Machine) -> Result {
        let inputs = self.read_inputs(machine)?;
        for (Operation { terms, output, .. }, input) in self.operations.iter().zip(&inputs) {
            machine.communicator_mut(self.communicator).wire.post(*terms, input);
            machine.memory.bytes(self.gpu, output.start, output.len())?.fill(POISON);
        }
        machine.posts += 1;
        self.inputs = Some(self.read_inputs(machine)?);
        Ok(())
    }

    /// Whether every operation's counterparts have begun. Fails if they differ, or never can.
    fn has_all(&self, wire: &mut Wire) -> Result<bool> {
        let (rank, mut has_all) = (wire.rank, true);
        for (peer, inbox) in wire.inboxes.iter_mut().enumerate() {
            let (mut missing, mut unanswered) = (None, None);
            for (ours, theirs) in
                [(Kind::Send, Kind::Recv), (Kind::Recv, Kind::Send), (Kind::AllReduce, Kind::AllReduce)]
            {
                let mut messages = inbox.queue(theirs).iter().map(|message| message.terms);
                for own in self.operations.iter().map(|operation| operation.terms) {
                    let expected = match own.kind {
                        Kind::Send | Kind::Recv if own.kind == ours && own.peer == peer => {
                            Terms { kind: theirs, peer: rank, ..own }
                        }
                        Kind::Send | Kind::Recv => continue,
                        _ if ours == theirs => own,
                        _ => continue,
                    };
                    let Some(found) = messages.next() else {
                        missing = Some(own);
                        break;
                    };
                    require!(
                        found == expected,
                        INVALID_USAGE,
                        "rank {rank} has {own:?}, and rank {peer} has {found:?}"
                    );
                }
                unanswered = unanswered.or(messages.next());
            }
            // Each waits for the other, and neither can begin anything more.
            if let (Some(own), Some(found)) = (missing, unanswered) {
                return Err(Failure::misuse(
                    INVALID_USAGE,
                    format!("rank {rank} waits in {own:?}, and rank {peer} in {found:?}"),
                ));
            }
            has_all &= missing.is_none();
        }
        Ok(has_all)
    }

    fn end(&mut self, machine: &mut Machine) -> Result {
        let is_unchanged = Some(self.read_inputs(machine)?) == self.inputs;
        require!(is_unchanged, crate::failure::LAUNCH_FAILED, "an input changed while NCCL was reading it");
        for Operation { terms, output, .. } in &self.operations {
            let result = outcome(&mut machine.communicator_mut(self.communicator).wire, *terms);
            machine.memory.bytes(self.gpu, output.start, output.len())?.copy_from_slice(&result);
        }
        Ok(())
    }
}

/// Takes an operation's counterparts from the inboxes, and makes its output of them.
fn outcome(wire: &mut Wire, Terms { kind, count, dtype, reduction, peer }: Terms) -> Vec<u8> {
    let (rank, ranks, width) = (wire.rank, wire.inboxes.len(), WIDTHS[dtype]);
    let mut take = |from: usize, kind| {
        wire.inboxes[from].queue(kind).pop_front().map_or_else(Vec::new, |Message { payload, .. }| payload)
    };
    match kind {
        Kind::Send => return take(peer, Kind::Recv),
        Kind::Recv => return take(peer, Kind::Send),
        _ => {}
    }
    let inputs: Vec<Vec<u8>> = (0..ranks).map(|from| take(from, kind)).collect();
    let chunk = |owner: usize, length: usize, all: usize| {
        let [start, end] = [owner, owner + 1].map(|edge| (edge * length).min(all) * width);
        around_ring(&inputs.iter().map(|input| &input[start..end]).collect::<Vec<_>>(), owner, dtype, reduction)
    };
    match kind {
        Kind::AllReduce => (0..ranks).flat_map(|owner| chunk(owner, count.div_ceil(ranks), count)).collect(),
        Kind::ReduceScatter => chunk(rank, count, count * ranks),
        Kind::Reduce if peer != rank => Vec::new(),
        Kind::Reduce => around_ring(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), rank, dtype, reduction),
        _ => inputs.concat(),
    }
}
