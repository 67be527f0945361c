//! Makes each block's members and links, and the tables of the links' seconds.

use hashbrown::HashMap;
use shardwright_comm::{Hop, Router};
use shardwright_ir::{Error, Op, Recompute, ValueId};
use shardwright_passes::Flow;
use shardwright_solver::Transfer;

use crate::Passage;
use crate::fold::BlockId;
use crate::pool::{LayoutId, Pool, PoolId};
use crate::{DomainId, Link, Local, Member, OptionId, Space, Stacked, TableId, UNDECIDED, VariableId, VariableOption};

/// All that a link's seconds depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TableKey {
    pub(crate) from: DomainId,
    pub(crate) to: DomainId,
    /// The port of `to`. That of `from` is its result.
    pub(crate) port: usize,
    /// Nothing may convert the value or its gradient: the op updates it in place, or it is a weight with one user.
    pub(crate) is_direct: bool,
    /// A direct link may still make its value a pending sum, as a bias must be beside a split matmul.
    may_defer: bool,
    /// It leads from an op to the holder of its value.
    is_holding: bool,
    pub(crate) has_gradient: bool,
    /// Which of the restriction's rules holds.
    rule: u8,
}

/// A link's seconds over a step. Infinity forbids a pair of options.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkSeconds {
    pub forward: f64,
    /// The gradient's conversion, and the value's if it is regathered.
    pub backward: f64,
}

const FORBIDDEN: LinkSeconds = LinkSeconds { forward: f64::INFINITY, backward: f64::INFINITY };

/// The seconds of a link for each pair of options, with a last row for [`UNDECIDED`].
#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) key: TableKey,
    columns: usize,
    entries: Vec<LinkSeconds>,
}

impl Table {
    pub(crate) fn row(&self, from: OptionId) -> &[LinkSeconds] {
        let start = if from == UNDECIDED { self.entries.len() - self.columns } else { from.index() * self.columns };
        &self.entries[start..][..self.columns]
    }

    /// Whether the source's option decides which options the target can have at all, and not only what they cost.
    fn forbids_by_source(&self) -> bool {
        let with_any_source = self.row(UNDECIDED);
        let differs = |(own, any): (&LinkSeconds, &LinkSeconds)| own.forward.is_finite() != any.forward.is_finite();
        self.entries.chunks(self.columns.max(1)).any(|row| row.iter().zip(with_any_source).any(differs))
    }
}

/// The layouts at the two ends of a link, under one pair of options.
pub(crate) struct LinkEnds<'s> {
    pub(crate) pool: &'s Pool,
    /// The layout that the value is read in.
    pub(crate) read: LayoutId,
    /// The source and the target of the value's conversion and of its gradient's, where there is one.
    pub(crate) value: Option<[LayoutId; 2]>,
    pub(crate) gradient: Option<[LayoutId; 2]>,
    /// Whether the backward pass converts the value once more, from how it is produced.
    pub(crate) regathers: bool,
    /// Whether the source is a view that has bytes of its own.
    pub(crate) is_of_a_copy: bool,
}

impl Space<'_> {
    pub(crate) fn link_ends(&self, link: &Link, from: OptionId, to: OptionId) -> LinkEnds<'_> {
        let key = &self.tables[link.table].key;
        let from = &self.domains[key.from].options[from];
        let to = &self.domains[key.to].options[to];
        let result = from.layouts.len() - 1;
        let gradients = to.gradients[key.port].zip(from.gradients[result]).filter(|_| key.has_gradient);
        LinkEnds {
            pool: &self.pools[self.domains[key.to].pools[key.port]],
            read: to.layouts[key.port],
            value: Some([from.layouts[result], to.layouts[key.port]]).filter(|[source, target]| source != target),
            gradient: gradients.map(<[LayoutId; 2]>::from).filter(|[source, target]| source != target),
            regathers: key.is_holding && to.regathers,
            is_of_a_copy: from.is_copy == Some(true) && !key.is_holding,
        }
    }
}

struct Builder<'b, 'a> {
    space: &'b mut Space<'a>,
    flow: Option<&'b Flow<'b>>,
    known: HashMap<TableKey, TableId>,
    /// The block that is being made, and its numbers for the variables.
    block: BlockId,
    locals: HashMap<VariableId, Local>,
}

/// Says whether every layer of a stack can be solved apart from the rest.
pub(crate) fn add(space: &mut Space<'_>, flow: Option<&Flow<'_>>, modes: &[Recompute]) -> Result<bool, Error> {
    let folded = space.folded.clone();
    let mut builder = Builder { space, flow, known: HashMap::new(), block: BlockId::new(0), locals: HashMap::new() };
    for (block, about) in folded.blocks.iter_enumerated() {
        builder.block = block;
        builder.locals.clear();
        builder.add_members_and_links()?;
        builder.space.blocks[block].modes = if about.is_layer { modes.into() } else { [Recompute::None][..].into() };
        if about.boundary.is_some() && !builder.add_transfer() {
            return Ok(false);
        }
    }
    Ok(true)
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
            reruns: self.by_mode(|flow, mode| is_own && is_op && flow.reruns(value, mode)),
            additions: 0,
            gathers: gathers.map_or(0, |&(_, again)| 1 + u32::from(again)),
        };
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
                key.may_defer = is_read_as_it_is && graph.signature(user).addend() == Some(port);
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
        let sources = &self.space.domains[key.from].options;
        let targets = &self.space.domains[key.to].options;
        let mut entries = Vec::with_capacity((sources.len() + 1) * targets.len());
        let mut undecided = vec![FORBIDDEN; targets.len()];
        for source in sources {
            for (target, least) in targets.iter().zip(&mut undecided) {
                let seconds = self.seconds(&key, pool, source, target).unwrap_or(FORBIDDEN);
                *least = if seconds.forward < least.forward { seconds } else { *least };
                entries.push(seconds);
            }
        }
        entries.extend(undecided);
        let table = Table { key, columns: targets.len(), entries };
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

    fn seconds(&self, key: &TableKey, pool: PoolId, from: &VariableOption, to: &VariableOption) -> Option<LinkSeconds> {
        let pool = &self.space.pools[pool];
        let mesh = self.space.mesh();
        let convert = |source: LayoutId, target: LayoutId, is_gradient: bool| {
            let is_allowed = self.space.allows(|limit| {
                let [source, target] = [source, target].map(|layout| &pool.layouts[layout]);
                if is_gradient {
                    limit.converts_gradient(key.rule, source, target, mesh)
                } else {
                    limit.converts(key.rule, source, target, mesh)
                }
            });
            let only_defers = key.may_defer && !is_gradient && pool.layouts[target].resolved() == pool.layouts[source];
            ((!key.is_direct || source == target || only_defers) && is_allowed)
                .then(|| pool.seconds(source, target))
                .filter(|seconds| seconds.is_finite())
        };
        let result = from.layouts.len() - 1;
        let forward = convert(from.layouts[result], to.layouts[key.port], false)?;
        if to.is_copy.is_some_and(|is_copy| is_copy == (from.layouts[result] == to.layouts[key.port])) {
            return None;
        }
        let mut backward = match to.gradients[key.port].zip(from.gradients[result]) {
            Some((given, summed)) if key.has_gradient => convert(given, summed, true)?,
            _ => 0.0,
        };
        if key.is_holding && (from.regathers || to.regathers) {
            if from.regathers != to.regathers || forward == 0.0 {
                return None;
            }
            backward += forward;
        }
        Some(LinkSeconds { forward, backward })
    }

    fn add_transfer(&mut self) -> bool {
        let space = &*self.space;
        let block = &space.blocks[self.block];
        // A layer is solved before the values that it shares are decided, so it must be able to take them in any layout.
        let mut from_shared = block.links.iter().filter(|link| block.members[link.from].is_shared);
        if from_shared.any(|link| space.tables[link.table].forbids_by_source()) {
            return false;
        }
        let local = |value: ValueId| self.locals.get(&space.holders[value.index()]?).copied();
        let stacked = space.folded.blocks[self.block].boundary.and_then(|boundary| {
            let entry = local(boundary.entry)?;
            let exit = local(boundary.exit)?;
            let options =
                |member: &Member| if member.is_shared { 1 } else { space.domains[member.domain].options.len() };
            let options: Vec<usize> = block.members.iter().map(options).collect();
            let edges = block.links.iter().map(|link| [link.from.index(), link.to.index()]);
            Some(Stacked { entry, exit, transfer: Transfer::new(&options, edges, [entry.index(), exit.index()])? })
        });
        self.space.blocks[self.block].stacked = stacked;
        self.space.blocks[self.block].stacked.is_some()
    }
}
