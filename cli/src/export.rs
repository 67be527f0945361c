//! `shardwright export`.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use shardwright::{AnyPlan, Deployment, Framework, write_whole};

use crate::{Failure, log, progress};

#[derive(Args)]
pub(crate) struct Export {
    /// A file from `shardwright plan -o` or `size -o`. For transformers plan with --target torch, and for any other but jax with its
    /// own target
    plan: PathBuf,
    /// A function of PyTorch calls, a tp_plan as JSON, a mesh with PartitionSpec rules, flags, a recipe, or a script
    #[arg(long, value_name = "torch|transformers|jax|megatron|torchtitan|vllm|sglang")]
    to: Framework,
    /// Write it here, rather than print it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Where the plan's model is now, if it has moved
    #[arg(long)]
    model: Option<String>,
}

impl Export {
    /// The JSON, and the text unless it went to a file.
    pub(crate) fn run(&self) -> Result<(Value, String), Failure> {
        let model = self.model.as_deref();
        let text = if Deployment::is_in(&self.plan) {
            Deployment::open(&self.plan, model, progress::downloads())?.export(self.to)?
        } else {
            AnyPlan::open(&self.plan, model, progress::downloads())?.export(self.to)?
        };
        let value = json!({ "to": self.to.to_string(), "text": text });
        let Some(path) = &self.output else { return Ok((value, text)) };
        if path.canonicalize().is_ok_and(|path| self.plan.canonicalize().is_ok_and(|plan| plan == path)) {
            return Err(Failure::bad_input("-o would overwrite the plan\n  help: name a new file"));
        }
        write_whole(path, &text)?;
        log(&format!("wrote {}", path.display()));
        Ok((value, String::new()))
    }
}
