//! Made-up inputs that a network can take.

use std::collections::HashSet;

use shardwright_ir::{Graph, Op, Tensor, ValueId};
use shardwright_planner::Planned;

use super::mix;
use crate::inputs::is_language;
use crate::{Error, Tensors};

/// Inputs for a plan's forward pass. Floating-point ones have unit variance, and indices stay inside their tables.
/// A mask keeps all of its first row, and ever less of the others.
pub(crate) fn seeded_inputs(planned: &Planned) -> Result<Tensors, Error> {
    let graph = &planned.graph;
    let mut inputs = planned.task.workload.forward().map(|shape| shape.values.clone()).unwrap_or_default();
    for value in graph.values().filter(|&value| *graph.node(value).op() == Op::Input) {
        let (name, ty) = (graph.node(value).path(), graph.ty(value));
        if is_language(planned) && name == "positions" {
            continue;
        }
        let (shape, stream) = (ty.shape(&[]), mix(value.index() as u64));
        let (width, rows) = (shape.last().map_or(1, |&width| width.max(1)), shortest_table(graph, value));
        let element = |index: usize| {
            let random = mix(stream.wrapping_add(index as u64));
            if name.to_lowercase().contains("mask") {
                return f32::from(index % width < width - index / width % width);
            }
            match rows {
                _ if ty.dtype().is_float() => ((random >> 40) as f32 / (1 << 23) as f32 - 1.0) * 3f32.sqrt(),
                Some(rows) => (random % rows.clamp(1, 1 << 24) as u64) as f32,
                None if ty.dtype() == shardwright_ir::DType::Bool => (random % 2) as f32,
                // Never zero, in case it divides.
                None => (1 + random % 4) as f32,
            }
        };
        let mut tensor = Tensor::zeros(shardwright_ir::DType::F32, &shape)?;
        for (index, bytes) in tensor.bytes_mut().chunks_mut(4).enumerate() {
            bytes.copy_from_slice(&element(index).to_ne_bytes());
        }
        inputs.insert(name.to_owned(), tensor.cast(ty.dtype())?);
    }
    Ok(inputs)
}

/// The fewest rows of any table that an input indexes, itself or through ops that only move or convert it.
fn shortest_table(graph: &Graph, input: ValueId) -> Option<usize> {
    let (mut waiting, mut seen, mut rows) = (vec![input], HashSet::new(), Vec::new());
    while let Some(value) = waiting.pop() {
        for (user, position) in graph.users(value) {
            let table = graph.ty(graph.node(user).operands()[0]).shape(&[]);
            match graph.node(user).op() {
                Op::Embedding if position == 1 => rows.push(table[0]),
                Op::Gather { dim, .. } if position == 1 => rows.push(table[*dim]),
                Op::GatherNd { batch_dims, .. } if position == 1 => rows.extend(table[*batch_dims..].iter().min()),
                Op::Reshape | Op::Cast(_) | Op::Expand | Op::Where => waiting.extend(seen.insert(user).then_some(user)),
                Op::Transpose { .. } | Op::Slice { .. } | Op::Concat { .. } | Op::Gather { .. } => {
                    waiting.extend(seen.insert(user).then_some(user));
                }
                _ => {}
            }
        }
    }
    rows.into_iter().min()
}
