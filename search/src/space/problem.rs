//! A space under pins and a cap on working memory, as a problem for the solver.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Demand, Error, Mesh, Pin};
use shardwright_rules::Rules;

use super::{Link, Space};
use crate::{Choice, Problem};

/// What the solver minimises.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Aim {
    Seconds,
    /// Seconds, with so many more for each byte that a value holds while other ops run. Layers share that price,
    /// since they share the arena.
    Frugal(f64),
    /// Lasting bytes, and then working bytes.
    Bytes,
}

/// A space with the options that break a pin ruled out.
pub(crate) struct Pinned<'s, 'a> {
    pub(super) space: &'s Space<'a>,
    /// The mesh under the caller's names. Meshes of one shape share a space.
    pub(super) mesh: &'s Mesh,
    /// Menus, with the options that are left of each.
    pub(super) masks: Vec<(usize, Vec<bool>)>,
    pub(super) mask_of: Vec<usize>,
    /// The kinds of crowd that are held to a cap.
    minded: RefCell<BTreeSet<usize>>,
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
        Ok(Pinned { space: self, mesh, masks, mask_of, minded: RefCell::default() })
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

    /// The most of the arena that these choices are certain to need at once.
    pub(crate) fn need(&self, choices: &[usize]) -> Result<u64, Error> {
        let (space, needs) = (self.space, self.space.needs()?);
        let own = |(variable, &option): (usize, &usize)| {
            space.menu(variable).working[option].saturating_add(needs.bystanders[variable])
        };
        let pair = |(link, &table): (&Link, &usize)| {
            needs.tables[table].1[choices[link.from] * space.menu(link.to).choices.len() + choices[link.to]]
        };
        let pairs = space.links.iter().zip(&needs.table_of).map(pair);
        let crowds = needs.crowds.needs(space, choices).map(|crowd| crowd.1);
        Ok(choices[..space.variables.len()].iter().enumerate().map(own).chain(pairs).chain(crowds).max().unwrap_or(0))
    }

    /// Makes later problems mind every kind of crowd that these choices take past the cap. Says whether any is new.
    pub(crate) fn learn(&self, choices: &[usize], cap: u64) -> Result<bool, Error> {
        let broken = self.space.needs()?.crowds.needs(self.space, choices).filter(|crowd| crowd.1 > cap);
        Ok(broken.filter(|crowd| self.minded.borrow_mut().insert(crowd.0)).count() > 0)
    }

    /// The problem, without the options and pairs that need more of the arena than `cap`.
    pub(crate) fn problem(&self, aim: Aim, cap: Option<u64>) -> Result<Problem, Error> {
        let (space, seconds) = (self.space, &self.space.routes()?.tables);
        let needs = if cap.is_some() || aim != Aim::Seconds { Some(space.needs()?) } else { None };
        let cost = |seconds: f64, lasting: u64, need: u64| match aim {
            _ if seconds.is_infinite() || cap.is_some_and(|cap| need > cap) => f64::INFINITY,
            Aim::Seconds | Aim::Frugal(_) => seconds,
            // Only one need is met at a time, so all of them together weigh about as one would.
            Aim::Bytes => lasting as f64 + need as f64 / space.variables.len() as f64,
        };
        let (mut problem, mut nodes) = (Problem::new(), HashMap::new());
        for (variable, &mask) in self.mask_of.iter().enumerate() {
            let (menu, allowed) = (space.menu(variable), &self.masks[mask].1);
            let bystanders = needs.map_or(0, |needs| needs.bystanders[variable]);
            let waiting = needs.and_then(|needs| needs.waiting[variable]);
            let choice = |(option, choice): (usize, &Choice)| {
                let mut seconds = if allowed[option] { choice.cost } else { f64::INFINITY };
                if let (Aim::Frugal(price), Some(alike), Some(held)) = (aim, waiting, menu.ports.last()) {
                    seconds += price * space.bytes(held.pool, held.layouts[option]) as f64 / alike as f64;
                }
                Choice {
                    cost: cost(seconds, choice.memory[0], menu.working[option].saturating_add(bystanders)),
                    ..*choice
                }
            };
            let choices = || menu.choices.iter().enumerate().map(choice).collect::<Arc<[Choice]>>();
            problem.add_node(nodes.entry((mask, bystanders, waiting)).or_insert_with(choices).clone());
        }
        let capped = |(table, needs): &(usize, Vec<u64>)| -> Arc<[f64]> {
            seconds[*table].iter().zip(needs).map(|(&seconds, &need)| cost(seconds, 0, need)).collect()
        };
        let capped: Vec<_> = needs.iter().flat_map(|needs| &needs.tables).map(capped).collect();
        for (index, link) in space.links.iter().enumerate() {
            let table = needs.map_or(&seconds[link.table], |needs| &capped[needs.table_of[index]]);
            problem.add_edge(link.from, link.to, table.clone()).map_err(|error| Error::new(error.to_string()))?;
        }
        if let Some((needs, cap)) = needs.zip(cap) {
            let constrain = |&kind: &usize| needs.crowds.constrain(space, kind, cap, &mut problem);
            self.minded.borrow().iter().try_for_each(constrain).map_err(|error| Error::new(error.to_string()))?;
        }
        Ok(problem)
    }
}
