//! The setups that people write by hand. Each fixes its degrees, and gets the best micro-batch and recompute for those.

use shardwright_frameworks::{Choices, Engine, Job, Outcome, Pricer, search, smallest};

use crate::RecipeReport;

const NAMES: [&str; 6] = ["ddp", "fsdp", "tp", "fsdp+tp", "tp+pp", "ep+pp"];
/// Tensor parallelism is usually as wide as a node of so many GPUs.
const USUAL_NODE: usize = 8;

/// The largest number up to `most` that divides both.
fn widest(most: usize, of: [usize; 2]) -> usize {
    (1..=most).rev().find(|&ranks| of.iter().all(|count| count.is_multiple_of(ranks))).unwrap_or(1)
}

pub(super) fn of_name(engine: &dyn Engine, job: &Job, name: &str) -> Choices {
    let ranks = job.cluster.devices();
    let node = job.cluster.devices_per_node();
    let tp = Some(widest(node.min(USUAL_NODE), [ranks, job.model.key_heads()]));
    let usual_zero = engine.offers().zero_stages.first().copied();
    let flat = Choices { tp: Some(1), cp: Some(1), pp: Some(1), copies: Some(1), ..Choices::default() };
    match name {
        "ddp" => Choices { zero: Some(0), ep: Some(1), ..flat },
        "fsdp" => Choices { zero: Some(3), ep: Some(1), ..flat },
        "tp" => Choices { tp, zero: Some(if usual_zero == Some(1) { 1 } else { 0 }), ..flat },
        "fsdp+tp" => Choices { tp, zero: Some(3), ..flat },
        "tp+pp" => Choices { tp, pp: None, virtual_stages: Some(1), zero: usual_zero, ..flat },
        _ => {
            let experts = job.model.experts().map_or(1, |mixture| mixture.experts);
            Choices {
                ep: Some(widest(node, [ranks, experts])),
                pp: None,
                virtual_stages: Some(1),
                zero: usual_zero,
                ..flat
            }
        }
    }
}

/// The user's choices, and the recipe's where the user has none.
pub(super) fn beneath(user: Choices, recipe: Choices) -> Choices {
    Choices {
        cp: user.cp.or(recipe.cp),
        tp: user.tp.or(recipe.tp),
        ep: user.ep.or(recipe.ep),
        pp: user.pp.or(recipe.pp),
        zero: user.zero.or(recipe.zero),
        copies: recipe.copies,
        ..user
    }
}

/// One that does not fit is given at its smallest. One that cannot run, or that repeats an earlier one, is left out.
pub(super) fn priced(engine: &dyn Engine, job: &Job, budget: u64) -> Vec<RecipeReport> {
    let pricer = Pricer::new(engine, job);
    let mut setups = Vec::new();
    let mut reports = Vec::new();
    for name in NAMES {
        let choices = of_name(engine, job, name);
        let priced = match search(&pricer, &choices, budget) {
            Outcome::Found(priced, _) => Some(*priced),
            Outcome::NoFit => smallest(&pricer, &choices),
            Outcome::Refused(_) => None,
        };
        let is_what_its_name_says = |setup: &shardwright_frameworks::Setup| {
            [("tp", setup.tp), ("ep", setup.ep), ("pp", setup.pp)]
                .iter()
                .all(|&(axis, size)| !name.contains(axis) || size > 1)
        };
        let Some(priced) =
            priced.filter(|priced| is_what_its_name_says(&priced.setup) && !setups.contains(&priced.setup))
        else {
            continue;
        };
        let seconds = priced.estimate.seconds();
        let peak = priced.peak();
        reports.push(RecipeReport::new(
            name.to_owned(),
            priced.setup.mesh_text(),
            peak <= budget,
            seconds,
            seconds,
            peak,
        ));
        setups.push(priced.setup);
    }
    reports
}
