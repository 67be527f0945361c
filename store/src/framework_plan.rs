//! Plans for Megatron and torchtitan on disk, as `docs/frameworks.md` describes them. A file is only ever a claim: loading checks
//! its setup against the model and the framework's rules, and prices it again.

use serde::{Deserialize, Serialize};

use shardwright_base::{Error, ensure};
use shardwright_comm::Cluster;
use shardwright_frameworks::{Job, Priced, Pricer, Setup, check};
use shardwright_ir::{DType, Precision};
use shardwright_models::{Assumptions, Model};
use shardwright_planner::{Campaign, FrameworkPlan, RecipeReport};
use shardwright_targets::Target;

use crate::header::Format;

/// The name and the version of the format.
pub const FORMAT: Format = Format {
    name: "shardwright-framework-plan",
    version: 1,
    what: "a plan for Megatron or torchtitan",
    remake: "make one with `shardwright plan MODEL --train --target megatron -o FILE`",
};
/// The most sequences in a step, as in planning.
const MAX_BATCH: usize = 1 << 24;

/// Version 1. These types change only with the version.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    format: String,
    version: u64,
    model: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    /// It tells the model from another of the same name.
    parameters: u64,
    target: String,
    workload: Workload,
    /// The lines of a cluster file, which has a version of its own.
    cluster: Vec<String>,
    memory: u64,
    setup: StoredSetup,
    search: Search,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Workload {
    batch: usize,
    seq: usize,
    dtype: String,
    matmul_dtype: Option<String>,
    state_dtype: String,
    optimizer: String,
    overlap: bool,
    expert_imbalance: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSetup {
    dp: usize,
    cp: usize,
    tp: usize,
    ep: usize,
    expert_tp: usize,
    pp: usize,
    chunks: Vec<usize>,
    schedule: String,
    micro_batch: usize,
    zero: u8,
    copies: usize,
    sequence_parallel: bool,
    cp_comm: String,
    recompute: String,
    recomputed_layers: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Search {
    step_seconds: f64,
    lower_bound: f64,
    recipes: Vec<Recipe>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    name: String,
    mesh: String,
    fits: bool,
    step_seconds: f64,
    peak_bytes: u64,
}

impl File {
    /// A plan as a file.
    pub fn new(plan: &FrameworkPlan) -> Self {
        let FrameworkPlan { job, priced: Priced { setup, .. }, .. } = plan;
        let Setup {
            dp,
            cp,
            tp,
            ep,
            expert_tp,
            pp,
            micro_batch,
            zero,
            copies,
            sequence_parallel,
            recomputed_layers,
            ..
        } = *setup;
        let recipe = |report: &RecipeReport| {
            let RecipeReport { name, mesh, fits, step_seconds, peak_bytes, .. } = report.clone();
            Recipe { name, mesh, fits, step_seconds, peak_bytes }
        };
        Self {
            format: FORMAT.name.to_owned(),
            version: FORMAT.version,
            model: plan.name.clone(),
            description: plan.description.as_deref().map(str::to_owned),
            parameters: plan.parameters,
            target: plan.target.to_string(),
            workload: Workload {
                batch: job.batch,
                seq: job.seq,
                dtype: job.dtype.to_string(),
                matmul_dtype: job.in_fp8.then(|| Precision::Fp8.to_string()),
                state_dtype: if job.has_narrow_state { DType::Bf16 } else { DType::F32 }.to_string(),
                optimizer: job.optimizer.to_string(),
                overlap: job.overlaps,
                expert_imbalance: job.imbalance,
            },
            cluster: job.cluster.to_toml().lines().map(str::to_owned).collect(),
            memory: plan.budget,
            setup: StoredSetup {
                dp,
                cp,
                tp,
                ep,
                expert_tp,
                pp,
                chunks: setup.chunks.clone(),
                schedule: setup.schedule.to_string(),
                micro_batch,
                zero,
                copies,
                sequence_parallel,
                cp_comm: setup.cp_comm.to_string(),
                recompute: setup.recompute.to_string(),
                recomputed_layers,
            },
            search: Search {
                step_seconds: plan.step_seconds(),
                lower_bound: plan.lower_bound,
                recipes: plan.recipes.iter().map(recipe).collect(),
            },
        }
    }

    /// The text of the file.
    pub fn to_json(&self) -> String {
        // Only maps with keys other than strings fail to serialise, and there are none.
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    /// The name of the model that it was made for.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// That model's config, if it cannot be opened by its name.
    pub fn description(&self) -> Option<&str> {
        self.description.as_deref()
    }

    /// The plan, checked against a model. If today's accounting takes it past its budget, its report says so.
    pub fn for_model(&self, model: &Model) -> Result<FrameworkPlan, Error> {
        let target: Target = self.target.parse()?;
        let engine = target
            .engine()
            .ok_or_else(|| Error::bad(format!("a plan for {target} has another format")).help(FORMAT.remake))?;
        let job = self.job(model)?;
        let parameters = FrameworkPlan::count_parameters(model, job.seq, job.dtype)?;
        ensure!(
            parameters == self.parameters,
            "the plan is for a model of {} parameters, and {} has {parameters}", self.parameters, model.name();
            "plan again for this model"
        );
        let setup = self.setup()?;
        check(engine, &job, &setup)
            .map_err(|rule| Error::bad(format!("{} cannot run the plan: {rule}", engine.name())).help("plan again"))?;
        let priced = Priced::new(&Pricer::new(engine, &job), setup);
        // What the search proved holds only while the plan still costs what it did then.
        let seconds = priced.estimate.seconds();
        let is_the_same = (seconds - self.search.step_seconds).abs() <= 1e-9 * seconds;
        let recipe = |Recipe { name, mesh, fits, step_seconds, peak_bytes }: &Recipe| {
            RecipeReport::new(name.clone(), mesh.clone(), *fits, *step_seconds, *step_seconds, *peak_bytes)
        };
        Ok(FrameworkPlan {
            name: model.name().to_owned(),
            description: model.description(),
            parameters,
            target,
            engine,
            job,
            budget: self.memory,
            priced,
            lower_bound: if is_the_same { self.search.lower_bound.clamp(0.0, seconds) } else { 0.0 },
            recipes: self.search.recipes.iter().filter(|_| is_the_same).map(recipe).collect(),
            campaign: Campaign::default(),
        })
    }

    fn job(&self, model: &Model) -> Result<Job, Error> {
        let stored = &self.workload;
        let cluster =
            Cluster::from_toml(&self.cluster.join("\n")).map_err(|error| error.within("in the plan's cluster"))?;
        let matmul = stored.matmul_dtype.as_deref().map(str::parse).transpose()?;
        model.assuming(Assumptions { matmul, imbalance: Some(stored.expert_imbalance), ..Assumptions::default() })?;
        let dtype = stored.dtype.parse()?;
        let is_possible =
            (1..=MAX_BATCH).contains(&stored.batch) && matches!(dtype, DType::Bf16 | DType::F16) && !cluster.is_cpu();
        ensure!(is_possible, "the plan's batch, type or devices are none that {} can have", self.target; "plan again");
        Ok(Job {
            model: model.architecture()?,
            cluster,
            batch: stored.batch,
            seq: stored.seq,
            dtype,
            in_fp8: matmul == Some(Precision::Fp8),
            overlaps: stored.overlap,
            imbalance: stored.expert_imbalance,
            optimizer: stored.optimizer.parse()?,
            has_narrow_state: stored.state_dtype.parse::<DType>()? == DType::Bf16,
        })
    }

    fn setup(&self) -> Result<Setup, Error> {
        let stored = &self.setup;
        let StoredSetup {
            dp,
            cp,
            tp,
            ep,
            expert_tp,
            pp,
            micro_batch,
            zero,
            copies,
            sequence_parallel,
            recomputed_layers,
            ..
        } = *stored;
        Ok(Setup {
            dp,
            cp,
            tp,
            ep,
            expert_tp,
            pp,
            chunks: stored.chunks.clone(),
            schedule: stored.schedule.parse()?,
            micro_batch,
            zero,
            copies,
            sequence_parallel,
            cp_comm: stored.cp_comm.parse()?,
            recompute: stored.recompute.parse()?,
            recomputed_layers,
        })
    }
}
