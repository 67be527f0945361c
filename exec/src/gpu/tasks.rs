//! A program as one rank's launches and collectives, at the run-time sizes of the moment.

use std::collections::BTreeMap;
use std::ops::Range;

use shardwright_cuda::Function;
use shardwright_cuda::kernels::{Address, Launch, Operand, Script};
use shardwright_ir::{Error, Op, Shape};
use shardwright_passes::{Action, Instruction, Program, When};

use super::Trade;
use super::courier::Message;
use super::order::{self, Item};
use crate::convert::{Local, Remote};
use crate::copy::{Block, Transfer};
use crate::courier::Link;
use crate::rank::{Frame, is_first_holder};

pub(super) struct Task {
    pub(super) work: Work,
    pub(super) lane: usize,
    pub(super) when: When,
    /// The first instruction of its section.
    section: usize,
}

pub(super) enum Work {
    /// `functions` has that of each of our kernels among the launches, once the card has loaded them.
    Launches {
        of: Origin,
        launches: Vec<Launch>,
        functions: Vec<&'static Function>,
    },
    Exchange(Vec<Trade>),
    Send(Message),
    Receive(Message),
    Fork,
    End(usize),
    Join(usize),
}

/// What some launches are made from: an instruction, by its index.
pub(super) enum Origin {
    /// With whether it reads its inputs: of the ranks that hold a gradient, only the first counts its squares.
    Kernels(usize, bool),
    Local(usize, Local),
    /// The copies before a collective, or after it.
    Staging(usize, Remote, bool),
}

/// The launches of a task, which the next may absorb.
struct Neighbour<'a> {
    launches: &'a mut Vec<Launch>,
    /// Its section, lane and condition. Tasks that agree in those always run together.
    turn: (usize, usize, When),
}

/// A rank's tasks, in the order in which it issues them.
pub(super) struct Tasks {
    pub(super) all: Vec<Task>,
    instructions: Vec<Instruction>,
    /// Where the buffers' offsets count from.
    memory: Address,
    /// The whole literal of each instruction that is a constant.
    literals: BTreeMap<usize, Address>,
}

/// An instruction in words, for an error.
pub(super) fn describe(instruction: &Instruction) -> String {
    match (&instruction.action, instruction.collective()) {
        (Action::Compute(op) | Action::AttendBlock { op, .. }, _) => format!("{} ({op})", instruction.value),
        (Action::Backward { op, .. }, _) => format!("the gradient of {} ({op})", instruction.value),
        (_, Some(kind)) => format!("the {kind} of {}", instruction.value),
        (Action::Receive(channel), _) => format!("the message from stage {}", channel.from),
        (Action::SumOverStages(_), _) => format!("the sum of {} over the stages", instruction.value),
        _ => instruction.value.to_string(),
    }
}

impl Tasks {
    pub(super) fn new(
        program: &Program,
        rank: usize,
        memory: Address,
        literals: BTreeMap<usize, Address>,
    ) -> Result<Self, Error> {
        let (mesh, instructions) = (program.mesh(), program.instructions());
        let position = program.position_of(rank);
        let input = |index: usize| &program.buffers()[instructions[index].inputs[0]];
        let remote = |index: usize| Remote::of(program, &instructions[index], rank);
        let local = |index: usize| match &instructions[index].action {
            Action::Convert { step, .. } => {
                Origin::Local(index, Local::new(&input(index).ty, &input(index).layout, step, mesh, position))
            }
            Action::Square { is_counted, .. } => {
                Origin::Kernels(index, *is_counted && is_first_holder(&input(index).layout, mesh, position))
            }
            _ => Origin::Kernels(index, true),
        };
        let launches = |of| Work::Launches { of, launches: Vec::new(), functions: Vec::new() };
        let trade = |instruction| Trade { instruction, remote: remote(instruction), send: 0, receive: 0 };
        let message = |instruction, channel| Message {
            instruction,
            link: Link::new(program, channel, rank),
            tensors: Vec::new(),
        };
        let task = |order::Entry { item, lane, when, section }| {
            let work = match item {
                Item::Local(index) => launches(local(index)),
                Item::Pack(index) => launches(Origin::Staging(index, remote(index), true)),
                Item::Unpack(index) => launches(Origin::Staging(index, remote(index), false)),
                Item::Exchange(members) => Work::Exchange(members.into_iter().map(trade).collect()),
                Item::Message(index) => match instructions[index].action {
                    Action::Send(channel) => Work::Send(message(index, channel)),
                    Action::Receive(channel) => Work::Receive(message(index, channel)),
                    _ => unreachable!("only those are messages"),
                },
                Item::Fork => Work::Fork,
                Item::End(batch) => Work::End(batch),
                Item::Join(batch) => Work::Join(batch),
            };
            Task { work, lane, when, section }
        };
        let all = order::entries(program, program.stage_of_rank(rank))?.into_iter().map(task).collect();
        Ok(Self { all, instructions: instructions.to_vec(), memory, literals })
    }

    pub(super) fn describe(&self, instruction: usize) -> String {
        self.instructions.get(instruction).map(describe).unwrap_or_default()
    }

    /// The positions of the tasks of some whole sections.
    pub(super) fn of(&self, sections: &Range<usize>) -> Range<usize> {
        let before = |instruction: usize| self.all.partition_point(|task| task.section < instruction);
        before(sections.start)..before(sections.end)
    }

    /// Makes every launch of the frame's section anew, and finds every collective's pieces.
    pub(super) fn resize(
        &mut self,
        Frame { slots, sizes, section, .. }: &Frame,
        mut script: Script,
    ) -> Result<(), Error> {
        let tasks = self.of(section);
        let address = |buffer: usize| self.memory + slots[buffer].offset as Address;
        let operand = |&buffer: &usize| {
            let (slot, dims) = (&slots[buffer], 0..slots[buffer].shape.len());
            Operand {
                address: address(buffer),
                dtype: slot.dtype,
                shape: slot.shape.clone(),
                held: dims.clone().map(|dim| slot.extent.indices(dim)).collect(),
                whole: dims.clone().map(|dim| slot.extent.whole(dim, sizes)).collect(),
                leading: dims.clone().next().map(|dim| slot.extent.size(dim)),
            }
        };
        // What a collective sends from and receives into.
        let ends = |one: &Instruction| {
            let [pack, unpack] = order::staging(one);
            [pack.unwrap_or(one.inputs[0]), unpack.unwrap_or(one.outputs[0])].map(address)
        };
        let mut previous: Option<Neighbour<'_>> = None;
        for task in &mut self.all[tasks] {
            let turn = (task.section, task.lane, task.when);
            let neighbour = previous.take().filter(|previous| previous.turn == turn);
            match &mut task.work {
                Work::Launches { of, launches, .. } => {
                    match of {
                        &mut Origin::Kernels(index, reads) => {
                            let one = &self.instructions[index];
                            let mut inputs: Vec<Operand> = one.inputs.iter().filter(|_| reads).map(operand).collect();
                            let outputs: Vec<Operand> = one.outputs.iter().map(operand).collect();
                            if let Action::Compute(Op::Constant(literal)) = &one.action {
                                let (address, shape) =
                                    (self.literals[&index], Shape::from_slice(literal.tensor().shape()));
                                inputs.push(Operand { address, shape, ..outputs[0].clone() });
                            }
                            script
                                .instruction((index, one), &inputs, &outputs)
                                .map_err(|error| error.within(describe(one)))?;
                        }
                        Origin::Local(index, local) => {
                            let (input, output) =
                                (self.instructions[*index].inputs[0], self.instructions[*index].outputs[0]);
                            match local {
                                Local::Copy(transfer) => {
                                    copy(&mut script, transfer, sizes, [output, input].map(address))
                                }
                                Local::Zero => script.zero(address(output), slots[output].length),
                            }
                        }
                        Origin::Staging(index, remote, packs) => {
                            remote.locate(sizes);
                            let one = &self.instructions[*index];
                            let ([send, receive], pieces) =
                                (ends(one), if *packs { &remote.sent } else { &remote.received });
                            for (transfer, part) in pieces.transfers.iter().zip(&pieces.parts) {
                                let ends = match part.start as Address {
                                    start if *packs => [send + start, address(one.inputs[0])],
                                    start => [address(one.outputs[0]), receive + start],
                                };
                                copy(&mut script, transfer, sizes, ends);
                            }
                        }
                    }
                    if let Some(earlier) = neighbour
                        && script.absorb_previous()
                    {
                        earlier.launches.clear();
                    }
                    *launches = script.take();
                    previous = Some(Neighbour { launches, turn });
                }
                Work::Exchange(trades) => {
                    for trade in trades {
                        trade.remote.locate(sizes);
                        [trade.send, trade.receive] = ends(&self.instructions[trade.instruction]);
                    }
                }
                Work::Send(message) | Work::Receive(message) => {
                    let one = &self.instructions[message.instruction];
                    let buffers = one.inputs.iter().chain(&one.outputs);
                    message.tensors = buffers.map(|&buffer| (address(buffer), slots[buffer].length)).collect();
                }
                Work::Fork | Work::End(_) | Work::Join(_) => {}
            }
        }
        Ok(())
    }
}

/// The addresses are the target's and the source's.
fn copy(script: &mut Script, transfer: &Transfer, sizes: &[usize], addresses: [Address; 2]) {
    for Block { first, dims, width } in transfer.blocks(sizes) {
        script.copy(&dims, width, [0, 1].map(|side| addresses[side] + (first[side] * width) as Address));
    }
}
