//! Independent jobs on several threads.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use rayon::ThreadPoolBuilder;
use rayon::iter::{IndexedParallelIterator, IntoParallelRefIterator, ParallelIterator};

/// The cores that this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// `work` of each job, in the jobs' order, on at most so many threads. The default is one a core.
///
/// The threads end with the call. Those of rayon's global pool would be missing from a child that Python forks, which
/// would then wait for them for ever. If no thread can start, the caller does all the work.
pub fn map<J: Sync, R: Send>(jobs: &[J], threads: Option<usize>, work: impl Fn(&J) -> R + Sync) -> Vec<R> {
    // Counting the cores reads several files.
    let threads = if jobs.len() > 1 { threads.unwrap_or_else(cores).min(jobs.len()) } else { 1 };
    let on_this_thread = || jobs.iter().map(&work).collect();
    if threads <= 1 {
        return on_this_thread();
    }
    // Jobs differ widely in length, so each can be stolen alone.
    let on_the_pool = || jobs.par_iter().with_max_len(1).map(&work).collect();
    let with_a_pool = || {
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        builder.build_scoped(|thread| thread.run(), |pool| pool.install(on_the_pool)).ok()
    };
    // While one pool's worker waits for another pool, rayon has it start further jobs of its own. A plain thread only waits.
    let is_nested = rayon::current_thread_index().is_some();
    let results = if is_nested { on_a_plain_thread(with_a_pool).flatten() } else { with_a_pool() };
    results.unwrap_or_else(on_this_thread)
}

/// Does two pieces of work side by side, or one after the other if no thread can start.
pub fn join<A, B: Send>(first: impl FnOnce() -> A, second: impl Fn() -> B + Sync) -> (A, B) {
    thread::scope(|scope| {
        let helper = thread::Builder::new().spawn_scoped(scope, &second);
        let of_the_first = first();
        let of_the_second = match helper {
            Ok(helper) => helper.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
            Err(_) => second(),
        };
        (of_the_first, of_the_second)
    })
}

fn on_a_plain_thread<R: Send>(work: impl FnOnce() -> R + Send) -> Option<R> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work).ok()?;
        Some(thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}

/// Locks data that a thread's panic cannot leave in a harmful state, such as bytes that the next run overwrites.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::thread;
    use std::time::Duration;

    use super::{join, map};

    #[test]
    fn two_pieces_of_work_run_side_by_side() {
        let barrier = std::sync::Barrier::new(2);
        let after_the_other = |result: usize| {
            barrier.wait();
            result
        };
        assert_eq!(join(|| after_the_other(1), || after_the_other(2)), (1, 2));
    }

    #[test]
    fn results_keep_the_order_of_the_jobs_on_any_number_of_threads() {
        let jobs: Vec<usize> = (0..100).collect();
        let squares: Vec<usize> = jobs.iter().map(|job| job * job).collect();
        for threads in [None, Some(0), Some(1), Some(3), Some(1000)] {
            assert_eq!(map(&jobs, threads, |job| job * job), squares);
        }
    }

    #[test]
    fn no_more_threads_work_than_are_allowed() {
        let workers = |threads| HashSet::<_>::from_iter(map(&[(); 64], Some(threads), |()| thread::current().id()));
        assert_eq!(workers(1), HashSet::from([thread::current().id()]));
        assert!(workers(2).len() <= 2);
    }

    #[test]
    fn a_job_that_waits_for_jobs_of_its_own_starts_no_further_one() {
        let (running, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
        map(&[(); 8], Some(2), |()| {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            map(&[(); 2], Some(2), |()| thread::sleep(Duration::from_millis(5)));
            running.fetch_sub(1, SeqCst);
        });
        assert!(most.into_inner() <= 2);
    }
}
