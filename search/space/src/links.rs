//! Makes each block's members and links, and the tables of the links' seconds.

use hashbrown::HashMap;
use shardwright_comm::{Hop, Router};
use shardwright_ir::{Error, Op, Recompute, ValueId};
use shardwright_passes::Flow;
use shardwright_solver::Transfer;

use crate::Passage;
use crate::fold::BlockId;
use crate::pool::{LayoutId, PoolId};
use crate::table::{Conversions, End, Table, TableKey};
use crate::{DomainId, Link, Local, Member, Space, Stacked, TableId, VariableId, VariableOption};

struct Builder<'b, 'a> {
    space: &'b mut Space<'a>,
    flow: Option<&'b Flow<'b>>,
    known: HashMap<TableKey, TableId>,
    /// The block that is being made, and its numbers for the variables.
    block: BlockId,
    locals: HashMap<VariableId, Local>,
}

pub(crate) fn add(space: &mut Space<'_>, flow: Option<&Flow<'_>>, modes: &[Recompute]) -> Result<(), Error> {
    let folded = space.folded.clone();
    let mut builder = Builder { space, flow, known: HashMap::new(), block: BlockId::new(0), locals: HashMap::new() };
    for (block, about) in folded.blocks.iter_enumerated() {
        builder.block = block;
        builder.locals.clear();
        builder.add_members_and_links()?;
        builder.space.blocks[block].modes = if about.is_layer { modes.into() } else { [Recompute::None][..].into() };
    }
    Ok(())
}

/// Makes the tables anew that lead from some domains. Their options have changed, but have no new layouts.
pub(crate) fn renew_tables(space: &mut Space<'_>, has_changed: impl Fn(DomainId) -> bool) {
    for table in space.tables.indices() {
        let key = space.tables[table].key;
        if has_changed(key.from) {
            space.tables[table] = space.new_table(key);
        }
    }
}

/// Gives each layer of a stack its order of elimination. Says whether all can be solved apart from the rest.
pub(crate) fn add_transfers(space: &mut Space<'_>) -> bool {
    for block in space.blocks.indices() {
        space.blocks[block].stacked = space.stacked(block);
        if space.folded.blocks[block].boundary.is_some() && space.blocks[block].stacked.is_none() {
            return false;
        }
    }
    true
}

impl Builder<'_, '_> {
    fn add_members_and_links(&mut self) -> Result<(), Error> {
        let folded = self.space.folded.clone();
        let graph = &folded.graph;
        for &value in &folded.blocks[self.block].members {
            let Some((producer, holder)) = self.space.producers[value.index()].zip(self.space.holders[value.index()])
            else {
                continue;
            };
            self.member(producer);
            for (port, &operand) in graph.node(value).operands().iter().enumerate() {
                self.link(self.space.holders[operand.index()], producer, Passage::Operand(value, port))?;
            }
            if producer != holder {
                self.link(Some(producer), holder, Passage::Result)?;
            }
        }
        for (output, variable) in graph.outputs().iter().zip(self.space.outputs.clone()) {
            if let Some(variable) = variable.filter(|&variable| self.space.variables[variable].block == self.block) {
                self.link(self.space.holders[output.value.index()], variable, Passage::Output)?;
            }
        }
        Ok(())
    }

    fn member(&mut self, id: VariableId) -> Local {
        if let Some(&local) = self.locals.get(&id) {
            return local;
        }
        let variable = &self.space.variables[id];
        let value = variable.value;
        let is_own = variable.block == self.block;
        let boundary = self.space.folded.blocks[self.block].boundary;
        let is_op = self.space.producers[value.index()] == Some(id);
        let gathers =
            self.flow.filter(|flow| flow.is_under_zero(value)).map(|flow| flow.gathers(value)).unwrap_or_default();
        let gathers = gathers.iter().find(|(block, _)| *block == self.block.index());
        let member = Member {
            variable: id,
            domain: variable.domain,
            is_own,
            is_shared: !is_own && boundary.is_some_and(|boundary| boundary.entry != value),
            is_private_weight: is_own && *self.space.graph().node(value).op() == Op::Parameter,
            reruns: self.by_mode(|flow, mode| is_own && is_op && flow.reruns(value, mode)),
            additions: 0,
            gathers: gathers.map_or(0, |&(_, again)| 1 + u32::from(again)),
        };
        if !is_own {
            let owner = &mut self.space.blocks[self.space.variables[id].block];
            for decided in owner.members.iter_mut().filter(|decided| decided.variable == id) {
                decided.is_private_weight = false;
            }
        }
        let local = self.space.blocks[self.block].members.push(member);
        self.locals.insert(id, local);
        local
    }

    fn by_mode<T: Default>(&self, ask: impl Fn(&Flow<'_>, Recompute) -> T) -> [T; 3] {
        std::array::from_fn(|mode| self.flow.map(|flow| ask(flow, Recompute::ALL[mode])).unwrap_or_default())
    }

    /// Links the result of one variable to a port of another. A sliced input needs no link.
    fn link(&mut self, from: Option<VariableId>, to: VariableId, passage: Passage) -> Result<(), Error> {
        let Some(from) = from else { return Ok(()) };
        let value = self.space.variables[from].value;
        let mut key = TableKey {
            from: self.space.variables[from].domain,
            to: self.space.variables[to].domain,
            port: 0,
            is_direct: false,
            may_defer: false,
            is_holding: passage == Passage::Result,
            has_gradient: false,
            rule: self.rule(value, passage),
        };
        let from = self.member(from);
        let to = self.member(to);
        let mut repeats = [0; 3];
        match passage {
            Passage::Operand(user, port) => {
                let graph = self.space.graph();
                let is_only_reader = *graph.node(value).op() == Op::Parameter && graph.users(value).count() == 1;
                key.port = port;
                key.has_gradient = self.flow.is_some_and(|flow| flow.wants(user, port));
                let is_frozen = self.flow.is_some() && graph.node(value).is_frozen();
                let is_read_as_it_is = (key.has_gradient || is_frozen) && is_only_reader;
                key.is_direct = (port == 0 && graph.node(user).op().updates_in_place()) || is_read_as_it_is;
                key.may_defer = is_read_as_it_is && graph.shared_signature(user).addend() == Some(port);
                repeats = self.by_mode(|flow, mode| {
                    u8::from(flow.rereads(user, port, mode)) + u8::from(flow.converts_again(user, port))
                });
                let adds = self.flow.is_some_and(|flow| flow.adds(user, port));
                self.space.blocks[self.block].members[from].additions += u32::from(adds);
            }
            Passage::Result => {
                key.has_gradient = self.flow.is_some_and(|flow| flow.flows(value));
                repeats = self.by_mode(|flow, mode| u8::from(flow.reruns(value, mode)));
            }
            Passage::Output => {}
        }
        let table = self.table(key)?;
        self.space.blocks[self.block].links.push(Link { from, to, table, repeats });
        Ok(())
    }

    fn rule(&self, value: ValueId, passage: Passage) -> u8 {
        let folded = &self.space.folded;
        let Some(limit) = &self.space.restriction else { return 0 };
        let passage = match passage {
            Passage::Operand(user, port) => Passage::Operand(folded.origin(user), port),
            Passage::Result | Passage::Output => passage,
        };
        limit.rule(folded.origin(value), passage)
    }

    fn table(&mut self, key: TableKey) -> Result<TableId, Error> {
        if let Some(&table) = self.known.get(&key) {
            return Ok(table);
        }
        let pool = self.space.domains[key.to].pools[key.port];
        if !key.is_direct || key.may_defer {
            self.add_router(pool)?;
        }
        let table = self.space.new_table(key);
        let table = self.space.tables.push(table);
        self.known.insert(key, table);
        Ok(table)
    }

    fn add_router(&mut self, pool: PoolId) -> Result<(), Error> {
        let Space { pools, pricer, restriction, has_narrow_routes, .. } = &mut *self.space;
        let pool = &mut pools[pool];
        if pool.router.is_none() && pool.layouts.len() > 1 {
            let price = |hop: &Hop<'_>| pricer.hop(hop);
            let router = Router::through(*has_narrow_routes, &pool.ty, pricer.mesh(), pool.layouts.raw.clone(), price)?;
            pool.router = Some(if restriction.is_some() { router.direct() } else { router });
        }
        Ok(())
    }
}

impl Space<'_> {
    fn new_table(&self, key: TableKey) -> Table {
        let pool = self.domains[key.to].pools[key.port];
        Table { key, value: self.value_conversions(&key, pool), gradient: self.gradient_conversions(&key, pool) }
    }

    fn value_conversions(&self, key: &TableKey, pool: PoolId) -> Conversions {
        let [from, to] = [key.from, key.to].map(|domain| &self.domains[domain]);
        let end = |option: &VariableOption, port: usize| End {
            layout: Some(option.layouts[port]),
            regathers: key.is_holding && option.regathers,
            is_copy: option.is_copy,
        };
        let seconds = |producer: End, reader: End| {
            let seconds = self.seconds(key, pool, producer.layout?, reader.layout?, false)?;
            let is_converted = producer.layout != reader.layout;
            let suits_the_view = reader.is_copy.is_none_or(|is_copy| is_copy == is_converted);
            let agrees_on_regathering = producer.regathers == reader.regathers && (!reader.regathers || seconds > 0.0);
            (suits_the_view && agrees_on_regathering).then_some(seconds)
        };
        let producers = from.options.iter().map(|option| end(option, from.result_port()));
        let readers = to.options.iter().map(|option| end(option, key.port));
        Conversions::new(producers, readers, false, seconds)
    }

    fn gradient_conversions(&self, key: &TableKey, pool: PoolId) -> Conversions {
        let [from, to] = [key.from, key.to].map(|domain| &self.domains[domain]);
        let end = |option: &VariableOption, port: usize| End {
            layout: option.gradients[port].filter(|_| key.has_gradient),
            ..End::default()
        };
        let seconds = |producer: End, reader: End| match reader.layout.zip(producer.layout) {
            Some((given, summed)) => self.seconds(key, pool, given, summed, true),
            None => Some(0.0),
        };
        let producers = from.options.iter().map(|option| end(option, from.result_port()));
        let readers = to.options.iter().map(|option| end(option, key.port));
        Conversions::new(producers, readers, true, seconds)
    }

    /// The seconds of one conversion, unless the link forbids it.
    fn seconds(&self, key: &TableKey, pool: PoolId, from: LayoutId, to: LayoutId, is_gradient: bool) -> Option<f64> {
        let pool = &self.pools[pool];
        let mesh = self.mesh();
        let [source, target] = [from, to].map(|layout| &pool.layouts[layout]);
        let is_allowed = self.allows(|limit| {
            if is_gradient {
                limit.converts_gradient(key.rule, source, target, mesh)
            } else {
                limit.converts(key.rule, source, target, mesh)
            }
        });
        let only_defers = key.may_defer && !is_gradient && target.resolved() == *source;
        ((!key.is_direct || from == to || only_defers) && is_allowed).then(|| pool.seconds(from, to))
    }

    fn stacked(&self, id: BlockId) -> Option<Stacked> {
        let boundary = self.folded.blocks[id].boundary?;
        let block = &self.blocks[id];
        // A layer is solved before the values that it shares are decided, so it must be able to take them in any layout.
        let mut from_shared = block.links.iter().filter(|link| block.members[link.from].is_shared);
        if from_shared.any(|link| self.tables[link.table].forbids_by_producer()) {
            return None;
        }
        let local = |value: ValueId| block.local(self.holders[value.index()]?);
        let entry = local(boundary.entry)?;
        let exit = local(boundary.exit)?;
        let options = |member: &Member| if member.is_shared { 1 } else { self.domains[member.domain].options.len() };
        let options: Vec<usize> = block.members.iter().map(options).collect();
        let edges = block.links.iter().map(|link| [link.from.index(), link.to.index()]);
        Some(Stacked { entry, exit, transfer: Transfer::new(&options, edges, [entry.index(), exit.index()])? })
    }
}
