//! The other tests again, on GPU ranks. Here those are the emulator's; `SHARDWRIGHT_TEST_DEVICE=cuda` takes real ones.

const DEVICE: &str = "SHARDWRIGHT_TEST_DEVICE";
/// GPU ranks take longer to start, and get one case in so many.
pub(crate) const THINNING: u32 = 8;

pub(crate) fn are_tested() -> bool {
    std::env::var(DEVICE).is_ok_and(|device| device == "cuda")
}

/// With four GPUs, a mesh of up to four ranks uses NCCL, and a larger one copies within and between GPUs.
#[cfg(target_os = "linux")]
fn pass_on_the_emulator(tests: &[&str]) {
    use shardwright_cuda_emulator::Installed;

    if !are_tested() {
        let installed = Installed::new(12);
        Installed::check_passed(&installed.tests("gpus=4", tests).env(DEVICE, "cuda").output().unwrap());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn inference_is_sound_on_emulated_gpus() {
    pass_on_the_emulator(&["graphs::random", "stages::inference", "windows::"]);
}

#[test]
#[cfg(target_os = "linux")]
fn training_is_sound_on_emulated_gpus() {
    pass_on_the_emulator(&["training::pitfalls::", "training::steps::", "training::trainer::"]);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "takes minutes"]
fn before_a_release_every_strategy_route_and_pipeline_is_sound_on_emulated_gpus() {
    pass_on_the_emulator(&[
        "graphs::",
        "routes::",
        "training::context::",
        "training::gradients::",
        "training::stages::",
    ]);
}
