//! Refuses a run that needs keys which a sliding window's cache has overwritten, or was never given.
//!
//! The cache is a ring, with position `p` in slot `p % window`. Its slots do not say which positions they hold, so
//! attention would take other keys for them.

use shardwright_ir::{DType, Error, Op, Tensor};
use shardwright_passes::{Action, Program};

/// How far each sequence of a decoder has been cached.
pub(crate) struct RewindCheck {
    /// The shortest window of any layer.
    window: i64,
    /// For each sequence, one past the highest position that it has cached since it started at 0.
    ends: Vec<i64>,
}

impl RewindCheck {
    /// There is nothing to check in a program without a ring.
    pub(crate) fn of(program: &Program) -> Option<Self> {
        let writes = program.instructions().iter().filter(|step| matches!(step.action, Action::Compute(Op::RingWrite)));
        let rings = writes.map(|write| program.buffers()[write.outputs[0]].ty.sizes());
        let shortest = rings.min_by_key(|sizes| sizes[1].bound())?;
        Some(Self { window: shortest[1].bound() as i64, ends: vec![0; shortest[0].bound()] })
    }

    /// Checks a run whose inputs have the graph's shapes.
    pub(crate) fn check(&self, inputs: &[(&str, &Tensor)]) -> Result<(), Error> {
        for (sequence, (run, &end)) in runs(inputs).zip(&self.ends).enumerate() {
            if run.start > end {
                let cause = format!("sequence {sequence} skips from position {end} to {}", run.start);
                let help = "set `last` to each run's last real token: a sliding window's cache drops those after it";
                return Err(Error::new(cause).with_help(help));
            }
            let oldest_needed = (run.start + 1 - self.window).max(0);
            let oldest_held = end - self.window;
            if run.start > 0 && oldest_needed < oldest_held {
                let cause = format!(
                    "sequence {sequence} goes back to position {}, but its sliding window's cache holds only the keys \
                     from position {oldest_held} on",
                    run.start
                );
                let help = "feed it again from position 0, or give `plan_graph` the graph of `Model::decoder`, which \
                            caches the whole context";
                return Err(Error::new(cause).with_help(help));
            }
        }
        Ok(())
    }

    /// Notes a run that has succeeded.
    pub(crate) fn record(&mut self, inputs: &[(&str, &Tensor)]) {
        for (run, end) in runs(inputs).zip(&mut self.ends) {
            *end = if run.start == 0 { run.end } else { run.end.max(*end) };
        }
    }
}

/// The positions that a run caches for each sequence.
fn runs<'a>(inputs: &[(&str, &'a Tensor)]) -> impl Iterator<Item = std::ops::Range<i64>> + use<'a> {
    let positions = integers(inputs, "positions");
    let lasts = integers(inputs, "last");
    let tokens = positions.len() / lasts.len().max(1);
    positions.chunks(tokens.max(1)).zip(lasts).map(|(row, &last)| {
        let start = i64::from(row[0]);
        start..start + i64::from(last) + 1
    })
}

pub(crate) fn integers<'a>(inputs: &[(&str, &'a Tensor)], name: &str) -> &'a [i32] {
    let found = inputs.iter().find(|(given, tensor)| *given == name && tensor.dtype() == DType::I32);
    found.map_or(&[], |(_, tensor)| bytemuck::cast_slice(tensor.bytes()))
}
