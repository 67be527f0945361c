//! The placements that are worth trying for a tensor, and the pins that ask for each.

use std::fmt;

use shardwright_ir::{Axis, Demand, Layout, Op, Pin, Placement, Plan, Reduction, ValueId};
use shardwright_planner::Planned;

/// With more combinations over the mesh's axes than this, only one axis is changed at a time.
const MOST_COMBINATIONS: usize = 25;
/// A search for a training step takes about ten times as long.
const MOST_COMBINATIONS_IN_TRAINING: usize = 5;

/// What a tensor may do along one axis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Placed(Placement),
    Gathered,
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Placed(placement) => placement.fmt(f),
            Self::Gathered => f.write_str("gathered"),
        }
    }
}

pub(super) fn held_layout<'p>(planned: &Planned, plan: &'p Plan, value: ValueId) -> &'p Layout {
    let node = plan.node(value);
    if planned.graph.node(value).op().is_source() { node.stored() } else { node.result.to() }
}

/// What the plan does with a tensor along each axis.
pub(super) fn ways_of(planned: &Planned, value: ValueId) -> Vec<Way> {
    let (node, held) = (planned.plan.node(value), held_layout(planned, &planned.plan, value));
    let is_gathered = |axis| {
        planned.graph.node(value).op().is_source() && held.is_split_on(axis) && !node.result.from.is_split_on(axis)
    };
    let way = |axis| if is_gathered(axis) { Way::Gathered } else { Way::Placed(held.placement(axis)) };
    planned.program.mesh().axes().map(way).collect()
}

/// The alternatives to try, each a way for every axis.
pub(super) fn combinations_for(planned: &Planned, values: &[ValueId]) -> Vec<Vec<Way>> {
    let value = values[0];
    let (node, mesh) = (planned.graph.node(value), planned.program.mesh());
    let long = |&dim: &usize| node.ty().sizes()[dim].bound() > 1;
    let splits = (0..node.ty().dims()).filter(long).map(Placement::Split);
    let mut ways: Vec<Way> = [Placement::Replicate].into_iter().chain(splits).map(Way::Placed).collect();
    match node.op() {
        Op::Parameter if node.ty().dims() > 0 && long(&0) => ways.push(Way::Gathered),
        op if !op.is_source() => ways.push(Way::Placed(Placement::Pending(Reduction::Sum))),
        _ => {}
    }
    let along = |axis: Axis| if axis.size() > 1 { &ways[..] } else { &ways[..1] };
    let most = if planned.plan.training.is_some() { MOST_COMBINATIONS_IN_TRAINING } else { MOST_COMBINATIONS };
    if mesh.axes().map(|axis| along(axis).len()).product::<usize>() <= most {
        return mesh.axes().fold(vec![Vec::new()], |starts, axis| {
            starts.iter().flat_map(|start| along(axis).iter().map(|&way| [start, &[way][..]].concat())).collect()
        });
    }
    let layers: Vec<Vec<Way>> = values.iter().map(|&value| ways_of(planned, value)).collect();
    let commonest = layers.iter().rev().max_by_key(|&one| layers.iter().filter(|&other| other == one).count());
    let chosen = commonest.cloned().unwrap_or_default();
    let mut all = vec![chosen.clone()];
    for axis in mesh.axes() {
        for &way in along(axis).iter().filter(|&&way| way != chosen[axis.index()]) {
            let mut changed = chosen.clone();
            changed[axis.index()] = way;
            all.push(changed);
        }
    }
    // Taking or leaving ZeRO 3 is a change along every axis that carries it.
    for (from, to) in [(Way::Gathered, ways[0]), (ways[0], Way::Gathered)] {
        let change = |(axis, &way)| if way == from && along(axis).contains(&to) { to } else { way };
        let changed = mesh.axes().zip(&chosen).map(change).collect();
        all.extend((planned.plan.training.is_some() && !all.contains(&changed)).then_some(changed));
    }
    all
}

pub(super) fn pins_for(planned: &Planned, values: &[ValueId], ways: &[Way]) -> Vec<Pin> {
    let (graph, mut pins) = (&planned.graph, Vec::new());
    for &value in values {
        // A weight that was only held in some way would be converted back to suit the plan. A bias is the
        // exception: its op may need it as a pending sum, so that it is added once.
        let is_bias = graph.users(value).any(|(user, port)| graph.shared_signature(user).addend() == Some(port));
        let binds_users = *graph.node(value).op() == Op::Parameter && !is_bias;
        for (axis, &way) in planned.program.mesh().axes().zip(ways).filter(|pair| pair.0.size() > 1) {
            let (held, read) = match way {
                Way::Placed(placement) => (Demand::Held(axis, placement), binds_users.then_some(placement)),
                // Only the last split of a dim can be in chunks.
                Way::Gathered if ways[axis.index() + 1..].contains(&way) => {
                    // ZeRO cuts through heads, which a pin cannot. So it is left to find this split itself.
                    let heads = graph.ty(value).factors(0).first().copied().unwrap_or(1);
                    if planned.plan.training.is_some() && !heads.is_multiple_of(axis.size()) {
                        pins.push(Pin::new(value, Demand::Read(axis, Placement::Replicate)));
                        continue;
                    }
                    (Demand::Held(axis, Placement::Split(0)), Some(Placement::Replicate))
                }
                Way::Gathered => (Demand::Chunked(axis, 0), Some(Placement::Replicate)),
            };
            pins.push(Pin::new(value, held));
            pins.extend(read.map(|read| Pin::new(value, Demand::Read(axis, read))));
        }
    }
    pins
}
