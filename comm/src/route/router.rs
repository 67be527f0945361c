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
    /// The cost of each edge of the lattice, in its order.
    costs: Vec<Vec<f64>>,
    /// For each state, the steps that can be taken from it, once any route has reached it.
    exits: Vec<OnceLock<Vec<Exit>>>,
    layouts: Vec<Layout>,
    /// The state of each given layout.
    states: Vec<usize>,
    /// How many bits of a state are its pending axes.
    shift: usize,
    /// For each given layout, the best way from it to every state: under its own reduction, and under another.
    trees: Vec<[OnceLock<Vec<Arrival>>; 2]>,
    most_collectives: u32,
}

/// A step from a state, in as few bytes as the search for routes needs.
#[derive(Clone, Copy, Debug)]
struct Exit {
    cost: f64,
    /// The state that it leads to.
    next: u32,
    /// Its position among the edges of its layout.
    edge: u32,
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

/// One step of a route: an edge of a layout of the lattice, and the state that it leads to.
struct Leg {
    source: usize,
    edge: usize,
    state: usize,
    reduction: Option<Reduction>,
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
        let price = |from: &Layout, edge: &Edge| {
            cost(&Hop { ty, kind: edge.kind, axes: &edge.axes, from, to: &lattice.layouts[edge.to] }).max(0.0)
        };
        let from_each = lattice.layouts.iter().zip(&lattice.edges);
        let costs = from_each.map(|(from, edges)| edges.iter().map(|edge| price(from, edge)).collect()).collect();
        let state = |layout: &Layout| {
            let index = lattice.index.get(&layout.resolved());
            let index = index.ok_or_else(|| Error::new(format!("no route reaches {}", layout.text(ty, mesh))))?;
            Ok(index << shift | lattice.set(layout.pending().iter().copied()))
        };
        let states = layouts.iter().map(state).collect::<Result<_, Error>>()?;
        let trees = vec![Default::default(); layouts.len()];
        let exits = vec![OnceLock::new(); lattice.layouts.len() << shift];
        Ok(Self { trees, lattice, costs, exits, layouts, states, shift, most_collectives: u32::MAX })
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
        if self.cost(from, to).is_infinite() {
            return None;
        }
        let step = |leg: Leg| {
            let edge = &self.lattice.edges[leg.source][leg.edge];
            let pending = self.lattice.members(leg.state & ((1 << self.shift) - 1));
            let to =
                self.lattice.layouts[edge.to].with_pending(leg.reduction.unwrap_or(Reduction::Sum), pending).ok()?;
            Some(Step::new(edge.kind, edge.axes.to_vec(), to))
        };
        let mut steps: Vec<Step> = self.legs_backwards(from, to).map(step).collect::<Option<_>>()?;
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
        self.legs_backwards(from, to).map(move |Leg { source, edge, .. }| {
            let Edge { kind, axes, to, .. } = &self.lattice.edges[source][edge];
            let layouts = &self.lattice.layouts;
            (Hop { ty, kind: *kind, axes, from: &layouts[source], to: &layouts[*to] }, self.costs[source][edge])
        })
    }

    fn legs_backwards(&self, from: usize, to: usize) -> impl Iterator<Item = Leg> {
        let [before, after] = [from, to].map(|end| self.layouts[end].reduction());
        let mut later_tree = self.changes_reduction(from, to).then(|| self.second_tree(from));
        let mut next = self.states[to];
        std::iter::from_fn(move || {
            let state = next;
            later_tree = later_tree.filter(|tree| tree[state].steps > 0);
            let arrival = later_tree.unwrap_or_else(|| self.tree(from))[state];
            next = arrival.previous as usize;
            let reduction = if later_tree.is_some() { after } else { before.or(after) };
            (arrival.steps > 0).then_some(Leg {
                source: next >> self.shift,
                edge: arrival.edge as usize,
                state,
                reduction,
            })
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
            let steps = here.steps + 1;
            for exit in self.exits(state) {
                let next = exit.next as usize;
                let cost = here.cost + exit.cost;
                if cost > tree[next].cost {
                    continue;
                }
                let collectives = here.collectives + u32::from(exit.is_collective);
                if (cost < tree[next].cost || steps < tree[next].steps) && collectives <= self.most_collectives {
                    tree[next] = Arrival { cost, steps, collectives, previous: state as u32, edge: exit.edge };
                    queue.push(key(&tree[next], next));
                }
            }
        }
        tree
    }

    fn exits(&self, state: usize) -> &[Exit] {
        let layout = state >> self.shift;
        let pending = state & ((1 << self.shift) - 1);
        let exit = |(position, (edge, &cost)): (usize, (&Edge, &f64))| {
            let left = pending & !edge.resolves;
            let may_take = cost.is_finite() && edge.resolves & !pending == 0 && left & edge.occupies == 0;
            may_take.then_some(Exit {
                cost,
                next: (edge.to << self.shift | edge.defers | left) as u32,
                edge: position as u32,
                is_collective: matches!(edge.kind, Move::Collective(_)),
            })
        };
        let edges = self.lattice.edges[layout].iter().zip(&self.costs[layout]);
        self.exits[state].get_or_init(|| edges.enumerate().filter_map(exit).collect())
    }
}
