//! Partitioning: a checked plan becomes instructions and buffers.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_comm::Cluster;
use shardwright_ir::{DType, Error, Graph, Layout, MAX_ELEMENTS, Op, Plan, Route, Stage, TensorType, ValueId};
use smallvec::SmallVec;

use crate::stages::chunk::Chunk;
use crate::time::workspace_bytes;
use crate::{Action, Program, Source, check};

/// The buffers of one node.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lowered {
    /// Its operands as it reads them, and then its result as it produces it.
    pub(crate) tensors: SmallVec<[usize; 5]>,
    /// Its result as it is held. An input has none, but a buffer for each layout that it is read in.
    pub(crate) held: Option<usize>,
    /// What ring attention saves for its backward, beside its tensors.
    pub(crate) log_sum_exp: Option<usize>,
}

impl Lowered {
    pub(crate) fn buffers(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().copied().chain(self.held).chain(self.log_sum_exp)
    }
}

/// The buffers that an op has written.
pub(crate) struct Computed {
    pub(crate) result: usize,
    pub(crate) log_sum_exp: Option<usize>,
}

impl Program {
    /// Emits an op whose result has bytes of its own, with the casts that a CPU needs around it.
    pub(crate) fn compute(&mut self, graph: &Graph, value: ValueId, operands: &[usize], layout: &Layout) -> Computed {
        let node = graph.node(value);
        let op = node.op();
        let mut inputs = SmallVec::<[usize; 5]>::from_slice(operands);
        for (index, (input, &operand)) in inputs.iter_mut().zip(node.operands()).enumerate() {
            if self.for_cpu && op.is_widened_on_cpu(Some(index), graph.ty(operand).dtype()) {
                *input = self.cast(operand, *input, DType::F32);
            }
        }
        let dtype = node.ty().dtype();
        let is_widened = self.for_cpu && op.is_widened_on_cpu(None, dtype);
        let output = self.buffer(&node.ty().with_dtype(if is_widened { DType::F32 } else { dtype }), layout, None);
        let log_sum_exp = self.ring_of(op, &inputs).map(|ring| self.ring_forward(value, op, &ring, &inputs, output));
        if log_sum_exp.is_none() {
            let outputs: SmallVec<[usize; 2]> =
                [output].into_iter().chain(self.workspace(graph, value, &inputs)).collect();
            self.push(value, Action::Compute(op.clone()), &inputs, &outputs);
        }
        Computed { result: self.in_dtype(value, output, dtype), log_sum_exp }
    }

    /// A buffer that an op's kernels may use as they like, if they need one. It is the last output of their instruction.
    pub(crate) fn workspace(&mut self, graph: &Graph, value: ValueId, operands: &[usize]) -> Option<usize> {
        let bytes = workspace_bytes(graph, value, |operand| &self.buffers[operands[operand]].layout, self.for_cpu)?;
        let ty = TensorType::new(DType::U8, [bytes.min(MAX_ELEMENTS)]).expect("it is within the limit");
        Some(self.buffer(&ty, &Layout::replicated(), None))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Lowering<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) stage: &'a Stage,
    /// In a pipeline, the part of the graph that is lowered.
    pub(crate) chunk: Option<Arc<Chunk>>,
    pub(crate) program: Program,
    pub(crate) nodes: Vec<Lowered>,
    slices: HashMap<(ValueId, Layout), usize>,
}

impl<'a> Lowering<'a> {
    /// The lowering of a whole graph.
    pub(crate) fn new(graph: &'a Graph, plan: &'a Plan, cluster: &Cluster) -> Result<Self, Error> {
        Ok(Self::of(graph, plan, None, Self::checked_program(graph, plan, cluster)?))
    }

    /// Checks a plan, and gives its program with no instructions yet.
    pub(crate) fn checked_program(graph: &Graph, plan: &Plan, cluster: &Cluster) -> Result<Program, Error> {
        check(graph, plan)?;
        let stage = &plan.stages[0];
        let mut program = Program::empty(&stage.mesh, cluster.is_cpu());
        let inputs = graph.values().map(|value| graph.node(value)).filter(|node| *node.op() == Op::Input);
        program.inputs = inputs.map(|node| (node.path().to_owned(), node.ty().clone())).collect();
        program.sizes = graph.sizes().to_vec();
        program.buffers.reserve(stage.nodes.len() * if plan.training.is_some() { 8 } else { 2 });
        program.instructions.reserve(if plan.training.is_some() { 0 } else { 2 * stage.nodes.len() });
        Ok(program)
    }

    /// A lowering that adds to a program.
    pub(crate) fn of(graph: &'a Graph, plan: &'a Plan, chunk: Option<Arc<Chunk>>, program: Program) -> Self {
        let stage = &plan.stages[0];
        let nodes = vec![Lowered::default(); stage.nodes.len()];
        Self { graph, stage, chunk, program, nodes, slices: HashMap::new() }
    }

    /// Emits the forward pass alone.
    pub(crate) fn forward(mut self) -> Program {
        let nodes = self.chunk.as_ref().map_or(0..self.nodes.len(), |chunk| chunk.nodes.clone());
        self.begin_forward();
        for value in self.graph.values().skip(nodes.start).take(nodes.len()) {
            self.node(value);
        }
        self.end_forward();
        self.program
    }

    /// Emits a node in its turn. A chunk has begun with the sources that it reads, wherever those are declared.
    pub(crate) fn node(&mut self, value: ValueId) {
        if self.chunk.is_none() || !self.graph.node(value).op().is_source() {
            self.emit_node(value);
        }
    }

    /// Emits a node, from the latest buffers of its operands.
    pub(crate) fn emit_node(&mut self, value: ValueId) {
        let (graph, stage) = (self.graph, self.stage);
        let (node, plan) = (graph.node(value), &stage.nodes[value.index()]);
        let (op, ty, layout) = (node.op(), node.ty(), &plan.result.from);
        let mut tensors: SmallVec<[usize; 5]> =
            node.operands().iter().zip(&plan.operands).map(|(&v, r)| self.read(v, r)).collect();
        let program = &mut self.program;
        let mut log_sum_exp = None;
        let produced = match op {
            Op::Input => return,
            Op::Parameter => program.buffer(ty, layout, Some(Source::Parameter(node.path().to_owned()))),
            Op::State => program.buffer(ty, layout, Some(Source::State)),
            _ if op.reuses_operand() => {
                let view = program.view(tensors[0], ty, layout);
                if op.updates_in_place() {
                    program.emit(value, Action::Compute(op.clone()), &tensors, view)
                } else {
                    view
                }
            }
            _ => {
                let computed = program.compute(graph, value, &tensors, layout);
                log_sum_exp = computed.log_sum_exp;
                computed.result
            }
        };
        program.buffers[produced].cold = graph.is_persistent(value);
        tensors.push(produced);
        let held = Some(program.convert(value, produced, &plan.result.steps, None));
        self.nodes[value.index()] = Lowered { tensors, held, log_sum_exp };
    }

    pub(crate) fn outputs(&mut self) {
        for (output, route) in self.graph.outputs().iter().zip(&self.stage.outputs) {
            let buffer = self.read(output.value, route);
            self.program.outputs.push((output.name.clone(), buffer));
        }
    }

    /// The buffer at the end of a route that starts from how a value is held.
    pub(crate) fn read(&mut self, value: ValueId, route: &Route) -> usize {
        let node = self.graph.node(value);
        let start = self.nodes[value.index()].held.unwrap_or_else(|| {
            let slice = || self.program.buffer(node.ty(), &route.from, Some(Source::Input(node.path().to_owned())));
            *self.slices.entry((value, route.from.clone())).or_insert_with(slice)
        });
        self.program.convert(value, start, &route.steps, None)
    }
}
