//! The two kernels in which a server differs from the cluster's formulas: paged attention, and its own all-reduce.

use shardwright_comm::{Cluster, Kernel, Span};
use shardwright_ir::{Collective, DType};

use super::NARROW;
use crate::Rates;

/// A prompt's attention works on whole tiles, so each query pays for about this many keys beyond those that it sees.
const MASKED_KEYS: f64 = 128.0;
/// An engine's own all-reduce serves at most so many ranks.
const MOST_RANKS: usize = 8;

/// The attention of one layer on one rank.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Whether the values are a part of the keys, as when latent attention decodes.
    pub is_latent: bool,
    pub is_in_fp8: bool,
}

impl Attention {
    /// The bytes that the cache has for a token.
    pub(super) fn cached_bytes(&self) -> f64 {
        let width = self.key_width + if self.is_latent { 0 } else { self.value_width };
        (self.kv_heads * width) as f64 * if self.is_in_fp8 { 1.0 } else { NARROW }
    }

    /// One new token of each of so many sequences, which sees so many keys.
    pub fn decode_seconds(&self, cluster: &Cluster, rates: &Rates, sequences: f64, keys: f64) -> f64 {
        let bytes = sequences * keys * self.cached_bytes() / rates.cache_rate;
        self.seconds(cluster, rates, sequences * keys, bytes)
    }

    /// So many tokens of prompts, which see so many keys on average.
    pub fn prefill_seconds(&self, cluster: &Cluster, rates: &Rates, tokens: f64, keys: f64) -> f64 {
        let elements = (self.heads + self.kv_heads) * (self.key_width + self.value_width);
        // The rotation and the writing of the cache are passes of their own.
        let passes = Kernel::new(DType::Bf16, 0.0, NARROW * tokens * elements as f64);
        self.seconds(cluster, rates, tokens * (keys + MASKED_KEYS), 0.0) + cluster.kernel_seconds(&passes)
    }

    /// `pairs` counts each query with each key that it works on.
    fn seconds(&self, cluster: &Cluster, rates: &Rates, pairs: f64, bytes: f64) -> f64 {
        let mut flops = 2.0 * pairs * (self.heads * (self.key_width + self.value_width)) as f64;
        if self.is_in_fp8 && cluster.has_fp8() {
            flops /= rates.fp8_attention;
        }
        if self.is_latent {
            flops /= rates.latent_attention;
        }
        let mut kernel = Kernel::new(DType::Bf16, flops, bytes);
        kernel.matrix_units = true;
        let launch = cluster.kernel_seconds(&Kernel::new(DType::Bf16, 0.0, 0.0));
        cluster.kernel_seconds(&kernel) + rates.attention_launches * launch
    }
}

/// The faster of NCCL's all-reduce and the engine's own, which reads its peers' memory over NVLink.
pub fn all_reduce_seconds(cluster: &Cluster, rates: &Rates, bytes: f64, span: Span) -> f64 {
    let with_nccl = cluster.collective_seconds(Collective::AllReduce, bytes as u64, span);
    if !cluster.has_nvlink() || span.nodes() > 1 || span.ranks() > MOST_RANKS {
        return with_nccl;
    }
    let load = 2.0 * (1.0 - 1.0 / span.ranks() as f64);
    let steady = load * bytes / (cluster.link_bandwidth() * rates.all_reduce_efficiency);
    with_nccl.min(rates.all_reduce_us / 1e6 + steady)
}
