//! The layouts that a route may pass through, and the steps between them.
//!
//! Adding a split to a layout refines it. Every step is read off that one relation: a slice or a reduce-scatter goes
//! down it, an all-gather goes up, and an all-to-all goes between two children of one parent by the same axis. What is
//! pending is kept out of the lattice, as a set of axes that each edge needs or adds.

use hashbrown::{HashMap, HashSet};
use shardwright_ir::{Axis, Collective, Layout, Mesh, Move, Split, TensorType};
use smallvec::{SmallVec, smallvec};

/// With more mesh axes than this, the lattice is always narrow.
const FULL_LATTICE_AXES: usize = 3;

/// A set of the mesh's axes of more than one position, by their place among those.
pub(super) type AxisSet = usize;

type Axes = SmallVec<[Axis; 3]>;

#[derive(Debug)]
pub(super) struct Edge {
    pub(super) kind: Move,
    pub(super) axes: Axes,
    pub(super) to: usize,
    /// The pending axes that it reduces over.
    pub(super) resolves: AxisSet,
    /// The axes that it makes pending.
    pub(super) defers: AxisSet,
    /// The axes that must not be pending once it has reduced.
    pub(super) occupies: AxisSet,
}

#[derive(Debug)]
pub(super) struct Lattice {
    pub(super) axes: Vec<Axis>,
    /// Layouts with nothing pending. The first is replicated.
    pub(super) layouts: Vec<Layout>,
    pub(super) index: HashMap<Layout, usize>,
    pub(super) edges: Vec<Vec<Edge>>,
}

impl Lattice {
    /// A lattice that holds every one of `wanted`, which must suit the type and the mesh. If it `is_narrow`, it holds
    /// only what lies above those.
    pub(super) fn new(ty: &TensorType, mesh: &Mesh, wanted: &[Layout], is_narrow: bool) -> Self {
        let axes: Vec<Axis> = mesh.axes().filter(|axis| axis.size() > 1).collect();
        let allowed = (is_narrow || axes.len() > FULL_LATTICE_AXES).then(|| ancestors(ty, wanted));
        let start = Layout::replicated();
        let mut lattice = Self { axes, layouts: vec![start.clone()], index: [(start, 0)].into(), edges: Vec::new() };
        let splits = lattice.vocabulary(ty, wanted);
        let mut children: Vec<Vec<(Axis, usize)>> = Vec::new();
        while let Some(parent) = lattice.layouts.get(children.len()).cloned() {
            let mut own = Vec::new();
            for split in splits.iter().filter(|split| !parent.is_split_on(split.axis)) {
                let child = parent.with_split(ty, *split);
                let Some(child) = child.filter(|child| allowed.as_ref().is_none_or(|set| set.contains(child))) else {
                    continue;
                };
                let child = *lattice.index.entry(child).or_insert_with_key(|child| {
                    lattice.layouts.push(child.clone());
                    lattice.layouts.len() - 1
                });
                if !own.contains(&(split.axis, child)) {
                    own.push((split.axis, child));
                }
            }
            children.push(own);
        }
        lattice.edges.resize_with(lattice.layouts.len(), Vec::new);
        let pending = wanted.iter().any(|layout| layout.reduction().is_some());
        for parent in 0..lattice.layouts.len() {
            lattice.refinements(parent, &children, pending);
            lattice.exchanges(ty, parent, &children[parent]);
            if pending {
                lattice.reductions(parent);
            }
        }
        lattice
    }

    pub(super) fn set(&self, axes: impl IntoIterator<Item = Axis>) -> AxisSet {
        let place = |axis: Axis| self.axes.iter().position(|own| own.index() == axis.index());
        axes.into_iter().filter_map(place).fold(0, |set, place| set | 1 << place)
    }

    pub(super) fn members(&self, set: AxisSet) -> impl Iterator<Item = Axis> {
        self.axes.iter().enumerate().filter(move |(place, _)| set >> place & 1 == 1).map(|(_, &axis)| axis)
    }

    /// The wanted layouts' own splits, and a plain split of each dim by each axis to park it on the way.
    fn vocabulary(&self, ty: &TensorType, wanted: &[Layout]) -> Vec<Split> {
        let dims = (0..ty.dims()).filter(|&dim| ty.sizes()[dim].bound() > 1);
        let mut splits: Vec<Split> = dims.flat_map(|dim| self.axes.iter().map(move |&a| Split::new(dim, a))).collect();
        for split in wanted.iter().flat_map(Layout::splits) {
            // The minor half completes a major one to a whole axis, so that it can be gathered alone.
            let minor = split.axis.complement().filter(|_| split.axis.is_major());
            splits.extend([*split].into_iter().chain(minor.map(|minor| Split::new(split.dim, minor))));
        }
        splits.sort_unstable();
        splits.dedup();
        splits
    }

    fn split_axes(&self, layout: usize) -> AxisSet {
        self.set(self.layouts[layout].splits().iter().map(|split| split.axis))
    }

    fn add(&mut self, from: usize, kind: Move, axes: Axes, to: usize) {
        let set = self.set(axes.iter().copied());
        let (resolves, defers, held) = match kind {
            Move::Collective(Collective::AllReduce | Collective::ReduceScatter) => (set, 0, 0),
            Move::Defer => (0, set, set),
            _ => (0, 0, set),
        };
        let occupies = self.split_axes(to) | held;
        self.edges[from].push(Edge { kind, axes, to, resolves, defers, occupies });
    }

    /// The steps between a layout and everything below it. Several axes go in one step, since one latency beats two.
    fn refinements(&mut self, parent: usize, children: &[Vec<(Axis, usize)>], pending: bool) {
        let mut seen = HashSet::new();
        let mut stack = vec![(parent, Axes::new())];
        while let Some((layout, axes)) = stack.pop() {
            for &(axis, child) in children[layout].iter().filter(|(_, child)| seen.insert(*child)) {
                let axes: Axes = axes.iter().copied().chain([axis]).collect();
                self.add(parent, Move::Slice, axes.clone(), child);
                self.add(child, Move::Collective(Collective::AllGather), axes.clone(), parent);
                let whole = axes.iter().all(|axis| axis.complement().is_none_or(|other| axes.contains(&other)));
                if pending && whole {
                    self.add(parent, Move::Collective(Collective::ReduceScatter), axes.clone(), child);
                }
                stack.push((child, axes));
            }
        }
    }

    fn exchanges(&mut self, ty: &TensorType, parent: usize, children: &[(Axis, usize)]) {
        for &(axis, from) in children {
            for &(_, to) in children.iter().filter(|&&(other, to)| other == axis && to != from) {
                self.add(from, Move::Collective(Collective::AllToAll), smallvec![axis], to);
            }
        }
        let axes = self.axes.clone();
        let pairs = axes.iter().flat_map(|&a| axes.iter().map(move |&b| (a, b)));
        for (a, b) in pairs.filter(|(a, b)| a.index() < b.index() && a.size() == b.size()) {
            let swapped = swapped(ty, &self.layouts[parent], a, b).and_then(|layout| self.index.get(&layout).copied());
            if let Some(to) = swapped.filter(|&to| to != parent) {
                self.add(parent, Move::Collective(Collective::Permute), smallvec![a, b], to);
            }
        }
    }

    fn reductions(&mut self, layout: usize) {
        let taken = self.split_axes(layout);
        for set in (1..1 << self.axes.len()).filter(|set| set & taken == 0) {
            let axes: Axes = self.members(set).collect();
            self.add(layout, Move::Collective(Collective::AllReduce), axes.clone(), layout);
            self.add(layout, Move::Defer, axes, layout);
        }
    }
}

/// The layout with two whole axes of one size in each other's place.
fn swapped(ty: &TensorType, layout: &Layout, a: Axis, b: Axis) -> Option<Layout> {
    let mut splits = layout.splits().to_vec();
    for split in splits.iter_mut().filter(|split| split.axis.overlaps(a) || split.axis.overlaps(b)) {
        split.axis = [(a, b), (b, a)].into_iter().find(|pair| pair.0 == split.axis)?.1;
    }
    Layout::new(ty, splits).ok()
}

/// The layouts that remain when any splits are taken out of the wanted ones.
fn ancestors(ty: &TensorType, wanted: &[Layout]) -> HashSet<Layout> {
    let mut all = HashSet::new();
    let mut stack: Vec<Layout> = wanted.iter().map(Layout::resolved).collect();
    while let Some(layout) = stack.pop() {
        if all.insert(layout.clone()) {
            let without = |out: &Split| Layout::new(ty, layout.splits().iter().copied().filter(|s| s != out)).ok();
            stack.extend(layout.splits().iter().filter_map(without));
        }
    }
    all
}
