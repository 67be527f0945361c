//! What a replica must meet to start at all.

use shardwright_ir::{DType, Precision, Stored};

use crate::{Replica, Role, Server, Service};

/// The most GPUs of one replica.
const MOST_GPUS: usize = 1 << 12;

fn require(holds: bool, otherwise: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn divides(part: usize, whole: usize) -> bool {
    part > 0 && whole.is_multiple_of(part)
}

/// Whether each of so many shards of a width is made of whole blocks. Both engines pad the shards of MXFP4.
fn keeps_blocks_whole(stored: Stored, width: usize, shards: usize) -> bool {
    let blocked = stored.quantization.filter(|format| format.precision != Precision::Mxfp4);
    shards == 1 || blocked.is_none_or(|format| divides(format.block[0].max(format.block[1]), width / shards))
}

/// Fails, with the first rule that is broken, unless the engine can start the replica. It trusts none of its numbers.
pub fn check(server: &dyn Server, service: &Service, replica: Replica, role: Role) -> Result<(), &'static str> {
    let Replica { dp, tp, pp, ep } = replica;
    let Service { model, stored, cluster, .. } = service;
    let gpus = dp.saturating_mul(tp).saturating_mul(pp);
    require((1..=MOST_GPUS).contains(&gpus), "a replica has from 1 to 4,096 GPUs")?;
    require(cluster.with_devices(gpus).is_ok(), "a replica on several nodes needs a network in the cluster file")?;
    let host = cluster.host_devices();
    require(gpus <= host || divides(host, gpus), "a replica on several nodes must fill them")?;
    let overflows_f16 = matches!(model.model_type, "gemma2" | "gemma3_text" | "gpt_oss");
    require(service.dtype != DType::F16 || !overflows_f16, "the model is served only in bf16")?;
    require(divides(tp, model.heads), "tp must divide the attention heads")?;
    require(
        divides(tp, model.key_heads()) || divides(model.key_heads(), tp),
        "tp must divide the KV heads, or be a multiple of them",
    )?;
    require(pp <= model.layers.len(), "pp must be at most the number of layers")?;
    require(pp == 1 || role == Role::Both, "separate pools have no stages")?;

    let cut_block = "tp would cut a block of the quantised weights";
    require(keeps_blocks_whole(stored.attention, model.attended_width(), tp), cut_block)?;
    let dense_inner = if model.layers.iter().all(|layer| layer.is_routed) { 0 } else { model.inner };
    for inner in [dense_inner, model.experts().map_or(0, |mixture| mixture.shared_inner)] {
        require(divides(tp, inner), "tp must divide the width of the MLP")?;
        require(keeps_blocks_whole(stored.mlp, inner, tp), cut_block)?;
    }
    match model.experts() {
        None => require(ep == 1, "the model has no experts")?,
        Some(mixture) => {
            require(divides(ep, dp * tp), "ep must divide dp x tp")?;
            require(ep <= mixture.experts, "ep must be at most the number of experts")?;
            require(divides(replica.expert_tp(), mixture.inner), "dp x tp / ep must divide an expert's width")?;
            require(
                keeps_blocks_whole(stored.experts, mixture.inner, replica.expert_tp()),
                "splitting an expert dp x tp / ep ways would cut a block of its quantised weights",
            )?;
        }
    }
    server.objection(service, replica).map_or(Ok(()), Err)
}
