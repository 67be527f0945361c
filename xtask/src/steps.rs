//! Runs the steps of a long task, and prints the time of each.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The steps that have finished. Their table is printed when the task ends, also if a step fails.
#[derive(Default)]
pub(crate) struct Steps(Vec<(&'static str, Duration)>);

impl Steps {
    pub(crate) fn run<T>(&mut self, name: &'static str, step: impl FnOnce() -> Result<T>) -> Result<T> {
        println!("==> {name}");
        let start = Instant::now();
        let outcome = step().with_context(|| format!("the step `{name}` failed"));
        self.0.push((name, start.elapsed()));
        outcome
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        println!();
        for (name, time) in &self.0 {
            println!("{:>5} s  {name}", time.as_secs());
        }
    }
}
