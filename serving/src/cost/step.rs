//! One step of the scheduler: a token for each running sequence, and some tokens of prompts, through all layers.

use shardwright_comm::{Kernel, KernelKinds, Span};
use shardwright_frameworks::projections::{self, Projection};
use shardwright_ir::{Collective, LayerKind, MixtureSizes, Precision, Stored};

use super::{Attention, NARROW, Pricer, all_reduce_seconds, power};
use crate::Role;

/// Tensor cores work on tiles of 64 rows, so a matmul pays for half as many more on average.
const PADDED_ROWS: f64 = 32.0;

/// The work of a step on the fullest `dp` group.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    /// The sequences that get one token each, and the mean length of their caches.
    pub decodes: f64,
    pub context: f64,
    /// The tokens of prompts. Each prompt has the service's length.
    pub prompt_tokens: f64,
    /// The tokens of the other groups, which the experts see too.
    pub other_tokens: f64,
}

impl Batch {
    fn tokens(&self) -> f64 {
        self.decodes + self.prompt_tokens
    }
}

impl Pricer<'_> {
    /// The seconds in which a batch passes all stages.
    pub fn step_seconds(&self, batch: &Batch) -> f64 {
        let model = &self.service.model;
        let rates = &self.rates;
        let layers: f64 = self.kinds.iter().map(|&(kind, count)| count as f64 * self.layer(kind, batch)).sum();
        // The stage with the most layers sets the pace of all.
        let unevenness = (self.stage_layers() * self.replica.pp) as f64 / model.layers.len() as f64;
        let stream_bytes = NARROW * batch.tokens() * model.hidden as f64;
        let transfer = self.collective(Collective::Permute, stream_bytes / self.replica.tp as f64, self.transfer_span);

        let sampled = batch.decodes + batch.prompt_tokens / self.service.input_len as f64;
        let vocabulary = model.vocabulary.div_ceil(self.replica.tp);
        let head = self.matmul(self.service.stored.head, sampled, [model.hidden, vocabulary]);
        let logit_bytes = NARROW * sampled * model.vocabulary as f64;
        let logits = self.collective(Collective::AllGather, logit_bytes, self.tensor_span);

        let overhead_us = rates.step_us + rates.layer_us * model.layers.len() as f64 + rates.sequence_us * sampled;
        unevenness * layers + (self.replica.pp - 1) as f64 * transfer + head + logits + rates.scale * overhead_us / 1e6
    }

    fn layer(&self, kind: LayerKind, batch: &Batch) -> f64 {
        let model = &self.service.model;
        let tokens = batch.tokens();
        let stream_bytes = NARROW * tokens * model.hidden as f64;
        let all_reduce = all_reduce_seconds(&self.service.cluster, &self.rates, stream_bytes, self.tensor_span);
        let attention = self.project(self.service.stored.attention, tokens, &self.attention)
            + self.attend(kind.window, batch)
            + all_reduce;
        let mlp = match model.mixture.filter(|_| kind.is_routed) {
            Some(mixture) => {
                let exchange = if self.replica.dp > 1 { self.dispatch(mixture, batch) } else { all_reduce };
                self.mlp(mixture.shared_inner, tokens) + self.experts(mixture, tokens + batch.other_tokens) + exchange
            }
            None => self.mlp(model.inner, tokens) + all_reduce,
        };
        attention + mlp + self.traffic(self.rates.hidden_passes * stream_bytes)
    }

    /// Attention as it reads the cache. Latent attention then has one wide head of keys, of which each rank has a copy.
    pub(super) fn cached_attention(&self) -> Attention {
        let model = &self.service.model;
        let plain = Attention {
            heads: model.heads / self.replica.tp,
            kv_heads: self.kv_heads(),
            key_width: model.head_width,
            value_width: model.head_width,
            is_latent: false,
            is_in_fp8: self.service.stored.has_fp8_cache,
        };
        model.latent.map_or(plain, |latent| Attention {
            kv_heads: 1,
            key_width: latent.rank + latent.rotary_width,
            value_width: latent.rank,
            is_latent: true,
            ..plain
        })
    }

    fn attend(&self, window: Option<usize>, batch: &Batch) -> f64 {
        let cluster = &self.service.cluster;
        let cached = self.cached_attention();
        let mut seconds = 0.0;
        if batch.decodes > 0.0 {
            let keys = window.map_or(batch.context, |window| batch.context.min(window as f64));
            seconds += cached.decode_seconds(cluster, &self.rates, batch.decodes, keys);
        }
        if batch.prompt_tokens > 0.0 {
            // A prompt's latents are expanded to ordinary heads.
            let expanded = self.service.model.latent.map_or(cached, |latent| Attention {
                kv_heads: cached.heads,
                key_width: latent.plain_width + latent.rotary_width,
                value_width: latent.value_width,
                is_latent: false,
                ..cached
            });
            let keys = projections::mean_keys(self.service.input_len, window);
            seconds += expanded.prefill_seconds(cluster, &self.rates, batch.prompt_tokens, keys);
        }
        seconds
    }

    fn mlp(&self, inner: usize, tokens: f64) -> f64 {
        if inner == 0 {
            return 0.0;
        }
        let [up, down] = projections::of_mlp(&self.service.model, inner);
        let activated = (up.outputs + down.inputs) as f64 / self.replica.tp as f64;
        self.project(self.service.stored.mlp, tokens, &[up, down]) + self.traffic(NARROW * tokens * activated)
    }

    /// The grouped matmuls of the fullest rank, which read only the experts that some token chose.
    fn experts(&self, mixture: MixtureSizes, tokens: f64) -> f64 {
        let ep = self.replica.ep;
        let held = mixture.experts.div_ceil(ep) as f64;
        let chance = mixture.top as f64 / mixture.experts as f64;
        let imbalance = self.service.imbalance.min(ep as f64);
        let independent_tokens = 1.0 + (tokens - 1.0).max(0.0) * self.rates.independent_routing;
        let mean_touched = held * (1.0 - power(1.0 - chance, independent_tokens));
        // The fullest of several ranks has about one standard deviation more than their mean.
        let deviation = (mean_touched * (1.0 - mean_touched / held) * (1.0 - 1.0 / ep as f64)).sqrt();
        let touched = (mean_touched + deviation).clamp(1.0, held);
        let rows = (imbalance * tokens * chance * held).max(touched);

        let hidden = self.service.model.hidden as f64;
        let inner = self.expert_inner(mixture.inner) as f64;
        let stored = self.service.stored.experts;
        let elements = 3.0 * inner * hidden;
        let flops = 2.0 * (rows + PADDED_ROWS * touched) * elements;
        // A row is gathered, and its result is written and then read. So are its two projections, and its activation.
        let routed_bytes = NARROW * rows * (3.0 * hidden + 6.0 * inner);
        self.product(stored, flops, touched * elements * stored.bytes, routed_bytes)
    }

    /// Tokens go from their `dp` groups to the experts, and the results come back.
    fn dispatch(&self, mixture: MixtureSizes, batch: &Batch) -> f64 {
        let token_bytes = NARROW * self.service.model.hidden as f64;
        if !self.uses_deep_ep() {
            let bytes = token_bytes * (batch.tokens() + batch.other_tokens);
            return self.collective(Collective::AllGather, bytes, self.stage_span)
                + self.collective(Collective::ReduceScatter, bytes, self.stage_span);
        }
        // Its kernels for prompts send a token to each node once. Those for decoding send it to each expert.
        let sends_to_nodes = batch.prompt_tokens > 0.0 && self.role != Role::Decode && self.stage_span.nodes() > 1;
        let copies = if sends_to_nodes { mixture.top.min(self.stage_span.nodes()) } else { mixture.top };
        let bytes = token_bytes * copies as f64 * batch.tokens() / self.replica.tp as f64;
        let outward = if self.multiplies_in_fp8(self.service.stored.experts) { bytes / NARROW } else { bytes };
        self.collective(Collective::AllToAll, outward, self.stage_span)
            + self.collective(Collective::AllToAll, bytes, self.stage_span)
            + self.collective(Collective::AllGather, token_bytes * batch.tokens(), self.tensor_span)
    }

    fn project(&self, stored: Stored, tokens: f64, projections: &[Projection]) -> f64 {
        projections.iter().map(|projection| self.matmul(stored, tokens, projection.shard(self.replica.tp))).sum()
    }

    fn matmul(&self, stored: Stored, rows: f64, [inputs, outputs]: [usize; 2]) -> f64 {
        let elements = inputs as f64 * outputs as f64;
        let bytes = elements * stored.bytes + NARROW * rows * (inputs + outputs) as f64;
        self.product(stored, 2.0 * (rows + PADDED_ROWS) * elements, bytes, 0.0)
    }

    fn multiplies_in_fp8(&self, stored: Stored) -> bool {
        self.service.cluster.has_fp8() && stored.quantization.is_some_and(|format| format.multiplies_in_fp8)
    }

    fn product(&self, stored: Stored, flops: f64, bytes: f64, routed_bytes: f64) -> f64 {
        let cluster = &self.service.cluster;
        let is_nvfp4 = stored.quantization.is_some_and(|format| format.precision == Precision::Nvfp4);
        let narrow_speedup = if self.multiplies_in_fp8(stored) {
            Some(self.rates.fp8_speedup)
        } else {
            (is_nvfp4 && cluster.has_fp4()).then_some(self.rates.fp4_speedup)
        };
        let mut kernel = Kernel::new(self.service.dtype, flops / self.rates.sustained, bytes + routed_bytes);
        // The padding is in the FLOPs already, so that a step's time has no jumps.
        kernel.matmul = Some([0; 4]);
        kernel.routed_bytes = routed_bytes;
        kernel.fp8 = narrow_speedup.and(stored.quantization);
        let kinds = KernelKinds { fp8_speedup: narrow_speedup.unwrap_or(1.0), ..KernelKinds::fitted() };
        cluster.kernel_seconds_under(&kernel, &kinds)
    }

    fn traffic(&self, bytes: f64) -> f64 {
        self.service.cluster.kernel_seconds(&Kernel::new(self.service.dtype, 0.0, bytes))
    }

    pub(super) fn collective(&self, kind: Collective, bytes: f64, span: Span) -> f64 {
        self.service.cluster.collective_seconds(kind, bytes as u64, span)
    }
}
