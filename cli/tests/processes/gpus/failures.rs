//! What is missing, and what goes wrong, when the ranks are threads.

use std::collections::BTreeMap;
use std::fs;

use shardwright::ir::{Builder, DType, Demand, Layout, Mesh, Pin, Tensor};
use shardwright::{Device, Options};
use shardwright_cuda_emulator::{Installed, is_inside};

use super::{GENERATE, NARROW};
use crate::{Folder, Ran};

fn generate(folder: &Folder, variables: &str) -> Ran {
    folder.run(&format!("{variables} SELF {NARROW} --device cuda --recipe tp"))
}

#[test]
fn a_missing_library_or_gpu_is_named_and_nothing_runs_on_the_cpu() {
    let wanted = [
        ("libnvrtc.so.12", "pip install nvidia-cuda-nvrtc-cu12"),
        ("libcublas.so.12", "pip install nvidia-cublas-cu12"),
        ("libnccl.so.2", "pip install nvidia-nccl-cu12"),
    ];
    for (library, help) in wanted {
        let folder = Folder::with_gpus("gpus=2");
        fs::remove_file(folder.1.as_ref().unwrap().0.path().join(library)).unwrap();
        let ran = generate(&folder, "");
        ran.check(1, library);
        assert!(ran.stderr.contains(help) && ran.stdout.is_empty(), "{ran:?}");
    }
    let folder = Folder::with_gpus("gpus=1");
    generate(&folder, "CUDA_VISIBLE_DEVICES=").check(1, "finds no GPU");
    let driver = folder.1.as_ref().unwrap().0.path().join("libcuda.so.1");
    fs::remove_file(&driver).and_then(|()| fs::write(&driver, "no library")).unwrap();
    generate(&folder, "").check(1, "NVIDIA's driver (libcuda.so.1) does not load");
    for (machine, says) in [
        ("driver=11080", "525 or newer"),
        ("fail=cuInit:1:803", "SYSTEM_DRIVER_MISMATCH"),
        ("sm=130", "newer than NVRTC"),
    ] {
        generate(&Folder::with_gpus(machine), "").check(1, says);
    }
}

#[test]
fn compiled_kernels_are_kept_on_disk() {
    let mut folder = Folder::with_gpus("gpus=1");
    generate(&folder, "").check(0, "");
    folder.1.as_mut().unwrap().1 += " fail=nvrtcCompileProgram:all:6";
    generate(&folder, "").check(0, "");
    generate(&folder, "SHARDWRIGHT_KERNEL_CACHE=elsewhere").check(1, "did not compile");
}

/// Each fault on GPU 2 of 3, and what the error must say of rank 2.
pub(super) const FAULTS: [(&str, &str); 6] = [
    ("fail=cuMemAlloc_v2@2:1:2", "is out of memory"),
    ("fail=kernel@2:40:700", "an illegal memory access"),
    ("fail=cublasGemmStridedBatchedEx@2:1:13", "CUBLAS_STATUS_EXECUTION_FAILED"),
    ("fail=ncclCommInitRank@2:1:2", "ncclCommInitRankConfig failed: unhandled system error"),
    ("fail=exchange@2:3:6", "a network error"),
    ("stall=kernel@2:40", "is stalled: it has made no progress for 2 s"),
];

#[test]
fn a_rank_that_fails_or_stalls_ends_the_run_with_its_number_and_the_cause() {
    for (fault, cause) in FAULTS {
        let ran = generate(&Folder::with_gpus(&format!("gpus=3 {fault}")), "SHARDWRIGHT_GPU_TIMEOUT=2");
        ran.check(1, "error: rank 2 failed: ");
        ran.check(1, cause);
    }
}

#[test]
fn a_driver_that_never_returns_does_not_hide_the_cause() {
    let ran = generate(&Folder::with_gpus("gpus=3 stall=cuLaunchKernel@2:40"), "SHARDWRIGHT_GPU_TIMEOUT=1");
    ran.check(1, "error: rank 2 failed: GPU 2 (Emulated GPU) is stalled");
}

#[test]
fn a_collective_that_never_ends_times_out() {
    let ran = generate(&Folder::with_gpus("gpus=3 stall=exchange@2:3"), "SHARDWRIGHT_GPU_TIMEOUT=1");
    ran.check(1, "failed: NCCL timed out: the all-reduce of");
    ran.check(1, "between ranks 0, 1 and 2 has not ended after 1 s");
}

#[test]
fn a_plan_that_outgrows_the_gpu_says_what_it_needs() {
    let ran = Folder::with_gpus("memory=50000000").run(&format!("SELF {GENERATE} --device cuda --memory 1GiB"));
    ran.check(1, "rank 0 failed: GPU 0 (Emulated GPU) is out of memory: 32.0 MiB are needed");
}

#[test]
fn a_session_outlives_bad_input_but_not_a_failed_gpu() {
    if !is_inside() {
        let (installed, name) = (Installed::new(12), "a_session_outlives_bad_input");
        for machine in ["gpus=4", "gpus=1"] {
            let settings = format!("{machine} fail=kernel@0:200:719");
            Installed::check_passed(&installed.tests(&settings, &[name]).output().unwrap());
        }
        return;
    }
    let mut b = Builder::new();
    let (table, ids) = (b.parameter("table", DType::F32, [8, 1]).unwrap(), b.input("ids", DType::I32, [4]).unwrap());
    let found = b.embedding(table, ids, DType::F32).unwrap();
    b.output("found", found).unwrap();
    let (graph, mesh, mut options) = (b.finish().unwrap(), Mesh::new([("dp", 4)]).unwrap(), Options::default());
    let pin = Pin::new(found, Demand::Layout(Layout::parse("S0", graph.ty(found), &mesh).unwrap()));
    (options.device, options.mesh) = (Some(Device::Cuda), Some(mesh));
    let weights =
        BTreeMap::from([("table".to_owned(), Tensor::from_f32(&[8, 1], &[0., 1., 2., 3., 4., 5., 6., 7.]).unwrap())]);
    let mut session = shardwright::plan_graph(graph, &[], &[pin], &options).unwrap().session(&weights).unwrap();
    let mut find = |ids: [i32; 4]| {
        let found = session.run(&[("ids", &Tensor::from_i32(&[4], &ids).unwrap())]);
        found.map(|found| found[0].to_f32()).map_err(|error| error.to_string())
    };
    let error = find([0, 1, 99, 3]).unwrap_err();
    assert!(error.contains("id 99 is out of range: it must be at least 0 and below 8"), "{error}");
    assert_eq!(find([7, 0, 5, 2]).unwrap(), [7.0, 0.0, 5.0, 2.0]);
    let error = (0..200).find_map(|_| find([7, 0, 5, 2]).err()).unwrap();
    assert!(error.contains("CUDA_ERROR_LAUNCH_FAILED"), "{error}");
    assert!(find([7, 0, 5, 2]).unwrap_err().contains("was called off"));
}
