//! Fetches one blob. It gets its final name only once its size and hash are right.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Instant;

use sha1::Sha1;
use sha2::{Digest, Sha256};
use ureq::http::{Method, StatusCode};

use shardwright_base::{Error, Result};

use super::http::{Fault, text};
use super::{Remote, Repo};

const BUFFER_BYTES: usize = 1 << 18;
/// How many times longer than a server another process may be silent. Python's downloads grow where we cannot see.
const LOCK_PATIENCE: u32 = 40;

impl Repo {
    pub(super) fn download(&self, name: &str, remote: &Remote) -> Result<()> {
        let unwritable = |error| self.unwritable(&error);
        let blob = self.cache.blob(&remote.hash);
        let partial = blob.with_added_extension("incomplete");
        let length = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.len());
        let done = || length(&partial).unwrap_or(0);

        // While another process downloads the same blob, its progress is ours.
        let (mut waited, mut seen, mut since) = (false, done(), Instant::now());
        let keep_waiting = || {
            waited = true;
            if std::mem::replace(&mut seen, done()) != seen {
                since = Instant::now();
            }
            self.progress.report(name, seen.min(remote.size.saturating_sub(1)), remote.size);
            since.elapsed() < LOCK_PATIENCE * self.client.settings.patience
        };
        let Some(_lock) = self.cache.lock(&remote.hash, keep_waiting).map_err(unwritable)? else {
            return Err(Error::failed("another process is downloading it, and shows no progress")
                .help("let that process finish, or stop it, and run again"));
        };
        if length(&blob) == Some(remote.size) {
            if waited {
                self.progress.report(name, remote.size, remote.size);
            }
            return Ok(());
        }
        loop {
            let resumed = done() > 0;
            self.client.persist(done, || self.extend(name, remote, &partial))?;
            if has_hash(&partial, remote).map_err(unwritable)? {
                fs::rename(&partial, &blob).map_err(unwritable)?;
                self.progress.report(name, remote.size, remote.size);
                return Ok(());
            }
            fs::remove_file(&partial).map_err(unwritable)?;
            // The fault may lie in what an earlier run left, which earns one fresh start.
            if !resumed {
                return Err(Error::failed("the bytes received do not have the size and hash that the Hub announced")
                    .help("run again; if it persists, check HF_ENDPOINT and any proxy"));
            }
        }
    }

    /// Appends the rest of a file to the part that is already there.
    fn extend(&self, name: &str, remote: &Remote, partial: &Path) -> Result<(), Fault> {
        let unwritable = |error| Fault::Final(self.unwritable(&error));
        let mut file = File::options().create(true).append(true).open(partial).map_err(unwritable)?;
        let (mut done, size) = (file.metadata().map_err(unwritable)?.len(), remote.size);
        if done < size {
            let response = self.client.send(&Method::GET, &self.url(&remote.commit, name), done, |_| false)?;
            let continues =
                text(&response, "content-range").is_some_and(|at| at.starts_with(&format!("bytes {done}-")));
            match response.status() {
                StatusCode::PARTIAL_CONTENT if continues => {}
                // A server may ignore the range, and send everything.
                StatusCode::OK => (file, done) = (File::create(partial).map_err(unwritable)?, 0),
                StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                    File::create(partial).map_err(unwritable)?;
                    return Err(Fault::Passing("the server sent the wrong part of the file".to_owned()));
                }
                _ => return Err(self.refusal(&response).into()),
            }
            let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER_BYTES]);
            while done < size {
                self.progress.report(name, done, size);
                let cut =
                    |why: String| Fault::Passing(format!("the connection broke after {done} of {size} bytes{why}"));
                let count = match body.read(&mut buffer) {
                    Ok(0) => return Err(cut(String::new())),
                    Ok(count) => count,
                    Err(error) => return Err(cut(format!(" ({error})"))),
                };
                file.write_all(&buffer[..count]).map_err(unwritable)?;
                done += count as u64;
            }
        }
        file.sync_all().map_err(unwritable)
    }
}

/// The Hub names a large file by its SHA-256, and a small one by its Git object id. A mirror may name it otherwise.
fn has_hash(path: &Path, remote: &Remote) -> io::Result<bool> {
    fn hex(mut hasher: impl Digest + Write, file: File) -> io::Result<String> {
        io::copy(&mut io::BufReader::with_capacity(BUFFER_BYTES, file), &mut hasher)?;
        Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
    let file = File::open(path)?;
    if file.metadata()?.len() != remote.size {
        return Ok(false);
    }
    let is_hex = remote.hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    let found = match remote.hash.len() {
        64 if is_hex => hex(Sha256::new(), file)?,
        40 if is_hex => hex(Sha1::new_with_prefix(format!("blob {}\0", remote.size)), file)?,
        _ => return Ok(true),
    };
    Ok(found.eq_ignore_ascii_case(&remote.hash))
}
