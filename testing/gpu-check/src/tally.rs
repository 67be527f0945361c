//! The outcome of each check, and how two results are compared.

use anyhow::{Result, ensure};

#[derive(Default)]
pub(crate) struct Tally {
    passed: usize,
    failed: usize,
}

impl Tally {
    /// Prints a check, with what it found.
    pub(crate) fn add(&mut self, name: &str, outcome: Result<String>) {
        *if outcome.is_ok() { &mut self.passed } else { &mut self.failed } += 1;
        match outcome {
            Ok(found) => println!("ok      {name:52} {found}"),
            Err(error) => println!("FAILED  {name:52} {error:#}"),
        }
    }

    pub(crate) fn verdict_so_far(&self) -> Result<()> {
        ensure!(self.failed == 0, "{} of {} checks failed", self.failed, self.passed + self.failed);
        Ok(())
    }

    pub(crate) fn result(&self) -> Result<()> {
        self.verdict_so_far()?;
        if self.passed > 0 {
            println!("all {} checks passed", self.passed);
        }
        Ok(())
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
