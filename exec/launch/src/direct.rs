//! The commands that start a job's relays on this host, with no MPI, and the environment that PyTorch's launchers give.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};

use shardwright_base::{Error, ErrorKind};

use crate::{Launch, mpirun, relay, secret};

/// Tells the ranks that they are a job, and which.
pub(crate) const JOB: &str = "SHARDWRIGHT_JOB";

pub(crate) fn commands(launch: &Launch) -> Result<Vec<Command>, Error> {
    mpirun::check_local(launch)?;
    // One port is ours, and the other is for a program that uses PyTorch's store.
    let listeners = [0; 2].map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let [ours, theirs] = listeners.each_ref().map(|listener| {
        let port = listener.as_ref().ok().and_then(|listener| Some(listener.local_addr().ok()?.port()));
        port.ok_or_else(|| Error::new(ErrorKind::Failed, "there is no free port on loopback for the ranks to meet at"))
    });
    let common = [
        (JOB, format!("{:016x}", RandomState::new().hash_one(std::process::id()))),
        (secret::VARIABLE, secret::make()?),
        ("SHARDWRIGHT_PORT", ours?.to_string()),
        ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
        ("MASTER_PORT", theirs?.to_string()),
        ("WORLD_SIZE", launch.ranks.to_string()),
        ("LOCAL_WORLD_SIZE", launch.ranks.to_string()),
    ];
    let command = |rank: usize| {
        let mut command = Command::new(&launch.relay[0]);
        command.args(&launch.relay[1..]).args(relay::arguments(launch)).envs(common.clone());
        command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        command
    };
    Ok((0..launch.ranks).map(command).collect())
}
