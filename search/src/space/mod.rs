//! Every plan for one graph on one mesh, in the solver's terms.
//!
//! A variable is an op (its options are strategies), a weight or state (its stored layouts), an output, or a value
//! with several users (the layout that it is held in, so that one conversion serves them all). A link charges the
//! cheapest route between two variables' layouts. Inputs have no variable, since a rank can take any slice of one;
//! that is also what keeps the positions, which every layer reads, from tying the layers together.
//!
//! Variables that are alike share one menu and links one table, so the work here does not grow with the layers.

mod build;
mod crowds;
mod needs;
mod plan;
mod problem;
mod step;

use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;
use shardwright_comm::{Pricer, Router};
use shardwright_ir::{Error, Graph, Layout, Mesh, TensorType, ValueId};

use self::needs::Needs;
pub(crate) use self::problem::{Aim, Pinned};
pub(crate) use self::step::{Counting, PinnedStep, StepSpace};
use crate::{Choice, Restriction};

/// The solver sees an op on a pending sum as dearer by this share. Putting a reduction off often costs exactly nothing,
/// and rounding would otherwise choose the layer where it starts.
pub(crate) const TIE_BREAK: f64 = 1e-7;

/// The layouts of one type that any option uses.
struct Pool<'a> {
    ty: &'a TensorType,
    layouts: Vec<Layout>,
    index: HashMap<Layout, usize>,
}

impl Pool<'_> {
    fn intern(&mut self, layout: Layout) -> usize {
        *self.index.entry(layout).or_insert_with_key(|layout| {
            self.layouts.push(layout.clone());
            self.layouts.len() - 1
        })
    }
}

/// One of a variable's tensors: its type's pool, and its layout there under each option.
struct Port {
    pool: usize,
    layouts: Vec<usize>,
}

/// The options of a variable.
struct Menu {
    /// Seconds, and bytes that last from run to run.
    choices: Arc<[Choice]>,
    /// Bytes of the arena that are certain to be in use at once under each option.
    working: Vec<u64>,
    /// The operands, if any, and last the result.
    ports: Vec<Port>,
    /// The least seconds of any strategy, including those that a wide mesh leaves out.
    least_seconds: f64,
}

struct Variable {
    value: ValueId,
    menu: usize,
}

/// A port of a variable.
type End = (usize, usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TableKey {
    /// Menus and ports.
    from: End,
    to: End,
    /// The op updates the value in place, so nothing may convert it.
    fixed: bool,
    /// The value lasts between runs, so only a converted copy of it is in the arena.
    lasting: bool,
    /// Which of the restriction's rules holds.
    rule: u8,
}

struct Link {
    from: usize,
    to: usize,
    table: usize,
}

/// What takes most of the time to make, and is not needed for a mesh that a bound rules out.
struct Routes {
    routers: Vec<Router>,
    tables: Vec<Arc<[f64]>>,
}

pub(crate) struct Space<'a> {
    graph: &'a Graph,
    pricer: Pricer<'a>,
    mesh: Mesh,
    restriction: Option<Arc<dyn Restriction + 'a>>,
    pools: Vec<Pool<'a>>,
    menus: Vec<Menu>,
    variables: Vec<Variable>,
    /// For each value, the variable that produces it and the one that holds it. An unpinned input has neither.
    producers: Vec<Option<usize>>,
    holders: Vec<Option<usize>>,
    outputs: Vec<Option<usize>>,
    links: Vec<Link>,
    tables: Vec<TableKey>,
    /// The layouts that pins name in full, for each menu with any.
    exact: HashMap<usize, Vec<Layout>>,
    /// Set if it trains.
    pub(crate) step: Option<StepSpace>,
    routes: OnceLock<Result<Routes, Error>>,
    /// Found only once a budget binds.
    needs: OnceLock<Result<Needs, Error>>,
}

impl Space<'_> {
    /// No plan on this mesh takes less, since its ops alone do not.
    pub(crate) fn compute_bound(&self) -> f64 {
        let forward = || self.variables.iter().map(|variable| self.menus[variable.menu].least_seconds).sum();
        self.step.as_ref().map_or_else(forward, |step| step.compute_bound(self))
    }

    /// What the restriction says, or true if there is none.
    fn allows(&self, ask: impl FnOnce(&dyn Restriction) -> bool) -> bool {
        self.restriction.as_deref().is_none_or(ask)
    }

    fn menu(&self, variable: usize) -> &Menu {
        &self.menus[self.variables[variable].menu]
    }

    fn port(&self, (menu, port): End) -> &Port {
        &self.menus[menu].ports[port]
    }

    fn routes(&self) -> Result<&Routes, Error> {
        let router = |pool: &Pool<'_>| {
            let router = Router::new(pool.ty, &self.mesh, pool.layouts.clone(), |hop| self.pricer.hop(hop));
            if self.restriction.is_some() { router.map(Router::direct) } else { router }
        };
        let find = || {
            let routers: Vec<Router> = self.pools.iter().map(router).collect::<Result<_, _>>()?;
            let table = |key: &TableKey| {
                let (from, to) = (self.port(key.from), self.port(key.to));
                let layouts = &self.pools[from.pool].layouts;
                let cost = |a: usize, b: usize| {
                    let is_allowed =
                        self.allows(|limit| limit.converts(key.rule, &layouts[a], &layouts[b], &self.mesh));
                    if is_allowed && (!key.fixed || a == b) { routers[from.pool].cost(a, b) } else { f64::INFINITY }
                };
                from.layouts.iter().flat_map(|&a| to.layouts.iter().map(move |&b| cost(a, b))).collect()
            };
            Ok(Routes { tables: self.tables.iter().map(table).collect(), routers })
        };
        self.routes.get_or_init(find).as_ref().map_err(Clone::clone)
    }
}
