//! What the fullest GPU of a replica holds. An engine gives the cache all that is left, so memory bounds the batch.

use shardwright_frameworks::projections::{self, Projection};
use shardwright_ir::{LayerKind, Stored};

use super::{NARROW, Pricer};
use crate::Role;

/// The cache is dealt out in blocks of so many tokens.
const BLOCK_TOKENS: usize = 16;

/// The bytes of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// What the engine takes.
    pub budget: u64,
    pub weights: u64,
    /// Activations, CUDA graphs and the libraries' buffers.
    pub reserve: u64,
    /// The cache of one request, at its longest.
    pub sequence: u64,
}

impl Memory {
    /// What is left for the cache.
    pub fn cache(&self) -> u64 {
        self.budget.saturating_sub(self.weights.saturating_add(self.reserve))
    }

    /// The requests that one `dp` group has room for.
    pub fn sequences(&self) -> usize {
        (self.cache() / self.sequence.max(1)) as usize
    }

    /// The least budget that serves one request.
    pub fn least_budget(&self) -> u64 {
        self.weights.saturating_add(self.reserve).saturating_add(self.sequence)
    }
}

impl Pricer<'_> {
    pub(super) fn count_memory(&self) -> Memory {
        let service = self.service;
        let model = &service.model;
        let table = (model.vocabulary.div_ceil(self.replica.tp) * model.hidden) as f64;
        let has_both_tables = self.replica.pp == 1 && !model.is_tied;
        let tables = NARROW * table + if has_both_tables { service.stored.head.bytes * table } else { 0.0 };
        let tokens = if self.role == Role::Prefill { service.input_len } else { service.total_len() };
        Memory {
            budget: service.memory.unwrap_or_else(|| self.server.budget(&service.cluster)),
            weights: (tables + self.of_a_stage(|kind| self.weight_bytes(kind))) as u64,
            reserve: self.server.reserve(self),
            sequence: self.cache_bytes(tokens) as u64,
        }
    }

    /// The cache of so many tokens of one sequence, on one GPU.
    pub(super) fn cache_bytes(&self, tokens: usize) -> f64 {
        let of_a_token = self.cached_attention().cached_bytes();
        self.of_a_stage(|kind| {
            // A window starts anywhere in a block.
            let window = kind.window.filter(|_| self.server.caches_only_windows());
            let kept = window.map_or(tokens, |window| tokens.min(window.saturating_add(BLOCK_TOKENS)));
            kept.next_multiple_of(BLOCK_TOKENS) as f64 * of_a_token
        })
    }

    /// The activations of a step that uses its whole budget of tokens: the widest MLP's, beside some copies of the hidden state.
    pub(crate) fn activation_bytes(&self) -> f64 {
        let model = &self.service.model;
        let dense_inner = if model.layers.iter().all(|layer| layer.is_routed) { 0 } else { model.inner };
        let dense = 3 * dense_inner / self.replica.tp;
        let routed = model.experts().map_or(0, |mixture| {
            let slots = (self.replica.dp * mixture.top).div_ceil(self.replica.ep);
            slots * (model.hidden + 3 * self.expert_inner(mixture.inner)) + self.replica.dp * model.hidden
        });
        NARROW * self.token_budget as f64 * (4 * model.hidden + dense.max(routed)) as f64
    }

    /// The largest sum over the layers of one stage.
    fn of_a_stage(&self, of_a_layer: impl Fn(LayerKind) -> f64) -> f64 {
        let values: Vec<f64> = self.service.model.layers.iter().map(|&kind| of_a_layer(kind)).collect();
        values.windows(self.stage_layers()).map(|stage| stage.iter().sum()).fold(0.0, f64::max)
    }

    fn weight_bytes(&self, kind: LayerKind) -> f64 {
        let model = &self.service.model;
        let stored = self.service.stored;
        let bytes = |stored: Stored, projections: &[Projection]| {
            stored.bytes * projections.iter().map(|projection| projection.elements(self.replica.tp)).sum::<f64>()
        };
        let mlp = |inner: usize| bytes(stored.mlp, &projections::of_mlp(model, inner));
        let rest = match model.mixture.filter(|_| kind.is_routed) {
            Some(mixture) => {
                let held = mixture.experts.div_ceil(self.replica.ep) as f64;
                let expert = 3.0 * self.expert_inner(mixture.inner) as f64 * model.hidden as f64;
                let router = NARROW * (mixture.experts * model.hidden) as f64;
                held * expert * stored.experts.bytes + router + mlp(mixture.shared_inner)
            }
            None => mlp(model.inner),
        };
        bytes(stored.attention, &self.attention) + rest
    }
}
