//! A candidate as the spaces that are searched for it.

use std::sync::Arc;

use shardwright_ir::{Axis, Demand, Error, Graph, Mesh, Pin};
use shardwright_rules::AxisRole;

use crate::Candidate;

/// The most axes of more than one position that a mesh may have in a search.
pub(crate) const MAX_AXES: usize = 4;
/// The most ranks in a search. Pricing a collective, and checking one, visit every rank of its group.
const MAX_RANKS: usize = 1 << 16;
/// With more axes than this that may do anything, those are tied into two groups, in every way, to keep the tables small.
pub(crate) const FREE_AXES: usize = 3;
/// The same in training, where options also say how gradients lie.
pub(crate) const FREE_AXES_IN_TRAINING: usize = 2;

/// One space of a candidate.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub(crate) candidate: Arc<Candidate>,
    /// For each axis, its group if it is tied.
    pub(crate) ties: Vec<Option<bool>>,
}

impl Job {
    pub(crate) fn is_tied(&self) -> bool {
        self.ties.iter().any(Option::is_some)
    }
}

/// The axes of more than one position.
pub(crate) fn wide_axes(mesh: &Mesh) -> impl Iterator<Item = Axis> {
    mesh.axes().filter(|axis| axis.size() > 1)
}

/// One job, or one for each way to tie the axes if more than `most_free` have no role.
pub(crate) fn of(candidate: &Candidate, most_free: usize) -> Vec<Job> {
    let mesh = &candidate.mesh;
    let is_free = |axis: &Axis| candidate.roles.get(axis.index()).is_none_or(|&role| role == AxisRole::Free);
    let free: Vec<Axis> = wide_axes(mesh).filter(is_free).collect();
    let candidate = Arc::new(candidate.clone());
    if free.len() <= most_free {
        return vec![Job { candidate, ties: Vec::new() }];
    }
    let job = |groups: usize| {
        let group = |axis: Axis| free.iter().position(|&other| other == axis).map(|bit| groups >> bit & 1 == 1);
        Job { candidate: Arc::clone(&candidate), ties: mesh.axes().map(group).collect() }
    };
    (1..1 << (free.len() - 1)).map(job).collect()
}

/// Fails unless a search can take the candidate.
pub(crate) fn check(graph: &Graph, candidate: &Candidate) -> Result<(), Error> {
    let mesh = &candidate.mesh;
    if mesh.ranks() > MAX_RANKS {
        let cause = format!("{} ranks are more than the limit of {MAX_RANKS} in a search", mesh.ranks());
        return Err(Error::new(cause).with_help("plan for one replica's share of the devices"));
    }
    candidate.pins.iter().try_for_each(|pin| check_pin(graph, pin, mesh))?;
    if candidate.zero.is_some_and(|zero| zero.stage > 3 || zero.axis.is_some_and(|axis| !mesh.contains(axis))) {
        return Err(Error::new(format!("ZeRO needs a stage from 0 to 3, and an axis of {mesh}")));
    }
    let axes = wide_axes(mesh).count();
    if axes > MAX_AXES {
        let cause = format!("the mesh {mesh} has {axes} axes above size 1, and the limit is {MAX_AXES}");
        return Err(Error::new(cause).with_help("merge axes that play one role"));
    }
    Ok(())
}

fn check_pin(graph: &Graph, pin: &Pin, mesh: &Mesh) -> Result<(), Error> {
    if pin.value.index() >= graph.values().len() {
        return Err(Error::new("a pin names a value of another graph"));
    }
    let suits = match &pin.demand {
        Demand::Layout(layout) => layout.suits(graph.ty(pin.value), mesh),
        Demand::Held(axis, _) | Demand::Reached(axis, _) | Demand::Read(axis, _) | Demand::Chunked(axis, _) => {
            mesh.contains(*axis) && axis.is_whole()
        }
        _ => false,
    };
    let foreign = || format!("the pin on {} was not made for its shape on {mesh}", graph.describe(pin.value));
    if suits { Ok(()) } else { Err(Error::new(foreign())) }
}
