//! Tells from the environment whether a launcher started this process as one of several.

use std::sync::Arc;
use std::time::Duration;

use shardwright_ir::Error;

use super::sockets::{self, Sockets};
use super::wire::Wire;

const ALONE: &str = "SHARDWRIGHT_ALONE";
const FOR_GPUS: &str = "or for GPU ranks, set MASTER_ADDR to the host of rank 0, and MASTER_PORT";
const OWN: &str = "`shardwright launch`";
/// Slurm numbers the steps that are no set of tasks, such as a batch script or an interactive shell, from here.
const SPECIAL_STEPS: usize = 0xffff_fff0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Launcher {
    name: &'static str,
    pub(super) rank: usize,
    /// Some launchers tell only MPI.
    pub(super) ranks: Option<usize>,
}

impl Launcher {
    pub(super) fn of_this_process() -> Option<Self> {
        Self::read(|name| std::env::var(name).ok())
    }

    /// The innermost launcher comes first: `mpirun` inside a Slurm allocation leaves Slurm's variables set.
    fn read(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        if variable(ALONE).is_some_and(|value| !["", "0"].contains(&value.trim())) {
            return None;
        }
        let number = |name: &str| variable(name)?.trim().parse::<usize>().ok();
        let from = |name, rank, ranks| Some(Self { name, rank: number(rank)?, ranks: Some(number(ranks)?) });
        // A batch script has SLURM_NTASKS and SLURM_PROCID too, and the shell of `srun --pty` even a step's size.
        let is_task = number("SLURM_STEP_ID").is_some_and(|step| step < SPECIAL_STEPS);
        let is_task = is_task && variable("SLURM_PTY_PORT").is_none();
        let found = variable(sockets::JOB)
            .and_then(|_| from(OWN, "RANK", "WORLD_SIZE"))
            .or_else(|| variable("TORCHELASTIC_RUN_ID").and_then(|_| from("torchrun", "RANK", "WORLD_SIZE")))
            .or_else(|| from("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
            .or_else(|| from("the launcher", "PMI_RANK", "PMI_SIZE").filter(|_| variable("SLURM_PTY_PORT").is_none()))
            .or_else(|| from("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS").filter(|_| is_task))
            .or_else(|| {
                let rank = number("PMIX_RANK").filter(|_| variable("SLURM_PTY_PORT").is_none())?;
                Some(Self { name: "the launcher", rank, ranks: None })
            });
        found.filter(|launcher| launcher.ranks.is_none_or(|ranks| ranks > 1))
    }

    /// Waits for all ranks.
    pub(super) fn connect(&self, limit: Duration) -> Result<Arc<dyn Wire>, Error> {
        let knows_no_mpi = [OWN, "torchrun"].contains(&self.name);
        let has_mpi = cfg!(feature = "mpi") && !knows_no_mpi && !self.lacks_pmix();
        if let (false, Some(ranks), Some(place)) = (has_mpi, self.ranks, sockets::Place::from_environment()) {
            return Ok(Arc::new(Sockets::join(&place?, self.rank, ranks, limit)?));
        }
        if knows_no_mpi {
            return Err(self.refusal("gave them no way to find each other", "set MASTER_ADDR and MASTER_PORT"));
        }
        let wire = self.open()?;
        if self.ranks.is_some_and(|ranks| ranks != wire.ranks()) {
            let cause = format!("MPI sees {}", wire.ranks());
            return Err(
                self.refusal(&cause, "use `srun --mpi=pmix`, or the mpirun of the MPI that this was built with")
            );
        }
        Ok(wire)
    }

    #[cfg(feature = "mpi")]
    fn open(&self) -> Result<Arc<dyn Wire>, Error> {
        // Open MPI would end the process, and advise building it anew.
        if self.lacks_pmix() {
            return Err(
                self.refusal("gave them no way to find each other", &format!("use `srun --mpi=pmix`; {FOR_GPUS}"))
            );
        }
        Ok(Arc::new(super::mpi::Mpi::open()?))
    }

    #[cfg(not(feature = "mpi"))]
    fn open(&self) -> Result<Arc<dyn Wire>, Error> {
        Err(self.refusal("this build has no MPI", &format!("{}; {FOR_GPUS}", super::HOW_TO_GET_MPI)))
    }

    fn lacks_pmix(&self) -> bool {
        self.name == "srun" && std::env::var_os("PMIX_RANK").is_none()
    }

    fn refusal(&self, but: &str, help: &str) -> Error {
        let count = self.ranks.map_or_else(|| "several".to_owned(), |ranks| ranks.to_string());
        Error::new(format!("{} started {count} processes, but {but}", self.name))
            .with_help(format!("{help}. For copies that each work alone, set {ALONE}=1"))
    }
}

#[cfg(test)]
mod tests {
    use super::Launcher;

    #[test]
    fn only_one_of_several_tasks_is_in_a_job() {
        let batch = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0";
        let step = "SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3";
        let cases = [
            (String::new(), None),
            (batch.into(), None),
            (format!("{batch} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8"), None),
            (format!("{batch} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1"), Some((1, Some(2)))),
            (step.into(), Some((3, Some(4)))),
            (format!("{step} PMIX_RANK=3"), Some((3, Some(4)))),
            (format!("{step} PMIX_RANK=0 SLURM_PTY_PORT=4000"), None),
            (format!("{step} SHARDWRIGHT_ALONE=1"), None),
            (format!("{step} SHARDWRIGHT_ALONE=0"), Some((3, Some(4)))),
            (format!("{step} OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0 PMIX_RANK=0"), None),
            ("PMI_SIZE=3 PMI_RANK=2".into(), Some((2, Some(3)))),
            ("PMIX_RANK=5".into(), Some((5, None))),
            ("WORLD_SIZE=2 RANK=1".into(), None),
            ("WORLD_SIZE=2 RANK=1 TORCHELASTIC_RUN_ID=none".into(), Some((1, Some(2)))),
        ];
        for (environment, expected) in cases {
            let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
            let found = Launcher::read(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()));
            assert_eq!(found.map(|launcher| (launcher.rank, launcher.ranks)), expected, "{environment}");
        }
    }
}
