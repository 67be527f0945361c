//! What else a plan could have done with some tensors, and what the best whole plan would then cost.
//!
//! Comparing one op's strategies would mislead, since a change of layout moves work into its neighbours. So each
//! alternative is pinned, and everything else is searched again.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use shardwright_base::{Error, parallel};
use shardwright_ir::{Axis, Pattern, Plan, ValueId};
use shardwright_planner::Planned;
use shardwright_search::{Candidate, Search, SearchError};

use super::curve::limits_with;
use super::matching::matching;
use super::names::storage_text;
use super::ways::{Way, combinations_for, held_layout, pins_for, ways_of};

/// The most tensors that one question examines, with repeated layers counted once.
const MOST_DECISIONS: usize = 16;
/// A search for a training step takes about ten times as long.
const MOST_DECISIONS_IN_TRAINING: usize = 4;

/// The alternatives for the tensors that a pattern matches. It prints as text. Times are predictions for one step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Why {
    /// The names of the mesh's axes.
    pub axes: Vec<String>,
    /// The step of the plan as it is.
    pub step_seconds: f64,
    /// In training, the number of micro-batches, which every alternative keeps.
    pub micro_batches: Option<usize>,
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
    /// The layouts that the plan holds it in, each with its number of tensors. A trained weight's has its ZeRO stage.
    pub layouts: BTreeMap<String, usize>,
    /// The plan's own, then the others from the fastest, and last those that are ruled out.
    pub alternatives: Vec<Alternative>,
}

/// The best whole plan that was found with a tensor placed in one way.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// For each mesh axis, how the tensor is held and used: `R`, `S0`, `P`; or `gathered`, as ZeRO 3 has a weight.
    /// Where the plan's own layers differ, its row lists them: `R/S0`.
    pub placements: Vec<String>,
    /// Whether this is what the plan does.
    pub chosen: bool,
    /// The full layouts that the search settled on, as in [`Decision::layouts`], each with its number of tensors.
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
    /// It contradicts the plan's recipe, hints, pins or `--zero`.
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

/// Searches again for each other placement of the tensors that a pattern stands for.
pub fn why(planned: &Planned, pattern: &Pattern) -> Result<Why, Error> {
    let (graph, mesh, search) = (&planned.graph, planned.program.mesh(), planned.search()?);
    let mut groups = matching(graph, pattern)?;
    let most = if planned.plan.training.is_some() { MOST_DECISIONS_IN_TRAINING } else { MOST_DECISIONS };
    let skipped = groups.split_off(groups.len().min(most)).into_iter().map(|group| group.0).collect();
    let decide = |(name, values): (String, Vec<ValueId>)| {
        let (mut alternatives, mut combinations) = (Vec::new(), combinations_for(planned, &values));
        if planned.plan.training.is_some() {
            // A training search stops near its bound, so asking for the plan's own row would not give the plan.
            combinations.retain(|ways| values.iter().any(|&value| ways_of(planned, value) != *ways));
        }
        for alternative in parallel::map(&combinations, None, |ways| try_alternative(planned, &search, &values, ways)) {
            alternatives.extend(alternative?);
        }
        // Pins cannot spell every plan: its layers may differ, or its splits cut through heads.
        if !alternatives.iter().any(|one| one.chosen) {
            alternatives.push(as_planned(planned, &values));
        }
        let order = |one: &Alternative| (one.ruled_out.is_some(), !one.chosen, one.step_seconds.is_none());
        let seconds = |one: &Alternative| one.step_seconds.unwrap_or(0.0);
        alternatives.sort_by(|a, b| order(a).cmp(&order(b)).then(seconds(a).total_cmp(&seconds(b))));
        let (shape, layouts) = (graph.ty(values[0]).to_string(), layout_counts(planned, &planned.plan, &values));
        Ok(Decision { name, shape, layouts, alternatives })
    };
    Ok(Why {
        axes: mesh.axes().map(|axis| mesh.name(axis)).collect(),
        step_seconds: planned.result.step_seconds,
        micro_batches: planned.plan.training.map(|training| training.accumulation),
        decisions: groups.into_iter().map(decide).collect::<Result<_, Error>>()?,
        skipped,
    })
}

fn layout_counts(planned: &Planned, plan: &Plan, values: &[ValueId]) -> BTreeMap<String, usize> {
    let mut layouts = BTreeMap::new();
    for &value in values {
        let (node, mesh) = (planned.graph.node(value), planned.program.mesh());
        let text = if node.op().is_source() {
            storage_text(plan.node(value), node.ty(), mesh)
        } else {
            held_layout(planned, plan, value).text(node.ty(), mesh)
        };
        *layouts.entry(text).or_default() += 1;
    }
    layouts
}

fn as_planned(planned: &Planned, values: &[ValueId]) -> Alternative {
    let placement = |axis: Axis| {
        let all: BTreeSet<String> =
            values.iter().map(|&value| ways_of(planned, value)[axis.index()].to_string()).collect();
        Vec::from_iter(all).join("/")
    };
    Alternative {
        placements: planned.program.mesh().axes().map(placement).collect(),
        chosen: true,
        layouts: layout_counts(planned, &planned.plan, values),
        step_seconds: Some(planned.result.step_seconds),
        peak_bytes: Some(planned.memory().peak),
        ruled_out: None,
    }
}

/// `None` if the ops around the tensor cannot work that way at all.
fn try_alternative(
    planned: &Planned,
    search: &Search<'_>,
    values: &[ValueId],
    ways: &[Way],
) -> Result<Option<Alternative>, Error> {
    let pins = pins_for(planned, values, ways);
    let (candidate, limits) = (planned.candidate(&pins)?, planned.task.limits());
    let mut unlimited = limits_with(planned, u64::MAX);
    unlimited.param_memory = None;
    let (found, ruled_out) = match search.best(&candidate, &limits) {
        Ok(found) => (Some(found), None),
        Err(_) => match search.best(&candidate, &unlimited) {
            Ok(found) => (Some(found), Some(over_budget(planned, search, &candidate)?)),
            Err(_) => {
                let mut alone = candidate;
                let is_free = planned.pins.is_empty() && alone[0].zero.is_none();
                (alone[0].pins, alone[0].zero) = (pins, None);
                if is_free || search.best(&alone, &unlimited).is_err() {
                    return Ok(None);
                }
                (None, Some(Obstacle::Pin))
            }
        },
    };
    // Where no pin could ask for a gather, the search may have done without.
    let mut gathered = planned.program.mesh().axes().zip(ways).filter(|pair| *pair.1 == Way::Gathered);
    if let Some(found) = found.as_ref().filter(|_| planned.plan.training.is_some())
        && gathered
            .any(|(axis, _)| values.iter().all(|&value| !held_layout(planned, &found.plan, value).is_split_on(axis)))
    {
        return Ok(None);
    }
    let layouts = found.as_ref().map(|found| layout_counts(planned, &found.plan, values)).unwrap_or_default();
    let step_seconds = found.as_ref().map(|found| found.step_seconds);
    let as_fast = |seconds: f64| (seconds - planned.result.step_seconds).abs() <= 1e-9 * seconds;
    Ok(Some(Alternative {
        placements: ways.iter().map(ToString::to_string).collect(),
        chosen: ruled_out.is_none()
            && planned.plan.training.is_none()
            && step_seconds.is_some_and(as_fast)
            && layouts == layout_counts(planned, &planned.plan, values),
        layouts,
        step_seconds,
        peak_bytes: found.map(|found| found.memory.peak),
        ruled_out,
    }))
}

fn over_budget(planned: &Planned, search: &Search<'_>, candidate: &[Candidate]) -> Result<Obstacle, SearchError> {
    let smallest = search.smallest(candidate, &planned.task.limits())?;
    Ok(match planned.task.param_memory.filter(|&budget| smallest.parameters > budget) {
        Some(budget) => Obstacle::ParamMemory { needs: smallest.parameters, budget },
        None => Obstacle::Memory { needs: smallest.peak, budget: planned.task.memory },
    })
}
