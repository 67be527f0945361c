//! `size`, as a user meets it. `cargo xtask exports` gives its commands to the engines.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::Folder;

const DENSE: &str = "size llama-3.1-70b --input-len 4000 --output-len 1000";
const ROUTED: &str = "size deepseek-v3 --input-len 4000 --output-len 1000";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The words that a script gives to its server.
fn words(folder: &Folder, script: &str, variables: &[(&str, &str)]) -> Vec<String> {
    let stand_ins = r#"vllm() { printf '%s\0' "$@"; }; python3() { vllm "$@"; }"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{stand_ins}\n{script}"), "sh", "--port", "1"]).current_dir(folder.path(""));
    let output = shell.envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{script}");
    String::from_utf8(output.stdout).unwrap().split_terminator('\0').map(str::to_owned).collect()
}

#[test]
fn an_answer_meets_its_targets_ends_with_its_command_and_opens_as_it_was_saved() {
    let folder = Folder::new();
    for question in ["h200 --rate 20", "h200:32", "h200:16 --concurrency 37", "h200:32 --disaggregate on"] {
        for (model, target) in [(DENSE, "vllm"), (ROUTED, "sglang")] {
            let line = format!("{model} --cluster {question} --ttft 3s --tpot 40ms --price 2.5 --target {target}");
            let answer = folder.json(&format!("{line} -o plan.json --html page.html"));
            let best = &answer["best"];
            assert!(number(&best["ttft_seconds"]) <= 3.0 && number(&best["tpot_seconds"]) <= 0.04, "{line}");
            let gpus = |pool: &Value| {
                ["dp", "tp", "pp"].iter().map(|axis| number(&pool["degrees"][axis])).product::<f64>()
                    * number(&pool["replicas"])
            };
            assert_eq!(number(&best["gpus"]), gpus(best) + best.get("prefill").map_or(0.0, gpus));
            let tokens = number(&best["tokens_per_second_per_gpu"]) * number(&best["gpus"]);
            assert!((tokens / number(&best["requests_per_second"]) - 1000.0).abs() < 1e-6);
            assert_eq!(best["disaggregated"], answer["warnings"].to_string().contains("unvalidated"));
            assert!(answer["frontier"].as_array().unwrap().contains(best));

            let command = answer["command"].as_str().unwrap();
            assert!(folder.run(&line).stdout.ends_with(command));
            assert!(folder.run(&format!("export plan.json --to {target}")).stdout.ends_with(command));
            assert_eq!(folder.json("explain plan.json"), answer, "{line}");
            assert!(fs::read_to_string(folder.path("page.html")).unwrap().contains("<circle"));
        }
    }
}

#[test]
fn the_report_and_the_scripts_read_as_they_did() {
    let folder = Folder::new();
    insta::assert_snapshot!(
        "report",
        folder.run(&format!("{DENSE} --cluster h100 --rate 20 --ttft 2s --tpot 30ms --price 2.5")).stdout
    );
    for target in ["vllm", "sglang"] {
        folder.json(&format!("{ROUTED} --cluster h200:32 --dp 16 --ep 16 --tp 1 --kv-dtype fp8 --disaggregate on --target {target} -o plan.json"));
        let script = folder.run(&format!("export plan.json --to {target}")).stdout;
        insta::assert_snapshot!(target, script);
        let words = words(&folder, &script, &[("POOL", "decode"), ("NODE_RANK", "1"), ("HEAD", "first")]).join(" ");
        assert!(words.contains("--nnodes 2 --node-rank 1") && words.ends_with("--port 1"), "{words}");
    }
}

#[test]
fn a_million_tokens_cost_the_gpus_hours_at_the_rate_that_was_asked() {
    let best = &Folder::new().json(&format!("{DENSE} --cluster h100 --rate 0.01 --price 3"))["best"];
    let expected = 3.0 * number(&best["gpus"]) / 3600.0 * 1e6 / (0.01 * 1000.0);
    assert!((number(&best["cost_per_million_tokens"]) / expected - 1.0).abs() < 1e-9);
}

#[test]
fn a_models_name_stays_one_word_of_the_script_and_text_in_the_page() {
    let folder = Folder::new();
    let name = "it's$(touch${IFS}x);`id`\"<b>";
    folder.copy("../models/tests/fixtures/llama3", name);
    let answer = folder.json(&format!("size {name} --cluster h100:1 --input-len 8 --output-len 8 --html page.html"));
    assert_eq!(words(&folder, answer["command"].as_str().unwrap(), &[])[..2], ["serve", name]);
    assert!(!folder.path("x").exists() && !fs::read_to_string(folder.path("page.html")).unwrap().contains("<b>"));
}

#[test]
fn the_command_loads_the_weights_that_were_priced() {
    let folder = Folder::new();
    let command = |flags: &str| folder.json(&format!("{DENSE} --cluster h100:4 {flags}"))["command"].to_string();
    assert!(command("--weight-dtype fp8").contains("--quantization fp8"));
    assert!(command("--weight-dtype int4").contains("${MODEL:?}"));
    assert!(command("").contains("meta-llama/Llama-3.1-70B") && !command("").contains("--quantization"));
}

#[test]
fn what_nothing_meets_is_named_with_advice_that_works() {
    let folder = Folder::new();
    for (cluster, limits, says) in [
        ("h100:8", "--tpot 1ms", "meets --tpot 1.00 ms"),
        ("h100:8", "--ttft 10ms", "meets --ttft 10.0 ms"),
        ("h100 --rate 5", "--ttft 1ms --tpot 1ms", "meets --ttft 1.00 ms or --tpot"),
        ("h100:8 --concurrency 200", "--tpot 10ms", "the least time per token is"),
        ("h100:8 --tpot 30ms", "--rate 100", "there are 8"),
        ("h100:32 --rate 5", "--tpot 1ms", "the least time per token is"),
        ("h100:32 --rate 5", "--tpot 14ms", "GPUs, which meet the limits"),
    ] {
        let error = folder.fails(&format!("{DENSE} --cluster {cluster} {limits}"), 1, says);
        let advice = error.rsplit("use ").next().unwrap().split(';').next().unwrap();
        folder.json(&format!("{DENSE} --cluster {cluster} {advice}"));
    }
    for (flags, status, says) in
        [("", 1, "no replica has room"), ("--tp 4", 2, "needs more GPUs"), ("--disaggregate on", 1, "room")]
    {
        let error = folder.fails(&format!("{DENSE} --cluster h100:1 {flags}"), status, says);
        let gpus = error.split("--cluster to ").nth(1).unwrap().split(' ').next().unwrap();
        folder.json(&format!("{DENSE} --cluster h100:{gpus} {flags}"));
    }
}

#[test]
fn bad_lengths_rates_and_units_are_refused_by_name() {
    let folder = Folder::new();
    for (flags, says) in [
        ("--tpot 30", "has no unit"),
        ("--tpot 30mb", "unknown unit"),
        ("--ttft -2s", "is negative"),
        ("--ttft 0s", "out of range"),
        ("--rate 0", "--rate must be above 0"),
        ("--rate nan", "--rate must be above 0"),
        ("--rate fast", "requests a second"),
        ("--rate 1 --concurrency 4", "conflicts"),
        ("--concurrency 99999999999", "--concurrency must be from 1"),
        ("--tp 7", "tp must divide the attention heads"),
        ("--ep 2", "the model has no experts"),
        ("--cp 2", "no context parallelism"),
        ("--dtype f32", "16 bits"),
        ("--matmul-dtype fp8", "add --weight-dtype fp8"),
        ("--memory 1TiB", "more than the GPU's"),
        ("--target torch", "use vllm or sglang"),
        ("-o same --html same", "a file of their own"),
    ] {
        folder.fails(&format!("{DENSE} --cluster h100:8 {flags}"), 2, says);
    }
    folder.fails("size llama-3.1-8b --cluster h100 --input-len 131072 --output-len 1", 2, "131072 positions");
    folder.fails("size llama-3.1-8b --cluster h100 --input-len 0 --output-len 1", 2, "above 0");
    folder.fails("plan llama-3.1-8b --cluster h100 --target vllm", 2, "shardwright size");
}

/// The fixture is never made anew: every later release must open it as it is.
#[test]
fn a_deployment_of_version_1_opens_and_a_damaged_one_is_refused() {
    let folder = Folder::new();
    let text = include_str!("../fixtures/deployment-v1.json");
    fs::write(folder.path("plan.json"), text).unwrap();
    let best = &folder.json("explain plan.json")["best"];
    assert_eq!(best["degrees"], json!({ "dp": 8, "cp": 1, "tp": 1, "ep": 8, "pp": 1 }));
    assert_eq!(best["disaggregated"], true);
    folder.fails("export plan.json --to sglang", 2, "use --to vllm");
    folder.fails("export plan.json --to vllm --model llama-3.1-8b", 2, "again for this model");
    folder.fails("plan deepseek-v3 --plan plan.json", 2, "a deployment from `size`");

    for (pointer, value, says) in [
        ("/version", json!(2), "this release reads up to 1"),
        ("/pool/tp", json!(3), "tp must divide"),
        ("/pool/replicas", json!(0), "out of range"),
        ("/prefill_pool/busy", json!(1.5), "out of range"),
        ("/question/input_len", json!(0), "--input-len"),
        ("/question/tpot_seconds", json!(-1), "no possible time"),
        ("/question/memory", json!(1), "no room"),
        ("/target", json!("native"), "no inference server"),
    ] {
        let mut file: Value = serde_json::from_str(text).unwrap();
        *file.pointer_mut(pointer).unwrap() = value;
        fs::write(folder.path("damaged.json"), file.to_string()).unwrap();
        folder.fails("explain damaged.json", 2, says);
    }
}
