//! Several searches at once. A search on one mesh keeps only one core busy.

use std::thread;

/// `work` of each job, in the jobs' order.
pub(super) fn map<J: Sync, R: Send>(jobs: &[J], work: impl Fn(&J) -> R + Sync) -> Vec<R> {
    let (cores, work) = (thread::available_parallelism().map_or(1, usize::from), &work);
    thread::scope(|scope| {
        let shares = jobs.chunks(jobs.len().div_ceil(cores).max(1)).map(|share| {
            let run = move || share.iter().map(work).collect::<Vec<_>>();
            // A thread that cannot start leaves its share to this one.
            thread::Builder::new().spawn_scoped(scope, run).map_err(|_| run())
        });
        let finish = |share: Result<thread::ScopedJoinHandle<'_, _>, _>| match share {
            Ok(helper) => helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(done) => done,
        };
        shares.collect::<Vec<_>>().into_iter().flat_map(finish).collect()
    })
}
