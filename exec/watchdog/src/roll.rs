//! Watches the start of a job, when there is no wire yet to ask who is missing.
//!
//! Each rank leaves a mark in the folder that the launcher keeps for the job on each host, and removes afterwards.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use shardwright_wire::{Launcher, TIMEOUT, named};

use crate::{GRACE, report, system};

/// Ends the process unless it is dropped in time.
pub struct Roll {
    _connected: Sender<()>,
    mark: Option<PathBuf>,
}

impl Roll {
    /// Signs this rank in, and gives the others so long to do the same.
    pub fn call(launcher: &Launcher, limit: Duration) -> Self {
        let (rank, ranks, (connected, waiting)) = (launcher.rank, launcher.ranks, mpsc::channel());
        let own = mark(rank).filter(|path| File::create_new(path).is_ok());
        let known = ranks.filter(|_| own.is_some());
        // Without its thread the job is unwatched for now, and the watchdog's will fail with an error.
        let _ = thread::Builder::new().name("roll call".into()).spawn(move || {
            let waits = |time| waiting.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            // Without marks, sockets may know better who is missing.
            if !waits(limit) || known.is_none() && !waits(GRACE) {
                return;
            }
            let is_missing = |&rank: &usize| mark(rank).is_none_or(|path| !path.exists());
            let missing: Vec<usize> = (0..known.unwrap_or(0)).filter(is_missing).collect();
            // The first rank that is here speaks for all.
            if (0..rank).any(|earlier| !missing.contains(&earlier)) && !waits(GRACE) {
                return;
            }
            let on_this_host = env::var("OMPI_COMM_WORLD_LOCAL_SIZE").ok().and_then(|count| count.parse().ok());
            let who = match &missing[..] {
                [] => "some rank".to_owned(),
                [_, _, ..] if on_this_host != known => format!("at least one of {}", named(&missing)),
                _ => named(&missing),
            };
            let help = format!("every rank must call `Job::current` before any slow work; or raise {TIMEOUT}");
            report(&format!("{who} did not join the job within {} s\n  help: {help}", limit.as_secs_f64()));
            system::exit_now(1);
        });
        Self { _connected: connected, mark: own }
    }
}

impl Drop for Roll {
    fn drop(&mut self) {
        let _ = self.mark.take().map(fs::remove_file);
    }
}

fn mark(rank: usize) -> Option<PathBuf> {
    let job: String = env::var("PMIX_NAMESPACE").ok()?.chars().filter(char::is_ascii_alphanumeric).collect();
    Some(PathBuf::from(env::var_os("PMIX_SERVER_TMPDIR")?).join(format!("shardwright-{job}-{rank}")))
}
