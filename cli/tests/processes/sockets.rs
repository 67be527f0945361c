//! Ranks that meet through sockets, started as their launchers would start them. Planning needs no GPU.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::process::{Child, Stdio};

use shardwright::{Cluster, Job, Model, Options, Progress};

use crate::{Folder, eventually, port};

const PLAN: &str = "SELF plan MODEL --ranks 2 --seq 8";

fn start(folder: &Folder, variables: &str) -> Child {
    folder.command(&format!("{variables} {PLAN}")).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn check_ends(child: Child, status: i32, says: &str) {
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(status) && stderr.contains(says), "{}\n{stderr}", output.status);
}

/// The IPv4 addresses that a process listens on, as the kernel prints them: 127.0.0.1 is `0100007F`.
fn listens_on(child: &Child) -> Vec<String> {
    let files = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten();
    let targets: Vec<_> = files.filter_map(|file| fs::read_link(file.path()).ok()).collect();
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>());
    let is_listening = |row: &Vec<&str>| row[3] == "0A";
    let is_its_own = |row: &Vec<&str>| targets.contains(&format!("socket:[{}]", row[9]).into());
    rows.filter(is_listening).filter(is_its_own).map(|row| row[1][..8].to_owned()).collect()
}

#[test]
fn a_program_that_plans_for_a_named_cluster_joins_no_job() {
    if Job::launched_rank().is_none() {
        // With such a timeout, joining fails at once.
        let torchrun = "TORCHELASTIC_RUN_ID=job WORLD_SIZE=2 RANK=1 SHARDWRIGHT_TIMEOUT=soon";
        let folder = Folder::new();
        let mut rank = folder.command(torchrun);
        rank.arg(std::env::current_exe().unwrap()).arg("plans_for_a_named_cluster_joins_no_job");
        let ran = folder.finish(&mut rank);
        assert!(ran.stdout.contains("1 passed"), "{ran:#?}");
        return;
    }
    let model = Model::open("llama-3.1-8b", Progress::default()).unwrap();
    let mut options = Options::default();
    options.cluster = Some(Cluster::preset("h100:2").unwrap());
    shardwright::plan(&model, &options).unwrap();

    let for_the_job = shardwright::plan(&model, &Options::default());
    assert!(for_the_job.is_err_and(|error| error.to_string().contains("SHARDWRIGHT_TIMEOUT")));
}

#[test]
fn ranks_under_pmi2_meet_at_master_addr_and_admit_no_one_else() {
    let folder = Folder::new();
    let port = port();
    let step =
        format!("MASTER_ADDR=127.0.0.1 SHARDWRIGHT_PORT={port} SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=3 PMI_SIZE=3");
    let task = |rank: usize, change: &str| {
        start(&folder, &format!("{step} SHARDWRIGHT_SECRET=right SLURM_PROCID={rank} PMI_RANK={rank} {change}"))
    };
    let early = [task(0, ""), task(1, "")];
    for rank in &early {
        eventually("it listens on loopback alone", || listens_on(rank) == ["0100007F"]);
    }
    let mut silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
    check_ends(task(2, "SHARDWRIGHT_SECRET=wrong"), 2, "does not have the same SHARDWRIGHT_SECRET");
    check_ends(task(2, "SLURM_STEP_ID=0"), 2, "belongs to another job");
    check_ends(task(2, ""), 0, "");
    for rank in early {
        check_ends(rank, 0, "");
    }
    let mut told = Vec::new();
    silent.read_to_end(&mut told).unwrap();
    assert_eq!(told.len(), 16, "a stranger gets only the challenge");
}
