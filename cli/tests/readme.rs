//! The README's shell examples. Its Rust is a doc test, and `cargo xtask python` runs its Python.

use std::path::Path;
use std::process::Command;

use shardwright::ir::{Tensor, TensorType};
use shardwright::{Model, Options, Progress, save_tensors};

const README: &str = include_str!("../../README.md");

/// What other tasks run: `ci` every example, and `release-check` each way to install.
const ELSEWHERE: [&str; 4] =
    ["cargo xtask run-example ", "cargo xtask test", "cargo install --locked ", "pip install "];

fn lines() -> impl Iterator<Item = &'static str> {
    README.split("```sh\n").skip(1).flat_map(|block| block.split("```").next().unwrap().lines())
}

#[test]
fn every_line_is_run_by_some_check() {
    assert!(lines().any(|line| line.starts_with("shardwright ")));
    for line in lines().filter(|line| !line.starts_with("shardwright ")) {
        assert!(ELSEWHERE.iter().any(|start| line.starts_with(start)), "nothing runs `{line}`");
        if let Some(rest) = line.strip_prefix(ELSEWHERE[0]) {
            let example = format!("../examples/src/bin/{}.rs", rest.split(' ').next().unwrap());
            assert!(Path::new(env!("CARGO_MANIFEST_DIR")).join(example).exists(), "`{line}` names no example");
        }
    }
}

/// The files that the examples take for granted: a text, and a network with a batch of 32 for it.
fn furnish(folder: &Path) {
    std::fs::write(folder.join("notes.txt"), README).unwrap();
    let network = concat!(env!("CARGO_MANIFEST_DIR"), "/../store/tests/fixtures/forward/encoder.onnx");
    std::fs::copy(network, folder.join("model.onnx")).unwrap();
    let mut options = Options::default();
    (options.ranks, options.batch) = (Some(1), Some(32));
    let planned = shardwright::plan(&Model::open(network, Progress::default()).unwrap(), &options).unwrap();
    let zeros = |(name, ty): &(String, TensorType)| (name.clone(), Tensor::zeros(ty.dtype(), &ty.shape(&[])).unwrap());
    save_tensors(&planned.program().inputs().iter().map(zeros).collect(), &folder.join("in.safetensors")).unwrap();
}

#[test]
#[ignore = "downloads SmolLM2, and needs the feature `mpi`"]
fn readme_commands_succeed() {
    let folder = tempfile::tempdir().unwrap();
    furnish(folder.path());
    for words in lines().filter_map(|line| line.strip_prefix("shardwright ")) {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {words}"), env!("CARGO_BIN_EXE_shardwright")]).current_dir(&folder);
        let output = shell.env("OMPI_MCA_btl", "self,vader").env("OMPI_MCA_oob_tcp_if_include", "lo").output().unwrap();
        assert!(output.status.success(), "shardwright {words}\n{}", String::from_utf8_lossy(&output.stderr));
    }
}
