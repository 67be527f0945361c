//! Tells from the environment whether a launcher started this process as one of several, and how they can connect.
//!
//! Variables are inherited, so a process also sees those of every launcher around its own.

use std::fs::File;
use std::path::Path;
use std::process;
use std::sync::Arc;
use std::time::Duration;

use shardwright_ir::Error;

use crate::environment::Environment;
use crate::sockets::{Credentials, Hosts, Place, Sockets};
use crate::wire::Wire;

const ALONE: &str = "SHARDWRIGHT_ALONE";
/// The variable by which `shardwright launch` marks its ranks.
const JOB: &str = "SHARDWRIGHT_JOB";
const FOR_GPUS: &str = "or for GPU ranks, set MASTER_ADDR to the host of rank 0, and MASTER_PORT";
/// Slurm numbers the steps that are no set of tasks, such as a batch script or an interactive shell, from here.
const SPECIAL_STEPS: usize = 0xffff_fff0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Own,
    Torchrun,
    Mpirun,
    Srun,
    Other,
}

/// The interface through which a launcher lets MPI find the other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Interface {
    /// PMI-1 or PMI-2. MPICH speaks them, but Open MPI only up to version 4, and only if it was built to.
    Pmi,
    Pmix,
}

/// The program that started this process as one of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launcher {
    kind: Kind,
    /// The rank that it gave this process.
    pub rank: usize,
    /// Some launchers tell only MPI.
    pub ranks: Option<usize>,
}

impl Launcher {
    /// There is none if this process is alone.
    pub fn of_this_process() -> Option<Self> {
        let environment = Environment::of_this_process();
        let is_task_itself = environment.number("SLURM_TASK_PID") == Some(process::id() as usize);
        Self::read(&environment, || !is_task_itself && File::open("/dev/tty").is_ok())
    }

    /// The innermost launcher comes first: `mpirun` inside a Slurm allocation leaves Slurm's variables set.
    ///
    /// `is_typed` says whether a shell started this process on a terminal.
    fn read(environment: &Environment, is_typed: impl FnOnce() -> bool) -> Option<Self> {
        if environment.text(ALONE).is_some_and(|value| value != "0") {
            return None;
        }
        let from = |kind, rank, ranks| {
            let ranks = environment.number(ranks)?;
            Some(Self { kind, rank: environment.number(rank)?, ranks: Some(ranks) })
        };
        let own = from(Kind::Own, "RANK", "WORLD_SIZE").filter(|_| environment.has(JOB));
        let torchrun = from(Kind::Torchrun, "RANK", "WORLD_SIZE").filter(|_| environment.has("TORCHELASTIC_RUN_ID"));
        let mpirun = from(Kind::Mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");

        let step = from(Kind::Srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
        // A batch script has SLURM_PROCID too.
        let is_task = environment.number("SLURM_STEP_ID").is_some_and(|step| step < SPECIAL_STEPS);
        // The shell of `srun --pty` is task 0 of its step, but a command that is typed into it is alone. The tasks of an
        // `srun` that is typed there inherit SLURM_PTY_PORT, and differ in having no terminal.
        let is_first = step.is_none_or(|step| step.rank == 0);
        let is_in_shell = environment.has("SLURM_PTY_PORT") && is_first && is_typed();
        let srun = step.filter(|_| is_task && !is_in_shell);

        // `srun --mpi=pmi2` sets these too.
        let repeats_step = |pmi: &Self| step.is_some_and(|step| step.rank == pmi.rank && step.ranks == pmi.ranks);
        let pmi = from(Kind::Other, "PMI_RANK", "PMI_SIZE");
        let pmi = pmi.filter(|pmi| !(repeats_step(pmi) && (is_task || is_in_shell)));
        let pmix_rank = environment.number("PMIX_RANK").filter(|_| !is_in_shell);
        let pmix = pmix_rank.map(|rank| Self { kind: Kind::Other, rank, ranks: None });

        let found = own.or(torchrun).or(mpirun).or(pmi).or(srun).or(pmix);
        found.filter(|launcher| launcher.ranks.is_none_or(|ranks| ranks > 1))
    }

    /// Waits for all ranks.
    pub fn connect(&self, limit: Duration) -> Result<Arc<dyn Wire>, Error> {
        let environment = Environment::of_this_process();
        let interface = self.interface(&environment);
        if !interface.is_some_and(mpi_surely_speaks)
            && let Some(ranks) = self.ranks
            && let Some(place) = Place::read(&environment, self.hosts(&environment))?
        {
            let credentials = Credentials::new(&environment, &self.names_of_job(&environment), ranks);
            return Ok(Arc::new(Sockets::join(&place, &credentials, self.rank, ranks, limit)?));
        }
        if matches!(self.kind, Kind::Own | Kind::Torchrun) {
            return Err(self.refusal("gave them no way to find each other", "set MASTER_ADDR and MASTER_PORT"));
        }
        let wire = self.open_mpi(interface)?;
        if self.ranks.is_some_and(|ranks| ranks != wire.ranks()) {
            let help = format!("use `srun --mpi=pmix`, or the mpirun of the MPI that this was built with; {FOR_GPUS}");
            return Err(self.refusal(&format!("MPI sees {}", wire.ranks()), &help));
        }
        Ok(wire)
    }

    #[cfg(feature = "mpi")]
    fn open_mpi(&self, interface: Option<Interface>) -> Result<Arc<dyn Wire>, Error> {
        // Open MPI would end the process, and advise building it anew.
        if interface.is_none() {
            let help = format!("use `srun --mpi=pmix`; {FOR_GPUS}");
            return Err(self.refusal("gave them no way to find each other", &help));
        }
        Ok(Arc::new(super::mpi::Mpi::open()?))
    }

    #[cfg(not(feature = "mpi"))]
    fn open_mpi(&self, _: Option<Interface>) -> Result<Arc<dyn Wire>, Error> {
        Err(self.refusal("this build has no MPI", &format!("{}; {FOR_GPUS}", super::HOW_TO_GET_MPI)))
    }

    fn interface(&self, environment: &Environment) -> Option<Interface> {
        // Slurm's namespace is `slurm.pmix.JOB.STEP`. That of another step is inherited.
        let namespace = environment.text("PMIX_NAMESPACE").and_then(|name| name.strip_prefix("slurm.pmix."));
        let step = namespace.and_then(|name| name.rsplit('.').next());
        let is_inherited = step.is_some() && step != environment.text("SLURM_STEP_ID");
        match self.kind {
            Kind::Own | Kind::Torchrun => None,
            Kind::Mpirun => Some(Interface::Pmix),
            _ if environment.has("PMIX_RANK") && !is_inherited => Some(Interface::Pmix),
            _ => environment.has("PMI_RANK").then_some(Interface::Pmi),
        }
    }

    fn hosts(&self, environment: &Environment) -> Hosts {
        let has_all_here = |name| Some(environment.number(name)? == self.ranks?);
        let is_one = match self.kind {
            Kind::Own | Kind::Torchrun => has_all_here("LOCAL_WORLD_SIZE"),
            Kind::Mpirun => has_all_here("OMPI_COMM_WORLD_LOCAL_SIZE"),
            Kind::Srun => environment.number("SLURM_STEP_NUM_NODES").map(|nodes| nodes == 1),
            Kind::Other => has_all_here("MPI_LOCALNRANKS"),
        };
        match is_one.or_else(|| has_all_here("LOCAL_WORLD_SIZE")) {
            Some(true) => Hosts::One,
            Some(false) => Hosts::Several,
            None => Hosts::Unknown,
        }
    }

    /// Values that are the same on all ranks of this job, and as far as the launcher allows, differ for any other job.
    fn names_of_job<'a>(&self, environment: &'a Environment) -> Vec<Option<&'a str>> {
        let variables: &[&str] = match self.kind {
            Kind::Own => &[JOB],
            // Each node's agent may be a Slurm step of its own, and counts only the restarts that it caused.
            Kind::Torchrun => &["TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID"],
            Kind::Srun => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            Kind::Mpirun | Kind::Other => &["PMIX_NAMESPACE", "SLURM_JOB_ID"],
        };
        let mut names: Vec<_> = variables.iter().map(|name| environment.text(name)).collect();
        // Without `--rdzv-id` the run id is `none`. But an agent makes a folder for each start of its workers.
        if self.kind == Kind::Torchrun && self.hosts(environment) == Hosts::One {
            let log = Path::new(environment.text("TORCHELASTIC_ERROR_FILE").unwrap_or_default());
            let is_attempt = |name: &str| name.starts_with("attempt_");
            let folder = log
                .ancestors()
                .find(|folder| folder.file_name().and_then(|name| name.to_str()).is_some_and(is_attempt));
            names.push(folder.and_then(Path::to_str));
        }
        names
    }

    fn refusal(&self, but: &str, help: &str) -> Error {
        let name = match self.kind {
            Kind::Own => "`shardwright launch`",
            Kind::Torchrun => "torchrun",
            Kind::Mpirun => "mpirun",
            Kind::Srun => "srun",
            Kind::Other => "the launcher",
        };
        let count = self.ranks.map_or_else(|| "several".to_owned(), |ranks| ranks.to_string());
        Error::new(format!("{name} started {count} processes, but {but}"))
            .with_help(format!("{help}. For copies that each work alone, set {ALONE}=1"))
    }
}

#[cfg(feature = "mpi")]
fn mpi_surely_speaks(interface: Interface) -> bool {
    interface == Interface::Pmix || !super::mpi::is_open_mpi()
}

#[cfg(not(feature = "mpi"))]
fn mpi_surely_speaks(_: Interface) -> bool {
    false
}

#[cfg(test)]
mod tests;
