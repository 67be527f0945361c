//! Opening a partition, and running it: as threads, or as one rank of a job.

use std::path::Path;

use shardwright_exec::Job;
use shardwright_ir::{Shard, Tensor, Weights};
use shardwright_models::Model;
use shardwright_store::partition::{self as store, Programs, Reader, Shards};

use crate::generate::{Prompts, continue_prompts};
use crate::inputs::conform;
use crate::run::run_once;
use crate::{Device, Error, Generated, Generation, Generator, Options, Planned, Ran, Runner, Tensors};

/// A folder that [`partition`](crate::partition) wrote, with its manifest and its program checked. It needs no model.
///
/// A lone process runs all its ranks as threads. In a [`Job`], each process reads only its own rank's weights.
#[derive(Clone, Debug)]
pub struct Partition {
    reader: Reader,
    run: Planned,
    /// Set for a language model.
    generate: Option<Planned>,
}

impl Partition {
    /// Whether a path is a partition rather than a model, even a damaged one.
    pub fn is_at(path: &Path) -> bool {
        store::is_at(path)
    }

    /// Checks every file but the ranks' weights, which are checked when they are loaded.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let (reader, Programs { run, generate }) = Reader::open(folder)?;
        Ok(Self { reader, run: Planned(run), generate: generate.map(Planned) })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.reader.ranks()
    }

    /// The plan of one forward pass, with its graph and its program.
    pub fn planned(&self) -> &Planned {
        &self.run
    }

    /// Checks and opens the files of the ranks that this process runs. For a lone process that is all of them, which
    /// make up the whole weights, whatever plan reads them.
    pub fn weights(&self) -> Result<impl Weights + use<>, Error> {
        match self.job()? {
            Some(job) => self.shards(&[job.rank()]),
            None => self.shards(&(0..self.ranks()).collect::<Vec<_>>()),
        }
    }

    /// Loads the ranks on the kind of device that they were planned for, for any number of forward passes.
    pub fn runner(&self) -> Result<Runner, Error> {
        Runner::new(self.planned(), &self.weights()?)
    }

    /// Loads the ranks of a language model, to step it by token ids.
    pub fn generator(&self) -> Result<Generator, Error> {
        Generator::new(self.generating()?, &self.weights()?)
    }

    /// As [`run`](crate::run). The partition has settled all the planning options, which `ranks` and `device` may repeat.
    pub fn run(&self, options: &Options, inputs: &Tensors) -> Result<Ran, Error> {
        self.check_beside(options, &[])?;
        let planned = &self.run.0;
        // This fails before any weight is read.
        conform(planned, inputs)?;
        run_once(planned, &self.weights()?, inputs)
    }

    /// As [`generate`](crate::generate). Of the planning options, it takes `max_new_tokens`, and `ranks` if that agrees.
    pub fn generate(
        &self,
        options: &Options,
        generation: &Generation,
        on_text: impl FnMut(usize, &str),
    ) -> Result<Generated, Error> {
        let planned = &self.generating()?.0;
        self.check_beside(options, &["--max-new-tokens"])?;
        generation.check()?;
        let prompts = Prompts::new(&Model::from_companions(self.reader.folder(), self.reader.paths())?, generation)?;
        let workload =
            planned.task.workload.generation().ok_or_else(|| Error::bad("the plan is not for a language model"))?;
        let steps = prompts.steps(workload, options.max_new_tokens, "partition")?;
        continue_prompts(planned, &self.weights()?, &prompts, steps, generation, on_text)
    }

    fn generating(&self) -> Result<&Planned, Error> {
        self.generate.as_ref().ok_or_else(|| {
            let (shown, model) = (self.reader.folder().display(), &self.run.0.task.name);
            Error::bad(format!("{shown} is a partition of {model}, which has only a forward pass")).help("use `run`")
        })
    }

    fn check_device(&self, device: Device) -> Result<(), Error> {
        device.check_runs(self.reader.folder().display(), &self.run.0.task.cluster)
    }

    fn check_beside(&self, options: &Options, allowed: &[&str]) -> Result<(), Error> {
        self.check_device(options.device.unwrap_or_default())?;
        let (shown, ranks) = (self.reader.folder().display(), self.ranks());
        if let Some(asked) = options.ranks.filter(|&asked| asked != ranks) {
            let cause = format!("{shown} is a partition for {ranks} ranks, which conflicts with --ranks {asked}");
            return Err(Error::bad(cause).help(format!("drop --ranks, or partition again with --ranks {asked}")));
        }
        let mut given = options.planning_flags(None);
        given.retain(|flag| *flag != "--ranks" && !allowed.contains(flag));
        given.extend(
            [options.train.as_ref().map(|_| "--train"), options.plan.as_ref().map(|_| "--plan")].iter().flatten(),
        );
        if given.is_empty() {
            return Ok(());
        }
        let cause = format!("{shown} is a partition, whose plan is settled and conflicts with {}", given.join(", "));
        Err(Error::bad(cause).help("drop them, or give them to `partition`"))
    }

    /// The job that this process is part of, once all its ranks are known to have this partition.
    fn job(&self) -> Result<Option<&'static Job>, Error> {
        let Some(job) = Job::current()? else { return Ok(None) };
        let sums = job.all_gather("load a partition", self.reader.sha256().as_bytes())?;
        if let Some(rank) = sums.iter().position(|sum| *sum != sums[0]) {
            let cause = format!("ranks 0 and {rank} were given different partitions");
            return Err(Error::bad(cause).help("give every host a copy of the same folder"));
        }
        let (shown, ranks) = (self.reader.folder().display(), self.ranks());
        if job.ranks() != ranks {
            let cause = format!("{shown} is a partition for {ranks} ranks, but the job has {}", job.ranks());
            return Err(Error::bad(cause).help(format!("start {ranks} processes, or partition again with --ranks")));
        }
        Ok(Some(job))
    }

    fn shards(&self, ranks: &[usize]) -> Result<Shards, Error> {
        self.reader.shards(&self.run.0, ranks)
    }
}

/// One rank of a partition: the program, and this rank's weights alone.
#[derive(Debug)]
pub struct LoadedRank {
    partition: Partition,
    rank: usize,
    device: Device,
    shards: Shards,
}

/// Opens a partition as one of its ranks. Of the weights it reads and checks only that rank's file, so the others need
/// not be on this host.
///
/// ```no_run
/// use std::path::Path;
/// use shardwright::{Device, Job, load_partition, load_tensors};
///
/// // Under `mpirun -n 2`, for a partition of two ranks.
/// let rank = Job::current()?.map_or(0, Job::rank);
/// let mut runner = load_partition(Path::new("parts"), rank, Device::Cpu)?.runner()?;
/// let outputs = runner.run(&load_tensors(Path::new("in.safetensors"))?)?;
/// # Ok::<(), shardwright::Error>(())
/// ```
pub fn load_partition(folder: &Path, rank: usize, device: Device) -> Result<LoadedRank, Error> {
    let partition = Partition::open(folder)?;
    partition.check_device(device)?;
    if rank >= partition.ranks() {
        let cause = format!("{} has no rank {rank}", folder.display());
        return Err(Error::bad(cause).help(format!("its ranks are 0 to {}", partition.ranks() - 1)));
    }
    Ok(LoadedRank { shards: partition.shards(&[rank])?, partition, rank, device })
}

impl LoadedRank {
    /// Its number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The partition that it is a rank of.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The names of the weights, sorted.
    pub fn weight_names(&self) -> Vec<&str> {
        self.shards.names()
    }

    /// The bytes of its shards of all the weights.
    pub fn weight_bytes(&self) -> u64 {
        self.shards.first_rank_bytes()
    }

    /// The indices that it holds of a weight, and those elements.
    pub fn shard(&self, name: &str) -> Result<(&Shard, Tensor), Error> {
        self.shards.first_rank_shard(name)
    }

    /// Starts this rank for forward passes. Every rank of the job must make the same call.
    pub fn runner(&self) -> Result<Runner, Error> {
        self.check_place()?;
        Runner::new(self.partition.planned(), &self.shards)
    }

    /// Starts this rank of a language model. Every rank of the job must make the same call.
    pub fn generator(&self) -> Result<Generator, Error> {
        self.check_place()?;
        Generator::new(self.partition.generating()?, &self.shards)
    }

    fn check_place(&self) -> Result<(), Error> {
        let (rank, ranks) = (self.rank, self.partition.ranks());
        match self.partition.job()?.map(Job::rank) {
            Some(own) if own != rank => Err(Error::bad(format!("this process is rank {own}, but loaded rank {rank}"))
                .help("give `load_partition` the rank of `Job::current`")),
            None if ranks > 1 => {
                let help = format!("use `shardwright launch -n {ranks}`, or `Partition::runner` to run all as threads");
                Err(Error::bad(format!("rank {rank} cannot run without the others of its {ranks}")).help(help))
            }
            _ => Ok(()),
        }
    }
}
