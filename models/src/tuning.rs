//! Which weights training leaves as they are, and which projections have a LoRA adapter.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::json::Fields;

/// The key under which the Python package adds a module's own tuning to its config.
const KEY: &str = "shardwright_tuning";
pub(crate) const MAX_LORA_RANK: usize = 1 << 12;
/// peft's modules in place of a projection.
pub(crate) const BASE: &str = "base_layer";
pub(crate) const DOWN: &str = "lora_A.default";
pub(crate) const UP: &str = "lora_B.default";

/// What a PyTorch module says of itself. The default trains every weight.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tuning {
    frozen: BTreeSet<String>,
    /// The rank of each projection that has an adapter.
    adapters: BTreeMap<String, usize>,
}

impl Tuning {
    pub(crate) fn of_config(config: &Fields) -> Result<Self> {
        let stated = config.object(KEY)?.unwrap_or_default();
        let frozen = stated.texts("frozen")?.unwrap_or_default().into_iter().map(str::to_owned).collect();
        let ranks = stated.object("adapters")?.unwrap_or_default();
        let mut adapters = BTreeMap::new();
        for (module, _) in ranks.iter() {
            adapters.extend(ranks.count(module, 1, MAX_LORA_RANK)?.map(|rank| (module.to_owned(), rank)));
        }
        Ok(Self { frozen, adapters })
    }

    /// With `lora_rank`, every projection but the head has an adapter, as under peft's `all-linear`.
    pub(crate) fn rank_of(&self, module: &str, lora_rank: Option<usize>) -> Option<usize> {
        self.adapters.get(module).copied().or(lora_rank.filter(|_| module != "lm_head"))
    }

    /// With `lora_rank`, all but the adapters are. `module` is the one that holds the weight in transformers.
    pub(crate) fn is_frozen(&self, module: &str, weight: &str, lora_rank: Option<usize>) -> bool {
        let is_adapter = module.ends_with(DOWN) || module.ends_with(UP);
        let name = if module.is_empty() { weight.to_owned() } else { format!("{module}.{weight}") };
        (lora_rank.is_some() && !is_adapter) || self.frozen.contains(&name)
    }
}
