//! How one process runs its checks and reports them, and how two results are compared.

use anyhow::{Result, ensure};

/// What a line starts with: when a check begins, and when it has passed or failed.
pub(crate) const BEGINS: &str = "begins  ";
pub(crate) const PASSED: &str = "ok      ";
pub(crate) const FAILED: &str = "FAILED  ";

pub(crate) struct Checks {
    /// Those before it have had their turn in an earlier process.
    first: usize,
    next: usize,
}

impl From<usize> for Checks {
    fn from(first: usize) -> Self {
        Self { first, next: 0 }
    }
}

impl Checks {
    /// Runs a check, and prints what it found. A failure ends the process, since its GPU may be unable to go on.
    pub(crate) fn run(&mut self, name: &str, check: impl FnOnce() -> Result<String>) {
        self.next += 1;
        if self.next <= self.first {
            return;
        }
        println!("{BEGINS}{name}");
        let outcome = check();
        println!("{}", line(name, &outcome));
        if outcome.is_err() {
            std::process::exit(1);
        }
    }

    /// Whether this process has run the part from its start.
    pub(crate) fn is_whole(&self) -> bool {
        self.first == 0
    }
}

pub(crate) fn line(name: &str, outcome: &Result<String>) -> String {
    match outcome {
        Ok(found) => format!("{PASSED}{name:52} {found}"),
        Err(error) => format!("{FAILED}{name:52} {error:#}"),
    }
}

/// The largest difference, as a share of the CPU's largest element. It fails past the tolerance.
pub(crate) fn compare(gpu: &[f32], cpu: &[f32], tolerance: f32) -> Result<f32> {
    ensure!(gpu.len() == cpu.len(), "the GPU gives {} elements, and the CPU {}", gpu.len(), cpu.len());
    let largest = cpu.iter().filter(|x| x.is_finite()).fold(f32::MIN_POSITIVE, |most, x| x.abs().max(most));
    let mut worst = 0.0f32;
    for (at, (&ours, &theirs)) in gpu.iter().zip(cpu).enumerate() {
        let error =
            if ours == theirs || ours.is_nan() && theirs.is_nan() { 0.0 } else { (ours - theirs).abs() / largest };
        ensure!(error <= tolerance, "element {at} is {ours} on the GPU, and {theirs} on the CPU");
        worst = worst.max(error);
    }
    Ok(worst)
}
