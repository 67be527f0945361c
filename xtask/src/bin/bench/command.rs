//! Times `shardwright plan` as a whole command, by turns with the first release's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use shardwright::format_bytes;

use crate::shell::{cargo, root, run, target};
use crate::targets::{median, status_bytes};

/// The release that the search's speed is held against.
pub(crate) const RELEASE: &str = "880ff6a";

/// A short command runs so often. On a virtual machine, several runs in a row can take twice as long, for want of fresh pages.
const MOST_RUNS: usize = 61;

/// The medians of some runs of one command.
pub(crate) struct Timing {
    pub(crate) seconds: f64,
    /// Its peak resident bytes.
    pub(crate) bytes: f64,
    /// Its seconds over those of the release, if that was run.
    pub(crate) over_the_release: Option<f64>,
}

/// Builds the release's command from this repository's history.
pub(crate) fn build_the_release() -> Result<PathBuf> {
    let folder = target().join("bench/released");
    if !folder.join("Cargo.toml").exists() {
        let archive = folder.with_extension("tar");
        fs::create_dir_all(&folder)?;
        run(Command::new("git").current_dir(root()).args(["archive", RELEASE, "--output"]).arg(&archive))?;
        run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&folder))?;
    }
    let mut build = cargo("build --quiet --locked --release --package shardwright-cli --target-dir target");
    run(build.current_dir(&folder))?;
    Ok(folder.join("target/release/shardwright"))
}

/// Times one plan, and prints its line.
pub(crate) fn time_plan(model: &str, flags: &str, release: Option<&Path>) -> Result<Timing> {
    let plan = |program: &Path| {
        let mut command = Command::new(program);
        command.args(["plan", model]).args(flags.split(' ')).stdout(Stdio::null());
        command
    };
    let mut ours = plan(&target().join("release/shardwright"));
    let mut times = Vec::new();
    let mut times_of_the_release = Vec::new();
    while times.len() < 3 || (times.len() < MOST_RUNS && times.iter().sum::<f64>() < 2.0) {
        times.push(seconds_of(&mut ours)?);
        if let Some(release) = release {
            times_of_the_release.push(seconds_of(&mut plan(release))?);
        }
    }
    let seconds = median(times);
    let over_the_release = release.map(|_| seconds / median(times_of_the_release));
    let bytes = peak_bytes_of(&mut ours)?;
    let name = model.rsplit('/').next().unwrap_or(model);
    let beside = over_the_release.map(|share| format!(": {share:.2} of {RELEASE}'s time")).unwrap_or_default();
    println!("{seconds:7.3} s {:>9}  plan {name} {flags}{beside}", format_bytes(bytes as u64));
    Ok(Timing { seconds, bytes, over_the_release })
}

fn seconds_of(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    run(command)?;
    Ok(start.elapsed().as_secs_f64())
}

/// Memory is watched in a run of its own, since watching takes a core.
fn peak_bytes_of(command: &mut Command) -> Result<f64> {
    let mut child = command.spawn()?;
    let mut bytes = 0.0;
    while child.try_wait()?.is_none() {
        bytes = status_bytes(&child.id().to_string(), "VmHWM:").unwrap_or(bytes);
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(bytes)
}
