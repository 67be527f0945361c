//! The cheapest route between two layouts.
//!
//! A state is a layout of the lattice and a set of pending axes, and Dijkstra's algorithm runs once for each start.
//! Invariant: a cost is the sum over the very steps that [`Router::route`] returns, and no detour through a third
//! layout is cheaper.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::OnceLock;

use shardwright_ir::{Error, Layout, Mesh, Move, Reduction, Route, Step, TensorType};

use super::Hop;
use super::lattice::{Edge, Lattice};

/// Cheapest routes among some layouts of one type, which are named by their place in the list given.
///
/// ```
/// use shardwright_comm::{Cluster, Pricer, Router};
/// use shardwright_ir::{Collective, DType, Layout, Mesh, Move, Phase, TensorType};
///
/// let (cluster, mesh) = (Cluster::preset("h100:8")?, "tp=8".parse::<Mesh>()?);
/// let phases = [Phase::new("step", vec![], 1)];
/// let pricer = Pricer::new(&cluster, &mesh, &phases)?;
/// let ty = TensorType::new(DType::Bf16, [8192, 8192])?;
/// let layouts = vec![Layout::parse("P", &ty, &mesh)?, Layout::parse("S0", &ty, &mesh)?];
/// let router = Router::new(&ty, &mesh, layouts, |hop| pricer.hop(hop))?;
/// assert_eq!(router.route(0, 1).unwrap().steps[0].kind, Move::Collective(Collective::ReduceScatter));
/// # Ok::<(), shardwright_ir::Error>(())
/// ```
#[derive(Debug)]
pub struct Router {
    lattice: Lattice,
    /// The edges of the lattice, in its order.
    edges: Vec<Vec<PricedEdge>>,
    layouts: Vec<Layout>,
    /// The state of each given layout.
    states: Vec<usize>,
    /// How many bits of a state are its pending axes.
    shift: usize,
    /// For each given layout, the best way from it to every state: under its own reduction, and under another.
    trees: Vec<[OnceLock<Vec<Arrival>>; 2]>,
    most_collectives: u32,
}

/// An edge with its cost, in as few bytes as the search for routes needs.
#[derive(Clone, Copy, Debug)]
struct PricedEdge {
    cost: f64,
    /// The state that it leads to, if nothing stays pending.
    to: u32,
    resolves: u8,
    occupies: u8,
    is_collective: bool,
}

#[derive(Clone, Copy, Debug)]
struct Arrival {
    cost: f64,
    steps: u32,
    collectives: u32,
    previous: u32,
    edge: u32,
}

impl Router {
    /// A router whose steps cost what `cost` says. A step whose cost is infinite is never taken.
    ///
    /// Fails if a layout was made for another shape or mesh.
    pub fn new(
        ty: &TensorType,
        mesh: &Mesh,
        layouts: Vec<Layout>,
        cost: impl Fn(&Hop<'_>) -> f64,
    ) -> Result<Self, Error> {
        Self::through(false, ty, mesh, layouts, cost)
    }

    /// As [`new`](Self::new). If it `is_narrow`, a route passes only through layouts that the given ones refine, which
    /// makes the router much quicker to build on a mesh of several axes.
    #[doc(hidden)]
    pub fn through(
        is_narrow: bool,
        ty: &TensorType,
        mesh: &Mesh,
        layouts: Vec<Layout>,
        cost: impl Fn(&Hop<'_>) -> f64,
    ) -> Result<Self, Error> {
        if !layouts.iter().all(|layout| layout.suits(ty, mesh)) {
            return Err(Error::new(format!("a layout was not made for {ty} on {mesh}")));
        }
        let lattice = Lattice::new(ty, mesh, &layouts, is_narrow);
        let shift = if layouts.iter().any(|layout| layout.reduction().is_some()) { lattice.axes.len() } else { 0 };
        let price = |from: &Layout, edge: &Edge| PricedEdge {
            cost: cost(&Hop { ty, kind: edge.kind, axes: &edge.axes, from, to: &lattice.layouts[edge.to] }).max(0.0),
            to: (edge.to << shift | edge.defers) as u32,
            resolves: edge.resolves as u8,
            occupies: edge.occupies as u8,
            is_collective: matches!(edge.kind, Move::Collective(_)),
        };
        let from_each = lattice.layouts.iter().zip(&lattice.edges);
        let edges = from_each.map(|(from, edges)| edges.iter().map(|edge| price(from, edge)).collect()).collect();
        let state = |layout: &Layout| {
            let index = lattice.index.get(&layout.resolved());
            let index = index.ok_or_else(|| Error::new(format!("no route reaches {}", layout.text(ty, mesh))))?;
            Ok(index << shift | lattice.set(layout.pending().iter().copied()))
        };
        let states = layouts.iter().map(state).collect::<Result<_, Error>>()?;
        let trees = vec![Default::default(); layouts.len()];
        Ok(Self { trees, lattice, edges, layouts, states, shift, most_collectives: u32::MAX })
    }

    /// The same router, whose routes have at most one collective.
    #[doc(hidden)]
    #[must_use]
    pub fn direct(self) -> Self {
        Self { trees: vec![Default::default(); self.layouts.len()], most_collectives: 1, ..self }
    }

    /// The layouts that it was given.
    pub fn layouts(&self) -> &[Layout] {
        &self.layouts
    }

    /// The cost of [`route`](Self::route), or infinity if there is none.
    pub fn cost(&self, from: usize, to: usize) -> f64 {
        let tree = if self.changes_reduction(from, to) { self.second_tree(from) } else { self.tree(from) };
        tree[self.states[to]].cost
    }

    /// The cheapest route, and among those one with few steps.
    pub fn route(&self, from: usize, to: usize) -> Option<Route> {
        let (before, after) = (self.layouts[from].reduction(), self.layouts[to].reduction());
        let (mut steps, mut state) = (Vec::new(), self.states[to]);
        if self.changes_reduction(from, to) {
            state = self.retrace(self.second_tree(from), state, after, &mut steps)?;
        }
        self.retrace(self.tree(from), state, before.or(after), &mut steps)?;
        steps.reverse();
        Some(Route::new(self.layouts[from].clone(), steps))
    }

    /// The hops of [`route`](Self::route) with their costs, the last first. Their layouts have nothing pending.
    #[doc(hidden)]
    pub fn hops_backwards<'r>(
        &'r self,
        ty: &'r TensorType,
        from: usize,
        to: usize,
    ) -> impl Iterator<Item = (Hop<'r>, f64)> {
        let mut later_tree = self.changes_reduction(from, to).then(|| self.second_tree(from));
        let mut state = self.states[to];
        std::iter::from_fn(move || {
            later_tree = later_tree.filter(|tree| tree[state].steps > 0);
            let arrival =
                Some(later_tree.unwrap_or_else(|| self.tree(from))[state]).filter(|arrival| arrival.steps > 0)?;
            state = arrival.previous as usize;
            let (source, position) = (state >> self.shift, arrival.edge as usize);
            let Edge { kind, axes, to, .. } = &self.lattice.edges[source][position];
            let hop =
                Hop { ty, kind: *kind, axes, from: &self.lattice.layouts[source], to: &self.lattice.layouts[*to] };
            Some((hop, self.edges[source][position].cost))
        })
    }

    fn changes_reduction(&self, from: usize, to: usize) -> bool {
        self.layouts[from].reduction().zip(self.layouts[to].reduction()).is_some_and(|(before, after)| before != after)
    }

    fn tree(&self, from: usize) -> &[Arrival] {
        self.trees[from][0].get_or_init(|| self.grow([(self.states[from], 0.0)]))
    }

    /// One reduction must finish before another can be pending, so these routes go on from every finished state.
    fn second_tree(&self, from: usize) -> &[Arrival] {
        let finished = self.tree(from).iter().enumerate().step_by(1 << self.shift);
        self.trees[from][1].get_or_init(|| self.grow(finished.map(|(state, arrival)| (state, arrival.cost))))
    }

    /// The best way to every state from any of `starts`, which each come with a cost so far.
    fn grow(&self, starts: impl IntoIterator<Item = (usize, f64)>) -> Vec<Arrival> {
        let unreached = Arrival { cost: f64::INFINITY, steps: 0, collectives: 0, previous: 0, edge: 0 };
        let mut tree = vec![unreached; self.lattice.layouts.len() << self.shift];
        // The bits of a float that is not negative order as the float does. One number compares faster than three.
        let key = |arrival: &Arrival, state: usize| {
            Reverse(u128::from(arrival.cost.to_bits()) << 64 | u128::from(arrival.steps) << 32 | state as u128)
        };
        let mut queue = BinaryHeap::new();
        for (start, cost) in starts {
            tree[start].cost = cost;
            queue.push(key(&tree[start], start));
        }
        while let Some(least) = queue.pop() {
            let state = least.0 as u32 as usize;
            let here = tree[state];
            if least != key(&here, state) {
                continue;
            }
            let pending = (state & ((1 << self.shift) - 1)) as u8;
            for (index, edge) in self.edges[state >> self.shift].iter().enumerate() {
                let left = pending & !edge.resolves;
                let collectives = here.collectives + u32::from(edge.is_collective);
                if (edge.resolves & !pending | left & edge.occupies) != 0 || collectives > self.most_collectives {
                    continue;
                }
                let next = (edge.to | u32::from(left)) as usize;
                let cost = here.cost + edge.cost;
                let steps = here.steps + 1;
                if (cost, steps) < (tree[next].cost, tree[next].steps) {
                    tree[next] = Arrival { cost, steps, collectives, previous: state as u32, edge: index as u32 };
                    queue.push(key(&tree[next], next));
                }
            }
        }
        tree
    }

    /// Adds the steps that lead to `end`, last first, and returns the state that they start from.
    fn retrace(
        &self,
        tree: &[Arrival],
        end: usize,
        reduction: Option<Reduction>,
        steps: &mut Vec<Step>,
    ) -> Option<usize> {
        let mut state = end;
        while tree[state].steps > 0 {
            let previous = tree[state].previous as usize;
            let edge = &self.lattice.edges[previous >> self.shift][tree[state].edge as usize];
            let pending = self.lattice.members(state & ((1 << self.shift) - 1));
            let to = self.lattice.layouts[edge.to].with_pending(reduction.unwrap_or(Reduction::Sum), pending).ok()?;
            steps.push(Step::new(edge.kind, edge.axes.to_vec(), to));
            state = previous;
        }
        tree[end].cost.is_finite().then_some(state)
    }
}
