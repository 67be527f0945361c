//! Plans for Megatron and torchtitan: a request as a job and its choices, and what the search of those comes to.

mod advice;
mod choices;
mod recipes;

use std::sync::Arc;

use shardwright_base::{Error, ensure};
use shardwright_frameworks::{Engine, Job, Outcome, Priced, Pricer, search};
use shardwright_ir::{DType, Precision};
use shardwright_models::Model;
use shardwright_targets::{Framework, Target};

use crate::{Campaign, RecipeReport, Request, TrainingSizes, targeted};

/// A setup of a framework that fits its budget. `shardwright::FrameworkPlan` wraps it.
#[derive(Clone)]
pub struct FrameworkPlan {
    /// The model's name.
    pub name: String,
    /// The text that the model was made from, if it cannot be opened by its name.
    pub description: Option<Arc<str>>,
    /// The number of its weights' elements.
    pub parameters: u64,
    /// The framework.
    pub target: Target,
    /// The same, as what prices and exports a setup.
    pub engine: &'static dyn Engine,
    /// The step.
    pub job: Job,
    /// Bytes for everything on a rank.
    pub budget: u64,
    /// The setup, with its time and its memory.
    pub priced: Priced,
    /// The step of the fastest setup that fits.
    pub lower_bound: f64,
    /// What the usual hand-written setups would cost.
    pub recipes: Vec<RecipeReport>,
    /// The run whose days and cost its report gives.
    pub campaign: Campaign,
}

impl FrameworkPlan {
    /// The elements of a model's weights. It fails if the model cannot train on sequences of this length.
    pub fn count_parameters(model: &Model, seq: usize, dtype: DType) -> Result<u64, Error> {
        let graph = model.loss_graph(1, seq, dtype, None)?.into_graph();
        ensure!(
            !graph.has_frozen_weights(),
            "{} has frozen weights, and the targets megatron and torchtitan train all", model.name();
            "use the target torch"
        );
        Ok(graph.parameters().map(|weight| graph.ty(weight).elements() as u64).sum())
    }

    /// The predicted step.
    pub fn step_seconds(&self) -> f64 {
        self.priced.estimate.seconds()
    }

    /// The sizes and the type, as one line.
    pub fn sizes(&self) -> String {
        let Job { batch, seq, dtype, .. } = self.job;
        TrainingSizes { batch, seq, dtype, micro_batches: self.priced.setup.accumulation(&self.job) }.to_string()
    }

    /// The text that sets its framework up.
    pub fn export(&self, to: Framework) -> Result<String, Error> {
        let target = self.target;
        ensure!(
            to.to_string() == target.to_string(),
            "the plan is for the target {target}, and cannot be exported to {to}";
            "use --to {target}, or plan again with another --target"
        );
        // The names are the user's, and must stay within a comment.
        let purpose = format!("Planned for {} on {}: {}.", self.name, self.job.cluster, self.sizes());
        let purpose: String = purpose.chars().map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' }).collect();
        self.engine.export(&self.job, &self.priced.setup, &purpose)
    }
}

impl std::fmt::Debug for FrameworkPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, target, priced, .. } = self;
        f.debug_struct("FrameworkPlan")
            .field("name", name)
            .field("target", target)
            .field("priced", priced)
            .finish_non_exhaustive()
    }
}

/// Finds the fastest setup of the request's target for a training step.
pub fn plan_for_framework(model: &Model, request: &Request) -> Result<FrameworkPlan, Error> {
    let target = request.target;
    let Some(engine) = target.engine() else {
        return Err(Error::bad(format!("the target {target} has no model code of its own")).help("use `plan`"));
    };
    ensure!(request.train.is_some(), "the target {target} only trains"; "add --train");
    ensure!(model.is_language_model(), "the target {target} takes only a built-in language model"; "use the target torch");
    ensure!(!request.cluster.is_cpu(), "the target {target} needs GPUs"; "give a --cluster such as h100:64");
    let model = &targeted::assumed(model, request)?;
    let job = job(model, request)?;
    let choices = choices::of_request(engine, &job, request)?;
    let parameters = FrameworkPlan::count_parameters(model, job.seq, job.dtype)?;
    let budget = request.memory.unwrap_or(request.usable_memory(&request.cluster));
    let pricer = Pricer::new(engine, &job);
    let (priced, lower_bound) = match search(&pricer, &choices, budget) {
        Outcome::Found(priced, fastest) => (*priced, fastest),
        Outcome::NoFit => return Err(advice::no_fit(engine, &job, &choices, budget, request)),
        Outcome::Refused(rule) => return Err(advice::refusal(engine, &job, &choices, rule)),
    };
    Ok(FrameworkPlan {
        name: model.name().to_owned(),
        description: model.description(),
        parameters,
        target,
        engine,
        budget,
        priced,
        lower_bound,
        recipes: recipes::priced(engine, &job, budget),
        campaign: Campaign::default(),
        job,
    })
}

fn job(model: &Model, request: &Request) -> Result<Job, Error> {
    let TrainingSizes { batch, seq, dtype, .. } = TrainingSizes::new(model, request, None)?;
    ensure!(
        matches!(dtype, DType::Bf16 | DType::F16),
        "the target {} is priced only in 16 bits, and not in {dtype}", request.target;
        "use --dtype bf16"
    );
    let state = request.state_dtype.unwrap_or(DType::F32);
    ensure!(matches!(state, DType::F32 | DType::Bf16), "--state-dtype cannot be {state}"; "use f32 or bf16");
    ensure!(state == DType::F32 || dtype == DType::Bf16, "--state-dtype bf16 conflicts with --dtype {dtype}"; "drop one");
    Ok(Job {
        model: model.architecture()?,
        cluster: request.target.running_on(&request.cluster),
        batch,
        seq,
        dtype,
        in_fp8: request.assumptions.matmul == Some(Precision::Fp8),
        overlaps: request.overlaps,
        imbalance: request.assumptions.expert_imbalance(),
        optimizer: request.train.as_ref().map(|train| train.optimizer).unwrap_or_default(),
        has_narrow_state: state == DType::Bf16,
    })
}
