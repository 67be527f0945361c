//! The real size of the values that stand by while an op runs, as a constraint that the solver can take.
//!
//! "The op's own bytes plus its bystanders' are within the cap" ties several variables together. So a crowd gets a
//! variable of its own, whose options share out the cap among the bystanders: each must keep to its share, and the op
//! to the rest. That widens the solver's tables, so a kind of crowd joins the problem only once a plan has broken it.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Op, ValueId};

use super::Space;
use crate::{Choice, Problem, ProblemError};

/// The most bystanders of one op that count at their real size. The others count at their smallest.
const MEMBERS: usize = 3;
/// With more options than this in a menu, the wider tables would cost more than they gain.
const MOST_OPTIONS: usize = 128;

/// An op, and the variables that hold its largest bystanders.
struct Crowd {
    op: usize,
    members: Vec<usize>,
    kind: usize,
}

/// What crowds of repeated layers share.
struct Kind {
    menu: usize,
    /// For each member, its bytes under each of its options.
    sizes: Vec<Vec<u64>>,
    /// The least bytes of the other bystanders.
    rest: u64,
}

#[derive(Default)]
pub(super) struct Crowds {
    crowds: Vec<Crowd>,
    kinds: Vec<Kind>,
}

impl Crowds {
    /// `bystanders` has the least bytes beside each variable, and `least` what a value adds to those.
    pub(super) fn new(space: &Space<'_>, bystanders: &[u64], least: impl Fn(ValueId) -> u64) -> Self {
        let graph = space.graph;
        let (mut found, mut kinds) = (Self::default(), HashMap::new());
        if space.menus.iter().any(|menu| menu.choices.len() > MOST_OPTIONS) {
            return found;
        }
        let bytes = |value: ValueId| graph.ty(value).elements() * graph.ty(value).dtype().bytes();
        // Values with their holder and their last user, largest first.
        let mut alive: Vec<(ValueId, usize, ValueId)> = Vec::new();
        for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
            let (Some(op), Some(holder)) = (space.producers[value.index()], space.holders[value.index()]) else {
                continue;
            };
            alive.retain(|&(.., last)| last > value);
            let mut counted: Vec<ValueId> = graph.node(value).operands().iter().map(|&v| graph.storage(v)).collect();
            let apart = alive.iter().filter(|&&(other, ..)| {
                counted.push(graph.storage(other));
                !counted[..counted.len() - 1].contains(&graph.storage(other))
            });
            let (values, members): (Vec<_>, Vec<_>) =
                apart.take(MEMBERS).map(|&(other, holder, _)| (other, holder)).unzip();
            if !members.is_empty() {
                let rest = values.into_iter().fold(bystanders[op], |rest, other| rest.saturating_sub(least(other)));
                let menus: Vec<usize> = [&op].into_iter().chain(&members).map(|&v| space.variables[v].menu).collect();
                let kind = *kinds.entry((menus, rest)).or_insert_with(|| {
                    let sizes = members.iter().map(|&member| space.held_bytes(member)).collect();
                    found.kinds.push(Kind { menu: space.variables[op].menu, sizes, rest });
                    found.kinds.len() - 1
                });
                found.crowds.push(Crowd { op, members, kind });
            }
            let in_arena = !graph.is_persistent(value) && *graph.node(graph.storage(value)).op() != Op::Input;
            if let Some(last) = graph.users(value).map(|user| user.0).max().filter(|_| in_arena) {
                alive.insert(alive.partition_point(|other| bytes(other.0) >= bytes(value)), (value, holder, last));
            }
        }
        found
    }

    /// The kind of each crowd, and the bytes that it needs under these choices.
    pub(super) fn needs(&self, space: &Space<'_>, choices: &[usize]) -> impl Iterator<Item = (usize, u64)> {
        self.crowds.iter().map(move |Crowd { op, members, kind }| {
            let Kind { menu, sizes, rest } = &self.kinds[*kind];
            let members: u64 = members.iter().zip(sizes).map(|(&member, sizes)| sizes[choices[member]]).sum();
            (*kind, space.menus[*menu].working[choices[*op]].saturating_add(members).saturating_add(*rest))
        })
    }

    /// Holds every crowd of one kind to the cap.
    pub(super) fn constrain(
        &self,
        space: &Space<'_>,
        kind: usize,
        cap: u64,
        problem: &mut Problem,
    ) -> Result<(), ProblemError> {
        let Kind { menu, sizes, rest } = &self.kinds[kind];
        let (working, room) = (&space.menus[*menu].working, cap.saturating_sub(*rest));
        let levels: Vec<Vec<u64>> = sizes.iter().map(|sizes| distinct(sizes)).collect();
        let mut shares = levels.iter().fold(vec![Vec::new()], |shares, levels| {
            shares.iter().flat_map(|share| levels.iter().map(move |&level| [&share[..], &[level]].concat())).collect()
        });
        // A way to share is worth having only if, beside some option of the op, it fits and no share could grow.
        let works = distinct(working);
        shares.retain(|share: &Vec<u64>| {
            let growth =
                |(&size, levels): (&u64, &Vec<u64>)| levels.iter().find(|&&level| level > size).map(|up| up - size);
            let step = share.iter().zip(&levels).filter_map(growth).min().unwrap_or(u64::MAX);
            works
                .iter()
                .any(|work| room.checked_sub(work + share.iter().sum::<u64>()).is_some_and(|spare| spare < step))
        });
        if shares.is_empty() {
            shares.push(vec![0; sizes.len()]);
        }
        let table = |options: &[u64], most: &dyn Fn(&[u64]) -> u64| -> Arc<[f64]> {
            let row = |most: u64| options.iter().map(move |&bytes| if bytes <= most { 0.0 } else { f64::INFINITY });
            shares.iter().flat_map(|share| row(most(share))).collect()
        };
        let to_op = table(working, &|share| room.saturating_sub(share.iter().sum()));
        let to_members: Vec<_> = sizes.iter().enumerate().map(|(at, sizes)| table(sizes, &|share| share[at])).collect();
        let choices: Arc<[Choice]> = vec![Choice { cost: 0.0, memory: [0; 2] }; shares.len()].into();
        for Crowd { op, members, .. } in self.crowds.iter().filter(|crowd| crowd.kind == kind) {
            let node = problem.add_node(choices.clone());
            problem.add_edge(node, *op, to_op.clone())?;
            members
                .iter()
                .zip(&to_members)
                .try_for_each(|(&member, table)| problem.add_edge(node, member, table.clone()))?;
        }
        Ok(())
    }
}

impl Space<'_> {
    /// The bytes of the value that a variable holds, under each option.
    fn held_bytes(&self, variable: usize) -> Vec<u64> {
        let ports = self.menu(variable).ports.last().into_iter();
        ports.flat_map(|port| port.layouts.iter().map(|&layout| self.bytes(port.pool, layout))).collect()
    }
}

fn distinct(sizes: &[u64]) -> Vec<u64> {
    let mut sizes = sizes.to_vec();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}
