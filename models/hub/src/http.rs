//! Requests to the Hub. Redirects are followed here, so that the token goes to the Hub's own origin and nowhere else.

use ureq::http::{Method, Request, Response, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, ResponseExt};

use shardwright_base::Error;

use super::retry::Fault;
use super::{Progress, Settings};

const MAX_REDIRECTS: usize = 10;

pub(super) struct Client {
    agent: Agent,
    pub(super) settings: Settings,
    pub(super) progress: Progress,
}

impl Client {
    pub(super) fn new(settings: Settings, progress: Progress) -> Self {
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
        Self { agent: config.build().into(), settings, progress }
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
            if let Some(token) = self.token_for(&url) {
                request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header(header::RANGE, format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|error| Error::failed(format!("invalid address: {error}")))?;
            let host = origin(&url).unwrap_or_default();
            let response = self.agent.run(request).map_err(|error| Fault::Passing(format!("{host}: {error}")))?;
            if let Some(fault) = Fault::busy(&host, &response) {
                return Err(fault);
            }
            let status = response.status();
            match text(&response, "location") {
                Some(location) if status.is_redirection() && !enough(&response) => url = resolve(&url, location),
                _ => return Ok(response),
            }
        }
        Err(Error::failed("the server redirects without end").help("check HF_ENDPOINT and any proxy").into())
    }

    /// Whether this is the Hub's answer that the token is not valid. To a valid one with too few rights it says 403 or 404.
    pub(super) fn refuses_token(&self, response: &Response<Body>) -> bool {
        response.status() == 401 && self.token_for(&response.get_uri().to_string()).is_some()
    }

    fn token_for(&self, url: &str) -> Option<&str> {
        self.settings.token.as_deref().filter(|_| origin(url) == origin(&self.settings.endpoint))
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
