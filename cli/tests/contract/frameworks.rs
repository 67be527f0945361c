//! Plans for Megatron and torchtitan, as a user meets them. `cargo xtask exports` gives their exports to the frameworks.

use std::fs;

use serde_json::{Value, json};

use crate::Folder;

const DENSE: &str = "plan llama-3.1-70b --train --cluster h100:64 --batch 128 --seq 8192";
const ROUTED: &str = "plan qwen3-30b-a3b --train --cluster h100:32 --batch 128 --seq 8192";
const TARGETS: [&str; 2] = ["megatron", "torchtitan"];

fn seconds(plan: &Value) -> f64 {
    plan["step_seconds"].as_f64().unwrap()
}

#[test]
fn a_plan_fits_beats_the_usual_layouts_and_opens_as_it_was_saved() {
    let folder = Folder::new();
    for line in TARGETS.iter().flat_map(|target| [DENSE, ROUTED].map(|plan| format!("{plan} --target {target}"))) {
        let plan = folder.json(&format!("{line} -o plan.json"));
        assert!(plan["peak_bytes"].as_u64() <= plan["budget_bytes"].as_u64());
        let recipes = plan["recipes"].as_array().unwrap();
        assert!(recipes.iter().any(|recipe| recipe["fits"] == true));
        for recipe in recipes {
            assert_eq!(recipe["fits"], recipe["peak_bytes"].as_u64() <= plan["budget_bytes"].as_u64());
            assert!(recipe["fits"] == false || seconds(recipe) >= plan["lower_bound"].as_f64().unwrap(), "{line}");
        }
        let model = plan["model"].as_str().unwrap();
        assert_eq!(folder.json(&format!("plan {model} --plan plan.json")), plan);
        assert_eq!(folder.json("explain plan.json --html page.html")["plan"], plan);
        assert!(fs::read_to_string(folder.path("page.html")).unwrap().contains(model));
    }
}

#[test]
fn the_exports_carry_every_degree() {
    let folder = Folder::new();
    let fixed =
        "--tp 2 --cp 2 --ep 8 --pp 2 --virtual-stages 3 --micro-batch 1 --recompute selective --cp-comm all-gather";
    for target in TARGETS {
        folder.json(&format!("{ROUTED} --target {target} {fixed} -o plan.json"));
        insta::assert_snapshot!(target, folder.run(&format!("export plan.json --to {target}")).stdout);
        folder.fails("export plan.json --to torch", 2, &format!("use --to {target}"));
    }
    folder.json("plan llama-3.1-8b --train --cluster h100:8 --batch 8 -o native.json");
    folder.fails("export native.json --to megatron", 2, "--target megatron");
}

#[test]
fn a_models_name_stays_within_a_comment() {
    let folder = Folder::new();
    folder.json("plan llama3 --train --cluster h100:2 --batch 2 --seq 32 --target torchtitan -o plan.json");
    let mut file: Value = serde_json::from_slice(&fs::read(folder.path("plan.json")).unwrap()).unwrap();
    file["model"] = "x\nraise SystemExit\r\"\"\"".into();
    file["description"] = fs::read_to_string(folder.path("llama3/config.json")).unwrap().into();
    fs::write(folder.path("plan.json"), file.to_string()).unwrap();
    let text = folder.json("export plan.json --to torchtitan")["text"].as_str().unwrap().to_owned();
    let named: Vec<&str> = text.split(['\n', '\r']).filter(|line| line.contains("SystemExit")).collect();
    assert!(matches!(named[..], [line] if line.starts_with("# Planned for x?raise")), "{text}");
}

#[test]
fn a_model_is_one_of_torchtitans_only_if_all_its_sizes_are() {
    let folder = Folder::new();
    for (inner, is_built_in) in [(14336, true), (28672, false)] {
        let sizes = json!({
            "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "vocab_size": 128256,
            "intermediate_size": inner, "num_attention_heads": 32, "num_key_value_heads": 8,
        });
        fs::write(folder.path("config.json"), sizes.to_string()).unwrap();
        folder.json("plan config.json --train --cluster h100:8 --batch 8 --target torchtitan -o plan.json");
        assert_eq!(folder.run("export plan.json --to torchtitan").stdout.contains("\"8B\""), is_built_in);
    }
}

#[test]
fn overlap_off_is_slower_and_leaves_its_flags_out() {
    let folder = Folder::new();
    let with = |overlap: &str| {
        let plan = folder.json(&format!("{DENSE} --target megatron --tp 8 --overlap {overlap} -o plan.json"));
        (seconds(&plan), folder.run("export plan.json --to megatron").stdout)
    };
    let [(on, its_flags), (off, other_flags)] = ["on", "off"].map(with);
    assert!(off > 1.02 * on);
    assert!(its_flags.contains("--tp-comm-overlap") && !other_flags.contains("--tp-comm-overlap"));
}

#[test]
fn what_a_framework_cannot_do_is_refused_with_advice_that_works() {
    let folder = Folder::new();
    let plan = format!("{DENSE} --target torchtitan");
    for (flags, says) in [
        ("--tp 16", "tp must divide the KV heads"),
        ("--cp 2 --cp-comm ring", "does not have --cp-comm ring"),
        ("--pp 4 --schedule zero-bubble", "does not have --schedule zero-bubble"),
        ("--style lm_head=colwise", "takes no hints"),
        ("--lora-rank 8", "use the target torch"),
        ("--dtype f32", "16 bits"),
    ] {
        folder.fails(&format!("{plan} {flags}"), 2, says);
    }
    folder.fails("plan llama-3.1-8b --cluster h100:8 --target megatron", 2, "add --train");
    folder.fails("verify llama3 --train --cluster h100:2 --target megatron", 2, "megatron");

    let small = "plan llama-3.1-70b --train --batch 128 --seq 8192 --target megatron";
    let error = folder.fails(&format!("{small} --cluster h100:8"), 1, "the smallest needs");
    let ranks = error.split("help: use ").nth(1).unwrap().split(' ').next().unwrap();
    folder.json(&format!("{small} --cluster h100:{ranks}"));
}

/// The fixture is never made anew: every later release must open it as it is.
#[test]
fn a_plan_of_version_1_opens_and_a_damaged_one_is_refused() {
    let folder = Folder::new();
    let text = include_str!("../fixtures/framework-plan-v1.json");
    fs::write(folder.path("plan.json"), text).unwrap();
    let plan = folder.json("plan mixtral-8x7b --plan plan.json");
    assert_eq!(plan["degrees"], json!({ "dp": 8, "cp": 1, "tp": 2, "ep": 8, "pp": 4 }));
    folder.fails("plan llama-3.1-8b --plan plan.json", 2, "plan again for this model");

    for (pointer, value, says) in [
        ("/version", json!(2), "this release reads up to 1"),
        ("/setup/tp", json!(3), "the number of GPUs"),
        ("/setup/chunks", json!([]), "all the layers"),
        ("/workload/batch", json!(0), "plan again"),
        ("/workload/seq", json!(0), "sequence"),
        ("/workload/expert_imbalance", json!(-1), "imbalance"),
        ("/target", json!("native"), "another format"),
    ] {
        let mut file: Value = serde_json::from_str(text).unwrap();
        *file.pointer_mut(pointer).unwrap() = value;
        fs::write(folder.path("damaged.json"), file.to_string()).unwrap();
        folder.fails("explain damaged.json", 2, says);
    }
}
