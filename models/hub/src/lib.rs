//! Files from the Hugging Face Hub, through the standard cache.
//!
//! A revision is resolved to a commit once, from the cache if it can be, and every file then comes from that commit.
//! So a cached model needs no network, and a push during a download cannot mix two versions.
//!
//! This crate is internal, and may change in any release.

mod cache;
mod download;
mod http;
mod partial;
mod progress;
mod retry;
mod settings;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::{fmt, io};

use ureq::Body;
use ureq::http::{Method, Response, StatusCode};

use shardwright_base::{Error, Result};

use self::cache::{Cache, is_commit};
use self::http::{Client, escape, text};
pub use self::progress::Progress;
use self::retry::Fault;
pub use self::settings::Settings;

/// The name of a marker in the cache. A mirror's bare 404 leaves none of its own for the file that was asked for.
const SIDECARS_FETCHED: &str = ".shardwright-sidecars";

/// One revision of a model on the Hub.
pub struct Repo {
    name: String,
    revision: String,
    commit: OnceLock<String>,
    cache: Cache,
    client: Client,
}

/// What the Hub says of a file. The commit and the hash are safe to use as file names.
struct Remote {
    commit: String,
    hash: String,
    size: u64,
}

impl Repo {
    /// It makes no request until a file is wanted that the cache lacks.
    pub fn new(settings: Settings, name: &str, revision: &str, progress: Progress) -> Self {
        let cache = Cache::new(&settings.cache, name);
        let commit = cache.commit(revision).filter(|commit| cache.file(commit, "config.json").exists());
        let commit = commit.map(OnceLock::from).unwrap_or_default();
        let (name, revision) = (name.to_owned(), revision.to_owned());
        Self { name, revision, commit, cache, client: Client::new(settings, progress) }
    }

    /// A file that is already in the cache.
    pub fn cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.cache.file(self.commit.get()?, name)).filter(|path| path.exists())
    }

    /// A file, downloaded if need be. There is none if the model lacks it, or if we are offline and the cache does.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        if self.client.settings.offline || self.commit.get().is_some_and(|commit| self.cache.lacks(commit, name)) {
            return Ok(None);
        }
        self.fetch_anew(name).map_err(|error| error.within(format!("cannot download {name} of {}", self.name)))
    }

    /// Downloads those of these small files that the model has, unless an earlier call has got an answer for all.
    ///
    /// A model that is in the cache must open promptly with no network, so each request then has one brief try.
    pub fn fetch_sidecars(&self, names: &[&str]) -> Result<()> {
        let Some(commit) = self.commit.get() else {
            return names.iter().try_for_each(|name| self.fetch(name).map(drop));
        };
        if self.client.settings.offline || self.cache.is_marked(commit, SIDECARS_FETCHED) {
            return Ok(());
        }
        let brief = Self::new(self.client.settings.brief(), &self.name, commit, Progress::default());
        names.iter().try_for_each(|name| brief.fetch(name).map(drop))?;
        // The marker only saves requests, so a read-only cache can do without it.
        _ = self.cache.set_lacking(commit, SIDECARS_FETCHED);
        Ok(())
    }

    /// The error for a needed file that [`fetch`](Self::fetch) did not find.
    pub fn missing(&self, name: &str, help: &str) -> Error {
        if self.client.settings.offline {
            let (model, cache) = (&self.name, self.client.settings.cache.display());
            return Error::failed(format!("{model} has no {name} in the cache at {cache}, and offline mode is on"))
                .help("unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it, or give a model folder");
        }
        Error::bad(format!("{} has no {name}", self.name)).help(help)
    }

    fn fetch_anew(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(remote) = self.client.persist(|| 0, || self.ask(name))? else { return Ok(None) };
        self.download(name, &remote)?;
        self.cache.link(&remote.commit, name, &remote.hash).map_err(|error| self.unwritable(&error))?;
        if self.commit.set(remote.commit.clone()).is_ok() {
            self.cache.set_commit(&self.revision, &remote.commit).map_err(|error| self.unwritable(&error))?;
        }
        Ok(Some(self.cache.file(&remote.commit, name)))
    }

    fn ask(&self, name: &str) -> Result<Option<Remote>, Fault> {
        let pinned = self.commit.get();
        let url = self.url(pinned.unwrap_or(&self.revision), name);
        // The redirect to a large file's storage carries the Hub's own facts about it.
        let linked = |response: &Response<Body>| text(response, "x-linked-size").is_some();
        let response = self.client.send(&Method::HEAD, &url, 0, linked)?;
        let (status, header) = (response.status(), |name| text(&response, name));
        match (status, header("x-error-code"), pinned) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound"), _) => {
                // The marker only saves a request, so a read-only cache can do without it.
                _ = pinned.map(|commit| self.cache.set_lacking(commit, name));
                return Ok(None);
            }
            // A mirror's bare 404 may only mean that it does not carry the file, so it is not remembered.
            (StatusCode::NOT_FOUND, None, Some(_)) => return Ok(None),
            _ if status.is_client_error() => return Err(self.refusal(&response).into()),
            _ => {}
        }
        let commit = pinned.map(String::as_str).or(header("x-repo-commit")).filter(|commit| is_commit(commit));
        let hash = header("x-linked-etag").or(header("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let hash = hash.filter(|hash| !hash.is_empty() && hash.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
        let size = header("x-linked-size").or(header("content-length")).and_then(|size| size.parse().ok());
        let (Some(commit), Some(hash), Some(size)) = (commit, hash, size) else {
            let cause = format!("{} gave no commit, hash and size, as a Hub would", self.client.settings.endpoint);
            return Err(Error::failed(cause).help("check HF_ENDPOINT and any proxy").into());
        };
        Ok(Some(Remote { commit: commit.to_owned(), hash: hash.to_owned(), size }))
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let name = name.split('/').map(escape).collect::<Vec<_>>().join("/");
        format!("{}/{}/resolve/{}/{name}", self.client.settings.endpoint, self.name, escape(revision))
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let Settings { endpoint, token, .. } = &self.client.settings;
        let (status, page) = (response.status(), format!("{endpoint}/{}", self.name));
        let access = if token.is_some() { "check that your token may read it" } else { "set HF_TOKEN" };
        match (text(response, "x-error-code"), status.as_u16()) {
            _ if self.client.refuses_token(response) => {
                Error::failed("the Hub does not accept your token: it has expired, was revoked or is mistyped").help(
                    "set HF_TOKEN to a new one, or unset it and run `hf auth login --force`; \
                     for a public model, HF_HUB_DISABLE_IMPLICIT_TOKEN=1 sends none",
                )
            }
            (Some("GatedRepo"), _) => {
                Error::failed("the model is gated").help(format!("accept its terms at {page}, and {access}"))
            }
            (Some("RevisionNotFound"), _) => match self.commit.get().filter(|&commit| *commit != self.revision) {
                Some(commit) => Error::failed(format!("the cached commit {commit} is no longer on the Hub"))
                    .help(format!("delete {}, and run again", self.cache.reference(&self.revision).display())),
                None => Error::failed(format!("the model has no revision `{}`", self.revision))
                    .help(format!("see its branches and tags at {page}")),
            },
            (Some("RepoNotFound"), _) | (_, 404) => {
                Error::failed("it is neither a folder nor a public model on the Hub")
                    .help(format!("check the name; for a private model, {access}"))
            }
            (_, 401 | 403) => Error::failed(format!("access is refused ({status})"))
                .help(format!("check the name; for a private or gated model, {access}")),
            _ => Error::failed(format!("the server answered {status}")).help("check HF_ENDPOINT and any proxy"),
        }
    }

    fn unwritable(&self, error: &io::Error) -> Error {
        Error::failed(format!("cannot write to {}: {error}", self.cache.folder.display()))
            .help("make room there, or set HF_HOME to another folder")
    }
}

impl fmt::Debug for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.revision)
    }
}
