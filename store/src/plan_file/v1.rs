//! Version 1 of the plan file, as `docs/plans.md` describes it. These types change only with the version.
//!
//! Version 2 has the same keys, and two more ops. Version 3 has them too, and more layouts. Version 4 adds `pipeline`, and
//! version 5 `assumptions` and more ops. Version 6 adds `lora_rank`, and a `gradient` for a frozen weight, which has its ZeRO stage.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::tensors::Encoded;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct File {
    pub(super) format: String,
    pub(super) version: u64,
    pub(super) model: String,
    /// The JSON of a config or of a traced module, where there is no file to open.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) description: Option<String>,
    pub(super) workload: Option<Workload>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) forward: Option<Forward>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) training: Option<Training>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) assumptions: Option<Assumptions>,
    pub(super) phases: Vec<Phase>,
    /// The lines of a cluster file, which has a version of its own.
    pub(super) cluster: Vec<String>,
    pub(super) memory: u64,
    pub(super) param_memory: Option<u64>,
    pub(super) search: Search,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) pipeline: Option<Pipeline>,
    pub(super) stages: Vec<Stage>,
}

/// Each is named after its flag, and is `null` where that was not given.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Assumptions {
    pub(super) weight_dtype: Option<String>,
    pub(super) kv_dtype: Option<String>,
    pub(super) matmul_dtype: Option<String>,
    pub(super) expert_imbalance: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) lora_rank: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pipeline {
    pub(super) stages: usize,
    pub(super) schedule: String,
    /// The position of the node at which each chunk but the first begins, with the layers unfolded.
    pub(super) cuts: Vec<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Workload {
    pub(super) batch: usize,
    pub(super) seq: usize,
    pub(super) max_new_tokens: usize,
    pub(super) dtype: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Forward {
    pub(super) dims: BTreeMap<String, usize>,
    pub(super) dtype: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) static_inputs: BTreeMap<String, Encoded>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Training {
    pub(super) optimizer: String,
    pub(super) accumulation: usize,
    /// What the search was held to, if anything. The nodes say what it chose.
    pub(super) zero: Option<String>,
    pub(super) recompute: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Phase {
    pub(super) name: String,
    pub(super) sizes: Vec<usize>,
    pub(super) repeats: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    pub(super) objective: f64,
    pub(super) lower_bound: f64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) bound_for_one_ep: bool,
    pub(super) timed_out: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) target: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) native_step_seconds: Option<f64>,
    pub(super) recipe: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) hints: Vec<Hint>,
    pub(super) recipes: Vec<Recipe>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a hint needs a `pattern`, and either a `style` or a `mark`")]
pub(super) enum Hint {
    Style { pattern: String, style: String },
    Mark { pattern: String, mark: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Recipe {
    pub(super) name: String,
    pub(super) mesh: String,
    pub(super) fits: bool,
    pub(super) objective: f64,
    pub(super) step_seconds: f64,
    pub(super) peak_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Stage {
    pub(super) first_device: usize,
    pub(super) mesh: String,
    pub(super) blocks: Vec<Block>,
    /// A route for each output.
    pub(super) outputs: Vec<String>,
}

/// Neighbouring nodes. With `layers`, they stand once for each of those, with its number after `prefix`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Block {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) layers: Option<Layers>,
    pub(super) nodes: Vec<Node>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Layers {
    pub(super) prefix: String,
    pub(super) first: usize,
    pub(super) last: usize,
}

/// A route is its layouts and steps in turn: `(None, tp) -> all-gather[tp] -> (None, None)`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    pub(super) path: String,
    pub(super) op: String,
    /// Its shape, with `<=` before a bound.
    pub(super) shape: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) operands: Vec<String>,
    pub(super) result: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) recompute: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) gradient: Option<Gradient>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Gradient {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) operands: Vec<Option<String>>,
    pub(super) result: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) zero: Option<Zero>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) regathers: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Zero {
    pub(super) stage: u8,
    pub(super) gather: String,
}
