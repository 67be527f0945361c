//! Each refusal's `help:` works when it is followed once, and a hint wins where the docs say so.

use std::fs;

use serde_json::{Value, json};

use crate::Folder;

/// The first text in backquotes after `help:`.
fn advised(error: &str) -> &str {
    error.split("help:").nth(1).unwrap().split('`').nth(1).unwrap()
}

fn edit(folder: &Folder, file: &str, change: impl FnOnce(&mut Value)) {
    let mut fields: Value = serde_json::from_slice(&fs::read(folder.path(file)).unwrap()).unwrap();
    change(&mut fields);
    fs::write(folder.path(file), fields.to_string()).unwrap();
}

#[test]
fn any_plan_is_one_step_from_a_tp_plan() {
    let folder = Folder::new();
    let model = "plan llama-3.1-8b --cluster h100:8";
    for flags in ["", "--batch 64", "--target torch --batch 64", "--train --batch 8", "--recipe fsdp --batch 8"] {
        folder.json(&format!("{model} {flags} -o plan.json"));
        let error = folder.fails("export plan.json --to transformers", 2, "help: plan again");
        folder.json(&format!("{model} {} -o plan.json", advised(&error)));
        folder.json("export plan.json --to transformers");
    }
}

#[test]
fn a_smaller_batch_is_advised_only_where_it_can_help() {
    let folder = Folder::new();
    let too_large =
        folder.fails("plan llama-3.1-70b --cluster h100:2 --mesh tp=2 --train --seq 128", 1, "larger devices");
    assert!(!too_large.contains("smaller batch"), "{too_large}");
    let model = "plan llama-3.1-8b --cluster h100:2 --mesh tp=2";
    folder.fails(&format!("{model} --batch 512 --seq 8192"), 1, "a smaller batch or length");
    folder.json(&format!("{model} --batch 1 --seq 128"));
}

#[test]
fn the_memory_that_is_advised_fits() {
    let folder = Folder::new();
    for flag in ["--memory", "--param-memory"] {
        let error = folder.fails(&format!("plan llama3 --mesh tp=2 {flag} 1KiB"), 1, " would fit");
        let advice = error.split("help: ").nth(1).unwrap().trim_end_matches(" would fit");
        folder.json(&format!("plan llama3 --mesh tp=2 {advice}"));
    }
}

#[test]
fn a_misspelt_key_is_corrected_and_an_unknown_one_is_noted() {
    let folder = Folder::new();
    edit(&folder, "llama3/config.json", |config| {
        let rope = config["rope_parameters"].as_object_mut().unwrap();
        let factor = rope.remove("factor").unwrap();
        rope.extend([("facter".into(), factor), ("attn_factor".into(), json!(0.9))]);
    });
    let error = folder.fails("plan llama3", 2, "has no key `facter`");
    let config = fs::read_to_string(folder.path("llama3/config.json")).unwrap();
    fs::write(folder.path("llama3/config.json"), config.replace("facter", advised(&error))).unwrap();
    let planned = folder.run("plan llama3");
    assert_eq!(planned.status, Some(0));
    assert!(
        planned.stderr.starts_with("note: the rotary type `llama3` has no key `attn_factor`"),
        "{}",
        planned.stderr
    );
}

#[test]
fn settings_of_generation_that_are_not_applied_are_named() {
    let folder = Folder::new();
    let line = "generate llama3 --ranks 1 --prompt a --max-new-tokens 1";
    edit(&folder, "llama3/generation_config.json", |config| {
        (config["num_beams"], config["top_k"], config["min_length"]) = (json!(1), json!(5), json!(0));
    });
    assert_eq!(folder.json(line)["notes"], json!([]));
    edit(&folder, "llama3/generation_config.json", |config| {
        (config["do_sample"], config["repetition_penalty"]) = (json!(true), json!(1.1));
    });
    assert!(folder.run(line).stderr.contains("we do not: top_k=5, do_sample=true, repetition_penalty=1.1\n"));
}

/// Overwrites one element of a stored weight, with the upper half of an f32.
fn set_element(folder: &Folder, weight: &str, index: usize, value: f32) {
    let path = folder.path("llama3/model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    assert_eq!(header[weight]["dtype"], "BF16");
    let at = start + header[weight]["data_offsets"][0].as_u64().unwrap() as usize + 2 * index;
    bytes[at..at + 2].copy_from_slice(&value.to_le_bytes()[2..]);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_weight_is_named_by_every_command_that_runs_it() {
    let folder = Folder::new();
    let name = "model.layers.1.mlp.up_proj.weight";
    set_element(&folder, name, 3, f32::NAN);
    fs::write(folder.path("a.txt"), "one two three").unwrap();
    let train = "train llama3 --data a.txt --steps 9";
    for line in
        ["verify llama3", "verify llama3 --train", "generate llama3 --prompt a", train, &format!("{train} --dtype f16")]
    {
        let ran = folder.run(&format!("{line} --ranks 2"));
        assert_eq!(ran.status, Some(1), "{line}");
        assert!(ran.stderr.contains(&format!("the weight `{name}` holds NaN, at element 3")), "{line}\n{}", ran.stderr);
    }
}

#[test]
fn a_weight_that_f16_cannot_hold_is_named() {
    let folder = Folder::new();
    set_element(&folder, "model.norm.weight", 0, 1_048_576.0);
    let ran = folder.run("verify llama3 --ranks 2 --dtype f16");
    assert!(ran.stderr.contains("`model.norm.weight` holds 1048576") && ran.stderr.contains("use --dtype bf16"));
    folder.json("verify llama3 --ranks 2 --dtype bf16");
}

#[test]
fn a_checkpoint_is_no_model_until_it_is_exported() {
    let folder = Folder::new();
    fs::write(folder.path("a.txt"), "one two three").unwrap();
    fs::create_dir(folder.path("llama3/additional_chat_templates")).unwrap();
    fs::write(folder.path("llama3/additional_chat_templates/tool_use.jinja"), "tools").unwrap();
    folder.json("train llama3 --ranks 1 --data a.txt --steps 1 --save run");
    assert!(folder.run("generate run --prompt a").stderr.contains("with --resume, its --steps and --export"));
    folder.json("train llama3 --ranks 1 --resume run --steps 1 --export tuned");
    folder.json("generate tuned --ranks 1 --prompt a --max-new-tokens 1");
    assert_eq!(fs::read(folder.path("tuned/additional_chat_templates/tool_use.jinja")).unwrap(), b"tools");
}

#[test]
fn a_run_that_overflows_f16_for_good_fails_and_exports_nothing() {
    let folder = Folder::new();
    fs::write(folder.path("a.txt"), "Each rank holds a shard, and the shards make the whole.").unwrap();
    let line = "train llama3 --ranks 2 --data a.txt --steps 60 --dtype f16 --export tuned";
    let ran = folder.run(&format!("{line} --lr 1e4"));
    assert_eq!(ran.status, Some(1));
    assert!(ran.stderr.contains("training diverged") && ran.stderr.contains("help: lower --lr"), "{}", ran.stderr);
    assert!(!folder.path("tuned/model.safetensors").exists());
    folder.json(&format!("{line} --lr 1e-3"));
}

#[test]
fn a_mark_on_a_weight_wins_over_any_recipe_and_stage() {
    let folder = Folder::new();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/qwen2/config.json");
    fs::copy(model, folder.path("qwen2.json")).unwrap();
    let mut refused = Vec::new();
    for flags in
        ["--zero 0", "--zero 1", "--zero 3", "--recipe ddp", "--recipe ddp --zero 2", "--recipe tp", "--recipe fsdp+tp"]
    {
        for weight in ["self_attn.q_proj", "mlp.up_proj"] {
            for layout in ["(tp,dp)", "(dp,None)", "(None,dp)", "(None,tp)", "(None,None)"] {
                let mark = format!("--mark model.layers.*.{weight}.weight={layout}");
                let line = format!("verify qwen2.json --mesh dp=2,tp=2 --train --batch 2 --seq 4 {flags} {mark}");
                refused.extend((folder.run(&line).status != Some(0)).then_some(line));
            }
        }
    }
    assert!(refused.is_empty(), "{}", refused.join("\n"));
}
