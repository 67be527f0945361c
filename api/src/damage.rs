//! Finds the weight that is to blame for a result that is not finite.

use shardwright_ir::{DType, Graph, Tensor, Weights};

use crate::Error;

/// The elements that are read at a time.
const CHUNK: usize = 1 << 20;
/// The least magnitude that rounds to infinity in f16.
const F16_OVERFLOW: f32 = 65520.0;

/// An error that names the first of the graph's weights with a NaN or an infinity, as it is stored or as it is held.
pub(crate) fn damaged_weight(graph: &Graph, weights: &dyn Weights) -> Option<Error> {
    graph.parameters().find_map(|weight| {
        let name = graph.node(weight).path();
        let limit = if graph.ty(weight).dtype() == DType::F16 { F16_OVERFLOW } else { f32::INFINITY };
        let (index, value) = first_beyond(weights, name, limit)?;
        let cause = format!("the weight `{name}` holds {value}, at element {index}");
        Some(Error::failed(cause).help(if value.is_finite() {
            "that is too large for f16: use --dtype bf16"
        } else {
            "download or copy the model again, or use one from before its training diverged"
        }))
    })
}

fn first_beyond(weights: &dyn Weights, name: &str, limit: f32) -> Option<(usize, f32)> {
    let (dtype, shape) = weights.describe(name).ok()?;
    let elements: usize = shape.iter().product();
    (0..elements).step_by(CHUNK).find_map(|start| {
        let mut chunk = Tensor::zeros(dtype, &[CHUNK.min(elements - start)]).ok()?;
        weights.read(name, start, chunk.bytes_mut()).ok()?;
        (start..).zip(chunk.to_f32()).find(|(_, value)| value.is_nan() || value.abs() >= limit)
    })
}
