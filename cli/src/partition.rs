//! `shardwright partition`, and a partition's folder in the place of a model.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};
use shardwright::{Partition, format_bytes};

use crate::planning::Planning;
use crate::run::Sample;
use crate::{Failure, log};

#[derive(Args)]
pub(crate) struct Write {
    /// The folder to write: a new or empty one, or one that holds a partition
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    sample: Sample,
    #[command(flatten)]
    planning: Planning,
}

impl Write {
    /// The JSON and the text.
    pub(crate) fn run(&self) -> Result<(Value, String), Failure> {
        let (model, options) = self.sample.open(&self.planning)?;
        let written = shardwright::partition(&model, &options, &self.output)?;
        let weights = written.files.iter().filter(|(name, _)| name.ends_with(".safetensors")).map(|(_, &bytes)| bytes);
        let (count, largest) = (weights.clone().count(), format_bytes(weights.max().unwrap_or(0)));
        let files =
            if count == 1 { "1 file of weights,".to_owned() } else { format!("{count} files of weights, up to") };
        let run = written.run_tokens.map(|tokens| format!("; `run` takes up to {tokens} tokens")).unwrap_or_default();
        log(&format!("wrote {}: {files} {largest}{run}", self.output.display()));
        if model.is_language_model() && !written.files.contains_key("tokenizer.json") {
            log("note: no tokenizer.json was found, so the partition can `run` but not `generate`");
        }
        Ok((json!(written), written.plan.to_string()))
    }
}

/// The partition that stands where the model would, if one does.
pub(crate) fn named(planning: &Planning) -> Result<Option<Partition>, Failure> {
    let path = Path::new(&planning.model);
    Ok(Partition::is_at(path).then(|| Partition::open(path)).transpose()?)
}

/// For the commands that need the model itself.
pub(crate) fn refuse(model: &str) -> Result<(), Failure> {
    if !Partition::is_at(Path::new(model)) {
        return Ok(());
    }
    Err(Failure::bad_input(format!(
        "{model} is a partition, which only `run` and `generate` take\n  help: name the model that it was made from"
    )))
}
