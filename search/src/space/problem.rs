//! A space under pins and a cap on working memory, as a problem for the solver.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Demand, Error, Mesh, Pin};
use shardwright_passes::padded;
use shardwright_rules::Rules;

use super::{Space, TableKey};
use crate::{Choice, Problem};

/// What the solver minimises.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aim {
    Seconds,
    /// Lasting bytes, and then working bytes.
    Bytes,
}

/// A space with the options that break a pin ruled out.
pub(crate) struct Pinned<'s, 'a> {
    pub(super) space: &'s Space<'a>,
    /// The mesh under the caller's names. Meshes of one shape share a space.
    pub(super) mesh: &'s Mesh,
    /// Menus, with the options that are left of each.
    masks: Vec<(usize, Vec<bool>)>,
    mask_of: Vec<usize>,
}

impl<'a> Space<'a> {
    /// Fails if the pins leave some variable no option.
    pub(crate) fn pinned<'s>(&'s self, mesh: &'s Mesh, pins: &[Pin]) -> Result<Pinned<'s, 'a>, Error> {
        let mut demands: Vec<Vec<(usize, &Demand)>> = vec![Vec::new(); self.variables.len()];
        for pin @ Pin { value, demand, .. } in pins {
            if matches!(demand, Demand::Read(..)) {
                for (user, port) in pin.readers(self.graph) {
                    self.producers[user.index()].into_iter().for_each(|user| demands[user].push((port, demand)));
                }
            } else if let Some(holder) = self.holders[value.index()] {
                demands[holder].push((self.menu(holder).ports.len() - 1, demand));
            }
        }
        let (mut rules, mut known) = (Rules::new(), HashMap::new());
        let (mut masks, mut mask_of) = (Vec::new(), Vec::new());
        for (variable, demands) in self.variables.iter().zip(&demands) {
            let mask = *known.entry((variable.menu, demands)).or_insert(masks.len());
            mask_of.push(mask);
            if mask < masks.len() {
                continue;
            }
            let menu = &self.menus[variable.menu];
            let allowed = |option: usize| {
                demands.iter().all(|&(port, demand)| {
                    let pool = &self.pools[menu.ports[port].pool];
                    rules.meets(&pool.layouts[menu.ports[port].layouts[option]], demand, pool.ty, mesh)
                })
            };
            let allowed: Vec<bool> = (0..menu.choices.len()).map(allowed).collect();
            if !allowed.contains(&true) {
                let cause = format!("no layout of {} on {mesh} meets its pins", self.graph.describe(variable.value));
                return Err(Error::new(cause).with_help("drop one of them, or use another mesh"));
            }
            masks.push((variable.menu, allowed));
        }
        Ok(Pinned { space: self, mesh, masks, mask_of })
    }
}

impl Pinned<'_, '_> {
    /// The least that any plan needs: of each kind of lasting memory, and of working memory.
    pub(crate) fn least_memory(&self) -> ([u64; 2], u64) {
        let least = |(menu, allowed): &(usize, Vec<bool>)| {
            let menu = &self.space.menus[*menu];
            let options = || (0..allowed.len()).filter(|&option| allowed[option]);
            let lasting =
                [0, 1].map(|kind| options().map(|option| menu.choices[option].memory[kind]).min().unwrap_or(0));
            (lasting, options().map(|option| menu.working[option]).min().unwrap_or(0))
        };
        let least: Vec<([u64; 2], u64)> = self.masks.iter().map(least).collect();
        let lasting = [0, 1].map(|kind| self.mask_of.iter().fold(0u64, |sum, &m| sum.saturating_add(least[m].0[kind])));
        (lasting, least.iter().map(|least| least.1).max().unwrap_or(0))
    }

    /// The most working memory that any one of these choices is certain to need.
    pub(crate) fn working(&self, choices: &[usize]) -> u64 {
        let space = self.space;
        let variables = choices.iter().enumerate().map(|(variable, &option)| space.menu(variable).working[option]);
        let links = space.links.iter().map(|l| self.copied(&space.tables[l.table], choices[l.from], choices[l.to]));
        variables.chain(links).max().unwrap_or(0)
    }

    /// The bytes of the converted copy of a lasting value, such as a gathered weight.
    fn copied(&self, key: &TableKey, from: usize, to: usize) -> u64 {
        let (source, target) = (self.space.port(key.from), self.space.port(key.to));
        if !key.lasting || source.layouts[from] == target.layouts[to] {
            return 0;
        }
        let pool = &self.space.pools[target.pool];
        padded(pool.layouts[target.layouts[to]].local_bytes(pool.ty, &[]))
    }

    /// The problem in which no option or link needs more than `cap` bytes of working memory.
    pub(crate) fn problem(&self, aim: Aim, cap: u64) -> Result<Problem, Error> {
        let space = self.space;
        // Only one op's working memory is needed at a time, so all of it together weighs about as one would.
        let share = |bytes: u64| bytes as f64 / space.variables.len() as f64;
        let node = |(menu, allowed): &(usize, Vec<bool>)| -> Arc<[Choice]> {
            let menu = &space.menus[*menu];
            let choice = |((choice, &working), &allowed): ((&Choice, &u64), &bool)| {
                let cost = if aim == Aim::Seconds { choice.cost } else { choice.memory[0] as f64 + share(working) };
                Choice { cost: if allowed && working <= cap { cost } else { f64::INFINITY }, ..*choice }
            };
            menu.choices.iter().zip(&menu.working).zip(allowed).map(choice).collect()
        };
        let table = |(key, seconds): (&TableKey, &Arc<[f64]>)| -> Arc<[f64]> {
            let (source, target) = (space.port(key.from), space.port(key.to));
            let pool = &space.pools[target.pool];
            let bytes = |port: &super::Port| -> Vec<u64> {
                port.layouts.iter().map(|&layout| padded(pool.layouts[layout].local_bytes(pool.ty, &[]))).collect()
            };
            let (before, after) = (bytes(source), bytes(target));
            if aim == Aim::Seconds && (!key.lasting || after.iter().all(|&bytes| bytes <= cap)) {
                return seconds.clone();
            }
            let cost = |(index, &seconds): (usize, &f64)| {
                let (from, to) = (index / after.len(), index % after.len());
                match aim {
                    _ if source.layouts[from] == target.layouts[to] => 0.0,
                    _ if seconds.is_infinite() || (key.lasting && after[to] > cap) => f64::INFINITY,
                    Aim::Seconds => seconds,
                    Aim::Bytes => share(before[from] + after[to]),
                }
            };
            seconds.iter().enumerate().map(cost).collect()
        };
        let nodes: Vec<_> = self.masks.iter().map(node).collect();
        let tables: Vec<_> = space.tables.iter().zip(&space.routes()?.tables).map(table).collect();
        let mut problem = Problem::new();
        for &mask in &self.mask_of {
            problem.add_node(nodes[mask].clone());
        }
        for link in &space.links {
            problem.add_edge(link.from, link.to, tables[link.table].clone()).map_err(|e| Error::new(e.to_string()))?;
        }
        Ok(problem)
    }
}
