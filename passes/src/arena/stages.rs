//! The memory of each stage of a pipeline: what lasts, the transients, the activation slots, and then the outboxes.
//!
//! A stage runs one section at a time, so all sections share the room of the transients. A buffer that outlives its section lies in
//! a slot. A slot is as large as the largest of the chunks that use it needs.

use std::ops::Range;

use shardwright_ir::Error;

use super::pack::{Room, pack};
use super::{
    Life, TRIES_IN_TRAINING, bytes_of_buffers, lives, most_alive, padded, place_persistent, set_offsets, too_large,
};
use crate::stages::{Outbox, Stages};
use crate::{Action, Program};

/// Makes a program a pipeline, and gives every buffer its offset.
pub(crate) fn place_stages(program: &mut Program, stages: Stages) -> Result<(), Error> {
    program.stages = Some(stages.clone());
    let bytes = bytes_of_buffers(program)?;
    let lives = lives(program);
    let mut placer = Placer { program, stages, offsets: vec![0; bytes.len()], bytes };
    for stage in 0..placer.stages.stages.len() {
        let instructions = program.instructions_of(stage);
        let own = &lives[lives.partition_point(|life| life.first < instructions.start)..];
        placer.place(stage, &own[..own.partition_point(|life| life.first < instructions.end)])?;
    }
    let Placer { stages, offsets, .. } = placer;
    set_offsets(program, &offsets)?;
    program.memory = stages.stages[stages.fullest()].memory;
    program.stages = Some(stages);
    Ok(())
}

struct Placer<'p> {
    program: &'p Program,
    stages: Stages,
    bytes: Vec<u64>,
    offsets: Vec<u64>,
}

/// The room that some buffers take, and the most of it that is in use at once.
struct Packed {
    bytes: u64,
    live: u64,
}

impl Placer<'_> {
    fn place(&mut self, stage: usize, lives: &[Life]) -> Result<(), Error> {
        let mut memory = place_persistent(self.program, self.program.buffers_of(stage), &self.bytes, &mut self.offsets);
        let persistent = memory.peak;

        let sections = self.program.sections_of(stage);
        let section_of = |time: usize| sections.partition_point(|section| section.end <= time);
        let (kept, transient): (Vec<Life>, Vec<Life>) =
            lives.iter().partition(|life| section_of(life.first) != section_of(life.last));
        let transients = self.pack(&transient, persistent);
        let first_slot = persistent + transients.bytes;
        let slots = self.place_slots(stage, &kept, first_slot)?;
        let first_outbox = first_slot.checked_add(slots).ok_or_else(too_large)?;

        memory.peak = self.place_outboxes(stage, first_outbox)?;
        memory.arena = memory.peak - persistent;
        memory.live = memory.arena - transients.bytes + transients.live;
        self.stages.stages[stage].memory = memory;
        Ok(())
    }

    fn pack(&mut self, lives: &[Life], start: u64) -> Packed {
        let first = lives.first().map_or(0, |life| life.first);
        let lives: Vec<Life> =
            lives.iter().map(|life| Life { first: life.first - first, last: life.last - first, ..*life }).collect();
        let size = |life: &Life| padded(self.bytes[life.buffer]);
        let live = most_alive(&lives, size);
        let room = |life: &Life| Room { first: life.first, last: life.last, size: size(life), floor: 0 };
        let rooms: Vec<Room> = lives.iter().map(room).collect();
        let mut bytes = 0;
        for ((life, room), offset) in lives.iter().zip(&rooms).zip(pack(&rooms, live, TRIES_IN_TRAINING)) {
            self.offsets[life.buffer] = start + offset;
            bytes = bytes.max(offset + room.size);
        }
        Packed { bytes, live }
    }

    /// Returns the bytes of all the slots.
    fn place_slots(&mut self, stage: usize, kept: &[Life], start: u64) -> Result<u64, Error> {
        let mut needs = vec![0; self.stages.chunks.len()];
        for chunk in (stage..needs.len()).step_by(self.stages.stages.len()) {
            let buffers: Range<usize> = self.stages.chunks[chunk].buffers.clone();
            let own: Vec<Life> = kept.iter().copied().filter(|life| buffers.contains(&life.buffer)).collect();
            let code = &self.stages.chunks[chunk];
            if own.iter().any(|life| life.last >= code.weight_gradients.end) {
                return Err(Error::new(format!("the update of stage {stage} would read an activation slot")));
            }
            needs[chunk] = self.pack(&own, start).bytes;
            let mut owners: Vec<usize> = own.iter().map(|life| life.buffer).collect();
            owners.sort_unstable();
            let is_in_slot = |&buffer: &usize| owners.binary_search(&self.program.buffers[buffer].owner).is_ok();
            self.stages.chunks[chunk].in_slot = buffers.filter(is_in_slot).collect();
        }
        let mut bytes = 0_u64;
        for users in self.stages.timetable.slot_users(stage) {
            self.stages.stages[stage].slot_offsets.push(usize::try_from(bytes).map_err(|_| too_large())?);
            let size = users.iter().map(|&chunk| needs[chunk]).max().unwrap_or(0);
            bytes = bytes.checked_add(size).ok_or_else(too_large)?;
        }
        Ok(bytes)
    }

    /// Returns where they end.
    fn place_outboxes(&mut self, stage: usize, mut offset: u64) -> Result<u64, Error> {
        let mut message_bytes = [0; 2];
        for instruction in &self.program.instructions[self.program.instructions_of(stage)] {
            if let Action::Send(channel) = instruction.action {
                let bytes: u64 = instruction.inputs.iter().map(|&buffer| padded(self.bytes[buffer])).sum();
                let largest = &mut message_bytes[channel.direction as usize];
                *largest = bytes.max(*largest);
            }
        }
        let narrow = |bytes: u64| usize::try_from(bytes).map_err(|_| too_large());
        for (direction, bytes) in message_bytes.into_iter().enumerate() {
            let depth = self.stages.timetable.depths[stage][direction];
            self.stages.stages[stage].outboxes[direction] =
                Outbox { offset: narrow(offset)?, message_bytes: narrow(bytes)?, depth };
            offset = bytes.checked_mul(depth as u64).and_then(|all| all.checked_add(offset)).ok_or_else(too_large)?;
        }
        Ok(offset)
    }
}
