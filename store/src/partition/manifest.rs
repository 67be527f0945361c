//! `manifest.json`, version 1. These types are the file format: change them only with a new version.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use shardwright_base::Error;
use shardwright_passes::Program;

pub(super) const NAME: &str = "manifest.json";
pub(super) const PROGRAM: &str = "program.json";
pub(super) const FORMAT: &str = "shardwright-partition";
/// How the names of the folders start in which a partition is written.
pub(super) const STAGING: &str = ".shardwright-";
pub(super) const MAX_RANKS: usize = 1 << 14;
/// The most bytes in the program, or in any other file that is read whole.
pub(super) const MAX_FILE_BYTES: u64 = 1 << 30;
pub(super) const AGAIN: &str = "copy it again, or partition the model again, into a new folder";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    format: String,
    version: u64,
    /// That of this file with this value left empty. It names the partition as a whole.
    pub(super) sha256: String,
    model: String,
    pub(super) mesh: String,
    pub(super) ranks: usize,
    pub(super) files: BTreeMap<String, Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    pub(super) bytes: u64,
    pub(super) sha256: String,
}

impl Entry {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.len() as u64, sha256: format!("{:x}", Sha256::digest(bytes)) }
    }
}

pub(super) fn rank_file(rank: usize) -> String {
    format!("rank-{rank}.safetensors")
}

pub(super) fn rank_of(name: &str) -> Option<usize> {
    name.strip_prefix("rank-")?.strip_suffix(".safetensors")?.parse().ok().filter(|&rank| rank_file(rank) == name)
}

/// Whether a partition could have a file of this name, which then lies inside its folder.
pub(super) fn is_file_name(name: &str) -> bool {
    let word = |stem: &str| !stem.is_empty() && stem.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    let is_text = name.split_once('.').is_some_and(|(stem, end)| word(stem) && ["json", "jinja", "txt"].contains(&end));
    rank_of(name).is_some() || is_text && name != NAME
}

pub(super) fn damaged(path: &Path, cause: impl Display) -> Error {
    Error::bad(format!("{} is damaged: {cause}", path.display())).help(AGAIN)
}

/// Opens a regular file, and gives its length. Opening a pipe could wait for ever.
fn open(path: &Path) -> Result<(File, u64), Error> {
    let unreadable = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Error::bad(format!("{} is missing", path.display())).help(AGAIN),
        _ => Error::bad(format!("cannot read {}: {error}", path.display())),
    };
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(damaged(path, "it is not a regular file"));
    }
    Ok((File::open(path).map_err(unreadable)?, metadata.len()))
}

pub(super) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, Error> {
    let ((file, length), mut bytes) = (open(path)?, Vec::new());
    if length > limit {
        return Err(damaged(path, format!("it has {length} bytes, and the limit is {limit}")));
    }
    file.take(length).read_to_end(&mut bytes).map_err(|error| damaged(path, error))?;
    Ok(bytes)
}

/// Fails unless a JSON file says that it has this format, in a version that this release reads.
pub(super) fn check_header(path: &Path, bytes: &[u8], wanted: &str, latest: u64) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Header {
        format: Option<String>,
        version: Option<u64>,
    }
    let (header, shown) = (serde_json::from_slice(bytes), path.display());
    match header
        .map_err(|error| damaged(path, if error.is_eof() { "it is truncated".into() } else { error.to_string() }))?
    {
        Header { format, .. } if format.as_deref() != Some(wanted) => {
            Err(Error::bad(format!("{shown} is not of a Shardwright partition: its `format` is not `{wanted}`"))
                .help("give a folder that `shardwright partition` wrote"))
        }
        Header { version: Some(newer), .. } if newer > latest => {
            Err(Error::bad(format!("{shown} has version {newer}, and this release reads up to {latest}"))
                .help("upgrade Shardwright, or partition the model again, into a new folder"))
        }
        Header { version: Some(1..), .. } => Ok(()),
        _ => Err(damaged(path, "it has no valid `version`")),
    }
}

impl Manifest {
    pub(super) fn new(model: &str, program: &Program, files: BTreeMap<String, Entry>) -> Self {
        let (format, model, ranks) = (FORMAT.to_owned(), model.to_owned(), program.ranks());
        let mut manifest = Self {
            format,
            version: VERSION,
            sha256: String::new(),
            model,
            mesh: program.mesh().to_string(),
            ranks,
            files,
        };
        manifest.sha256 = Entry::of(manifest.to_text().as_bytes()).sha256;
        manifest
    }

    pub(super) fn to_text(&self) -> String {
        // Only maps with keys other than strings fail to serialise, and there are none.
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub(super) fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(NAME);
        let bytes = read_bytes(&path, MAX_BYTES)?;
        check_header(&path, &bytes, FORMAT, VERSION)?;
        let manifest: Self = serde_json::from_slice(&bytes).map_err(|error| damaged(&path, error))?;
        let blank = String::from_utf8_lossy(&bytes).replacen(&manifest.sha256, "", 1);
        if Entry::of(blank.as_bytes()).sha256 != manifest.sha256 {
            return Err(damaged(&path, "its checksum does not match"));
        }
        if let Some(name) = manifest.files.keys().find(|name| !is_file_name(name)) {
            return Err(damaged(&path, format!("`{name}` is not the name of a partition's file")));
        }
        let mut ranks: Vec<usize> = manifest.files.keys().filter_map(|name| rank_of(name)).collect();
        ranks.sort_unstable();
        let has_all = (1..=MAX_RANKS).contains(&manifest.ranks) && ranks.into_iter().eq(0..manifest.ranks);
        if !has_all || !manifest.files.contains_key(PROGRAM) {
            return Err(damaged(&path, "it does not list the program and one file for each rank"));
        }
        Ok(manifest)
    }

    /// Where its files wait between the manifest's arrival and their own.
    pub(super) fn waiting_room(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{STAGING}{}", &self.sha256[..16]))
    }

    pub(super) fn path(&self, folder: &Path, name: &str) -> PathBuf {
        Some(self.waiting_room(folder).join(name)).filter(|path| path.exists()).unwrap_or_else(|| folder.join(name))
    }

    /// Reads one of its files whole, and checks it.
    pub(super) fn contents(&self, folder: &Path, name: &str) -> Result<Vec<u8>, Error> {
        let path = self.path(folder, name);
        self.check_length(&path, name, open(&path)?.1)?;
        let bytes = read_bytes(&path, MAX_FILE_BYTES)?;
        self.check_sum(&path, name, &Entry::of(&bytes).sha256).map(|()| bytes)
    }

    /// Checks one of its files as it streams past, and gives its path.
    pub(super) fn verified(&self, folder: &Path, name: &str) -> Result<PathBuf, Error> {
        let path = self.path(folder, name);
        let (file, length) = open(&path)?;
        self.check_length(&path, name, length)?;
        let (mut reader, mut hash) = (io::BufReader::with_capacity(1 << 18, file.take(length)), Sha256::new());
        io::copy(&mut reader, &mut hash).map_err(|error| damaged(&path, error))?;
        self.check_sum(&path, name, &format!("{:x}", hash.finalize())).map(|()| path)
    }

    fn check_length(&self, path: &Path, name: &str, length: u64) -> Result<(), Error> {
        let (bytes, shown) = (self.files[name].bytes, path.display());
        if length < bytes {
            let cause = format!("{shown} is truncated, or is another file: it has {length} of its {bytes} bytes");
            return Err(Error::bad(cause).help(AGAIN));
        }
        if length > bytes {
            Err(damaged(path, format!("it has {length} bytes, and should have {bytes}")))
        } else {
            Ok(())
        }
    }

    fn check_sum(&self, path: &Path, name: &str, sha256: &str) -> Result<(), Error> {
        if self.files[name].sha256 == sha256 {
            return Ok(());
        }
        let cause = match self.files.iter().find(|(_, entry)| entry.sha256 == sha256) {
            Some((other, _)) => format!("its checksum is that of {other}"),
            None => "its checksum does not match, so it was altered or is from another partition".to_owned(),
        };
        Err(damaged(path, cause))
    }
}
