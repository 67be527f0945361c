//! A whole deployment, and what its users see.

use crate::{Point, Replica, Role};

/// Equal replicas, each under the same load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    pub role: Role,
    pub replica: Replica,
    pub replicas: usize,
    pub point: Point,
    /// The most requests that a replica is to take at once. Up to there it meets the limits.
    pub batch: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    /// The pool that decodes. It also prefills, unless another does.
    pub pool: Pool,
    pub prefill: Option<Pool>,
    /// The requests that are under way, and those that end in a second.
    pub concurrency: usize,
    pub rate: f64,
    /// The seconds to a request's first token, and for each later one.
    pub ttft: f64,
    pub tpot: f64,
}

impl Pool {
    pub fn gpus(&self) -> usize {
        self.replicas.saturating_mul(self.replica.gpus())
    }

    fn rate(&self) -> f64 {
        self.replicas as f64 * self.point.rate
    }
}

impl Answer {
    pub fn of_one(pool: Pool) -> Self {
        let Point { concurrency, ttft, tpot, .. } = pool.point;
        Self {
            pool,
            prefill: None,
            concurrency: pool.replicas.saturating_mul(concurrency),
            rate: pool.rate(),
            ttft,
            tpot,
        }
    }

    pub fn of_two(prefill: Pool, decode: Pool) -> Self {
        let rate = prefill.rate().min(decode.rate());
        let Point { concurrency, busy, tpot, .. } = decode.point;
        let decoding = busy * concurrency as f64 * rate / decode.point.rate;
        let concurrency = (decoding + rate * prefill.point.ttft).ceil() as usize;
        Self { pool: decode, prefill: Some(prefill), concurrency, rate, ttft: prefill.point.ttft, tpot }
    }

    /// The same for clients that do not divide evenly. All are taken to wait as long as those of the fullest replica.
    #[must_use]
    pub fn with_clients(self, clients: usize) -> Self {
        Self { concurrency: clients, rate: self.rate * clients as f64 / self.concurrency as f64, ..self }
    }

    pub fn gpus(&self) -> usize {
        self.pool.gpus().saturating_add(self.prefill.map_or(0, |pool| pool.gpus()))
    }

    pub fn rate_per_gpu(&self) -> f64 {
        self.rate / self.gpus() as f64
    }
}
