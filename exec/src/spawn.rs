//! One piece of work for each rank, on threads that end with it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use shardwright_ir as ir;

use crate::Error;
use crate::board::Board;
use crate::error::Halt;
use crate::panics::panicked;

/// The stack of a thread that may call NCCL, which expects that of a main thread.
pub(crate) const STACK_BYTES: usize = 8 << 20;

/// Does `work` for every rank at once, each on a thread of its own. If one fails, those that wait for it give up.
pub(crate) fn on_every_rank<T: Send>(
    board: &Board,
    work: impl Fn(usize) -> Result<T, Halt> + Sync,
) -> Result<Vec<T>, Error> {
    let guarded = |rank| {
        let outcome =
            catch_unwind(AssertUnwindSafe(|| work(rank))).unwrap_or_else(|panic| Err(panicked(&*panic).into()));
        outcome.inspect_err(|_| board.abort())
    };
    let outcomes = thread::scope(|scope| {
        let start = |rank| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || guarded(rank));
            thread.map_err(|error| no_thread(rank, error)).inspect_err(|_| board.abort())
        };
        let threads: Vec<_> = (0..board.ranks()).map(start).collect();
        threads
            .into_iter()
            .map(|thread| Ok(thread?.join().unwrap_or(Err(Halt::Aborted))))
            .collect::<Result<Vec<_>, Error>>()
    })?;
    let mut results = Vec::new();
    for (rank, outcome) in outcomes.into_iter().enumerate() {
        match outcome {
            Ok(result) => results.push(result),
            Err(Halt::Failed(cause)) => return Err(Error::Rank { rank, cause }),
            Err(Halt::Lost(rank, cause)) => return Err(Error::Rank { rank, cause }),
            // The rank that caused this comes later.
            Err(Halt::Aborted) => {}
        }
    }
    Ok(results)
}

pub(crate) fn no_thread(rank: usize, error: std::io::Error) -> Error {
    Error::Rank { rank, cause: ir::Error::new(format!("its thread did not start: {error}")) }
}
