use super::{Environment, Hosts, Interface, Launcher};

const STEP: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none MASTER_PORT=29500 WORLD_SIZE=4 RANK=1";

fn rank_and_size(variables: &str, is_typed: bool) -> Option<(usize, Option<usize>)> {
    Launcher::read(&Environment::parse(variables), || is_typed).map(|launcher| (launcher.rank, launcher.ranks))
}

fn ask<T>(variables: &str, question: impl Fn(&Launcher, &Environment) -> T) -> T {
    let environment = Environment::parse(variables);
    question(&Launcher::read(&environment, || false).unwrap(), &environment)
}

#[test]
fn only_one_of_several_tasks_is_in_a_job() {
    let batch = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0";
    let cases = [
        (String::new(), None),
        (batch.into(), None),
        (format!("{batch} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8"), None),
        (format!("{batch} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1"), Some((1, Some(2)))),
        (STEP.into(), Some((3, Some(4)))),
        (format!("{STEP} PMIX_RANK=3"), Some((3, Some(4)))),
        (format!("{STEP} SHARDWRIGHT_ALONE=1"), None),
        (format!("{STEP} SHARDWRIGHT_ALONE=0"), Some((3, Some(4)))),
        (format!("{STEP} OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0 PMIX_RANK=0"), None),
        ("PMI_SIZE=3 PMI_RANK=2".into(), Some((2, Some(3)))),
        ("PMIX_RANK=5".into(), Some((5, None))),
        ("WORLD_SIZE=2 RANK=1".into(), None),
        (TORCHRUN.into(), Some((1, Some(4)))),
    ];
    for (variables, expected) in cases {
        assert_eq!(rank_and_size(&variables, false), expected, "{variables}");
    }
}

#[test]
fn a_command_in_an_interactive_shell_is_alone_but_the_tasks_that_it_starts_are_not() {
    let shell = format!("{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=4000");
    for mpi in ["", "PMIX_RANK=0", "PMI_RANK=0 PMI_SIZE=4"] {
        assert_eq!(rank_and_size(&format!("{shell} {mpi}"), true), None, "{mpi}");
        assert_eq!(rank_and_size(&format!("{shell} SLURM_STEP_ID=1 {mpi}"), false), Some((0, Some(4))), "{mpi}");
    }
    for is_typed in [false, true] {
        assert_eq!(rank_and_size(&format!("{shell} SLURM_PROCID=2"), is_typed), Some((2, Some(4))));
        assert_eq!(rank_and_size(&format!("{shell} PMI_RANK=0 PMI_SIZE=2"), is_typed), Some((0, Some(2))));
        assert_eq!(rank_and_size(&format!("{shell} {TORCHRUN}"), is_typed), Some((1, Some(4))));
    }
}

#[test]
fn only_the_innermost_launcher_says_how_mpi_starts() {
    let cases = [
        ("", None),
        ("PMI_RANK=3 PMI_SIZE=4", Some(Interface::Pmi)),
        ("PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.7.0", Some(Interface::Pmix)),
        ("PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0 SLURM_STEP_ID=10", None),
        (&format!("PMIX_RANK=3 {TORCHRUN}"), None),
    ];
    for (variables, expected) in cases {
        assert_eq!(ask(&format!("{STEP} {variables}"), Launcher::interface), expected, "{variables}");
    }
}

#[test]
fn each_launcher_says_whether_the_job_has_one_host() {
    let mpirun = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1";
    let cases = [
        (STEP.to_owned(), Hosts::Unknown),
        (format!("{STEP} SLURM_STEP_NUM_NODES=1"), Hosts::One),
        (format!("{STEP} SLURM_STEP_NUM_NODES=2 PMI_RANK=3 PMI_SIZE=4"), Hosts::Several),
        (format!("{STEP} SLURM_STEP_NUM_NODES=1 {TORCHRUN} LOCAL_WORLD_SIZE=2"), Hosts::Several),
        (format!("{TORCHRUN} LOCAL_WORLD_SIZE=4"), Hosts::One),
        (format!("{mpirun} OMPI_COMM_WORLD_LOCAL_SIZE=1"), Hosts::Several),
    ];
    for (variables, expected) in cases {
        assert_eq!(ask(&variables, Launcher::hosts), expected, "{variables}");
    }
}

#[test]
fn a_job_has_one_name_on_all_its_ranks_and_another_job_has_another() {
    let name = |variables: &str| ask(variables, |launcher, all| format!("{:?}", launcher.names_of_job(all)));
    let nodes = format!("{STEP} {TORCHRUN} LOCAL_WORLD_SIZE=2");
    let node = format!("{TORCHRUN} LOCAL_WORLD_SIZE=4 TORCHELASTIC_ERROR_FILE=/logs/none_a/attempt_0/1/error.json");
    let cases = [
        (STEP, "SLURM_PROCID=1", true),
        (STEP, "SLURM_STEP_ID=1", false),
        (STEP, "SLURM_JOB_ID=8", false),
        (&format!("{STEP} PMI_RANK=3 PMI_SIZE=4"), "SLURM_STEP_ID=1", false),
        (&nodes, "TORCHELASTIC_RESTART_COUNT=1 SLURM_STEP_ID=1 MASTER_ADDR=localhost", true),
        (&nodes, "TORCHELASTIC_ERROR_FILE=/logs/none_b/attempt_1/0/error.json", true),
        (&nodes, "TORCHELASTIC_RUN_ID=other", false),
        (&nodes, "MASTER_PORT=29501", false),
        (&node, "RANK=2 TORCHELASTIC_ERROR_FILE=/logs/none_a/attempt_0/2/error.json", true),
        (&node, "TORCHELASTIC_ERROR_FILE=/logs/none_a/attempt_1/1/error.json", false),
        (&node, "TORCHELASTIC_ERROR_FILE=/logs/none_b/attempt_0/1/error.json", false),
    ];
    for (variables, change, is_same) in cases {
        assert_eq!(name(variables) == name(&format!("{variables} {change}")), is_same, "{variables} {change}");
    }
}
