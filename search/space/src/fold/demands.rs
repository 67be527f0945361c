//! A candidate's pins, by the node that they bind.

use shardwright_ir::{Demand, Graph, Op, Pin, ValueId};

/// One of a node's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Port {
    /// An operand, as the op reads it.
    Operand(usize),
    /// Its value, as it is held.
    Held,
}

/// A demand on one tensor of one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeDemand {
    pub node: ValueId,
    pub(crate) port: Port,
    pub demand: Demand,
}

/// Demands in the order of their nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demands {
    all: Vec<NodeDemand>,
    /// For each node up to the last that has any, where its demands end.
    ends: Vec<usize>,
}

impl Demands {
    /// The demands that these pins make.
    pub fn new(graph: &Graph, pins: &[Pin]) -> Self {
        let mut demands = Vec::with_capacity(pins.len());
        for pin in pins {
            let on = |node: ValueId, port: Port| NodeDemand { node, port, demand: pin.demand.clone() };
            if matches!(pin.demand, Demand::Read(..)) {
                demands.extend(pin.readers(graph).map(|(user, operand)| on(user, Port::Operand(operand))));
            } else {
                demands.push(on(pin.value, Port::Held));
            }
        }
        // Pins come in a few ascending runs, which this sort merges.
        demands.sort_by_key(|demand| demand.node);
        Self::of_sorted(demands)
    }

    fn of_sorted(all: Vec<NodeDemand>) -> Self {
        let mut ends = Vec::new();
        for (position, demand) in all.iter().enumerate() {
            ends.resize(demand.node.index(), position);
            ends.push(position + 1);
        }
        Self { all, ends }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(crate) fn on(&self, node: ValueId) -> impl Iterator<Item = (Port, &Demand)> {
        let node = node.index();
        let own = self.ends.get(node).map_or(0..0, |&end| self.ends[..node].last().copied().unwrap_or(0)..end);
        self.all[own].iter().map(|demand| (demand.port, &demand.demand))
    }

    /// The demands that add options to a search. All others only rule options out.
    pub fn that_add_options(&self, graph: &Graph) -> Self {
        let adds_options = |demand: &&NodeDemand| {
            *graph.node(demand.node).op() == Op::Input
                || matches!(demand.demand, Demand::Layout(_) | Demand::Reached(..))
        };
        Self::of_sorted(self.all.iter().filter(adds_options).cloned().collect())
    }
}
