//! Which layers of a graph hand one value on to the next, and which are equal.

use shardwright_ir::{Graph, Op, TensorType, ValueId};
use shardwright_passes::{Flow, blocks};
use smallvec::SmallVec;

use super::Demands;
use crate::{Passage, Restriction};

/// A class of equal blocks: the position of the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind(usize);

impl Kind {
    /// The position of the first block of this kind.
    pub fn first_position(self) -> usize {
        self.0
    }
}

/// The one value that a layer takes from the block before it, and the one of the same type that it hands on.
///
/// The layer may also read inputs, and values with no gradient that other blocks read too, such as a mask.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Boundary {
    pub(crate) entry: ValueId,
    pub(crate) exit: ValueId,
}

/// A block of the whole graph.
#[derive(Debug)]
pub struct Layer {
    /// Its ops, each after the weights and the state that it is the first to read. Equal layers have them in one order.
    pub members: Vec<ValueId>,
    /// The positions of its members among the graph's outputs.
    pub(crate) outputs: Vec<usize>,
    pub is_layer: bool,
    pub(crate) boundary: Option<Boundary>,
    kind: Kind,
}

/// The blocks of a graph.
#[derive(Debug)]
pub struct Layers {
    /// The blocks, in order.
    pub blocks: Vec<Layer>,
}

/// Where a value lies among the blocks' members.
#[derive(Clone, Copy)]
struct Place {
    block: usize,
    member: usize,
}

/// What an op of a layer reads, in terms that are the same in an equal layer.
#[derive(PartialEq)]
enum Operand<'a> {
    Member(usize),
    Entry,
    Input(&'a TensorType),
    Shared(ValueId),
}

struct Classifier<'a> {
    graph: &'a Graph,
    flow: Option<&'a Flow<'a>>,
    restriction: Option<&'a dyn Restriction>,
    places: Vec<Option<Place>>,
}

impl Layers {
    /// `flow` is set in training. Inputs, and sources that no op reads, are members of the first block.
    pub fn new(graph: &Graph, flow: Option<&Flow<'_>>, restriction: Option<&dyn Restriction>) -> Self {
        let mut classifier = Classifier { graph, flow, restriction, places: vec![None; graph.values().len()] };
        let mut blocks = classifier.cut();
        for position in 0..blocks.len() {
            blocks[position].boundary = classifier.boundary(position, &blocks[position]);
            let mut firsts = (0..position).filter(|&other| blocks[other].kind == Kind(other));
            let twin = firsts.find(|&other| classifier.are_equal(&blocks[other], &blocks[position]));
            blocks[position].kind = Kind(twin.unwrap_or(position));
        }
        Self { blocks }
    }

    /// The kind of each block, where layers with different pins are of different kinds.
    pub fn kinds(&self, graph: &Graph, demands: &Demands) -> Vec<Kind> {
        let are_pinned_alike = |(&a, &b): (&ValueId, &ValueId)| demands.on(a).eq(demands.on(b));
        let read_alike = |(&a, &b): (&ValueId, &ValueId)| {
            let operands = graph.node(a).operands().iter().zip(graph.node(b).operands());
            operands.filter(|&(&operand, _)| *graph.node(operand).op() == Op::Input).all(are_pinned_alike)
        };
        let have_equal_pins = |a: &Layer, b: &Layer| {
            demands.is_empty()
                || a.members.iter().zip(&b.members).all(|pair| are_pinned_alike(pair) && read_alike(pair))
        };
        let mut kinds: Vec<Kind> = Vec::new();
        let mut firsts: Vec<usize> = Vec::new();
        for (position, layer) in self.blocks.iter().enumerate() {
            let is_twin =
                |&&first: &&usize| self.blocks[first].kind == layer.kind && have_equal_pins(&self.blocks[first], layer);
            let twin = firsts.iter().find(is_twin).copied();
            kinds.push(Kind(twin.unwrap_or(position)));
            if twin.is_none() {
                firsts.push(position);
            }
        }
        kinds
    }
}

impl<'a> Classifier<'a> {
    fn cut(&mut self) -> Vec<Layer> {
        let graph = self.graph;
        let values: Vec<ValueId> = graph.values().collect();
        let mut layers = Vec::new();
        for (position, block) in blocks(graph).into_iter().enumerate() {
            let mut members = Vec::with_capacity(block.values.len());
            let mut join = |value: ValueId| {
                if self.places[value.index()].is_none() {
                    self.places[value.index()] = Some(Place { block: position, member: members.len() });
                    members.push(value);
                }
            };
            if position == 0 {
                let is_unread =
                    |value: ValueId| graph.node(value).op().is_source() && graph.users(value).next().is_none();
                let loose = graph.values().filter(|&value| *graph.node(value).op() == Op::Input || is_unread(value));
                loose.for_each(&mut join);
            }
            for &op in values[block.values].iter().filter(|&&value| !graph.node(value).op().is_source()) {
                graph.node(op).operands().iter().copied().chain([op]).for_each(&mut join);
            }
            let kind = Kind(position);
            layers.push(Layer { members, outputs: Vec::new(), is_layer: block.is_layer, boundary: None, kind });
        }
        for (position, output) in graph.outputs().iter().enumerate() {
            layers[self.place(output.value).block].outputs.push(position);
        }
        layers
    }

    fn place(&self, value: ValueId) -> Place {
        self.places[value.index()].expect("every value is a member of a block")
    }

    fn flows(&self, value: ValueId) -> bool {
        self.flow.is_some_and(|flow| flow.flows(value))
    }

    fn last_reader(&self, value: ValueId) -> Option<usize> {
        self.graph.users(value).next().map(|(latest, _)| self.place(latest).block)
    }

    fn boundary(&self, position: usize, layer: &Layer) -> Option<Boundary> {
        let graph = self.graph;
        // The outputs of a training step are converted between its two passes, and so belong to no layer's time.
        if !layer.is_layer || (self.flow.is_some() && !layer.outputs.is_empty()) {
            return None;
        }
        let mut exits = layer.members.iter().copied().filter(|&member| self.last_reader(member) > Some(position));
        let exit = exits.next().filter(|_| exits.next().is_none())?;
        graph.users(exit).find(|&(user, _)| self.place(user).block == position + 1)?;
        let mut outside: SmallVec<[ValueId; 8]> = SmallVec::new();
        for &operand in layer.members.iter().flat_map(|&member| graph.node(member).operands()) {
            let is_outside = self.place(operand).block != position && *graph.node(operand).op() != Op::Input;
            if is_outside && !outside.contains(&operand) {
                outside.push(operand);
            }
        }
        let could_be_entry = |&&value: &&ValueId| {
            self.place(value).block + 1 == position
                && self.last_reader(value) == Some(position)
                && graph.ty(value) == graph.ty(exit)
                && self.flows(value) == self.flows(exit)
        };
        let entry = *outside.iter().find(could_be_entry)?;
        let is_transient = |&value: &ValueId| !graph.is_persistent(value);
        let shares_no_gradient = outside.iter().all(|&value| value == entry || !self.flows(value));
        (shares_no_gradient && outside.iter().chain([&exit]).all(is_transient)).then_some(Boundary { entry, exit })
    }

    fn are_equal(&self, a: &Layer, b: &Layer) -> bool {
        let (Some(ours), Some(theirs)) = (a.boundary, b.boundary) else { return false };
        let output = |&position: &usize| {
            let output = &self.graph.outputs()[position];
            (self.place(output.value).member, output.batched)
        };
        a.members.len() == b.members.len()
            && self.place(ours.exit).member == self.place(theirs.exit).member
            && a.outputs.iter().map(output).eq(b.outputs.iter().map(output))
            && a.members.iter().zip(&b.members).all(|(&x, &y)| {
                self.have_equal_ops(x, y) && self.operands(x, ours.entry).eq(self.operands(y, theirs.entry))
            })
    }

    fn have_equal_ops(&self, a: ValueId, b: ValueId) -> bool {
        let [ours, theirs] = [a, b].map(|value| self.graph.node(value));
        let are_limited_alike = |limit: &dyn Restriction| {
            let rules = |user: ValueId| {
                let operands = self.graph.node(user).operands().iter().enumerate();
                operands.map(move |(port, &operand)| limit.rule(operand, Passage::Operand(user, port)))
            };
            limit.class(a) == limit.class(b) && rules(a).eq(rules(b))
        };
        ours.op() == theirs.op()
            && ours.ty() == theirs.ty()
            && self.flows(a) == self.flows(b)
            && ours.is_frozen() == theirs.is_frozen()
            && self.restriction.is_none_or(are_limited_alike)
    }

    fn operands(&self, user: ValueId, entry: ValueId) -> impl Iterator<Item = Operand<'a>> {
        let graph = self.graph;
        graph.node(user).operands().iter().map(move |&operand| match self.place(operand) {
            place if place.block == self.place(user).block => Operand::Member(place.member),
            _ if operand == entry => Operand::Entry,
            _ if *graph.node(operand).op() == Op::Input => Operand::Input(graph.ty(operand)),
            _ => Operand::Shared(operand),
        })
    }
}
