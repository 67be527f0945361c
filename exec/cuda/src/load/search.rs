//! Where NVIDIA's libraries are looked for: the folders that the user names, or else the active environment's, the
//! system's and pip's.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::Library;

use super::{LIBRARIES, Wanted};

/// Where wheels put their libraries under `site-packages`. Those of CUDA 13 share a folder.
const IN_WHEELS: [&str; 4] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "nvidia/cublas/lib", "nvidia/nccl/lib"];

/// Opens the first of `files` that there is, and returns its path too; or the rest of a sentence that says why not.
pub(super) fn find(wanted: Wanted, files: &[String]) -> Result<(String, Library), String> {
    let within = |folder: PathBuf| files.iter().map(move |file| folder.join(file)).filter(|path| path.is_file());
    let named: Vec<PathBuf> = env::split_paths(&env::var_os(LIBRARIES).unwrap_or_default()).collect();
    let named: Vec<PathBuf> = named.into_iter().filter(|folder| !folder.as_os_str().is_empty()).collect();
    if let Some(path) = named.iter().cloned().flat_map(within).next() {
        return open(&path);
    }
    // The driver belongs to the kernel's module, so it is not expected beside the others.
    if !named.is_empty() && wanted != Wanted::Driver {
        let folders: Vec<_> = named.iter().map(|folder| folder.display().to_string()).collect();
        return Err(format!("is not in {}, which {LIBRARIES} names", folders.join(" or ")));
    }
    let on_the_system = || files.iter().find_map(|file| open(Path::new(file)).ok());
    if wanted == Wanted::Driver {
        return on_the_system().ok_or_else(|| "is not installed".to_owned());
    }
    let wheels = |packages: PathBuf| IN_WHEELS.map(|folder| packages.join(folder));
    // An active environment's libraries suit each other, and are often newer than the system's.
    let active = environments().flat_map(wheels).chain(folder_in("CONDA_PREFIX").map(|root| root.join("lib")));
    if let Some(found) = active.clone().flat_map(within).find_map(|path| open(&path).ok()).or_else(on_the_system) {
        return Ok(found);
    }
    let wheels = active.chain(std::iter::once_with(python_path).flatten().cloned().flat_map(wheels));
    let mut broken = None;
    for path in toolkits().chain(wheels).flat_map(within) {
        match open(&path) {
            Ok(found) => return Ok(found),
            Err(why) => broken = broken.or(Some(why)),
        }
    }
    Err(broken.unwrap_or_else(|| "is neither on the system nor among pip's packages".to_owned()))
}

fn toolkits() -> impl Iterator<Item = PathBuf> {
    let roots = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(folder_in);
    let roots = roots.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    roots.flat_map(|root| ["lib64", "lib"].map(|folder| root.join(folder)))
}

/// The packages of the active environment, and of the one that this program is installed in.
fn environments() -> impl Iterator<Item = PathBuf> + Clone {
    let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.to_owned()));
    let roots = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(folder_in).chain(own);
    roots.flat_map(|root| starting_with(&root.join("lib"), "python3")).map(|python| python.join("site-packages"))
}

/// Where `python3` finds its packages. It is asked last, since that takes a process.
fn python_path() -> &'static [PathBuf] {
    static PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();
    PATH.get_or_init(|| {
        let mut python = Command::new("python3");
        let output = python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null()).output();
        let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
        text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
    })
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute())
}

fn starting_with(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(start)).map(|e| e.path()).collect();
    paths.sort();
    paths
}

fn open(path: &Path) -> Result<(String, Library), String> {
    // SAFETY: loading runs a library's initialisers. These are NVIDIA's, or what the user put in their place.
    let load = |path: &Path| unsafe { Library::new(path) };
    // NVRTC and cuBLAS each ask the system for a companion by name, and not every wheel tells it where to look.
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let companion = match file.split_once(".so.") {
        Some(("libnvrtc", major)) => Some(format!("libnvrtc-builtins.so.{major}")),
        Some(("libcublas", major)) => Some(format!("libcublasLt.so.{major}")),
        _ => None,
    };
    let companions = path.parent().zip(companion).map(|(folder, start)| starting_with(folder, &start));
    std::mem::forget(companions.iter().flatten().find_map(|companion| load(companion).ok()));
    let shown = path.display().to_string();
    match load(path) {
        Ok(library) => Ok((shown, library)),
        Err(error) => {
            let why = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            Err(format!("does not load from {shown}: {why}"))
        }
    }
}
