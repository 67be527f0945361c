//! Independent jobs on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// `work` of each job, in the jobs' order whatever the number of threads.
pub(crate) fn map<J: Sync, R: Send>(jobs: &[J], threads: usize, work: impl Fn(&J) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let drain = || {
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < jobs.len());
        std::iter::from_fn(take).map(|index| (index, work(&jobs[index]))).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // A thread that cannot start leaves its jobs to the others.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, drain).ok();
        let helpers: Vec<_> = (1..threads.min(jobs.len())).filter_map(spawn).collect();
        let mut results = drain();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|result| result.0);
    results.into_iter().map(|result| result.1).collect()
}
