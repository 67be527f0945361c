//! Requests to the Hub. Redirects are followed here, so that the token goes to the Hub's own origin and nowhere else.

use ureq::http::{Method, Request, Response, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use shardwright_base::Error;

use super::Settings;

const MAX_REDIRECTS: usize = 10;
const TRIES: u32 = 3;

/// Why one try failed.
pub(super) enum Fault {
    /// Another try may work.
    Passing(String),
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub(super) struct Client {
    agent: Agent,
    pub(super) settings: Settings,
}

impl Client {
    pub(super) fn new(settings: Settings) -> Self {
        let patience = Some(settings.patience);
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(settings.proxy.clone())
            .user_agent(concat!("shardwright/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_per_read(patience)
            .timeout_per_write(patience);
        Self { agent: config.build().into(), settings }
    }

    /// Sends a request for the bytes from `start` on, and follows redirects until a response is `enough`.
    pub(super) fn send(
        &self,
        method: &Method,
        url: &str,
        start: u64,
        enough: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Fault> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(method).uri(&url).header(header::ACCEPT_ENCODING, "identity");
            if let Some(token) =
                self.settings.token.as_ref().filter(|_| origin(&url) == origin(&self.settings.endpoint))
            {
                request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header(header::RANGE, format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|error| Error::failed(format!("invalid address: {error}")))?;
            let host = origin(&url).unwrap_or_default();
            let response = self.agent.run(request).map_err(|error| Fault::Passing(format!("{host}: {error}")))?;
            let status = response.status();
            if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
                return Err(Fault::Passing(format!("{host} answered {status}")));
            }
            match text(&response, "location") {
                Some(location) if status.is_redirection() && !enough(&response) => url = resolve(&url, location),
                _ => return Ok(response),
            }
        }
        Err(Error::failed("the server redirects without end").help("check HF_ENDPOINT and any proxy").into())
    }

    /// Tries until it works, or has failed several times in a row without `advance` reaching a new high.
    pub(super) fn persist<T>(
        &self,
        advance: impl Fn() -> u64,
        mut attempt: impl FnMut() -> Result<T, Fault>,
    ) -> Result<T, Error> {
        let (mut failures, mut best) = (0, advance());
        loop {
            let cause = match attempt() {
                Ok(done) => return Ok(done),
                Err(Fault::Final(error)) => return Err(error),
                Err(Fault::Passing(cause)) => cause,
            };
            let reached = advance();
            failures = if reached > best { 1 } else { failures + 1 };
            best = best.max(reached);
            if failures == TRIES {
                return Err(Error::failed(cause)
                    .help("check the network and run again to resume; HF_HUB_OFFLINE=1 uses the cache alone"));
            }
            std::thread::sleep(self.settings.pause * failures);
        }
    }
}

pub(super) fn text<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Percent-encodes one segment of a path.
pub(super) fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    segment.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme_str()?, uri.authority()?.as_str().rsplit('@').next()?).to_lowercase())
}

fn resolve(base: &str, location: &str) -> String {
    let before = |parts: Option<(&'_ str, &str)>| parts.map_or(String::new(), |(before, _)| before.to_owned());
    if location.starts_with("//") {
        format!("{}:{location}", before(base.split_once(':')))
    } else if location.starts_with('/') {
        format!("{}{location}", origin(base).unwrap_or_default())
    } else if origin(location).is_some() {
        location.to_owned()
    } else {
        format!("{}/{location}", before(base.split('?').next().and_then(|path| path.rsplit_once('/'))))
    }
}
