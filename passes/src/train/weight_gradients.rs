//! Takes the weights' gradients out of a backward pass, so that a zero-bubble schedule can run them later.
//!
//! No activation's gradient depends on a weight's. So all that touches one can wait, in its own order.

use hashbrown::HashSet;
use shardwright_ir::{Graph, Op};

use super::Slot;
use crate::{Action, Instruction, Program};

/// Whether an instruction is a backward kernel that no activation's gradient needs.
pub(crate) fn gives_only_weight_gradients(graph: &Graph, instruction: &Instruction) -> bool {
    let Action::Backward { wanted, visible_pairs: None, .. } = &instruction.action else { return false };
    let operands = graph.node(instruction.value).operands();
    wanted.iter().all(|&operand| *graph.node(operands[operand]).op() == Op::Parameter)
}

/// Returns a slot for each of the backward's, with what was taken out of it.
pub(super) fn put_off(graph: &Graph, program: &Program, backward: &mut [Slot]) -> Vec<Slot> {
    let owner = |buffer: usize| program.buffers[buffer].owner;
    let mut written_later = HashSet::new();
    let mut is_put_off = |instruction: &mut Instruction| {
        let can_wait = gives_only_weight_gradients(graph, instruction)
            || instruction.touches().any(|buffer| written_later.contains(&owner(buffer)));
        if can_wait {
            written_later.extend(instruction.outputs.iter().copied().map(owner));
        }
        can_wait
    };
    let taken =
        |slot: &mut Slot| Slot { gathers: Vec::new(), work: slot.work.extract_if(.., &mut is_put_off).collect() };
    backward.iter_mut().map(taken).collect()
}
