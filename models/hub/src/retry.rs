//! When a failed request is tried again, and after how long.

use std::thread;
use std::time::SystemTime;

use ureq::Body;
use ureq::http::Response;

use shardwright_base::Error;

use super::http::{Client, text};

/// The tries in a row with no progress: when the network fails, and when a server answers that it is busy.
const TRIES: u32 = 3;
const TRIES_WHEN_BUSY: u32 = 6;
/// Each pause is twice the last, up to this many times the first.
const LONGEST_PAUSE: u32 = 8;
/// The most seconds that a server may have us wait with no progress. The Hub counts requests over five minutes.
const LONGEST_WAIT: u32 = 600;

/// Why one try failed.
pub(super) enum Fault {
    /// The network did, and another try may work.
    Passing(String),
    /// The server is overloaded, or limits the rate of requests. It may say how many seconds to wait.
    Busy {
        cause: String,
        is_rate_limit: bool,
        wait: Option<u32>,
    },
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Fault {
    /// The fault, if the answer of this host means that it is busy.
    pub(super) fn busy(host: &str, response: &Response<Body>) -> Option<Self> {
        let status = response.status();
        let is_rate_limit = status == 429;
        if !(is_rate_limit || status == 408 || status.is_server_error()) {
            return None;
        }
        let reset = text(response, "ratelimit").filter(|_| is_rate_limit).and_then(rate_limit_reset);
        let wait = reset.or_else(|| retry_after(text(response, "retry-after")?));
        let wait = wait.map(|seconds| seconds.try_into().unwrap_or(u32::MAX));
        Some(Self::Busy { cause: format!("{host} answered {status}"), is_rate_limit, wait })
    }
}

/// The seconds until every quota that is used up is renewed. Each is given as in `"resolvers";r=0;t=55`.
fn rate_limit_reset(header: &str) -> Option<u64> {
    let reset = |quota: &str| {
        let field = |name| quota.split(';').find_map(|field| field.trim().strip_prefix(name)?.parse::<u64>().ok());
        field("t=").filter(|_| field("r=") == Some(0))
    };
    header.split(',').filter_map(reset).max()
}

/// The header has a number of seconds, or a date.
fn retry_after(header: &str) -> Option<u64> {
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default().as_secs();
    header.parse().ok().or_else(|| httpdate::parse_http_date(header).ok().map(until))
}

impl Client {
    /// Tries until it works, or has failed several times in a row without `advance` reaching a new high.
    pub(super) fn persist<T>(
        &self,
        advance: impl Fn() -> u64,
        mut attempt: impl FnMut() -> Result<T, Fault>,
    ) -> Result<T, Error> {
        let mut best = advance();
        let mut failures = 0;
        let mut waited: u32 = 0;
        loop {
            let fault = match attempt() {
                Ok(done) => return Ok(done),
                Err(fault) => fault,
            };
            let reached = advance();
            if reached > best {
                best = reached;
                failures = 0;
                waited = 0;
            }
            failures += 1;
            match fault {
                Fault::Final(error) => return Err(error),
                Fault::Passing(cause) | Fault::Busy { cause, .. } if !self.settings.tries_again => {
                    return Err(Error::failed(cause));
                }
                Fault::Passing(cause) if failures >= TRIES => {
                    return Err(Error::failed(cause)
                        .help("check the network and run again to resume; HF_HUB_OFFLINE=1 uses the cache alone"));
                }
                Fault::Busy { cause, is_rate_limit, wait }
                    if failures >= TRIES_WHEN_BUSY || waited.saturating_add(wait.unwrap_or(0)) > LONGEST_WAIT =>
                {
                    return Err(Error::failed(cause).help(self.help_when_busy(is_rate_limit, wait)));
                }
                Fault::Busy { wait: Some(seconds), .. } => {
                    waited += seconds;
                    // The server has rounded the time down.
                    self.wait(seconds + 1);
                }
                _ => self.wait((1 << (failures - 1)).min(LONGEST_PAUSE)),
            }
        }
    }

    fn wait(&self, seconds: u32) {
        for waited in 0..seconds {
            self.progress.report_wait(waited, seconds);
            thread::sleep(self.settings.second);
        }
    }

    fn help_when_busy(&self, is_rate_limit: bool, wait: Option<u32>) -> String {
        let when = wait.map_or("later".to_owned(), |seconds| format!("in {seconds} s"));
        let token =
            if is_rate_limit && self.settings.token.is_none() { ", or set HF_TOKEN for a higher limit" } else { "" };
        format!("run again {when}{token}; HF_HUB_OFFLINE=1 uses the cache alone")
    }
}
