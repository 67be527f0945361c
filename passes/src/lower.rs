//! Partitioning: a checked plan becomes instructions and buffers.

use hashbrown::HashMap;
use shardwright_comm::{Cluster, Hop};
use shardwright_ir::{DType, Error, Graph, Layout, NodePlan, Op, Plan, Route, TensorType, ValueId};

use crate::time::is_lasting;
use crate::widen::is_widened;
use crate::{Action, Buffer, Instruction, Memory, Program, Source, arena, check};

impl Program {
    /// Checks a plan against its graph, and makes its program for the cluster's kind of device.
    pub fn new(graph: &Graph, plan: &Plan, cluster: &Cluster) -> Result<Self, Error> {
        check(graph, plan)?;
        let stage = &plan.stages[0];
        let inputs = graph.values().map(|value| graph.node(value)).filter(|node| *node.op() == Op::Input);
        let program = Self {
            mesh: stage.mesh.clone(),
            sizes: graph.sizes().to_vec(),
            buffers: Vec::with_capacity(2 * stage.nodes.len()),
            instructions: Vec::with_capacity(2 * stage.nodes.len()),
            inputs: inputs.map(|node| (node.path().to_owned(), node.ty().clone())).collect(),
            outputs: Vec::new(),
            memory: Memory::default(),
            for_cpu: cluster.is_cpu(),
        };
        let mut lowering = Lowering { graph, program, held: Vec::new(), slices: HashMap::new() };
        for (value, node) in graph.values().zip(&stage.nodes) {
            let held = lowering.node(value, node);
            lowering.held.push(held);
        }
        for (output, route) in graph.outputs().iter().zip(&stage.outputs) {
            let buffer = lowering.read(output.value, route);
            lowering.program.outputs.push((output.name.clone(), buffer));
        }
        let mut program = lowering.program;
        program.memory = arena::place(&mut program)?;
        Ok(program)
    }
}

struct Lowering<'a> {
    graph: &'a Graph,
    program: Program,
    /// The buffer that each value so far is held in. An input has one for each layout that it is read in.
    held: Vec<Option<usize>>,
    slices: HashMap<(ValueId, Layout), usize>,
}

impl Lowering<'_> {
    fn node(&mut self, value: ValueId, plan: &NodePlan) -> Option<usize> {
        let node = self.graph.node(value);
        let (op, ty, layout) = (node.op(), node.ty(), &plan.result.from);
        let mut inputs: Vec<usize> =
            node.operands().iter().zip(&plan.operands).map(|(&v, r)| self.read(v, r)).collect();
        let for_cpu = self.program.for_cpu;
        let produced = match op {
            Op::Input => return None,
            Op::Parameter => self.buffer(ty, layout, Some(Source::Parameter(node.path().to_owned()))),
            Op::State => self.buffer(ty, layout, Some(Source::State)),
            _ if op.reuses_operand() => {
                let view = self.buffer(ty, layout, None);
                self.program.buffers[view].owner = self.program.buffers[inputs[0]].owner;
                if op.updates_in_place() { self.emit(value, Action::Compute(op.clone()), inputs, view) } else { view }
            }
            _ => {
                for (index, (input, &operand)) in inputs.iter_mut().zip(node.operands()).enumerate() {
                    if for_cpu && is_widened(op, Some(index), self.graph.ty(operand)) {
                        *input = self.cast(operand, *input, DType::F32);
                    }
                }
                let widened = for_cpu && is_widened(op, None, ty);
                let output = self.buffer(&ty.with_dtype(if widened { DType::F32 } else { ty.dtype() }), layout, None);
                self.emit(value, Action::Compute(op.clone()), inputs, output);
                if widened { self.cast(value, output, ty.dtype()) } else { output }
            }
        };
        self.program.buffers[produced].cold = is_lasting(self.graph, value);
        Some(self.convert(value, produced, &plan.result))
    }

    /// The buffer at the end of a route that starts from how a value is held.
    fn read(&mut self, value: ValueId, route: &Route) -> usize {
        let key = || (value, route.from.clone());
        let start = self.held[value.index()].or_else(|| self.slices.get(&key()).copied()).unwrap_or_else(|| {
            let node = self.graph.node(value);
            let slice = self.buffer(node.ty(), &route.from, Some(Source::Input(node.path().to_owned())));
            self.slices.insert(key(), slice);
            slice
        });
        self.convert(value, start, route)
    }

    fn convert(&mut self, value: ValueId, mut buffer: usize, route: &Route) -> usize {
        let ty = self.graph.ty(value);
        for (from, step) in route.hops() {
            let hop = Hop::new(ty, from, step);
            let pack = hop.packs().then(|| self.buffer(ty, from, None));
            let unpack = hop.unpacks().then(|| self.buffer(ty, &step.to, None));
            let output = self.buffer(ty, &step.to, None);
            self.program.buffers[output].cold = is_lasting(self.graph, value);
            buffer = self.emit(value, Action::Convert { step: step.clone(), pack, unpack }, vec![buffer], output);
        }
        buffer
    }

    fn cast(&mut self, value: ValueId, input: usize, dtype: DType) -> usize {
        let Buffer { ty, layout, .. } = &self.program.buffers[input];
        let output = self.buffer(&ty.with_dtype(dtype), &layout.clone(), None);
        self.emit(value, Action::Compute(Op::Cast(dtype)), vec![input], output)
    }

    fn buffer(&mut self, ty: &TensorType, layout: &Layout, source: Option<Source>) -> usize {
        let owner = self.program.buffers.len();
        self.program.buffers.push(Buffer {
            ty: ty.clone(),
            layout: layout.clone(),
            offset: 0,
            source,
            owner,
            cold: false,
        });
        owner
    }

    fn emit(&mut self, value: ValueId, action: Action, inputs: Vec<usize>, output: usize) -> usize {
        self.program.instructions.push(Instruction { value, action, inputs, output });
        output
    }
}
