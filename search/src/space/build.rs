//! Makes the variables, menus and links of a graph on a mesh.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use shardwright_comm::{Hop, Pricer};
use shardwright_ir::{Demand, Graph, Layout, Mesh, Op, Pin, ValueId};
use shardwright_passes::{node_seconds, padded};
use shardwright_rules::{Rules, Strategy};
use smallvec::SmallVec;

use super::plan::input_route;
use super::{End, Link, Menu, Pool, Port, Space, TIE_BREAK, TableKey, Variable};
use crate::{Choice, Passage, Restriction};

/// All that an op's menu depends on about one of its tensors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Usage {
    pool: usize,
    lasting: bool,
    /// An input that is sliced as needed.
    sliced: bool,
    /// Some strategy of its producer leaves it pending.
    may_be_pending: bool,
    /// It may share its bytes with an earlier tensor of the op.
    shared: bool,
}

#[derive(PartialEq, Eq, Hash)]
enum MenuKey<'a> {
    Op(&'a Op, SmallVec<[Usage; 5]>),
    /// A value's own variable: whether it is a source, its pool, the ports that it meets, and any layouts pinned.
    Value {
        source: Option<&'a Op>,
        lasting: bool,
        pool: usize,
        ports: Vec<End>,
        pinned: Vec<Layout>,
        /// Whether it may be held in any layout, and not only in those of its ports.
        open: bool,
    },
    Output {
        pool: usize,
        batched: bool,
        lasting: bool,
    },
}

struct Builder<'a> {
    space: Space<'a>,
    rules: Rules,
    /// On a wide mesh, a group for each axis. Axes of one group must do the same.
    ties: Option<Vec<bool>>,
    trains: bool,
    pool_of: Vec<usize>,
    /// By their keys, and their values' classes under the restriction.
    menus: HashMap<(MenuKey<'a>, usize), usize>,
    tables: HashMap<TableKey, usize>,
    pinned: HashMap<ValueId, Vec<Layout>>,
    /// The values that a pin may need converted to a layout that no op around them uses.
    reached: HashSet<ValueId>,
}

impl<'a> Space<'a> {
    /// Whether a pin adds options, and so is needed by [`new`](Self::new). All others only rule options out.
    pub(crate) fn is_shaped_by(graph: &Graph, pin: &Pin) -> bool {
        let held_input = *graph.node(pin.value).op() == Op::Input && !matches!(pin.demand, Demand::Read(..));
        held_input || matches!(pin.demand, Demand::Layout(_) | Demand::Reached(..))
    }

    pub(crate) fn new(
        graph: &'a Graph,
        pricer: Pricer<'a>,
        mesh: &Mesh,
        pins: &[Pin],
        ties: Option<Vec<bool>>,
        restriction: Option<Arc<dyn Restriction + 'a>>,
        trains: bool,
    ) -> Self {
        let count = graph.values().len();
        let mut pools = Vec::new();
        let mut index = HashMap::new();
        let pool = |value| {
            *index.entry(graph.ty(value)).or_insert_with(|| {
                pools.push(Pool { ty: graph.ty(value), layouts: Vec::new(), index: HashMap::new() });
                pools.len() - 1
            })
        };
        let pool_of = graph.values().map(pool).collect();
        let mut pinned: HashMap<ValueId, Vec<Layout>> = HashMap::new();
        for pin in pins {
            let layouts = pinned.entry(pin.value).or_default();
            layouts.extend(if let Demand::Layout(layout) = &pin.demand { Some(layout.clone()) } else { None });
        }
        let reached =
            pins.iter().filter(|pin| matches!(pin.demand, Demand::Reached(..))).map(|pin| pin.value).collect();
        let (menus, variables, outputs, links, tables, exact, step, routes, needs) = Default::default();
        let (mesh, producers, holders) = (mesh.clone(), vec![None; count], vec![None; count]);
        let space = Self {
            graph,
            pricer,
            mesh,
            restriction,
            pools,
            menus,
            variables,
            producers,
            holders,
            outputs,
            links,
            tables,
            exact,
            step,
            routes,
            needs,
        };
        let (menus, tables) = Default::default();
        let mut builder = Builder { space, rules: Rules::new(), ties, trains, pool_of, menus, tables, pinned, reached };
        builder.variables();
        builder.links();
        builder.space
    }
}

impl<'a> Builder<'a> {
    fn variables(&mut self) {
        let graph = self.space.graph;
        let mut op_menus = vec![None; graph.values().len()];
        let mut may_be_pending = vec![false; op_menus.len()];
        for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
            let menu = self.op_menu(value, &may_be_pending);
            let results = self.layouts((menu, graph.node(value).operands().len()));
            let mut layouts = results.chain(self.pinned.get(&value).into_iter().flatten());
            may_be_pending[value.index()] = layouts.any(|layout| layout.reduction().is_some());
            op_menus[value.index()] = Some(menu);
        }
        let mut returned: HashMap<ValueId, Vec<End>> = HashMap::new();
        let mut output_menus = Vec::new();
        for output in graph.outputs() {
            let menu = (!self.is_sliced(output.value)).then(|| self.output_menu(output.value, output.batched));
            returned.entry(output.value).or_default().extend(menu.map(|menu| (menu, 0)));
            output_menus.push(menu);
        }
        for value in graph.values() {
            let producer = op_menus[value.index()];
            let users = graph.users(value).filter_map(|(user, operand)| Some((op_menus[user.index()]?, operand)));
            let mut ports: Vec<End> = users.chain(returned.remove(&value).unwrap_or_default()).collect();
            let is_held = self.pinned.contains_key(&value) || !self.space.allows(|limit| !limit.is_held(value));
            let own = !self.is_sliced(value) && (producer.is_none() || ports.len() > 1 || is_held);
            let produced = producer.map(|menu| self.variable(value, menu));
            let held = own.then(|| {
                ports.extend(producer.map(|menu| (menu, graph.node(value).operands().len())));
                let menu = self.value_menu(value, ports);
                self.variable(value, menu)
            });
            self.space.producers[value.index()] = produced.or(held);
            self.space.holders[value.index()] = held.or(produced);
        }
        for (output, menu) in graph.outputs().iter().zip(output_menus) {
            let variable = menu.map(|menu| self.variable(output.value, menu));
            self.space.outputs.push(variable);
        }
    }

    fn links(&mut self) {
        let graph = self.space.graph;
        for value in graph.values() {
            let (node, producer) = (graph.node(value), self.space.producers[value.index()]);
            for (port, &operand) in node.operands().iter().enumerate() {
                self.link(operand, self.space.holders[operand.index()], producer, Passage::Operand(value, port));
            }
            if producer != self.space.holders[value.index()] {
                self.link(value, producer, self.space.holders[value.index()], Passage::Result);
            }
        }
        for (index, output) in graph.outputs().iter().enumerate() {
            self.link(
                output.value,
                self.space.holders[output.value.index()],
                self.space.outputs[index],
                Passage::Output,
            );
        }
    }

    /// Links the result of one variable to a port of another.
    fn link(&mut self, value: ValueId, from: Option<usize>, to: Option<usize>, passage: Passage) {
        let (Some(from), Some(to)) = (from, to) else { return };
        let (port, fixed) = match passage {
            Passage::Operand(user, port) => (port, port == 0 && self.space.graph.node(user).op().updates_in_place()),
            Passage::Result | Passage::Output => (0, false),
        };
        let rule = self.space.restriction.as_ref().map_or(0, |limit| limit.rule(value, passage));
        let lasting = self.is_lasting(value);
        let Space { variables, menus, tables, links, .. } = &mut self.space;
        let (source, target) = (variables[from].menu, variables[to].menu);
        let key = TableKey { from: (source, menus[source].ports.len() - 1), to: (target, port), fixed, lasting, rule };
        let table = *self.tables.entry(key).or_insert_with(|| {
            tables.push(key);
            tables.len() - 1
        });
        links.push(Link { from, to, table });
    }

    fn op_menu(&mut self, value: ValueId, may_be_pending: &[bool]) -> usize {
        let (graph, node) = (self.space.graph, self.space.graph.node(value));
        let tensors: SmallVec<[ValueId; 5]> = node.operands().iter().copied().chain([value]).collect();
        let usage = |(index, &tensor): (usize, &ValueId)| Usage {
            pool: self.pool_of[tensor.index()],
            lasting: self.is_lasting(tensor),
            sliced: self.is_sliced(tensor),
            may_be_pending: may_be_pending[tensor.index()],
            shared: tensors[..index].iter().any(|&other| graph.storage(other) == graph.storage(tensor)),
        };
        let usages: SmallVec<[Usage; 5]> = tensors.iter().enumerate().map(usage).collect();
        self.menu(value, MenuKey::Op(node.op(), usages.clone()), |builder| {
            let Space { pricer, mesh, .. } = &builder.space;
            let (all, addend) = (builder.rules.strategies(graph, value, mesh), graph.signature(value).addend());
            // Deferring a finished value only to pass it through an op gains nothing.
            let useful = |strategy: &&Strategy| {
                mesh.axes().all(|axis| {
                    let operands = strategy.operands().iter().enumerate();
                    let mut passed = operands.filter(|&(i, l)| l.is_pending_on(axis) && Some(i) != addend).peekable();
                    passed.peek().is_none() || passed.any(|(index, _)| usages[index].may_be_pending)
                })
            };
            let (mut options, mut least_seconds) = (Vec::new(), f64::INFINITY);
            for strategy in all.iter().filter(useful) {
                let layouts: Vec<Layout> = strategy.operands().iter().chain([strategy.result()]).cloned().collect();
                if !builder.space.allows(|limit| limit.runs(value, &layouts, mesh)) {
                    continue;
                }
                let mut seconds = node_seconds(pricer, graph, value, strategy.operands(), strategy.result());
                let mut working = 0;
                for ((layout, usage), &tensor) in layouts.iter().zip(&usages).zip(&tensors) {
                    let ty = graph.ty(tensor);
                    if usage.sliced {
                        let route = input_route(layout);
                        seconds += route.hops().map(|(from, step)| pricer.hop(&Hop::new(ty, from, step))).sum::<f64>();
                    }
                    working += if usage.lasting || usage.shared { 0 } else { padded(layout.local_bytes(ty, &[])) };
                }
                least_seconds = least_seconds.min(seconds);
                if strategy.operands().iter().any(|layout| layout.reduction().is_some()) {
                    seconds *= 1.0 + TIE_BREAK;
                }
                options.push((layouts, Choice { cost: seconds, memory: [0; 2] }, working));
            }
            options.retain(|option| builder.is_tied(&option.0));
            builder.finish_menu(usages.iter().map(|usage| usage.pool), options, least_seconds)
        })
    }

    /// The menu of a source, or of a value with several users. The only layouts worth holding the latter in are those
    /// that it is produced or used in.
    fn value_menu(&mut self, value: ValueId, mut ports: Vec<End>) -> usize {
        let (node, pool) = (self.space.graph.node(value), self.pool_of[value.index()]);
        let (source, lasting) = (Some(node.op()).filter(|op| op.is_source()), self.is_lasting(value));
        let pinned = self.pinned.get(&value).cloned().unwrap_or_default();
        ports.sort_unstable();
        ports.dedup();
        let open = source.is_some() || self.reached.contains(&value);
        let key = MenuKey::Value { source, lasting, pool, ports: ports.clone(), pinned: pinned.clone(), open };
        self.menu(value, key, |builder| {
            let mut layouts = match source {
                // ZeRO may split a weight along one of two axes that otherwise act alike.
                Some(Op::Parameter) if builder.trains => builder.rules.layouts(node.ty(), &builder.space.mesh),
                _ if open => builder.tied_layouts(pool),
                _ => Vec::new(),
            };
            layouts.extend(ports.iter().flat_map(|&port| builder.layouts(port)).chain(&pinned).cloned());
            builder.space.exact.insert(builder.space.menus.len(), pinned);
            layouts.retain(|layout| source.is_none() || layout.reduction().is_none());
            let stored = [lasting && source.is_some(), source == Some(&Op::Parameter)];
            builder.layout_menu(value, layouts, stored, lasting)
        })
    }

    fn output_menu(&mut self, value: ValueId, batched: bool) -> usize {
        let (pool, lasting) = (self.pool_of[value.index()], self.is_lasting(value));
        self.menu(value, MenuKey::Output { pool, batched, lasting }, |builder| {
            let mut layouts = builder.tied_layouts(pool);
            layouts.retain(|layout| layout.splits().iter().all(|split| batched && split.dim == 0));
            builder.layout_menu(value, layouts, [false; 2], lasting)
        })
    }

    /// `stored` says which of the two budgets the value counts against.
    fn layout_menu(&mut self, value: ValueId, mut layouts: Vec<Layout>, stored: [bool; 2], lasting: bool) -> Menu {
        layouts.retain(|layout| self.space.allows(|limit| limit.holds(value, layout, &self.space.mesh)));
        let pool = self.pool_of[value.index()];
        let ty = self.space.pools[pool].ty;
        let mut seen = HashSet::new();
        let option = |layout: Layout| {
            let bytes = layout.local_bytes(ty, &[]);
            let memory = [padded(bytes) * u64::from(stored[0]), bytes * u64::from(stored[1])];
            (vec![layout], Choice { cost: 0.0, memory }, if lasting { 0 } else { padded(bytes) })
        };
        let options = layouts.into_iter().filter(|layout| seen.insert(layout.clone())).map(option).collect();
        self.finish_menu([pool].into_iter(), options, 0.0)
    }

    fn finish_menu(
        &mut self,
        pools: impl Iterator<Item = usize>,
        options: Vec<(Vec<Layout>, Choice, u64)>,
        least_seconds: f64,
    ) -> Menu {
        let port = |(port, pool): (usize, usize)| {
            let intern = |option: &(Vec<Layout>, _, _)| self.space.pools[pool].intern(option.0[port].clone());
            Port { pool, layouts: options.iter().map(intern).collect() }
        };
        Menu {
            ports: pools.enumerate().map(port).collect(),
            choices: options.iter().map(|option| option.1).collect(),
            working: options.iter().map(|option| option.2).collect(),
            least_seconds,
        }
    }

    fn menu(&mut self, value: ValueId, key: MenuKey<'a>, make: impl FnOnce(&mut Self) -> Menu) -> usize {
        let key = (key, self.space.restriction.as_ref().map_or(0, |limit| limit.class(value)));
        if let Some(&menu) = self.menus.get(&key) {
            return menu;
        }
        let menu = make(self);
        self.space.menus.push(menu);
        *self.menus.entry(key).or_insert(self.space.menus.len() - 1)
    }

    fn variable(&mut self, value: ValueId, menu: usize) -> usize {
        self.space.variables.push(Variable { value, menu });
        self.space.variables.len() - 1
    }

    fn layouts(&self, end: End) -> impl Iterator<Item = &Layout> {
        let port = self.space.port(end);
        port.layouts.iter().map(|&layout| &self.space.pools[port.pool].layouts[layout])
    }

    fn tied_layouts(&self, pool: usize) -> Vec<Layout> {
        let mut layouts = self.rules.layouts(self.space.pools[pool].ty, &self.space.mesh);
        layouts.retain(|layout| self.is_tied(std::slice::from_ref(layout)));
        layouts
    }

    fn is_tied(&self, layouts: &[Layout]) -> bool {
        let Some(ties) = &self.ties else { return true };
        let axes = || self.space.mesh.axes().filter(|axis| axis.size() > 1);
        let mut pairs = axes().flat_map(|a| axes().map(move |b| (a, b)));
        pairs.all(|(a, b)| {
            ties[a.index()] != ties[b.index()] || layouts.iter().all(|l| l.placement(a) == l.placement(b))
        })
    }

    fn is_sliced(&self, value: ValueId) -> bool {
        *self.space.graph.node(value).op() == Op::Input && !self.pinned.contains_key(&value)
    }

    fn is_lasting(&self, value: ValueId) -> bool {
        self.space.graph.is_persistent(value)
    }
}
