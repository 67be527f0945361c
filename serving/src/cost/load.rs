//! What a replica does under a steady load, with continuous batching and chunked prefill.
//!
//! A *lane* is one batch that steps by itself: there is one for each `dp` group, and in a pipeline one for each stage of that.
//! Most steps only decode. The others also have a chunk of prompts, and hold up every lane that steps together with theirs.
//! A request's time is the sum of its steps, so the concurrency is always the rate times that time.

use shardwright_ir::Collective;

use super::{Batch, Pricer, power};
use crate::Role;

/// The most sequences that one `dp` group runs at once.
const MOST_SEQUENCES: usize = 2048;
/// The same under DeepEP, whose buffers take no more.
pub(crate) const MOST_DEEP_EP_SEQUENCES: usize = 1024;
/// A queue is priced at no more than this load, where it is already 50 prompts long.
const MOST_LOAD: f64 = 0.99;
/// Two pools never stay in balance, so each is planned to be busy for at most this share of the time.
pub(crate) const MOST_BUSY: f64 = 0.9;

/// One replica under one load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// The requests that it has at once. In a prefill pool, those of one step.
    pub concurrency: usize,
    /// The share of the time that it works.
    pub busy: f64,
    /// The seconds to the first token, and for each later one. Each is 0 in the pool that has no part in it.
    pub ttft: f64,
    pub tpot: f64,
    /// The requests that it finishes in a second.
    pub rate: f64,
}

/// How some sequences are dealt out to the lanes.
struct Lanes {
    /// The sequences of one lane.
    sequences: f64,
    /// The `dp` groups whose tokens the experts see in one step.
    groups: f64,
    /// The lanes that wait for each other.
    coupled: f64,
}

impl Pricer<'_> {
    /// The most requests that run at once. Any more wait in a queue.
    pub fn most_running(&self) -> usize {
        let input = self.service.input_len;
        let of_a_lane = match self.role {
            // Beyond this, the steps' budget has no room for the prompts that would keep the batch full.
            Role::Both => self.token_budget * self.service.output_len / self.service.total_len(),
            Role::Prefill => self.token_budget / input,
            Role::Decode => MOST_SEQUENCES,
        };
        let most = if self.uses_deep_ep() { MOST_DEEP_EP_SEQUENCES } else { MOST_SEQUENCES };
        let of_a_group = (of_a_lane.max(1) * self.replica.pp).min(most);
        self.replica.dp * of_a_group.min(self.memory.sequences())
    }

    /// The replica with so many requests for a share of the time, if they arrive at random. It must have room for one.
    pub fn point(&self, concurrency: usize, busy: f64) -> Point {
        match self.role {
            Role::Both => self.serving(concurrency, Some(busy)),
            Role::Prefill => self.prefilling(concurrency, busy),
            Role::Decode => self.decoding(concurrency, busy),
        }
    }

    /// The same for clients that each send a request when their last is answered, in a pool that does both phases.
    pub fn closed_loop(&self, clients: usize) -> Point {
        self.serving(clients, None)
    }

    fn lanes(&self, running: usize) -> Lanes {
        let dp = self.replica.dp.min(running);
        let lanes = (self.replica.dp * self.replica.pp).min(running) as f64;
        let groups = if self.service.model.experts().is_some() { dp as f64 } else { 1.0 };
        Lanes { sequences: running as f64 / lanes, groups, coupled: lanes / dp as f64 * groups }
    }

    fn decodes(&self, lanes: &Lanes) -> Batch {
        Batch {
            decodes: lanes.sequences,
            context: self.service.input_len as f64 + self.service.output_len as f64 / 2.0,
            prompt_tokens: 0.0,
            other_tokens: lanes.sequences * (lanes.groups - 1.0),
        }
    }

    /// A closed loop is always busy.
    fn serving(&self, concurrency: usize, busy: Option<f64>) -> Point {
        let input = self.service.input_len as f64;
        let later_tokens = self.service.output_len as f64 - 1.0;
        let running = concurrency.min(self.most_running());
        let lanes = self.lanes(running);
        let decodes = self.decodes(&lanes);
        let neighbours = lanes.sequences - 1.0;

        let arriving_tokens = lanes.sequences * input / (later_tokens + 1.0);
        let chunk = input.max(arriving_tokens).min(self.token_budget as f64 - neighbours);
        let chunks_of_a_prompt = input / chunk;
        let own_steps = chunks_of_a_prompt.max(1.0);
        let steps = own_steps + later_tokens;
        // The shares of the steps in which this lane has a chunk, and in which any of so many lanes has one.
        let own_share = (lanes.sequences * chunks_of_a_prompt / steps).min(1.0);
        let share_of = |lanes: f64| 1.0 - power(1.0 - own_share, lanes);
        let other_chunks = (lanes.groups * own_share / share_of(lanes.groups) - 1.0).max(0.0);
        let other_tokens = decodes.other_tokens + other_chunks * chunk;
        let mixed = Batch { decodes: neighbours, prompt_tokens: chunk, other_tokens, ..decodes };

        let decode_step = self.step_seconds(&decodes);
        let mixed_step = self.step_seconds(&mixed).max(decode_step);
        let mean_step = decode_step + share_of(lanes.coupled) * (mixed_step - decode_step);
        // A request reaches the scheduler in the middle of a step.
        let arrival = self.rates.front_end_ms / 1e3 + decode_step / 2.0;
        let whole_request = arrival + steps * mean_step;

        // A prompt waits for any other that came in the same step. In a burst, half of all the others come first.
        let prompt_seconds = chunks_of_a_prompt * (mixed_step - decode_step);
        let ahead = own_share * neighbours / lanes.sequences + self.rates.burst_share * neighbours / 2.0;
        let first_token = arrival + own_steps * mixed_step + ahead * prompt_seconds;
        let first_token = first_token.min(whole_request - later_tokens * decode_step);

        // Prompts that come at random make a queue of their own, where that is longer.
        let load = busy.unwrap_or(0.0) * lanes.sequences * prompt_seconds / whole_request;
        let further_wait = (queue_length(load) - ahead).max(0.0) * prompt_seconds;

        let busy = busy.unwrap_or(1.0);
        let rate = busy * running as f64 / whole_request;
        Point {
            concurrency,
            busy,
            ttft: first_token + further_wait + (concurrency - running) as f64 / rate,
            tpot: if later_tokens > 0.0 { (whole_request - first_token) / later_tokens } else { decode_step },
            rate,
        }
    }

    /// Each step has whole prompts, or a chunk of one. Their caches then cross to the other pool.
    fn prefilling(&self, prompts: usize, busy: f64) -> Point {
        let service = self.service;
        let lanes = self.lanes(prompts);
        let tokens = lanes.sequences * service.input_len as f64;
        let chunk = tokens.min(self.token_budget as f64);
        let batch = Batch { prompt_tokens: chunk, other_tokens: chunk * (lanes.groups - 1.0), ..Batch::default() };
        let seconds = tokens / chunk * self.step_seconds(&batch);
        let cluster = &service.cluster;
        let across_nodes = cluster.span([0, cluster.devices_per_node()]);
        let transfer = self.collective(Collective::Permute, self.cache_bytes(service.input_len), across_nodes);

        let ttft = self.rates.front_end_ms / 1e3 + seconds * (1.0 + queue_length(busy)) + transfer;
        Point { concurrency: prompts, busy, ttft, tpot: 0.0, rate: busy * prompts as f64 / seconds }
    }

    fn decoding(&self, sequences: usize, busy: f64) -> Point {
        let tpot = self.step_seconds(&self.decodes(&self.lanes(sequences)));
        let steps = (self.service.output_len - 1).max(1) as f64;
        Point { concurrency: sequences, busy, ttft: 0.0, tpot, rate: busy * sequences as f64 / (steps * tpot) }
    }
}

/// The mean wait in an M/D/1 queue, in units of the time that serves one.
fn queue_length(load: f64) -> f64 {
    let load = load.min(MOST_LOAD);
    load / (2.0 * (1.0 - load))
}
