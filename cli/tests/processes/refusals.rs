//! What is refused before any rank starts.

use crate::Folder;

const PLAN: &str = "SELF plan MODEL --ranks 2 --seq 8";

#[test]
fn a_command_in_a_batch_script_is_alone_and_so_is_one_that_is_told_so() {
    let folder = Folder::new();
    let step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3";
    for variables in ["SLURM_JOB_ID=1 SLURM_NTASKS=4 SLURM_PROCID=0", &format!("{step} SHARDWRIGHT_ALONE=1")] {
        let ran = folder.run(&format!("{variables} {PLAN}"));
        ran.check(0, "");
        assert!(ran.stdout.contains("2 CPU ranks"), "{}", ran.stdout);
    }
}

#[test]
fn the_tasks_of_an_srun_in_an_interactive_shell_do_not_run_as_copies() {
    let folder = Folder::new();
    for rank in 0..2 {
        // As a task of Slurm's, it has no terminal.
        let task =
            format!("SLURM_PTY_PORT=4000 SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID={rank} setsid --wait");
        folder.run(&format!("{task} {PLAN}")).check(2, "srun started 8 processes");
    }
}

#[test]
fn what_cannot_be_a_job_says_why() {
    let folder = Folder::new();
    folder.run("SELF launch -n 2 --backend nccl --hosts a,b -- true").check(2, "conflicts with --hosts");
    folder.run("SELF launch -n 2 --backend gloo -- true").check(2, "`mpi` and `nccl`");
    folder.run("SELF launch -n 0 -- true").check(2, "above 0");
    folder.run("SELF relay +true").check(2, "use `shardwright launch`");
    folder.run(&format!("TORCHELASTIC_RUN_ID=1 RANK=0 WORLD_SIZE=2 {PLAN}")).check(2, "torchrun started 2 processes");
    folder
        .run(&format!("PMI_RANK=0 PMI_SIZE=2 SHARDWRIGHT_TIMEOUT=soon {PLAN}"))
        .check(2, "SHARDWRIGHT_TIMEOUT is `soon`");
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_says_how_to_get_it_and_runs_no_copies() {
    let folder = Folder::new();
    folder.run("SELF launch -n 2 -- true").check(2, "--features mpi");
    let srun = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1";
    for variables in ["OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1", "PMI_SIZE=2 PMI_RANK=1", srun] {
        let ran = folder.run(&format!("{variables} SELF generate MODEL --prompt a --json"));
        ran.check(2, "started 2 processes, but this build has no MPI");
        assert!(ran.stdout.is_empty() && ran.stderr.contains("--features mpi"), "{ran:?}");
    }
}

#[test]
#[cfg(feature = "mpi")]
fn what_is_missing_is_named() {
    let folder = Folder::new();
    folder.run("PATH=. SELF launch -n 2 -- SELF --version").check(1, "apt install openmpi-bin");
    folder.run("SELF launch -n 2 -- ./absent").check(2, "there is no program `./absent`");
    folder.run(&format!("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 {PLAN}")).check(2, "srun --mpi=pmix");
    folder.run("SELF launch -n 513 -- true").check(2, "the limit of 512");
    folder.run("SELF launch -n 3 --hosts localhost:2 -- true").check(2, "-n is 3");
}
