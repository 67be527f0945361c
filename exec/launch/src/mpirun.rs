//! The command line and the environment that make Open MPI's `mpirun` start a job.

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use shardwright_base::Error;

use crate::{Launch, MAX_LOCAL_RANKS, relay};

/// Variables that other hosts need too. A token is not among them.
const FORWARDED: [&str; 4] = ["SHARDWRIGHT_", "HF_HOME", "HF_ENDPOINT", "HF_HUB_"];

pub(crate) fn command(launch: &Launch) -> Result<Command, Error> {
    let hosts = place(&launch.hosts, launch.ranks)?;
    let in_allocation = env::var("SLURM_JOB_NUM_NODES").is_ok_and(|count| count != "1");
    let is_local = if hosts.is_empty() { !in_allocation } else { hosts.iter().all(|host| host.0 == "localhost") };
    let mut mpirun = Command::new("mpirun");
    // Ranks may outnumber cores, and each searches on all of them.
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", &launch.ranks.to_string()]);
    let mut defaults = Vec::new();
    if is_local {
        check_local(launch)?;
        defaults.extend([("pml", "ob1"), ("btl", "self,vader"), ("plm", "isolated")]);
        defaults.extend([("btl_tcp_if_include", "lo"), ("oob_tcp_if_include", "lo")]);
    } else {
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        for name in names.filter(|name| FORWARDED.iter().any(|start| name.starts_with(start))) {
            mpirun.args(["-x", &name]);
        }
    }
    if !hosts.is_empty() {
        let slots: Vec<String> = hosts.iter().map(|(name, count)| format!("{name}:{count}")).collect();
        mpirun.args(["--host", &slots.join(",")]);
    }
    for (name, value) in defaults {
        // The user's own settings win, and Open MPI refuses a list to include beside one to exclude.
        let is_set = |name: &str| env::var_os(format!("OMPI_MCA_{name}")).is_some();
        if !is_set(name) && !is_set(&name.replace("include", "exclude")) {
            mpirun.env(format!("OMPI_MCA_{name}"), value);
        }
    }
    mpirun.args(&launch.relay).args(relay::arguments(launch));
    Ok(mpirun)
}

pub(crate) fn check_local(launch: &Launch) -> Result<(), Error> {
    if launch.ranks > MAX_LOCAL_RANKS {
        let cause = format!("{} ranks are more than the limit of {MAX_LOCAL_RANKS} on one host", launch.ranks);
        return Err(Error::bad(cause).help("name more hosts with --hosts"));
    }
    match [&launch.command[0], &launch.relay[0]].into_iter().find(|program| !is_program(program)) {
        None => Ok(()),
        Some(program) => Err(Error::bad(format!("there is no program `{}`", program.display()))
            .help("give the path of an executable file, as in ./program, or a name on PATH")),
    }
}

fn is_program(name: &OsStr) -> bool {
    let runs = |path: &Path| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    if name.as_encoded_bytes().contains(&b'/') {
        return runs(Path::new(name));
    }
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| runs(&folder.join(name)))
}

/// Each host that gets any ranks, with their number.
fn place(hosts: &[String], ranks: usize) -> Result<Vec<(&str, usize)>, Error> {
    let help = "name them as in --hosts a,b or --hosts a:4,b:2";
    let mut asked = Vec::new();
    for host in hosts {
        let (name, count) =
            host.trim().split_once(':').map_or((host.trim(), None), |(name, count)| (name, Some(count)));
        let count = count.map(|count| count.parse::<usize>().ok().filter(|count| (1..=ranks).contains(count)));
        let is_name = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._@".contains(letter));
        if !is_name || count == Some(None) {
            return Err(Error::bad(format!("`{host}` is not a host, or one with 1 to {ranks} ranks")).help(help));
        }
        asked.push((name, count.flatten()));
    }
    let fixed: usize = asked.iter().filter_map(|host| host.1).sum();
    let mut open = asked.iter().filter(|host| host.1.is_none()).count();
    if fixed > ranks || fixed < ranks && open == 0 && !asked.is_empty() {
        return Err(Error::bad(format!("the hosts have {fixed} ranks between them, but -n is {ranks}")).help(help));
    }
    let mut left = ranks - fixed;
    let mut share = || {
        let share = left.div_ceil(open);
        (left, open) = (left - share, open - 1);
        share
    };
    let placed = asked.into_iter().map(|(name, count)| (name, count.unwrap_or_else(&mut share)));
    Ok(placed.filter(|host| host.1 > 0).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn hosts_without_a_count_share_the_other_ranks() {
        let place = |hosts: &str, ranks| {
            let hosts: Vec<String> = hosts.split(',').map(str::to_owned).collect();
            super::place(&hosts, ranks).ok().map(|placed| placed.iter().map(|host| host.1).collect::<Vec<_>>())
        };
        assert_eq!(place("a,b,c", 8), Some(vec![3, 3, 2]));
        assert_eq!(place("a,b:5,c", 8), Some(vec![2, 5, 1]));
        assert_eq!(place("a,b,c", 2), Some(vec![1, 1]));
        for wrong in ["a:2,b:1", "a:3,b:3", "a:0,b", "a:x", "", "a,,b", "-a", "a b", "a:99999999999999999999"] {
            assert_eq!(place(wrong, 4), None, "{wrong}");
        }
    }
}
