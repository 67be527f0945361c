//! Each command on GPU ranks that are threads, against the same on the CPU.

use std::fs;

use serde_json::Value;
use shardwright::ir::Tensor;
use shardwright::{Tensors, load_tensors, save_tensors};

use super::GENERATE;
use crate::Folder;

pub(super) const TRAIN: &str = "train MODEL --data text --seq 12 --batch 4 --lr 0.01 --clip 1";

pub(super) fn write_text(folder: &Folder) {
    fs::write(folder.path("text"), "Each rank holds a shard, and the shards make the whole.\n".repeat(9)).unwrap();
}

#[track_caller]
pub(super) fn check_steps(ours: &Value, theirs: &Value, skipped: usize) {
    let [ours, theirs] = [ours, theirs].map(|run| run["steps"].as_array().unwrap());
    assert_eq!(ours.len() + skipped, theirs.len());
    for (ours, theirs) in ours.iter().zip(&theirs[skipped..]) {
        let ratio = |key: &str| ours[key].as_f64().unwrap() / theirs[key].as_f64().unwrap();
        assert!((ratio("loss") - 1.0).abs() < 1e-4 && (ratio("grad_norm") - 1.0).abs() < 1e-3, "{ours} {theirs}");
    }
}

#[test]
fn generate_gives_the_cpus_tokens_on_a_gpu_for_each_rank_and_on_shared_ones() {
    let cpu = Folder::new().json(&format!("SELF {GENERATE} --ranks 1"));
    for (machine, flags, ranks) in [("gpus=3", "", 3), ("gpus=1", "--ranks 8", 8)] {
        let gpus = Folder::with_gpus(machine).json(&format!("SELF {GENERATE} --device cuda --recipe tp {flags}"));
        assert_eq!(gpus["sequences"], cpu["sequences"]);
        assert_eq!(gpus["plan"]["cluster"], format!("{ranks} x Emulated GPU"));
    }
}

#[test]
fn decoding_is_a_graph_and_goes_on_plainly_after_any_error_of_that() {
    let cpu = Folder::new().json(&format!("SELF {GENERATE} --ranks 1"));
    for launcher in ["", "SELF launch --backend nccl -n 2 --"] {
        let ranks = if launcher.is_empty() { "--ranks 1" } else { "--recipe tp" };
        let line = format!("{launcher} SELF {GENERATE} --device cuda {ranks}");
        let tokens = |fault: &str| Folder::with_gpus(&format!("gpus=2 {fault}")).json(line.trim())["sequences"].clone();
        assert_ne!(tokens("skip=cuGraphLaunch:all"), cpu["sequences"]);
        for call in ["cuStreamBeginCapture_v2", "cuGraphInstantiateWithFlags"] {
            assert_eq!(tokens(&format!("fail={call}@0:1:2 skip=cuGraphLaunch:all")), cpu["sequences"], "{call}");
        }
        if launcher.is_empty() {
            assert_eq!(tokens("fail=cuGraphLaunch:2:2"), cpu["sequences"]);
        }
    }
}

/// The prompt is longer than the window, and the cache wraps as it decodes.
#[test]
fn a_sliding_window_verifies_on_gpus() {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/mistral");
    let line =
        format!("SELF verify {model} --device cuda --dtype f32 --recipe tp --batch 2 --seq 10 --max-new-tokens 8");
    assert_eq!(Folder::with_gpus("gpus=2").json(&line)["matches"], true);
}

#[test]
fn a_plan_or_a_partition_runs_only_on_its_own_kind_of_device() {
    let folder = Folder::with_gpus("gpus=2");
    let ids = Tensor::from_i32(&[2, 5], &Vec::from_iter(0..10)).unwrap();
    save_tensors(&Tensors::from([("input_ids".to_owned(), ids)]), &folder.path("in")).unwrap();
    let sizes = "--batch 2 --seq 5 --dtype f32 --recipe tp";
    folder.json(&format!("SELF partition MODEL -o gpus --cluster h100:2 {sizes}"));
    folder.json(&format!("SELF plan MODEL -o cpus.json --ranks 2 {sizes}"));
    folder.run("SELF run gpus --input in --output out").check(2, "use --device cuda");
    folder.run("SELF generate MODEL --prompt a --plan cpus.json --device cuda").check(2, "is for 2 CPU ranks");

    let logits = |line: &str| {
        folder.json(&format!("SELF run {line} --input in --output out"));
        load_tensors(&folder.path("out")).unwrap()["logits"].to_f32()
    };
    let cpu = logits("MODEL --ranks 1");
    for line in ["gpus --device cuda", "MODEL --device cuda --dtype f32 --recipe ddp"] {
        let gpu = logits(line);
        assert!(gpu.len() == cpu.len() && gpu.iter().zip(&cpu).all(|(a, b)| (a - b).abs() < 1e-4), "{line}");
    }
}

#[test]
fn verify_compares_gpus_with_one_cpu_rank() {
    let line = "SELF verify MODEL --device cuda --seq 9 --batch 3 --recipe tp";
    assert_eq!(Folder::with_gpus("gpus=2").json(line)["matches"], true);
    Folder::with_gpus("gpus=2 skip=gemm@1:3").run(line).check(1, "DIFFERS");
}

#[test]
fn training_moves_between_gpus_and_cpus_through_a_checkpoint() {
    let folder = Folder::with_gpus("gpus=4");
    write_text(&folder);
    let cpu = folder.json(&format!("SELF {TRAIN} --ranks 1 --steps 4"));
    let on_gpus = format!("SELF {TRAIN} --device cuda --dtype f32 --accumulate 2");
    folder.json(&format!("{on_gpus} --steps 1 --mesh dp=2,tp=2 --recipe fsdp+tp --save one"));
    folder.json(&format!("SELF {TRAIN} --ranks 2 --steps 2 --resume one --save two"));
    check_steps(&folder.json(&format!("{on_gpus} --steps 4 --ranks 2 --recipe ddp --zero 1 --resume two")), &cpu, 2);
}

#[test]
fn the_gathers_of_a_layer_are_one_call_of_nccl() {
    let line = format!("SELF {TRAIN} --device cuda --steps 1 --recipe fsdp --accumulate 1");
    let folder = Folder::with_gpus("gpus=2");
    write_text(&folder);
    let plan = &folder.json(&line)["plan"];
    let collectives: u64 = plan["collectives"].as_object().unwrap().values().filter_map(Value::as_u64).sum();
    let failing_at = |call: u64| {
        let folder = Folder::with_gpus(&format!("gpus=2 fail=ncclGroupEnd:{call}:3"));
        write_text(&folder);
        folder.run(&line).status
    };
    assert_eq!([4, collectives / 2].map(failing_at), [Some(1), Some(0)], "{collectives} collectives");
}

#[test]
fn a_calibration_is_a_cluster_that_runs() {
    let folder = Folder::with_gpus("gpus=2 memory=200000000");
    folder.json("SELF calibrate --device cuda -o measured.toml");
    let text = fs::read_to_string(folder.path("measured.toml")).unwrap();
    assert!(text.contains("devices = 2") && text.contains("Emulated GPU") && !text.contains("TFLOP"), "{text}");
    folder.json(&format!("SELF {GENERATE} --cluster measured.toml --device cuda"));
}
