//! `run` and `partition`.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::json;
use shardwright::ir::Tensor;
use shardwright::{Partition, load_tensors, save_tensors};

use crate::Folder;

const SIZES: &str = "--recipe tp --seq 8 --max-new-tokens 4";

fn with_ids() -> Folder {
    let (folder, ids) = (Folder::new(), Tensor::from_i64(&[1, 3], &[5, 300, 17]).unwrap());
    save_tensors(&[("input_ids".to_owned(), ids)].into(), &folder.path("in.safetensors")).unwrap();
    folder
}

#[test]
fn a_partition_stands_in_for_its_model() {
    let folder = with_ids();
    let written = folder.json(&format!("partition llama3 -o parts --ranks 2 {SIZES}"));
    let ran = folder.json("run llama3 --ranks 1 --input in.safetensors --output whole.safetensors");
    assert_eq!(ran["outputs"], json!({ "logits": { "dtype": "f32", "shape": [1, 3, 307] } }));
    let text = folder.json("generate llama3 --ranks 1 --max-new-tokens 4 --ignore-eos --prompt hi");
    fs::remove_dir_all(folder.path("llama3")).unwrap();

    let ran = folder.json("run parts --ranks 2 --input in.safetensors --output split.safetensors");
    assert_eq!(ran["plan"]["layouts"], written["plan"]["layouts"]);
    let [whole, split] =
        ["whole", "split"].map(|name| load_tensors(&folder.path(&format!("{name}.safetensors"))).unwrap());
    assert!(whole["logits"].to_f32().iter().zip(split["logits"].to_f32()).all(|(a, b)| (a - b).abs() < 1e-4));
    let generated = folder.json("generate parts --ignore-eos --prompt hi");
    assert_eq!((&generated["ids"], &generated["plan"]), (&text["ids"], &written["plan"]));
}

#[test]
fn flags_and_files_that_do_not_suit_are_refused() {
    let folder = with_ids();
    folder.json(&format!("partition llama3 -o parts --ranks 2 {SIZES}"));
    let run = |rest: &str, says: &str| folder.fails(&format!("run --input in.safetensors {rest}"), 2, says);
    run("parts -o out --ranks 3", "for 2 ranks, which conflicts with --ranks 3");
    run("parts -o out --dtype f16 --max-new-tokens 2", "conflicts with --max-new-tokens, --dtype");
    run("parts -o in.safetensors", "it is the input");
    run("parts -o parts/rank-0.safetensors", "a part of the model");
    run("parts -o llama3/config.json", "it exists, and is no safetensors file");
    folder.fails("explain parts", 2, "is a partition, and not a plan file");
    run("parts -o nowhere/out", "its folder does not exist");
    run("llama3 -o out --batch 2", "1 by the input `input_ids`, but 2 by --batch");
    run("llama3 -o out --train", "a plan that trains cannot run");
    run("llama3/config.json -o out", "no weights");
    folder.fails("run llama3 --input llama3/config.json -o out", 2, "not a safetensors file");
    folder.fails("generate parts --prompt hi --max-new-tokens 40", 2, "partition with a larger");
    folder.fails("plan llama3 --dim tokens=4 --dim tokens=5", 2, "both 4 and 5");
    folder.fails("partition llama3 -o qwen3", 2, "is not a partition");
    folder.fails("partition llama3 -o tight --ranks 2 --param-memory 1KiB", 1, "no plan fits");
    for command in ["plan parts", "verify parts", "partition parts -o again", "train parts --data x --steps 1"] {
        folder.fails(command, 2, "parts is a partition");
    }
    fs::remove_file(folder.path("parts/manifest.json")).unwrap();
    run("parts -o out", "manifest.json is missing");
    assert!(["out", "tight", "again"].iter().all(|name| !folder.path(name).exists()));
}

/// Each writer is killed once the folder has been seen to change so many times, which spreads the kills over its work.
#[test]
fn a_killed_partition_leaves_one_that_is_whole() {
    let (folder, line) = (with_ids(), |ranks: usize| format!("partition llama3 -o parts --ranks {ranks} {SIZES}"));
    let parts = folder.path("parts");
    let listing = || {
        let entries = |path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut paths: Vec<_> = entries(parts.clone()).flat_map(|path| entries(path.clone()).chain([path])).collect();
        paths.sort();
        paths
    };
    folder.json(&line(3));
    for changes in 1..=16 {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
        command.args(line(2 + changes % 2).split(' ')).current_dir(folder.path(""));
        let (mut seen, mut left) = (listing(), changes);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while left > 0 && child.try_wait().unwrap().is_none() {
            left -= usize::from(std::mem::replace(&mut seen, listing()) != seen);
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        Partition::open(&parts).and_then(|partition| partition.weights()).unwrap();
    }
    let files = folder.json(&line(2))["files"].as_object().unwrap().len();
    assert_eq!(listing().len(), files + 1, "{:?}", listing());
}
