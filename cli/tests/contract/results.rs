//! Commands that succeed.

use serde_json::{Value, json};

use crate::Folder;

fn assert_is_a_plan(plan: &Value) {
    let number = |key: &str| plan[key].as_f64().unwrap_or_else(|| panic!("no `{key}` in {plan}"));
    assert!(0.0 < number("lower_bound") && number("lower_bound") <= number("objective"));
    assert!(number("step_seconds") > 0.0 && number("parameters") > 0.0);
    assert!(number("parameter_bytes") <= number("state_bytes") && number("state_bytes") < number("peak_bytes"));
    for kind in ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute"] {
        assert!(plan["collectives"][kind].is_u64(), "{kind}");
    }
    let embedding = "model.embed_tokens.weight";
    assert_eq!(plan["placements"][embedding].as_array().unwrap().len(), plan["mesh"].as_array().unwrap().len());
    assert!(plan["layouts"][embedding].is_string());
    let recipe = &plan["recipes"][0];
    assert!(recipe["name"].is_string() && recipe["fits"].is_boolean());
    assert!(recipe["objective"].is_f64() && recipe["step_seconds"].is_f64());
}

#[test]
fn plan_needs_no_weights_and_follows_a_recipe() {
    let folder = Folder::new();
    let line = "plan llama3/config.json --cluster h100:4 --mesh dp=2,tp=2 --batch 2 --recipe fsdp+tp";
    let plan = folder.json(line);
    assert_is_a_plan(&plan);
    assert_eq!(plan["mesh"], json!([{ "name": "dp", "size": 2 }, { "name": "tp", "size": 2 }]));
    assert_eq!(plan["placements"]["model.layers.0.mlp.down_proj.weight"], json!(["S0", "S1"]));
    assert_eq!(plan["layouts"]["model.layers.0.mlp.up_proj.weight"], "((tp, dp), None)");
    let ran = folder.run(line);
    assert!(ran.status == Some(0) && ran.stdout.contains("down_proj") && ran.stderr.is_empty(), "{}", ran.stderr);
}

#[test]
fn a_time_limit_still_gives_a_plan() {
    let plan = Folder::new().json("plan llama-3.2-1b --cluster h100:32 --batch 32 --time-limit 0");
    assert_is_a_plan(&plan);
    assert_eq!(plan["timed_out"], true);
}

#[test]
fn verify_fails_only_beyond_its_tolerance() {
    let folder = Folder::new();
    for (model, seeded) in [("qwen3", false), ("qwen3/config.json", true)] {
        let line = format!("verify {model} --ranks 3 --recipe tp --seq 9");
        let verified = folder.json(&line);
        assert_is_a_plan(&verified["plan"]);
        assert_eq!(verified["seeded_weights"], seeded);
        // Sums in another order round differently.
        assert!((1e-9..1e-4).contains(&verified["max_abs_error"].as_f64().unwrap()), "{verified}");
        let strict = folder.run(&format!("{line} --tolerance 0 --json"));
        assert_eq!(strict.status, Some(1));
        assert!(serde_json::from_str::<Value>(&strict.stdout).unwrap()["error"].is_string());
    }
}

#[test]
fn generate_gives_the_same_text_however_it_is_run() {
    let folder = Folder::new();
    let generate = |rest: &str| format!("generate llama3 --max-new-tokens 12 --ignore-eos {rest}");
    let alone = ["shards", "a"].map(|prompt| folder.json(&generate(&format!("--ranks 1 --prompt {prompt}"))));
    let batch = folder.json(&generate("--mesh dp=2,tp=2 --recipe fsdp+tp --prompt shards a"));
    assert_is_a_plan(&batch["plan"]);
    assert_eq!(batch["sequences"], json!([alone[0]["sequences"][0], alone[1]["sequences"][0]]));
    assert_eq!((&batch["ids"], batch["ids"].as_array().unwrap().len()), (&alone[0]["ids"], 12));
    assert!(batch["prefill_seconds"].is_f64() && batch["decode_seconds_per_token"].is_f64());
    let streamed = folder.run(&generate("--ranks 2 --recipe tp --prompt shards")).stdout;
    assert_eq!(streamed, format!("{}\n", batch["text"].as_str().unwrap()));

    let sampled =
        |seed| folder.json(&generate(&format!("--ranks 1 --prompt a --temperature 2 --seed {seed}")))["ids"].take();
    assert!(sampled(1) == sampled(1) && sampled(1) != sampled(2));
}

#[test]
fn generate_stops_at_an_end_token() {
    let folder = Folder::new();
    let line = "generate llama3 --ranks 1 --max-new-tokens 8 --prompt shards";
    let ids = folder.json(&format!("{line} --ignore-eos"))["ids"].as_array().unwrap().clone();
    std::fs::write(folder.path("llama3/generation_config.json"), json!({ "eos_token_id": ids[3] }).to_string())
        .unwrap();
    let end = ids.iter().position(|id| *id == ids[3]).unwrap();
    assert_eq!(folder.json(line)["ids"], json!(ids[..=end]));
}

#[test]
fn cost_is_dearer_across_nodes() {
    let folder = Folder::new();
    let seconds =
        |count| folder.json(&format!("cost all-reduce --bytes 1GiB --cluster h100:{count}"))["seconds"].as_f64();
    assert!(seconds(1) == Some(0.0) && seconds(1) < seconds(8) && seconds(8) < seconds(64));
}

#[test]
fn a_chat_prompt_gets_the_template() {
    let folder = Folder::new();
    let cache =
        |flag| folder.json(&format!("generate llama3 --ranks 1 {flag} --prompt hi"))["plan"]["cache_bytes"].as_u64();
    assert!(cache("--chat") > cache(""), "the template adds tokens to the prompt");
}

#[test]
#[ignore = "measures this machine for some seconds, with half a gigabyte of weights"]
fn a_calibrated_cluster_plans_and_runs() {
    let folder = Folder::new();
    let printed = folder.json("calibrate --ranks 2 -o here.toml")["cluster"].take();
    assert_eq!(printed, std::fs::read_to_string(folder.path("here.toml")).unwrap());
    let verified = folder.json("verify llama3 --cluster here.toml --seq 8");
    assert_eq!((&verified["matches"], &verified["plan"]["cluster"]), (&true.into(), &"2 CPU ranks".into()));
}
