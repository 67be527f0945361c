//! Makes a program load the emulator in place of NVIDIA's libraries.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use tempfile::TempDir;

const SETTINGS: &str = "CUDA_EMULATOR";

/// Whether this process was started on the emulator.
pub fn is_inside() -> bool {
    env::var_os(SETTINGS).is_some()
}

/// A folder in which the emulator has the names of NVIDIA's libraries.
#[derive(Debug)]
pub struct Installed {
    folder: TempDir,
    /// What has been compiled, which lasts from test to test.
    built: PathBuf,
}

impl Installed {
    /// With the libraries of this major version of CUDA. The running test must depend on this crate.
    pub fn new(major: u32) -> Self {
        let program = env::current_exe().expect("a test knows its own path");
        let library = program.with_file_name("libshardwright_cuda_emulator.so");
        assert!(library.is_file(), "cargo has not built {}", library.display());
        let (folder, built) =
            (TempDir::new().expect("there is a temporary folder"), program.with_file_name("emulated"));
        fs::create_dir_all(&built).expect("the build folder can be written");
        for name in ["libcuda.so.1", "libnccl.so.2", &format!("libnvrtc.so.{major}"), &format!("libcublas.so.{major}")]
        {
            std::os::unix::fs::symlink(&library, folder.path().join(name))
                .expect("the temporary folder can be written");
        }
        Self { folder, built }
    }

    /// The folder, so that a test can take a library away.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Makes a command, and all that it starts, run on the emulator with these settings.
    pub fn adopt<'a>(&self, command: &'a mut Command, settings: &str) -> &'a mut Command {
        let folders = ["SHARDWRIGHT_CUDA_LIBRARIES", "SHARDWRIGHT_KERNEL_CACHE", "CUDA_EMULATOR_MEETINGS"];
        command.envs(folders.map(|name| (name, self.path()))).env_remove("CUDA_VISIBLE_DEVICES");
        command.env("CUDA_EMULATOR_CACHE", &self.built).env(SETTINGS, settings)
    }

    /// The running test program again, on the emulator, with these arguments of the test harness.
    pub fn tests(&self, settings: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(env::current_exe().expect("a test knows its own path"));
        self.adopt(&mut command, settings).args(arguments).arg("--nocapture");
        command
    }

    /// Panics unless some tests ran and all passed, and the emulator refused nothing.
    #[track_caller]
    pub fn check_passed(output: &Output) {
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        let has_passed = output.status.success() && !stdout.contains("running 0 tests");
        assert!(has_passed && !stderr.contains("emulator: refused"), "{}\n{stdout}\n{stderr}", output.status);
    }
}
