//! The rows of attention and of the engines' own all-reduce, which fix those constants apart from any run of a server.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use shardwright_comm::Cluster;
use shardwright_serving::{Attention, Rates, all_reduce_seconds};

use crate::rows::{read, system};

pub(super) struct Row {
    cluster: Cluster,
    call: Call,
    pub(super) seconds: f64,
}

enum Call {
    Decode { attention: Attention, sequences: f64, keys: f64 },
    Prefill { attention: Attention, tokens: f64, keys: f64 },
    AllReduce { ranks: usize, bytes: f64 },
}

#[derive(Deserialize)]
struct AttentionRecord {
    gpu: String,
    kind: String,
    phase: String,
    kv_dtype: String,
    heads: usize,
    kv_heads: usize,
    qk_dim: usize,
    v_dim: usize,
    batch: f64,
    q_len: f64,
    kv_len: f64,
    time_us: f64,
}

#[derive(Deserialize)]
struct AllReduceRecord {
    gpu: String,
    ranks: usize,
    bytes: f64,
    time_us: f64,
}

impl Row {
    fn new(gpu: &str, call: Call, time_us: f64) -> Result<Self> {
        Ok(Self { cluster: Cluster::preset(system(gpu)?.preset)?.with_tuned_attention(), call, seconds: time_us / 1e6 })
    }

    pub(super) fn predicted(&self, rates: &Rates) -> f64 {
        let cluster = &self.cluster;
        match self.call {
            Call::Decode { attention, sequences, keys } => attention.decode_seconds(cluster, rates, sequences, keys),
            Call::Prefill { attention, tokens, keys } => attention.prefill_seconds(cluster, rates, tokens, keys),
            Call::AllReduce { ranks, bytes } => all_reduce_seconds(cluster, rates, bytes, cluster.span(0..ranks)),
        }
    }
}

pub(super) fn attention(folder: &Path) -> Result<Vec<Row>> {
    read(&folder.join("attention.csv"), |record: AttentionRecord| {
        let decodes = record.phase == "decode";
        let attention = Attention {
            heads: record.heads,
            kv_heads: record.kv_heads,
            key_width: record.qk_dim,
            value_width: record.v_dim,
            is_latent: decodes && record.kind == "mla",
            is_in_fp8: record.kv_dtype == "fp8",
        };
        let call = if decodes {
            Call::Decode { attention, sequences: record.batch, keys: record.kv_len }
        } else {
            Call::Prefill { attention, tokens: record.batch * record.q_len, keys: (record.q_len + 1.0) / 2.0 }
        };
        Row::new(&record.gpu, call, record.time_us)
    })
}

pub(super) fn all_reduces(folder: &Path) -> Result<Vec<Row>> {
    read(&folder.join("custom_allreduce.csv"), |AllReduceRecord { gpu, ranks, bytes, time_us }| {
        Row::new(&gpu, Call::AllReduce { ranks, bytes }, time_us)
    })
}
