//! Holds a request, and then its plan, to the degrees and the micro-batch that the user has fixed.

use shardwright_base::{Error, ensure};
use shardwright_ir::{ContextComm, Plan};
use shardwright_models::Recipe;
use shardwright_search::{AxisRole, Parallelism};
use shardwright_targets::Target;

use crate::meshes::is_named;
use crate::round::Planner;

impl Planner<'_> {
    /// Fails on degrees that the model or the target has no way to take.
    pub(crate) fn check_degrees(&self) -> Result<(), Error> {
        let request = self.request;
        let degrees = request.degrees;

        let task = &self.round.task;
        if degrees.cp.is_some_and(|cp| cp > 1) && request.target != Target::Native {
            let cause = format!("the target {} has no context parallelism", request.target);
            return Err(Error::bad(cause).help("drop --cp, or use --target native"));
        }
        if degrees.cp.is_some_and(|cp| cp > 1) && task.inputs.sequence.is_empty() {
            let cause = format!("--cp splits a language model's sequences, and {} is not built in as one", task.name);
            return Err(Error::bad(cause).help("drop --cp"));
        }
        if request.asks_for_roles() && !self.has_labels() && degrees.dp.is_some_and(|dp| dp > 1) {
            let cause = format!("--dp splits the batch, and no input of {} starts with a dynamic batch dim", task.name);
            return Err(Error::bad(cause).help("drop --dp, or export the model with a dynamic batch"));
        }
        self.check_sequence_parallelism()?;
        self.check_cp_comm()?;
        match &request.mesh {
            Some(mesh) if !degrees.are_those_of(mesh) => {
                let cause = format!("the mesh {mesh} conflicts with {}", degrees.flags());
                Err(Error::bad(cause).help("drop --mesh, or the degrees"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_experts(&self) -> Result<(), Error> {
        let name = &self.round.task.name;
        let ep = self.request.degrees.settings.ep.unwrap_or(1);
        let Some(experts) = self.round.experts() else {
            ensure!(ep == 1, "--ep splits the experts, and {name} has none"; "drop --ep");
            let has_imbalance = self.request.assumptions.imbalance.is_some();
            ensure!(!has_imbalance, "--expert-imbalance applies to experts, and {name} has none"; "drop --expert-imbalance");
            return Ok(());
        };
        ensure!(
            ep == 1 || self.request.target == Target::Native,
            "the target {} has no expert parallelism", self.request.target;
            "drop --ep, or use --target native, megatron or torchtitan"
        );
        let ranks = self.request.cluster.devices() / self.request.stages.fixed().unwrap_or(1);
        let most = (1..=experts).rfind(|&ep| ranks.is_multiple_of(ep)).unwrap_or(1);
        ensure!(ep <= experts, "--ep {ep} is more than the {experts} experts of {name}"; "use --ep {most}, or another divisor of the ranks");
        let Some(mesh) = &self.request.mesh else { return Ok(()) };
        if let Ok(axis) = mesh.axis("ep") {
            let is_given = self.request.degrees.settings.ep.is_some();
            ensure!(!is_given || ep == axis.size(), "the mesh {mesh} conflicts with --ep {ep}"; "drop --ep");
            let cause = format!("the axis `ep` of {mesh} is longer than the {experts} experts of {name}");
            ensure!(axis.size() <= experts, "{cause}"; "give the rest of it to `dp`");
        }
        let products = mesh.axes().fold(vec![1], |products, axis| {
            products.iter().flat_map(|&product| [product, product * axis.size()]).collect()
        });
        ensure!(products.contains(&ep), "no axes of the mesh {mesh} multiply to --ep {ep}"; "give --dp and --tp in place of --mesh");
        Ok(())
    }

    fn check_sequence_parallelism(&self) -> Result<(), Error> {
        let request = self.request;
        let Some(is_on) = request.degrees.settings.sequence_parallel else { return Ok(()) };
        let obstacle = if is_named("tp", &self.hints.axes()) {
            "a hint along `tp`, which frees that axis".to_owned()
        } else if let Some(recipe @ (Recipe::Ddp | Recipe::Fsdp)) = request.recipe {
            format!("the recipe {recipe}, which has no tensor parallelism")
        } else if let Some(mesh) = request.mesh.as_ref().filter(|mesh| mesh.axis("tp").is_err()) {
            format!("the mesh {mesh}, which has no axis `tp`")
        } else if is_on && request.target != Target::Native {
            format!("the target {}, under which only the search turns it on", request.target)
        } else {
            return Ok(());
        };
        Err(Error::bad(format!("--sequence-parallel conflicts with {obstacle}")).help("drop --sequence-parallel"))
    }

    fn check_cp_comm(&self) -> Result<(), Error> {
        let request = self.request;
        let obstacle = if request.degrees.settings.cp_comm.is_none() {
            return Ok(());
        } else if request.target != Target::Native {
            format!("the target {}, which has no context parallelism", request.target)
        } else if self.round.task.workload.training().is_none() {
            return Err(Error::bad("--cp-comm applies only to training a language model")
                .help("add --train, or drop --cp-comm"));
        } else if is_named("cp", &self.hints.axes()) {
            "a hint along `cp`, which frees that axis".to_owned()
        } else if self.asks_for_a_ring_with_sinks() {
            format!("the sinks in the attention of {}, which cannot run as a ring", self.round.task.name)
        } else {
            return Ok(());
        };
        Err(Error::bad(format!("--cp-comm conflicts with {obstacle}")).help("drop --cp-comm"))
    }

    fn asks_for_a_ring_with_sinks(&self) -> bool {
        let degrees = self.request.degrees;
        let graph = self.round.graph();
        let mut attentions = graph.values().filter(|&value| graph.node(value).op().can_run_as_a_ring());
        degrees.settings.cp_comm == Some(ContextComm::Ring)
            && degrees.cp != Some(1)
            && attentions.any(|value| graph.shared_signature(value).ring().is_none())
    }

    /// A recipe or a hint overrides an axis's role, and a free axis has none. So only the plan shows what came of the flags.
    pub(crate) fn check_degrees_of(&self, plan: &Plan) -> Result<(), Error> {
        let request = self.request;
        let task = &self.round.task;
        if !request.asks_for_roles() {
            return Ok(());
        }
        let parallelism = Parallelism::of(self.round.graph(), plan, &task.inputs);
        if !parallelism.reads_weights() {
            return Ok(());
        }
        let cp = parallelism.parts(AxisRole::Context);
        let tp = parallelism.parts(AxisRole::Tensor);
        let dp = parallelism.replicas(plan.mesh());
        let fixed = request.degrees;
        let found: Vec<ContextComm> = parallelism.attention.iter().map(|way| way.comm).collect();
        if let Some(comm) = fixed.settings.cp_comm.filter(|&comm| cp > 1 && found != [comm]) {
            let cause = format!("--cp-comm {comm} cannot split this model's attention {cp} ways");
            return Err(Error::bad(cause).help("drop --cp-comm to have it searched"));
        }
        if let Some((ep, found)) = fixed.settings.ep.zip(parallelism.experts).filter(|(ep, found)| *ep != found.parts) {
            let cause =
                format!("--ep {ep} cannot be kept: on the mesh {} the plan has ep {}", plan.mesh(), found.parts);
            return Err(Error::bad(cause)
                .help("drop --ep, or any --mesh, recipe and hints: some of the mesh's axes must multiply to it"));
        }
        let is_met = |(given, found): (Option<usize>, usize)| given.is_none_or(|given| given == found);
        let overriders = match (request.recipe, request.hints.is_empty()) {
            (Some(recipe), true) => Some(format!("the recipe {recipe}")),
            (Some(recipe), false) => Some(format!("the recipe {recipe} and the hints")),
            (None, false) => Some("the hints".to_owned()),
            (None, true) => None,
        };
        if let Some(overriders) = overriders
            && ![(fixed.dp, dp), (fixed.cp, cp), (fixed.tp, tp)].into_iter().all(is_met)
        {
            let flags = fixed.flags();
            let cause =
                format!("under {overriders} the plan is dp {dp} x cp {cp} x tp {tp}, which conflicts with {flags}");
            return Err(Error::bad(cause).help(format!("drop {flags}, or {overriders}")));
        }
        let samples = task.workload.batch_of_one_run().unwrap_or(1);
        let found = parallelism.samples_on_a_replica(samples);
        match request.micro_batch().filter(|&given| given != found) {
            Some(given) => {
                let cause = format!(
                    "--micro-batch {given} cannot be kept: the plan is dp {dp} x cp {cp} x tp {tp}, and gives a replica {found}"
                );
                Err(Error::bad(cause).help("use --accumulate in its place"))
            }
            None => Ok(()),
        }
    }
}
