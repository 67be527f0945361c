//! Plans in the usual terms: the flags that fix degrees, and the figures and warnings that a report opens with.

use serde_json::{Value, json};

use crate::Folder;

const SMALL: &str = "plan llama-3.2-1b --train --cluster h100:8 --batch 16 --seq 2048";

fn degrees(plan: &Value) -> [u64; 3] {
    ["dp", "cp", "tp"].map(|name| plan["degrees"][name].as_u64().unwrap())
}

fn number(plan: &Value, field: &str) -> f64 {
    plan[field].as_f64().unwrap()
}

fn warns_of(plan: &Value, words: &str) -> bool {
    plan["warnings"].as_array().unwrap().iter().any(|warning| warning.as_str().unwrap().contains(words))
}

#[test]
fn a_degree_that_is_given_is_what_the_plan_does() {
    let folder = Folder::new();
    assert_eq!(degrees(&folder.json(&format!("{SMALL} --dp 2 --cp 2 --tp 2"))), [2, 2, 2]);
    assert_eq!(degrees(&folder.json(&format!("{SMALL} --cp 1 --tp 4"))), [2, 1, 4]);
    assert_eq!(degrees(&folder.json("plan llama-3.2-1b --cluster h100 --dp 2 --tp 8 --batch 4")), [2, 1, 8]);
    let plan = folder.json(&format!("{SMALL} --dp 4 --micro-batch 2"));
    assert_eq!([&plan["micro_batch"], &plan["training"]["accumulation"]], [2, 2]);
}

#[test]
fn sequence_parallelism_turns_all_reduces_into_reduce_scatters() {
    let folder = Folder::new();
    let scatters = |switch: &str| {
        let plan = folder.json(&format!("{SMALL} --tp 8 --sequence-parallel {switch}"));
        plan["collectives"]["reduce_scatter"].as_u64().unwrap()
    };
    // Two in the forward pass of each of 16 layers.
    assert!(scatters("on") >= 32 && scatters("off") < 16);
}

#[test]
fn degrees_that_cannot_be_met_are_refused() {
    let folder = Folder::new();
    folder.fails(&format!("{SMALL} --tp 3"), 2, "--tp 3 does not divide the 8 ranks");
    folder.fails(&format!("{SMALL} --dp 2 --cp 2 --tp 4"), 2, "is not the 8 ranks");
    folder.fails(&format!("{SMALL} --mesh dp=8 --tp 2"), 2, "conflicts with --tp 2");
    folder.fails(&format!("{SMALL} --cp 2 --target torch"), 2, "no context parallelism");
    folder.fails(&format!("{SMALL} --micro-batch 3"), 2, "cannot be cut into micro-batches of 3");
    folder.fails("plan llama-3.2-1b --tokens 1T", 2, "--tokens applies only to training");
}

#[test]
fn a_recipe_or_a_hint_never_overrides_a_flag_in_silence() {
    let folder = Folder::new();
    assert_eq!(degrees(&folder.json(&format!("{SMALL} --recipe tp --dp 4 --zero 1"))), [4, 1, 2]);
    assert_eq!(degrees(&folder.json(&format!("{SMALL} --recipe tp --micro-batch 1"))), [1, 1, 8]);
    assert_eq!(degrees(&folder.json(&format!("{SMALL} --recipe fsdp --micro-batch 1"))), [8, 1, 1]);
    for (flags, says) in [
        ("--recipe fsdp --tp 2", "conflicts with --tp 2"),
        ("--recipe fsdp --mesh dp=4,tp=2 --micro-batch 2", "--micro-batch 2 cannot be kept"),
        ("--tp 8 --style ...up_proj=colwise@tp --sequence-parallel off", "conflicts with a hint along `tp`"),
        ("--tp 8 --target torch --sequence-parallel on", "conflicts with the target torch"),
        ("--dp 8 --zero 3@tp", "needs an axis `tp`"),
    ] {
        folder.fails(&format!("{SMALL} {flags}"), 2, says);
    }
}

#[test]
fn any_name_may_carry_zero_on_a_searched_mesh() {
    for axis in ["cp", "fsdp"] {
        let plan = Folder::new().json(&format!("plan llama3 --train --ranks 4 --batch 8 --seq 16 --zero 3@{axis}"));
        assert_eq!(plan["mesh"], json!([{ "name": axis, "size": 4 }]));
    }
}

#[test]
fn a_long_context_is_split_as_its_mesh_says_and_reported_so() {
    let folder = Folder::new();
    let long = "plan llama-3.1-8b --train --cluster h100:32 --batch 4 --seq 131072";
    let named = folder.json(&format!("{long} --mesh dp=2,cp=4,tp=4"));
    assert_eq!(degrees(&named), [2, 4, 4]);
    assert!(number(&named, "step_seconds") <= 1.01 * number(&named, "lower_bound"));
    assert!(named["collectives"]["permute"].as_u64() > Some(0), "only a ring hides its transfers");
    let searched = folder.json(long);
    assert!(degrees(&searched)[1] > 1 && warns_of(&searched, "context parallelism"), "{}", searched["degrees"]);
}

#[test]
fn context_parallelism_has_the_gradients_of_one_rank() {
    let folder = Folder::new();
    for expected @ [dp, cp, tp] in [[1, 2, 1], [1, 3, 1], [1, 4, 1], [2, 2, 1], [1, 2, 2], [2, 3, 2]] {
        let verified = folder.json(&format!("verify llama3 --train --dp {dp} --cp {cp} --tp {tp} --batch 2 --seq 12"));
        assert_eq!((&verified["matches"], degrees(&verified["plan"])), (&json!(true), expected));
    }
}

#[test]
fn attention_is_split_in_the_way_that_is_asked_for_and_reported_so() {
    let folder = Folder::new();
    // These have grouped heads, a sliding window, and dropout with a fused QKV weight.
    for model in ["llama3", "mistral", "gpt2"] {
        for comm in ["ring", "all-gather", "all-to-all"] {
            let flags = format!("{model} --train --dp 1 --cp 3 --tp 2 --cp-comm {comm} --batch 2 --seq 14");
            assert_eq!(folder.json(&format!("verify {flags}"))["matches"], true, "{flags}");
            assert!(folder.run(&format!("plan {flags}")).stdout.contains(&format!("attention  {comm}")), "{flags}");
        }
    }
    folder.fails(&format!("{SMALL} --cp-comm tree"), 2, "use ring, all-gather or all-to-all");
    folder.fails("plan llama-3.2-1b --cluster h100:8 --cp 2 --cp-comm ring", 2, "only to training");
    folder.fails(&format!("{SMALL} --cp-comm p2p --target torch"), 2, "no context parallelism");
}

#[test]
fn a_ring_is_explained_and_saved_as_version_3() {
    let folder = Folder::new();
    folder.json(&format!("{SMALL} --cp 4 --cp-comm ring -o ring.json"));
    folder.json(&format!("{SMALL} --cp 4 --cp-comm all-to-all -o heads.json"));
    let saved = |file: &str| serde_json::from_slice::<Value>(&std::fs::read(folder.path(file)).unwrap()).unwrap();
    assert_eq!([&saved("ring.json")["version"], &saved("heads.json")["version"]], [3, 1]);
    assert!(folder.run("explain ring.json").stdout.contains("the next rank in attention's ring"));

    std::fs::write(folder.path("v3.json"), include_str!("../fixtures/ring-plan-v3.json")).unwrap();
    let verified = folder.json("verify llama3 --train --plan v3.json");
    assert_eq!((&verified["matches"], degrees(&verified["plan"])), (&json!(true), [1, 3, 1]));
    assert!(verified["plan"]["collectives"]["permute"].as_u64() > Some(0));
}

#[test]
fn a_searched_mesh_is_named_for_what_it_does() {
    let folder = Folder::new();
    for flags in ["--cluster h100:64 --batch 64 --seq 8192", "--cluster h100:16 --batch 8 --seq 4096"] {
        let plan = folder.json(&format!("plan llama-3.1-8b --train {flags}"));
        let by_name = |name: &str| -> u64 {
            let axes = plan["mesh"].as_array().unwrap().iter();
            let named = axes.filter(|axis| axis["name"].as_str().unwrap().starts_with(name));
            named.map(|axis| axis["size"].as_u64().unwrap()).product()
        };
        assert_eq!(["dp", "cp", "tp"].map(by_name), degrees(&plan), "{flags}");
    }
}

#[test]
fn rates_days_and_cost_follow_from_the_step() {
    let plan = Folder::new().json(&format!("{SMALL} --tokens 300B --price 2.5"));
    let is_close = |field: &str, expected: f64, share: f64| (number(&plan, field) / expected - 1.0).abs() < share;
    let rate = 16.0 * 2048.0 / 8.0 / number(&plan, "step_seconds");
    assert!(is_close("tokens_per_second_per_gpu", rate, 1e-9));
    assert!(is_close("days", 300e9 / rate / 8.0 / 86400.0, 1e-9));
    assert!(is_close("cost", 300e9 / rate / 3600.0 * 2.5, 1e-9));
    // Six FLOPs for each parameter, and causal attention in 16 layers of width 2048.
    let flops_a_token = 6.0 * number(&plan, "parameters") + 6.0 * 16.0 * 2048.0 * 2048.0;
    assert!(is_close("mfu", flops_a_token * rate / 989e12, 2e-3), "{}", plan["mfu"]);
    assert_eq!((&plan["regular"], &plan["warnings"]), (&json!(true), &json!([])));
}

#[test]
fn the_default_budget_leaves_room_for_the_driver_and_a_given_one_is_taken_as_it_is() {
    let folder = Folder::new();
    let gibibytes =
        |flags: &str| number(&folder.json(&format!("{SMALL} {flags}")), "budget_bytes") / f64::from(1 << 30);
    assert!((gibibytes("") - 73.6).abs() < 0.01);
    assert!(gibibytes("--target torch") < 71.0);
    assert_eq!(gibibytes("--memory 80GiB"), 80.0);
}

#[test]
fn a_report_warns_of_what_would_mislead() {
    let folder = Folder::new();
    for (flags, words) in [
        ("--cluster h100:8 --train --batch 8 --seq 8192", "our own attention kernels make the step"),
        ("--cluster h100:64", "most of the cluster is idle"),
        ("--cluster h100:4 --train --batch 2 --dp 4", "half of the cluster is idle"),
        ("--cluster h100:4 --mesh pp=2,tp=2 --mark lm_head=(None,pp)", "`pp` is no pipeline"),
        ("--cluster h100:4 --train --batch 2 --pp 4", "the bubble is large"),
        ("--cluster h100:128 --recipe fsdp --batch 128", "a collective over 128 GPUs"),
        ("--cluster h100:4096 --train --batch 4096 --dp 4096", "over 2304 GPUs"),
    ] {
        let line = format!("plan llama-3.2-1b {flags}");
        assert!(warns_of(&folder.json(&line), words) && folder.run(&line).stdout.contains(words), "{flags}");
    }
}

#[test]
fn a_mesh_with_a_context_axis_is_searched_with_its_ring_and_its_zigzag() {
    let folder = Folder::new();
    let line = "plan qwen2.5-7b --train --cluster h100:8 --batch 1 --seq 32768 --mesh cp=8";
    let [alone, with_the_degree] =
        ["", "--cp 8"].map(|flag| number(&folder.json(&format!("{line} {flag}")), "step_seconds"));
    assert!(alone <= with_the_degree * (1.0 + 1e-9), "{alone} and not {with_the_degree}");
}
