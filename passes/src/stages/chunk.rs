//! A chunk of a graph, and what crosses its two cuts.
//!
//! A value goes through every chunk between its op and its last user. Inputs, weights and state never travel: each chunk that
//! reads one has its own.

use std::ops::Range;

use shardwright_ir::{Graph, Layout, Op, Pipelining, ValueId};

use super::{Channel, Shape, Work};
use crate::lower::Lowering;
use crate::{Action, Flow};

#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    shape: Shape,
    number: usize,
    /// The indices of its nodes.
    pub(crate) nodes: Range<usize>,
    /// The first and the last of those.
    ends: [ValueId; 2],
    /// The weights and the state that it reads.
    sources: Vec<ValueId>,
    /// The values that are alive at its first cut, and at its second.
    incoming: Vec<ValueId>,
    outgoing: Vec<ValueId>,
}

/// The chunks of a checked plan.
pub(super) fn chunks(graph: &Graph, pipelining: &Pipelining, shape: Shape) -> Vec<Chunk> {
    let values: Vec<ValueId> = graph.values().collect();
    let bounds = [&[0], &pipelining.cuts[..], &[values.len()]].concat();
    let chunk = |(number, bounds): (usize, &[usize])| Chunk {
        shape,
        number,
        nodes: bounds[0]..bounds[1],
        ends: [values[bounds[0]], values[bounds[1] - 1]],
        sources: Vec::new(),
        incoming: Vec::new(),
        outgoing: Vec::new(),
    };
    let mut chunks: Vec<Chunk> = bounds.windows(2).enumerate().map(chunk).collect();
    for &value in &values {
        let readers = pipelining.readers(graph, value);
        match graph.node(value).op() {
            Op::Input => {}
            Op::Parameter | Op::State => readers.iter().for_each(|&reader| chunks[reader].sources.push(value)),
            _ => {
                for sender in pipelining.chunk_of(value)..readers[readers.len() - 1] {
                    chunks[sender].outgoing.push(value);
                    chunks[sender + 1].incoming.push(value);
                }
            }
        }
    }
    chunks
}

/// Those of the values at a cut whose gradients come back through it.
fn with_gradients(flow: &Flow<'_>, values: &[ValueId], cut: usize) -> Vec<ValueId> {
    let comes_back = |&value: &ValueId| {
        let mut users = flow.graph().users(value);
        value == flow.loss() || users.any(|(user, operand)| user.index() >= cut && flow.wants(user, operand))
    };
    values.iter().copied().filter(comes_back).collect()
}

impl Lowering<'_> {
    /// Starts the forward pass. Without a chunk, the whole graph is lowered and there is nothing to do.
    pub(crate) fn begin_forward(&mut self) {
        let Some(chunk) = self.chunk.clone() else { return };
        for &source in &chunk.sources {
            self.emit_node(source);
        }
        let Some(channel) = chunk.shape.incoming(Work::Forward, chunk.number) else { return };
        let stage = self.stage;
        let buffers =
            self.receive(chunk.ends[0], channel, &chunk.incoming, |value| stage.nodes[value.index()].result.to());
        for (value, buffer) in chunk.incoming.iter().zip(buffers) {
            self.nodes[value.index()].held = Some(buffer);
        }
    }

    /// Hands the live values on to the next chunk, or else gives the outputs.
    pub(crate) fn end_forward(&mut self) {
        let onward = |chunk: &Chunk| chunk.shape.outgoing(Work::Forward, chunk.number);
        let Some((chunk, channel)) = self.chunk.as_deref().and_then(|chunk| Some((chunk, onward(chunk)?))) else {
            return self.outputs();
        };
        let buffers: Vec<usize> = chunk.outgoing.iter().filter_map(|value| self.nodes[value.index()].held).collect();
        self.program.push(chunk.ends[1], Action::Send(channel), &buffers, &[]);
    }

    /// Starts `sums` with the gradients that the next chunk sends, or else with the loss's own.
    pub(crate) fn begin_backward(&mut self, flow: &Flow<'_>, sums: &mut [Option<usize>]) {
        let backward = |chunk: &Chunk| chunk.shape.incoming(Work::Backward, chunk.number);
        let chunk = self.chunk.clone();
        let Some((chunk, channel)) = chunk.as_deref().and_then(|chunk| Some((chunk, backward(chunk)?))) else {
            sums[flow.loss().index()] = Some(self.program.seed(flow));
            return;
        };
        let values = with_gradients(flow, &chunk.outgoing, chunk.nodes.end);
        let stage = self.stage;
        let layout = |value: ValueId| {
            &stage.nodes[value.index()].gradient.as_ref().expect("the checker has seen its gradient").result.from
        };
        for (value, buffer) in values.iter().zip(self.receive(chunk.ends[1], channel, &values, layout)) {
            sums[value.index()] = Some(buffer);
        }
    }

    /// Hands the gradients of what the chunk received back to the one before it.
    pub(crate) fn end_backward(&mut self, flow: &Flow<'_>, sums: &[Option<usize>]) {
        let Some(chunk) = &self.chunk else { return };
        let Some(channel) = chunk.shape.outgoing(Work::Backward, chunk.number) else { return };
        let sum = |value: ValueId| sums[value.index()].expect("this chunk or a later one has given it a term");
        let buffers: Vec<usize> =
            with_gradients(flow, &chunk.incoming, chunk.nodes.start).into_iter().map(sum).collect();
        self.program.push(chunk.ends[0], Action::Send(channel), &buffers, &[]);
    }

    fn receive<'l>(
        &mut self,
        beside: ValueId,
        channel: Channel,
        values: &[ValueId],
        layout: impl Fn(ValueId) -> &'l Layout,
    ) -> Vec<usize> {
        let buffers: Vec<usize> =
            values.iter().map(|&value| self.program.buffer(self.graph.ty(value), layout(value), None)).collect();
        self.program.push(beside, Action::Receive(channel), &[], &buffers);
        buffers
    }
}
