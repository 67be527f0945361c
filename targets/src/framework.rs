//! Plans as code for other frameworks. What a framework cannot express is refused, and never approximated.

use std::str::FromStr;

use shardwright_base::Error;
use shardwright_ir::Op;
use shardwright_ir::names;

use crate::torch::Applied;
use crate::{PlanView, jax, torch, transformers};

/// What a plan is exported to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Framework {
    /// A Python module whose `parallelize` makes stock PyTorch calls.
    #[strum(to_string = "torch", serialize = "pytorch")]
    Torch,
    /// A transformers `tp_plan`, as JSON.
    Transformers,
    /// A Python module with a JAX mesh and `PartitionSpec` rules.
    Jax,
    /// The flags of Megatron-LM's `pretrain_gpt.py`.
    #[strum(to_string = "megatron", serialize = "megatron-lm")]
    Megatron,
    /// A Python module with a torchtitan recipe.
    Torchtitan,
    /// A shell script that starts vLLM.
    Vllm,
    /// A shell script that starts SGLang.
    Sglang,
}

impl FromStr for Framework {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        names::find(text)
            .ok_or_else(|| Error::bad(format!("cannot export to `{text}`")).help(names::use_one_of::<Self>()))
    }
}

/// The plan as the text of a file for another framework, or the reason that it cannot be expressed there.
pub fn export(planned: &PlanView<'_>, to: Framework) -> Result<String, Error> {
    if matches!(to, Framework::Megatron | Framework::Torchtitan) {
        let cause =
            format!("the plan is for the target {}, and {to} has other limits, memory and rates", planned.target);
        return Err(Error::bad(cause).help(format!("plan again with --train --target {to}")));
    }
    if matches!(to, Framework::Vllm | Framework::Sglang) {
        let cause = format!("the plan is for one batch, and {to} serves a stream of requests");
        return Err(Error::bad(cause).help(format!("make a deployment with `shardwright size --target {to}`")));
    }
    planned.check_has_one_stage()?;
    let graph = planned.graph;
    if to != Framework::Torch && graph.values().any(|value| matches!(graph.node(value).op(), Op::Experts(_))) {
        let cause = format!("{} has experts, which the export to {to} does not know", planned.model);
        return Err(Error::bad(cause).help("take the degrees from the report, or from `degrees` under --json"));
    }
    match to {
        Framework::Torch => Ok(torch::module(&Applied::new(planned.clone())?)),
        Framework::Transformers => transformers::tp_plan(planned),
        _ => jax::module(planned),
    }
}
