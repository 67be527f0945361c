//! A scheduler that is stepped one batch at a time, with the same price for a step as the closed form has.

use std::collections::VecDeque;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright_serving::{Batch, Pricer, Replica, Role, Service, Vllm};

use crate::{service, tp};

/// Each client sends so many requests. The first of them only spread the clients out, and are not timed.
const ROUNDS: usize = 16;
const WARM_ROUNDS: usize = 6;

struct Request {
    sent: f64,
    first_token: f64,
    prompt_left: usize,
    output: usize,
    generated: usize,
}

/// One `dp` group.
#[derive(Default)]
struct Group {
    waiting: VecDeque<Request>,
    running: Vec<Request>,
}

#[derive(Debug)]
struct Figures {
    ttft: f64,
    tpot: f64,
    rate: f64,
}

impl Group {
    /// Decodes come first, and prompts fill the rest of the budget in the order in which they came.
    fn schedule(&mut self, pricer: &Pricer<'_>, input: usize, room: usize) -> Batch {
        let mut batch = Batch::default();
        for request in self.running.iter().filter(|request| request.prompt_left == 0) {
            batch.decodes += 1.0;
            batch.context += (input + request.generated) as f64;
        }
        batch.context /= batch.decodes.max(1.0);
        let admitted = self.waiting.len().min(room - self.running.len());
        self.running.extend(self.waiting.drain(..admitted));
        let mut budget = pricer.token_budget - batch.decodes as usize;
        for request in &mut self.running {
            let chunk = request.prompt_left.min(budget);
            request.prompt_left -= chunk;
            budget -= chunk;
            batch.prompt_tokens += chunk as f64;
        }
        batch
    }
}

fn simulate(pricer: &Pricer<'_>, service: &Service, dp: usize, clients: usize) -> Figures {
    let mut random = ChaCha8Rng::seed_from_u64(7);
    let mut request = |sent: f64| {
        let output = random.random_range(service.output_len / 2..=service.output_len * 3 / 2);
        Request { sent, first_token: 0.0, prompt_left: service.input_len, output, generated: 0 }
    };
    let mut groups: Vec<Group> = (0..dp).map(|_| Group::default()).collect();
    for client in 0..clients {
        groups[client % dp].waiting.push_back(request(0.0));
    }
    let mut now = 0.0;
    let mut ended: Vec<(f64, Request)> = Vec::new();
    while ended.len() < ROUNDS * clients {
        let room = pricer.most_running() / dp;
        let batches: Vec<Batch> =
            groups.iter_mut().map(|group| group.schedule(pricer, service.input_len, room)).collect();
        let tokens = |batch: &Batch| batch.decodes + batch.prompt_tokens;
        let all: f64 = batches.iter().map(tokens).sum();
        let seconds = |batch: &Batch| pricer.step_seconds(&Batch { other_tokens: all - tokens(batch), ..*batch });
        now += batches.iter().map(seconds).fold(0.0, f64::max);
        for group in &mut groups {
            for request in group.running.iter_mut().filter(|request| request.prompt_left == 0) {
                request.generated += 1;
                if request.generated == 1 {
                    request.first_token = now;
                }
            }
            for done in group.running.extract_if(.., |request| request.generated == request.output) {
                ended.push((now, done));
                group.waiting.push_back(request(now));
            }
        }
    }
    let timed = &ended[WARM_ROUNDS * clients..];
    let sum = |figure: fn(&(f64, Request)) -> f64| timed.iter().map(figure).sum::<f64>();
    Figures {
        ttft: sum(|(_, request)| request.first_token - request.sent) / timed.len() as f64,
        tpot: sum(|(end, request)| end - request.first_token) / sum(|(_, request)| request.output as f64 - 1.0),
        rate: timed.len() as f64 / (now - ended[WARM_ROUNDS * clients - 1].0),
    }
}

#[test]
fn the_closed_form_agrees_with_the_scheduler() {
    let by_groups = Replica { dp: 8, tp: 1, pp: 1, ep: 8 };
    let mut misses = Vec::new();
    for (model, replica, input, output, clients) in [
        ("llama-3.1-70b", tp(8), 4000, 400, 4),
        ("llama-3.1-70b", tp(8), 4000, 400, 64),
        ("llama-3.1-8b", tp(1), 500, 200, 128),
        // Prompts of several chunks; steps with several prompts; and more clients than the cache holds.
        ("llama-3.1-8b", tp(2), 20000, 300, 16),
        ("llama-3.1-8b", tp(1), 128, 64, 512),
        ("llama-3.1-70b", tp(2), 6000, 300, 100),
        ("gpt-oss-120b", tp(4), 1000, 300, 32),
        ("deepseek-v3", by_groups, 1000, 300, 128),
    ] {
        let service = service(model, "h200", input, output);
        let mut pricer = Pricer::new(&Vllm, &service, replica, Role::Both);
        // The simulation has no front end, and its first burst is not timed.
        pricer.rates.front_end_ms = 0.0;
        pricer.rates.burst_share = 0.0;
        let ours = pricer.closed_loop(clients);
        let theirs = simulate(&pricer, &service, replica.dp, clients);
        let errors = [ours.tpot / theirs.tpot, ours.rate / theirs.rate, ours.ttft / theirs.ttft]
            .map(|ratio| (ratio - 1.0).abs());
        if errors[0] > 0.1 || errors[1] > 0.1 || errors[2] > 0.35 {
            misses.push(format!("{model} at {replica}: {ours:?} against {theirs:?}"));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
