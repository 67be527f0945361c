//! What the tests of models share.
#![allow(dead_code, reason = "each test file uses a part")]

use serde_json::Value;
use shardwright::{Cluster, Model, Options, Progress};

pub(crate) fn open(spec: &str) -> Model {
    Model::open(spec, Progress::default()).unwrap()
}

/// The folder of a tiny seeded model.
pub(crate) fn fixture(name: &str) -> String {
    format!("{}/../models/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Options for CPU ranks that do not depend on this machine: a count, whose mesh is searched, or a mesh.
pub(crate) fn on_cpus(ranks: &str, [batch, seq, new_tokens]: [usize; 3]) -> Options {
    let mut options = Options::default();
    options.mesh = ranks.parse().ok();
    let count = options.mesh.as_ref().map_or_else(|| ranks.parse().unwrap(), |mesh| mesh.ranks());
    options.cluster = Some(Cluster::cpu(count, 4 << 30).unwrap());
    (options.batch, options.seq, options.max_new_tokens) = (Some(batch), Some(seq), Some(new_tokens));
    options
}

pub(crate) fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

pub(crate) fn likeliest(logits: &[f32]) -> u32 {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32
}
