//! GPU ranks as processes, under each launcher.

use std::process::{self, Command, Stdio};

use shardwright::{Device, Generator, Job, Model, Options, Progress};

use super::commands::{TRAIN, check_steps, write_text};
use super::failures::FAULTS;
use super::{GENERATE, NARROW};
use crate::{Folder, Ran, port};

const LAUNCH: &str = "SELF launch --backend nccl -n";
const ON_GPUS: &str = "--device cuda --recipe tp";

fn check_generates(folder: &Folder, launcher: &str) {
    let (job, cpu) =
        (folder.json(&format!("{launcher} SELF {GENERATE} {ON_GPUS}")), folder.json(&format!("SELF {GENERATE}")));
    assert_eq!((&job["sequences"], &job["plan"]["cluster"]), (&cpu["sequences"], &"3 x Emulated GPU".into()));
}

#[test]
fn launch_generates_and_trains_with_no_mpi() {
    let folder = Folder::with_gpus("gpus=4");
    check_generates(&folder, &format!("{LAUNCH} 3 --"));
    write_text(&folder);
    let cpu = folder.json(&format!("SELF {TRAIN} --ranks 1 --steps 3"));
    let job = format!("{LAUNCH} 4 -- SELF {TRAIN} --device cuda --dtype f32 --mesh dp=2,tp=2 --recipe fsdp+tp");
    folder.json(&format!("{job} --steps 1 --save saved --export exported"));
    folder.json(&format!("SELF {TRAIN} --ranks 1 --steps 1 --resume saved --export again"));
    let [ours, theirs] =
        ["exported", "again"].map(|name| std::fs::read(folder.path(name).join("model.safetensors")).unwrap());
    assert!(ours == theirs);
    check_steps(&folder.json(&format!("{job} --steps 3 --resume saved")), &cpu, 1);
}

#[test]
fn stages_send_through_nccl() {
    let folder = Folder::with_gpus("gpus=4");
    let job = folder.json(&format!("{LAUNCH} 4 -- SELF {GENERATE} --device cuda --pp 2"));
    assert_eq!(job["sequences"], folder.json(&format!("SELF {GENERATE}"))["sequences"]);

    write_text(&folder);
    let cpu = folder.json(&format!("SELF {TRAIN} --ranks 1 --steps 2"));
    for flags in ["--mesh pp=2,dp=2 --virtual-stages 2", "--mesh pp=4 --schedule zero-bubble"] {
        check_steps(
            &folder.json(&format!("{LAUNCH} 4 -- SELF {TRAIN} --device cuda --dtype f32 --steps 2 {flags}")),
            &cpu,
            0,
        );
    }
}

#[test]
#[cfg(feature = "mpi")]
fn mpirun_generates() {
    check_generates(&Folder::with_gpus("gpus=3"), "SELF launch -n 3 --");
}

#[test]
#[ignore = "needs PyTorch"]
fn torchrun_generates() {
    let python = std::env::var("SHARDWRIGHT_PYTHON").unwrap_or_else(|_| "python3".to_owned());
    let place = format!("--master-addr 127.0.0.1 --master-port {}", port());
    check_generates(
        &Folder::with_gpus("gpus=3"),
        &format!("{python} -m torch.distributed.run --nproc-per-node 3 {place} --no-python"),
    );
}

/// Starts these ranks of three as `srun --gpus-per-task=1` would, with no PMIx.
fn as_srun(folder: &Folder, ranks: &[usize], variables: &str) -> Vec<Ran> {
    let place = format!("MASTER_ADDR=localhost SHARDWRIGHT_PORT={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3", port());
    let start = |rank: &usize| {
        let own = format!("SLURM_PROCID={rank} CUDA_VISIBLE_DEVICES={rank}");
        let mut command = folder.command(&format!("{place} {own} {variables} SELF {GENERATE} {ON_GPUS}"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let finish = |child: process::Child| {
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { status: output.status.code(), stdout, stderr }
    };
    ranks.iter().map(start).collect::<Vec<_>>().into_iter().map(finish).collect()
}

#[test]
fn ranks_that_each_see_one_gpu_meet_through_the_environment() {
    let folder = Folder::with_gpus("gpus=3");
    let ran = as_srun(&folder, &[2, 1, 0], "");
    ran.iter().for_each(|ran| ran.check(0, ""));
    assert_eq!(
        [&*ran[0].stdout, &ran[1].stdout, &ran[2].stdout],
        ["", "", &folder.run(&format!("SELF {GENERATE}")).stdout]
    );

    as_srun(&folder, &[0, 1], "SHARDWRIGHT_TIMEOUT=1")[0].check(2, "rank 2 did not join the job within 5 s");
    // No launcher ends the others here.
    let ran = as_srun(&Folder::with_gpus("gpus=3 fail=kernel@2:40:700"), &[0, 1, 2], "");
    ran[0].check(1, "rank 2 failed: ");
    assert!(ran[1..].iter().all(|ran| ran.status == Some(1) && ran.stderr.is_empty()), "{ran:?}");
}

#[test]
fn a_rank_that_is_killed_in_a_run_is_named_with_no_launcher_and_no_timeout() {
    let folder = Folder::with_gpus("gpus=3 stall=exchange@2:3");
    // Only rank 2 gets the signal, while the others wait for it in NCCL.
    std::fs::write(folder.path("start"), "[ $SLURM_PROCID = 2 ] && exec timeout -s KILL 8 \"$@\"\nexec \"$@\"")
        .unwrap();
    let ran = as_srun(&folder, &[0, 1, 2], "SHARDWRIGHT_TIMEOUT=0 sh start");
    ran[0].check(1, "rank 2");
}

#[test]
fn a_job_needs_a_gpu_for_each_process_and_cannot_have_cpu_ranks() {
    let folder = Folder::with_gpus("gpus=2");
    folder.run(&format!("{LAUNCH} 3 -- SELF {GENERATE} {ON_GPUS}")).check(1, "ranks 0 and 2 have the same GPU");
    folder.run(&format!("{LAUNCH} 2 -- SELF {GENERATE}")).check(2, "can run only GPU ranks");
}

#[test]
fn a_rank_that_fails_or_stalls_ends_the_job_with_its_number_and_the_cause() {
    let timeout = ("stall=exchange@2:3", "NCCL timed out: the all-reduce");
    for (fault, cause) in FAULTS.into_iter().chain([timeout]) {
        let folder = Folder::with_gpus(&format!("gpus=3 {fault}"));
        let ran = folder.run(&format!("SHARDWRIGHT_GPU_TIMEOUT=2 {LAUNCH} 3 -- SELF {NARROW} {ON_GPUS}"));
        ran.check(1, cause);
        assert!(fault == timeout.0 || ran.stderr.contains("error: rank 2 failed: "), "{}", ran.stderr);
        assert_eq!(ran.stderr.matches("error: ").count(), 1, "{}", ran.stderr);
    }
}

#[test]
fn a_rank_that_is_killed_or_stopped_is_named() {
    let Some(job) = Job::current().unwrap() else {
        let test = "gpus::jobs::a_rank_that_is_killed_or_stopped_is_named";
        let end =
            |signal| Folder::with_gpus("gpus=3").as_job(&format!("SHARDWRIGHT_TIMEOUT=2 SIGNAL={signal}"), 3, test);
        end("KILL").check(137, "rank 2 was killed by SIGKILL");
        return end("STOP").check(1, "rank 2 failed: it is stopped, dead or cut off");
    };
    let model =
        Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/llama3"), Progress::default())
            .unwrap();
    let mut options = Options::default();
    (options.device, options.recipe, options.seq) = (Some(Device::Cuda), Some("tp".parse().unwrap()), Some(4));
    let mut generator =
        Generator::new(&shardwright::plan(&model, &options).unwrap(), &model.checkpoint().unwrap()).unwrap();
    generator.prefill(&[vec![1, 2]]).unwrap();
    // The signal comes while the ranks run, and so most likely while the others wait in NCCL.
    let script = format!("sleep 0.1; kill -s $SIGNAL {}", process::id());
    let _signaller = (job.rank() == 2).then(|| Command::new("sh").args(["-c", &script]).spawn().unwrap());
    loop {
        generator.prefill(&[vec![1, 2]]).unwrap();
    }
}
