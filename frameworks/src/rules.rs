//! What a setup must meet to run at all. The frameworks' own parsers miss some of these, and then fail or hang later.

use shardwright_ir::{ContextComm, Recompute, Schedule};

use crate::{Engine, Job, Setup};

/// Why a setup cannot run.
pub(crate) type Allowed = Result<(), &'static str>;

fn require(holds: bool, otherwise: &'static str) -> Allowed {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn divides(part: usize, whole: usize) -> bool {
    part > 0 && whole.is_multiple_of(part)
}

/// Fails, with the first rule that is broken, unless the framework can run the setup. It trusts none of its numbers.
pub fn check(engine: &dyn Engine, job: &Job, setup: &Setup) -> Result<(), &'static str> {
    let ranks = [setup.dp, setup.cp, setup.tp, setup.pp].into_iter().try_fold(1, usize::checked_mul);
    require(ranks == Some(job.cluster.devices()), "dp x cp x tp x pp must be the number of GPUs")?;
    require(setup.micro_batch <= job.batch, "dp x the micro-batch must divide the batch")?;
    check_layer(engine, job, setup)?;
    check_stages(job, setup)?;
    let offers = engine.offers();
    require(offers.zero_stages.contains(&setup.zero), "it does not have that ZeRO stage")?;
    require(offers.schedules.contains(&setup.schedule), "it does not have that schedule")?;
    require(divides(setup.copies, setup.dp), "the copies of the sharded state must divide dp")?;
    let longest_chunk = setup.chunks.iter().copied().max().unwrap_or(0);
    let fewest = if offers.recomputes_some_layers { 1 } else { longest_chunk };
    require(
        setup.recompute != Recompute::Full || (fewest..=longest_chunk).contains(&setup.recomputed_layers),
        "it cannot recompute that number of layers",
    )?;
    engine.objection(job, setup).map_or(Ok(()), Err)
}

/// The rules that do not depend on the stages.
pub(crate) fn check_layer(engine: &dyn Engine, job: &Job, setup: &Setup) -> Allowed {
    let Setup { cp, tp, ep, expert_tp, .. } = *setup;
    let model = &job.model;
    require(divides(tp, model.heads), "tp must divide the attention heads")?;
    require(
        divides(tp, model.key_heads()) || divides(model.key_heads(), tp),
        "tp must divide the KV heads, or be a multiple of them",
    )?;
    let has_dense_layers = model.layers.iter().any(|layer| !layer.is_routed);
    require(!has_dense_layers || divides(tp, model.inner), "tp must divide the width of the MLP")?;
    require(tp > 1 || !setup.sequence_parallel, "sequence parallelism needs tp above 1")?;
    require(cp == 1 || divides(2 * cp, job.seq), "2 x cp must divide the sequence")?;
    require(!setup.sequence_parallel || divides(tp, job.seq / cp), "cp x tp must divide the sequence")?;
    require(engine.offers().cp_comms.contains(&setup.cp_comm), "it does not have that kind of context parallelism")?;
    require(
        cp == 1 || setup.cp_comm != ContextComm::AllToAll || divides(cp * tp, model.key_heads()),
        "cp x tp must divide the KV heads, for attention by all-to-all",
    )?;
    require(
        !job.in_fp8 || divides(16, setup.stream_tokens(job).max(1)),
        "FP8 needs a multiple of 16 tokens on a rank",
    )?;
    let Some(mixture) = model.experts() else { return require((ep, expert_tp) == (1, 1), "the model has no experts") };
    require(divides(ep, mixture.experts), "ep must divide the experts")?;
    require(expert_tp == 1 || (expert_tp == tp && engine.offers().splits_experts), "it cannot split an expert so")?;
    require(
        divides(expert_tp, mixture.inner) && divides(tp, mixture.shared_inner),
        "tp must divide an expert's width",
    )?;
    require(tp == 1 || setup.sequence_parallel, "experts beside tp need sequence parallelism")
}

pub(crate) fn check_stages(job: &Job, setup: &Setup) -> Allowed {
    let Setup { pp, ref chunks, .. } = *setup;
    require(divides(setup.ep * setup.expert_tp, setup.stage_ranks()), "ep must divide dp x cp x tp")?;
    require(
        divides(setup.dp.saturating_mul(setup.micro_batch), job.batch),
        "dp x the micro-batch must divide the batch",
    )?;
    let layers = chunks.iter().try_fold(0_usize, |sum, &layers| sum.checked_add(layers));
    require(layers == Some(job.model.layers.len()), "the stages must hold all the layers")?;
    require(divides(pp, chunks.len()), "each stage must have as many chunks as the others")?;
    // The first chunk has the embedding, and the last has the head.
    let inner_chunks = chunks.get(1..chunks.len() - 1).unwrap_or_default();
    require(!inner_chunks.contains(&0), "there are too few layers for so many stages and virtual stages")?;
    let is_interleaved = setup.schedule == Schedule::Interleaved;
    require(is_interleaved == (setup.virtual_stages() > 1), "virtual stages go with the interleaved schedule")?;
    require(!is_interleaved || pp > 1, "virtual stages need pp above 1")?;
    require(
        !is_interleaved || setup.accumulation(job) >= pp,
        "the interleaved schedule needs at least as many micro-batches as stages",
    )
}
