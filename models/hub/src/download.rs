//! Fetches one blob. It gets its final name only once its size and hash are right.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::time::Instant;

use sha1::Sha1;
use sha2::{Digest, Sha256};
use ureq::http::{Method, StatusCode};

use shardwright_base::{Error, Result};

use super::http::text;
use super::partial::{self, Partial};
use super::retry::Fault;
use super::{Remote, Repo};

const BUFFER_BYTES: usize = 1 << 18;
/// How many times longer than a server another process may be silent. It may be waiting out a rate limit.
const LOCK_PATIENCE: u32 = 50;
/// The Hub serves a larger file only through its Xet protocol. A mirror may serve any.
const MAX_HTTP_BYTES: u64 = 50_000_000_000;

impl Repo {
    pub(super) fn download(&self, name: &str, remote: &Remote) -> Result<()> {
        let blob = self.cache.blob(&remote.hash);
        let progress = &self.client.progress;

        // While another process downloads the same blob, its progress is ours.
        let mut has_waited = false;
        let mut seen = 0;
        let mut since = Instant::now();
        let keep_waiting = || {
            has_waited = true;
            if std::mem::replace(&mut seen, partial::furthest(&blob)) != seen {
                since = Instant::now();
            }
            progress.report(name, seen.min(remote.size.saturating_sub(1)), remote.size);
            since.elapsed() < LOCK_PATIENCE * self.client.settings.patience
        };
        let Some(_lock) = self.cache.lock(&remote.hash, keep_waiting).map_err(|error| self.unwritable(&error))? else {
            return Err(Error::failed("another process is downloading it, and shows no progress")
                .help("let that process finish, or stop it, and run again"));
        };
        let is_missing = !self.has_blob(remote);
        if is_missing {
            let outcome = self.make_blob(name, remote);
            // Where the lock excludes nobody, another process may have finished first, and removed our file.
            if !self.has_blob(remote) {
                return outcome;
            }
            partial::remove_all(&blob);
        }
        if is_missing || has_waited {
            progress.report(name, remote.size, remote.size);
        }
        Ok(())
    }

    fn has_blob(&self, remote: &Remote) -> bool {
        fs::metadata(self.cache.blob(&remote.hash)).is_ok_and(|blob| blob.len() == remote.size)
    }

    fn make_blob(&self, name: &str, remote: &Remote) -> Result<()> {
        let unwritable = |error| self.unwritable(&error);
        let blob = self.cache.blob(&remote.hash);
        let partial = Partial::open(&blob).map_err(unwritable)?;
        partial.catch_up(&blob, remote.size).map_err(unwritable)?;
        loop {
            let is_resumed = partial.length() > 0;
            let written = self.client.persist(|| partial.length(), || self.extend(name, remote, &partial));
            written.map_err(|error| self.explain_size(error, name, remote))?.map_err(unwritable)?;
            let is_right = has_hash(&partial.file, remote).map_err(unwritable)?;
            // On NFS, replacing a blob would break the processes of other hosts that have it open.
            if self.has_blob(remote) {
                return Ok(());
            }
            if is_right {
                return partial.rename(&blob).map_err(unwritable);
            }
            // The fault may lie in what an earlier run left, which earns one fresh start.
            if !is_resumed {
                partial.remove();
                return Err(Error::failed("the bytes received do not have the size and hash that the Hub announced")
                    .help("run again; if it persists, check HF_ENDPOINT and any proxy"));
            }
            partial.clear().map_err(unwritable)?;
        }
    }

    /// Appends the rest of a file to the part that is already there. The inner error is the disk's.
    fn extend(&self, name: &str, remote: &Remote, partial: &Partial) -> Result<io::Result<()>, Fault> {
        let size = remote.size;
        let mut done = partial.length();
        if done < size {
            let response = self.client.send(&Method::GET, &self.url(&remote.commit, name), done, |_| false)?;
            let continues =
                text(&response, "content-range").is_some_and(|at| at.starts_with(&format!("bytes {done}-")));
            match response.status() {
                StatusCode::PARTIAL_CONTENT if continues => {}
                // A server may ignore the range, and send everything.
                status @ (StatusCode::OK | StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) => {
                    if let Err(error) = partial.clear() {
                        return Ok(Err(error));
                    }
                    if status != StatusCode::OK {
                        return Err(Fault::Passing("the server sent the wrong part of the file".to_owned()));
                    }
                    done = 0;
                }
                _ => return Err(self.refusal(&response).into()),
            }
            let mut body = response.into_body().into_reader();
            let mut buffer = vec![0; BUFFER_BYTES];
            while done < size {
                self.client.progress.report(name, done, size);
                let cut =
                    |why: String| Fault::Passing(format!("the connection broke after {done} of {size} bytes{why}"));
                let count = match body.read(&mut buffer) {
                    Ok(0) => return Err(cut(String::new())),
                    Ok(count) => count,
                    Err(error) => return Err(cut(format!(" ({error})"))),
                };
                if let Err(error) = (&partial.file).write_all(&buffer[..count]) {
                    return Ok(Err(error));
                }
                done += count as u64;
            }
        }
        Ok(partial.file.sync_all())
    }

    /// Gives the likely reason why a server failed to send a very large file.
    fn explain_size(&self, error: Error, name: &str, remote: &Remote) -> Error {
        if remote.size <= MAX_HTTP_BYTES {
            return error;
        }
        error.help(format!(
            "the Hub sends files over 50 GB only through Xet, which Shardwright lacks. Put this one in the cache with \
             `hf download {} {name} --revision {}`, and run again",
            self.name, remote.commit
        ))
    }
}

/// The Hub names a large file by its SHA-256, and a small one by its Git object id. A mirror may name it otherwise.
fn has_hash(mut file: &File, remote: &Remote) -> io::Result<bool> {
    fn hex(mut hasher: impl Digest + Write, file: &File) -> io::Result<String> {
        io::copy(&mut io::BufReader::with_capacity(BUFFER_BYTES, file), &mut hasher)?;
        Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
    file.rewind()?;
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
