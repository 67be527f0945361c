//! The pins of a recipe and of a ZeRO stage.

use shardwright_base::Error;
use shardwright_ir::{Demand, Graph, Mesh, Op, Pin, Placement};
use shardwright_models::{Decoder, Recipe};
use shardwright_search::{ZeroPin, ZeroStage};
use shardwright_targets::{Target, torch};

/// The stage that a recipe trains with, unless another is asked for.
pub(crate) fn zero_stage_of(recipe: Recipe) -> ZeroStage {
    ZeroStage::new(if is_fully_sharded(recipe) { 3 } else { 0 })
}

fn is_fully_sharded(recipe: Recipe) -> bool {
    matches!(recipe, Recipe::Fsdp | Recipe::FsdpTp)
}

/// The pins that hints may override: a recipe's, and those that make ZeRO's axis one of data parallelism.
pub(crate) fn base_pins(
    graph: &Graph,
    recipe: Option<(&Decoder, Recipe)>,
    zero: Option<&ZeroStage>,
    mesh: &Mesh,
    target: Target,
) -> Result<Vec<Pin>, Error> {
    let mut pins = recipe.map(|(decoder, recipe)| decoder.pins(recipe, mesh)).transpose()?.unwrap_or_default();
    if target == Target::Torch {
        torch::relax(&mut pins, graph, mesh);
    }
    let Some(zero) = zero else { return Ok(pins) };
    let ZeroPin { stage, axis, .. } = zero.on(mesh)?;
    if let Some((_, recipe)) = recipe.filter(|recipe| is_fully_sharded(recipe.1) && stage != 3) {
        let other = if recipe == Recipe::Fsdp { "--recipe ddp" } else { "--recipe tp and a --mesh with dp and tp" };
        let cause = format!("--zero {zero} conflicts with the recipe {recipe}, which is stage 3");
        return Err(Error::bad(cause).help(format!("drop --zero, or use {other}")));
    }
    if stage == 3 {
        // What a recipe reads whole is now stored split.
        let is_carrier = |along| axis.is_none_or(|axis| axis == along);
        pins.retain(|pin| !matches!(pin.demand, Demand::Held(along, Placement::Replicate) if is_carrier(along)));
    }
    if let Some(axis) = axis.filter(|_| recipe.is_none()) {
        // The data axis may deal the experts out, and ZeRO is then over the other axes.
        let is_of_experts =
            |weight| graph.users(weight).any(|(user, _)| matches!(graph.node(user).op(), Op::Experts(_)));
        let others = graph.parameters().filter(|&weight| !is_of_experts(weight));
        pins.extend(others.map(|weight| Pin::new(weight, Demand::Read(axis, Placement::Replicate))));
        // A weight with several users could otherwise be stored split, and gathered by each of them.
        let whole = graph.parameters().filter(|&weight| stage < 3 && graph.users(weight).count() > 1);
        pins.extend(whole.map(|weight| Pin::new(weight, Demand::Held(axis, Placement::Replicate))));
    }
    Ok(pins)
}
