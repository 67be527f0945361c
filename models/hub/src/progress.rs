//! Reports of downloads.

use std::fmt;
use std::sync::Arc;

type Report = dyn Fn(&str, u64, u64) + Send + Sync;
type ReportWait = dyn Fn(u32, u32) + Send + Sync;

/// Where downloads report how far they are. The default is silent.
#[derive(Clone, Default)]
pub struct Progress {
    bytes: Option<Arc<Report>>,
    waits: Option<Arc<ReportWait>>,
}

impl Progress {
    /// Calls `report` with a file's name, the bytes it has so far, and its size.
    ///
    /// Files come one at a time, and a finished one ends with the two counts equal. Cached files report nothing.
    pub fn new(report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self { bytes: Some(Arc::new(report)), waits: None }
    }

    /// Also calls `report` in each second of a wait between two tries, with the seconds that have passed and their total.
    #[doc(hidden)]
    pub fn with_waits(self, report: impl Fn(u32, u32) + Send + Sync + 'static) -> Self {
        Self { waits: Some(Arc::new(report)), ..self }
    }

    pub(crate) fn report_wait(&self, waited: u32, total: u32) {
        if let Some(report) = &self.waits {
            report(waited, total);
        }
    }

    pub(crate) fn report(&self, file: &str, done: u64, total: u64) {
        if let Some(report) = &self.bytes {
            report(file, done, total);
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
