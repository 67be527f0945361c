//! What to plan a training step for.

use std::fmt;
use std::str::FromStr;

use shardwright_base::Error;
use shardwright_ir::{Mesh, Optimizer, Recompute};

use crate::ZeroPin;

/// The training flags of the command line. The search chooses whatever is left unset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrainOptions {
    /// One ZeRO stage for all weights. Without it each takes its own.
    pub zero: Option<ZeroStage>,
    /// One mode for all layers. Without it each takes its own.
    pub recompute: Option<Recompute>,
    /// The number of micro-batches in a step, which must divide the batch.
    pub accumulate: Option<usize>,
    /// The sequences in one replica's micro-batch, which is another way to give `accumulate`.
    pub micro_batch: Option<usize>,
    /// The optimizer, whose state takes memory.
    pub optimizer: Optimizer,
}

/// A ZeRO stage, and the mesh axis that carries it: `3`, or `3@fsdp`.
///
/// Ops read every weight whole along that axis. By default it is `dp`; on a mesh with no `dp`, a weight is split along
/// every axis that it is read whole along.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZeroStage {
    stage: u8,
    axis: Option<String>,
}

impl ZeroStage {
    /// A stage from 0 to 3. Planning refuses any other.
    pub fn new(stage: u8) -> Self {
        Self { stage, axis: None }
    }

    /// The same stage, carried by this axis.
    #[must_use]
    pub fn along(self, axis: &str) -> Self {
        Self { axis: Some(axis.to_owned()), ..self }
    }
}

#[doc(hidden)]
impl ZeroStage {
    pub fn stage(&self) -> u8 {
        self.stage
    }

    /// The name of the axis that carries it, if one was given.
    pub fn axis(&self) -> Option<&str> {
        self.axis.as_deref()
    }

    /// The stage as a constraint on one mesh.
    pub fn on(&self, mesh: &Mesh) -> Result<ZeroPin, Error> {
        let axis = match &self.axis {
            Some(name) => Some(mesh.axis(name).map_err(|error| error.within(format!("--zero {self}")))?),
            None => mesh.axis("dp").ok(),
        };
        if self.stage > 3 || axis.is_some_and(|axis| !axis.is_whole()) {
            return Err(Error::bad(format!("there is no ZeRO stage {self}")).help("use 0, 1, 2 or 3, on a whole axis"));
        }
        Ok(ZeroPin::new(self.stage, axis))
    }
}

impl fmt::Display for ZeroStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.stage)?;
        self.axis.iter().try_for_each(|axis| write!(f, "@{axis}"))
    }
}

impl FromStr for ZeroStage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (stage, axis) = text.split_once('@').map_or((text, None), |(stage, axis)| (stage, Some(axis.trim())));
        match stage.trim().parse() {
            Ok(stage @ 0..=3) if axis != Some("") => Ok(Self { stage, axis: axis.map(str::to_owned) }),
            _ => {
                Err(Error::bad(format!("there is no ZeRO stage `{text}`"))
                    .help("use 0, 1, 2 or 3, or one such as 3@fsdp"))
            }
        }
    }
}

impl TrainOptions {
    /// The numbers of micro-batches to try, ascending, each at least half again the last.
    ///
    /// Those that leave a micro-batch as easy to share among the ranks come first, so that later ones are only slower.
    /// With `micro_batch`, there is one for each number of replicas.
    #[doc(hidden)]
    pub fn micro_batch_counts(&self, batch: usize, ranks: usize) -> Result<Vec<usize>, Error> {
        let divisors = |number: usize| {
            (1..=number.isqrt()).filter(move |&d| number.is_multiple_of(d)).flat_map(move |d| [d, number / d])
        };
        if let Some(sequences) = self.micro_batch.filter(|_| self.accumulate.is_none()) {
            if sequences == 0 || !batch.is_multiple_of(sequences) {
                let cause = format!("a batch of {batch} cannot be cut into micro-batches of {sequences}");
                return Err(Error::bad(cause).help("use a --micro-batch that divides it, such as 1"));
            }
            let replicas = divisors(ranks).filter(|replicas| (batch / sequences).is_multiple_of(*replicas));
            let mut counts: Vec<usize> = replicas.map(|replicas| batch / sequences / replicas).collect();
            counts.sort_unstable();
            counts.dedup();
            return Ok(counts);
        }
        if let Some(count) = self.accumulate {
            if count == 0 || !batch.is_multiple_of(count) {
                let cause = format!("a batch of {batch} cannot be cut into {count} equal micro-batches");
                let larger = batch.checked_next_multiple_of(count).map(|batch| format!(", or --batch {batch}"));
                return Err(Error::bad(cause)
                    .help(format!("use an --accumulate that divides it{}", larger.unwrap_or_default())));
            }
            return Ok(vec![count]);
        }
        let shared = divisors(ranks).filter(|&divisor| batch.is_multiple_of(divisor)).max().unwrap_or(1);
        let mut counts: Vec<usize> = divisors(batch / shared).chain(divisors(shared).map(|d| batch / d)).collect();
        counts.sort_unstable();
        counts
            .dedup_by(|next, kept| 2 * *next < 3 * *kept && *next != batch / shared && *next != batch || next == kept);
        Ok(counts)
    }
}

#[cfg(test)]
mod tests {
    use super::TrainOptions;

    #[test]
    fn counts_keep_micro_batches_even_for_as_long_as_they_can() {
        let counts = |batch, ranks| TrainOptions::default().micro_batch_counts(batch, ranks).unwrap();
        assert_eq!(counts(168, 8), [1, 3, 7, 21, 42, 84, 168]);
        assert_eq!(counts(60, 1), [1, 2, 3, 5, 10, 15, 30, 60]);
        assert_eq!(counts(1, 64), [1]);
    }
}
