//! Ranks as processes. CPU ranks need the feature `mpi`, and Open MPI; GPU ranks run on the emulator. All of it stays on this host.
#![cfg(target_os = "linux")]

#[cfg(feature = "mpi")]
mod collectives;
#[cfg(feature = "mpi")]
mod commands;
mod faults;
mod gpus;
mod launch;
#[cfg(feature = "mpi")]
mod real_models;
mod refusals;
mod sockets;

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use shardwright::ir::{Layout, Mesh, Route, TensorType};
use shardwright_comm::Router;
use shardwright_cuda_emulator::Installed;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_shardwright");

/// A folder to run in. `MODEL` in a command stands for the folder of a tiny Llama, and `SELF` for the binary.
struct Folder(TempDir, Option<(Installed, String)>);

#[derive(Debug)]
struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap(), None)
    }

    /// One whose commands run on the emulator, with these settings.
    fn with_gpus(settings: &str) -> Self {
        Self(TempDir::new().unwrap(), Some((Installed::new(12), settings.to_owned())))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// As a shell reads it: variables, a program and its arguments.
    fn command(&self, line: &str) -> Command {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/llama3");
        let mut command = Command::new("env");
        command.args(line.split_whitespace().map(|word| word.replace("MODEL", model).replace("SELF", BINARY)));
        command.current_dir(self.path("."));
        self.1.iter().for_each(|(installed, settings)| _ = installed.adopt(&mut command, settings));
        command
    }

    fn run(&self, line: &str) -> Ran {
        self.finish(&mut self.command(line))
    }

    fn finish(&self, command: &mut Command) -> Ran {
        let output = command.output().unwrap();
        self.check_deserted();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("emulator: refused"), "{stderr}");
        Ran { status: output.status.code(), stdout, stderr }
    }

    /// No process is left in this folder.
    fn check_deserted(&self) {
        let here = self.path(".").canonicalize().unwrap();
        let is_here = |process: &Path| fs::read_link(process.join("cwd")).is_ok_and(|folder| folder == here);
        eventually("no process is left", || {
            !fs::read_dir("/proc").unwrap().flatten().any(|entry| is_here(&entry.path()))
        });
    }

    /// The one object on the stdout of a command that succeeds.
    fn json(&self, line: &str) -> serde_json::Value {
        let ran = self.run(&format!("{line} --json"));
        assert_eq!(ran.status, Some(0), "{line}\n{}", ran.stderr);
        serde_json::from_str(&ran.stdout).unwrap()
    }

    /// Runs one test of this binary as every rank of a job. There, `Job::current` tells it so.
    fn as_job(&self, variables: &str, ranks: usize, test: &str) -> Ran {
        let backend = if self.1.is_some() { "nccl" } else { "mpi" };
        let mut command = self.command(&format!("{variables} SELF launch -n {ranks} --backend {backend} --"));
        let ran = self.finish(command.arg(std::env::current_exe().unwrap()).args([
            test,
            "--exact",
            "--include-ignored",
            "--nocapture",
        ]));
        assert!(ran.stdout.contains("[0] running 1 test"), "{ran:#?}");
        ran
    }
}

impl Ran {
    /// It ended with this status, and said this on stderr.
    #[track_caller]
    fn check(&self, status: i32, says: &str) {
        assert!(
            self.status == Some(status) && self.stderr.contains(says),
            "{:?}\n{}{}",
            self.status,
            self.stdout,
            self.stderr
        );
    }
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A port that was free a moment ago.
fn port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// The route with the fewest steps.
fn route(ty: &TensorType, mesh: &Mesh, from: &Layout, to: &Layout) -> Route {
    Router::new(ty, mesh, vec![from.clone(), to.clone()], |_| 1.0).unwrap().route(0, 1).unwrap()
}
