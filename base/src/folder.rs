//! A folder that a run will write to, claimed before the work that would be lost if it could not be.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::signals::Deferral;
use crate::{Error, ErrorKind};

/// An existing, writable folder that no other run is writing to.
pub struct Folder {
    path: PathBuf,
    /// Holds the lock, where the system can open a folder. The lock ends with the process, however that ends.
    handle: Option<File>,
    /// The folders that did not exist before, innermost first.
    made: Vec<PathBuf>,
}

impl Folder {
    /// Makes the folder if need be, and locks it. `flag` is the option that named it.
    pub fn claim(path: &Path, flag: &str) -> Result<Self, Error> {
        let refusal = |cause: &dyn std::fmt::Display| {
            Error::bad(format!("cannot write to {}: {cause}", path.display()))
                .help(format!("give {flag} another folder"))
        };
        if path.as_os_str().is_empty() || path.exists() && !path.is_dir() {
            return Err(refusal(&"it is not a folder"));
        }
        let made = path.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned).collect();
        let mut folder = Self { path: path.to_owned(), handle: None, made };
        // On some file systems, the file that tests for the right to write has a name for a moment.
        let _deferral = Deferral::begin();
        fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path)).map_err(|error| refusal(&error))?;
        let handle = File::open(path).ok();
        // A file system that has no locks is no reason to refuse.
        if let Some(Err(TryLockError::WouldBlock)) = handle.as_ref().map(File::try_lock) {
            folder.made.clear();
            return Err(refusal(&"another run is writing to it"));
        }
        folder.handle = handle;
        Ok(folder)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The error for a write to it that failed.
    pub fn failure(&self, error: &io::Error) -> Error {
        Error::new(ErrorKind::Failed, format!("cannot write to {}: {error}", self.path.display()))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough: a child that another thread is starting shares the lock until it runs.
        let _ = self.handle.take().map(|handle| handle.unlock());
        // Only an empty folder can be removed so.
        let _ = self.made.iter().filter(|folder| folder.exists()).try_for_each(fs::remove_dir);
    }
}

/// The names in a folder, sorted, without those that systems add by themselves.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !["lost+found", ".DS_Store", "Thumbs.db", "desktop.ini"].contains(&name.as_str()));
    names.sort();
    Ok(names)
}

/// Makes a folder's entries outlast a power cut, where the system can.
pub fn sync(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
