//! What to plan for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use shardwright_comm::Cluster;
use shardwright_ir::{ContextComm, DType, MAX_RANKS, Mesh, Optimizer, Precision, Schedule};
use shardwright_models::{Assumptions, Recipe};
use shardwright_planner::{Campaign, Effort, PipelineDegree, Request, Sizes, StageRequest};
use shardwright_search::{FixedDegrees, RoleSettings, StageSettings};

use crate::{Device, Error, Hints, PlanFile, SearchProgress, Target, Tensors, TrainOptions, machine};

/// The planning flags of the command line. Start from the default, and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The number of ranks on this machine. The default is one a core or GPU, or in a [`Job`](crate::Job) its size.
    pub ranks: Option<usize>,
    /// What ranks on this machine run on. The default is the CPU. A `cluster` or a `plan` runs only on its own kind.
    pub device: Option<Device>,
    /// The devices to plan for, in place of this machine.
    pub cluster: Option<Cluster>,
    /// Fixes the mesh, and with it the number of ranks. Without it the mesh is searched.
    pub mesh: Option<Mesh>,
    /// Fixes the degree of data parallelism, which splits the batch. `dp`, `cp` and `tp` multiply to the number of ranks,
    /// and those that are not given are searched.
    pub dp: Option<usize>,
    /// Fixes the degree of context parallelism, which splits the sequence.
    pub cp: Option<usize>,
    /// Fixes the degree of tensor parallelism, which splits the weights of every layer.
    pub tp: Option<usize>,
    /// Fixes the degree of expert parallelism, which deals a layer's experts out. It regroups ranks of `dp` x `cp` x `tp`, and
    /// adds none.
    pub ep: Option<usize>,
    /// The number of pipeline stages, each of which has `dp` x `cp` x `tp` ranks. Without it there is one, unless only a
    /// pipeline fits.
    pub pp: Option<PipelineDegree>,
    /// The order in which the stages take a training step's micro-batches. Without it that is searched.
    pub schedule: Option<Schedule>,
    /// The chunks of layers on each stage. More than one makes the schedule interleaved. Without it that is searched.
    pub virtual_stages: Option<usize>,
    /// Whether tensor parallelism splits the sequence between the projections. Without it that is searched.
    pub sequence_parallel: Option<bool>,
    /// In training, how attention gets at the sequence that context parallelism splits. Without it that is searched.
    pub cp_comm: Option<ContextComm>,
    /// The number of sequences. The default is 1.
    pub batch: Option<usize>,
    /// The longest prompt, in tokens. The default is 2048, or as much as the model allows.
    pub seq: Option<usize>,
    /// The number of decode steps. The default is 64, or as many as the model allows.
    pub max_new_tokens: Option<usize>,
    /// The lengths of a network's dynamic dims, by name, beside those that `batch`, `seq` and `inputs` give.
    pub dims: BTreeMap<String, usize>,
    /// Real inputs, whose shapes give the dims. An input whose elements decide shapes must be here.
    pub inputs: Option<Tensors>,
    /// The compute type. The default is f32 on a CPU and bf16 on a GPU.
    pub dtype: Option<DType>,
    /// What if the projections' weights were stored so? The default is the checkpoint's own format. A plan with anything
    /// quantised is for other engines, and does not run here.
    pub weight_dtype: Option<Precision>,
    /// The same for the KV cache, in bf16 or fp8.
    pub kv_dtype: Option<Precision>,
    /// The same for what the projections multiply in, which is bf16 or fp8.
    pub matmul_dtype: Option<Precision>,
    /// Where experts are dealt out, the fullest rank's tokens over the mean. The default is 1.2.
    pub expert_imbalance: Option<f64>,
    /// In training, the rank of a LoRA adapter on every projection but the head, with all other weights frozen.
    pub lora_rank: Option<usize>,
    /// Whether Megatron or torchtitan hides its collectives behind compute, where it has a switch for that. The default is on.
    pub overlap: Option<bool>,
    /// The type in which Megatron or torchtitan keeps gradients and the optimizer's moments: f32, which is the default, or bf16.
    pub state_dtype: Option<DType>,
    /// Bytes for everything on one rank. The default is what a process can use of the device's memory.
    pub memory: Option<u64>,
    /// Bytes for the weights on one rank, in the type that they are held in.
    pub param_memory: Option<u64>,
    /// Plans a training step in place of generation. `batch` is then the whole step's, and `seq` its sequences' length.
    pub train: Option<TrainOptions>,
    /// A hand-written plan to follow. The search fills in what it leaves open.
    pub recipe: Option<Recipe>,
    /// Styles and marks that the plan must meet. Where they overlap the recipe, they win.
    ///
    /// ```
    /// use shardwright::{Cluster, Model, Options, Progress, Style};
    ///
    /// let mut options = Options::default();
    /// (options.cluster, options.mesh) = (Some(Cluster::preset("h100:4")?), Some("dp=2,tp=2".parse()?));
    /// options
    ///     .hints
    ///     .parallelize_module("model.layers.*.mlp.up_proj", Style::colwise())
    ///     .parallelize_module("model.layers.*.mlp.down_proj", Style::rowwise())
    ///     .mark_sharding("lm_head.weight", "(('tp', 'dp'), None)");
    ///
    /// let report = shardwright::plan(&Model::open("llama-3.1-8b", Progress::default())?, &options)?.report()?;
    /// assert_eq!(report.placements["model.layers.7.mlp.down_proj.weight"][1], "S1");
    /// assert_eq!(report.layouts["lm_head.weight"], "((tp, dp), None)");
    /// # Ok::<(), shardwright::Error>(())
    /// ```
    pub hints: Hints,
    /// After this long, settle for the best plan so far.
    pub time_limit: Option<Duration>,
    /// The engine that is to carry the plan out.
    pub target: Target,
    /// The tokens of a whole run of training, so that the report gives its days.
    pub tokens: Option<u64>,
    /// The price of one device for an hour, so that the report gives the cost.
    pub price: Option<f64>,
    /// A saved plan, in place of all the above but `tokens` and `price`. A generation may still set `max_new_tokens`.
    pub plan: Option<PlanFile>,
    /// The threads that search. The default is one a core. The plan does not depend on it.
    pub threads: Option<usize>,
    /// Where a search reports its progress.
    pub progress: SearchProgress,
    /// Set it from any thread, and the search fails once it is done with the meshes that it is on.
    pub interrupt: Option<Arc<AtomicBool>>,
}

impl Options {
    /// What the planner is asked for, with "this machine" resolved.
    pub(crate) fn request(&self) -> Result<Request, Error> {
        let cluster = self.devices()?;
        let usual_dtype = if cluster.is_cpu() { DType::F32 } else { DType::Bf16 };
        Ok(Request {
            cluster,
            mesh: self.mesh.clone(),
            degrees: self.degrees(),
            stages: self.stages(),
            is_local: self.cluster.is_none(),
            sizes: self.sizes(),
            dtype: self.dtype.unwrap_or(usual_dtype),
            assumptions: self.assumptions(),
            has_balance_loss: false,
            memory: self.memory,
            param_memory: self.param_memory,
            train: self.train.clone(),
            recipe: self.recipe,
            hints: self.hints.clone(),
            target: self.target,
            overlaps: self.overlap.unwrap_or(true),
            state_dtype: self.state_dtype,
            effort: self.effort(),
        })
    }

    pub(crate) fn degrees(&self) -> FixedDegrees {
        let settings = RoleSettings { sequence_parallel: self.sequence_parallel, cp_comm: self.cp_comm, ep: self.ep };
        FixedDegrees { dp: self.dp, cp: self.cp, tp: self.tp, settings }
    }

    pub(crate) fn assumptions(&self) -> Assumptions {
        Assumptions {
            weights: self.weight_dtype,
            cache: self.kv_dtype,
            matmul: self.matmul_dtype,
            imbalance: self.expert_imbalance,
            lora_rank: self.lora_rank,
        }
    }

    fn stages(&self) -> StageRequest {
        let settings = StageSettings { schedule: self.schedule, virtual_stages: self.virtual_stages, cuts: None };
        StageRequest { degree: self.pp, settings }
    }

    /// The ranks that the degrees come to, if they fix that: those that are not given count as 1 unless a count is given.
    fn ranks_by_degrees(&self) -> Result<Option<usize>, Error> {
        // Asking this machine for its ranks joins any job, and waits for the other processes.
        if self.ranks.is_some() || self.cluster.is_some() || self.mesh.is_some() {
            return Ok(None);
        }
        let of_a_stage = self.degrees().given().map(|(_, degree)| degree).fold(1, usize::saturating_mul);
        // The experts need a multiple of `ep` ranks on each stage, which a degree that is not given can supply.
        let holds_the_experts =
            |ranks: &usize| self.degrees().given().count() == 3 || ranks.is_multiple_of(self.ep.unwrap_or(1));
        let mut multiples = (1..=self.ep.unwrap_or(1).min(MAX_RANKS)).map(|times| of_a_stage.saturating_mul(times));
        let Some(of_a_stage) = multiples.find(holds_the_experts) else { return Ok(None) };
        let product = of_a_stage.saturating_mul(self.stages().fixed().unwrap_or(1));
        let usual = machine::ranks(None, self.device.unwrap_or_default())?.devices();
        let is_complete = self.degrees().given().count() == 3 && self.pp != Some(PipelineDegree::Auto);
        Ok((product > 0 && (is_complete || !usual.is_multiple_of(product))).then_some(product))
    }

    /// Fails unless `tokens` and `price` suit a plan.
    pub(crate) fn campaign(&self, trains_on_tokens: bool) -> Result<Campaign, Error> {
        if self.price.is_some_and(|price| !price.is_finite() || price < 0.0) {
            return Err(
                Error::bad("the price must be a number that is not negative").help("give one such as --price 2.5")
            );
        }
        if (self.tokens.is_some() || self.price.is_some()) && !trains_on_tokens {
            let flag = if self.tokens.is_some() { "--tokens" } else { "--price" };
            return Err(
                Error::bad(format!("{flag} applies only to training a language model")).help("add --train, or drop it")
            );
        }
        Ok(Campaign { tokens: self.tokens, price: self.price })
    }

    pub(crate) fn sizes(&self) -> Sizes {
        Sizes { batch: self.batch, seq: self.seq, max_new_tokens: self.max_new_tokens, dims: self.dims.clone() }
    }

    pub(crate) fn effort(&self) -> Effort {
        Effort {
            time_limit: self.time_limit,
            threads: self.threads,
            progress: self.progress.clone(),
            interrupt: self.interrupt.clone(),
        }
    }

    /// The devices that the plan will use.
    fn devices(&self) -> Result<Cluster, Error> {
        let by_mesh = self.mesh.as_ref().map(Mesh::ranks);
        if let (Some(ranks), Some(mesh)) = (self.ranks, &self.mesh)
            && ranks != mesh.ranks()
        {
            let cause = format!("the mesh {mesh} has {} ranks, but {ranks} were asked for", mesh.ranks());
            return Err(Error::bad(cause).help("drop --ranks: the mesh fixes the count"));
        }
        let count = by_mesh.or(self.ranks).or(self.ranks_by_degrees()?);
        let Some(cluster) = &self.cluster else { return machine::ranks(count, self.device.unwrap_or_default()) };
        self.device.map_or(Ok(()), |device| device.check_runs("--cluster", cluster))?;
        if self.ranks.is_some() && !cluster.is_cpu() {
            let cause = format!("--ranks counts ranks on this machine, and conflicts with the cluster {cluster}");
            return Err(Error::bad(cause).help("give the count with the cluster, as in --cluster h100:16"));
        }
        match count {
            Some(count) if count > cluster.devices() && !cluster.is_cpu() => {
                let cause = format!("the mesh has {count} ranks, and the cluster is only {cluster}");
                Err(Error::bad(cause).help("use a smaller mesh or a larger cluster"))
            }
            Some(count) => Ok(cluster.with_devices(count)?),
            None => Ok(cluster.clone()),
        }
    }

    /// Fails if a saved plan comes with options that it has already settled.
    pub(crate) fn check_beside(&self, file: &shardwright_store::PlanFile) -> Result<(), Error> {
        let stored = file.optimizer()?;
        if self.train.is_some() && stored.is_none() {
            return Err(Error::bad("the plan is for inference, and cannot train").help("plan again with --train"));
        }
        self.device.map_or(Ok(()), |device| device.check_runs("the plan", &file.cluster()?))?;
        self.check_has_no_planning_flags(stored)
    }

    /// `stored` is the saved plan's optimizer.
    pub(crate) fn check_has_no_planning_flags(&self, stored: Option<Optimizer>) -> Result<(), Error> {
        let given = self.planning_flags(stored);
        if given.is_empty() {
            return Ok(());
        }
        Err(Error::bad(format!("--plan conflicts with {}", given.join(", ")))
            .help("drop them, or plan anew without --plan"))
    }

    /// The flags that were given and that a plan settles. `stored` is that plan's optimizer.
    pub(crate) fn planning_flags(&self, stored: Option<Optimizer>) -> Vec<&'static str> {
        let train = self.train.clone().unwrap_or_default();
        let given = [
            ("--ranks", self.ranks.is_some()),
            ("--cluster", self.cluster.is_some()),
            ("--mesh", self.mesh.is_some()),
            ("--dp", self.dp.is_some()),
            ("--cp", self.cp.is_some()),
            ("--tp", self.tp.is_some()),
            ("--ep", self.ep.is_some()),
            ("--pp", self.pp.is_some()),
            ("--schedule", self.schedule.is_some()),
            ("--virtual-stages", self.virtual_stages.is_some()),
            ("--sequence-parallel", self.sequence_parallel.is_some()),
            ("--cp-comm", self.cp_comm.is_some()),
            ("--batch", self.batch.is_some()),
            ("--seq", self.seq.is_some()),
            ("--max-new-tokens", self.max_new_tokens.is_some()),
            ("--dim", !self.dims.is_empty()),
            ("--dtype", self.dtype.is_some()),
            ("--memory", self.memory.is_some()),
            ("--param-memory", self.param_memory.is_some()),
            ("--zero", train.zero.is_some()),
            ("--recompute", train.recompute.is_some()),
            ("--accumulate", train.accumulate.is_some()),
            ("--micro-batch", train.micro_batch.is_some()),
            ("--optimizer", train.optimizer != Optimizer::default() && Some(train.optimizer) != stored),
            ("--recipe", self.recipe.is_some()),
            ("--style, --mark and --hints", !self.hints.is_empty()),
            ("--overlap", self.overlap.is_some()),
            ("--state-dtype", self.state_dtype.is_some()),
            ("--time-limit", self.time_limit.is_some()),
            ("--target", self.target != Target::Native),
        ];
        given.iter().filter(|flag| flag.1).map(|flag| flag.0).chain(self.assumptions().flags()).collect()
    }

    /// Fails unless this machine has the device, and the plan will be for that.
    pub(crate) fn check_runs_here(&self) -> Result<(), Error> {
        let cluster = self.plan.as_ref().map_or_else(|| self.devices(), |file| file.0.cluster())?;
        self.device.unwrap_or_default().check_runs("the plan", &cluster)?;
        crate::job::check_ranks(&cluster)
    }

    /// Fails if the plan will train.
    pub(crate) fn check_infers(&self, verb: &str) -> Result<(), Error> {
        if self.train.is_some() || self.plan.as_ref().map(|file| file.0.optimizer()).transpose()?.flatten().is_some() {
            return Err(Error::bad(format!("a plan that trains cannot {verb}")).help("plan without --train"));
        }
        Ok(())
    }
}
