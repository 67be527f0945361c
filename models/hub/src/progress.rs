//! Reports of downloads.

use std::fmt;
use std::sync::Arc;

type Report = dyn Fn(&str, u64, u64) + Send + Sync;

/// Where downloads report how far they are. The default is silent.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Report>>);

impl Progress {
    /// Calls `report` with a file's name, the bytes it has so far, and its size.
    ///
    /// Files come one at a time, and a finished one ends with the two counts equal. Cached files report nothing.
    pub fn new(report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(report)))
    }

    pub(crate) fn report(&self, file: &str, done: u64, total: u64) {
        if let Some(report) = &self.0 {
            report(file, done, total);
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
