//! What the segments of a graph cost under one choice of layouts, in each mode of recompute.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_comm::Pricer;
use shardwright_ir::{Collective, Error, Graph, Layout, NodePlan, Plan, Recompute, TensorType, ValueId};
use shardwright_passes::stages::{Segment, profile};
use shardwright_passes::{Program, blocks, padded};

use crate::Search;

/// A plan without stages, measured between its possible cuts. Seconds are those of a whole step.
pub(super) struct Costs {
    /// Its recompute is that of the first mode.
    pub(super) plan: Plan,
    /// The index of the node at which each segment but the first begins.
    pub(super) cuts: Vec<usize>,
    /// The modes that have been measured, from the fastest to the smallest, and each one's segments.
    pub(super) modes: Vec<Recompute>,
    pub(super) segments: Vec<Vec<Segment>>,
    /// For each segment, the message that it would start from. One more entry is for the end of the graph.
    pub(super) messages: Vec<Message>,
}

#[derive(Clone, Default)]
pub(super) struct Message {
    pub(super) bytes: u64,
    /// Its seconds over the link to each stage from the one before. An empty message has none.
    seconds: Arc<[f64]>,
}

impl Message {
    /// Its seconds between a chunk and the one before it, in either direction.
    pub(super) fn seconds_before(&self, chunk: usize) -> f64 {
        chunk.checked_rem(self.seconds.len()).map_or(0.0, |stage| self.seconds[stage])
    }
}

impl Costs {
    /// Measures the fastest mode.
    pub(super) fn new(search: &Search<'_>, plan: Plan, cuts: &[usize], stages: usize) -> Result<Self, Error> {
        let messages = messages(search, &plan, cuts, stages)?;
        let mut costs = Self { plan, cuts: cuts.to_vec(), modes: Vec::new(), segments: Vec::new(), messages };
        costs.measure_next_mode(search)?;
        Ok(costs)
    }

    pub(super) fn len(&self) -> usize {
        self.cuts.len() + 1
    }

    /// Says whether the search allows one more.
    pub(super) fn measure_next_mode(&mut self, search: &Search<'_>) -> Result<bool, Error> {
        let Some(&mode) = search.modes().get(self.modes.len()) else { return Ok(false) };
        let plan = self.with_recompute(search.graph, &vec![mode; self.len()]);
        let program = Program::new(search.graph, &plan, search.cluster)?;
        self.segments.push(profile(search.graph, &program, search.cluster, search.phases, &self.cuts)?);
        self.modes.push(mode);
        Ok(true)
    }

    /// The plan with a mode for each segment. A layer of several takes that of its first.
    pub(super) fn with_recompute(&self, graph: &Graph, modes: &[Recompute]) -> Plan {
        let mut plan = self.plan.clone();
        // Equal layers go on sharing their nodes' plans, which the checker then checks once.
        let mut changed: HashMap<(*const NodePlan, Recompute), Arc<NodePlan>> = HashMap::new();
        for block in blocks(graph).into_iter().filter(|block| block.is_layer) {
            let recompute = modes[self.cuts.partition_point(|&cut| cut <= block.values.start)];
            for index in block.values {
                let old = &self.plan.stages[0].nodes[index];
                if old.recompute != recompute {
                    let change = || {
                        let mut node = NodePlan::clone(old);
                        node.recompute = recompute;
                        Arc::new(node)
                    };
                    plan.stages[0].nodes[index] =
                        changed.entry((Arc::as_ptr(old), recompute)).or_insert_with(change).clone();
                }
            }
        }
        plan
    }
}

fn messages(search: &Search<'_>, plan: &Plan, cuts: &[usize], stages: usize) -> Result<Vec<Message>, Error> {
    let graph = search.graph;
    let segment_of = |node: usize| cuts.partition_point(|&cut| cut <= node);
    let mut crossing = vec![Vec::new(); cuts.len() + 2];
    for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
        let is_output = graph.outputs().iter().any(|output| output.value == value);
        let last_user = graph.users(value).map(|(user, _)| segment_of(user.index())).max();
        let last = if is_output { cuts.len() } else { last_user.unwrap_or(0) };
        for values in crossing.iter_mut().take(last + 1).skip(segment_of(value.index()) + 1) {
            values.push(value);
        }
    }
    let pricer = Pricer::new(search.cluster, plan.mesh(), search.phases)?;
    // Nearly all cuts lie between equal layers, and have equal messages.
    let mut known = HashMap::new();
    let message = |values: &Vec<ValueId>| {
        if values.is_empty() {
            return Message::default();
        }
        let tensors: Vec<_> = values.iter().map(|&value| (graph.ty(value), plan.node(value).result.to())).collect();
        let price = |tensors: &Vec<(&TensorType, &Layout)>| {
            let bytes =
                |sizes: &[usize]| tensors.iter().map(|(ty, layout)| padded(layout.local_bytes(ty, sizes))).sum();
            let to_stage = |stage: usize| {
                let ends = [(stage + stages - 1) % stages, stage];
                pricer.over_phases(|sizes| pricer.between_stages(Collective::Permute, &ends, bytes(sizes)))
            };
            Message { bytes: bytes(&[]), seconds: (0..stages).map(to_stage).collect() }
        };
        known.entry(tensors).or_insert_with_key(price).clone()
    };
    Ok(crossing.iter().map(message).collect())
}
