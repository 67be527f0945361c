//! The predicted time of ops and instructions. Work is counted on the largest shard, which sets the pace.

use shardwright_comm::{Cluster, Kernel, Pricer};
use shardwright_ir::{Binary, Collective, DType, Graph, Layout, Op, Shape, TensorType, Unary, ValueId};
use smallvec::SmallVec;

use crate::widen::is_widened;
use crate::{Action, Instruction, Program, windows};

/// The value whose bytes a value shares if nothing converts it: itself, or what it reshapes or updates in place.
pub fn storage(graph: &Graph, mut value: ValueId) -> ValueId {
    while graph.node(value).op().reuses_operand() {
        value = graph.node(value).operands()[0];
    }
    value
}

/// Whether a value is weights or state, which last from run to run outside the arena and outside any cache.
pub fn is_lasting(graph: &Graph, value: ValueId) -> bool {
    matches!(graph.node(storage(graph, value)).op(), Op::Parameter | Op::State)
}

/// One tensor of a kernel.
#[derive(Clone, Copy)]
struct Access<'a> {
    ty: &'a TensorType,
    layout: &'a Layout,
    dtype: DType,
    cold: bool,
}

/// The seconds that a node's op takes over the whole step, with its operands and result in these layouts.
pub fn node_seconds(pricer: &Pricer<'_>, graph: &Graph, value: ValueId, operands: &[Layout], result: &Layout) -> f64 {
    let node = graph.node(value);
    if node.op().is_source() || (node.op().reuses_operand() && !node.op().updates_in_place()) {
        return 0.0;
    }
    let mut casts = Vec::new();
    let values = node.operands().iter().zip(operands).chain([(&value, result)]);
    let access = |(index, (&tensor, layout))| {
        let (ty, operand) = (graph.ty(tensor), (index < operands.len()).then_some(index));
        let stored = Access { ty, layout, dtype: ty.dtype(), cold: is_lasting(graph, tensor) };
        if !(pricer.cluster().is_cpu() && is_widened(node.op(), operand, ty)) {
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
        let tensors =
            || instruction.inputs.iter().chain(&instruction.outputs).map(access).collect::<SmallVec<[_; 8]>>();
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
        pricer.kernel(match &instruction.action {
            Action::Compute(op) => kernel(op, &tensors(), sizes),
            Action::Backward { op, wanted, .. } => backward_kernel(op, wanted, &tensors(), sizes),
            Action::Seed | Action::Sum | Action::Square { .. } => streaming(1.0, usize::MAX),
            Action::Accumulate { .. } => streaming(1.0, 1),
            Action::Update { optimizer, .. } => streaming(4.0 + 6.0 * optimizer.moments() as f64, 2),
            Action::Convert { .. } | Action::Wait => return 0.0,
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

/// The seconds of a node's op in training if one device ran all of it, with no casts.
pub(crate) fn unsplit_seconds(cluster: &Cluster, graph: &Graph, value: ValueId) -> f64 {
    let whole = Layout::replicated();
    let access = |ty| Access { ty, layout: &whole, dtype: TensorType::dtype(ty), cold: false };
    let tensors: SmallVec<[_; 5]> = graph.types(value).into_iter().map(access).collect();
    let mut kernel = kernel(graph.node(value).op(), &tensors, &[]);
    kernel.training = true;
    cluster.kernel_seconds(&kernel)
}

/// The work of an op's backward, on the result's gradient, the saved tensors and the gradients that it gives.
fn backward_kernel(op: &Op, wanted: &[usize], tensors: &[Access<'_>], sizes: &[usize]) -> Kernel {
    let (incoming, given) = (tensors[0].elements(sizes), tensors.len() - wanted.len());
    let mut backward = Kernel::new(tensors[given].dtype, 0.0, 0.0);
    backward.flops = match (op, wanted) {
        (Op::MatMul { .. }, &[side @ (0 | 1)]) => {
            let [c, a, b] = [0, 2 - side, 1 + side].map(|tensor| tensors[tensor].shape(sizes));
            let [batch, rows, n, k] = product(&a, &b, &c);
            backward.matmul = Some(if side == 0 { [batch, rows, k, n] } else { [batch, k, n, rows] });
            2.0 * incoming * k as f64
        }
        (Op::Attention { .. }, _) => {
            // Five products where the forward has two, since the scores are computed again.
            backward.matrix_units = true;
            2.5 * kernel(op, &tensors[1..given], sizes).flops
        }
        (Op::Unary(_) | Op::CrossEntropy, _) => 14.0 * tensors[given].elements(sizes),
        (Op::Foreign(op), _) if op.flops > 0 => {
            backward.matrix_units = true;
            2.0 * op.flops as f64 * incoming / tensors[0].ty.elements() as f64
        }
        (Op::Norm { .. }, _) => 10.0 * incoming,
        _ => 2.0 * incoming,
    };
    with_bytes(backward, tensors, tensors.iter().map(|tensor| tensor.elements(sizes)))
}

/// The batch, rows, columns and depth of a matmul with these local shapes.
fn product(a: &[usize], b: &[usize], c: &[usize]) -> [u64; 4] {
    // Batch dims that the right side lacks only add rows.
    let batch: usize = b[..b.len() - 2].iter().product();
    let rows = c[..c.len() - 1].iter().product::<usize>() / batch.max(1);
    [batch, rows, c[c.len() - 1], a[a.len() - 1]].map(|size| size as u64)
}

/// Adds the traffic of so many elements of each tensor.
fn with_bytes(mut kernel: Kernel, tensors: &[Access<'_>], touched: impl IntoIterator<Item = f64>) -> Kernel {
    for (tensor, elements) in tensors.iter().zip(touched) {
        let bytes = elements * tensor.dtype.bytes() as f64;
        kernel.bytes += bytes;
        kernel.streamed_bytes += if tensor.cold { bytes } else { 0.0 };
    }
    kernel
}

/// The work of an op on its operands and result.
fn kernel(op: &Op, tensors: &[Access<'_>], sizes: &[usize]) -> Kernel {
    let shape = |tensor: usize| tensors[tensor].shape(sizes);
    let mut touched: SmallVec<[f64; 8]> = tensors.iter().map(|tensor| tensor.elements(sizes)).collect();
    let result = tensors.len() - 1;
    let out = touched[result];
    let mut kernel = Kernel::new(tensors[result].dtype, 0.0, 0.0);
    kernel.flops = match op {
        Op::MatMul { .. } => {
            let dims = product(&shape(0), &shape(1), &shape(result));
            kernel.matmul = Some(dims);
            2.0 * out * dims[3] as f64
        }
        Op::Attention { causal, window, .. } => {
            let (tokens, local, keys) = (tensors[0].ty.sizes()[1].at(sizes), shape(0)[1], shape(1)[1]);
            // The rank with the last queries sees the most keys.
            let mean = if *causal { keys as f64 - (local.min(keys) as f64 - 1.0) / 2.0 } else { keys as f64 };
            let read = window.map_or(keys, |window| keys.min(window.saturating_add(local.min(tokens))));
            (1..3).for_each(|tensor| touched[tensor] *= read as f64 / keys.max(1) as f64);
            kernel.matrix_units = true;
            4.0 * out * window.map_or(mean, |window| mean.min(window as f64))
        }
        Op::Conv { window, .. } => {
            let (weight, out_shape) = (shape(1), shape(result));
            let (depth, places) = (weight[1..].iter().product::<usize>(), out_shape[2..].iter().product::<usize>());
            kernel.matmul = Some([1, out_shape[0] * places, out_shape[1], depth].map(|size| size as u64));
            kernel.cpu_flops = Some(windows::convolution(window, &shape(0), &weight, &out_shape));
            2.0 * out * depth as f64
        }
        Op::Foreign(op) if op.flops > 0 => {
            kernel.matrix_units = true;
            op.flops as f64 * out / tensors[result].ty.elements() as f64
        }
        Op::Foreign(_) => 4.0 * out,
        Op::Pool { window, .. } => {
            kernel.cpu_flops = Some(windows::sliding(window, &shape(0), &shape(result)));
            out * window.kernel.iter().map(|&length| length as f64).product::<f64>()
        }
        Op::Embedding | Op::Select | Op::Slice { .. } | Op::Gather { .. } | Op::GatherNd { .. } => {
            touched[0] = touched[0].min(out);
            0.0
        }
        Op::CacheWrite => {
            (touched[0], touched[result]) = (0.0, touched[1]);
            0.0
        }
        Op::CrossEntropy => {
            touched[0] = touched[0].min(out);
            out
        }
        Op::Reduce { .. } | Op::LogitMax | Op::CumSum { .. } | Op::Product { .. } | Op::ArgExtreme { .. } => touched[0],
        Op::LogitSum => 13.0 * touched[0],
        Op::Dropout { .. } => 12.0 * out,
        Op::Unary(Unary::Silu | Unary::GeluTanh | Unary::Sigmoid | Unary::Tanh | Unary::Exp) => 12.0 * out,
        Op::Unary(Unary::Gelu | Unary::Erf | Unary::Log | Unary::Softplus | Unary::Sin | Unary::Cos) => 20.0 * out,
        Op::Binary(Binary::Pow | Binary::Rem | Binary::Mod) => 40.0 * out,
        Op::Softmax { .. } => 14.0 * out,
        Op::Norm { .. } | Op::Rotary { .. } | Op::Binary(Binary::Div) => 4.0 * out,
        Op::BatchNorm { .. } => 2.0 * out,
        Op::Unary(_) | Op::Binary(_) | Op::Where => out,
        _ => 0.0,
    };
    with_bytes(kernel, tensors, touched)
}
