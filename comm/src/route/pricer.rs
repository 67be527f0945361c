//! The time of a step on a real cluster.

use std::sync::{Mutex, PoisonError};

use hashbrown::HashMap;
use shardwright_ir::{Axis, Collective, Error, Layout, Mesh, Move, Phase};

use super::Hop;
use crate::{Cluster, Kernel, Span};

/// Prices work on one mesh of one cluster, over the phases of a step.
#[derive(Debug)]
pub struct Pricer<'a> {
    cluster: &'a Cluster,
    mesh: Mesh,
    phases: &'a [Phase],
    training: bool,
    /// The device of the mesh's first position.
    first_device: usize,
    /// For each set of axes, the distinct ways in which its groups lie on the nodes.
    spans: Mutex<HashMap<Vec<Axis>, Vec<Span>>>,
}

impl Clone for Pricer<'_> {
    fn clone(&self) -> Self {
        let spans = Mutex::new(self.spans.lock().unwrap_or_else(PoisonError::into_inner).clone());
        Self { mesh: self.mesh.clone(), spans, ..*self }
    }
}

impl<'a> Pricer<'a> {
    /// Fails if the mesh has more ranks than the cluster has devices.
    pub fn new(cluster: &'a Cluster, mesh: &Mesh, phases: &'a [Phase]) -> Result<Self, Error> {
        if mesh.ranks() > cluster.devices() {
            let cause = format!("the mesh {mesh} has {} ranks, and the cluster is only {cluster}", mesh.ranks());
            return Err(Error::new(cause).with_help("use a smaller mesh or a larger cluster"));
        }
        Ok(Self { cluster, mesh: mesh.clone(), phases, training: false, first_device: 0, spans: Mutex::default() })
    }

    /// Says whether the step trains, which slows a GPU's kernels.
    #[must_use]
    pub fn training(self, training: bool) -> Self {
        Self { training, ..self }
    }

    /// Puts the mesh on the devices of a pipeline stage. Each stage before it has as many.
    #[doc(hidden)]
    #[must_use]
    pub fn on_stage(self, stage: usize) -> Self {
        Self { first_device: stage * self.mesh.ranks(), spans: Mutex::default(), ..self }
    }

    /// The seconds of a collective between the ranks at the same position of these pipeline stages.
    #[doc(hidden)]
    pub fn between_stages(&self, kind: Collective, stages: &[usize], bytes: u64) -> f64 {
        let ranks = self.mesh.ranks();
        let seconds = |position: usize| {
            let span = self.cluster.span(stages.iter().map(|stage| stage * ranks + position));
            self.cluster.collective_seconds(kind, bytes, span)
        };
        // A shift by whole nodes changes nothing.
        (0..ranks.min(self.cluster.devices_per_node())).map(seconds).fold(0.0, f64::max)
    }

    /// The seconds that a kernel takes once.
    pub fn kernel(&self, kernel: Kernel) -> f64 {
        self.cluster.kernel_seconds(&Kernel { training: self.training, ..kernel })
    }

    /// The cluster.
    pub fn cluster(&self) -> &'a Cluster {
        self.cluster
    }

    /// The mesh.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The phases of a step.
    pub fn phases(&self) -> &'a [Phase] {
        self.phases
    }

    /// Adds up a time over the step, given the time of one run at some sizes.
    pub fn over_phases(&self, seconds: impl Fn(&[usize]) -> f64) -> f64 {
        self.phases.iter().map(|phase| phase.repeats as f64 * seconds(&phase.sizes)).sum()
    }

    /// The seconds that a hop takes over the whole step.
    pub fn hop(&self, hop: &Hop<'_>) -> f64 {
        self.over_phases(|sizes| self.hop_at(hop, sizes))
    }

    /// The seconds that a hop takes once, with its local copies, when the run-time sizes have these values.
    pub fn hop_at(&self, hop: &Hop<'_>, sizes: &[usize]) -> f64 {
        self.hop_among(hop, sizes, 1.0)
    }

    /// As [`hop_at`](Self::hop_at), for a hop whose collective is issued in one call with others, and so pays only its
    /// share of the latency. The call moves `dilution` times its own bytes.
    pub fn hop_among(&self, hop: &Hop<'_>, sizes: &[usize], dilution: f64) -> f64 {
        let copy = |layout: &Layout| {
            let bytes = 2.0 * layout.local_bytes(hop.ty, sizes) as f64;
            self.kernel(Kernel::new(hop.ty.dtype(), 0.0, bytes))
        };
        let Move::Collective(kind) = hop.kind else { return copy(hop.to) };
        let shared = self.collective(kind, hop.axes, (hop.bytes(sizes) as f64 * dilution).round() as u64) / dilution;
        shared + if hop.packs() { copy(hop.from) } else { 0.0 } + if hop.unpacks() { copy(hop.to) } else { 0.0 }
    }

    /// Whether any group along these axes uses the network, and not only the links within a node.
    pub fn crosses_nodes(&self, axes: &[Axis]) -> bool {
        self.worst(axes, |span| f64::from(span.nodes)) > 1.0
    }

    fn collective(&self, kind: Collective, axes: &[Axis], bytes: u64) -> f64 {
        self.worst(axes, |span| self.cluster.collective_seconds(kind, bytes, span))
    }

    fn worst(&self, axes: &[Axis], measure: impl Fn(Span) -> f64) -> f64 {
        let mut spans = self.spans.lock().unwrap_or_else(PoisonError::into_inner);
        spans.entry_ref(axes).or_insert_with(|| self.spans_of(axes)).iter().copied().map(measure).fold(0.0, f64::max)
    }

    /// Groups differ when the mesh does not line up with the nodes, as `tp=3` on nodes of 8. The slowest sets the pace.
    fn spans_of(&self, axes: &[Axis]) -> Vec<Span> {
        let mesh = &self.mesh;
        let parts = mesh.axes().filter_map(|whole| {
            let mut used = axes.iter().filter(|axis| axis.index() == whole.index());
            match (used.next(), used.next()) {
                (None, _) => Some(whole),
                (Some(half), None) => half.complement(),
                (Some(_), Some(_)) => None,
            }
        });
        // An axis that steps over whole nodes repeats the group of the other axes on new nodes.
        let steps_over_nodes = |axis: &Axis| {
            let step = mesh.moved(0, *axis, 1);
            let is_plain = self.cluster.network.is_some() && !mesh.has_device_order();
            is_plain && axis.size() > 1 && step.is_multiple_of(self.cluster.devices_per_node())
        };
        let (repeating, axes): (Vec<Axis>, Vec<Axis>) = axes.iter().copied().partition(steps_over_nodes);
        let repeats = u32::try_from(repeating.iter().map(|axis| axis.size()).product::<usize>()).unwrap_or(u32::MAX);
        let parts: Vec<Axis> = parts.filter(|axis| !steps_over_nodes(axis)).collect();
        let leaders = mesh.group(0, &parts).into_iter();
        // Without a device order, groups are shifts of one another, and a shift by whole nodes changes nothing.
        let mut seen = vec![false; self.cluster.devices_per_node()];
        let is_new = |leader: &usize| {
            let place = leader % seen.len();
            mesh.has_device_order() || !std::mem::replace(&mut seen[place], true)
        };
        let mut spans = Vec::new();
        for leader in leaders.filter(is_new) {
            let devices = mesh.group(leader, &axes).into_iter().map(|rank| self.first_device + mesh.device(rank));
            let once = self.cluster.span(devices);
            let span = Span { ranks: once.ranks * repeats, nodes: once.nodes * repeats, ..once };
            if !spans.contains(&span) {
                spans.push(span);
            }
        }
        spans
    }
}

#[cfg(test)]
mod tests {
    use shardwright_ir::{Axis, Mesh};

    use super::Pricer;
    use crate::Cluster;

    #[test]
    fn the_spans_of_some_axes_are_those_of_all_their_groups() {
        let cluster = Cluster::preset("h100:4096").unwrap();
        for text in ["a=4,b=2,c=8", "a=3,b=4,c=6", "a=5,b=16,c=2", "a=2,b=1,c=24", "a=6,b=3,c=3"] {
            let mesh: Mesh = text.parse().unwrap();
            for (chosen, stage) in (1..8).flat_map(|chosen| [(chosen, 0), (chosen, 3)]) {
                let axes: Vec<Axis> = mesh.axes().filter(|axis| chosen >> axis.index() & 1 == 1).collect();
                let on_its_stage = |rank: usize| stage * mesh.ranks() + rank;
                let span = |rank: usize| cluster.span(mesh.group(rank, &axes).into_iter().map(on_its_stage));
                let all: Vec<_> = (0..mesh.ranks()).map(span).collect();
                let ours = Pricer::new(&cluster, &mesh, &[]).unwrap().on_stage(stage).spans_of(&axes);
                let are_equal =
                    ours.iter().all(|span| all.contains(span)) && all.iter().all(|span| ours.contains(span));
                assert!(are_equal, "{axes:?} of {mesh} on stage {stage}: {ours:?}");
            }
        }
    }
}
