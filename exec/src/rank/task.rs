//! An instruction as one rank carries it out.

use std::sync::Arc;

use shardwright_ir::{Error, Move, Op, Optimizer, TensorType, ValueId};
use shardwright_passes::{Action, Instruction, Program, When};

use super::carve::Rest;
use super::{Rank, is_first_holder};
use crate::convert::{Local, Remote};
use crate::cpu::{Backward, Call, Draw, MAX_GRADIENTS, Update, floats};
use crate::error::Halt;

enum Work {
    Compute(Op),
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
    /// A CPU has one stream, so what a wait waits for is already done.
    Nothing,
}

pub(super) struct Task {
    value: ValueId,
    work: Work,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    when: When,
}

impl Task {
    pub(super) fn new(program: &Program, instruction: &Instruction, rank: usize) -> Result<Self, Error> {
        let (input, mesh) = (|| &program.buffers()[instruction.inputs[0]], program.mesh());
        let work = match instruction.action {
            Action::Compute(ref op) => Work::Compute(op.clone()),
            Action::Convert { ref step, pack, unpack, .. } => match step.kind {
                Move::Collective(kind) => {
                    let staged = [pack.is_some(), unpack.is_some()];
                    let remote = Remote::new(kind, (&input().ty, &input().layout, step), staged, mesh, rank);
                    Work::Remote { remote, pack, unpack }
                }
                _ => Work::Local(Local::new(&input().ty, &input().layout, step, mesh, rank)),
            },
            Action::Seed => Work::Seed,
            Action::Backward { ref op, ref types, ref saved, ref wanted, .. } => {
                Work::Backward { op: op.clone(), types: types.clone(), saved: saved.to_vec(), wanted: wanted.to_vec() }
            }
            Action::Sum => Work::Sum,
            Action::Accumulate { restart, .. } => Work::Accumulate { restart },
            Action::Square { restart, .. } => {
                Work::Square { restart, counts: is_first_holder(&input().layout, mesh, rank) }
            }
            Action::Update { optimizer, copy, .. } => Work::Update { optimizer, copy },
            Action::Wait => Work::Nothing,
            ref other => return Err(Error::new(format!("CPU ranks cannot run {other:?}"))),
        };
        let Instruction { value, ref inputs, ref outputs, when, .. } = *instruction;
        Ok(Self { value, work, inputs: inputs.to_vec(), outputs: outputs.to_vec(), when })
    }

    pub(super) fn resize(&mut self, sizes: &[usize]) {
        if let Work::Remote { remote, .. } = &mut self.work {
            remote.locate(sizes);
        }
    }
}

impl Rank {
    pub(crate) fn run(&mut self) -> Result<(), Halt> {
        let Self { memory, slots, sizes, turn, earlier, cpu, scratch, .. } = self;
        let step = || turn.ok_or_else(|| Error::new("only a trainer can run a training step"));
        let bytes = |slot: usize| slots[slot].bytes();
        self.received = 0;
        let (is_first, is_last) = turn.map_or((true, true), |turn| (turn.index == 0, turn.is_last));
        for Task { value, work, inputs, outputs, .. } in
            self.tasks.iter().filter(|task| task.when.includes(is_first, is_last))
        {
            let draw = turn.map(|turn| Draw { key: turn.key, node: value.index(), micro_batch: turn.index, earlier });
            let output = |index: usize| outputs.get(index).map_or(0..0, |&slot| bytes(slot));
            match *work {
                Work::Compute(ref op) => {
                    let (rest, [out]) = Rest::around(memory, [output(0)]);
                    // An operand that is updated in place is reached through the result.
                    let operand = |index: usize| match index {
                        0 if op.updates_in_place() => slots[inputs[0]].view(&[], sizes),
                        _ => slots[inputs[index]].view(rest.get(bytes(inputs[index])), sizes),
                    };
                    let result = slots[outputs[0]].view(&[], sizes);
                    let call = Call { op, operands: inputs.len(), operand: &operand, result, draw };
                    cpu.run(&call, out, scratch).map_err(|error| error.within(format!("{value} ({op})")))?;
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
                    self.received +=
                        remote.exchange(&mut *self.peers, rest.get(bytes(pack.unwrap_or(inputs[0]))), out)?;
                    if let Some(unpack) = unpack {
                        let (rest, [out]) = Rest::around(memory, [output(0)]);
                        remote.received.stage(sizes, rest.get(bytes(unpack)), out);
                    }
                }
                Work::Seed => floats(&mut memory[output(0)]).fill(step()?.seed),
                Work::Backward { ref op, ref types, ref saved, ref wanted } => {
                    let (rest, outs) = Rest::<MAX_GRADIENTS>::around(memory, std::array::from_fn(output));
                    let input = |index: usize| slots[inputs[index]].view(rest.get(bytes(inputs[index])), sizes);
                    let saved = &|tensor| saved.iter().position(|&own| own == tensor).map(|index| input(index + 1));
                    let first = slots[outputs[0]].view(&[], sizes);
                    let call = Backward { op, types, incoming: input(0), saved, wanted, first, draw };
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
                Work::Nothing => {}
            }
        }
        Ok(())
    }
}
