//! The ranks of a training run: between the trainer on one side, and the data and checkpoints on the other.

use shardwright_data::{Data, MicroBatch};
use shardwright_exec::{Counters, Held, Hyperparameters, StepOutcome, Trainer};
use shardwright_ir::{Optimizer, Shard, Tensor, Training, Weights};
use shardwright_passes::Program;
use shardwright_planner::{Planned, TrainingSizes};
use shardwright_store::checkpoint::{Run, Source, Stored, key};

use crate::Error;
use crate::job::check_room;

pub(super) struct Ranks<'a> {
    trainer: Trainer,
    program: &'a Program,
    accumulation: usize,
    /// What a checkpoint holds: each weight, and each of its moments.
    tensors: Vec<(&'a str, Option<usize>)>,
}

impl<'a> Ranks<'a> {
    pub(super) fn start(planned: &'a Planned, training: Training, weights: &dyn Weights) -> Result<Self, Error> {
        check_room(&planned.program)?;
        Ok(Self::new(planned, training, Trainer::new(&planned.program, weights)?))
    }

    pub(super) fn resume(planned: &'a Planned, training: Training, stored: &Stored) -> Result<Self, Error> {
        check_room(&planned.program)?;
        let moments: Vec<_> = (0..training.optimizer.moments()).map(|moment| stored.part(Some(moment))).collect();
        let moments: Vec<&dyn Weights> = moments.iter().map(|part| part as _).collect();
        let (run, mut counters) = (stored.run(), Counters::default());
        (counters.steps, counters.updates) = (run.steps, run.updates);
        (counters.loss_scale, counters.good_steps) = (run.loss_scale, run.good_steps);
        Ok(Self::new(planned, training, Trainer::resume(&planned.program, &stored.part(None), &moments, counters)?))
    }

    fn new(Planned { graph, program, .. }: &'a Planned, training: Training, trainer: Trainer) -> Self {
        let parts = [None].into_iter().chain((0..training.optimizer.moments()).map(Some));
        let tensors = parts.flat_map(|part| graph.parameters().map(move |weight| (graph.node(weight).path(), part)));
        // A weight that is not trained, such as a router's bias for the choice, has no moments.
        let is_held = |&(name, moment): &(&str, Option<usize>)| {
            trainer.layout(name, moment.map_or(Held::Weight, Held::Moment)).is_ok()
        };
        let tensors = tensors.filter(is_held).collect();
        Self { trainer, program, accumulation: training.accumulation, tensors }
    }

    /// Trains on the next batch, and moves `run` on. It also returns the number of targets.
    pub(super) fn step(
        &mut self,
        data: &Data,
        TrainingSizes { batch, seq, .. }: TrainingSizes,
        run: &mut Run,
        hyperparameters: &Hyperparameters,
    ) -> Result<(StepOutcome, usize), Error> {
        let next = |_| data.micro_batch(&mut run.data_cursor, batch / self.accumulation, seq);
        let micro_batches = (0..self.accumulation).map(next).collect::<Result<Vec<_>, _>>()?;
        let targets: usize = micro_batches.iter().map(|micro_batch| micro_batch.targets).sum();
        let inputs: Vec<_> = micro_batches.iter().map(MicroBatch::inputs).collect();
        let inputs: Vec<&[_]> = inputs.iter().map(|inputs| &inputs[..]).collect();
        let outcome = self.trainer.step(&inputs, targets as f32, hyperparameters)?;
        let Counters { steps, updates, loss_scale, good_steps, .. } = self.trainer.counters();
        (run.steps, run.updates, run.loss_scale, run.good_steps) = (steps, updates, loss_scale, good_steps);
        Ok((outcome, targets))
    }

    fn named(&self, tensor: usize) -> (&str, Held) {
        let (name, moment) = self.tensors[tensor];
        (name, moment.map_or(Held::Weight, Held::Moment))
    }

    pub(super) fn weight(&self, name: &str) -> Result<Tensor, Error> {
        Ok(self.trainer.gather_on_first(name, Held::Weight)?)
    }
}

impl Source for Ranks<'_> {
    fn ranks(&self) -> usize {
        self.program.ranks()
    }

    fn keys(&self) -> Vec<String> {
        self.tensors.iter().map(|&(name, moment)| key(name, moment)).collect()
    }

    fn describe(&self, tensor: usize, rank: usize) -> Result<(Vec<usize>, Option<Shard>), Error> {
        let (name, held) = self.named(tensor);
        let (ty, layout) = self.trainer.layout(name, held)?;
        let shard = || layout.shard(ty, self.program.mesh(), self.program.position_of(rank));
        Ok((ty.shape(&[]).to_vec(), self.trainer.holds(rank, name).then(shard)))
    }

    fn with_bytes<T>(&self, tensor: usize, rank: usize, see: impl FnOnce(&[u8]) -> T) -> Result<T, Error> {
        let (name, held) = self.named(tensor);
        Ok(self.trainer.with_shard(rank, name, held, |_, _, bytes| see(bytes))?)
    }
}

/// Records the choices that the steps from now on are made with.
pub(super) fn record_settings(run: &mut Run, optimizer: Optimizer, chosen: &Hyperparameters, sizes: TrainingSizes) {
    run.optimizer = optimizer.to_string();
    run.learning_rate = chosen.learning_rate;
    run.betas = chosen.betas;
    run.epsilon = chosen.epsilon;
    run.weight_decay = chosen.weight_decay;
    run.clip = chosen.clip;
    run.seed = chosen.seed;
    run.batch = sizes.batch;
    run.seq = sizes.seq;
    run.dtype = sizes.dtype.to_string();
}
