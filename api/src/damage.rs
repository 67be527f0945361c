//! Finds the weight that is to blame for a result that is not finite.

use shardwright_ir::{Graph, Tensor, Weights};

use crate::Error;

/// The elements that are read at a time.
const CHUNK: usize = 1 << 20;

/// An error that names the first of the graph's weights with a NaN or an infinity, as it is stored.
pub(crate) fn damaged_weight(graph: &Graph, weights: &dyn Weights) -> Option<Error> {
    graph.parameters().find_map(|weight| {
        let name = graph.node(weight).path();
        let (index, value) = first_non_finite(weights, name)?;
        let cause = format!("the weight `{name}` holds {value}, at element {index}");
        Some(
            Error::failed(cause).help("download or copy the model again, or use one from before its training diverged"),
        )
    })
}

fn first_non_finite(weights: &dyn Weights, name: &str) -> Option<(usize, f32)> {
    let (dtype, shape) = weights.describe(name).ok()?;
    let elements: usize = shape.iter().product();
    (0..elements).step_by(CHUNK).find_map(|start| {
        let mut chunk = Tensor::zeros(dtype, &[CHUNK.min(elements - start)]).ok()?;
        weights.read(name, start, chunk.bytes_mut()).ok()?;
        (start..).zip(chunk.to_f32()).find(|(_, value)| !value.is_finite())
    })
}
