//! Compiled kernels, kept in memory and on disk.
//!
//! A file's name is a hash of all that decides its contents. It holds [`MAGIC`], a hash of that name and the cubin, and
//! the cubin. The disk only saves time: whatever goes wrong with it, the kernels are compiled anew.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, fs, thread};

use shardwright_base::files;
use shardwright_ir::Error;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use crate::kernels::{Module, OPTIONS};
use crate::nvrtc;

/// The environment variable that names the cache's folder.
const FOLDER: &str = "SHARDWRIGHT_KERNEL_CACHE";
/// The format and its version.
const MAGIC: &[u8; 16] = b"shardwright-cu/1";

type Compiled = OnceLock<Result<Vec<u8>, Error>>;

fn entry(module: Module, architecture: u32) -> &'static Compiled {
    static ALL: Mutex<BTreeMap<(Module, u32), &'static Compiled>> = Mutex::new(BTreeMap::new());
    let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
    all.entry((module, architecture)).or_insert_with(|| Box::leak(Box::default()))
}

/// A module's machine code. Of the threads that ask at once, one compiles it.
pub(crate) fn cubin(module: Module, architecture: u32) -> Result<&'static [u8], Error> {
    let make = || {
        let source = module.source();
        let key = xxh3_128(format!("{:?} {architecture} {OPTIONS:?} {source}", nvrtc::version()?).as_bytes());
        let name = format!("{}-sm_{architecture}-{key:032x}.cubin", module.name());
        kept(folder().as_deref(), &name, || nvrtc::compile(module, architecture))
    };
    entry(module, architecture).get_or_init(make).as_deref().map_err(Clone::clone)
}

/// Compiles each module on a thread of its own. Errors are kept for those who ask for the [`cubin`].
pub(crate) fn prepare(modules: &[Module], architecture: u32) {
    thread::scope(|scope| {
        for &module in modules.iter().filter(|&&module| entry(module, architecture).get().is_none()) {
            // NVRTC recurses deeply, and expects the stack of a main thread.
            let _ =
                thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, move || cubin(module, architecture));
        }
    });
}

fn folder() -> Option<PathBuf> {
    let named = |variable| env::var_os(variable).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let caches = || named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")));
    named(FOLDER).or_else(|| Some(caches()?.join("shardwright/kernels")))
}

fn kept(folder: Option<&Path>, name: &str, make: impl FnOnce() -> Result<Vec<u8>, Error>) -> Result<Vec<u8>, Error> {
    let Some(folder) = folder else { return make() };
    let header = |cubin: &[u8]| {
        let mut hash = Xxh3Default::new();
        hash.update(name.as_bytes());
        hash.update(cubin);
        [*MAGIC, hash.digest128().to_le_bytes()].concat()
    };
    let stored = fs::read(folder.join(name)).unwrap_or_default();
    if let Some((_, cubin)) = stored.split_at_checked(32).filter(|(start, cubin)| *start == header(cubin)) {
        return Ok(cubin.to_vec());
    }
    let cubin = make()?;
    // Other processes, on other hosts too, may be writing the same entry.
    if fs::create_dir_all(folder).is_ok() {
        let _ = files::replace(&folder.join(name), |file| file.write_all(&[&header(&cubin), &cubin[..]].concat()));
    }
    Ok(cubin)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::kept;

    #[test]
    fn a_damaged_entry_or_an_unwritable_folder_only_costs_time() {
        let folder = tempfile::tempdir().unwrap();
        let get = |name: &str, fresh: &[u8]| kept(Some(folder.path()), name, || Ok(fresh.to_vec())).unwrap();
        assert_eq!((get("a", b"first"), get("a", b"second")), (b"first".into(), b"first".into()));

        let (path, whole) = (folder.path().join("a"), fs::read(folder.path().join("a")).unwrap());
        assert!(whole.starts_with(b"shardwright-cu/1") && whole.ends_with(b"first") && whole.len() == 37);
        for index in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[index] ^= 1;
            for damaged in [&flipped, &whole[..index]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!((get("a", b"again"), get("a", b"never")), (b"again".into(), b"again".into()));
            }
        }
        fs::copy(&path, folder.path().join("b")).unwrap();
        assert_eq!(get("b", b"other"), b"other");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);

        assert_eq!(kept(Some(&path.join("under a file")), "a", || Ok(vec![7])).unwrap(), [7]);
    }
}
