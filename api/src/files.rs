//! Reading and writing users' files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use shardwright_comm::{Cluster, format_bytes};

use crate::{Error, ErrorKind};

const MAX_CLUSTER_BYTES: u64 = 1 << 20;

/// A cluster by a preset's name, such as `h100:64`, or by the path of its TOML file.
pub fn open_cluster(spec: &str) -> Result<Cluster, Error> {
    let path = Path::new(spec);
    let named_like_a_file =
        spec.contains(['/', '\\']) || path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
    if !named_like_a_file && !path.is_file() {
        return Ok(Cluster::preset(spec)?);
    }
    Ok(Cluster::from_toml(&read_text(path, MAX_CLUSTER_BYTES)?).map_err(|error| error.within(spec))?)
}

/// Writes a cluster's TOML file, whole or not at all.
pub fn save_cluster(cluster: &Cluster, path: &Path) -> Result<(), Error> {
    write_whole(path, &cluster.to_toml())
}

/// Reads UTF-8, or the UTF-16 that PowerShell writes, with or without a byte-order mark.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    read.map_err(|error| Error::bad(format!("cannot read {}: {error}", path.display())))?;
    if bytes.len() as u64 > limit {
        return Err(Error::bad(format!("{} is larger than the limit of {}", path.display(), format_bytes(limit))));
    }
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| Error::bad(format!("{} is not UTF-8 text", path.display())).help("save it as UTF-8"))
}

/// Replaces a file in one step, so that an interruption leaves the old one whole.
pub(crate) fn write_whole(path: &Path, text: &str) -> Result<(), Error> {
    replace(path, |file| file.write_all(text.as_bytes()))
}

/// As [`write_whole`], with whatever `fill` writes.
pub(crate) fn replace(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
    let write = || {
        // A link is written through, and a device or pipe such as /dev/stdout is written to, not replaced.
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return fill(&mut File::create(path)?);
        }
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::metadata(folder)?;
        // Made as any new file is, since a temporary file's own permissions would hide it from other users.
        let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        existing.into_iter().try_for_each(|metadata| file.as_file().set_permissions(metadata.permissions()))?;
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(&target).map(drop).map_err(|error| error.error)
    };
    write().map_err(|error| Error::new(ErrorKind::Failed, format!("cannot write {}: {error}", path.display())))
}
