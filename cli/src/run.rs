//! `shardwright run`, and the real inputs that other commands may plan for.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use shardwright::{Model, Options, format_seconds, load_tensors, save_tensors};

use crate::commands::open;
use crate::job::is_first;
use crate::planning::Planning;
use crate::{Failure, log};

#[derive(Args)]
pub(crate) struct Sample {
    /// A safetensors file of real inputs, whose shapes give the dynamic dims
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
}

impl Sample {
    pub(crate) fn open(&self, planning: &Planning) -> Result<(Model, Options), Failure> {
        let inputs = self.input.as_deref().map(load_tensors).transpose()?;
        let (model, mut options) = open(planning)?;
        options.inputs = inputs;
        Ok((model, options))
    }
}

#[derive(Args)]
pub(crate) struct Run {
    /// A safetensors file with the inputs: an ONNX file's own names, or else `input` or `input_ids`
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// The safetensors file to write the outputs to
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    planning: Planning,
}

impl Run {
    /// The JSON and the text.
    pub(crate) fn run(&self) -> Result<(Value, String), Failure> {
        let inputs = load_tensors(&self.input)?;
        is_first().then(|| self.check_output()).transpose()?;
        let ran = match crate::partition::named(&self.planning)? {
            Some(partition) => partition.run(&self.planning.options()?, &inputs)?,
            None => {
                let (model, options) = open(&self.planning)?;
                shardwright::run(&model, &options, &inputs)?
            }
        };
        is_first().then(|| save_tensors(&ran.outputs, &self.output)).transpose()?;
        let (seconds, plan) = (format_seconds(ran.seconds), &ran.plan);
        log(&format!("wrote {} after {seconds} on {}", self.output.display(), plan.cluster));

        let (mut value, mut lines) = (json!(ran), Vec::new());
        for (name, tensor) in &ran.outputs {
            value["outputs"][name] = json!({ "dtype": tensor.dtype().to_string(), "shape": tensor.shape() });
            lines.push(format!("{name}: {}{:?}", tensor.dtype(), tensor.shape()));
        }
        Ok((value, lines.join("\n")))
    }

    /// Refuses a mistake that would destroy what the run reads, or that would show only once it is over.
    fn check_output(&self) -> Result<(), Failure> {
        let refuse = |why: &str| {
            let shown = self.output.display();
            Err(Failure::bad_input(format!("cannot write {shown}: {why}\n  help: give --output another file")))
        };
        let folder = std::path::absolute(&self.output).ok().and_then(|path| path.parent()?.canonicalize().ok());
        if self.output.is_dir() || folder.is_none() {
            return refuse(if folder.is_none() { "its folder does not exist" } else { "it is a folder" });
        }
        let Ok(existing) = self.output.canonicalize() else { return Ok(()) };
        let model = PathBuf::from(&self.planning.model).canonicalize().ok();
        let name = self.output.file_name().unwrap_or_default().to_string_lossy();
        let is_weights =
            model == folder && (name.starts_with("model") || name.starts_with("rank-") || name.ends_with(".json"));
        if self.input.canonicalize().is_ok_and(|input| input == existing) {
            return refuse("it is the input");
        }
        if is_weights || model.as_ref() == Some(&existing) {
            return refuse("it is a part of the model");
        }
        // An ONNX file's external data may have any name. Only an earlier output is safe to replace.
        let mut start = Vec::new();
        let read =
            existing.is_file().then(|| File::open(&existing).and_then(|file| file.take(10).read_to_end(&mut start)));
        let is_output = matches!(start[..], [] | [_, _, _, _, 0, 0, 0, 0, b'{', b'"' | b'}']);
        if read.is_some() && !is_output { refuse("it exists, and is no safetensors file") } else { Ok(()) }
    }
}
