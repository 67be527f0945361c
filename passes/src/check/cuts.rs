//! Whether a graph can be cut into pipeline stages where a plan says.

use shardwright_ir::{Error, Graph, MAX_RANKS, Op, Pipelining, Plan, Schedule, ValueId};

use super::require;

pub(super) fn check(graph: &Graph, plan: &Plan, pipelining: &Pipelining) -> Result<(), Error> {
    let Pipelining { stages, ref cuts, schedule, .. } = *pipelining;
    let chunks = pipelining.chunks();
    require(stages >= 2 && chunks.is_multiple_of(stages), || {
        format!("{chunks} chunks cannot be dealt out to {stages} stages, which must be 2 or more")
    })?;
    require(stages.saturating_mul(plan.mesh().ranks()) <= MAX_RANKS, || {
        format!("its stages have more ranks than the limit of {MAX_RANKS}")
    })?;
    let ascend = cuts.is_sorted_by(|a, b| a < b) && cuts[0] > 0 && cuts[chunks - 2] < graph.values().len();
    require(ascend, || "its cuts must ascend, and lie within the graph".to_owned())?;
    let interleaves = plan.training.is_some() && schedule == Schedule::Interleaved;
    require(chunks == stages || interleaves, || {
        "only training under the interleaved schedule has several chunks on a stage".to_owned()
    })?;
    for value in graph.values() {
        let op = graph.node(value).op();
        if *graph.node(graph.storage(value)).op() == Op::State {
            let readers = pipelining.readers(graph, value);
            let stays = readers.len() == 1 && (*op == Op::State || readers[0] == pipelining.chunk_of(value));
            require(stays, || format!("{} is updated in place, and cannot cross a cut", graph.describe(value)))?;
        } else if *op == Op::Parameter && plan.node(value).gradient.is_some() {
            check_shared_weight(graph, plan, pipelining, value)?;
        }
    }
    Ok(())
}

/// Each chunk that reads a weight has a copy, and those stay equal only if all get the sum of all their gradients.
fn check_shared_weight(graph: &Graph, plan: &Plan, pipelining: &Pipelining, weight: ValueId) -> Result<(), Error> {
    let readers = pipelining.readers(graph, weight);
    for (index, &chunk) in readers.iter().enumerate() {
        let stage = pipelining.stage_of_chunk(chunk);
        require(readers[..index].iter().all(|&other| pipelining.stage_of_chunk(other) != stage), || {
            format!("two chunks of stage {stage} share {}", graph.describe(weight))
        })?;
        let gives_a_gradient = |(user, operand): (ValueId, usize)| {
            let gradient = plan.node(user).gradient.as_ref();
            pipelining.chunk_of(user) == chunk && gradient.is_some_and(|gradient| gradient.operands[operand].is_some())
        };
        require(graph.users(weight).any(gives_a_gradient), || {
            format!("stage {stage} reads {}, which only other stages train", graph.describe(weight))
        })?;
    }
    Ok(())
}
