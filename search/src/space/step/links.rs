//! The links of a training step: a value's conversions forward, and its gradient's backward.

use std::sync::Arc;

use hashbrown::HashMap;
use petgraph::unionfind::UnionFind;
use shardwright_ir::{Error, Op, Recompute};
use shardwright_passes::Flow;

use super::{StepOption, StepSpace};
use crate::space::{Link, Space};

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct TableKey {
    /// The step menus of its two ends.
    from: usize,
    to: usize,
    /// The forward table. With none, the link only ties modes.
    forward: Option<usize>,
    /// How often the forward conversion runs, in each mode of the user's layer.
    repeats: [u8; 3],
    /// Both ends lie in one layer, and must agree in their mode.
    tied: bool,
    /// It leads from an op to the holder of its value.
    holds: bool,
    gradient: bool,
    /// The gradient is added to an earlier one.
    adds: bool,
    /// A weight with one user is read as it is gathered, and its gradient is reduced as it comes.
    direct: bool,
}

impl StepSpace {
    pub(super) fn link(&mut self, space: &Space<'_>, flow: &Flow<'_>) {
        let (graph, mut known) = (space.graph, HashMap::new());
        let mut add = |step: &mut Self, from: usize, to: usize, key: TableKey| {
            let key = TableKey { from: step.menu_of[from], to: step.menu_of[to], ..key };
            let table = *known.entry(key).or_insert_with(|| {
                step.keys.push(key);
                step.keys.len() - 1
            });
            step.links.push(Link { from, to, table });
        };
        let mut joined = UnionFind::new(space.variables.len());
        for &Link { from, to, table } in &space.links {
            let (value, user, port) =
                (space.variables[from].value, space.variables[to].value, space.tables[table].to.1);
            let tied = self.menu(from).modal && self.menu(to).modal && flow.block_of(value) == flow.block_of(user);
            let by_mode =
                |again: &dyn Fn(Recompute) -> bool| [0, 1, 2].map(|mode| 1 + u8::from(again(Recompute::ALL[mode])));
            let mut key = TableKey { forward: Some(table), repeats: [1; 3], tied, ..TableKey::default() };
            if value != user {
                key.repeats = by_mode(&|mode| flow.rereads(user, port, mode))
                    .map(|n| n + u8::from(flow.converts_again(user, port)));
                (key.gradient, key.adds) = (flow.wants(user, port), flow.adds(user, port));
                key.direct =
                    key.gradient && *graph.node(value).op() == Op::Parameter && graph.users(value).count() == 1;
            } else if space.holders[value.index()] == Some(to) {
                key.holds = true;
                (key.repeats, key.gradient) = (by_mode(&|mode| flow.reruns(value, mode)), flow.flows(value));
            }
            if tied {
                joined.union(from, to);
            }
            add(self, from, to, key);
        }
        // Parts of a layer that share no value of their own must still agree.
        for layer in self.layers.clone() {
            let modal: Vec<usize> = layer.filter(|&variable| self.menu(variable).modal).collect();
            for pair in modal.windows(2) {
                if joined.union(pair[0], pair[1]) {
                    add(self, pair[0], pair[1], TableKey { tied: true, ..TableKey::default() });
                }
            }
        }
    }

    pub(super) fn tables(&self, space: &Space<'_>) -> Result<&[Arc<[f64]>], Error> {
        let all = || self.keys.iter().map(|key| self.table(space, key)).collect();
        self.tables.get_or_init(all).as_deref().map_err(Clone::clone)
    }

    fn table(&self, space: &Space<'_>, key: &TableKey) -> Result<Arc<[f64]>, Error> {
        let (source, target, routes) = (&self.menus[key.from], &self.menus[key.to], space.routes()?);
        let cost = |(row, from): (usize, &StepOption), to: &StepOption| {
            if (key.tied && from.mode != to.mode) || (key.holds && from.regathers != to.regathers) {
                return f64::INFINITY;
            }
            let Some(table) = key.forward else { return 0.0 };
            let (start, end) = (space.tables[table].from, space.tables[table].to);
            let gradients = to.gradients[end.1].zip(from.gradients[start.1]).filter(|_| key.gradient);
            if key.direct && gradients.is_some_and(|(made, summed)| made != summed) {
                return f64::INFINITY;
            }
            let (layouts, rule) = (&space.pools[space.port(end).pool].layouts, space.tables[table].rule);
            if let Some((made, summed)) = gradients
                && !space.allows(|limit| limit.converts_gradient(rule, &layouts[made], &layouts[summed], &space.mesh))
            {
                return f64::INFINITY;
            }
            let forward = routes.tables[table][from.base * space.menus[end.0].choices.len() + to.base];
            let again = key.holds && to.regathers;
            if again && forward == 0.0 {
                return f64::INFINITY;
            }
            let backward =
                gradients.map_or(0.0, |(made, summed)| routes.routers[space.port(end).pool].cost(made, summed));
            forward * f64::from(key.repeats[to.mode as usize] + u8::from(again))
                + backward
                + if key.adds { source.additions[row] } else { 0.0 }
        };
        let mut table = Vec::with_capacity(source.options.len() * target.options.len());
        for row in source.options.iter().enumerate() {
            table.extend(target.options.iter().map(|to| cost(row, to)));
        }
        Ok(table.into())
    }
}
