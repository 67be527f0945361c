//! The order in which a rank puts a program on its streams.
//!
//! Neighbouring instructions of one background stream are a batch, which starts once the main stream has come that far. Within a
//! batch, collectives of one kind over the same axes become one grouped call, as the cost model assumes: what each needs
//! moves before the call, and what needs one moves after it.
//!
//! Invariant: the order depends on the program alone, so every rank makes the same calls to its peers.

use std::ops::Range;

use shardwright_ir::{Error, Op};
use shardwright_passes::{Action, Instruction, Program, When};

/// Instructions are named by their index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Item {
    /// An instruction that needs no peer.
    Local(usize),
    /// The copies before a collective, and after it.
    Pack(usize),
    Unpack(usize),
    Exchange(Vec<usize>),
    /// A message to another pipeline stage, or from one.
    Message(usize),
    /// A batch begins: its stream waits for the main one.
    Fork,
    /// The batch with this number ends.
    End(usize),
    /// The main stream waits for the end of a batch.
    Join(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) item: Item,
    pub(super) lane: usize,
    pub(super) when: When,
    /// The first instruction of its section.
    pub(super) section: usize,
}

/// The buffers that a collective is packed into, and unpacked from.
pub(super) fn staging(instruction: &Instruction) -> [Option<usize>; 2] {
    if let Action::Convert { pack, unpack, .. } = instruction.action { [pack, unpack] } else { [None; 2] }
}

fn buffers(instruction: &Instruction) -> impl Iterator<Item = usize> {
    instruction.inputs.iter().chain(&instruction.outputs).copied().chain(staging(instruction).into_iter().flatten())
}

/// The entries of one pipeline stage, section by section.
pub(super) fn entries(program: &Program, stage: usize) -> Result<Vec<Entry>, Error> {
    let mut order = Order { program, entries: Vec::new(), open: Vec::new(), section: 0 };
    let mut batches = 0;
    // For each buffer, the latest batch that has touched it.
    let mut latest = vec![None; program.buffers().len()];
    let sections = program.sections_of(stage);
    let instructions: Vec<(usize, &Instruction)> =
        program.instructions_of(stage).map(|index| (index, &program.instructions()[index])).collect();
    for run in instructions.chunk_by(|a, b| a.1.background && a.1.lane() == b.1.lane()) {
        order.section = sections[sections.partition_point(|section| section.end <= run[0].0)].start;
        match *run {
            [(_, wait @ Instruction { action: Action::Wait, .. })] => {
                let batch = wait.inputs.iter().filter_map(|&buffer| latest[buffer]).max();
                if let Some(batch) = batch {
                    order.push(Item::Join(batch), 0, wait.when);
                }
            }
            [(index, one @ Instruction { action: Action::Send(_) | Action::Receive(_), .. })] => {
                order.push(Item::Message(index), 0, one.when);
            }
            [(index, one @ Instruction { action: Action::SumOverStages(_), .. })] => {
                order.push(Item::Exchange(vec![index]), 0, one.when);
            }
            [(index, one)] if !one.background => {
                order.add(index, one);
                order.close();
            }
            _ => {
                let lane = run[0].1.lane() as usize;
                order.push(Item::Fork, lane, When::Always);
                for &(index, one) in run {
                    // The workspace and cuBLAS belong to the main stream.
                    let light = matches!(one.action, Action::Convert { .. } | Action::Sum | Action::Accumulate { .. });
                    if !(light || matches!(one.action, Action::Compute(Op::Cast(_)))) {
                        return Err(Error::new(format!("GPU ranks cannot run {:?} in the background", one.action)));
                    }
                    buffers(one).for_each(|buffer| latest[buffer] = Some(batches));
                    order.add(index, one);
                }
                order.close();
                order.push(Item::End(batches), lane, When::Always);
                batches += 1;
            }
        }
    }
    Ok(order.entries)
}

struct Order<'a> {
    program: &'a Program,
    entries: Vec<Entry>,
    /// No two of these touch the same bytes, so they may go out in any order.
    open: Vec<Call>,
    section: usize,
}

/// A grouped call that more collectives may join.
#[derive(Default)]
struct Call {
    members: Vec<usize>,
    /// What must follow it.
    after: Vec<Entry>,
    /// The bytes that it and those touch, on the fullest rank.
    touched: Vec<Range<usize>>,
}

impl Order<'_> {
    fn push(&mut self, item: Item, lane: usize, when: When) {
        self.entries.push(Entry { item, lane, when, section: self.section });
    }

    fn add(&mut self, index: usize, one: &Instruction) {
        let program = self.program;
        let bytes = |buffer: usize| {
            let buffer = &program.buffers()[buffer];
            buffer.offset..buffer.offset + buffer.layout.local_bytes(&buffer.ty, &[]) as usize
        };
        let touched: Vec<Range<usize>> = buffers(one).map(bytes).collect();
        let meets = |theirs: &Range<usize>| touched.iter().any(|own| own.start < theirs.end && theirs.start < own.end);
        let depends_on = |call: &Call| call.touched.iter().any(meets);
        let section = self.section;
        let entry = |item| Entry { item, lane: one.lane() as usize, when: one.when, section };
        if one.collective().is_none() {
            // It waits for the latest call that it depends on, and the others go out now.
            let latest = self.open.iter().rfind(|call| depends_on(call)).map(|call| call.members[0]);
            self.close_if(|call| depends_on(call) && Some(call.members[0]) != latest);
            match self.open.iter_mut().find(|call| depends_on(call)) {
                Some(call) => {
                    call.after.push(entry(Item::Local(index)));
                    call.touched.extend(touched);
                }
                None => self.entries.push(entry(Item::Local(index))),
            }
            return;
        }
        self.close_if(depends_on);
        let is_alike = |call: &Call| program.call_of(&program.instructions()[call.members[0]]) == program.call_of(one);
        let position = self.open.iter().position(is_alike).unwrap_or(self.open.len());
        if position == self.open.len() {
            self.open.push(Call::default());
        }
        let call = &mut self.open[position];
        let [pack, unpack] = staging(one);
        self.entries.extend(pack.map(|_| entry(Item::Pack(index))));
        call.members.push(index);
        call.after.extend(unpack.map(|_| entry(Item::Unpack(index))));
        call.touched.extend(touched);
    }

    fn close(&mut self) {
        self.close_if(|_| true);
    }

    fn close_if(&mut self, is_due: impl Fn(&Call) -> bool) {
        let due: Vec<Call> = self.open.extract_if(.., |call| is_due(call)).collect();
        for Call { members, after, .. } in due {
            let first = &self.program.instructions()[members[0]];
            self.push(Item::Exchange(members), first.lane() as usize, first.when);
            self.entries.extend(after);
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwright_comm::Cluster;
    use shardwright_ir::{
        Builder, Collective, DType, Demand, Error, Graph, Optimizer, Phase, Pin, Placement, Plan, Reduction, Training,
    };
    use shardwright_search::{Candidate, Limits, Search, ZeroPin};

    use super::{Item, Program, entries};

    fn three_weights() -> Result<Graph, Error> {
        let mut b = Builder::new();
        let mut x = b.input("x", DType::Bf16, [64, 512])?;
        for name in ["first", "second", "third"] {
            let weight = b.parameter(name, DType::Bf16, [512, 512])?;
            x = b.linear(x, weight, None)?;
        }
        let wide = b.cast(x, DType::F32)?;
        let loss = b.reduce(Reduction::Sum, wide, &[0, 1], false)?;
        b.output("loss", loss)?;
        b.finish()
    }

    fn data_parallel(graph: &Graph, cluster: &Cluster, zero: u8, micro_batches: usize) -> Plan {
        let mut candidate = Candidate::new("dp=2".parse().unwrap());
        let axis = candidate.mesh.axis("dp").unwrap();
        candidate.zero = Some(ZeroPin::new(zero, Some(axis)));
        candidate
            .pins
            .extend(graph.parameters().map(|weight| Pin::new(weight, Demand::Read(axis, Placement::Replicate))));
        let phases = [Phase::new("micro-batch", Vec::new(), micro_batches)];
        let search = Search::training(graph, cluster, &phases, Training::new(Optimizer::AdamW, micro_batches), None);
        search.unwrap().best(&[candidate], &Limits::default()).unwrap().plan
    }

    #[test]
    fn gathers_that_are_priced_as_one_call_are_one_even_with_another_between_them() {
        let graph = three_weights().unwrap();
        let cluster = Cluster::preset("h100:2").unwrap();
        let second = graph.parameters().nth(1).unwrap().index();
        for (micro_batches, expected) in [(1, vec![3]), (2, vec![2, 1])] {
            let [mut plan, refreshed] = [3, 2].map(|zero| data_parallel(&graph, &cluster, zero, micro_batches));
            plan.stages[0].nodes[second] = refreshed.stages[0].nodes[second].clone();
            let program = Program::new(&graph, &plan, &cluster).unwrap();
            let gathers_weights = |index: usize| {
                let instruction = &program.instructions()[index];
                instruction.background && instruction.collective() == Some(Collective::AllGather)
            };
            let members = entries(&program, 0).unwrap().into_iter().filter_map(|entry| match entry.item {
                Item::Exchange(members) if gathers_weights(members[0]) => Some(members.len()),
                _ => None,
            });
            assert_eq!(members.collect::<Vec<_>>(), expected);
        }
    }
}
