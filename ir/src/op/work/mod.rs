//! The work of each op on one rank's shards: its operations, and the elements that it touches.
//!
//! No match here has a wildcard, so a new op does not compile until its work is stated, forward and backward.
#![deny(clippy::wildcard_enum_match_arm)]

pub(super) mod attention;
mod experts;
mod windows;

use smallvec::SmallVec;

use self::attention::{mean_causal_keys, mean_zigzag_keys};
use super::{Binary, Op, Unary};
use crate::{Layout, Shape, TensorType};

/// Attention's backward has five products where the forward has two, since the scores are computed again.
const ATTENTION_BACKWARD: f64 = 2.5;

/// One rank's shard of a tensor, at one run's sizes.
#[derive(Clone, Debug)]
pub struct LocalTensor<'a> {
    /// The type of the whole tensor.
    pub whole: &'a TensorType,
    /// How it is split.
    pub layout: &'a Layout,
    /// The shard's shape.
    pub shape: Shape,
}

impl LocalTensor<'_> {
    /// The shard's elements.
    pub fn elements(&self) -> f64 {
        self.shape.iter().product::<usize>() as f64
    }
}

/// What one kernel does, whatever the device.
#[derive(Clone, Debug)]
pub struct Work {
    /// Floating-point operations; a multiply-add is two.
    pub flops: f64,
    /// Batch, rows, columns and depth, if it is a matmul.
    pub matmul: Option<[u64; 4]>,
    /// Whether it runs on the matrix units without being a plain matmul.
    pub matrix_units: bool,
    /// In a mixture of experts, those of the touched elements that are moved around its grouped matmuls.
    pub routed_elements: f64,
    /// What it costs a CPU in place of `flops`, as operations of a plain matmul, where a CPU has a method of its own.
    pub cpu_flops: Option<f64>,
    /// The elements that it reads or writes of each tensor.
    pub touched: SmallVec<[f64; 8]>,
}

impl Work {
    fn touching_all(tensors: &[LocalTensor<'_>]) -> Self {
        let touched = tensors.iter().map(LocalTensor::elements).collect();
        Self { flops: 0.0, matmul: None, matrix_units: false, routed_elements: 0.0, cpu_flops: None, touched }
    }

    /// That of one hop of ring attention, or of its backward. The first tensor has a row for each query. Of it and the third,
    /// one is as wide as a key and the other as a value.
    pub fn of_ring_hop(visible_pairs: f64, is_backward: bool, tensors: &[LocalTensor<'_>]) -> Self {
        let queries = &tensors[0].shape;
        let forward = 2.0 * visible_pairs * (queries[0] * queries[2] * (queries[3] + tensors[2].shape[3])) as f64;
        let flops = if is_backward { ATTENTION_BACKWARD * forward } else { forward };
        Self { flops, matrix_units: true, ..Self::touching_all(tensors) }
    }
}

#[doc(hidden)]
impl Op {
    /// The work of the op on its operands and then its result, at these run-time sizes.
    pub fn work(&self, tensors: &[LocalTensor<'_>], sizes: &[usize]) -> Work {
        let mut work = Work::touching_all(tensors);
        let shape = |tensor: usize| &tensors[tensor].shape;
        let result = tensors.len() - 1;
        let out = work.touched[result];
        work.flops = match self {
            Self::MatMul { .. } => {
                let dims = matmul_dims(shape(0), shape(1), shape(result));
                work.matmul = Some(dims);
                2.0 * out * dims[3] as f64
            }
            Self::Attention { causal, window, variant, .. } => {
                let tokens = tensors[0].whole.sizes()[1].at(sizes);
                let queries = shape(0)[1];
                let keys = shape(1)[1];
                let read = window.map_or(keys, |window| keys.min(window.saturating_add(queries.min(tokens))));
                for keys_or_values in &mut work.touched[1..3] {
                    *keys_or_values *= read as f64 / keys.max(1) as f64;
                }
                if variant.values_are_keys {
                    work.touched[2] = 0.0;
                }
                let mean = match *causal {
                    true if tensors[0].layout.has_zigzag() => mean_zigzag_keys(&tensors[0], keys, *window),
                    true => mean_causal_keys(queries, keys),
                    false => keys as f64,
                };
                work.matrix_units = true;
                2.0 * (work.touched[0] + out) * window.map_or(mean, |window| mean.min(window as f64))
            }
            Self::WindowAttention { context, .. } => {
                let queries = shape(0)[1];
                let tokens = shape(1)[1];
                let window = shape(4)[1];
                let keys = context.at(sizes).max(tokens);
                let fresh = tokens.min(window + queries) as f64 / tokens.max(1) as f64;
                let cached = (keys - tokens).min(window) as f64 / window as f64;
                for (tensor, share) in [(1, fresh), (2, fresh), (4, cached), (5, cached)] {
                    work.touched[tensor] *= share;
                }
                work.matrix_units = true;
                4.0 * out * mean_causal_keys(queries, keys).min(window as f64)
            }
            Self::Conv { window, .. } => {
                let depth: usize = shape(1)[1..].iter().product();
                let places: usize = shape(result)[2..].iter().product();
                work.matmul = Some([1, shape(result)[0] * places, shape(result)[1], depth].map(|size| size as u64));
                work.cpu_flops = Some(windows::convolution(window, shape(0), shape(1), shape(result)));
                2.0 * out * depth as f64
            }
            Self::Foreign(op) if op.flops > 0 => {
                work.matrix_units = true;
                op.flops as f64 * out / tensors[result].whole.elements() as f64
            }
            Self::Foreign(_) => 4.0 * out,
            Self::Experts(op) => experts::forward(*op, tensors, 0, &mut work),
            Self::Route(routing) => (routing.top + routing.group_terms) as f64 * out,
            Self::Pool { window, .. } => {
                work.cpu_flops = Some(windows::sliding(window, shape(0), shape(result)));
                out * window.kernel.iter().map(|&length| length as f64).product::<f64>()
            }
            Self::Embedding | Self::Select | Self::Slice { .. } | Self::Gather { .. } | Self::GatherNd { .. } => {
                work.touched[0] = work.touched[0].min(out);
                0.0
            }
            Self::CacheWrite | Self::RingWrite => {
                work.touched[0] = 0.0;
                if *self == Self::RingWrite {
                    work.touched[1] = work.touched[1].min(out);
                }
                work.touched[result] = work.touched[1];
                0.0
            }
            Self::CrossEntropy => {
                work.touched[0] = work.touched[0].min(out);
                out
            }
            Self::Reduce { .. } | Self::LogitMax | Self::ArgExtreme { .. } => work.touched[0],
            Self::CumSum { .. } | Self::Product { .. } => work.touched[0],
            Self::LogitSum => 13.0 * work.touched[0],
            Self::Dropout { .. } => 12.0 * out,
            Self::Unary(function) => function.flops() * out,
            Self::Binary(function) => function.flops() * out,
            Self::Softmax { .. } => 14.0 * out,
            Self::Norm { .. } | Self::Rotary { .. } => 4.0 * out,
            Self::BatchNorm { .. } => 2.0 * out,
            Self::Where => out,
            Self::Cast(_) | Self::Reshape | Self::Transpose { .. } | Self::Concat { .. } | Self::Expand => 0.0,
            Self::Input | Self::Parameter | Self::State | Self::Constant(_) => 0.0,
        };
        work
    }

    /// The work of its backward for the `wanted` operands. The tensors are the result's gradient, the saved ones, and
    /// then the gradients that it gives.
    pub fn backward_work(&self, wanted: &[usize], tensors: &[LocalTensor<'_>], sizes: &[usize]) -> Work {
        let mut work = Work::touching_all(tensors);
        let incoming = work.touched[0];
        let first_given = tensors.len() - wanted.len();
        let streaming = 2.0 * incoming;
        work.flops = match self {
            Self::MatMul { .. } => match *wanted {
                [side @ (0 | 1)] => {
                    let [c, a, b] = [0, 2 - side, 1 + side].map(|tensor| &tensors[tensor].shape);
                    let [batch, rows, n, k] = matmul_dims(a, b, c);
                    work.matmul = Some(if side == 0 { [batch, rows, k, n] } else { [batch, k, n, rows] });
                    2.0 * incoming * k as f64
                }
                _ => streaming,
            },
            Self::Attention { .. } => {
                work.matrix_units = true;
                ATTENTION_BACKWARD * self.work(&tensors[1..first_given], sizes).flops
            }
            Self::Foreign(op) if op.flops > 0 => {
                work.matrix_units = true;
                2.0 * op.flops as f64 * incoming / tensors[0].whole.elements() as f64
            }
            Self::Unary(_) | Self::CrossEntropy => 14.0 * work.touched[first_given],
            Self::Norm { .. } => 10.0 * incoming,
            Self::Experts(op) => experts::backward(*op, &tensors[1..], &mut work),
            Self::Expand => streaming,
            Self::Foreign(_) | Self::Binary(_) | Self::Reduce { .. } | Self::Softmax { .. } => streaming,
            Self::Rotary { .. } | Self::Dropout { .. } | Self::Embedding | Self::Select | Self::Cast(_) => streaming,
            Self::Reshape | Self::Transpose { .. } | Self::Slice { .. } | Self::Concat { .. } => streaming,
            // No gradient passes through these.
            Self::Input | Self::Parameter | Self::State | Self::Constant(_) | Self::CacheWrite => streaming,
            Self::LogitMax | Self::LogitSum | Self::ArgExtreme { .. } | Self::Route(_) => streaming,
            Self::Where
            | Self::Gather { .. }
            | Self::GatherNd { .. }
            | Self::CumSum { .. }
            | Self::Product { .. }
            | Self::WindowAttention { .. }
            | Self::RingWrite
            | Self::Conv { .. }
            | Self::Pool { .. }
            | Self::BatchNorm { .. } => {
                assert!(!self.has_backward(), "{self:?} has a backward, so it must state that one's work");
                streaming
            }
        };
        work
    }
}

impl Unary {
    /// The operations for one element.
    fn flops(self) -> f64 {
        match self {
            Self::Silu | Self::GeluTanh | Self::Sigmoid | Self::Tanh | Self::Exp => 12.0,
            Self::Gelu | Self::Erf | Self::Log | Self::Softplus | Self::Sin | Self::Cos => 20.0,
            Self::Neg | Self::Abs | Self::Relu | Self::Sqrt | Self::Scale(_) | Self::Offset(_) => 1.0,
            Self::Reciprocal | Self::Floor | Self::Round | Self::Sign | Self::IsNan | Self::Not => 1.0,
        }
    }
}

impl Binary {
    /// The operations for one element.
    fn flops(self) -> f64 {
        match self {
            Self::Pow | Self::Rem | Self::Mod => 40.0,
            Self::Div => 4.0,
            Self::Add | Self::Sub | Self::Mul | Self::Max | Self::Min => 1.0,
            Self::Equal | Self::Less | Self::LessOrEqual => 1.0,
        }
    }
}

/// The batch, rows, columns and depth of a matmul with these local shapes.
fn matmul_dims(a: &[usize], b: &[usize], c: &[usize]) -> [u64; 4] {
    // Batch dims that the right side lacks only add rows.
    let batch: usize = b[..b.len() - 2].iter().product();
    let rows = c[..c.len() - 1].iter().product::<usize>() / batch.max(1);
    [batch, rows, c[c.len() - 1], a[a.len() - 1]].map(|size| size as u64)
}
