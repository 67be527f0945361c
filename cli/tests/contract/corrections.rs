//! `calibrate` with what a user has measured.

use std::fs;

use crate::Folder;

/// What `all_reduce_perf` would print on a cluster.
fn nccl_tests(folder: &Folder, cluster: &str, ranks: usize) -> String {
    let mut text = "# Collective test starting: all_reduce_perf\n# nThread 1 nGpus 1\n#\n# Using devices\n".to_owned();
    for rank in 0..ranks {
        text += &format!(
            "#  Rank {rank:2} Group  0 Pid 71{rank} on node{} device {} [0x18] NVIDIA H100\n",
            rank / 8,
            rank % 8
        );
    }
    text += "#       size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n";
    for bytes in [1_u64 << 14, 1 << 20, 1 << 26, 1 << 30, 1 << 32] {
        let time = all_reduce(folder, cluster, bytes) * 1e6;
        let rate = bytes as f64 / time / 1e3;
        let figures = format!("{time:.2} {rate:.2} {:.2} 0", rate * 2.0 * (ranks - 1) as f64 / ranks as f64);
        text += &format!("{bytes:12} {:12} float sum -1 {figures} {figures}\n", bytes / 4);
    }
    text + "# Avg bus bandwidth    : 12.3\n"
}

fn all_reduce(folder: &Folder, cluster: &str, bytes: u64) -> f64 {
    folder.json(&format!("cost all-reduce --bytes {bytes} --cluster {cluster}"))["seconds"].as_f64().unwrap()
}

#[test]
fn nccl_tests_reveal_a_slow_network_however_they_were_saved() {
    let folder = Folder::new();
    fs::write(folder.path("real.toml"), "preset = 'h100:16'\n[network]\nbandwidth_per_node = '400 Gb/s'").unwrap();
    let clean = nccl_tests(&folder, "real.toml", 16);
    let corrected = |bytes: &[u8]| {
        fs::write(folder.path("run.txt"), bytes).unwrap();
        folder.json("calibrate --nccl-tests run.txt --cluster h100:16 -o found.toml")
    };
    let expected = corrected(clean.as_bytes());
    let error = |cluster| all_reduce(&folder, cluster, 1 << 29) / all_reduce(&folder, "real.toml", 1 << 29) - 1.0;
    assert!(error("h100:16") < -0.5 && error("found.toml").abs() < 0.02);

    let tagged: String =
        clean.lines().map(|line| format!(" 0: {line}\nnode0:710:710 [0] NCCL INFO Channel 00\n")).collect();
    let unnamed = clean.split_once('\n').unwrap().1;
    for text in [&format!("\u{feff}{}", clean.replace('\n', "\r\n")), &tagged, unnamed] {
        assert_eq!(corrected(text.as_bytes()), expected);
    }
}

#[test]
fn what_is_no_run_on_the_cluster_is_refused() {
    let folder = Folder::new();
    let run = nccl_tests(&folder, "h100:8", 8);
    fs::write(folder.path("small.toml"), "preset = 'h100:8'\ndevices_per_node = 4").unwrap();
    for (text, cluster, says) in [
        ("NCCL version 2.27", "h100:8", "has no table"),
        (&run.replace("all_reduce", "hypercube"), "h100:8", "hypercube"),
        (&run.replace("Rank", ""), "h100:8", "Using devices"),
        (&run, "small.toml", "8 ranks on a host"),
    ] {
        fs::write(folder.path("run.txt"), text).unwrap();
        folder.fails(&format!("calibrate --nccl-tests run.txt --cluster {cluster} -o found.toml"), 2, says);
    }
    folder.fails("calibrate --nccl-tests run.txt", 2, "--cluster");
    folder.fails("calibrate --nccl-tests run.txt --cluster h100:8 -o run.txt", 2, "overwrite");
    assert!(!folder.path("found.toml").exists());
}

#[test]
fn a_measured_step_is_what_the_corrected_cluster_predicts() {
    let folder = Folder::new();
    for target in ["native", "torch", "megatron", "torchtitan"] {
        let line =
            format!("plan llama-3.2-1b --train --target {target} --mesh dp=8 --zero 0 --batch 8 --recompute none");
        let seconds = |flags: &str| folder.json(&format!("{line} {flags}"))["step_seconds"].as_f64().unwrap();
        let measured = 1.4 * seconds("--cluster h100:8 -o plan.json");
        folder.json(&format!("calibrate --plan plan.json --step-seconds {measured} -o found.toml"));
        assert!((seconds("--cluster found.toml") / measured - 1.0).abs() < 0.01, "{target}");
        folder.fails("calibrate --plan plan.json --step-seconds 0.001", 2, "no rate of the kernels");
    }
}
