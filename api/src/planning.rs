//! The `plan` workflow: the search, with the recipes beside it.

use std::time::Instant;

use shardwright_comm::{Cluster, format_bytes};
use shardwright_ir::{Graph, Mesh, Phase, Pin};
use shardwright_models::{Checkpoint, Decoder, Model, Recipe};
use shardwright_passes::Memory;
use shardwright_search::{Candidate, Found, Limits, Search, SearchError, meshes};

use crate::hints::{Bound, Resolved, culprits};
use crate::planned::{Subject, Verdict};
use crate::report::breakdown;
use crate::workload::Workload;
use crate::{Error, ErrorKind, Options, Planned, RecipeReport};

/// When nothing fits, clusters of up to so many times the devices are tried for the advice.
const LARGEST_GROWTH: usize = 1024;

/// Finds the fastest plan for one prefill and its decode steps, or loads `options.plan`. It reads no weights.
pub fn plan(model: &Model, options: &Options) -> Result<Planned, Error> {
    plan_stored(model, options, None)
}

/// As [`plan`], with the weights' types taken from a checkpoint rather than from the config.
pub(crate) fn plan_stored(model: &Model, options: &Options, checkpoint: Option<&Checkpoint>) -> Result<Planned, Error> {
    if let Some(file) = &options.plan {
        options.check_beside_a_plan()?;
        return file.for_model(model, checkpoint);
    }
    let cluster = options.devices()?;
    let workload = Workload::new(model, options, &cluster)?;
    let decoder = workload.decoder(model, checkpoint)?;
    let subject = subject(model.name(), Some(workload), cluster, workload.phases(), options);
    let (graph, hints) = (decoder.graph(), &Bound::new(&options.hints, decoder.graph())?);
    let (found, pins, verdict) =
        Planner { graph, decoder: Some(&decoder), pins: &[], hints, subject: &subject, options }.run()?;
    Ok(Planned { graph: decoder.into_graph(), subject, pins, plan: found.plan, program: found.program, verdict })
}

/// Finds the fastest plan for a graph of your own, or loads `options.plan`.
///
/// A step is `phases`, or one run at the bounds if there are none. Pins name axes, so they need `options.mesh`.
/// They hold beside `options.hints`, which cannot override them.
pub fn plan_graph(graph: Graph, phases: &[Phase], pins: &[Pin], options: &Options) -> Result<Planned, Error> {
    let Options { batch, seq, max_new_tokens, dtype, recipe, .. } = options;
    if batch.or(*seq).or(*max_new_tokens).is_some() || dtype.is_some() || recipe.is_some() {
        return Err(Error::bad("batch, seq, max_new_tokens, dtype and recipe apply only to a model")
            .help("a graph has its own sizes and types, and takes pins in place of a recipe"));
    }
    if !pins.is_empty() && options.mesh.is_none() {
        return Err(Error::bad("pins need the mesh that they were made for").help("set `options.mesh`"));
    }
    if let Some(file) = &options.plan {
        options.check_beside_a_plan()?;
        return file.for_graph(graph);
    }
    let phases = if phases.is_empty() { vec![Phase::new("run", Vec::new(), 1)] } else { phases.to_vec() };
    let subject = subject("graph", None, options.devices()?, phases, options);
    let hints = &Bound::new(&options.hints, &graph)?;
    let (found, pins, verdict) =
        Planner { graph: &graph, decoder: None, pins, hints, subject: &subject, options }.run()?;
    Ok(Planned { graph, subject, pins, plan: found.plan, program: found.program, verdict })
}

fn subject(name: &str, workload: Option<Workload>, cluster: Cluster, phases: Vec<Phase>, options: &Options) -> Subject {
    let (memory, param_memory) = (options.memory.unwrap_or(cluster.memory()), options.param_memory);
    Subject { name: name.to_owned(), workload, cluster, phases, memory, param_memory }
}

struct Planner<'a> {
    graph: &'a Graph,
    decoder: Option<&'a Decoder>,
    pins: &'a [Pin],
    hints: &'a Bound<'a>,
    subject: &'a Subject,
    options: &'a Options,
}

impl<'a> Planner<'a> {
    fn run(&self) -> Result<(Found, Vec<Pin>, Verdict), Error> {
        let Subject { cluster, phases, .. } = self.subject;
        let search = Search::new(self.graph, cluster, phases);
        let mut limits = self.limits();
        limits.deadline = self.options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        let progress = |done, total| self.options.progress.report(done, total);
        let mut watched = limits;
        watched.progress = Some(&progress);
        let resolved = self.resolved(cluster)?;
        let candidates = self.candidates(&resolved, |_| true);
        let mut best = search.best(&candidates, &watched).map_err(|error| self.failure(error, &search, &resolved))?;
        let unhinted = self.options.hints.is_empty();
        let mut recipes = Vec::new();
        for &recipe in if self.decoder.is_some() { Recipe::ALL } else { &[] } {
            // A recipe that the mesh has no axes for is left out.
            let Ok(candidates) = self.of_recipe(recipe, cluster) else { continue };
            let Some((found, fits)) = try_recipe(&search, &candidates, &limits) else { continue };
            recipes.push(RecipeReport::new(recipe, &found, fits));
            // A search that is cut short or bounded may miss a plan that a recipe finds. But these recipes are
            // priced without the hints, so that they show what the hints gain or cost, and may well break them.
            if fits && unhinted && self.options.recipe.is_none() && found.objective < best.objective * (1.0 - 1e-9) {
                let (lower_bound, timed_out) = (best.lower_bound.min(found.objective), best.timed_out);
                best = found;
                (best.lower_bound, best.timed_out) = (lower_bound, timed_out);
            }
        }
        // Where the plan is a recipe's, the two sums differ only by the order of their terms.
        let tied =
            recipes.iter_mut().filter(|recipe| (recipe.objective - best.objective).abs() <= 1e-9 * best.objective);
        tied.for_each(|recipe| (recipe.objective, recipe.step_seconds) = (best.objective, best.objective));
        let Found { objective, lower_bound, timed_out, .. } = best;
        let recipe = self.options.recipe.map(|recipe| recipe.to_string());
        let chosen = self.resolve(best.program.mesh())?;
        chosen.check(&best.plan)?;
        let (hints, outcomes) = (self.hints.as_applied(), chosen.outcomes());
        let pins = self.candidate(&chosen, |_| true).pins;
        Ok((best, pins, Verdict { objective, lower_bound, timed_out, recipe, recipes, hints, outcomes }))
    }

    fn limits(&self) -> Limits<'static> {
        let mut limits = Limits::default();
        (limits.memory, limits.param_memory) = (Some(self.subject.memory), self.subject.param_memory);
        limits.threads = self.options.threads;
        limits
    }

    fn meshes(&self, recipe: Option<Recipe>, cluster: &Cluster) -> Result<Vec<Mesh>, Error> {
        Ok(match (&self.options.mesh, recipe) {
            (Some(mesh), _) => vec![mesh.clone()],
            (None, Some(Recipe::Ddp | Recipe::Fsdp)) => vec![Mesh::new([("dp", cluster.devices())])?],
            (None, Some(Recipe::Tp)) => vec![Mesh::new([("tp", cluster.devices())])?],
            (None, Some(_)) => two_axes(cluster)?,
            (None, None) => meshes(cluster),
        })
    }

    fn recipe_pins(&self, recipe: Option<Recipe>, mesh: &Mesh) -> Result<Vec<Pin>, Error> {
        Ok(self
            .decoder
            .zip(recipe)
            .map(|(decoder, recipe)| decoder.pins(recipe, mesh))
            .transpose()?
            .unwrap_or_default())
    }

    /// A recipe alone, on each mesh that suits it.
    fn of_recipe(&self, recipe: Recipe, cluster: &Cluster) -> Result<Vec<Candidate>, Error> {
        let candidate = |mesh| {
            let mut candidate = Candidate::new(mesh);
            candidate.pins = self.recipe_pins(Some(recipe), &candidate.mesh)?;
            Ok(candidate)
        };
        self.meshes(Some(recipe), cluster)?.into_iter().map(candidate).collect()
    }

    fn resolve(&self, mesh: &Mesh) -> Result<Resolved<'a>, Error> {
        self.hints.resolve(mesh, self.recipe_pins(self.options.recipe, mesh)?)
    }

    /// The user's recipe and hints, on each mesh to search.
    fn resolved(&self, cluster: &Cluster) -> Result<Vec<Resolved<'a>>, Error> {
        let mut meshes = self.meshes(self.options.recipe, cluster)?;
        if self.options.mesh.is_none() {
            meshes = self.hints.meshes(meshes, self.options.recipe.is_some(), cluster)?;
        }
        meshes.iter().map(|mesh| self.resolve(mesh)).collect()
    }

    /// `keep` picks among the hints, by their place.
    fn candidate(&self, resolved: &Resolved<'_>, keep: impl Fn(usize) -> bool) -> Candidate {
        let mut candidate = Candidate::new(resolved.mesh().clone());
        candidate.pins = [&resolved.pins(keep), self.pins].concat();
        candidate
    }

    fn candidates(&self, resolved: &[Resolved<'_>], keep: impl Fn(usize) -> bool) -> Vec<Candidate> {
        resolved.iter().map(|resolved| self.candidate(resolved, &keep)).collect()
    }

    fn fits(&self, used: &Memory) -> bool {
        used.peak <= self.subject.memory && self.subject.param_memory.is_none_or(|budget| used.parameters <= budget)
    }

    /// Why a search failed, naming the hints without which it would not have.
    fn failure(&self, error: SearchError, search: &Search<'_>, resolved: &[Resolved<'_>]) -> Error {
        let smallest = |keep: &dyn Fn(usize) -> bool| search.smallest(&self.candidates(resolved, keep), &self.limits());
        let count = self.options.hints.list().len();
        if let Ok(least) = smallest(&|_| true) {
            let blamed = culprits(count, |keep| smallest(keep).is_ok_and(|least| self.fits(&least)));
            let lines = blamed.iter().map(|culprit| format!("\n  {}", self.hints.blame(culprit, "does not fit")));
            return self.no_fit(&least, &lines.collect::<String>());
        }
        let blamed = culprits(count, |keep| smallest(keep).is_ok());
        if blamed.is_empty() {
            return match error {
                SearchError::NoFit => Error::bad("no plan meets all the pins together").help("drop some of them"),
                other => other.into(),
            };
        }
        let lines: String =
            blamed.iter().map(|one| format!("\n  {}", self.hints.blame(one, "cannot be met"))).collect();
        let recipe = self.options.recipe.map(|recipe| format!(" beside the recipe {recipe}")).unwrap_or_default();
        Error::bad(format!("no plan meets the hints{recipe}{lines}")).help(
            "drop or change what is named: an op needs some dims whole, such as a norm's last and a cache's tokens, \
             and reads its operands only in layouts that agree",
        )
    }

    /// `blamed` has a line for each hint that is in the way.
    fn no_fit(&self, smallest: &Memory, blamed: &str) -> Error {
        let Subject { cluster, memory, param_memory, .. } = self.subject;
        let plan = self.options.recipe.map_or("plan".to_owned(), |recipe| format!("{recipe} plan"));
        let (cause, flag, needed) = match param_memory.filter(|&budget| smallest.parameters > budget) {
            Some(budget) => {
                let (budget, needed) = (format_bytes(budget), format_bytes(smallest.parameters));
                let cause =
                    format!("{budget} of weights per rank on {cluster}\n  the smallest needs {needed} of weights");
                (cause, "--param-memory", smallest.parameters)
            }
            None => {
                let (budget, needed) = (format_bytes(*memory), breakdown(smallest));
                (format!("{budget} per rank on {cluster}\n  the smallest needs {needed}"), "--memory", smallest.peak)
            }
        };
        // Rounded up, so that the advice works when it is typed back.
        let size =
            |bytes: u64| if bytes < 1 << 24 { bytes.to_string() } else { format!("{}MiB", bytes.div_ceil(1 << 20)) };
        let both = flag != "--memory" && smallest.peak > *memory;
        let also = if both { format!(" --memory {}", size(smallest.peak)) } else { String::new() };
        let possible = if both { smallest.peak } else { needed } <= cluster.memory();
        let raise = possible.then(|| format!("{flag} {}{also} would fit", size(needed)));
        let grow = self.ranks_that_fit(smallest).map(|ranks| format!("{ranks} ranks would fit"));
        let help = match (raise, grow) {
            (Some(raise), Some(grow)) => format!("{grow}, and {raise}"),
            (raise, grow) => {
                raise.or(grow).unwrap_or("use more or larger devices, or a smaller batch or length".into())
            }
        };
        let help = if blamed.is_empty() { help } else { format!("drop or narrow what is named; otherwise, {help}") };
        Error::new(ErrorKind::NoFit, format!("no {plan} fits in {cause}{blamed}")).help(help)
    }

    /// The least doubling of the cluster on which a plan fits.
    fn ranks_that_fit(&self, smallest: &Memory) -> Option<usize> {
        let Subject { cluster, phases, memory, param_memory, .. } = self.subject;
        // More ranks on one machine share the same memory.
        if self.options.mesh.is_some() || (cluster.is_cpu() && self.options.memory.is_none() && smallest.peak > *memory)
        {
            return None;
        }
        let excess = ((smallest.parameters + smallest.cache) / memory.max(&1))
            .max(param_memory.map_or(0, |budget| smallest.parameters / budget.max(1)));
        let first = usize::try_from(excess).ok()?.max(2).checked_next_power_of_two()?;
        let growths = [first, first.saturating_mul(2), first.saturating_mul(4)];
        growths.into_iter().filter(|&growth| growth <= LARGEST_GROWTH).find_map(|growth| {
            let larger = cluster.with_devices(cluster.devices() * growth).ok()?;
            let mut candidates = self.candidates(&self.resolved(&larger).ok()?, |_| true);
            candidates.truncate(2);
            let smallest = Search::new(self.graph, &larger, phases).smallest(&candidates, &self.limits()).ok()?;
            self.fits(&smallest).then_some(larger.devices())
        })
    }
}

/// The meshes for FSDP over tensor parallelism, in which `tp` stays within a node as it does by hand.
fn two_axes(cluster: &Cluster) -> Result<Vec<Mesh>, Error> {
    let devices = cluster.devices();
    let minors = (2..devices.min(cluster.devices_per_node() + 1)).rev().filter(|&minor| devices.is_multiple_of(minor));
    let meshes =
        minors.map(|minor| Mesh::new([("dp", devices / minor), ("tp", minor)])).collect::<Result<Vec<_>, _>>()?;
    if meshes.is_empty() {
        let cause = format!("fsdp+tp needs two mesh axes, and {cluster} cannot be arranged so");
        return Err(Error::bad(cause).help("use --recipe tp or fsdp, or give a --mesh"));
    }
    Ok(meshes)
}

/// A recipe's best plan within the budgets, or else beyond them; and whether it fits.
fn try_recipe(search: &Search<'_>, candidates: &[Candidate], limits: &Limits<'_>) -> Option<(Found, bool)> {
    let mut unlimited = *limits;
    (unlimited.memory, unlimited.param_memory) = (Some(u64::MAX), None);
    let within = search.best(candidates, limits).map(|found| (found, true));
    within.or_else(|_| search.best(candidates, &unlimited).map(|found| (found, false))).ok()
}
