//! Which variable pays for each tensor that the backward pass keeps.
//!
//! Invariant: what is claimed is alive, in bytes of its own, while the first backward that reads a saved tensor runs.
//! So no plan's peak is below its state plus its claims.

use shardwright_ir::{Recompute, ValueId};
use shardwright_passes::Flow;

use crate::space::Space;

/// For each mode of recompute, a bit for each port.
pub(super) type Ports = [u8; 3];

/// For each variable, the ports whose tensors it keeps.
pub(super) fn claims(space: &Space<'_>, flow: &Flow<'_>) -> Vec<Ports> {
    let (graph, mut claims) = (space.graph, vec![Ports::default(); space.variables.len()]);
    for (index, &mode) in Recompute::ALL.iter().enumerate() {
        // A reshape shares its operand's bytes, so only the first claim on them counts.
        let mut claimed = vec![false; graph.values().len()];
        let mut claim = |value: ValueId, variable: Option<usize>, port: Option<usize>| {
            let kept = flow.is_activation(value) && !flow.reruns(value, mode);
            if let Some(variable) = variable.filter(|_| kept) {
                let port = port.unwrap_or(space.menu(variable).ports.len() - 1);
                if port < 8 && !std::mem::replace(&mut claimed[graph.storage(value).index()], true) {
                    claims[variable][index] |= 1 << port;
                }
            }
        };
        for value in graph.values() {
            let (operands, op) = (graph.node(value).operands(), space.producers[value.index()]);
            for (port, &operand) in operands.iter().enumerate() {
                // A value of another layer is paid for there, so only if this layer needs it in every mode.
                let for_rerun = flow.reruns(value, mode) && flow.block_of(operand) == flow.block_of(value);
                if for_rerun || flow.converts_again(value, port) {
                    claim(operand, space.holders[operand.index()], None);
                } else if flow.saved(value).contains(&port) {
                    claim(operand, op, Some(port));
                }
            }
            if flow.saved(value).contains(&operands.len()) {
                claim(value, op, None);
            }
        }
    }
    claims
}

/// The op whose backward is the first to read a saved tensor. The gradients that it gives meet all that is kept.
pub(super) fn pivot(flow: &Flow<'_>) -> Option<ValueId> {
    flow.graph().values().rev().find(|&value| !flow.saved(value).is_empty())
}
