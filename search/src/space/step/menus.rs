//! Makes the options of each variable.

use hashbrown::HashMap;
use shardwright_comm::Pricer;
use shardwright_ir::{Axis, Error, Layout, Op, Recompute, Reduction, Training, ValueId};
use shardwright_passes::{Flow, StepPricer, gradient_layout, padded};
use smallvec::{SmallVec, smallvec};

use super::claims::{Ports, claims, pivot};
use super::{StepMenu, StepOption, StepSpace};
use crate::space::{End, Space};

/// All that a variable's options depend on, beside its forward menu.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Facts {
    Op {
        /// For each operand, whether it gets a gradient, and whether it is a weight.
        operands: SmallVec<[[bool; 2]; 4]>,
        flows: bool,
        is_pivot: bool,
        is_loss: bool,
    },
    Value {
        flows: bool,
        is_loss: bool,
    },
    Weight {
        /// The step menus and ports that read it.
        readers: Vec<End>,
        gathers: usize,
        dilution: u64,
        at_the_turn: bool,
    },
}

/// Where a variable stands in the step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place {
    in_layer: bool,
    modal: bool,
    reruns: [bool; 3],
    claims: Ports,
    /// With no recompute, its holder keeps a value that could be kept as its op produces it.
    may_regather: bool,
}

pub(super) struct Builder<'b, 'a> {
    pub(super) space: &'b mut Space<'a>,
    pub(super) flow: &'b Flow<'a>,
    pub(super) pricer: &'b Pricer<'a>,
    pub(super) prices: StepPricer<'b>,
    pub(super) menus: Vec<StepMenu>,
    modes: &'b [Recompute],
    layers: u64,
}

impl<'a> Space<'a> {
    /// Makes it the space of a training step, in which each layer takes one of `modes`.
    pub(crate) fn train(&mut self, flow: &Flow<'a>, training: Training, modes: &[Recompute]) -> Result<(), Error> {
        let pricer = Pricer::new(self.pricer.cluster(), &self.mesh, self.pricer.phases())?.training(true);
        let (claims, pivot, graph) = (claims(self, flow), pivot(flow), self.graph);
        let block = |variable: usize| flow.block_of(self.variables[variable].value);
        let mut layers: Vec<std::ops::Range<usize>> = Vec::new();
        for variable in (0..self.variables.len()).filter(|&variable| !self.outputs.contains(&Some(variable))) {
            match layers.last_mut() {
                Some(layer) if block(layer.start) == block(variable) => layer.end = variable + 1,
                _ if flow.is_in_layer(self.variables[variable].value) => layers.push(variable..variable + 1),
                _ => {}
            }
        }
        let (prices, count) = (StepPricer::new(flow, &pricer, training), layers.len().max(1) as u64);
        let mut builder =
            Builder { space: self, flow, pricer: &pricer, prices, menus: Vec::new(), modes, layers: count };
        let (mut known, mut menu_of) = (HashMap::new(), vec![0; claims.len()]);
        // A weight's options follow from those of its readers, so weights come last.
        let mut order: Vec<usize> = (0..claims.len()).collect();
        order.sort_by_key(|&variable| *graph.node(builder.space.variables[variable].value).op() == Op::Parameter);
        for variable in order {
            let (value, base) = (builder.space.variables[variable].value, builder.space.variables[variable].menu);
            let (node, is_output) = (graph.node(value), builder.space.outputs.contains(&Some(variable)));
            let (flows, is_loss) = (flow.flows(value) && !is_output, value == flow.loss());
            let facts = if flows && *node.op() == Op::Parameter {
                let readers = graph.users(value).filter(|&(user, port)| flow.wants(user, port));
                let readers =
                    readers.filter_map(|(user, port)| Some((menu_of[builder.space.producers[user.index()]?], port)));
                let gathers = flow.gathers(value).iter().map(|&(_, again)| 1 + usize::from(again)).sum();
                let is_waiting =
                    |(user, port)| flow.block_of(user) + 1 == flow.blocks() && flow.saved(user).contains(&port);
                let (dilution, at_the_turn) =
                    (builder.prices.dilution(value).to_bits(), graph.users(value).any(is_waiting));
                Facts::Weight { readers: readers.collect(), gathers, dilution, at_the_turn }
            } else if !node.op().is_source() && builder.space.producers[value.index()] == Some(variable) {
                let operand = |(port, &operand)| [flow.wants(value, port), *graph.node(operand).op() == Op::Parameter];
                let operands = node.operands().iter().enumerate().map(operand).collect();
                Facts::Op { operands, flows, is_pivot: pivot == Some(value), is_loss }
            } else {
                Facts::Value { flows, is_loss }
            };
            let in_layer = flow.is_in_layer(value) && !is_output;
            let reruns = [0, 1, 2].map(|mode| flow.reruns(value, Recompute::ALL[mode]) && !is_output);
            let (modal, ends) =
                (in_layer && !node.op().is_source(), [&builder.space.producers, &builder.space.holders]);
            // Selective recompute marks the values that are worth it: dear to keep, and with a cheap op before them.
            let may_regather = matches!(ends.map(|ends| ends[value.index()]), [Some(op), Some(holder)] if op != holder && claims[holder][0] == 1)
                && reruns[1]
                && builder.space.restriction.is_none()
                && flows
                && !node.op().reuses_operand()
                && graph.users(value).all(|(user, _)| Some(user) != pivot);
            let place = Place { in_layer, modal, reruns, claims: claims[variable], may_regather };
            let key = (base, facts, place);
            if !known.contains_key(&key) {
                let menu = builder.menu(variable, &key.1, place)?;
                builder.menus.push(menu);
                known.insert(key.clone(), builder.menus.len() - 1);
            }
            menu_of[variable] = known[&key];
        }
        let (menus, (links, keys, tables)) = (builder.menus, Default::default());
        let mut step = StepSpace { training, menus, menu_of, links, keys, tables, layers };
        step.link(self, flow);
        self.step = Some(step);
        Ok(())
    }
}

impl Builder<'_, '_> {
    fn menu(&mut self, variable: usize, facts: &Facts, place: Place) -> Result<StepMenu, Error> {
        let (value, base) = (self.space.variables[variable].value, self.space.variables[variable].menu);
        let options = match *facts {
            Facts::Op { is_pivot, is_loss, .. } => self.strategies(value, base, is_pivot, is_loss),
            Facts::Value { flows, is_loss } => self.holdings(value, base, flows, is_loss),
            Facts::Weight { ref readers, at_the_turn, .. } => self.weights(value, base, readers, at_the_turn)?,
        };
        let is_op = matches!(facts, Facts::Op { .. });
        let (modes, last) =
            (if place.modal { self.modes } else { &[Recompute::None] }, self.space.menus[base].ports.len() - 1);
        let sums = !is_op && self.flow.flows(value) && options.iter().all(|option| option.gradients[0].is_some());
        let pool = self.space.menus[base].ports[last].pool;
        let mut addition = |option: &StepOption| {
            option.gradients[0]
                .map_or(0.0, |layout| self.prices.addition(value, &self.space.pools[pool].layouts[layout]))
        };
        let additions: Vec<f64> = options.iter().filter(|_| sums).map(&mut addition).collect();

        let (space, menu) = (&*self.space, &self.space.menus[base]);
        let share = |bytes: u64| if place.in_layer { bytes / self.layers } else { bytes };
        let variant = |(mode, regathers): (Recompute, bool), option: &StepOption| {
            let index = Recompute::ALL.iter().position(|&other| other == mode).unwrap_or(0);
            let bytes = |port: usize| space.bytes(menu.ports[port].pool, menu.ports[port].layouts[option.base]);
            // To regather moves the holder's claim to the op.
            let is_claimed = |&port: &usize| {
                if regathers && port == last { is_op } else { port < 8 && place.claims[index] >> port & 1 == 1 }
            };
            let again = place.reruns[index];
            StepOption {
                mode,
                regathers,
                seconds: option.seconds + if again { menu.choices[option.base].cost } else { 0.0 },
                kept: option.kept + (0..=last).filter(is_claimed).map(bytes).sum::<u64>(),
                transient: share(option.transient + if again || (regathers && !is_op) { bytes(last) } else { 0 }),
                ..option.clone()
            }
        };
        let variants = modes.iter().flat_map(|&mode| [(mode, false), (mode, true)]);
        let variants: Vec<_> = variants
            .filter(|&(mode, regathers)| !regathers || (place.may_regather && mode == Recompute::None))
            .collect();
        let options =
            variants.iter().flat_map(|&kind| options.iter().map(move |option| variant(kind, option))).collect();
        Ok(StepMenu { options, modal: place.modal, additions: additions.repeat(variants.len()) })
    }

    /// A forward option as it is, with no gradient.
    pub(super) fn plain(&self, base: usize, option: usize) -> StepOption {
        let menu = &self.space.menus[base];
        StepOption {
            base: option,
            judged: option,
            mode: Recompute::None,
            regathers: false,
            gradients: smallvec![None; menu.ports.len()],
            weight: None,
            seconds: menu.choices[option].cost,
            state: menu.choices[option].memory,
            kept: 0,
            transient: 0,
        }
    }

    fn strategies(&mut self, value: ValueId, base: usize, is_pivot: bool, is_loss: bool) -> Vec<StepOption> {
        let (flow, graph) = (self.flow, self.space.graph);
        let overhead = if is_loss { self.prices.overhead() } else { 0.0 };
        let mut options = Vec::new();
        for index in 0..self.space.menus[base].choices.len() {
            let mut option = self.plain(base, index);
            // An op's own tensors are only some of those alive during its layer's backward.
            option.transient = self.space.menus[base].working[index] / 4;
            if flow.flows(value) {
                let Space { menus, pools, mesh, .. } = &*self.space;
                let layouts: SmallVec<[&Layout; 5]> =
                    menus[base].ports.iter().map(|port| &pools[port.pool].layouts[port.layouts[index]]).collect();
                let last = layouts.len() - 1;
                // The gradient of a largest term goes where the finished one came from, which no rank knows alone.
                if layouts[last].reduction().is_some_and(|reduction| reduction != Reduction::Sum) {
                    continue;
                }
                option.seconds += self.prices.backward(value, &layouts) + overhead;
                let mut gradients: SmallVec<[_; 5]> =
                    flow.wanted(value).map(|port| (port, gradient_layout(&layouts, port, mesh))).collect();
                if is_pivot {
                    // Gradients that one kernel does not give together need not be alive together.
                    let (operands, fresh) = (graph.node(value).operands(), |gradient: &&(usize, Layout)| {
                        !flow.passes_on(value, gradient.0)
                    });
                    let first =
                        gradients.iter().find(fresh).filter(|gradient| flow.is_activation(operands[gradient.0]));
                    option.kept =
                        first.map_or(0, |(port, layout)| padded(layout.local_bytes(graph.ty(operands[*port]), &[])));
                }
                gradients.push((last, layouts[last].resolved()));
                drop(layouts);
                for (port, layout) in gradients {
                    option.gradients[port] = Some(self.intern((base, port), layout));
                }
            }
            options.push(option);
        }
        options
    }

    /// Gradients are added up in the splits that the value is held in, and may stay pending over any axis that those
    /// leave free.
    fn holdings(&mut self, value: ValueId, base: usize, flows: bool, is_loss: bool) -> Vec<StepOption> {
        let mut options = Vec::new();
        for index in 0..self.space.menus[base].choices.len() {
            if !flows {
                options.push(self.plain(base, index));
                continue;
            }
            let port = self.space.port((base, 0));
            let held = self.space.pools[port.pool].layouts[port.layouts[index]].clone();
            let is_free =
                |&axis: &Axis| axis.size() > 1 && !held.is_split_on(axis) && !held.is_pending_on(axis) && !is_loss;
            let free: Vec<Axis> = self.space.mesh.axes().filter(is_free).collect();
            for set in 0..1usize << free.len() {
                let pending = free.iter().enumerate().filter(|(bit, _)| set >> bit & 1 == 1).map(|(_, &axis)| axis);
                if let Ok(layout) = held.with_pending(Reduction::Sum, pending)
                    && self.space.allows(|limit| limit.sums(value, &layout, &self.space.mesh))
                {
                    let gradients = smallvec![Some(self.intern((base, 0), layout))];
                    options.push(StepOption { gradients, ..self.plain(base, index) });
                }
            }
        }
        options
    }

    fn intern(&mut self, end: End, layout: Layout) -> usize {
        let pool = self.space.port(end).pool;
        self.space.pools[pool].intern(layout)
    }
}
