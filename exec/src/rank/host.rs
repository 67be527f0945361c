//! A rank on a CPU: its memory, and each instruction as it carries that out.

use std::sync::Arc;

use memmap2::MmapMut;
use shardwright_cpu::{Backward, Call, Cpu, Draw, MAX_OUTPUTS, RingHop, Scratch, Update, floats};
use shardwright_ir::{Error, Move, Op, Optimizer, TensorType, ValueId};
use shardwright_passes::{Action, Instruction, Program, When};

use super::carve::Rest;
use super::{Device, Frame, Slot, is_first_holder};
use crate::communicator::Communicator;
use crate::convert::{Local, Remote};
use crate::courier::{Courier, Link, outboxes_of};
use crate::error::Halt;
use crate::load::Slice;

enum Work {
    Compute(Op),
    AttendBlock(Op),
    Local(Local),
    Remote {
        remote: Remote,
        pack: Option<usize>,
        unpack: Option<usize>,
    },
    Seed,
    Backward {
        op: Op,
        types: Arc<[TensorType]>,
        saved: Vec<usize>,
        wanted: Vec<usize>,
        padding_row: Option<usize>,
    },
    Sum,
    Accumulate {
        restart: bool,
    },
    Square {
        restart: bool,
        counts: bool,
    },
    Update {
        optimizer: Optimizer,
        copy: bool,
    },
    Send(Link),
    Receive(Link),
    /// A CPU has one stream, so what a wait waits for is already done.
    Nothing,
}

struct Task {
    value: ValueId,
    work: Work,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    when: When,
}

impl Task {
    fn new(program: &Program, instruction: &Instruction, rank: usize) -> Result<Self, Error> {
        let (input, mesh) = (|| &program.buffers()[instruction.inputs[0]], program.mesh());
        let position = program.position_of(rank);
        let work = match instruction.action {
            Action::Compute(ref op) => Work::Compute(op.clone()),
            Action::AttendBlock { ref op, .. } => Work::AttendBlock(op.clone()),
            Action::Convert { ref step, pack, unpack, .. } => match step.kind {
                Move::Collective(_) => Work::Remote { remote: Remote::of(program, instruction, rank), pack, unpack },
                _ => Work::Local(Local::new(&input().ty, &input().layout, step, mesh, position)),
            },
            Action::Seed => Work::Seed,
            Action::Backward { ref op, ref types, ref saved, ref wanted, padding_row, .. } => Work::Backward {
                op: op.clone(),
                types: types.clone(),
                saved: saved.to_vec(),
                wanted: wanted.to_vec(),
                padding_row,
            },
            Action::Sum => Work::Sum,
            Action::Accumulate { restart, .. } => Work::Accumulate { restart },
            Action::Square { restart, is_counted, .. } => {
                Work::Square { restart, counts: is_counted && is_first_holder(&input().layout, mesh, position) }
            }
            Action::Update { optimizer, copy, .. } => Work::Update { optimizer, copy },
            Action::Wait => Work::Nothing,
            Action::Send(channel) => Work::Send(Link::new(program, channel, rank)),
            Action::Receive(channel) => Work::Receive(Link::new(program, channel, rank)),
            Action::SumOverStages(_) => {
                Work::Remote { remote: Remote::of(program, instruction, rank), pack: None, unpack: None }
            }
            ref other => return Err(Error::new(format!("CPU ranks cannot run {other:?}"))),
        };
        let Instruction { value, ref inputs, ref outputs, when, .. } = *instruction;
        Ok(Self { value, work, inputs: inputs.to_vec(), outputs: outputs.to_vec(), when })
    }
}

pub(crate) struct Host {
    memory: MmapMut,
    /// One for each instruction of the rank's stage, from `first_instruction` on.
    tasks: Vec<Task>,
    first_instruction: usize,
    cpu: Cpu,
    scratch: Box<Scratch>,
    peers: Box<dyn Communicator + Send>,
    courier: Box<dyn Courier>,
}

impl Host {
    /// Maps the rank's memory, and reads these slices into it.
    pub(crate) fn load<'a>(
        (program, rank, frame): (&Program, usize, &Frame),
        mut slices: impl Iterator<Item = (usize, Slice<'a>)>,
        peers: Box<dyn Communicator + Send>,
        courier: Box<dyn Courier>,
    ) -> Result<Self, Error> {
        let stage = program.stage_of_rank(rank);
        // The courier holds the outboxes.
        let outboxes: usize = outboxes_of(program, rank).iter().map(|outbox| outbox.depth * outbox.message_bytes).sum();
        let peak = program.memory_of(stage).peak - outboxes as u64;
        let mut memory = MmapMut::map_anon(usize::try_from(peak).unwrap_or(usize::MAX).max(1)).map_err(|error| {
            Error::new(format!("cannot allocate {peak} bytes: {error}")).with_help("plan under a smaller memory budget")
        })?;
        // Huge pages spare the weights' stream a page walk every 4 KiB. Without them it is only slower.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        slices.try_for_each(|(buffer, slice)| slice.read(&mut memory[frame.slots[buffer].bytes()]))?;
        let instructions = program.instructions_of(stage);
        let first_instruction = instructions.start;
        let tasks = program.instructions()[instructions].iter().map(|one| Task::new(program, one, rank));
        let tasks = tasks.collect::<Result<_, _>>()?;
        Ok(Self { memory, tasks, first_instruction, cpu: Cpu::best(), scratch: Scratch::new(), peers, courier })
    }
}

impl Device for Host {
    fn resize(&mut self, frame: &Frame) -> Result<(), Error> {
        for task in &mut self.tasks[frame.section_from(self.first_instruction)] {
            if let Work::Remote { remote, .. } = &mut task.work {
                remote.locate(&frame.sizes);
            }
        }
        Ok(())
    }

    fn write(&mut self, slot: &Slot, fill: &dyn Fn(&mut [u8])) -> Result<(), Error> {
        fill(&mut self.memory[slot.bytes()]);
        Ok(())
    }

    fn read(&mut self, slot: &Slot) -> Result<&[u8], Error> {
        Ok(&self.memory[slot.bytes()])
    }

    fn flush(&mut self) {
        self.courier.flush();
    }

    #[cfg(test)]
    fn choose(&mut self, cpu: Cpu) {
        self.cpu = cpu;
    }

    fn run(&mut self, frame: &Frame) -> Result<u64, Halt> {
        let Self { memory, tasks, first_instruction, cpu, scratch, peers, courier } = self;
        let Frame { slots, sizes, micro_batch, earlier, .. } = frame;
        let tasks = &tasks[frame.section_from(*first_instruction)];
        let step = || micro_batch.ok_or_else(|| Error::new("only a trainer can run a training step"));
        let (bytes, mut received) = (|slot: usize| slots[slot].bytes(), 0);
        for Task { value, work, inputs, outputs, .. } in tasks.iter().filter(|task| frame.includes(task.when)) {
            let draw = micro_batch.map(|micro_batch| Draw {
                key: micro_batch.key,
                node: value.index(),
                micro_batch: micro_batch.index,
                earlier,
            });
            let output = |index: usize| outputs.get(index).map_or(0..0, |&slot| bytes(slot));
            match *work {
                Work::Compute(ref op) => {
                    let (rest, [out, workspace]) = Rest::around(memory, [output(0), output(1)]);
                    // An operand that is updated in place is reached through the result.
                    let operand = |index: usize| match index {
                        0 if op.updates_in_place() => slots[inputs[0]].view(&[], sizes),
                        _ => slots[inputs[index]].view(rest.get(bytes(inputs[index])), sizes),
                    };
                    let result = slots[outputs[0]].view(&[], sizes);
                    let call = Call { op, operands: inputs.len(), operand: &operand, result, draw };
                    match *op {
                        Op::Experts(experts) => cpu.mix(&call, experts, out, workspace, scratch),
                        _ => cpu.run(&call, out, scratch).map_err(|error| error.within(format!("{value} ({op})")))?,
                    }
                }
                Work::AttendBlock(ref op) => {
                    let (rest, [out, log_sum_exp]) = Rest::around(memory, [output(0), output(1)]);
                    let operand = |index: usize| slots[inputs[index]].view(rest.get(bytes(inputs[index])), sizes);
                    let call =
                        Call { op, operands: 3, operand: &operand, result: slots[outputs[0]].view(&[], sizes), draw };
                    let before = (inputs.len() > 3).then(|| [3, 4].map(operand));
                    let hop = RingHop { before, log_sum_exp: floats(log_sum_exp) };
                    cpu.attend_block(&call, hop, out, scratch)
                        .map_err(|error| error.within(format!("{value} ({op})")))?;
                }
                Work::Local(ref local) => {
                    let (rest, [out]) = Rest::around(memory, [output(0)]);
                    local.run(sizes, rest.get(bytes(inputs[0])), out);
                }
                Work::Remote { ref remote, pack, unpack } => {
                    if let Some(pack) = pack {
                        let (rest, [out]) = Rest::around(memory, [bytes(pack)]);
                        remote.sent.stage(sizes, rest.get(bytes(inputs[0])), out);
                    }
                    let (rest, [out]) = Rest::around(memory, [bytes(unpack.unwrap_or(outputs[0]))]);
                    received += remote.exchange(&mut **peers, rest.get(bytes(pack.unwrap_or(inputs[0]))), out)?;
                    if let Some(unpack) = unpack {
                        let (rest, [out]) = Rest::around(memory, [output(0)]);
                        remote.received.stage(sizes, rest.get(bytes(unpack)), out);
                    }
                }
                Work::Seed => floats(&mut memory[output(0)]).fill(step()?.seed),
                Work::Backward { ref op, ref types, ref saved, ref wanted, padding_row } => {
                    let (rest, outs) = Rest::<MAX_OUTPUTS>::around(memory, std::array::from_fn(output));
                    let input = |index: usize| slots[inputs[index]].view(rest.get(bytes(inputs[index])), sizes);
                    let saved = &|tensor| saved.iter().position(|&own| own == tensor).map(|index| input(index + 1));
                    let first = slots[outputs[0]].view(&[], sizes);
                    let call = Backward { op, types, incoming: input(0), saved, wanted, first, draw, padding_row };
                    cpu.backward(&call, outs, scratch)
                        .map_err(|e| e.within(format!("the gradient of {value} ({op})")))?;
                }
                Work::Sum | Work::Accumulate { .. } => {
                    let adds = matches!(*work, Work::Accumulate { restart } if !restart || step()?.index > 0);
                    let (rest, [out]) = Rest::around(memory, [output(0)]);
                    let terms = [inputs[0], inputs[inputs.len() - 1]]
                        .map(|slot| slots[slot].view(rest.get(bytes(slot)), sizes));
                    cpu.sum(&terms[..inputs.len()], adds, slots[outputs[0]].dtype, out);
                }
                Work::Square { restart, counts } => {
                    let gradient = slots[inputs[0]].view(&memory[bytes(inputs[0])], sizes);
                    let squares = if counts { cpu.squares(&gradient) } else { 0.0 };
                    let total = &mut floats(&mut memory[output(0)])[0];
                    *total = (squares + if restart { 0.0 } else { f64::from(*total) }) as f32;
                }
                Work::Update { optimizer, copy } => {
                    let (state, copy) = outputs.split_at(outputs.len() - usize::from(copy));
                    let written = [state.first(), state.get(1), state.get(2), copy.first()];
                    let (rest, [weight, mean, square, rounded]) =
                        Rest::around(memory, written.map(|slot| slot.map_or(0..0, |&slot| bytes(slot))));
                    cpu.update(Update {
                        optimizer,
                        rule: step()?.rule,
                        gradient: slots[inputs[0]].view(rest.get(bytes(inputs[0])), sizes),
                        squares: bytemuck::pod_read_unaligned(rest.get(bytes(inputs[1]))),
                        weight: floats(weight),
                        moments: [mean, square].map(floats),
                        copy: copy.first().map(|&slot| (slots[slot].dtype, rounded)),
                    })?;
                }
                Work::Send(link) => {
                    let fill = |message: &mut Vec<u8>| {
                        for &input in inputs {
                            message.extend_from_slice(&memory[bytes(input)]);
                        }
                    };
                    courier.send(link, &fill)?;
                }
                Work::Receive(link) => {
                    let length: usize = outputs.iter().map(|&output| slots[output].length).sum();
                    courier.receive(link, length, &mut |mut message| {
                        for &output in outputs {
                            let (tensor, rest) = message.split_at(slots[output].length);
                            memory[bytes(output)].copy_from_slice(tensor);
                            message = rest;
                        }
                    })?;
                    received += length as u64;
                }
                Work::Nothing => {}
            }
        }
        Ok(received)
    }
}
