//! Why a search found no plan, and what would give one.

use shardwright_base::{Error, ErrorKind};
use shardwright_comm::{Cluster, format_bytes};
use shardwright_ir::Recompute;
use shardwright_models::Recipe;
use shardwright_passes::Memory;
use shardwright_search::Search;
use shardwright_targets::{Target, torch};

use crate::hints::{BoundHints, Resolved, culprits};
use crate::meshes::Freedom;
use crate::round::{Planner, Round};
use crate::{Request, Task};

/// When nothing fits, clusters of up to so many times the devices are tried for the advice.
const LARGEST_GROWTH: usize = 1024;
/// Of a larger cluster's meshes, so many are tried at first. Under a time limit, no more are tried on any cluster.
const FEW_MESHES: usize = 2;
/// A budget of fewer bytes than this was surely meant to have a unit.
const FEWEST_MEANT_BYTES: u64 = 1024;

/// A round, with its position among the numbers of micro-batches.
struct NumberedRound {
    position: usize,
    round: Round,
}

impl NumberedRound {
    fn ask<T>(&self, request: &Request, ask: impl FnOnce(&Planner<'_>) -> T) -> Result<T, Error> {
        let hints = BoundHints::new(&request.hints, self.round.graph())?;
        Ok(ask(&Planner { round: &self.round, is_first_round: self.position == 0, hints: &hints, request }))
    }
}

/// Why no round has a plan, told of the round with the smallest one.
pub(crate) fn no_plan(request: &Request, counts: &[usize], make: impl Fn(usize) -> Result<Round, Error>) -> Error {
    let told =
        smallest_round(request, counts, make).and_then(|round| round.ask(request, |planner| planner.failure(None)));
    told.unwrap_or_else(|error| error)
}

/// The round with the smallest plan is the last that has a mesh, or else the first, which may need no f32 sums of gradients.
fn smallest_round(
    request: &Request,
    counts: &[usize],
    make: impl Fn(usize) -> Result<Round, Error>,
) -> Result<NumberedRound, Error> {
    let first_with_a_mesh = |positions: &mut dyn Iterator<Item = usize>| {
        for position in positions {
            let round = NumberedRound { position, round: make(counts[position])? };
            if !round.ask(request, |planner| planner.requested_meshes(&request.cluster, Freedom::Roles))??.is_empty() {
                return Ok(Some(round));
            }
        }
        Ok::<_, Error>(None)
    };
    let first = first_with_a_mesh(&mut (0..counts.len()))?.ok_or_else(|| Error::bad("there is no mesh to search"))?;
    let Some(last) = first_with_a_mesh(&mut (first.position + 1..counts.len()).rev())? else { return Ok(first) };
    let peak = |round: &NumberedRound| {
        round.ask(request, |planner| {
            planner.smallest_on(&request.cluster, usize::MAX).map_or(u64::MAX, |memory| memory.peak)
        })
    };
    Ok(if peak(&last)? < peak(&first)? { last } else { first })
}

impl Planner<'_> {
    fn fits(&self, used: &Memory) -> bool {
        let Task { memory, param_memory, .. } = self.round.task;
        used.peak <= memory && param_memory.is_none_or(|budget| used.parameters <= budget)
    }

    fn most_meshes(&self) -> usize {
        if self.request.effort.time_limit.is_some() { FEW_MESHES } else { usize::MAX }
    }

    /// The smallest plan on the first so many meshes of a cluster.
    fn smallest_on(&self, cluster: &Cluster, meshes: usize) -> Option<Memory> {
        let mut candidates = self.requested(cluster, Freedom::Roles).ok()?;
        candidates.truncate(meshes.min(self.most_meshes()));
        self.search(cluster).ok()?.smallest(&candidates, &self.limits()).ok()
    }

    /// Why a search failed, naming the hints without which it would not have. `conflict` is what the search itself said.
    pub(crate) fn failure(&self, conflict: Option<Error>) -> Error {
        let cluster = &self.round.task.cluster;
        let explained = self.search(cluster).and_then(|search| {
            let mut resolved = self.resolved(cluster, Freedom::Roles)?;
            // Hints may suit only some of the meshes.
            resolved.truncate(if self.request.hints.is_empty() { self.most_meshes() } else { usize::MAX });
            Ok(self.blame(conflict, &search, &resolved))
        });
        explained.unwrap_or_else(|error| error)
    }

    fn blame(&self, conflict: Option<Error>, search: &Search<'_>, resolved: &[Resolved<'_>]) -> Error {
        let smallest = |keep: &dyn Fn(usize) -> bool| -> Result<Memory, Error> {
            Ok(search.smallest(&self.candidates(resolved, Freedom::Roles, keep)?, &self.limits())?)
        };
        let count = self.request.hints.list().len();
        if let Ok(least) = smallest(&|_| true) {
            let blamed = culprits(count, |keep| smallest(keep).is_ok_and(|least| self.fits(&least)));
            let lines = blamed.iter().map(|culprit| format!("\n  {}", self.hints.blame(culprit, "does not fit")));
            return self.no_fit(&least, &lines.collect::<String>());
        }
        let blamed = culprits(count, |keep| smallest(keep).is_ok());
        if blamed.is_empty() {
            return conflict.unwrap_or(Error::bad("no plan meets all the pins together").help("drop some of them"));
        }
        let lines: String =
            blamed.iter().map(|one| format!("\n  {}", self.hints.blame(one, "cannot be met"))).collect();
        let recipe = self.request.recipe.map(|recipe| format!(" beside the recipe {recipe}")).unwrap_or_default();
        if self.request.target == Target::Torch {
            return Error::bad(format!("no plan for PyTorch meets the hints{recipe}{lines}")).help(torch::LIMITS);
        }
        if let Some(zero) = self.request.zero() {
            return Error::bad(format!("no plan meets the hints{recipe} with --zero {zero}{lines}"))
                .help("drop or change what is named, or drop --zero: ops read every weight whole along its axis");
        }
        Error::bad(format!("no plan meets the hints{recipe}{lines}")).help(
            "drop or change what is named: an op needs some dims whole, such as a norm's last and a cache's tokens, \
             and reads its operands only in layouts that agree",
        )
    }

    /// `blamed` has a line for each hint that is in the way.
    fn no_fit(&self, smallest: &Memory, blamed: &str) -> Error {
        let Task { cluster, memory, param_memory, .. } = &self.round.task;
        let plan = self.request.recipe.map_or("plan".to_owned(), |recipe| format!("{recipe} plan"));
        let (cause, flag, needed) = match param_memory.filter(|&budget| smallest.parameters > budget) {
            Some(budget) => {
                let (budget, needed) = (format_bytes(budget), format_bytes(smallest.parameters));
                let cause =
                    format!("{budget} of weights per rank on {cluster}\n  the smallest needs {needed} of weights");
                (cause, "--param-memory", smallest.parameters)
            }
            None => {
                let (budget, needed) = (format_bytes(*memory), memory_breakdown(smallest));
                (format!("{budget} per rank on {cluster}\n  the smallest needs {needed}"), "--memory", smallest.peak)
            }
        };

        let both = flag != "--memory" && smallest.peak > *memory;
        let also = if both { format!(" --memory {}", flag_value(smallest.peak)) } else { String::new() };
        let possible = if both { smallest.peak } else { needed } <= self.request.usable_memory(cluster);
        let raise = possible.then(|| format!("{flag} {}{also} would fit", flag_value(needed)));
        let grow = self.ranks_that_fit(smallest).map(|ranks| format!("{ranks} ranks would fit"));
        let help = match (raise, grow) {
            (Some(raise), Some(grow)) => format!("{grow}, and {raise}"),
            (raise, grow) => raise.or(grow).unwrap_or_else(|| self.last_resorts(smallest, flag == "--memory")),
        };
        let help =
            self.looser(flag == "--memory").map_or(help.clone(), |looser| format!("{looser}; otherwise, {help}"));
        let help = if blamed.is_empty() { help } else { format!("drop or narrow what is named; otherwise, {help}") };
        let notes: String = self.notes_on_the_cause().map(|note| format!("\n  {note}")).collect();
        Error::new(ErrorKind::NoFit, format!("no {plan} fits in {cause}{notes}{blamed}")).help(help)
    }

    /// What the sizes alone do not show.
    fn notes_on_the_cause(&self) -> impl Iterator<Item = String> {
        let request = self.request;
        let budgets = [request.memory, request.param_memory].into_iter().flatten();
        let bare_number = budgets.min().filter(|bytes| (1..FEWEST_MEANT_BYTES).contains(bytes));
        let shards_first_dims =
            request.recipe.map_or(request.target == Target::Torch && request.train.is_some(), |recipe| {
                matches!(recipe, Recipe::Fsdp | Recipe::FsdpTp)
            });
        let has_skipped_meshes = request.effort.time_limit.is_some() && request.mesh.is_none();
        let experts = self.round.experts().filter(|&experts| shards_first_dims && experts < request.cluster.devices());
        let notes = [
            bare_number.map(|bytes| format!("a size with no unit is in bytes; for gibibytes, write {bytes}GiB")),
            experts.map(|experts| format!("FSDP shards a layer's {experts} experts over at most {experts} ranks")),
            has_skipped_meshes
                .then(|| "that is the smallest on a few meshes; without --time-limit, all are tried".to_owned()),
        ];
        notes.into_iter().flatten()
    }

    /// The advice where no budget and no larger cluster is known to fit.
    fn last_resorts(&self, smallest: &Memory, counts_everything: bool) -> String {
        let whatever_the_batch = smallest.parameters + smallest.gradients + smallest.optimizer;
        let mut advice = "use more or larger devices".to_owned();
        if counts_everything && whatever_the_batch < self.round.task.memory {
            advice += ", or a smaller batch or length";
        }
        if self.request.is_local {
            advice += "; `plan` takes other devices than this machine's, as in --cluster h100:64";
        }
        advice
    }

    /// The training flags that hold the plan above what the search could reach. Only ZeRO 3 shrinks the weights.
    fn looser(&self, counts_everything: bool) -> Option<String> {
        let train = self.round.task.train.as_ref()?;
        let zero = train.zero.as_ref().is_some_and(|zero| zero.stage() < 3).then_some("--zero 3");
        let recompute = train.recompute.is_some_and(|mode| mode != Recompute::Full).then_some("--recompute auto");
        let can_cut =
            self.round.task.workload.training().zip(train.accumulate).is_some_and(|(whole, count)| count < whole.batch);
        let cut = if self.request.has_balance_loss {
            "`output_router_logits` false in the config, since its balance loss rules out micro-batches"
        } else {
            "a larger --accumulate"
        };
        let others = [recompute, can_cut.then_some(cut)].into_iter().filter(|_| counts_everything);
        let flags: Vec<&str> = [zero].into_iter().chain(others).chain([self.more_ways_to_split()]).flatten().collect();
        (!flags.is_empty()).then(|| format!("try {}", flags.join(", or ")))
    }

    /// The flag that would let a language model be split in ways that have not been tried.
    fn more_ways_to_split(&self) -> Option<&'static str> {
        let request = self.request;
        let ranks = request.cluster.devices();
        let least_bytes = self.search(&request.cluster).ok()?.least_state_bytes(ranks);
        if ranks == 1 || self.round.task.inputs.sequence.is_empty() || least_bytes > self.round.task.memory {
            return None;
        }
        // A plan that is left open has had its stages tried.
        let lacks_stages =
            request.stages.degree.is_none() && !request.leaves_the_plan_open() && !self.stage_counts().is_empty();
        if request.target == Target::Torch && self.round.graph().has_frozen_weights() {
            Some("--target native, which has cp and ep")
        } else if request.target == Target::Torch {
            Some("--target native, megatron or torchtitan, which have cp, ep and stages")
        } else if request.recipe.is_some() {
            Some("it without --recipe")
        } else {
            (lacks_stages && request.hints.is_empty()).then_some("--pp auto")
        }
    }

    /// A doubling of the cluster on which a plan fits, where none was found on half as many ranks.
    fn ranks_that_fit(&self, smallest: &Memory) -> Option<usize> {
        let Task { cluster, memory, param_memory, .. } = &self.round.task;
        // More ranks on one machine share the same memory.
        let has_fixed_ranks = self.request.mesh.is_some() || self.request.degrees.given().count() == 3;
        if has_fixed_ranks || (cluster.is_cpu() && self.request.memory.is_none() && smallest.peak > *memory) {
            return None;
        }
        let excess = ((smallest.peak - smallest.arena) / memory.max(&1))
            .max(param_memory.map_or(0, |budget| smallest.parameters / budget.max(1)));
        let first = usize::try_from(excess).ok()?.max(2).checked_next_power_of_two()?;
        let fits_on = |growth: usize, meshes: usize| {
            let larger = cluster.with_devices(cluster.devices() * growth).ok();
            larger.and_then(|larger| self.smallest_on(&larger, meshes)).is_some_and(|least| self.fits(&least))
        };
        let growths = [first, first.saturating_mul(2), first.saturating_mul(4)];
        let growth = growths.into_iter().find(|&growth| growth <= LARGEST_GROWTH && fits_on(growth, FEW_MESHES))?;
        let half_would_do = growth > first && fits_on(growth / 2, usize::MAX);
        Some(cluster.devices() * if half_would_do { growth / 2 } else { growth })
    }
}

/// Rounded up, so that the advice works when it is typed back.
pub(crate) fn flag_value(bytes: u64) -> String {
    if bytes < 1 << 24 { bytes.to_string() } else { format!("{}MiB", bytes.div_ceil(1 << 20)) }
}

/// A peak, and what it is made of.
pub fn memory_breakdown(memory: &Memory) -> String {
    let parts = [
        ("weights", memory.parameters),
        ("gradients", memory.gradients),
        ("optimizer", memory.optimizer),
        ("KV cache", memory.cache),
        ("activations", memory.arena),
    ];
    let parts = parts.iter().filter(|part| part.1 > 0).map(|(name, bytes)| format!("{name} {}", format_bytes(*bytes)));
    format!("{}: {}", format_bytes(memory.peak), parts.collect::<Vec<_>>().join(", "))
}
