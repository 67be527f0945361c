//! A loaded training step, with the weights and optimizer state that it updates.

mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use shardwright_cpu::{Key, floats};
use shardwright_ir::{self as ir, DType, Layout, Mesh, Tensor, TensorType, Weights};
use shardwright_passes::{Program, Source, TrainingStep};

pub use self::settings::{Counters, Held, Hyperparameters, StepOutcome};
use crate::assembly::Assembly;
use crate::copy::Transfer;
use crate::rank::{MicroBatch, is_first_holder};
use crate::team::Team;
use crate::{Error, load};

/// A buffer that holds something of a weight between steps.
struct Persistent {
    held: Held,
    stage: usize,
    buffer: usize,
    ty: TensorType,
    layout: Layout,
}

/// Every rank of a program that trains. A step allocates nothing.
///
/// In a [`Job`](crate::Job) it holds this process's rank alone. Every rank makes the same calls with the same
/// micro-batches, except to [`with_shard`](Self::with_shard), and gets the same results.
pub struct Trainer {
    team: Team,
    mesh: Mesh,
    step: TrainingStep,
    /// For each pipeline stage, the buffer of the sum of the gradients' squares.
    squares: Vec<usize>,
    /// The buffer of a micro-batch's loss.
    loss: usize,
    /// What the stages hold of each weight, from the first stage on.
    persistent: BTreeMap<String, Vec<Persistent>>,
    counters: Counters,
    /// The loss scale that the gradients carry.
    last_scale: f32,
}

impl Trainer {
    /// Starts the ranks, with the optimizer's moments at zero. Each reads only its own slices of the weights.
    pub fn new(program: &Program, weights: &dyn Weights) -> Result<Self, Error> {
        Self::start(program, weights, &[], Counters::default())
    }

    /// Goes on from an earlier run, under this or any other plan.
    ///
    /// `moments` has a source for each of the optimizer's moments, which is read under the weights' own names.
    pub fn resume(
        program: &Program,
        weights: &dyn Weights,
        moments: &[&dyn Weights],
        counters: Counters,
    ) -> Result<Self, Error> {
        let step = step_of(program)?;
        let (optimizer, given) = (step.training.optimizer, moments.len());
        if given != optimizer.moments() {
            let error =
                ir::Error::new(format!("{optimizer} keeps {} moments, but {given} were given", optimizer.moments()));
            return Err(error.with_help("resume with the optimizer that the run began with").into());
        }
        counters.check()?;
        for trained in &step.weights {
            for (index, (&source, &buffer)) in moments.iter().zip(&trained.moments).enumerate() {
                let checked = load::check(source, &trained.name, &program.buffers()[buffer].ty);
                checked.map_err(|error| error.within(format!("moment {index}")))?;
            }
        }
        Self::start(program, weights, moments, counters)
    }

    fn start(
        program: &Program,
        weights: &dyn Weights,
        moments: &[&dyn Weights],
        counters: Counters,
    ) -> Result<Self, Error> {
        let (step, buffers) = (step_of(program)?.clone(), program.buffers());
        let keep = |(held, buffer): (Held, usize)| Persistent {
            held,
            stage: program.stage_of_buffer(buffer),
            buffer,
            ty: buffers[buffer].ty.clone(),
            layout: buffers[buffer].layout.clone(),
        };
        let mut persistent: BTreeMap<String, Vec<Persistent>> = BTreeMap::new();
        for trained in (0..program.stage_count()).flat_map(|stage| program.trained_on(stage)) {
            if buffers[trained.weight].ty.dtype() != DType::F32 {
                let error = ir::Error::new(format!("`{}` has 16 bits, and no f32 master to update", trained.name));
                return Err(error.with_help("run the amp pass").into());
            }
            let moments = trained.moments.iter().enumerate().map(|(index, &buffer)| (Held::Moment(index), buffer));
            let all = [(Held::Weight, trained.weight), (Held::Gradient, trained.gradient)].into_iter().chain(moments);
            persistent.entry(trained.name.clone()).or_default().extend(all.map(keep));
        }
        for (index, buffer) in buffers.iter().enumerate() {
            if let Some(Source::Parameter(name)) = &buffer.source {
                let known = persistent.entry(name.clone()).or_default();
                if known.iter().all(|known| known.held == Held::Weight) {
                    known.push(keep((Held::Weight, index)));
                }
            }
        }
        let squares = match program.stages() {
            Some(stages) => stages.stages.iter().filter_map(|stage| stage.squares).collect(),
            None => vec![step.squares],
        };
        Ok(Self {
            team: Team::new(program, weights, moments)?,
            mesh: program.mesh().clone(),
            step,
            squares,
            loss: program.outputs()[0].1,
            persistent,
            counters,
            last_scale: 1.0,
        })
    }

    /// Runs forward and backward on each micro-batch, and updates the weights.
    ///
    /// There must be as many micro-batches as the plan accumulates. The step's loss is the sum of their first outputs
    /// over `count`, such as the number of tokens that have a label; with a count of 0, it and its gradients are 0.
    /// A step that fails on its inputs changes neither the weights, the moments nor the counters.
    pub fn step(
        &mut self,
        micro_batches: &[&[(&str, &Tensor)]],
        count: f32,
        settings: &Hyperparameters,
    ) -> Result<StepOutcome, Error> {
        let (planned, given) = (self.step.training.accumulation, micro_batches.len());
        self.team.agree("training step", |step| step.shown((given, count, settings, self.counters)))?;
        if given != planned {
            return Err(ir::Error::new(format!("the plan takes {planned} micro-batches a step, not {given}")).into());
        }
        settings.check()?;
        settings::not_negative("the count", count)?;
        let (scale, share) =
            (self.counters.scale(self.step.scales_loss), if count > 0.0 { 1.0 / f64::from(count) } else { 0.0 });
        let rule = settings.rule(scale, self.counters.updates.saturating_add(1));
        let (seed, key) =
            ((f64::from(scale) * share) as f32, Key::default().with(settings.seed).with(self.counters.steps));
        let mut sum = 0.0;
        for (index, inputs) in micro_batches.iter().enumerate() {
            self.team.bind(inputs).map_err(|error| error.within(format!("micro-batch {index}")))?;
            self.last_scale = scale;
            self.team.feed(inputs, Some(MicroBatch { index, is_last: index + 1 == given, seed, key, rule }))?;
            if self.stages() == 1 {
                self.team.run()?;
                sum += f64::from(self.scalar(self.loss)?);
            }
        }
        if self.stages() > 1 {
            sum = self.run_the_pipeline()?;
        }
        let own_stage = self.team.held().start / self.mesh.ranks();
        let grad_norm = rule.norm(self.scalar(self.squares[own_stage])?);
        let skipped = !grad_norm.is_finite();
        self.counters.count(skipped, self.step.scales_loss);
        Ok(StepOutcome { loss: if count > 0.0 { (sum * share) as f32 } else { 0.0 }, grad_norm, skipped })
    }

    fn stages(&self) -> usize {
        self.squares.len()
    }

    /// Runs all the micro-batches that were fed, and returns the sum of their losses, which only the last stage has.
    fn run_the_pipeline(&self) -> Result<f64, Error> {
        self.team.run()?;
        let sum = self.team.ranks().last().map_or(0.0, |rank| rank.summed_loss());
        let Some(job) = self.team.job else { return Ok(sum) };
        Ok(bytemuck::pod_read_unaligned(&job.all_gather("loss", &sum.to_ne_bytes())?[job.ranks() - 1]))
    }

    /// What has been counted so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Lends one rank's shard, row-major as [`Shard`](ir::Shard) describes, with the whole tensor's type and layout.
    ///
    /// A weight that the loss does not depend on has only [`Held::Weight`]. A gradient still carries the loss scale.
    /// In a pipeline, ranks count on from stage to stage, and only those that [hold](Self::holds) a weight have a shard.
    /// The rank is locked meanwhile, so `read` must not ask this trainer for a tensor.
    pub fn with_shard<R>(
        &self,
        rank: usize,
        name: &str,
        held: Held,
        read: impl FnOnce(&TensorType, &Layout, &[u8]) -> R,
    ) -> Result<R, Error> {
        if rank >= self.stages() * self.mesh.ranks() {
            return Err(ir::Error::new(format!("the mesh {} has no rank {rank}", self.mesh)).into());
        }
        if !self.team.held().contains(&rank) {
            let error = ir::Error::new(format!("rank {rank} is another process"));
            return Err(error.with_help("ask for this process's own rank, or gather the tensor").into());
        }
        self.find(name, held)?;
        let stage = rank / self.mesh.ranks();
        let own = self.persistent[name].iter().find(|one| (one.held, one.stage) == (held, stage));
        let elsewhere = || ir::Error::new(format!("rank {rank} is on stage {stage}, which does not hold `{name}`"));
        let Persistent { buffer, ty, layout, .. } = own.ok_or_else(elsewhere)?;
        self.team.with_shard(rank, *buffer, |shard| read(ty, layout, shard))
    }

    /// Whether a rank has a shard of a weight. Without pipeline stages, every rank has one of each.
    pub fn holds(&self, rank: usize, name: &str) -> bool {
        self.persistent.get(name).into_iter().flatten().any(|one| one.stage == rank / self.mesh.ranks())
    }

    /// The type of a whole tensor, and its layout. Unlike its bytes, they need not be fetched from a GPU.
    pub fn layout(&self, name: &str, held: Held) -> Result<(&TensorType, &Layout), Error> {
        Ok(self.find(name, held).map(|persistent| (&persistent.ty, &persistent.layout))?)
    }

    /// The whole tensor as f32. A gradient comes without the loss scale, and unclipped.
    pub fn gather(&self, name: &str, held: Held) -> Result<Tensor, Error> {
        self.gather_for(name, held, false)
    }

    /// As [`gather`](Self::gather), but in a job only rank 0 gets the tensor, and the others an empty one.
    #[doc(hidden)]
    pub fn gather_on_first(&self, name: &str, held: Held) -> Result<Tensor, Error> {
        self.gather_for(name, held, true)
    }

    fn gather_for(&self, name: &str, held: Held, only_first: bool) -> Result<Tensor, Error> {
        self.team.agree("tensor to gather", |tensor| tensor.shown((name, held, only_first)))?;
        let (Persistent { stage, buffer, ty, layout, .. }, mesh) = (self.find(name, held)?, &self.mesh);
        let shape = if only_first && self.team.held().start > 0 { [0].into_iter().collect() } else { ty.shape(&[]) };
        let (mut whole, all) = (Tensor::zeros(ty.dtype(), &shape)?, Layout::replicated().shard(ty, mesh, 0));
        if let Some(job) = self.team.job {
            let assembly = Assembly::new(job, ty, layout, mesh, *stage);
            let mut assembly = if only_first { assembly.for_first() } else { assembly };
            self.team.assemble(&mut assembly, *buffer, &[], whole.bytes_mut())?;
        } else {
            for rank in (0..mesh.ranks()).filter(|&rank| is_first_holder(layout, mesh, rank)) {
                let transfer = Transfer::new(ty, &layout.shard(ty, mesh, rank), &all);
                self.team.with_shard(stage * mesh.ranks() + rank, *buffer, |shard| {
                    transfer.copy(&[], shard, whole.bytes_mut())
                })?;
            }
        }
        if ty.dtype() != DType::F32 {
            whole = whole.cast(DType::F32)?;
        }
        if held == Held::Gradient {
            floats(whole.bytes_mut()).iter_mut().for_each(|gradient| *gradient /= self.last_scale);
        }
        Ok(whole)
    }

    fn find(&self, name: &str, held: Held) -> Result<&Persistent, ir::Error> {
        let all =
            self.persistent.get(name).ok_or_else(|| ir::Error::new(format!("there is no weight named `{name}`")))?;
        all.iter().find(|persistent| persistent.held == held).ok_or_else(|| {
            let optimizer = self.step.training.optimizer;
            ir::Error::new(match held {
                Held::Moment(index) if all.iter().any(|one| one.held == Held::Gradient) => {
                    format!("{optimizer} has no moment {index}")
                }
                _ => format!("the loss does not depend on `{name}`, so it has no gradient and no moments"),
            })
        })
    }

    /// An f32 scalar that is whole on every rank.
    fn scalar(&self, buffer: usize) -> Result<f32, Error> {
        self.team.with_shard(self.team.held().start, buffer, bytemuck::pod_read_unaligned)
    }
}

fn step_of(program: &Program) -> Result<&TrainingStep, ir::Error> {
    program.training().ok_or_else(|| {
        ir::Error::new("the program is for inference, and a trainer runs only training steps")
            .with_help("use a session, or plan for training")
    })
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("mesh", &self.mesh).field("counters", &self.counters).finish_non_exhaustive()
    }
}
