//! The flags that describe the model that a setup was priced for.

use shardwright_ir::{Architecture, LatentSizes, LayerKind, MixtureSizes};

use super::Flags;

pub(super) fn write(flags: &mut Flags, model: &Architecture) {
    let details = &model.details;
    flags.heading("The model.");
    if !details.other_features.is_empty() {
        flags.0 += &format!("# These flags leave out, and you must set: {}.\n", details.other_features.join("; "));
    }
    flags.set("num-layers", model.layers.len());
    flags.set("hidden-size", model.hidden);
    flags.set("ffn-hidden-size", model.inner);
    flags.set("vocab-size", model.vocabulary);
    flags.set("max-position-embeddings", details.max_positions);
    flags.switch("untie-embeddings-and-output-weights", !model.is_tied);
    flags.switch("swiglu", model.is_gated);
    flags.switch("disable-bias-linear", !details.has_biases);
    flags.switch("add-qkv-bias", details.has_qkv_bias && !details.has_biases);
    flags.set("norm-epsilon", details.norm_epsilon);
    flags.set("attention-dropout", details.attention_dropout);
    flags.set("hidden-dropout", details.residual_dropout);
    if let Some(base) = details.rotary_base {
        flags.set("normalization", "RMSNorm");
        flags.set("position-embedding-type", "rope");
        flags.set("rotary-base", base.round());
    }
    flags.set("num-attention-heads", model.heads);
    match model.latent {
        Some(latent) => latent_attention(flags, latent),
        None => attention(flags, model),
    }
    if let Some(mixture) = model.experts() {
        experts(flags, model, mixture);
    }
}

fn attention(flags: &mut Flags, model: &Architecture) {
    flags.set("kv-channels", model.head_width);
    if model.kv_heads != model.heads {
        flags.switch("group-query-attention", true);
        flags.set("num-query-groups", model.kv_heads);
    }
    flags.switch("qk-layernorm", model.has_head_norms);
    if let Some(window) = model.layers.iter().find_map(|layer| layer.window) {
        // It counts the keys before a query's own.
        flags.set("window-size", format!("{},0", window - 1));
        pattern(flags, "window-attn-skip-freq", model, |layer| layer.window.is_some());
    }
}

fn latent_attention(flags: &mut Flags, latent: LatentSizes) {
    flags.switch("multi-latent-attention", true);
    flags.switch("qk-layernorm", true);
    if let Some(rank) = latent.query_rank {
        flags.set("q-lora-rank", rank);
    }
    flags.set("kv-lora-rank", latent.rank);
    flags.set("qk-head-dim", latent.plain_width);
    flags.set("qk-pos-emb-head-dim", latent.rotary_width);
    flags.set("v-head-dim", latent.value_width);
}

fn experts(flags: &mut Flags, model: &Architecture, mixture: MixtureSizes) {
    let details = &model.details;
    flags.set("num-experts", mixture.experts);
    flags.set("moe-router-topk", mixture.top);
    flags.set("moe-ffn-hidden-size", mixture.inner);
    if mixture.shared_inner > 0 {
        flags.set("moe-shared-expert-intermediate-size", mixture.shared_inner);
    }
    pattern(flags, "moe-layer-freq", model, |layer| layer.is_routed);
    if mixture.groups > 1 {
        flags.set("moe-router-num-groups", mixture.groups);
        flags.set("moe-router-group-topk", mixture.top_groups);
    }
    flags.set("moe-router-dtype", "fp32");
    if details.routes_by_sigmoid {
        flags.set("moe-router-score-function", "sigmoid");
        flags.switch("moe-router-enable-expert-bias", true);
    }
    flags.switch("moe-router-pre-softmax", !details.routes_by_sigmoid && !details.normalises_gates);
    if details.gate_scale != 1.0 {
        flags.set("moe-router-topk-scaling-factor", details.gate_scale);
    }
}

/// Lists which layers have a feature, as in `[0]*3+[1]*58`, unless all do.
fn pattern(flags: &mut Flags, name: &str, model: &Architecture, has_it: impl Fn(&LayerKind) -> bool) {
    if model.layers.iter().all(&has_it) {
        return;
    }
    let runs = model.layers.chunk_by(|a, b| has_it(a) == has_it(b));
    let runs: Vec<String> = runs.map(|run| format!("[{}]*{}", u8::from(has_it(&run[0])), run.len())).collect();
    flags.set(name, format!("'{}'", runs.join("+")));
}
