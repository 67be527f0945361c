//! Reading and writing users' files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use crate::signals::Deferral;
use crate::units::format_bytes;
use crate::{Error, Result, ensure};

/// Several times the largest real tokenizer.
const MAX_MODEL_TEXT_BYTES: u64 = 256 << 20;

/// Reads a text file that the user has named, of up to `limit` bytes. It may be a pipe.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    read.map_err(|error| Error::unreadable(path, &error))?;
    ensure!(bytes.len() as u64 <= limit, "{} is larger than the limit of {}", path.display(), format_bytes(limit));
    decode(path, &bytes)
}

/// Reads one of a model's text files.
pub fn read_model_text(path: &Path) -> Result<String> {
    let (mut file, length) = open_regular(path)?;
    ensure!(
        length <= MAX_MODEL_TEXT_BYTES,
        "{} has {length} bytes, over the limit of 256 MiB for text",
        path.display()
    );
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(|error| Error::unreadable(path, &error))?;
    refuse_lfs_pointer(path, &bytes)?;
    let ends_inside_a_character = std::str::from_utf8(&bytes).is_err_and(|error| error.error_len().is_none());
    ensure!(!ends_inside_a_character, "{} is truncated", path.display(); "delete it, and download or copy it again");
    decode(path, &bytes)
}

/// UTF-8, or the UTF-16 with a byte-order mark that PowerShell writes.
fn decode(path: &Path, bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "{} is not UTF-8 text", path.display(); "save it as UTF-8");
    Ok(text.into_owned())
}

/// Opens a regular file, and gives its length. Opening a pipe could wait for ever.
pub fn open_regular(path: &Path) -> Result<(File, u64)> {
    let unreadable = |error| Error::unreadable(path, &error);
    let metadata = fs::metadata(path).map_err(unreadable)?;
    ensure!(metadata.is_file(), "{} is not a regular file", path.display());
    Ok((File::open(path).map_err(unreadable)?, metadata.len()))
}

/// Refuses the stub that a clone without Git LFS leaves in place of a large file.
pub fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "{} is a Git LFS pointer, not the file itself", path.display();
        "run `git lfs pull` in its folder"
    );
    Ok(())
}

/// Replaces a file in one step, so that a failure leaves the old one whole. A signal such as Ctrl-C waits until it is done.
pub fn write_whole(path: &Path, text: &str) -> Result<(), Error> {
    replace(path, |file| file.write_all(text.as_bytes()))
}

/// As [`write_whole`], with whatever `fill` writes.
pub fn replace(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
    let write = || {
        // A link is written through, and a device or pipe such as /dev/stdout is written to, not replaced.
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return fill(&mut File::create(path)?);
        }
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::metadata(folder)?;
        let _deferral = Deferral::begin();
        // Made as any new file is, since a temporary file's own permissions would hide it from other users.
        let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        existing.into_iter().try_for_each(|metadata| file.as_file().set_permissions(metadata.permissions()))?;
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(&target).map(drop).map_err(|error| error.error)
    };
    write().map_err(|error| Error::failed(format!("cannot write {}: {error}", path.display())))
}

/// Fills `out` from an offset in a file. Any number of threads may do so at once.
#[cfg(unix)]
pub fn read_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

/// Fills `out` from an offset in a file. Any number of threads may do so at once.
#[cfg(windows)]
pub fn read_at(file: &File, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !out.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, out, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (out, offset) = (&mut out[count..], offset + count as u64),
        }
    }
    Ok(())
}

/// The names in a folder, sorted. An unreadable folder has none.
pub fn list(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Whether a name, joined to a folder, stays inside that folder on every platform.
pub fn stays_inside(name: &str) -> bool {
    !name.contains(['\\', ':', '\0']) && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}
