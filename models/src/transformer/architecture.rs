//! The description as sizes, for the frameworks that have their own code for it.

use shardwright_ir::{Architecture, Gating, LatentSizes, LayerKind, Mask, MixtureSizes, ModelDetails, Unary};

use super::attention::HeadNorm;
use super::latent::Latent;
use super::{Layer, Transformer};

impl Transformer {
    pub(crate) fn architecture(&self) -> Architecture {
        let kind = |layer: &Layer| LayerKind {
            window: if let Mask::Window(window) = layer.mask { Some(window) } else { None },
            is_routed: layer.is_routed,
        };
        let sizes = |Latent { query_rank, rank, plain_width, rotary_width, value_width, .. }| LatentSizes {
            query_rank,
            rank,
            plain_width,
            rotary_width,
            value_width,
        };
        Architecture {
            model_type: self.family.model_type,
            vocabulary: self.vocabulary,
            hidden: self.hidden,
            layers: self.layers.iter().map(kind).collect(),
            heads: self.heads.count,
            kv_heads: self.heads.kv_count,
            head_width: self.heads.width,
            latent: self.latent.map(sizes),
            inner: self.mlp.inner,
            is_gated: true,
            mixture: self.mixture.as_ref().map(|mixture| MixtureSizes {
                experts: mixture.experts,
                top: mixture.routing.top,
                inner: mixture.inner,
                shared_inner: mixture.shared_inner,
                groups: mixture.routing.groups,
                top_groups: mixture.routing.top_groups,
            }),
            has_head_norms: self.heads.norm != HeadNorm::None,
            is_tied: self.tied,
            details: self.details(),
        }
    }

    fn details(&self) -> ModelDetails {
        let mixture = self.mixture.as_ref();
        let has_biases = self.heads.output_bias || self.mlp.has_bias;
        let mlp_has_bias = mixture.map_or(self.mlp.has_bias, |mixture| mixture.has_biases);
        let is_usual_scale = (f64::from(self.heads.scale).powi(-2) / self.heads.width as f64 - 1.0).abs() < 1e-4;
        let features = [
            (self.rotary.is_scaled, "the scaling of the rotary frequencies"),
            (self.sliding_rotary.is_some(), "another rotary base in the layers with a window"),
            (
                self.latent.is_none() && self.rotary.turning_width() < self.heads.width,
                "the part of each head that turns",
            ),
            (self.latent.is_none() && !is_usual_scale, "the scale of attention's scores"),
            (self.heads.variant != Default::default(), "attention's sinks or its cap"),
            (self.heads.norm == HeadNorm::AllHeads, "one norm over all heads of the queries and of the keys"),
            (self.norms.names.iter().any(|[_, after]| after.is_some()), "the norms after attention and the MLP"),
            (self.norms.adds_one, "norms that multiply by 1 + weight"),
            (self.mlp.activation != Unary::Silu, "the MLP's activation"),
            (mixture.is_some_and(|mixture| !matches!(mixture.gating, Gating::Silu)), "the experts' clamped activation"),
            (
                has_biases && !(self.heads.qkv_bias && self.heads.output_bias && mlp_has_bias),
                "which projections have biases",
            ),
            (self.scales_embedding, "the scale of the embedding"),
            (self.logit_cap.is_some(), "the cap on the logits"),
            (mixture.is_some(), "how the experts' loads are balanced"),
        ];
        ModelDetails {
            max_positions: self.rotary.max_positions,
            norm_epsilon: self.norms.epsilon,
            rotary_base: Some(self.rotary.base),
            has_qkv_bias: self.heads.qkv_bias,
            has_biases,
            attention_dropout: self.heads.dropout,
            residual_dropout: self.residual_dropout,
            routes_by_sigmoid: mixture.is_some_and(|mixture| mixture.is_sigmoid),
            normalises_gates: mixture.is_some_and(|mixture| mixture.normalises),
            gate_scale: mixture.map_or(1.0, |mixture| mixture.scale),
            other_features: features.into_iter().filter(|feature| feature.0).map(|feature| feature.1).collect(),
        }
    }
}
