//! Whether a step really turns one layout into the next.

use shardwright_ir::{Axis, Collective, Error, Layout, Mesh, Move, Shard, Step, TensorType};

use super::require;

pub(super) fn check(ty: &TensorType, from: &Layout, step: &Step, mesh: &Mesh, ranks: &[usize]) -> Result<(), Error> {
    let (axes, to) = (&step.axes, &step.to);
    let distinct = |(index, axis): (usize, &Axis)| !axes[..index].iter().any(|other| other.overlaps(*axis));
    let valid = !axes.is_empty() && axes.iter().all(|&a| mesh.contains(a)) && axes.iter().enumerate().all(distinct);
    require(valid, || "its axes are not distinct axes of the mesh".to_owned())?;
    require(pending_adds_up(from, step), || "what is pending does not add up".to_owned())?;
    if let (Move::Collective(Collective::Permute), &[a, b]) = (step.kind, &axes[..]) {
        require(a.size() == b.size(), || "its two axes differ in size".to_owned())?;
    }
    let [mut gathered, mut scattered] = [from, to].map(|pieces| Tiling { ty, pieces, mesh, axes, known: Vec::new() });
    for &rank in ranks {
        let (before, after) = (from.shard(ty, mesh, rank), to.shard(ty, mesh, rank));
        let mut filled = || gathered.tiles(&after, rank);
        let mut emptied = || scattered.tiles(&before, rank);
        let right = match step.kind {
            Move::Slice => within(&after, &before),
            Move::Defer | Move::Collective(Collective::AllReduce) => same(&before, &after),
            Move::Collective(Collective::AllGather) => within(&before, &after) && filled() && !uses(to, axes),
            Move::Collective(Collective::ReduceScatter) => within(&after, &before) && emptied(),
            Move::Collective(Collective::AllToAll) => filled() && emptied(),
            Move::Collective(Collective::Permute) if axes.len() == 2 => {
                let [a, b] = [0, 1].map(|index| mesh.coordinate(rank, axes[index]));
                same(&from.shard(ty, mesh, mesh.moved(mesh.moved(rank, axes[0], b), axes[1], a)), &after)
            }
            _ => false,
        };
        // Ranks that differ along an axis that splits hold no element in common, so counting elements is enough.
        let disjoint = match step.kind {
            Move::Collective(Collective::AllGather) => covers(from, axes),
            Move::Collective(Collective::ReduceScatter) => covers(to, axes),
            Move::Collective(Collective::AllToAll) => covers(from, axes) && covers(to, axes),
            _ => true,
        };
        require(right && disjoint, || format!("rank {rank} would not get its elements"))?;
    }
    Ok(())
}

/// Whether the step reduces over, defers or leaves alone exactly the axes that it should.
fn pending_adds_up(from: &Layout, step: &Step) -> bool {
    let grows_by_the_axes = |less: &Layout, more: &Layout| {
        let new = || more.pending().iter().filter(|axis| !less.pending().contains(axis));
        less.pending().iter().all(|axis| more.pending().contains(axis))
            && (less.reduction().is_none() || less.reduction() == more.reduction())
            && step.axes.iter().all(|axis| new().any(|new| *new == axis.whole()))
            && new().map(|axis| axis.size()).product::<usize>() == step.axes.iter().map(|axis| axis.size()).product()
    };
    match step.kind {
        Move::Defer => grows_by_the_axes(from, &step.to),
        Move::Collective(Collective::AllReduce | Collective::ReduceScatter) => grows_by_the_axes(&step.to, from),
        _ => {
            (from.pending(), from.reduction()) == (step.to.pending(), step.to.reduction())
                && !step.axes.iter().any(|&axis| from.is_pending_on(axis))
        }
    }
}

fn uses(layout: &Layout, axes: &[Axis]) -> bool {
    axes.iter().any(|&axis| layout.is_split_on(axis))
}

/// Whether the layout's splits tell apart all positions along the axes.
fn covers(layout: &Layout, axes: &[Axis]) -> bool {
    let has = |axis: Axis| layout.splits().iter().any(|split| split.axis == axis);
    let by_halves = |split: Axis| split.complement().is_some_and(has);
    axes.iter().all(|&axis| {
        has(axis) || has(axis.whole()) || layout.splits().iter().any(|s| s.axis.whole() == axis && by_halves(s.axis))
    })
}

fn within(part: &Shard, whole: &Shard) -> bool {
    part.common_elements(whole) == part.elements()
}

fn same(a: &Shard, b: &Shard) -> bool {
    within(a, b) && a.elements() == b.elements()
}

/// The disjoint pieces that the ranks of each group hold.
struct Tiling<'t> {
    ty: &'t TensorType,
    pieces: &'t Layout,
    mesh: &'t Mesh,
    axes: &'t [Axis],
    /// The shards that are known to be covered, each with the first rank of the group that covers it.
    known: Vec<(usize, Shard)>,
}

impl Tiling<'_> {
    /// Whether the pieces of a rank's group cover a shard.
    fn tiles(&mut self, whole: &Shard, rank: usize) -> bool {
        let group = self.mesh.group(rank, self.axes);
        let case = (group[0], whole.clone());
        if self.known.contains(&case) {
            return true;
        }
        let common = |&peer: &usize| self.pieces.shard(self.ty, self.mesh, peer).common_elements(whole);
        let is_covered = group.iter().map(common).sum::<usize>() == whole.elements();
        self.known.extend(is_covered.then_some(case));
        is_covered
    }
}
