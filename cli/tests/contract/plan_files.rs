//! Saved plans: they run as they were planned, and are checked when they are loaded.

use std::fs;

use serde_json::{Value, json};

use crate::Folder;

const FLAGS: &str = "--mesh dp=2,tp=2 --recipe fsdp+tp --batch 2 --seq 12 --max-new-tokens 6";

/// A folder with `plan.json`, and that file's text.
fn saved() -> (Folder, String) {
    let folder = Folder::new();
    folder.json(&format!("plan llama3 {FLAGS} -o plan.json"));
    let text = fs::read_to_string(folder.path("plan.json")).unwrap();
    (folder, text)
}

#[test]
fn a_saved_plan_is_the_same_plan() {
    let (folder, text) = saved();
    assert_eq!(folder.json("plan llama3 --plan plan.json -o again.json"), folder.json(&format!("plan llama3 {FLAGS}")));
    assert_eq!(fs::read_to_string(folder.path("again.json")).unwrap(), text);
    assert_eq!(folder.json("verify llama3 --plan plan.json")["matches"], true);
    let ids = |flags| folder.json(&format!("generate llama3 --ignore-eos {flags} --prompt shards"))["ids"].take();
    assert_eq!(ids("--plan plan.json"), ids("--ranks 1 --max-new-tokens 6"));
}

#[test]
fn a_plan_is_refused_for_what_it_was_not_made_for() {
    let (folder, _) = saved();
    folder.fails("plan qwen3 --plan plan.json", 2, "does not suit this model");
    folder.fails("plan llama3 --plan plan.json --ranks 4 --memory 1g", 2, "--plan conflicts with --ranks, --memory");
    folder.fails("generate llama3 --plan plan.json --prompt a b c", 2, "too long");
    folder.fails("generate llama3 --plan plan.json --prompt a --max-new-tokens 99", 2, "too long");
    folder.fails("plan llama3 --plan missing.json", 2, "missing.json");
}

#[test]
fn a_spoilt_or_newer_plan_is_refused() {
    let (folder, text) = saved();
    let with = |key: &str, value: Value| {
        let mut file: Value = serde_json::from_str(&text).unwrap();
        file[key] = value;
        file.to_string()
    };
    for (spoilt, says) in [
        (text.replacen("all-gather[dp]", "all-gather[tp]", 1), "the plan is wrong at"),
        (text.replacen("all-gather[dp]", "slice[dp]", 1), "the plan is wrong at"),
        (text.replacen("sum(tp)", "max(tp)", 1), "the plan is wrong at"),
        (text[..text.len() / 2].to_owned(), "not a valid plan file"),
        (with("version", json!(999)), "upgrade"),
        (with("memory", json!(1000)), "over its own budget"),
        (with("stagse", json!([])), "stagse"),
        ("{}".to_owned(), "not a plan file"),
    ] {
        fs::write(folder.path("spoilt.json"), spoilt).unwrap();
        folder.fails("verify llama3 --plan spoilt.json", 2, says);
    }
}

/// The fixture is never made anew: every later release must open it as it is.
#[test]
fn a_plan_of_version_1_opens_whole_and_runs() {
    let (folder, stored) = (Folder::new(), include_str!("../fixtures/plan-v1.json"));
    fs::write(folder.path("v1.json"), stored).unwrap();
    let plan = folder.json("plan llama3 --plan v1.json");
    assert_eq!(plan["layouts"]["model.layers.0.mlp.down_proj.weight"], "(dp, tp)");
    assert_eq!(plan["hints"].as_array().unwrap().len(), 1);
    let ids = |flags| folder.json(&format!("generate llama3 --ignore-eos {flags} --prompt shards"))["ids"].take();
    assert_eq!(ids("--plan v1.json"), ids("--ranks 1 --max-new-tokens 6"));
}

/// As above. It has two micro-batches, recompute, and ZeRO over tensor parallelism.
#[test]
fn a_training_plan_of_version_1_opens_whole_and_runs() {
    let (folder, stored) = (Folder::new(), include_str!("../fixtures/training-plan-v1.json"));
    fs::write(folder.path("v1.json"), stored).unwrap();
    let verified = folder.json("verify llama3 --plan v1.json");
    let training = &verified["plan"]["training"];
    assert_eq!((&verified["matches"], &training["accumulation"]), (&true.into(), &2.into()));
    assert_eq!(training["recompute"]["model.layers.1"], "selective");
    assert_eq!(training["zero"]["model.layers.0.mlp.up_proj.weight"], 3);
    folder.fails("generate llama3 --plan v1.json --prompt a", 2, "a plan that trains cannot generate");
    for (from, to, says) in [
        ("\"accumulation\": 2", "\"accumulation\": 3", "do not divide its batch"),
        ("\"stage\": 3", "\"stage\": 4", "must be 1, 2 or 3"),
        (
            "\"recompute\": \"selective\",\n              \"gradient\"",
            "\"recompute\": \"full\", \"gradient\"",
            "conflicts with",
        ),
        ("reduce-scatter[dp]", "slice[dp]", "the plan is wrong at"),
    ] {
        assert!(stored.contains(from), "{from}");
        fs::write(folder.path("spoilt.json"), stored.replacen(from, to, 1)).unwrap();
        folder.fails("plan llama3 --plan spoilt.json", 2, says);
    }
}

#[test]
fn a_training_step_prints_after_each_pass() {
    let folder = Folder::new();
    let after = |pass: &str| {
        let flags = "--train --mesh dp=2 --recipe fsdp --dtype bf16 --recompute full --accumulate 2 --batch 4 --seq 8";
        folder.run(&format!("plan llama3 {flags} --print-after {pass}")).stdout
    };
    let signs = [
        ("partition", "_backward"),
        ("amp", "= master"),
        ("recompute", "# recompute"),
        ("zero", "reduce-scatter"),
        ("gradient-merge", "f32[48] (dp) = gradient"),
    ];
    for (done, (pass, _)) in signs.iter().enumerate() {
        let program = after(pass);
        assert!(
            signs.iter().enumerate().all(|(index, sign)| program.contains(sign.1) == (index <= done)),
            "{pass}\n{program}"
        );
    }
    folder.fails("plan llama3 --zero 3", 2, "--zero applies only to training");
    folder.fails("plan llama3 --print-after zero", 2, "does not train");
}
