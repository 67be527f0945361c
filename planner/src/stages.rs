//! Pipeline stages in a request: how many may be tried, on which meshes, and with how many micro-batches.

use std::fmt;
use std::str::FromStr;

use shardwright_base::{Error, ErrorKind, ensure};
use shardwright_comm::format_bytes;
use shardwright_ir::{Mesh, Schedule};
use shardwright_passes::stages::MAX_TASKS;
use shardwright_passes::{Memory, Program};
use shardwright_search::{Arrangement, StageSettings, data_degree, inner_degrees};
use shardwright_targets::Target;

use crate::advice::{flag_value, memory_breakdown};
use crate::meshes::{Freedom, is_named};
use crate::round::Planner;
use crate::{Request, Task};

/// The name of the axis of a `--mesh` that counts the stages.
pub(crate) const AXIS: &str = "pp";
/// The most stages that `--pp auto` tries. The deepest published pipeline has 64.
const MOST_SEARCHED_STAGES: usize = 64;

/// Of more arrangements than this, those with fewer micro-batches than stages are left out. Each takes about 15 ms.
const FEW_ARRANGEMENTS: usize = 32;

/// The number of pipeline stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PipelineDegree {
    /// Whichever is fastest, which may be one.
    Auto,
    /// So many.
    Exactly(usize),
}

impl fmt::Display for PipelineDegree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Exactly(stages) => write!(f, "{stages}"),
        }
    }
}

impl FromStr for PipelineDegree {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().parse() {
            Ok(stages @ 1..) => Ok(Self::Exactly(stages)),
            _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(Error::bad("give a number of stages from 1, or `auto`")),
        }
    }
}

/// What the user has asked of the stages.
#[derive(Clone, Debug, Default)]
pub struct StageRequest {
    /// Without it, stages are tried only where nothing else fits.
    pub degree: Option<PipelineDegree>,
    /// All else about them.
    pub settings: StageSettings,
}

impl StageRequest {
    /// The number of stages, if the user has fixed one above 1.
    pub fn fixed(&self) -> Option<usize> {
        if let Some(PipelineDegree::Exactly(stages @ 2..)) = self.degree { Some(stages) } else { None }
    }
}

/// An arrangement, with the mesh of its stages.
#[derive(Clone)]
pub(crate) struct Arranged {
    pub(crate) arrangement: Arrangement,
    pub(crate) mesh: Mesh,
    /// Set if it holds all layers to an `ep` that the user has left open.
    pub(crate) ep: Option<usize>,
}

impl Planner<'_> {
    /// The request with the axis `pp` of its mesh as stages, unless a hint or a pin may need it as an axis.
    pub(crate) fn with_stages_of_the_mesh(&self) -> Result<Option<Request>, Error> {
        let request = self.request;
        let Some(mesh) = &request.mesh else { return Ok(None) };
        let is_taken = is_named(AXIS, &self.hints.axes())
            || request.zero().is_some_and(|zero| zero.axis() == Some(AXIS))
            || !self.round.pins().is_empty();
        let stages = mesh.axis(AXIS).ok().filter(|_| !is_taken).map_or(1, |axis| axis.size());
        if let Some(asked) = request.stages.degree.filter(|&asked| asked != PipelineDegree::Exactly(stages)) {
            return Err(Error::bad(format!("the mesh {mesh} conflicts with --pp {asked}"))
                .help("drop --pp: a mesh gives the stages by its axis `pp`, as in --mesh pp=2,tp=4"));
        }
        if stages == 1 {
            return Ok(None);
        }
        ensure!(
            !mesh.has_device_order(),
            "the mesh {mesh} has both pipeline stages and a device order";
            "drop the order: each stage has neighbouring devices"
        );
        let others: Vec<(String, usize)> =
            mesh.axes().map(|axis| (mesh.name(axis), axis.size())).filter(|(name, _)| name != AXIS).collect();
        let lone_axis = if request.train.is_some() { "dp" } else { "tp" };
        let mut staged = request.clone();
        staged.mesh = Some(if others.is_empty() { Mesh::new([(lone_axis, 1)]) } else { Mesh::new(others) }?);
        staged.stages.degree = Some(PipelineDegree::Exactly(stages));
        Ok(Some(staged))
    }

    /// Fails on stages that the request rules out.
    pub(crate) fn check_stages(&self) -> Result<(), Error> {
        let request = self.request;
        let StageSettings { schedule, virtual_stages, .. } = request.stages.settings;
        ensure!(request.stages.degree != Some(PipelineDegree::Exactly(0)), "--pp is 0, and must be at least 1");
        ensure!(virtual_stages != Some(0), "--virtual-stages is 0, and must be at least 1");
        if let Some((schedule, count @ 2..)) = schedule.zip(virtual_stages) {
            ensure!(
                schedule == Schedule::Interleaved,
                "--virtual-stages {count} conflicts with --schedule {schedule}";
                "use --schedule interleaved, or drop --virtual-stages"
            );
        }
        let Some(stages) = request.stages.fixed() else { return Ok(()) };
        ensure!(
            request.target == Target::Native,
            "the target {} has no pipeline stages", request.target;
            "use --target native, megatron or torchtitan; or drop --pp, and give an axis `pp` of --mesh another name"
        );
        ensure!(!self.round.graph().has_frozen_weights(), "a plan with frozen weights has no pipeline stages"; "drop --pp");
        ensure!(
            request.train.is_some() || virtual_stages.is_none_or(|count| count == 1),
            "--virtual-stages applies only to training";
            "add --train, or drop it"
        );
        let ranks = request.cluster.devices();
        ensure!(
            ranks.is_multiple_of(stages),
            "--pp {stages} does not divide the {ranks} ranks";
            "dp x cp x tp x pp is the number of ranks; use one of its divisors, or --pp auto"
        );
        let within = format!("on each of {stages} stages");
        Ok(request.degrees.check(ranks / stages).map_err(|error| error.within(within))?)
    }

    /// The numbers of stages above 1 that may be tried.
    pub(crate) fn stage_counts(&self) -> Vec<usize> {
        let request = self.request;
        if let Some(stages) = request.stages.fixed() {
            return vec![stages];
        }
        let is_open = request.stages.degree.is_none_or(|degree| degree == PipelineDegree::Auto);
        let may_have_stages = request.target == Target::Native && !self.round.graph().has_frozen_weights();
        if !is_open || request.mesh.is_some() || !may_have_stages {
            return Vec::new();
        }
        let ranks = request.cluster.devices();
        let suits = |&stages: &usize| ranks.is_multiple_of(stages) && request.degrees.check(ranks / stages).is_ok();
        (2..=MOST_SEARCHED_STAGES).filter(suits).collect()
    }

    /// The arrangements to search, those that replicate the least first. This round has `first_count` micro-batches.
    pub(crate) fn arrangements(&self, first_count: usize) -> Result<Vec<Arranged>, Error> {
        let request = self.request;
        let mut all = Vec::new();
        for stages in self.stage_counts() {
            let cluster = request.cluster.with_devices(request.cluster.devices() / stages)?;
            let meshes = match self.meshes_of_the_degrees(&cluster, Freedom::Roles) {
                Err(error) if request.stages.fixed().is_some() => return Err(error),
                meshes => meshes.unwrap_or_default(),
            };
            for mesh in self.suited_to_stages(meshes) {
                let mut micro_batches = self.micro_batch_counts(&mesh, first_count);
                if micro_batches.len() > 1 {
                    micro_batches.retain(|&count| count * stages <= MAX_TASKS / 4);
                }
                if !micro_batches.is_empty() {
                    all.push(Arranged { arrangement: Arrangement { stages, micro_batches }, mesh, ep: None });
                }
            }
        }
        if request.train.is_some() {
            let batch = self.round.task.workload.batch_of_one_run().unwrap_or(1) * first_count;
            keep_if_any(&mut all, |one| data_degree(&one.mesh) * one.arrangement.micro_batches[0] <= batch);
            if all.len() > FEW_ARRANGEMENTS {
                keep_if_any(&mut all, |one| one.arrangement.micro_batches[0] >= one.arrangement.stages);
            }
        }
        all.sort_by_key(|one| {
            (data_degree(&one.mesh) * one.mesh.axis("cp").map_or(1, |cp| cp.size()), one.arrangement.stages)
        });
        Ok(all)
    }

    /// A second data axis serves ZeRO 3, which a pipeline seldom needs. But it also keeps the experts' traffic within a node.
    fn suited_to_stages(&self, mut meshes: Vec<Mesh>) -> Vec<Mesh> {
        let has_two = |mesh: &Mesh| mesh.axis("dp_outer").is_ok();
        if self.request.mesh.is_some() || self.request.degrees.settings.ep > Some(1) {
            return meshes;
        }
        if self.round.experts().is_none() {
            meshes.retain(|mesh| !has_two(mesh));
            return meshes;
        }
        let with_two: Vec<[usize; 2]> = meshes.iter().filter(|mesh| has_two(mesh)).map(inner_degrees).collect();
        meshes.retain(|mesh| has_two(mesh) || !with_two.contains(&inner_degrees(mesh)));
        meshes
    }

    /// Those that give every replica an equal part of a micro-batch, descending; or else that give each some part.
    fn micro_batch_counts(&self, mesh: &Mesh, first_count: usize) -> Vec<usize> {
        let Some((train, samples)) = self.request.train.as_ref().zip(self.round.task.workload.batch_of_one_run())
        else {
            return vec![first_count];
        };
        let batch = samples * first_count;
        let replicas = data_degree(mesh);
        let small = (1..=batch.isqrt()).filter(|&count| batch.is_multiple_of(count));
        let mut counts: Vec<usize> = small.flat_map(|count| [count, batch / count]).collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));
        counts.dedup();
        counts.retain(|&count| train.accumulate.is_none_or(|given| given == count));
        counts
            .retain(|&count| train.micro_batch.is_none_or(|given| given.checked_mul(replicas) == Some(batch / count)));
        keep_if_any(&mut counts, |&count| batch / count >= replicas.min(batch));
        keep_if_any(&mut counts, |&count| (batch / count).is_multiple_of(replicas));
        counts
    }
}

fn keep_if_any<T>(items: &mut Vec<T>, is_usual: impl Fn(&T) -> bool) {
    if items.iter().any(&is_usual) {
        items.retain(is_usual);
    }
}

/// Why no pipeline of the user's number of stages was found, given the smallest.
pub(crate) fn no_fit(task: &Task, smallest: &Program) -> Error {
    let stages = smallest.stage_count();
    let memory = smallest.memory();
    let weights = smallest.most_parameter_bytes();
    let mut flags = Vec::new();
    let (budget, needs) = match task.param_memory.filter(|&budget| weights > budget) {
        Some(budget) => {
            flags.push(format!("--param-memory {}", flag_value(weights)));
            (format!("{} of weights", format_bytes(budget)), format!("{} of weights", format_bytes(weights)))
        }
        None => (format_bytes(task.memory), memory_breakdown(&memory)),
    };
    flags.extend((memory.peak > task.memory).then(|| format!("--memory {}", flag_value(memory.peak))));
    let cause = format!(
        "no plan with {stages} stages was found to fit in {budget} per rank on {}\n  the smallest needs {needs}",
        task.cluster
    );
    let mut help = if memory.peak <= task.cluster.usable_memory() {
        format!("{} would fit", flags.join(" "))
    } else {
        "use more or larger devices".to_owned()
    };
    // Other stages could only deal the same weights and state out more evenly.
    let mean = |bytes: fn(Memory) -> u64| {
        (0..stages).map(|stage| bytes(smallest.memory_of(stage))).sum::<u64>() / stages as u64
    };
    let has_room_for_the_weights = task.param_memory.is_none_or(|budget| mean(|memory| memory.parameters) <= budget);
    if has_room_for_the_weights && mean(|memory| memory.peak - memory.arena) <= task.memory {
        help += "; or try --pp auto, to have the stages searched";
    }
    Error::new(ErrorKind::NoFit, cause).help(help)
}
