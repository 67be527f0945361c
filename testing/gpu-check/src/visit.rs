//! Runs each part in a process of its own, and after a failure goes on in a new one from the next check.
//!
//! A kernel's fault spoils its process for good, and a collective may never end. Neither is to cost the rest of the checks.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use shardwright_cuda::Gpu;

use crate::checks::{BEGINS, FAILED, PASSED, line};
use crate::{Arguments, Part};

struct Report {
    file: File,
    passed: usize,
    failed: usize,
}

impl Report {
    fn say(&mut self, line: &str) -> Result<()> {
        self.passed += usize::from(line.starts_with(PASSED));
        self.failed += usize::from(line.starts_with(FAILED));
        // The file gets all, even if the reader of a pipe has left.
        let _ = writeln!(std::io::stdout(), "{line}");
        writeln!(self.file, "{line}").context("the output file cannot be written")
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    // Without a GPU, every part would only say so again.
    Gpu::all()?;
    let path = arguments.output.display();
    let file = File::create(&arguments.output);
    let file = file.with_context(|| format!("{path} cannot be written; name another file with --output"))?;
    let mut report = Report { file, passed: 0, failed: 0 };
    for &part in Part::value_variants() {
        if part == Part::Machine || arguments.parts.is_empty() || arguments.parts.contains(&part) {
            let mut first = Some(0);
            while let Some(from) = first {
                first = run_part(part, from, arguments, &mut report)?;
            }
        }
    }
    let Report { passed, failed, .. } = report;
    if failed == 0 {
        report.say(&format!("all {passed} checks passed"))?;
    }
    ensure!(failed == 0, "{failed} of {} checks failed; {path} has them all", passed + failed);
    Ok(())
}

fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Returns the check to go on from, if one has ended the process.
fn run_part(part: Part, first: usize, arguments: &Arguments, report: &mut Report) -> Result<Option<usize>> {
    let name = name_of(part);
    let (reader, writer) = std::io::pipe()?;
    let mut child = Command::new(std::env::current_exe()?)
        .args([&name, "--from", &first.to_string(), "--python", &arguments.python])
        .args(["--scale", &name_of(arguments.scale)])
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(reader).split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });

    let failed_before = report.failed;
    let (mut next, mut under_way) = (first, None);
    let silence = loop {
        let line = match lines.recv_timeout(Duration::from_secs(arguments.patience)) {
            Ok(line) => String::from_utf8_lossy(&line).into_owned(),
            Err(silence) => break silence,
        };
        if let Some(check) = line.strip_prefix(BEGINS) {
            (next, under_way) = (next + 1, Some(check.to_owned()));
            continue;
        }
        if line.starts_with(PASSED) || line.starts_with(FAILED) {
            under_way = None;
        }
        report.say(&line)?;
    };
    let is_stuck = silence == RecvTimeoutError::Timeout;
    if is_stuck {
        child.kill()?;
    }
    let status = child.wait()?;
    if status.success() || report.failed > failed_before {
        return Ok((!status.success()).then_some(next));
    }
    let why = if is_stuck {
        anyhow!("nothing came of it in {} s; --patience gives it longer", arguments.patience)
    } else {
        anyhow!("its process ended with {status}")
    };
    report.say(&line(under_way.as_deref().unwrap_or(&name), &Err(why)))?;
    Ok(under_way.map(|_| next))
}
