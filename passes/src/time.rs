//! The predicted time of ops and instructions. Work is counted on the largest shard, which sets the pace.

use shardwright_comm::{Kernel, Pricer};
use shardwright_ir::{Collective, DType, Graph, Layout, LocalTensor, Op, Shape, TensorType, ValueId, Work};
use smallvec::SmallVec;

use crate::{Action, FABRICS, Instruction, Lane, Program, fabric_of, padded};

/// What an op, or its backward, costs over a whole step.
#[derive(Clone, Copy, Debug)]
pub struct OpCost {
    /// Its seconds, with any by which a ring's transfers hold it up.
    pub seconds: f64,
    /// Set if it runs as a ring, or has a workspace.
    pub overhead: Option<Overhead>,
}

/// What an op needs beyond its seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overhead {
    /// The seconds of its transfers over each fabric.
    pub traffic: [f64; FABRICS],
    /// The bytes that it is certain to have alive at once, beside the op's own tensors.
    pub working_bytes: u64,
    /// In a forward pass, the further bytes that it saves for its backward.
    pub saved_bytes: u64,
}

/// One tensor of a kernel.
#[derive(Clone, Copy)]
struct Access<'a> {
    ty: &'a TensorType,
    layout: &'a Layout,
    dtype: DType,
    cold: bool,
}

impl OpCost {
    pub(crate) fn beside(seconds: f64, workspace_bytes: Option<usize>) -> Self {
        let overhead = |bytes: usize| Overhead { working_bytes: padded(bytes as u64), ..Overhead::default() };
        Self { seconds, overhead: workspace_bytes.map(overhead) }
    }
}

/// The workspace of a node's op, with its operands in these layouts.
pub(crate) fn workspace_bytes<'l>(
    graph: &Graph,
    value: ValueId,
    layout: impl Fn(usize) -> &'l Layout,
    for_cpu: bool,
) -> Option<usize> {
    let node = graph.node(value);
    let shape = |operand: usize| layout(operand).local_shape(graph.ty(node.operands()[operand]), &[]);
    node.op().workspace_bytes(shape, node.ty().dtype(), for_cpu)
}

/// What a node's op costs, with its operands and result in these layouts.
pub fn node_cost(pricer: &Pricer<'_>, graph: &Graph, value: ValueId, operands: &[Layout], result: &Layout) -> OpCost {
    let node = graph.node(value);
    if node.op().ring_axis(operands.iter()).is_none() {
        let seconds = kernel_seconds(pricer, graph, value, operands, result);
        let workspace = workspace_bytes(graph, value, |operand| &operands[operand], pricer.cluster().is_cpu());
        return OpCost::beside(seconds, workspace);
    }
    let mut scratch = Program::empty(pricer.mesh(), pricer.cluster().is_cpu());
    let mut tensors = Vec::new();
    for (&operand, layout) in node.operands().iter().zip(operands) {
        let buffer = scratch.buffer(graph.ty(operand), layout, None);
        scratch.buffers[buffer].cold = graph.is_persistent(operand);
        tensors.push(buffer);
    }
    tensors.push(scratch.compute(graph, value, &tensors, result).result);
    scratch.ring_cost(pricer, &tensors)
}

fn kernel_seconds(pricer: &Pricer<'_>, graph: &Graph, value: ValueId, operands: &[Layout], result: &Layout) -> f64 {
    let node = graph.node(value);
    if node.op().is_source() || (node.op().reuses_operand() && !node.op().updates_in_place()) {
        return 0.0;
    }
    let mut casts = Vec::new();
    let values = node.operands().iter().zip(operands).chain([(&value, result)]);
    let access = |(index, (&tensor, layout))| {
        let (ty, operand) = (graph.ty(tensor), (index < operands.len()).then_some(index));
        let stored = Access { ty, layout, dtype: ty.dtype(), cold: graph.is_persistent(tensor) };
        if !(pricer.cluster().is_cpu() && node.op().is_widened_on_cpu(operand, ty.dtype())) {
            return stored;
        }
        let wide = Access { dtype: DType::F32, cold: false, ..stored };
        casts.push(if operand.is_some() { [stored, wide] } else { [wide, stored] });
        wide
    };
    let tensors: Vec<Access<'_>> = values.enumerate().map(access).collect();
    pricer.over_phases(|sizes| {
        let seconds = |op: &Op, tensors: &[Access<'_>]| pricer.kernel(kernel(op, tensors, sizes));
        seconds(node.op(), &tensors) + casts.iter().map(|pair| seconds(&Op::Cast(pair[1].dtype), pair)).sum::<f64>()
    })
}

impl Program {
    /// The cost of a program that is one ring. `tensors` are the buffers that the op would have without one too.
    pub(crate) fn ring_cost(&self, pricer: &Pricer<'_>, tensors: &[usize]) -> OpCost {
        let mut ring = Overhead::default();
        let mut total = 0.0;
        for phase in pricer.phases() {
            let seconds = self.seconds_by(pricer, self.instructions_of(0), &phase.sizes);
            total += phase.repeats as f64 * self.run_seconds(pricer.cluster(), &seconds);
            for (instruction, seconds) in self.instructions.iter().zip(seconds) {
                let fabric = self.hop(instruction).and_then(|hop| fabric_of(pricer, &hop));
                if let Some(fabric) = fabric.filter(|_| instruction.lane() == Lane::Ring) {
                    ring.traffic[fabric] += phase.repeats as f64 * seconds;
                }
            }
        }
        let buffers = || tensors.iter().map(|&tensor| &self.buffers[tensor]);
        // A CPU's copies of 16-bit tensors are counted with the op, and cannot be told from the ring's own bytes here.
        if !self.for_cpu || buffers().all(|buffer| buffer.ty.dtype() == DType::F32) {
            let own_bytes: u64 = buffers().map(|buffer| padded(buffer.layout.local_bytes(&buffer.ty, &[]))).sum();
            ring.working_bytes = self.most_alive().saturating_sub(own_bytes);
        }
        OpCost { seconds: total, overhead: Some(ring) }
    }

    fn bytes(&self, buffers: &[usize], sizes: &[usize]) -> u64 {
        buffers.iter().map(|&buffer| self.buffers[buffer].layout.local_bytes(&self.buffers[buffer].ty, sizes)).sum()
    }

    /// The predicted seconds of one instruction. Its collective, if any, goes out in a call of `dilution` times its bytes.
    pub(crate) fn price(&self, pricer: &Pricer<'_>, instruction: &Instruction, sizes: &[usize], dilution: f64) -> f64 {
        if let Some(hop) = self.hop(instruction) {
            // A grouped call shares one latency, but each gather or scatter in it is still work of its own to set up.
            let grouped =
                instruction.background && instruction.collective().is_some_and(|kind| kind != Collective::AllReduce);
            let setup = if grouped && !pricer.cluster().is_cpu() {
                pricer.kernel(Kernel::new(DType::F32, 0.0, 0.0))
            } else {
                0.0
            };
            return pricer.hop_among(&hop, sizes, dilution) + setup;
        }
        let access = |&buffer: &usize| {
            let buffer = &self.buffers[buffer];
            Access { ty: &buffer.ty, layout: &buffer.layout, dtype: buffer.ty.dtype(), cold: buffer.cold }
        };
        // Any workspace comes after an op's results.
        let results = match &instruction.action {
            Action::Compute(_) => &instruction.outputs[..1],
            Action::Backward { wanted, .. } => &instruction.outputs[..wanted.len()],
            _ => &instruction.outputs,
        };
        let tensors = || instruction.inputs.iter().chain(results).map(access).collect::<SmallVec<[_; 8]>>();
        // For work without an op: the operations on each element of the first tensor, and from which tensor on each is
        // both read and written.
        let streaming = |flops: f64, updated: usize| {
            let tensors = tensors();
            let touched = |(index, tensor): (usize, &Access<'_>)| {
                tensor.elements(sizes) * if index < updated { 1.0 } else { 2.0 }
            };
            let kernel = Kernel::new(DType::F32, flops * tensors[0].elements(sizes), 0.0);
            with_bytes(kernel, &tensors, tensors.iter().enumerate().map(touched))
        };
        let ring_hop = |visible_pairs: f64, is_backward: bool| {
            let tensors = tensors();
            kernel_of(
                Work::of_ring_hop(visible_pairs, is_backward, &local(&tensors, sizes)),
                tensors[0].dtype,
                &tensors,
            )
        };
        pricer.kernel(match &instruction.action {
            &Action::AttendBlock { visible_pairs, .. } => ring_hop(visible_pairs, false),
            &Action::Backward { visible_pairs: Some(visible_pairs), .. } => ring_hop(visible_pairs, true),
            Action::Compute(op) => kernel(op, &tensors(), sizes),
            Action::Backward { op, wanted, .. } => backward_kernel(op, wanted, &tensors(), sizes),
            Action::Seed | Action::Sum | Action::Square { .. } => streaming(1.0, usize::MAX),
            Action::Accumulate { .. } => streaming(1.0, 1),
            Action::Update { optimizer, .. } => streaming(4.0 + 6.0 * optimizer.moments() as f64, 2),
            Action::Convert { .. } | Action::Wait => return 0.0,
            Action::Send(_) => Kernel::new(DType::F32, 0.0, 2.0 * self.bytes(&instruction.inputs, sizes) as f64),
            Action::Receive(channel) => {
                let bytes = self.bytes(&instruction.outputs, sizes);
                return pricer.between_stages(Collective::Permute, &[channel.from, channel.to], bytes);
            }
            Action::SumOverStages(stages) => {
                return pricer.between_stages(Collective::AllReduce, stages, self.bytes(&instruction.inputs, sizes));
            }
        })
    }
}

impl Access<'_> {
    fn shape(&self, sizes: &[usize]) -> Shape {
        self.layout.local_shape(self.ty, sizes)
    }

    fn elements(&self, sizes: &[usize]) -> f64 {
        self.shape(sizes).iter().product::<usize>() as f64
    }
}

/// The kernel of an op whose operands and result are held like this. The fit prices measured kernels with it.
pub fn kernel_on(op: &Op, tensors: &[(TensorType, Layout)]) -> Kernel {
    let tensors = tensors.iter().map(|(ty, layout)| Access { ty, layout, dtype: ty.dtype(), cold: false });
    kernel(op, &tensors.collect::<Vec<_>>(), &[])
}

/// The kernel of an op, on its operands and its result.
fn kernel(op: &Op, tensors: &[Access<'_>], sizes: &[usize]) -> Kernel {
    kernel_of(op.work(&local(tensors, sizes), sizes), tensors[tensors.len() - 1].dtype, tensors)
}

/// The kernel of an op's backward, on the result's gradient, the saved tensors and the gradients that it gives.
fn backward_kernel(op: &Op, wanted: &[usize], tensors: &[Access<'_>], sizes: &[usize]) -> Kernel {
    let work = op.backward_work(wanted, &local(tensors, sizes), sizes);
    kernel_of(work, tensors[tensors.len() - wanted.len()].dtype, tensors)
}

fn local<'a>(tensors: &[Access<'a>], sizes: &[usize]) -> SmallVec<[LocalTensor<'a>; 8]> {
    let local =
        |tensor: &Access<'a>| LocalTensor { whole: tensor.ty, layout: tensor.layout, shape: tensor.shape(sizes) };
    tensors.iter().map(local).collect()
}

fn kernel_of(work: Work, dtype: DType, tensors: &[Access<'_>]) -> Kernel {
    let mut kernel = Kernel::new(dtype, work.flops, 0.0);
    kernel.matmul = work.matmul;
    kernel.matrix_units = work.matrix_units;
    kernel.cpu_flops = work.cpu_flops;
    kernel.routed_bytes = work.routed_elements * tensors[0].dtype.bytes() as f64;
    kernel.fp8 = tensors.iter().filter_map(|tensor| tensor.ty.quantization()).find(|stored| stored.multiplies_in_fp8);
    with_bytes(kernel, tensors, work.touched)
}

/// Adds the traffic of so many elements of each tensor.
fn with_bytes(mut kernel: Kernel, tensors: &[Access<'_>], touched: impl IntoIterator<Item = f64>) -> Kernel {
    for (tensor, elements) in tensors.iter().zip(touched) {
        let stored = tensor.ty.quantization().map(|stored| stored.bytes_per_element(tensor.dtype));
        let bytes = elements * stored.unwrap_or(tensor.dtype.bytes() as f64);
        kernel.bytes += bytes;
        kernel.streamed_bytes += if tensor.cold { bytes } else { 0.0 };
    }
    kernel
}
