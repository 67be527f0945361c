//! A plan, with all that it was made for.

use serde::Serialize;
use shardwright_base::Error;
use shardwright_ir::{Axis, Graph, Pin, Plan};
use shardwright_models::{Decoder, Recipe};
use shardwright_passes::{Memory, Program};
use shardwright_search::{AxisRole, Candidate, Parallelism, RoleSettings, Search, StageSettings, ZeroPin};
use shardwright_targets::torch::{Applied, Footprint, Sites};
use shardwright_targets::{PlanView, Target};

use crate::hints::{BoundHints, HintReport, Hints};
use crate::meshes::{roles, roles_by_name};
use crate::pins::base_pins;
use crate::request::Campaign;
use crate::task::Task;

/// A checked plan that fits its budgets. `shardwright::Planned` wraps it.
#[derive(Clone, Debug)]
pub struct Planned {
    /// The graph.
    pub graph: Graph,
    /// What it was planned for.
    pub task: Task,
    /// The plan.
    pub plan: Plan,
    /// The pins that the plan was held to, on its own mesh.
    pub pins: Vec<Pin>,
    /// The roles that its axes were held to.
    pub roles: Roles,
    /// The program that every rank runs.
    pub program: Program,
    /// What the search learnt beside the plan.
    pub result: SearchResult,
    /// The run whose days and cost its report gives.
    pub campaign: Campaign,
}

/// What the axes of a plan's mesh may do.
#[derive(Clone, Debug, Default)]
pub struct Roles {
    /// The role of each. With none, every axis may do anything.
    pub axes: Vec<AxisRole>,
    /// What the user has fixed about them.
    pub settings: RoleSettings,
}

/// What the search learnt beside the plan.
#[derive(Clone, Debug)]
pub struct SearchResult {
    /// The sum that it minimised.
    pub objective: f64,
    /// The predicted step.
    pub step_seconds: f64,
    /// The least that the objective could be.
    pub lower_bound: f64,
    /// Whether that holds only for plans that have one `ep` for all layers.
    pub is_bound_for_one_ep: bool,
    /// Whether the time limit cut it short.
    pub timed_out: bool,
    /// Under another target, the step of the plan that was found without its limits.
    pub native_step_seconds: Option<f64>,
    /// A much faster pipeline, which was not asked for. A plan file does not keep it.
    pub faster_pipeline: Option<FasterPipeline>,
    /// The recipe that it was held to.
    pub recipe: Option<String>,
    /// What each recipe would cost.
    pub recipes: Vec<RecipeReport>,
    /// The hints that it was held to.
    pub hints: Hints,
    /// What became of each.
    pub outcomes: Vec<HintReport>,
}

/// What `--pp auto` would return.
#[derive(Clone, Copy, Debug)]
pub struct FasterPipeline {
    /// Its number of stages.
    pub stages: usize,
    /// Its predicted step.
    pub step_seconds: f64,
}

/// What a recipe would cost.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RecipeReport {
    /// Its name, as `--recipe` takes it. Under Megatron and torchtitan there are also `tp+pp` and `ep+pp`.
    pub name: String,
    /// The mesh that suits it best.
    pub mesh: String,
    /// Whether it fits the budgets. If not, the other figures are what it would be with no budget.
    pub fits: bool,
    /// The sum that the search minimised, in seconds.
    pub objective: f64,
    /// The predicted seconds of one step.
    pub step_seconds: f64,
    /// All that the fullest rank allocates.
    pub peak_bytes: u64,
}

impl RecipeReport {
    #[doc(hidden)]
    pub fn new(name: String, mesh: String, fits: bool, objective: f64, step_seconds: f64, peak_bytes: u64) -> Self {
        Self { name, mesh, fits, objective, step_seconds, peak_bytes }
    }
}

impl Planned {
    /// The plan as a target sees it.
    pub fn view(&self) -> PlanView<'_> {
        let Self { graph, task, plan, program, .. } = self;
        PlanView {
            graph,
            plan,
            program,
            model: &task.name,
            is_described: task.description.is_some(),
            cluster: &task.cluster,
            target: task.target,
            sizes: task.sizes(),
            batch: task.workload.batch_of_one_run(),
            dtype: task.workload.dtype(),
        }
    }

    /// What PyTorch's fullest rank holds at its peak, if the plan trains there.
    pub fn footprint(&self) -> Option<Footprint> {
        let train = self.task.train.as_ref().filter(|_| self.task.target == Target::Torch)?;
        Sites::for_search(&self.graph, self.task.workload.batch_of_one_run(), Some(train)).ok()?.footprint(&self.plan)
    }

    /// The memory of the fullest rank, in the engine that the plan is for.
    pub fn memory(&self) -> Memory {
        self.footprint().map_or(self.program.memory(), |footprint| footprint.memory())
    }

    /// The search that it came from, to ask it for other plans.
    pub fn search(&self) -> Result<Search<'_>, Error> {
        let search = self.task.search(&self.graph, &self.task.cluster)?;
        let Some(pipelining) = &self.plan.pipelining else { return Ok(search) };
        let settings = StageSettings {
            schedule: Some(pipelining.schedule),
            virtual_stages: Some(pipelining.virtual_stages()),
            cuts: None,
        };
        Ok(search.in_stages(pipelining.stages, settings))
    }

    /// What its axes really do.
    pub fn parallelism(&self) -> Parallelism {
        Parallelism::of(&self.graph, &self.plan, &self.task.inputs)
    }

    /// The plan's mesh, under its pins and some more.
    pub fn candidate(&self, more: &[Pin]) -> Result<[Candidate; 1], Error> {
        let mut candidate = self.task.candidate(self.program.mesh(), [&self.pins, more].concat())?;
        candidate.roles.clone_from(&self.roles.axes);
        candidate.settings = self.roles.settings;
        if self.task.target == Target::Torch && self.plan.training.is_some() {
            let stage = Applied::new(self.view())?.zero_stage();
            candidate.zero.get_or_insert(ZeroPin::new(stage, None));
        }
        Ok([candidate])
    }

    /// Gives a plan that was loaded the pins of its recipe and its hints, and fails unless it meets them.
    pub fn pin(&mut self, recipe: Option<(&Decoder, Recipe)>, target: Target, hints: Hints) -> Result<(), Error> {
        let mesh = self.program.mesh();
        let base = base_pins(&self.graph, recipe, self.task.zero(), mesh, target)?;
        let within = |error: Error| error.within("in the plan file");
        let bound = BoundHints::new(&hints, &self.graph).map_err(within)?;
        let resolved = bound.resolve(mesh, base).map_err(within)?;
        resolved.check(&self.plan)?;
        self.pins = resolved.pins(|_| true);
        let could_have_roles = self.plan.training.is_some() && !self.task.inputs.batch.is_empty();
        if could_have_roles && target == Target::Native && recipe.is_none() {
            // A plan file does not say whether its axes kept to their names, and one of the first release need not have.
            let by_name = if self.plan.pipelining.is_some() { roles } else { roles_by_name }(mesh, &bound.axes());
            let parallelism = self.parallelism();
            let keeps_to = |(axis, &role): (Axis, &AxisRole)| {
                role == AxisRole::Free || axis.size() == 1 || parallelism.role(axis) == Some(role)
            };
            self.roles.axes = if mesh.axes().zip(&by_name).all(keeps_to) { by_name } else { Vec::new() };
        }
        self.result.outcomes = resolved.outcomes();
        self.result.hints = hints;
        Ok(())
    }
}
