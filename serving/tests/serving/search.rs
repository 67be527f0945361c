use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright_serving::{Answer, Choices, Demand, Limits, Pricer, Role, Server, Service, Space, check};

use crate::{SERVERS, service};

const MODELS: [&str; 6] =
    ["llama-3.1-8b", "llama-3.1-70b", "gemma-3-27b", "qwen3-30b-a3b", "gpt-oss-120b", "deepseek-v3"];

/// Evenly spread in its logarithm.
fn between(random: &mut ChaCha8Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(random.random())
}

/// Prices an answer again, from nothing but its pools.
fn assert_meets(server: &dyn Server, service: &Service, answer: &Answer, limits: Limits, rate: f64) {
    for pool in answer.prefill.iter().chain([&answer.pool]) {
        assert_eq!(check(server, service, pool.replica, pool.role), Ok(()));
        let pricer = Pricer::new(server, service, pool.replica, pool.role);
        let point = pricer.point(pool.point.concurrency, pool.point.busy);
        assert!(limits.allow(point.ttft, point.tpot), "{answer:?}");
        assert!(pool.replicas as f64 * point.rate >= rate, "{answer:?}");
        assert!(pool.point.concurrency <= pool.batch && pool.batch <= pricer.most_running());
    }
    assert!(limits.allow(answer.ttft, answer.tpot) && answer.rate >= rate);
}

#[test]
fn tighter_limits_and_higher_rates_never_need_fewer_gpus_and_every_answer_meets_its_own() {
    let mut random = ChaCha8Rng::seed_from_u64(18);
    let mut answers = [0; 2];
    for case in 0..24 {
        let cluster = ["h100", "h200", "a100-80g", "gb200", "l40s"].choose(&mut random).unwrap();
        let [input, output] = [16384.0, 4096.0].map(|most| between(&mut random, 1.0, most) as usize);
        let service = service(MODELS[case % MODELS.len()], cluster, input, output);
        let server = *SERVERS.choose(&mut random).unwrap();
        let space = Space::new(server, &service, Choices::default(), None);
        let mut limits = Limits { ttft: Some(20.0), tpot: Some(0.3) };
        let mut rate = between(&mut random, 0.01, 30.0);
        let mut fewest = 0;
        for _ in 0..30 {
            let factor = between(&mut random, 1.001, 2.0);
            match random.random_range(0..3) {
                0 => limits.ttft = limits.ttft.map(|limit| limit / factor),
                1 => limits.tpot = limits.tpot.map(|limit| limit / factor),
                _ => rate *= factor,
            }
            let answer = space.best(Demand::Rate(rate), limits);
            let gpus = answer.map_or(usize::MAX, |answer| answer.gpus());
            assert!(gpus >= fewest, "case {case}: {answer:?}");
            fewest = gpus;
            let Some(answer) = answer else { continue };
            assert_meets(server, &service, &answer, limits, rate);
            answers[usize::from(answer.prefill.is_some())] += 1;

            // The two questions agree: those GPUs take the rate, and one fewer do not.
            let most = space.best(Demand::Gpus(gpus), limits).unwrap();
            assert!(most.gpus() <= gpus);
            assert_meets(server, &service, &most, limits, rate);
            assert!(space.best(Demand::Gpus(gpus - 1), limits).is_none_or(|fewer| fewer.rate < rate));
        }
    }
    assert!(answers.iter().all(|&count| count > 20), "{answers:?}");
}

#[test]
fn the_frontier_rises_through_the_answer() {
    for model in MODELS {
        let service = service(model, "h200", 2000, 500);
        let limits = Limits { ttft: Some(2.0), tpot: Some(0.02) };
        for demand in [Demand::Gpus(32), Demand::Rate(100.0), Demand::Clients { clients: 50, gpus: 32 }] {
            let space = Space::new(SERVERS[0], &service, Choices::default(), demand.gpus());
            let best = space.best(demand, limits).unwrap();
            let frontier = space.frontier(demand, limits, best);
            assert!(frontier.len() > 2 && frontier.contains(&best), "{model}: {frontier:?}");
            assert!(frontier.is_sorted_by(|a, b| a.tpot < b.tpot && a.rate_per_gpu() < b.rate_per_gpu()));
        }
    }
}

#[test]
fn the_clients_are_the_rate_times_the_time_of_a_request() {
    let service = service("qwen3-30b-a3b", "h100", 3000, 50);
    let space = Space::new(SERVERS[0], &service, Choices::default(), Some(8));
    for clients in [1, 7, 100, 5000] {
        let answer = space.best(Demand::Clients { clients, gpus: 8 }, Limits::default()).unwrap();
        assert_eq!((answer.concurrency, answer.pool.role), (clients, Role::Both));
        assert!((answer.rate * (answer.ttft + 49.0 * answer.tpot) / clients as f64 - 1.0).abs() < 1e-9);
    }
}
