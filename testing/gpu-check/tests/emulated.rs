//! `gpu-check` on the emulator: it must pass, and must fail when the GPU's work goes wrong.
#![cfg(target_os = "linux")]

use std::process::Command;

use shardwright_cuda_emulator::Installed;

const EVERY_KERNEL: &str = "ok      every kernel of one rank has run";

/// Whether it passed, and all that it printed.
fn check(major: u32, settings: &str, arguments: &str) -> (bool, String) {
    let (installed, mut command) = (Installed::new(major), Command::new(env!("CARGO_BIN_EXE_gpu-check")));
    let folder = tempfile::tempdir().unwrap();
    installed.adopt(&mut command, settings).current_dir(&folder).args(arguments.split(' '));
    let output = command.output().unwrap();
    assert_eq!(std::fs::read(folder.path().join("gpu-check.txt")).unwrap(), output.stdout);

    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn passes(major: u32, settings: &str, arguments: &str, says: &str) -> String {
    let (has_passed, text) = check(major, settings, arguments);
    assert!(has_passed && text.contains(says), "{settings}\n{text}");
    assert!(!text.contains("emulator: refused") && !text.contains("warning: "), "{settings}\n{text}");
    text
}

#[track_caller]
fn fails(settings: &str, part: &str) {
    let (has_passed, text) = check(12, settings, part);
    assert!(!has_passed && text.contains("FAILED"), "{settings}\n{text}");
}

#[test]
fn every_kernel_matches_the_cpu() {
    let settings = "threads=backwards sm=90 driver=13000 nvrtc=13000";
    let text = passes(13, settings, "kernels", EVERY_KERNEL);
    assert!(text.contains("NVRTC 13.0"), "{text}");
}

#[test]
#[ignore = "runs every kernel again"]
fn before_a_release_every_kernel_matches_whichever_thread_runs_first_and_however_few_blocks_there_are() {
    passes(12, "threads=forwards blocks=2,normalise_backward", "kernels", EVERY_KERNEL);
}

#[test]
fn every_collective_matches_through_nccl_and_through_copies() {
    passes(12, "gpus=4", "collectives", "a=2,b=2, through NCCL");
    passes(12, "gpus=2", "collectives", "a=2,b=2, through copies");
}

#[test]
fn a_llama_infers_and_trains_on_four_ranks_whichever_stream_runs_first() {
    for settings in ["gpus=4 streams=oldest", "gpus=4 streams=newest", "gpus=1 sm=90"] {
        passes(12, settings, "llama", "ok      Llama's training on dp=2, ZeRO 0");
    }
}

#[test]
fn processes_infer_and_train_on_their_own_gpus_and_on_shared_ones() {
    passes(12, "gpus=3", "processes", "with shared GPUs and sockets");
}

#[test]
fn the_large_cases_match_when_they_are_shrunk() {
    for settings in ["sm=80", "sm=90"] {
        passes(12, settings, "large --scale tiny", "ok      a tensor of");
    }
}

#[test]
fn tensor_cores_that_depart_from_the_manual_cost_speed_and_no_result() {
    let (has_passed, text) = check(12, "sm=90 mma=misread", "large --scale tiny");
    assert!(has_passed && text.contains("runs attention without Hopper's own instructions"), "{text}");
    assert!(text.contains("runs attention without tensor cores, which is much slower"), "{text}");
}

#[test]
fn it_goes_on_after_a_check_that_fails_or_hangs() {
    let (has_passed, text) = check(12, "gpus=1 stall=cuGraphLaunch:1", "collectives --patience 20");
    assert!(!has_passed && text.contains("FAILED  NCCL with one rank, in a graph"), "{text}");
    assert!(text.contains("ok      collectives on a=2,b=2") && text.contains("error: 1 of "), "{text}");
}

#[test]
fn it_times_without_pytorch_too() {
    passes(
        12,
        "gpus=2",
        "attention timing --scale tiny --python ./absent",
        "PyTorch was not timed: `./absent` did not start",
    );
}

/// On a GPU for each rank, the only waits are those between a rank's own two streams.
#[test]
fn it_fails_without_a_wait() {
    fails("gpus=4 streams=oldest skip=cuStreamWaitEvent:all", "llama");
    fails("gpus=1 skip=cuStreamWaitEvent:all", "collectives");
}

#[test]
#[ignore = "runs every kernel again"]
fn before_a_release_it_fails_without_a_kernel() {
    fails("gpus=1 skip=kernel:9", "kernels");
}
