//! One model's folder in the cache that Python's `huggingface_hub` uses too.
//!
//! ```text
//! models--org--name/blobs/<hash>               a file's bytes
//!                   snapshots/<commit>/<file>  a link to its blob
//!                   refs/<revision>            the commit of a branch or tag
//!                   .no_exist/<commit>/<file>  a file that the commit is known to lack
//! .locks/models--org--name/<hash>.lock         held while a blob is written
//! ```

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_base::files::read_model_text;
use shardwright_base::signals::Deferral;

pub(super) struct Cache {
    pub(super) folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, name: &str) -> Self {
        let folder = format!("models--{}", name.replace('/', "--"));
        Self { folder: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub(super) fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.reference(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision == commit {
            return Ok(());
        }
        replace(&self.reference(revision), |path| fs::write(path, commit))
    }

    pub(super) fn file(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    pub(super) fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// Whether a commit is known to lack a file: by a marker, or by the listing that Python keeps of a whole download.
    pub(super) fn lacks(&self, commit: &str, name: &str) -> bool {
        let listing = || {
            let text = read_model_text(&self.folder.join(format!("trees/{commit}.json"))).ok()?;
            serde_json::from_str::<Value>(&text).ok()
        };
        let omits = |listing: Value| {
            let has = |name| listing["files"].get(name).is_some();
            has("config.json") && !has(name)
        };
        self.is_marked(commit, name) || listing().is_some_and(omits)
    }

    pub(super) fn is_marked(&self, commit: &str, name: &str) -> bool {
        self.marker(commit, name).exists()
    }

    pub(super) fn set_lacking(&self, commit: &str, name: &str) -> io::Result<()> {
        replace(&self.marker(commit, name), |path| fs::write(path, ""))
    }

    /// Waits for its turn to download a blob, which lasts until the file is dropped or the process ends.
    ///
    /// It gives up, and returns none, as soon as `keep_waiting` says no.
    pub(super) fn lock(&self, hash: &str, mut keep_waiting: impl FnMut() -> bool) -> io::Result<Option<File>> {
        fs::create_dir_all(&self.locks)?;
        fs::create_dir_all(self.folder.join("blobs"))?;
        let file =
            File::options().create(true).append(true).read(true).open(self.locks.join(format!("{hash}.lock")))?;
        // Some cluster file systems have no locks. Processes then download a blob side by side, each into its own file.
        while let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            if !keep_waiting() {
                return Ok(None);
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        Ok(Some(file))
    }

    /// Makes a blob a file of a commit.
    pub(super) fn link(&self, commit: &str, name: &str, hash: &str) -> io::Result<()> {
        let target = Path::new(&"../".repeat(name.split('/').count() + 1)).join("blobs").join(hash);
        replace(&self.file(commit, name), |path| {
            let blob = self.blob(hash);
            symlink(&target, path).or_else(|_| fs::hard_link(&blob, path)).or_else(|_| fs::copy(&blob, path).map(drop))
        })
    }

    fn marker(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Makes a file under another name and renames it, so that no reader sees it half-written.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let _deferral = Deferral::begin();
    let temporary = path.with_added_extension(format!("{}.tmp", unique_name()));
    let made = make(&temporary).and_then(|()| fs::rename(&temporary, path));
    // Renaming one hard link over another to the same file succeeds, and leaves both.
    _ = fs::remove_file(&temporary);
    made
}

/// A name that no other process picks. The id of a process would not do, since hosts may share the cache.
pub(super) fn unique_name() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}
