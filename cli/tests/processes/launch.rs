//! `shardwright launch`, with programs that know nothing of MPI.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::{Folder, eventually};

/// A build with MPI tests that back end, and one without it the other.
const BACKEND: &str = if cfg!(feature = "mpi") { "mpi" } else { "nccl" };

/// Launches a shell script, in which `$RANK` is set.
fn script(folder: &Folder, flags: &str, text: &str) -> Command {
    fs::write(folder.path("script"), format!("RANK=${{OMPI_COMM_WORLD_RANK:-$RANK}}\n{text}")).unwrap();
    folder.command(&format!("SELF launch --backend {BACKEND} {flags} -- sh script"))
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn every_line_is_labelled_and_every_argument_arrives() {
    let folder = Folder::new();
    let text = "printf '<%s>' \"$@\"; echo; echo warning >&2; printf unfinished";
    let flags = if BACKEND == "mpi" { "-n 2 --hosts localhost" } else { "-n 2" };
    let ran = folder.finish(script(&folder, flags, text).args([":", "", "a b", "--mca", "-n"]));
    ran.check(0, "");
    let expected = ["[0] <:><><a b><--mca><-n>", "[0] unfinished", "[1] <:><><a b><--mca><-n>", "[1] unfinished"];
    assert_eq!((sorted(&ran.stdout), sorted(&ran.stderr)), (expected.into(), vec!["[0] warning", "[1] warning"]));

    let ran = folder.finish(&mut script(&folder, "-n 2 --plain-stdout", "echo result of $RANK"));
    assert_eq!((&*ran.stdout, &*ran.stderr), ("result of 0\n", "[1] result of 1\n"));
}

#[test]
fn each_job_has_a_secret_of_its_own_that_is_on_no_command_line() {
    let folder = Folder::new();
    // It prints the secret, and then the command lines of the rank, its relay, and what started that.
    let text = "echo $SHARDWRIGHT_SECRET; read _ _ _ starter _ < /proc/$PPID/stat
        cat /proc/$$/cmdline /proc/$PPID/cmdline /proc/$starter/cmdline > words$RANK";
    let secrets = [(); 2].map(|()| {
        let ran = folder.finish(&mut script(&folder, "-n 2", text));
        let secret = ran.stdout[4..].lines().next().unwrap().to_owned();
        assert_eq!((secret.len(), ran.stdout.matches(&secret).count()), (64, 2), "{ran:?}");
        let words = fs::read_to_string(folder.path("words1")).unwrap();
        assert!(words.contains("relay") && !words.contains(&secret), "{words}");
        secret
    });
    assert_ne!(secrets[0], secrets[1]);
}

#[test]
fn a_flood_of_lines_is_neither_lost_nor_mixed() {
    let folder = Folder::new();
    let ran = folder.finish(&mut script(&folder, "-n 3", "seq 20000"));
    for label in ["[0] ", "[1] ", "[2] "] {
        let lines = ran.stdout.lines().filter_map(|line| line.strip_prefix(label));
        assert!(lines.map(str::parse).eq((1..=20000).map(Ok)), "the lines of {label}");
    }
}

#[test]
fn the_first_failure_gives_the_status_and_ends_the_rest_with_their_children() {
    let folder = Folder::new();
    // Rank 0 ends as soon as it is told to, and rank 2 and its child never do.
    let text = "[ $RANK = 2 ] && trap '' TERM; sleep 600 & touch ready$RANK
        if [ $RANK = 1 ]; then until [ -e ready2 ]; do sleep 0.05; done; exit 42; fi; wait";
    folder.finish(&mut script(&folder, "-n 3", text)).check(42, "error: rank 1 exited with status 42");
}

#[test]
fn a_job_that_is_killed_still_leaves_one_json_object() {
    let folder = Folder::new();
    let ran = folder.finish(script(&folder, "-n 2", "[ $RANK = 0 ] || kill -KILL $$; sleep 600").arg("--json"));
    assert_eq!((ran.status, &*ran.stdout), (Some(137), "{\"error\":\"rank 1 was killed by SIGKILL\"}\n"));
}

#[test]
fn a_signal_reaches_every_rank_and_leaves_no_process() {
    // As a terminal sends Ctrl-C, to the whole group. A rank that ignores it is ended all the same.
    for (signal, status, then) in [("INT", Some(130), "exit"), ("TERM", Some(143), ":"), ("KILL", None, "exit")] {
        let folder = Folder::new();
        let traps = ["INT", "TERM"].map(|name| format!("trap 'touch {name}$RANK; {then}' {name}\n")).concat();
        let mut command =
            script(&folder, "-n 2", &format!("{traps}touch ready$RANK; while :; do sleep 600 & wait; done"));
        let mut launch = command.process_group(0).stderr(Stdio::null()).spawn().unwrap();
        let on_both = |name: &str| (0..2).all(|rank| folder.path(&format!("{name}{rank}")).exists());
        eventually("both ranks are ready", || on_both("ready"));
        Command::new("sh").args(["-c", &format!("kill -s {signal} -- -{}", launch.id())]).status().unwrap();
        assert_eq!(launch.wait().unwrap().code(), status);
        folder.check_deserted();
        assert!(signal == "KILL" || on_both(signal), "{signal}");
    }
}
