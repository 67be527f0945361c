//! The environment variables that Python's `huggingface_hub` reads, read the same way.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::Proxy;
use ureq::http::Uri;

use shardwright_base::files::read_model_text;
use shardwright_base::{Error, Result, ensure};

/// Where the Hub and the cache are. It has no `Debug`, since it holds a secret.
#[derive(Clone)]
pub struct Settings {
    /// With no closing slash.
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    pub(super) proxy: Option<Proxy>,
    /// The longest silence that a server is allowed.
    pub(super) patience: Duration,
    /// The unit of the waits between tries. Tests shorten it.
    pub(super) second: Duration,
    pub(super) tries_again: bool,
}

impl Settings {
    /// Those of this process.
    pub fn from_environment() -> Result<Self> {
        let settings = Self::new(|name| std::env::var_os(name), std::env::home_dir().as_deref())?;
        Ok(Self { proxy: Proxy::try_from_env(), ..settings })
    }

    /// The same, for a request that is not worth a long wait.
    pub(super) fn brief(&self) -> Self {
        Self { patience: self.patience.min(Duration::from_secs(5)), tries_again: false, ..self.clone() }
    }

    /// Those that these variables give, for a user with this home folder.
    pub fn new(variable: impl Fn(&str) -> Option<OsString>, user: Option<&Path>) -> Result<Self> {
        let text = |name| Some(variable(name)?.to_str()?.trim().to_owned()).filter(|text| !text.is_empty());
        let flag = |name| text(name).is_some_and(|text| ["1", "on", "yes", "true"].contains(&&*text.to_lowercase()));
        let path = |name| {
            let path = PathBuf::from(variable(name).filter(|value| !value.is_empty())?);
            Some(user.zip(path.strip_prefix("~").ok()).map_or(path.clone(), |(user, rest)| user.join(rest)))
        };

        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home.as_ref()?.join("hub")));
        let cache =
            cache.ok_or_else(|| Error::bad("there is no home folder to keep downloads in").help("set HF_HOME"))?;

        let stored = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")))?;
            Some(read_model_text(&file).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
        };
        let token = text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the Hugging Face token has a space or an unprintable character in it";
            "set HF_TOKEN to the token alone"
        );

        let endpoint = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        ensure!(
            endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https"))),
            "HF_ENDPOINT is `{endpoint}`, which is not a web address";
            "use the form https://huggingface.co"
        );
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok()).unwrap_or(15u64);
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache,
            token: token.filter(|_| !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            proxy: None,
            patience: Duration::from_secs(seconds.clamp(1, 86_400)),
            second: Duration::from_secs(1),
            tries_again: true,
        })
    }
}
