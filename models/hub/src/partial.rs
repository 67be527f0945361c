//! The file that a blob is downloaded into.
//!
//! Invariant: no two processes write to the same one. The cache's lock is not enough for that. On some Lustre, GPFS and
//! NFS mounts it excludes only processes of the same host, or none at all.
//!
//! So each host has a file of its own, and where locks do not work even there, each download has. A download resumes
//! from another's file by copying it, since that one may still be running.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use shardwright_base::files::list;

use super::cache::unique_name;

const SUFFIX: &str = "incomplete";
/// Tells our files from those of Python's `huggingface_hub`, which removes its own.
const MARK: &str = "shardwright-";

pub(super) struct Partial {
    /// Open for reading and appending.
    pub(super) file: File,
    path: PathBuf,
}

impl Partial {
    pub(super) fn open(blob: &Path) -> io::Result<Self> {
        // Processes share locks if they share a kernel, whatever their containers call the host.
        if let Ok(host) = fs::read_to_string("/proc/sys/kernel/random/boot_id")
            && let Ok(shared) = Self::of_writer(blob, host.trim())
            && shared.lock()
        {
            return Ok(shared);
        }
        Self::of_writer(blob, &unique_name())
    }

    fn of_writer(blob: &Path, writer: &str) -> io::Result<Self> {
        let path = blob.with_added_extension(format!("{MARK}{writer}.{SUFFIX}"));
        Ok(Self { file: File::options().create(true).read(true).append(true).open(&path)?, path })
    }

    /// Whether it got the lock, and the lock is seen to keep a second writer out.
    fn lock(&self) -> bool {
        let is_refused = |second: File| matches!(second.try_lock(), Err(TryLockError::WouldBlock));
        self.file.try_lock().is_ok() && File::options().append(true).open(&self.path).is_ok_and(is_refused)
    }

    pub(super) fn length(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Takes over whatever more another download of the blob has of its `size` bytes.
    pub(super) fn catch_up(&self, blob: &Path, size: u64) -> io::Result<()> {
        let others = all(blob).into_iter().filter(|path| (self.length() + 1..=size).contains(&length(path)));
        // One that is gone by now has been finished.
        if let Some(mut other) = others.max_by_key(|path| length(path)).and_then(|path| File::open(path).ok()) {
            other.seek(SeekFrom::Start(self.length()))?;
            io::copy(&mut other, &mut &self.file)?;
        }
        Ok(())
    }

    pub(super) fn clear(&self) -> io::Result<()> {
        // Windows does not shorten a file that is open for appending.
        File::options().write(true).open(&self.path)?.set_len(0)
    }

    pub(super) fn rename(&self, to: &Path) -> io::Result<()> {
        fs::rename(&self.path, to)
    }

    pub(super) fn remove(self) {
        drop(self.file);
        _ = fs::remove_file(self.path);
    }
}

/// How far the furthest download of a blob is.
pub(super) fn furthest(blob: &Path) -> u64 {
    all(blob).iter().map(|path| length(path)).max().unwrap_or(0)
}

/// Removes our files for a blob that is now whole. A download that is still writing to one then finds the blob.
pub(super) fn remove_all(blob: &Path) {
    let ours = blob.with_added_extension(MARK);
    for path in all(blob) {
        let is_ours = path.as_os_str().as_encoded_bytes().starts_with(ours.as_os_str().as_encoded_bytes());
        // Earlier versions had one file for all.
        if is_ours || path == blob.with_added_extension(SUFFIX) {
            _ = fs::remove_file(path);
        }
    }
}

/// The files of all downloads of a blob, with Python's among them.
fn all(blob: &Path) -> Vec<PathBuf> {
    let (Some(folder), Some(hash)) = (blob.parent(), blob.file_name()) else { return Vec::new() };
    let start = format!("{}.", hash.display());
    let names = list(folder).into_iter().filter(|name| name.starts_with(&start) && name.ends_with(SUFFIX));
    names.map(|name| folder.join(name)).collect()
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
