//! Our commands as jobs, against the same commands on threads.

use std::fs;

use serde_json::{Value, json};
use shardwright::ir::Tensor;
use shardwright::{Tensors, save_tensors};

use crate::Folder;

/// A user's own `mpirun`, kept on this host.
const MPIRUN: &str =
    "mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca pml ob1 --mca oob_tcp_if_include lo";
const GENERATE: &str = "generate MODEL --prompt shard ranks --max-new-tokens 6 --temperature 1 --ignore-eos";

#[test]
fn generate_prints_once_what_threads_print() {
    let folder = Folder::new();
    let threads = folder.json(&format!("SELF {GENERATE} --ranks 3"));
    let job = folder.json(&format!("{MPIRUN} -n 3 SELF {GENERATE}"));
    assert_eq!((&job["sequences"], &job["plan"]), (&threads["sequences"], &threads["plan"]));

    let ran = folder.run(&format!("SELF launch -n 3 -- shardwright {GENERATE} --time-limit 0"));
    ran.check(0, "[0] 6 tokens on 3 CPU ranks");
    assert_eq!(ran.stderr.lines().count(), 1, "{}", ran.stderr);
    assert_eq!(ran.stdout, folder.run(&format!("SELF {GENERATE} --ranks 3")).stdout);
}

#[test]
fn run_writes_the_file_that_threads_write() {
    let folder = Folder::new();
    let ids = Tensor::from_i32(&[3, 5], &Vec::from_iter(0..15)).unwrap();
    save_tensors(&Tensors::from([("input_ids".to_owned(), ids)]), &folder.path("in")).unwrap();
    let line = "run MODEL --input in --mesh dp=2,tp=2 --recipe fsdp+tp --output";
    folder.json(&format!("SELF {line} threads"));
    folder.json(&format!("SELF launch -n 4 -- SELF {line} job"));
    assert!(fs::read(folder.path("job")).unwrap() == fs::read(folder.path("threads")).unwrap());
}

#[test]
fn a_rank_of_a_partition_needs_only_its_own_file() {
    let folder = Folder::new();
    folder.json("SELF launch -n 2 -- SELF partition MODEL -o host0 --seq 8 --max-new-tokens 4 --recipe tp");
    let generate = |name: &str| format!("SELF generate {name} --prompt shard --ignore-eos --json");
    let threads: Value = serde_json::from_str(&folder.run(&generate("host0")).stdout).unwrap();
    folder.run(&format!("SELF launch -n 3 -- {}", generate("host0"))).check(2, "the job has 3");
    folder.run("cp -r host0 host1").check(0, "");
    folder.run("find host0 -name rank-1.safetensors -delete").check(0, "");
    folder.run(&format!("SELF launch -n 2 -- {}", generate("host0"))).check(2, "rank-1.safetensors");
    folder.run("find host1 -name rank-0.safetensors -delete").check(0, "");
    let ran = folder.run(&format!("{MPIRUN} -n 1 {} : -n 1 {}", generate("host0"), generate("host1")));
    ran.check(0, "");
    assert_eq!(serde_json::from_str::<Value>(&ran.stdout).unwrap()["ids"], threads["ids"]);
}

#[test]
fn checkpoints_and_exports_are_those_of_threads() {
    let folder = Folder::new();
    let line = |row: u32| format!("{}\n", json!({ "input_ids": Vec::from_iter((0..16).map(|at| row + 3 * at)) }));
    fs::write(folder.path("ids.jsonl"), (0..5).map(line).collect::<String>()).unwrap();
    let train = "SELF train MODEL --data ids.jsonl --batch 4";
    let losses = |line: String| -> Vec<Value> {
        folder.json(&line)["steps"].as_array().unwrap().iter().map(|step| step["loss"].clone()).collect()
    };
    let same = |file: &str| {
        let [ours, theirs] = ["job", "threads"].map(|name| fs::read(folder.path(&format!("{name}{file}"))).unwrap());
        assert!(ours == theirs, "{file}");
    };
    let first = "--steps 2 --save-every 1 --mesh dp=2,tp=2 --recipe fsdp+tp";
    let job = losses(format!("SELF launch -n 4 -- {train} {first} --save job"));
    assert_eq!(job, losses(format!("{train} {first} --save threads")));
    // The manifest holds the checksum of every shard.
    same("/checkpoint.json");
    assert_eq!(fs::read_dir(folder.path("job")).unwrap().count(), 2);

    // Each goes on from the other's checkpoint, under another plan.
    let second = "--steps 4 --recipe tp --ranks 3";
    let job = losses(format!("{MPIRUN} -n 3 {train} {second} --resume threads --export job-model"));
    assert_eq!(job, losses(format!("{train} {second} --resume job --export threads-model")));
    assert_eq!(job.len(), 2);
    same("-model/model.safetensors");

    let shard = folder.path("job/shards-2/rank-1.safetensors");
    let mut bytes = fs::read(&shard).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(shard, bytes).unwrap();
    folder
        .run(&format!("SELF launch -n 2 -- {train} --steps 4 --resume job"))
        .check(2, "rank-1.safetensors is damaged");

    // As on hosts that share no disk.
    fs::create_dir(folder.path("elsewhere")).unwrap();
    let ran =
        folder.run(&format!("{MPIRUN} -n 1 {train} --steps 1 --save new : -n 1 {train} --steps 1 --save elsewhere"));
    ran.check(2, "a folder that all hosts share");
    assert!(!folder.path("new").exists());
}

#[test]
fn ranks_that_differ_fail_at_the_start_by_name() {
    let folder = Folder::new();
    let cases = [
        (format!("{GENERATE} --dtype bf16"), "the plan of rank 2 differs from that of ranks 0 and 1"),
        (format!("{GENERATE} --seed 1"), "the prompt or sampling of rank 2 differs"),
        ("plan MODEL".to_owned(), "the command of rank 2 differs"),
        (format!("{GENERATE} --ranks 4"), "rank 2 failed: the job has 3 ranks, but the plan is for 4"),
    ];
    for (odd, says) in cases {
        let ran = folder.run(&format!("{MPIRUN} -n 2 SELF {GENERATE} --json : -n 1 SELF {odd}"));
        ran.check(2, says);
        assert!(serde_json::from_str::<Value>(&ran.stdout).unwrap()["error"].as_str().unwrap().contains(says));
    }
}

#[test]
fn other_commands_run_once_or_refuse() {
    let folder = Folder::new();
    assert_eq!(folder.json("SELF launch -n 3 -- SELF plan MODEL --seq 8 -o plan.json")["cluster"], "3 CPU ranks");
    let cases = [
        ("verify MODEL", "`verify` runs its ranks as threads"),
        ("calibrate", "`calibrate` runs its ranks as threads"),
        ("generate MODEL --prompt a --plan plan.json", "the job has 2 ranks, but the plan is for 3"),
        ("generate MODEL --promt a", "--promt"),
    ];
    for (line, says) in cases {
        let ran = folder.run(&format!("SELF launch -n 2 -- SELF {line} --json"));
        ran.check(2, says);
        assert_eq!(ran.stderr.matches("error:").count(), 1, "{}", ran.stderr);
        assert!(serde_json::from_str::<Value>(&ran.stdout).unwrap()["error"].is_string());
    }
}

#[test]
fn stages_as_processes_give_what_threads_give() {
    let folder = Folder::new();
    let sequences = |line: String| folder.json(&line)["sequences"].take();
    assert_eq!(
        sequences(format!("{MPIRUN} -n 4 SELF {GENERATE} --pp 2")),
        sequences(format!("SELF {GENERATE} --ranks 4 --pp 2"))
    );

    let line = |row: u32| format!("{}\n", json!({ "input_ids": Vec::from_iter((0..8 + row).map(|at| row + 3 * at)) }));
    fs::write(folder.path("ids.jsonl"), (0..8).map(line).collect::<String>()).unwrap();
    for flags in ["--mesh pp=2,dp=2 --virtual-stages 2", "--mesh pp=4 --schedule zero-bubble"] {
        let [job, threads] = [("SELF launch -n 4 --", "job"), ("", "threads")].map(|(launcher, name)| {
            let files = format!("--save {name} --export {name}-model");
            let trained = folder
                .json(&format!("{launcher} SELF train MODEL --data ids.jsonl --batch 8 --steps 2 {flags} {files}"));
            let written = ["/checkpoint.json", "-model/model.safetensors"]
                .map(|file| fs::read(folder.path(&format!("{name}{file}"))).unwrap());
            for written in [name.to_owned(), format!("{name}-model")] {
                fs::remove_dir_all(folder.path(&written)).unwrap();
            }
            (trained["steps"][1]["loss"].clone(), written)
        });
        assert!(job == threads, "{flags}");
    }
}
