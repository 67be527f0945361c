//! The command's contract, through the binary: what it prints where, and its exit status.

mod advice;
mod corrections;
mod degrees;
mod experts;
mod explain;
mod exports;
mod frameworks;
mod frozen;
mod help;
mod hints;
mod monotony;
mod old_plans;
mod partitions;
mod plan_files;
mod refusals;
mod results;
mod serving;
mod stages;
mod train;

use std::path::Path;
use std::process::Command;
use std::{fs, str};

use serde_json::Value;
use tempfile::TempDir;

/// A folder to run in, with copies of two tiny models: `llama3`, which has a tokenizer, and `qwen3`.
struct Folder(TempDir);

struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        for model in ["llama3", "qwen3", "mistral", "gpt2"] {
            folder.copy(&format!("../models/tests/fixtures/{model}"), model);
        }
        folder
    }

    /// Copies the files of a folder, which is given from the crate's.
    fn copy(&self, from: &str, to: &str) {
        fs::create_dir_all(self.path(to)).unwrap();
        for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(from)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), self.path(to).join(file.file_name())).unwrap();
        }
    }

    fn path(&self, file: &str) -> std::path::PathBuf {
        self.0.path().join(file)
    }

    fn run(&self, line: &str) -> Ran {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
        command.args(line.split_whitespace()).current_dir(&self.0);
        let output = command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("cache")).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| str::from_utf8(&bytes).unwrap().to_owned());
        Ran { status: output.status.code(), stdout, stderr }
    }

    /// The one object that a successful command prints with `--json`.
    fn json(&self, line: &str) -> Value {
        let Ran { status, stdout, stderr } = self.run(&format!("{line} --json"));
        assert_eq!(status, Some(0), "{line}\n{stderr}");
        serde_json::from_str(&stdout).unwrap()
    }

    /// The error of a command that must fail with this status and say so, with `--json` and without.
    fn fails(&self, line: &str, status: i32, says: &str) -> String {
        let (plain, json) = (self.run(line), self.run(&format!("{line} --json")));
        assert_eq!([plain.status, json.status], [Some(status); 2], "{line}\n{}", plain.stderr);
        assert!(plain.stdout.is_empty() && plain.stderr.starts_with("error: "), "{line}\n{}", plain.stderr);
        let error = serde_json::from_str::<Value>(&json.stdout).unwrap()["error"].as_str().unwrap().to_owned();
        assert!(error.contains(says) && plain.stderr.contains(says), "{line}\n{error}");
        error
    }
}
