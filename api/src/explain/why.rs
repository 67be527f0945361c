//! What else a plan could have done with some tensors, and what the best whole plan would then cost.
//!
//! Comparing one op's strategies would mislead, since a change of layout moves work into its neighbours. So each
//! alternative is pinned, and everything else is searched again.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use shardwright_ir::{Axis, Demand, Layout, Op, Pattern, Pin, Placement, Plan, Reduction, ValueId};
use shardwright_search::{Candidate, Search, SearchError};

use super::matching::matching;
use crate::{Error, Planned};

/// The most tensors that one question examines, with repeated layers counted once.
const MOST_DECISIONS: usize = 16;
/// With more combinations over the mesh's axes than this, only one axis is changed at a time.
const MOST_COMBINATIONS: usize = 25;

/// The alternatives for the tensors that a pattern matches. It prints as text. Times are predictions for one step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Why {
    /// The names of the mesh's axes.
    pub axes: Vec<String>,
    /// The step of the plan as it is.
    pub step_seconds: f64,
    /// One for each tensor, with repeated layers taken together.
    pub decisions: Vec<Decision>,
    /// The matching tensors that were left unexamined, to bound the work.
    pub skipped: Vec<String>,
}

/// The layout of one tensor, or of the same one in several layers.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Decision {
    /// A weight's or cache's name, or `the output of` a module that has neither.
    pub name: String,
    /// Its type.
    pub shape: String,
    /// The layouts that the plan holds it in, each with its number of tensors.
    pub layouts: BTreeMap<String, usize>,
    /// The plan's own, then the others from the fastest, and last those that are ruled out.
    pub alternatives: Vec<Alternative>,
}

/// The best whole plan that was found with a tensor placed in one way.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// For each mesh axis, how the tensor is held and used: `R`, `S0`, `P`; or `gathered`, as FSDP has a weight.
    /// Where the plan's own layers differ, its row lists them: `R/S0`.
    pub placements: Vec<String>,
    /// Whether this is what the plan does.
    pub chosen: bool,
    /// The full layouts that the search settled on, each with its number of tensors.
    pub layouts: BTreeMap<String, usize>,
    /// The step. Where the budget rules it out, this is with no budget; where a pin does, there is none.
    pub step_seconds: Option<f64>,
    /// The peak of that plan's fullest rank.
    pub peak_bytes: Option<u64>,
    /// What rules it out, if anything does.
    pub ruled_out: Option<Obstacle>,
}

/// Why the search could not have taken an [`Alternative`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "by", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Obstacle {
    /// It contradicts the plan's recipe, hints or pins.
    Pin,
    /// No plan with it fits the budget for everything on a rank.
    Memory {
        /// The peak of the smallest plan with it.
        needs: u64,
        /// The budget.
        budget: u64,
    },
    /// No plan with it fits the budget for weights.
    ParamMemory {
        /// The weights of the smallest plan with it.
        needs: u64,
        /// The budget.
        budget: u64,
    },
}

/// What a tensor may do along one axis.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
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

impl Planned {
    /// Tries other placements for the weights and caches that a pattern matches, or that lie in a module that it
    /// matches; a module with neither stands for its output.
    ///
    /// Each alternative is a search on the plan's mesh, within its budgets and under its pins.
    pub fn why(&self, pattern: &Pattern) -> Result<Why, Error> {
        let (graph, mesh, search) = (&self.graph, self.program.mesh(), self.search()?);
        let mut groups = matching(graph, pattern)?;
        let skipped = groups.split_off(groups.len().min(MOST_DECISIONS)).into_iter().map(|group| group.0).collect();
        let decide = |(name, values): (String, Vec<ValueId>)| {
            let mut alternatives = Vec::new();
            for ways in self.combinations(values[0]) {
                alternatives.extend(self.alternative(&search, &values, &ways)?);
            }
            // Pins cannot spell every plan: its layers may differ, or its splits cut through heads.
            if !alternatives.iter().any(|one| one.chosen) {
                alternatives.push(self.as_planned(&values));
            }
            let order = |one: &Alternative| (one.ruled_out.is_some(), !one.chosen, one.step_seconds.is_none());
            let seconds = |one: &Alternative| one.step_seconds.unwrap_or(0.0);
            alternatives.sort_by(|a, b| order(a).cmp(&order(b)).then(seconds(a).total_cmp(&seconds(b))));
            let (shape, layouts) = (graph.ty(values[0]).to_string(), self.layouts(&self.plan, &values));
            Ok(Decision { name, shape, layouts, alternatives })
        };
        Ok(Why {
            axes: mesh.axes().map(|axis| mesh.name(axis)).collect(),
            step_seconds: self.verdict.step_seconds,
            decisions: groups.into_iter().map(decide).collect::<Result<_, Error>>()?,
            skipped,
        })
    }

    fn held<'p>(&self, plan: &'p Plan, value: ValueId) -> &'p Layout {
        let node = &plan.stages[0].nodes[value.index()];
        if self.graph.node(value).op().is_source() { node.stored() } else { node.result.to() }
    }

    fn layouts(&self, plan: &Plan, values: &[ValueId]) -> BTreeMap<String, usize> {
        let mut layouts = BTreeMap::new();
        for &value in values {
            let layout = self.held(plan, value);
            *layouts.entry(layout.text(self.graph.ty(value), self.program.mesh())).or_default() += 1;
        }
        layouts
    }

    fn as_planned(&self, values: &[ValueId]) -> Alternative {
        let placement = |axis| {
            let held = values.iter().map(|&value| self.held(&self.plan, value));
            let all: BTreeSet<String> = held.map(|layout| layout.placement(axis).to_string()).collect();
            Vec::from_iter(all).join("/")
        };
        Alternative {
            placements: self.program.mesh().axes().map(placement).collect(),
            chosen: true,
            layouts: self.layouts(&self.plan, values),
            step_seconds: Some(self.verdict.step_seconds),
            peak_bytes: Some(self.program.memory().peak),
            ruled_out: None,
        }
    }

    /// The alternatives to try, each a way for every axis.
    fn combinations(&self, value: ValueId) -> Vec<Vec<Way>> {
        let (node, mesh) = (self.graph.node(value), self.program.mesh());
        let long = |&dim: &usize| node.ty().sizes()[dim].bound() > 1;
        let splits = (0..node.ty().dims()).filter(long).map(Placement::Split);
        let mut ways: Vec<Way> = [Placement::Replicate].into_iter().chain(splits).map(Way::Placed).collect();
        match node.op() {
            Op::Parameter if node.ty().dims() > 0 && long(&0) => ways.push(Way::Gathered),
            op if !op.is_source() => ways.push(Way::Placed(Placement::Pending(Reduction::Sum))),
            _ => {}
        }
        let along = |axis: Axis| if axis.size() > 1 { &ways[..] } else { &ways[..1] };
        if mesh.axes().map(|axis| along(axis).len()).product::<usize>() <= MOST_COMBINATIONS {
            return mesh.axes().fold(vec![Vec::new()], |starts, axis| {
                starts.iter().flat_map(|start| along(axis).iter().map(|&way| [start, &[way][..]].concat())).collect()
            });
        }
        let held = self.held(&self.plan, value);
        let planned: Vec<Way> = held.placements(mesh).into_iter().map(Way::Placed).collect();
        let mut all = vec![planned.clone()];
        for axis in mesh.axes() {
            for &way in along(axis).iter().filter(|&&way| way != planned[axis.index()]) {
                let mut changed = planned.clone();
                changed[axis.index()] = way;
                all.push(changed);
            }
        }
        all
    }

    fn pins_for(&self, values: &[ValueId], ways: &[Way]) -> Vec<Pin> {
        let (graph, mut pins) = (&self.graph, Vec::new());
        for &value in values {
            // A weight that was only held in some way would be converted back to suit the plan. A bias is the
            // exception: its op may need it as a pending sum, so that it is added once.
            let is_bias = graph.users(value).any(|(user, port)| graph.signature(user).addend() == Some(port));
            let binds_users = *graph.node(value).op() == Op::Parameter && !is_bias;
            for (axis, &way) in self.program.mesh().axes().zip(ways).filter(|pair| pair.0.size() > 1) {
                let (held, read) = match way {
                    Way::Placed(placement) => (Demand::Held(axis, placement), binds_users.then_some(placement)),
                    // Only the last split of a dim can be in chunks.
                    Way::Gathered if ways[axis.index() + 1..].contains(&way) => {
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

    /// `None` if the ops around the tensor cannot work that way at all.
    fn alternative(&self, search: &Search<'_>, values: &[ValueId], ways: &[Way]) -> Result<Option<Alternative>, Error> {
        let pins = self.pins_for(values, ways);
        let (candidate, limits) = (self.candidate(&pins)?, self.limits(self.subject.memory));
        let mut unlimited = self.limits(u64::MAX);
        unlimited.param_memory = None;
        let (found, ruled_out) = match search.best(&candidate, &limits) {
            Ok(found) => (Some(found), None),
            Err(_) => match search.best(&candidate, &unlimited) {
                Ok(found) => (Some(found), Some(self.over_budget(search, &candidate)?)),
                Err(_) => {
                    let mut alone = candidate;
                    alone[0].pins = pins;
                    if self.pins.is_empty() || search.best(&alone, &unlimited).is_err() {
                        return Ok(None);
                    }
                    (None, Some(Obstacle::Pin))
                }
            },
        };
        let layouts = found.as_ref().map(|found| self.layouts(&found.plan, values)).unwrap_or_default();
        let step_seconds = found.as_ref().map(|found| found.step_seconds);
        let as_fast = |seconds: f64| (seconds - self.verdict.step_seconds).abs() <= 1e-9 * seconds;
        Ok(Some(Alternative {
            placements: ways.iter().map(ToString::to_string).collect(),
            chosen: ruled_out.is_none()
                && step_seconds.is_some_and(as_fast)
                && layouts == self.layouts(&self.plan, values),
            layouts,
            step_seconds,
            peak_bytes: found.map(|found| found.program.memory().peak),
            ruled_out,
        }))
    }

    fn over_budget(&self, search: &Search<'_>, candidate: &[Candidate]) -> Result<Obstacle, SearchError> {
        let smallest = search.smallest(candidate, &self.limits(self.subject.memory))?;
        Ok(match self.subject.param_memory.filter(|&budget| smallest.parameters > budget) {
            Some(budget) => Obstacle::ParamMemory { needs: smallest.parameters, budget },
            None => Obstacle::Memory { needs: smallest.peak, budget: self.subject.memory },
        })
    }
}
