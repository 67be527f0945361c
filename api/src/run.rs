//! The `run` workflow: tensors in, tensors out.

use std::time::Instant;

use serde::Serialize;
use shardwright_exec::Session;
use shardwright_ir::{Tensor, Weights};
use shardwright_models::Model;
use shardwright_passes::Program;
use shardwright_planner::inputs::token_ids;
use shardwright_planner::{self as planner, Dims};
use shardwright_report::report;

use crate::inputs::{conform, is_language};
use crate::job::start;
use crate::plan::{common_plan, plan_forward};
use crate::{Error, Options, Planned, Report, Tensors};

/// The result of [`run`]. Without its outputs, it serialises as the `--json` of `shardwright run`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ran {
    /// The whole outputs.
    #[serde(skip)]
    pub outputs: Tensors,
    /// The measured seconds of the forward pass, without planning and loading.
    pub seconds: f64,
    /// The plan that ran.
    pub plan: Report,
}

/// Plans for the inputs' shapes, loads the model, and makes one forward pass.
///
/// An ONNX file's tensors keep their names. A ResNet takes `input`, and a language model `input_ids`; both give
/// `logits`, which for a language model are `[batch, tokens, vocabulary]`.
///
/// ```no_run
/// use std::path::Path;
/// use shardwright::{Model, Options, Progress, load_tensors, save_tensors};
///
/// let model = Model::open("model.onnx", Progress::default())?;
/// let ran = shardwright::run(&model, &Options::default(), &load_tensors(Path::new("in.safetensors"))?)?;
/// save_tensors(&ran.outputs, Path::new("out.safetensors"))?;
/// # Ok::<(), shardwright::Error>(())
/// ```
pub fn run(model: &Model, options: &Options, inputs: &Tensors) -> Result<Ran, Error> {
    options.check_infers("run")?;
    options.check_runs_here()?;
    if !model.has_files() {
        let cause = format!("{} has no weights to run with", model.name());
        return Err(Error::bad(cause).help("give a Hub name or a model's folder; `plan` and `verify` need no weights"));
    }
    // These fail before any weight is fetched.
    Dims::bind(model, &options.sizes(), Some(inputs))?;
    model.is_language_model().then(|| token_ids(inputs, model.vocabulary())).transpose()?;
    let checkpoint = model.checkpoint()?;
    let search = || plan_forward(model, options, Some(inputs), Some(&checkpoint));
    run_once(&common_plan(model, options, Some(&checkpoint), search)?, &checkpoint, inputs)
}

pub(crate) fn run_once(planned: &planner::Planned, weights: &dyn Weights, inputs: &Tensors) -> Result<Ran, Error> {
    let mut runner = Runner::running(planned, &planned.program, weights)?;
    let start = Instant::now();
    let outputs = runner.run(inputs)?;
    Ok(Ran { outputs, seconds: start.elapsed().as_secs_f64(), plan: report(planned)? })
}

/// A planned forward pass with its ranks running, for any number of inputs in turn.
#[derive(Debug)]
pub struct Runner {
    session: Session,
    planned: planner::Planned,
}

impl Runner {
    /// Starts the ranks of a plan for a plain network or for a graph of your own, with
    /// [`Model::checkpoint`](crate::Model::checkpoint) or other weights.
    pub fn new(planned: &Planned, weights: &dyn Weights) -> Result<Self, Error> {
        Self::running(&planned.0, planned.program(), weights)
    }

    pub(crate) fn running(planned: &planner::Planned, program: &Program, weights: &dyn Weights) -> Result<Self, Error> {
        if planned.task.workload.generates_or_trains() {
            return Err(Error::bad("the plan generates or trains, and is not for one forward pass")
                .help("use a `Generator` or a `Trainer`, or call `run`"));
        }
        Ok(Self { session: start(program, weights)?, planned: planned.clone() })
    }

    /// Makes one forward pass. An input of another element type is converted if that changes none of its elements.
    pub fn run(&mut self, inputs: &Tensors) -> Result<Tensors, Error> {
        let conformed = conform(&self.planned, inputs)?;
        let fed: Vec<(&str, &Tensor)> = conformed.iter().map(|(name, tensor)| (*name, &**tensor)).collect();
        let rows = inputs.values().next().filter(|_| is_language(&self.planned)).map(|ids| ids.shape()[0]);
        let kept = |tensor: &Tensor| match (rows, tensor.shape()) {
            // The other rows only filled the batch.
            (Some(rows), &[batch, tokens, vocabulary]) if rows < batch => {
                let bytes = &tensor.bytes()[..tensor.bytes().len() / batch * rows];
                Tensor::from_bytes(tensor.dtype(), &[rows, tokens, vocabulary], bytes)
            }
            _ => Ok(tensor.clone()),
        };
        let named = self.planned.graph.outputs().iter().zip(self.session.run(&fed)?);
        named.map(|(output, tensor)| Ok((output.name.clone(), kept(tensor)?))).collect()
    }
}
