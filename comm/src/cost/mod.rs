//! How long collectives and kernels take.
//!
//! Both models run in the search's inner loop, and plans must be the same on every machine. So they allocate nothing
//! and use only operations that IEEE 754 rounds exactly: no `powf`, `ln` or `exp`. Each is built from steps that
//! never decrease with the work, so the whole never does, even after rounding.

mod collective;
mod kernel;
mod kinds;
mod span;

pub use self::kinds::KernelKinds;
pub use kernel::Kernel;
pub use span::Span;

/// The time of work that needs `steady` seconds at full rate, in a pipeline that takes `latency` to start.
///
/// Cutting the work into `c` chunks costs `c` overheads plus one chunk's time to fill the pipeline. At the best `c`
/// both grow as the square root of the work, which is why middle sizes fall short of the full rate.
fn ramped(steady: f64, latency: f64, ramp: f64) -> f64 {
    steady + ramp * (latency * steady).sqrt()
}
