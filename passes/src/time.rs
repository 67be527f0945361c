//! The predicted time of ops and programs. Work is counted on the largest shard, which sets the pace.

use shardwright_comm::{Cluster, Kernel, Pricer};
use shardwright_ir::{Binary, DType, Error, Graph, Layout, Op, Phase, TensorType, Unary, ValueId};

use crate::widen::is_widened;
use crate::{Action, Program};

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
    if node.op().is_source() || *node.op() == Op::Reshape {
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
        let seconds = |op: &Op, tensors: &[Access<'_>]| pricer.cluster().kernel_seconds(&kernel(op, tensors, sizes));
        seconds(node.op(), &tensors) + casts.iter().map(|pair| seconds(&Op::Cast(pair[1].dtype), pair)).sum::<f64>()
    })
}

impl Program {
    /// The predicted seconds of a whole step. Fails if the cluster is smaller than the mesh.
    pub fn step_seconds(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        let seconds =
            |phase: &Phase| Ok(phase.repeats as f64 * self.seconds(cluster, &phase.sizes)?.iter().sum::<f64>());
        phases.iter().map(seconds).sum()
    }

    /// The predicted seconds of each instruction in one run, when the run-time sizes have these values.
    ///
    /// Instructions run one after another, so a run takes their sum. Fails if the cluster is smaller than the mesh.
    pub fn seconds(&self, cluster: &Cluster, sizes: &[usize]) -> Result<Vec<f64>, Error> {
        let pricer = Pricer::new(cluster, &self.mesh, &[])?;
        let access = |&buffer: &usize| {
            let buffer = &self.buffers[buffer];
            Access { ty: &buffer.ty, layout: &buffer.layout, dtype: buffer.ty.dtype(), cold: buffer.cold }
        };
        let seconds = self.instructions.iter().map(|instruction| match &instruction.action {
            Action::Compute(op) => {
                let tensors: Vec<_> = instruction.inputs.iter().chain([&instruction.output]).map(access).collect();
                cluster.kernel_seconds(&kernel(op, &tensors, sizes))
            }
            Action::Convert { .. } => self.hop(instruction).map_or(0.0, |hop| pricer.hop_at(&hop, sizes)),
        });
        Ok(seconds.collect())
    }
}

/// The work of an op on its operands and result.
fn kernel(op: &Op, tensors: &[Access<'_>], sizes: &[usize]) -> Kernel {
    let shape = |tensor: usize| tensors[tensor].layout.local_shape(tensors[tensor].ty, sizes);
    let mut touched: Vec<f64> = (0..tensors.len()).map(|t| shape(t).iter().product::<usize>() as f64).collect();
    let result = tensors.len() - 1;
    let out = touched[result];
    let mut kernel = Kernel::new(tensors[result].dtype, 0.0, 0.0);
    kernel.flops = match op {
        Op::MatMul { .. } => {
            let (a, b, c) = (shape(0), shape(1), shape(result));
            let (k, n) = (a[a.len() - 1], c[c.len() - 1]);
            // Batch dims that the right side lacks only add rows.
            let batch: usize = b[..b.len() - 2].iter().product();
            let rows = c[..c.len() - 1].iter().product::<usize>() / batch.max(1);
            kernel.matmul = Some([batch, rows, n, k].map(|size| size as u64));
            2.0 * out * k as f64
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
        Op::Embedding | Op::Select | Op::Slice { .. } => {
            touched[0] = touched[0].min(out);
            0.0
        }
        Op::CacheWrite => {
            (touched[0], touched[result]) = (0.0, touched[1]);
            0.0
        }
        Op::Reduce { .. } => touched[0],
        Op::Unary(Unary::Silu | Unary::GeluTanh | Unary::Sigmoid | Unary::Tanh | Unary::Exp) => 12.0 * out,
        Op::Softmax { .. } => 14.0 * out,
        Op::Norm { .. } | Op::Rotary { .. } | Op::Binary(Binary::Div) => 4.0 * out,
        Op::Unary(_) | Op::Binary(_) => out,
        _ => 0.0,
    };
    for (tensor, elements) in tensors.iter().zip(touched) {
        let bytes = elements * tensor.dtype.bytes() as f64;
        kernel.bytes += bytes;
        kernel.streamed_bytes += if tensor.cold { bytes } else { 0.0 };
    }
    kernel
}
