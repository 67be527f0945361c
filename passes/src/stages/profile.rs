//! What each part of a graph costs in a program without stages. The search chooses a pipeline's cuts from this.

use shardwright_comm::Cluster;
use shardwright_ir::{Error, Graph, Phase, ValueId};
use smallvec::SmallVec;

use crate::train::gives_only_weight_gradients;
use crate::{Lane, Part, Program, Source, When, padded};

/// The nodes between two places at which a graph could be cut. Seconds are those of a whole step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    /// The seconds of its forward pass.
    pub forward: f64,
    /// Those of its backward pass with any recompute, less the next.
    pub backward: f64,
    /// Those of its weights' gradients, with their reduction.
    pub weight_gradients: f64,
    /// Those of its weights' update.
    pub update: f64,
    /// The seconds of its weights' gathers that the segment before it hides. At the start of a chunk nothing does.
    pub hidden_forward: f64,
    /// The same for their gathers, accumulation and reduction in the backward pass.
    pub hidden_backward: f64,
    /// The seconds among `forward` that its weights' gathers take, which a chunk that begins with it spends before its message.
    pub exposed_forward: f64,
    /// The same among `weight_gradients`, which that chunk spends beside the messages of its backward pass.
    pub exposed_backward: f64,
    /// Those of the seconds above that fall on one micro-batch alone.
    pub once: Once,
    /// The bytes of its weights.
    pub parameters: u64,
    /// All its bytes that last.
    pub persistent: u64,
    /// The bytes that it saves of one micro-batch for the backward pass.
    pub saved: u64,
    /// The most other bytes that are alive while it runs.
    pub working: u64,
}

/// Seconds of the first micro-batch's gathers and of the last one's reductions, by whether a neighbour hides them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Once {
    /// Those among [`Segment::forward`].
    pub forward: f64,
    /// Those among [`Segment::weight_gradients`].
    pub weight_gradients: f64,
    /// Those among [`Segment::hidden_forward`].
    pub hidden_forward: f64,
    /// Those among [`Segment::hidden_backward`].
    pub hidden_backward: f64,
}

/// Measures a program in segments, each but the first of which begins at one of `cuts`.
pub fn profile(
    graph: &Graph,
    program: &Program,
    cluster: &Cluster,
    phases: &[Phase],
    cuts: &[usize],
) -> Result<Vec<Segment>, Error> {
    let segment_of = |value: ValueId| cuts.partition_point(|&cut| cut <= value.index());
    // A weight's work is done by each stage that reads it.
    let segments_of = |value: ValueId| -> SmallVec<[usize; 2]> {
        if !graph.node(value).op().is_source() {
            return SmallVec::from_slice(&[segment_of(value)]);
        }
        let mut readers: SmallVec<[usize; 2]> = graph.users(value).map(|(user, _)| segment_of(user)).collect();
        readers.dedup();
        readers
    };
    let owners: Vec<SmallVec<[usize; 2]>> = program.instructions.iter().map(|one| segments_of(one.value)).collect();
    let mut segments = vec![Segment::default(); cuts.len() + 1];
    for phase in phases {
        let shares = program.exposed_seconds(cluster, phase)?;
        let alone = program.seconds(cluster, &phase.sizes)?;
        for (((instruction, owners), share), alone) in program.instructions.iter().zip(&owners).zip(shares).zip(alone) {
            let whole = instruction.when.times(phase.repeats) as f64 * alone;
            let is_in_the_background = instruction.lane() == Lane::Weights;
            let hidden = if is_in_the_background { (whole - share).max(0.0) } else { 0.0 };
            let exposed = if is_in_the_background { share } else { 0.0 };
            let is_for_a_weight =
                graph.node(instruction.value).op().is_source() || gives_only_weight_gradients(graph, instruction);
            for &owner in owners {
                let segment = &mut segments[owner];
                *match instruction.part {
                    Part::Forward => &mut segment.forward,
                    Part::Backward if is_for_a_weight => &mut segment.weight_gradients,
                    Part::Backward | Part::Recompute => &mut segment.backward,
                    Part::Update => &mut segment.update,
                } += share;
                match instruction.part {
                    Part::Forward => {
                        segment.hidden_forward += hidden;
                        segment.exposed_forward += exposed;
                    }
                    Part::Backward => {
                        segment.hidden_backward += hidden;
                        segment.exposed_backward += exposed;
                    }
                    Part::Recompute | Part::Update => {}
                }
                let once = &mut segment.once;
                match (instruction.part, instruction.when) {
                    (Part::Forward, When::First) => {
                        once.forward += share;
                        once.hidden_forward += hidden;
                    }
                    (Part::Backward, When::Last) if is_for_a_weight => {
                        once.weight_gradients += share;
                        once.hidden_backward += hidden;
                    }
                    _ => {}
                }
            }
        }
    }
    add_persistent_bytes(program, &owners, &mut segments);
    add_arena_bytes(program, &owners, &mut segments);
    Ok(segments)
}

fn bytes(program: &Program, buffer: usize) -> u64 {
    program.buffers[buffer].layout.local_bytes(&program.buffers[buffer].ty, &[])
}

/// Each segment needs all that lasts and that its instructions touch.
fn add_persistent_bytes(program: &Program, owners: &[SmallVec<[usize; 2]>], segments: &mut [Segment]) {
    let mut charged: Vec<SmallVec<[usize; 2]>> = vec![SmallVec::new(); program.buffers.len()];
    for (instruction, owners) in program.instructions.iter().zip(owners) {
        for buffer in instruction.touches().map(|buffer| program.buffers[buffer].owner) {
            let Some(source) = program.buffers[buffer].source.as_ref().filter(|source| source.lasts()) else {
                continue;
            };
            for &owner in owners {
                if !charged[buffer].contains(&owner) {
                    charged[buffer].push(owner);
                    let bytes = bytes(program, buffer);
                    segments[owner].persistent += padded(bytes);
                    segments[owner].parameters += if matches!(source, Source::Parameter(_)) { bytes } else { 0 };
                }
            }
        }
    }
}

fn add_arena_bytes(program: &Program, owners: &[SmallVec<[usize; 2]>], segments: &mut [Segment]) {
    let backward_start = program.step.as_ref().map_or(0, |step| step.backward_start);
    let mut born = vec![0; owners.len() + 1];
    let mut dead = vec![0; owners.len() + 1];
    for (buffer, life) in program.lives() {
        let bytes = padded(bytes(program, buffer));
        if *life.start() >= backward_start || *life.end() < backward_start {
            born[*life.start()] += bytes;
            dead[*life.end()] += bytes;
        } else if let Some(&last_reader) = owners.get(*life.end()).and_then(|owners| owners.first()) {
            segments[last_reader].saved += bytes;
        }
    }
    let mut alive = 0;
    for ((owners, born), dead) in owners.iter().zip(born).zip(dead) {
        alive += born;
        for &owner in owners {
            segments[owner].working = segments[owner].working.max(alive);
        }
        alive -= dead;
    }
}
