//! How a published checkpoint's tensors become the graph's weights.

use shardwright_ir::layer_of;

use super::Transformer;
use super::mixture::Mixture;
use crate::checkpoint::{Named, Regrouping};

/// The modules of a model that also takes images, which are left out.
const FOR_IMAGES: [&str; 2] = ["vision_tower.", "multi_modal_projector."];
/// Where such a model has its text model: as published, and in transformers' own modules.
const TEXT_MODELS: [&str; 2] = ["language_model.", "model.language_model."];

impl Transformer {
    /// The graph's name for a stored tensor, or none if the graph has no use for it.
    ///
    /// Old checkpoints store the rotary frequencies, which transformers also computes afresh. A model that was saved without its
    /// head has no prefix.
    pub(crate) fn weight_name(&self, mut stored: &str) -> Option<String> {
        if self.family.wrapper.is_some() {
            if FOR_IMAGES.iter().any(|module| stored.trim_start_matches("model.").starts_with(module)) {
                return None;
            }
            stored = TEXT_MODELS.iter().find_map(|prefix| stored.strip_prefix(prefix)).unwrap_or(stored);
        }
        let is_spare =
            self.has_spare_layers && layer_of(stored).is_some_and(|(_, layer, _)| layer >= self.layers.len());
        // With no shared experts, transformers still saves their empty weights.
        let has_none_shared = self.mixture.as_ref().is_some_and(|mixture| mixture.shared_inner == 0);
        let is_empty = has_none_shared && stored.contains(".shared_experts.") && self.family.reads("n_shared_experts");
        if is_spare || is_empty || stored.ends_with("rotary_emb.inv_freq") {
            return None;
        }
        let lacks_prefix = ["embed_tokens.", "layers.", "norm."].iter().any(|module| stored.starts_with(module));
        Some(if lacks_prefix { format!("model.{stored}") } else { stored.to_owned() })
    }

    /// The weights that are published in other pieces than the graph has them in.
    pub(crate) fn regroupings(&self) -> impl Iterator<Item = Regrouping> {
        self.layers.iter().enumerate().flat_map(|(index, layer)| {
            let prefix = format!("model.layers.{index}");
            let heads = self.heads;
            let rows = [heads.count, heads.kv_count, heads.kv_count].map(|count| count * heads.width);
            let mut all = Vec::from_iter(self.fused(&format!("{prefix}.self_attn"), &heads.names, &rows));
            match self.mixture.as_ref().filter(|_| layer.is_routed) {
                Some(mixture) => all.extend(self.by_expert(&prefix, mixture)),
                None => all.extend(self.fused(&format!("{prefix}.mlp"), &self.mlp.names, &[self.mlp.inner; 2])),
            }
            all
        })
    }

    /// Projections whose names have one parent, as in `qkv_proj.q`, are published as one weight of that.
    fn fused(&self, module: &str, names: &[&str], rows: &[usize]) -> Option<Regrouping> {
        let (parent, _) = names[0].split_once('.')?;
        let weight = |name: &str, rows: usize| Named::new(format!("{module}.{name}.weight"), &[rows, self.hidden]);
        Some(Regrouping {
            weights: names.iter().zip(rows).map(|(name, &rows)| weight(name, rows)).collect(),
            published: vec![weight(parent, rows.iter().sum())],
        })
    }

    /// Each expert is published with projections of its own, unless they are interleaved.
    fn by_expert(&self, layer: &str, mixture: &Mixture) -> Vec<Regrouping> {
        let Mixture { experts, inner, published_names: [module, gate, up, down], .. } = *mixture;
        if mixture.has_biases {
            return Vec::new();
        }
        let of_all = |weight: &str, projections: &[&str], [rows, columns]: [usize; 2]| {
            let of_one = |expert| {
                let name = move |projection| format!("{layer}.{module}.experts.{expert}.{projection}.weight");
                projections.iter().map(move |projection| Named::new(name(projection), &[rows, columns]))
            };
            Regrouping {
                weights: vec![Named::new(
                    format!("{layer}.mlp.experts.{weight}"),
                    &[experts, projections.len() * rows, columns],
                )],
                published: (0..experts).flat_map(of_one).collect(),
            }
        };
        let router = |module: &str| vec![Named::new(format!("{layer}.{module}.gate.weight"), &[experts, self.hidden])];
        let mut all = vec![
            of_all("gate_up_proj", &[gate, up], [inner, self.hidden]),
            of_all("down_proj", &[down], [self.hidden, inner]),
        ];
        all.extend((module != "mlp").then(|| Regrouping { weights: router("mlp"), published: router(module) }));
        all
    }
}
