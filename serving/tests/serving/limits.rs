use shardwright_serving::{Pricer, Replica, Role, Sglang, Vllm, check};

use crate::{SERVERS, service, tp};

#[test]
fn a_token_takes_the_cache_that_its_models_sizes_give() {
    let bytes_of_a_token = |model: &str, replica: Replica| {
        Pricer::new(&Vllm, &service(model, "h200", 1000, 24), replica, Role::Both).memory.sequence / 1024
    };
    assert_eq!(bytes_of_a_token("llama-3.1-70b", tp(1)), 2 * 8 * 128 * 80 * 2);
    assert_eq!(bytes_of_a_token("llama-3.1-70b", Replica { pp: 2, ..tp(4) }), 2 * 2 * 128 * 40 * 2);
    // Each rank has a copy of a latent, and of a KV head that ranks share.
    assert_eq!(bytes_of_a_token("deepseek-v3", tp(8)), (512 + 64) * 61 * 2);
    assert_eq!(bytes_of_a_token("qwen3-235b-a22b", tp(8)), bytes_of_a_token("qwen3-235b-a22b", tp(4)));
    // Half of its layers keep only a window of 128 and a block.
    assert_eq!(bytes_of_a_token("gpt-oss-120b", tp(1)), 2 * 8 * 64 * 18 * 2 * (1024 + 144) / 1024);
}

#[test]
fn the_weights_of_one_gpu_are_those_of_the_checkpoint() {
    for (model, gigabytes) in
        [("llama-3.1-70b", 141.1), ("deepseek-v3", 673.0), ("gpt-oss-120b", 65.2), ("llama-3.2-1b", 2.47)]
    {
        let weights = Pricer::new(&Vllm, &service(model, "h200", 100, 100), tp(1), Role::Both).memory.weights;
        assert!((weights as f64 / 1e9 / gigabytes - 1.0).abs() < 0.005, "{model}: {weights}");
    }
}

#[test]
fn clients_beyond_the_cache_wait_and_add_no_throughput() {
    let service = service("llama-3.1-70b", "h100", 5000, 500);
    let pricer = Pricer::new(&Vllm, &service, tp(4), Role::Both);
    let room = pricer.memory.sequences();
    let [full, twice] = [room, 2 * room].map(|clients| pricer.closed_loop(clients));
    assert_eq!((full.tpot, full.rate), (twice.tpot, twice.rate));
    assert!((twice.ttft - full.ttft - room as f64 / full.rate).abs() < 1e-9);
}

#[test]
fn what_does_not_divide_is_refused_by_name() {
    let wide = Replica { dp: 32, tp: 1, pp: 1, ep: 1 };
    for (model, replica, rule) in [
        ("llama-3.1-8b", tp(3), "tp must divide the attention heads"),
        ("phi-4", tp(4), "tp must divide the KV heads"),
        ("llama-3.1-8b", Replica { ep: 2, ..tp(2) }, "no experts"),
        ("llama-3.1-8b", Replica { pp: 40, ..tp(1) }, "the number of layers"),
        ("llama-3.1-8b", tp(0), "from 1 to"),
        ("llama-3.1-8b", Replica { dp: usize::MAX, ..tp(2) }, "from 1 to"),
        ("mixtral-8x7b", Replica { ep: 0, ..tp(2) }, "ep must divide"),
        ("deepseek-v3", wide, "would cut a block"),
    ] {
        for server in SERVERS {
            let refusal = check(server, &service(model, "h200", 100, 100), replica, Role::Both).unwrap_err();
            assert!(refusal.contains(rule), "{model}: {refusal}");
        }
    }
}

#[test]
fn each_engine_has_a_limit_that_the_other_lacks() {
    let service = service("deepseek-v3", "h200", 100, 100);
    let runs = |replica| [check(&Vllm, &service, replica, Role::Both), check(&Sglang, &service, replica, Role::Both)];
    assert_eq!(runs(Replica { ep: 4, ..tp(8) }), [Err("ep must be 1, or dp x tp"), Ok(())]);
    assert_eq!(runs(Replica { dp: 24, ep: 24, ..tp(1) }), [Ok(()), Err("ep must divide the experts")]);
}

#[test]
fn what_an_engines_own_code_lacks_is_refused() {
    let staged_groups = Replica { dp: 8, tp: 1, pp: 3, ep: 8 };
    let [vllm, sglang] = SERVERS;
    for (server, model, replica, rule) in [
        (vllm, "deepseek-v3", staged_groups, "dp beside stages"),
        (vllm, "llama-3.1-405b", Replica { pp: 3, ..tp(4) }, "must fill them"),
        (sglang, "gemma-3-27b", Replica { pp: 2, ..tp(1) }, "no stages"),
        (sglang, "mixtral-8x7b", Replica { dp: 2, ..tp(1) }, "no data-parallel attention"),
    ] {
        assert!(check(server, &service(model, "h100", 100, 100), replica, Role::Both).unwrap_err().contains(rule));
    }
}

#[test]
fn prompts_that_come_at_random_queue_as_the_replica_fills() {
    let service = service("llama-3.1-8b", "h100", 8000, 2);
    let pricer = Pricer::new(&Vllm, &service, tp(1), Role::Both);
    let [light, heavy] = [0.01, 0.95].map(|busy| pricer.point(1, busy).ttft / pricer.closed_loop(1).ttft);
    assert!((1.0..1.01).contains(&light) && heavy > 2.0, "{light} {heavy}");
}
