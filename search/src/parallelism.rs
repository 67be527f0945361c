//! What a plan's axes really do, whatever their names, and how much of the cluster that keeps busy.

use shardwright_ir::{
    Axis, ContextComm, Graph, Layout, LocalTensor, Mesh, NodePlan, Op, Plan, Route, TensorType, ValueId,
};
use shardwright_rules::{AxisRole, Labels, expert_parts};

use crate::LabelledInputs;

/// How a plan splits its matmuls with weights. Where those differ, it is the way that has the most FLOPs.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Parallelism {
    /// The axes and sub-axes that split anything, each with what it splits.
    splits: Vec<(Axis, AxisRole)>,
    /// The FLOPs that one device would need for the heavy ops of one forward pass.
    pub forward_flops: f64,
    /// The part of them that reads no matrix of weights, which is attention.
    pub attention_flops: f64,
    /// The share of all ranks' matmuls that neither repeats another rank's nor waits for a larger shard.
    pub busy_share: f64,
    /// How context parallelism splits attention, the commonest way first.
    pub attention: Vec<AttentionSplit>,
    /// How the experts are split, if there are any. Their matmuls do not count towards the other degrees.
    pub experts: Option<ExpertSplit>,
    /// Each way in which they are split, with the number of its layers, in the order of those.
    pub expert_ways: Vec<(ExpertSplit, usize)>,
}

/// What most of the routed layers do with their experts.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertSplit {
    /// The experts of a layer.
    pub count: usize,
    /// The parts that they are dealt out in, which is `ep`.
    pub parts: usize,
    /// The parts of each one.
    pub inner_parts: usize,
}

/// What attention does where the sequence is split around it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionSplit {
    pub comm: ContextComm,
    pub is_zigzag: bool,
}

impl Parallelism {
    /// Reads it off a plan.
    pub fn of(graph: &Graph, plan: &Plan, inputs: &LabelledInputs) -> Self {
        let stage = &plan.stages[0];
        let sequence = Labels::new(graph, &inputs.sequence, 1);
        let is_weight = made_of_weights(graph);
        let mut ways: Vec<(Vec<(Axis, AxisRole)>, f64)> = Vec::new();
        let mut expert_ways: Vec<(ExpertSplit, usize)> = Vec::new();
        let mut attention_flops = 0.0;
        let mut matmul_flops = 0.0;
        let mut flops_on_a_rank = 0.0;
        for value in graph.values().filter(|&value| graph.node(value).op().is_heavy()) {
            let whole = flops(graph, value, None);
            // Attention's sinks are weights too, but a vector makes no op a matmul.
            let is_a_matrix_of_weights =
                |&operand: &ValueId| is_weight[operand.index()] && graph.ty(operand).dims() > 1;
            if !graph.node(value).operands().iter().any(is_a_matrix_of_weights) {
                attention_flops += whole;
                continue;
            }
            let node = &*stage.nodes[value.index()];
            matmul_flops += whole;
            flops_on_a_rank += flops(graph, value, Some(node));
            if let Some(way) = expert_split(graph, value, node) {
                match expert_ways.iter_mut().find(|(known, _)| *known == way) {
                    Some((_, layers)) => *layers += 1,
                    None => expert_ways.push((way, 1)),
                }
                continue;
            }
            let splits = splits_of(graph, value, node, &is_weight, &sequence);
            match ways.iter_mut().find(|(known, _)| *known == splits) {
                Some((_, total)) => *total += whole,
                None => ways.push((splits, whole)),
            }
        }
        let commonest = ways.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let flops_on_all_ranks = flops_on_a_rank * stage.mesh.ranks() as f64;
        let splits = commonest.map(|(splits, _)| splits).unwrap_or_default();
        let context_axis = splits.iter().find(|(_, role)| *role == AxisRole::Context).map(|(axis, _)| *axis);
        Self {
            attention: context_axis.map(|axis| attention_splits(graph, plan, axis, &sequence)).unwrap_or_default(),
            splits,
            experts: expert_ways.iter().max_by_key(|(_, layers)| layers).map(|&(way, _)| way),
            expert_ways,
            forward_flops: matmul_flops + attention_flops,
            attention_flops,
            busy_share: if flops_on_all_ranks > 0.0 { matmul_flops / flops_on_all_ranks } else { 1.0 },
        }
    }

    /// Whether any heavy op reads a weight. If none does, the plan has no degrees to speak of.
    pub fn reads_weights(&self) -> bool {
        self.forward_flops > self.attention_flops
    }

    /// Into how many parts the axes in this role split the work.
    pub fn parts(&self, role: AxisRole) -> usize {
        self.splits.iter().filter(|(_, own)| *own == role).map(|(axis, _)| axis.size()).product()
    }

    /// The replicas on a mesh: the ranks that context and tensor parallelism leave.
    pub fn replicas(&self, mesh: &Mesh) -> usize {
        mesh.ranks() / self.parts(AxisRole::Context) / self.parts(AxisRole::Tensor)
    }

    /// The most samples that one replica has of a run with so many.
    pub fn samples_on_a_replica(&self, samples: usize) -> usize {
        samples.div_ceil(self.parts(AxisRole::Data))
    }

    /// What a whole axis does, unless its halves differ. One that splits nothing holds replicas.
    pub fn role(&self, axis: Axis) -> Option<AxisRole> {
        let own: Vec<_> = self.splits.iter().filter(|(other, _)| other.index() == axis.index()).collect();
        let role = own.first().map_or(AxisRole::Data, |(_, role)| *role);
        let parts: usize = own.iter().map(|(part, _)| part.size()).product();
        let is_all_of_it = parts == axis.size() || role == AxisRole::Data;
        (is_all_of_it && own.iter().all(|(_, other)| *other == role)).then_some(role)
    }

    /// The mesh with each axis named for what it does, if there are such names.
    pub fn named(&self, mesh: &Mesh) -> Option<Mesh> {
        let roles: Vec<AxisRole> = mesh.axes().map(|axis| self.role(axis)).collect::<Option<_>>()?;
        let name = |axis: Axis| {
            let role = roles[axis.index()];
            let name = match role {
                AxisRole::Context => "cp",
                AxisRole::Tensor => "tp",
                AxisRole::Data | AxisRole::Free => "dp",
            };
            let has_inner_axis = roles[axis.index() + 1..].contains(&role);
            (if has_inner_axis { format!("{name}_outer") } else { name.to_owned() }, axis.size())
        };
        let devices = (0..mesh.ranks()).map(|rank| mesh.device(rank)).collect();
        Mesh::new(mesh.axes().map(name)).ok()?.with_device_order(devices).ok()
    }
}

fn expert_split(graph: &Graph, value: ValueId, node: &NodePlan) -> Option<ExpertSplit> {
    let signature = graph.shared_signature(value);
    let count = signature.factors()[signature.experts()?].size.bound();
    let parts = expert_parts(signature, node.operands.iter().map(Route::to));
    // The result has a term from each part of the experts, and from each part of one.
    let terms: usize = node.result.from.pending().iter().map(|axis| axis.size()).product();
    Some(ExpertSplit { count, parts, inner_parts: terms / parts })
}

/// The ways in which an axis splits the ops that could run as a ring, the commonest first.
fn attention_splits(graph: &Graph, plan: &Plan, axis: Axis, sequence: &Labels) -> Vec<AttentionSplit> {
    let mut ways: Vec<(AttentionSplit, usize)> = Vec::new();
    for value in graph.values().filter(|&value| graph.node(value).op().can_run_as_a_ring()) {
        let node = plan.node(value);
        let Some(split) = node.result.from.splits().iter().find(|split| split.axis.overlaps(axis)) else { continue };
        let comm = if graph.node(value).op().ring_axis(node.operands.iter().map(Route::to)).is_some() {
            ContextComm::Ring
        } else if sequence.of(value).is_some_and(|label| label.dim == split.dim) {
            ContextComm::AllGather
        } else {
            ContextComm::AllToAll
        };
        let way = AttentionSplit { comm, is_zigzag: split.is_zigzag };
        match ways.iter_mut().find(|(known, _)| *known == way) {
            Some((_, count)) => *count += 1,
            None => ways.push((way, 1)),
        }
    }
    ways.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    ways.into_iter().map(|(way, _)| way).collect()
}

/// For each value, whether it is a weight or is computed from weights alone.
fn made_of_weights(graph: &Graph) -> Vec<bool> {
    let mut is_weight: Vec<bool> = Vec::with_capacity(graph.values().len());
    for node in graph.values().map(|value| graph.node(value)) {
        let reads_only_weights = node.operands().iter().all(|operand| is_weight[operand.index()]);
        is_weight.push(*node.op() == Op::Parameter || (!node.operands().is_empty() && reads_only_weights));
    }
    is_weight
}

/// An op's FLOPs on the rank with the largest shards, or with no plan on one device.
fn flops(graph: &Graph, value: ValueId, plan: Option<&NodePlan>) -> f64 {
    let whole = Layout::replicated();
    let layout = |position: usize| match plan {
        Some(plan) => plan.operands.get(position).map_or(&plan.result.from, |route| route.to()),
        None => &whole,
    };
    let types: Vec<&TensorType> = graph.types(value).into_iter().collect();
    let local = |position: usize| LocalTensor {
        whole: types[position],
        layout: layout(position),
        shape: layout(position).local_shape(types[position], &[]),
    };
    let tensors: Vec<LocalTensor<'_>> = (0..types.len()).map(local).collect();
    graph.node(value).op().work(&tensors, &[]).flops
}

fn splits_of(
    graph: &Graph,
    value: ValueId,
    plan: &NodePlan,
    is_weight: &[bool],
    sequence: &Labels,
) -> Vec<(Axis, AxisRole)> {
    let operands = graph.node(value).operands().iter().zip(&plan.operands);
    let weights = operands.filter(|(operand, _)| is_weight[operand.index()]);
    let of_weights = weights.flat_map(|(_, route)| route.to().splits()).map(|split| (split.axis, AxisRole::Tensor));
    let of_result = plan.result.from.splits().iter().map(|split| {
        let is_sequence = sequence.of(value).is_some_and(|label| (label.dim, label.outer) == (split.dim, split.outer));
        (split.axis, if is_sequence { AxisRole::Context } else { AxisRole::Data })
    });
    let mut splits: Vec<(Axis, AxisRole)> = of_weights.chain(of_result).collect();
    // The sort is stable, so an axis that splits a weight and the result stays one of tensor parallelism.
    splits.sort_by_key(|&(axis, _)| axis);
    splits.dedup_by_key(|&mut (axis, _)| axis);
    splits
}
