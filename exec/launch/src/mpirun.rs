//! The command line and the environment that make Open MPI's `mpirun` start a job.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use shardwright_base::Error;

use crate::{Launch, MAX_LOCAL_RANKS, relay, secret};

/// Variables that other hosts need too. A name that ends in `_` stands for all that begin so.
const FORWARDED: [&[&str]; 4] = [
    &["SHARDWRIGHT_", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"],
    // Where models are. A token is not among them.
    &[
        "HF_HOME",
        "HF_ENDPOINT",
        "HF_HUB_",
        "HF_TOKEN_PATH",
        "HUGGINGFACE_HUB_CACHE",
        "TRANSFORMERS_OFFLINE",
        "XDG_CACHE_HOME",
    ],
    // Where programs and libraries are.
    &["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"],
    // The settings of NVIDIA's libraries, and of the networks under NCCL.
    &["CUDA_", "CUBLAS_", "NVIDIA_TF32_OVERRIDE", "NCCL_", "TORCH_NCCL_", "OFI_NCCL_", "FI_", "UCX_"],
];
/// Those among them that are true of this host alone, or must not cross the network.
const NOT_FORWARDED: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "NCCL_HOSTID", secret::VARIABLE];

/// Open MPI's parameters for a job on this host: shared memory, and loopback for the rest. Versions 4 and 5 take them.
const LOCAL_PARAMETERS: [(&str, &str); 5] = [
    ("pml", "ob1"),
    ("btl", "self,vader"),
    ("btl_tcp_if_include", "lo"),
    ("oob_tcp_if_include", "lo"),
    // It does not start unless it finds a remote shell, even one that it will not use.
    ("plm_rsh_agent", "/bin/sh"),
];

pub(crate) fn command(launch: &Launch) -> Result<Command, Error> {
    let variables = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    command_in(&variables.collect(), launch)
}

fn command_in(environment: &BTreeMap<String, OsString>, launch: &Launch) -> Result<Command, Error> {
    let hosts = place(&launch.hosts, launch.ranks)?;
    let in_allocation = environment.get("SLURM_JOB_NUM_NODES").is_some_and(|count| count != "1");
    let is_local = if hosts.is_empty() { !in_allocation } else { hosts.iter().all(|host| host.0 == "localhost") };
    let mut mpirun = Command::new("mpirun");
    // Ranks may outnumber cores, and each searches on all of them.
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", &launch.ranks.to_string()]);
    if is_local {
        check_local(launch)?;
        mpirun.env(secret::VARIABLE, secret::make()?);
        for (name, value) in LOCAL_PARAMETERS {
            // The user's own settings win, and Open MPI refuses a list to include beside one to exclude.
            let is_set = |name: &str| environment.contains_key(&format!("OMPI_MCA_{name}"));
            if !is_set(name) && !is_set(&name.replace("include", "exclude")) {
                mpirun.env(format!("OMPI_MCA_{name}"), value);
            }
        }
    } else {
        for name in environment.keys().filter(|name| is_forwarded(name)) {
            mpirun.args(["-x", name]);
        }
    }
    if !hosts.is_empty() {
        let slots: Vec<String> = hosts.iter().map(|(name, count)| format!("{name}:{count}")).collect();
        mpirun.args(["--host", &slots.join(",")]);
    }
    mpirun.args(&launch.relay).args(relay::arguments(launch));
    Ok(mpirun)
}

fn is_forwarded(name: &str) -> bool {
    let matches = |pattern: &&str| if pattern.ends_with('_') { name.starts_with(pattern) } else { name == *pattern };
    FORWARDED.concat().iter().any(matches) && !NOT_FORWARDED.contains(&name)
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
    use std::process::Command;

    use crate::Launch;

    /// The command for these hosts, with these variables set. It is never run.
    fn command(hosts: &[&str], variables: &[&str]) -> Command {
        let mut launch = Launch::new(2, ["/bin/sh"]);
        launch.hosts = hosts.iter().map(|&host| host.to_owned()).collect();
        launch.relay = vec!["/bin/sh".into()];
        let environment = variables.iter().map(|&name| (name.to_owned(), "value".into()));
        super::command_in(&environment.collect(), &launch).unwrap()
    }

    #[test]
    fn other_hosts_get_the_settings_of_nccl_and_the_paths_of_libraries_but_no_secret() {
        let wanted =
            ["CUDA_HOME", "FI_PROVIDER", "LD_LIBRARY_PATH", "NCCL_SOCKET_IFNAME", "PATH", "SHARDWRIGHT_TIMEOUT"];
        let unwanted = ["CUDA_VISIBLE_DEVICES", "HF_TOKEN", "PATHS", "SHARDWRIGHT_SECRET"];
        let mpirun = command(&["a", "b"], &[&wanted[..], &unwanted].concat());
        let words: Vec<_> = mpirun.get_args().collect();
        let forwarded: Vec<_> = words.windows(2).filter(|pair| pair[0] == "-x").map(|pair| pair[1]).collect();
        assert_eq!(forwarded, wanted);
    }

    #[test]
    fn a_job_on_this_host_names_no_component_that_open_mpi_5_lacks_and_keeps_the_users_parameters() {
        let mpirun = command(&[], &["OMPI_MCA_btl"]);
        let sets = |name: &str| mpirun.get_envs().any(|(set, _)| set == name);
        assert!(sets("OMPI_MCA_pml") && !sets("OMPI_MCA_plm") && !sets("OMPI_MCA_btl"));
    }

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
