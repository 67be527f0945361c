//! Where transformers' code for one family differs from that for the others, though the result is the same.

use shardwright_ir::Graph;

/// Whether an RMS norm applies its weight before it rounds its f32 values, and so saves those.
pub(super) fn scales_norms_in_f32(graph: &Graph) -> bool {
    matches!(graph.model_type(), Some("gemma2" | "gemma3_text" | "olmo2" | "gpt_oss"))
}

/// Whether it moves the heads before the tokens, and only then takes each head's norm. The graph's dims are not the module's then.
pub(super) fn transposes_before_head_norms(graph: &Graph) -> bool {
    graph.model_type() == Some("gemma3_text")
}
