//! How much of the arena each option and each pair of options is certain to need at once.
//!
//! The bytes in use at a moment are a sum over all values then alive, and the solver takes only terms of one or two
//! variables. So an op's own tensors, and the two ends and the staging of a conversion, count at their real size, and
//! every bystander at its smallest; `crowds` then adds what the largest
//! bystanders of an op really take. Invariant: no plan's arena is smaller than any need of its choices.

use hashbrown::HashMap;
use shardwright_comm::Hop;
use shardwright_ir::{Error, Op, ValueId};
use shardwright_passes::padded;

use super::crowds::Crowds;
use super::{Link, Space};

pub(super) struct Needs {
    /// For each variable, the least bytes that other values hold meanwhile.
    pub(super) bystanders: Vec<u64>,
    /// For each variable, if the value that it holds stands by while other ops run: how many alike there are.
    pub(super) waiting: Vec<Option<usize>>,
    pub(super) crowds: Crowds,
    /// For each link, its entry in `tables`.
    pub(super) table_of: Vec<usize>,
    /// A table of seconds, with the need of each of its pairs.
    pub(super) tables: Vec<(usize, Vec<u64>)>,
}

impl Space<'_> {
    pub(super) fn needs(&self) -> Result<&Needs, Error> {
        self.needs.get_or_init(|| self.find_needs()).as_ref().map_err(Clone::clone)
    }

    fn find_needs(&self) -> Result<Needs, Error> {
        let graph = self.graph;
        let lives = self.lives();
        let mut changes = vec![0i128; lives.len() + 2];
        for (first, life) in lives.iter().enumerate() {
            changes[first] += i128::from(life.least);
            changes[life.last + 1] -= i128::from(life.least);
        }
        let mut sum = 0;
        let total = |change: &i128| {
            sum += change;
            u64::try_from(sum).unwrap_or(u64::MAX)
        };
        let alive: Vec<u64> = changes.iter().map(total).collect();
        let least = |value: ValueId| lives[graph.storage(value).index()].least;
        let mut bystanders = vec![0; self.variables.len()];
        for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
            let mut own: Vec<_> =
                graph.node(value).operands().iter().chain([&value]).map(|&v| graph.storage(v)).collect();
            own.sort_unstable();
            own.dedup();
            let others = own.into_iter().fold(alive[value.index()], |bytes, owner| bytes.saturating_sub(least(owner)));
            let variables = [self.producers[value.index()], self.holders[value.index()]];
            variables.into_iter().flatten().for_each(|variable| bystanders[variable] = others);
        }

        let (mut known, mut conversions) = (HashMap::new(), HashMap::new());
        let (mut table_of, mut tables) = (Vec::new(), Vec::new());
        for link in &self.links {
            let (value, user) = (self.variables[link.from].value, self.variables[link.to].value);
            // A value that is read again later keeps its own buffer beside the converted copy.
            let kept = value != user && graph.users(value).any(|(later, _)| later > user);
            let key = (link.table, bystanders[link.to], kept);
            let table = *known.entry(key).or_insert(tables.len());
            if table == tables.len() {
                tables.push((link.table, self.pair_needs(link, bystanders[link.to], kept, &mut conversions)?));
            }
            table_of.push(table);
        }
        Ok(Needs {
            crowds: Crowds::new(self, &bystanders, least),
            bystanders,
            waiting: self.waiting(),
            table_of,
            tables,
        })
    }

    fn waiting(&self) -> Vec<Option<usize>> {
        let graph = self.graph;
        let values: Vec<ValueId> = graph.values().collect();
        let mut menus = vec![None; self.variables.len()];
        for value in graph.values().filter(|&value| !graph.is_persistent(value)) {
            let (Some(holder), Some(last)) = (self.holders[value.index()], graph.users(value).map(|user| user.0).max())
            else {
                continue;
            };
            let mut between = values[value.index() + 1..last.index()].iter().copied();
            menus[holder] =
                between.any(|other| !graph.node(other).op().is_source()).then_some(self.variables[holder].menu);
        }
        let mut counts = vec![0; self.menus.len()];
        menus.iter().flatten().for_each(|&menu| counts[menu] += 1);
        menus.into_iter().map(|menu| menu.map(|menu| counts[menu])).collect()
    }

    /// For each value that owns arena bytes: the last node that reads them, and the least that they can be.
    fn lives(&self) -> Vec<Life> {
        let graph = self.graph;
        let mut lives: Vec<Life> = graph.values().map(|value| Life { last: value.index(), least: 0 }).collect();
        let mut smallest = HashMap::new();
        for value in graph.values().filter(|&value| !graph.is_persistent(value)) {
            let owner = graph.storage(value);
            let (Some(holder), false) = (self.holders[value.index()], *graph.node(owner).op() == Op::Input) else {
                continue;
            };
            let pool = self.menu(holder).ports.last().map_or(0, |port| port.pool);
            let sizes =
                || (0..self.pools[pool].layouts.len()).map(|layout| self.bytes(pool, layout)).min().unwrap_or(0);
            let (least, life) = (*smallest.entry(pool).or_insert_with(sizes), &mut lives[owner.index()]);
            life.least = if owner == value { least } else { life.least.min(least) };
            life.last = graph.users(value).map(|user| user.0.index()).fold(life.last, usize::max);
        }
        lives
    }

    pub(super) fn bytes(&self, pool: usize, layout: usize) -> u64 {
        let pool = &self.pools[pool];
        padded(pool.layouts[layout].local_bytes(pool.ty, &[]))
    }

    fn pair_needs(
        &self,
        link: &Link,
        bystanders: u64,
        kept: bool,
        conversions: &mut HashMap<(usize, usize, usize), [u64; 2]>,
    ) -> Result<Vec<u64>, Error> {
        let key = &self.tables[link.table];
        let (source, target, working) = (self.port(key.from), self.port(key.to), &self.menu(link.to).working);
        let (router, ty) = (&self.routes()?.routers[source.pool], self.pools[source.pool].ty);
        let after: Vec<u64> = target.layouts.iter().map(|&layout| self.bytes(target.pool, layout)).collect();
        let mut needs = Vec::with_capacity(source.layouts.len() * after.len());
        for &from in &source.layouts {
            let before = if key.lasting { 0 } else { self.bytes(source.pool, from) };
            for ((&to, &after), &working) in target.layouts.iter().zip(&after).zip(working) {
                // The bytes of the first step apart from its input, and of the largest later step.
                let steps = || {
                    let mut most = [0; 2];
                    for (index, (from, step)) in router.route(from, to).iter().flat_map(|r| r.hops()).enumerate() {
                        let hop = Hop::new(ty, from, step);
                        let [input, output] = [from, &step.to].map(|layout| padded(layout.local_bytes(ty, &[])));
                        let bytes = input * (u64::from(index > 0) + u64::from(hop.packs()))
                            + output * (1 + u64::from(hop.unpacks()));
                        most[index.min(1)] = most[index.min(1)].max(bytes);
                    }
                    most
                };
                let [first, later] = *conversions.entry((source.pool, from, to)).or_insert_with(steps);
                let beside = if kept { before } else { 0 };
                let running = working + if key.lasting { after } else { beside };
                let need = (before + first).max(beside + later).max(running);
                needs.push(if from == to { 0 } else { need.saturating_add(bystanders) });
            }
        }
        Ok(needs)
    }
}

struct Life {
    last: usize,
    least: u64,
}
