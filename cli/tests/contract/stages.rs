//! Pipeline stages: their flags, their report, their files, and every command that runs them.

use std::fs;

use serde_json::{Value, json};
use shardwright::ir::Tensor;
use shardwright::{Tensors, load_tensors, save_tensors};

use crate::Folder;

const LLAMA: &str = "plan llama-3.1-8b --train --cluster h100:16 --batch 32 --seq 4096";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn of_stages(plan: &Value, field: &str) -> Vec<u64> {
    plan["stages"].as_array().unwrap().iter().map(|stage| stage[field].as_u64().unwrap()).collect()
}

#[test]
fn a_pipeline_is_reported_by_its_stages_and_its_schedule() {
    let folder = Folder::new();
    let plan = |schedule: &str| folder.json(&format!("{LLAMA} --pp 4 --dp 2 --tp 2 --schedule {schedule}"));
    let plain = plan("1f1b");
    assert_eq!(plain["degrees"], json!({"dp": 2, "cp": 1, "tp": 2, "ep": 1, "pp": 4}));
    assert_eq!((&plain["schedule"], &plain["virtual_stages"]), (&"1f1b".into(), &1.into()));
    let layers = of_stages(&plain, "layers");
    assert!(layers.iter().sum::<u64>() == 32 && layers[3] < layers[1], "the head is worth two layers: {layers:?}");
    assert_eq!(of_stages(&plain, "peak_bytes").into_iter().max(), plain["peak_bytes"].as_u64());
    assert!(number(&plain["lower_bound"]) < number(&plain["step_seconds"]));

    let interleaved = plan("interleaved --virtual-stages 2");
    assert_eq!(interleaved["virtual_stages"], 2);
    for better in [interleaved, plan("zero-bubble")] {
        assert!(number(&better["bubble_seconds"]) < number(&plain["bubble_seconds"]), "{}", better["schedule"]);
    }

    let one_stage = folder.json(&format!("{LLAMA} --dp 16 --schedule gpipe"));
    assert_eq!((of_stages(&one_stage, "layers"), &one_stage["bubble_seconds"]), (vec![32], &0.0.into()));
    let by_mesh = folder.json(&format!("{LLAMA} --mesh pp=4,dp=2,tp=2 --schedule 1f1b"));
    assert_eq!(by_mesh["step_seconds"], plain["step_seconds"]);
}

#[test]
fn a_pipeline_is_near_its_bound_and_no_narrower_request_beats_that() {
    let folder = Folder::new();
    for (stages, largest_gap) in [("--pp 2", 0.08), ("--pp 4 --memory 30GiB", 0.15)] {
        let open = folder.json(&format!("{LLAMA} {stages}"));
        let bound = number(&open["lower_bound"]);
        let gap = number(&open["step_seconds"]) / bound - 1.0;
        assert!(0.0 < gap && gap < largest_gap, "{stages}: {gap}");
        let narrower = ["--schedule 1f1b", "--schedule zero-bubble", "--virtual-stages 2", "--virtual-stages 8"];
        for flags in narrower.into_iter().chain(["--zero 1 --tp 2", "--zero 3 --micro-batch 2", "--cp 2 --zero 2"]) {
            let plan = folder.json(&format!("{LLAMA} {stages} {flags}"));
            assert!(
                number(&plan["step_seconds"]) > bound,
                "{stages} {flags}: {} is under {bound}",
                plan["step_seconds"]
            );
        }
    }
}

/// The logits dwarf a layer, and only the last stage has them.
#[test]
fn a_pipeline_whose_head_fills_a_stage_is_no_slower_than_with_its_degrees_given() {
    let folder = Folder::new();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 6, "hidden_size": 1024, "intermediate_size": 4096,
        "num_attention_heads": 16, "vocab_size": 256_000, "max_position_embeddings": 8192, "torch_dtype": "bfloat16",
    });
    std::fs::write(folder.path("config.json"), config.to_string()).unwrap();
    let line = "plan config.json --train --cluster h100:128 --batch 512 --seq 8192 --pp 2 --memory 1GiB";
    let step = |flags: &str| number(&folder.json(&format!("{line} {flags}"))["step_seconds"]);
    assert!(step("") <= 1.01 * step("--cp 2 --tp 8"));
}

/// ZeRO 3 gathers the experts on every micro-batch, so the smallest micro-batch is far from the best.
#[test]
fn a_pipeline_takes_larger_micro_batches_where_its_weights_travel() {
    let line = "plan deepseek-v3 --train --cluster h100:2048 --batch 8192 --seq 4096 --pp 2 --tp 1 --cp 1";
    let plan = Folder::new().json(line);
    assert!(number(&plan["micro_batch"]) > 1.0);
    assert!(number(&plan["step_seconds"]) < 1.15 * number(&plan["lower_bound"]), "{}", plan["step_seconds"]);
}

#[test]
fn a_stage_recomputes_by_what_it_has_in_flight() {
    let plan = Folder::new().json(&format!("{LLAMA} --pp 4 --dp 4 --schedule 1f1b --micro-batch 1 --memory 28GiB"));
    let mode = |layer: usize| &plan["training"]["recompute"][format!("model.layers.{layer}")];
    assert!(mode(0) != "none" && mode(31) == "none", "{}", plan["training"]["recompute"]);
    assert!(number(&plan["peak_bytes"]) <= number(&plan["budget_bytes"]));
}

#[test]
fn stages_are_chosen_where_links_are_slow_but_only_if_asked_for() {
    let folder = Folder::new();
    let cluster = "preset = 'h100'\ndevices = 4\ndevices_per_node = 1\n[network]\nbandwidth_per_node = '10 Gb/s'\n";
    fs::write(folder.path("slow.toml"), cluster).unwrap();
    for line in ["plan llama-3.1-8b --train --batch 16 --seq 2048", "plan llama-3.1-70b"] {
        let [usual, auto] = ["", "--pp auto"].map(|flag| folder.json(&format!("{line} --cluster slow.toml {flag}")));
        assert!(usual["degrees"]["pp"] == 1 && auto["degrees"]["pp"] != 1, "{line}");
        assert!(number(&auto["step_seconds"]) < number(&usual["step_seconds"]), "{line}");
    }
    assert_eq!(folder.json("plan llama-3.1-70b --cluster h100:8 --pp auto")["degrees"]["pp"], 1);
}

/// NVIDIA has published runs of this model with this layout.
#[test]
fn the_search_is_no_slower_than_a_published_layout_or_a_fixed_schedule() {
    let folder = Folder::new();
    let seconds = |flags: &str| {
        number(
            &folder.json(&format!("plan llama-3.1-70b --train --cluster h100:64 --batch 128 --seq 8192 {flags}"))["step_seconds"],
        )
    };
    let searched = seconds("--pp 4");
    for fixed in ["--tp 4 --cp 2 --virtual-stages 5 --micro-batch 1", "--schedule zero-bubble"] {
        assert!(searched <= 1.01 * seconds(&format!("--pp 4 {fixed}")), "{fixed}");
    }
}

#[test]
fn a_wider_request_finds_what_a_narrower_one_does() {
    let folder = Folder::new();
    let seconds = |flags: &str| number(&folder.json(&format!("plan mistral --train --seq 4 {flags}"))["step_seconds"]);
    assert!(
        seconds("--batch 8 --cluster h100:32 --pp 4") <= 1.02 * seconds("--batch 8 --cluster h100:32 --pp 4 --dp 8")
    );
    // One stage would have two replicas, which this batch does not allow.
    let flags = "--batch 3 --ranks 2 --micro-batch 1 --accumulate 3 --tp 1 --cp 1 --pp";
    assert_eq!(seconds(&format!("{flags} auto")), seconds(&format!("{flags} 2")));
}

#[test]
fn every_schedule_verifies_beside_the_other_degrees() {
    let folder = Folder::new();
    for flags in [
        "llama3 --train --batch 4 --pp 2 --dp 2 --zero 1 --schedule gpipe --dtype bf16",
        "gpt2 --train --batch 3 --pp 3 --tp 1 --dp 1 --schedule zero-bubble --recompute full",
        "qwen3 --train --batch 6 --pp 2 --tp 2 --virtual-stages 2",
        "llama3 --train --batch 2 --pp 2 --cp 2 --cp-comm ring --zero 3",
        "mistral --batch 2 --pp 2 --tp 2 --max-new-tokens 4",
        "gpt2 --mesh pp=4 --max-new-tokens 4",
    ] {
        let verified = folder.json(&format!("verify {flags} --seq 12"));
        assert!(verified["matches"] == true && verified["plan"]["degrees"]["pp"] != 1, "{flags}");
    }
}

/// Every layer of these reads one mask, or one table of rotations.
#[test]
fn onnx_files_verify_in_stages() {
    let folder = Folder::new();
    for model in ["bert", "gpt2", "llama", "llama23"] {
        let file = format!("{}/../models/onnx/tests/fixtures/{model}.onnx", env!("CARGO_MANIFEST_DIR"));
        for flags in ["--ranks 3 --pp 3", "--ranks 4 --pp 2"] {
            let verified = folder.json(&format!("verify {file} --batch 2 --seq 8 {flags}"));
            assert!(verified["matches"] == true && verified["plan"]["degrees"]["pp"] != 1, "{model} {flags}");
        }
    }
}

#[test]
fn a_checkpoint_resumes_under_any_number_of_stages() {
    let folder = Folder::new();
    let line = |row: u32| format!("{}\n", json!({ "input_ids": Vec::from_iter((0..4 + row).map(|at| row + 3 * at)) }));
    fs::write(folder.path("ids.jsonl"), (0..9).map(line).collect::<String>()).unwrap();
    let losses = |flags: &str| -> Vec<f64> {
        let trained =
            folder.json(&format!("train gpt2 --data ids.jsonl --batch 4 --accumulate 4 --lr 0.01 --clip 1 {flags}"));
        trained["steps"].as_array().unwrap().iter().map(|step| number(&step["loss"])).collect()
    };
    let wanted = losses("--ranks 1 --steps 4");
    let ours = [
        "--ranks 3 --pp 3 --steps 1 --save run",
        "--ranks 4 --pp 2 --tp 2 --steps 2 --resume run --save run",
        "--ranks 1 --steps 3 --resume run --save run",
        "--ranks 2 --pp 2 --steps 4 --resume run --export tuned",
    ];
    let ours = ours.map(losses).concat();
    assert!(ours.len() == 4 && ours.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-4), "{ours:?} {wanted:?}");
    assert_eq!(folder.json("verify tuned --ranks 2 --seq 4")["matches"], true);
}

#[test]
fn a_rank_of_a_partition_has_only_its_stages_weights() {
    let folder = Folder::new();
    folder.json("partition llama3 -o parts --ranks 2 --pp 2 --seq 12 --max-new-tokens 6");
    let [first, last] =
        [0, 1].map(|rank| load_tensors(&folder.path(&format!("parts/rank-{rank}.safetensors"))).unwrap());
    assert!(first.contains_key("model.embed_tokens.weight") && !first.contains_key("model.norm.weight"));
    assert!(last.contains_key("model.norm.weight") && !last.contains_key("model.layers.0.mlp.up_proj.weight"));

    let ids = |what: &str| {
        folder.json(&format!("generate {what} --ignore-eos --prompt shards --max-new-tokens 6"))["ids"].take()
    };
    assert_eq!(ids("parts"), ids("llama3 --ranks 1"));
    let input = Tensors::from([("input_ids".to_owned(), Tensor::from_i32(&[1, 3], &[5, 6, 7]).unwrap())]);
    save_tensors(&input, &folder.path("in")).unwrap();
    let [ours, theirs] = ["parts", "llama3 --ranks 1"].map(|what| {
        folder.json(&format!("run {what} --input in --output out"));
        load_tensors(&folder.path("out")).unwrap()["logits"].to_f32()
    });
    assert_eq!(ours, theirs);
}

/// The fixture is never made anew: every later release must open it as it is.
#[test]
fn a_plan_of_version_4_opens_whole_and_runs() {
    let folder = Folder::new();
    let stored = include_str!("../fixtures/pipeline-plan-v4.json");
    fs::write(folder.path("v4.json"), stored).unwrap();
    let verified = folder.json("verify llama3 --plan v4.json");
    assert_eq!((&verified["matches"], &verified["plan"]["virtual_stages"]), (&true.into(), &2.into()));

    let with = |key: &str, value: Value| {
        let mut file: Value = serde_json::from_str(stored).unwrap();
        file["pipeline"][key] = value;
        file.to_string()
    };
    for (spoilt, says) in [
        (with("stages", json!(0)), "cannot be dealt out"),
        (with("stages", json!(4)), "the cluster is only"),
        (with("cuts", json!([9, 3, 20])), "must ascend"),
        (with("cuts", json!([99999])), "lie within the graph"),
        (with("schedule", json!("1f1b")), "only training under the interleaved schedule"),
        (with("schedule", json!("fast")), "unknown schedule"),
    ] {
        fs::write(folder.path("spoilt.json"), spoilt).unwrap();
        folder.fails("plan llama3 --plan spoilt.json", 2, says);
    }
}

/// As above.
#[test]
fn a_partition_with_a_program_of_version_3_opens_whole_and_runs() {
    let folder = Folder::new();
    folder.copy("tests/fixtures/pipeline-partition-v3", "parts");
    let [ours, theirs] = ["parts", "llama3 --ranks 1"]
        .map(|what| folder.json(&format!("generate {what} --ignore-eos --prompt shards --max-new-tokens 6")));
    assert_eq!((&ours["ids"], &ours["plan"]["degrees"]["pp"]), (&theirs["ids"], &2.into()));
}

#[test]
fn explain_adds_up_and_shows_the_schedule() {
    let folder = Folder::new();
    folder.json(&format!("{LLAMA} --pp 4 --dp 2 --tp 2 --schedule zero-bubble -o plan.json"));
    let explained = folder.json("explain plan.json");
    let sum = |list: &str, field: &str| -> f64 {
        explained[list].as_array().unwrap().iter().map(|row| number(&row[field])).sum()
    };
    assert!((sum("time_by_kind", "seconds") / number(&explained["plan"]["step_seconds"]) - 1.0).abs() < 1e-9);
    assert_eq!(sum("memory_by_kind", "bytes"), number(&explained["plan"]["peak_bytes"]));
    let text = folder.run("explain plan.json").stdout;
    assert!(text.contains("micro-batches in flight") && text.contains("BW"), "{text}");

    folder.json("plan llama3 --train --batch 4 --seq 8 --pp 2 --tp 2 -o small.json");
    folder.json("explain small.json --html page.html");
    assert!(fs::read_to_string(folder.path("page.html")).unwrap().contains("forward: chunk 1, micro-batch 0"));
    folder.json("explain small.json --why model.layers.*.mlp.up_proj");
    for framework in ["torch", "transformers", "jax"] {
        folder.fails(&format!("export small.json --to {framework} -o out"), 2, "2 pipeline stages");
    }
}

#[test]
fn stages_that_cannot_be_had_are_refused_with_a_way_out() {
    let folder = Folder::new();
    for (flags, says) in [
        ("--cluster h100:8 --pp 3", "--pp 3 does not divide the 8 ranks"),
        ("--cluster h100:8 --pp 2 --tp 8", "on each of 2 stages"),
        ("--cluster h100:64 --pp 64", "cannot be cut into 64 stages"),
        ("--cluster h100:8 --train --pp 8 --virtual-stages 4", "32 chunks for 8 interleaved stages"),
        ("--cluster h100:8 --train --pp 2 --virtual-stages 2 --schedule 1f1b", "conflicts with --schedule 1f1b"),
        ("--cluster h100:8 --pp 2 --virtual-stages 2", "applies only to training"),
        ("--cluster h100:8 --train --pp auto --virtual-stages 9223372036854775808", "cannot be cut into"),
        ("--cluster h100:8 --pp 2 --target torch", "has no pipeline stages"),
        ("--cluster h100:8 --pp 2 --mesh tp=8", "conflicts with --pp 2"),
        ("--cluster h100:8 --train --batch 4 --pp 2 --dp 4 --micro-batch 2", "drop --micro-batch"),
    ] {
        folder.fails(&format!("plan llama-3.2-1b {flags}"), 2, says);
    }
    let line = "plan llama-3.2-1b --train --cluster h100:4 --batch 8 --pp 4";
    let error = folder.fails(&format!("{line} --memory 1GiB"), 1, "no plan with 4 stages");
    let advice = error.split("help: ").nth(1).unwrap().split(" would fit").next().unwrap();
    assert_eq!(folder.json(&format!("{line} {advice}"))["degrees"]["pp"], 4);
}

#[test]
fn the_report_says_what_stages_would_gain_on_a_slow_network() {
    let folder = Folder::new();
    fs::write(folder.path("slow.toml"), "preset = \"h100\"\nnodes = 4\n[network]\nbandwidth_per_node = \"25 Gb/s\"\n")
        .unwrap();
    let plan = |flags: &str| folder.json(&format!("plan llama-3.1-70b --train --batch 32 --seq 2048 {flags}"));
    let advice = |plan: &Value| plan["warnings"].to_string().contains("--pp auto finds a plan");
    let [plain, staged] = ["", "--pp auto"].map(|flag| plan(&format!("--cluster slow.toml {flag}")));
    let gain = 100.0 * (number(&plain["step_seconds"]) / number(&staged["step_seconds"]) - 1.0);
    assert!(plain["warnings"].to_string().contains(&format!("{gain:.0}% faster")), "{}", plain["warnings"]);
    assert!(advice(&plain) && !advice(&staged));
}

#[test]
fn the_timeline_of_a_long_step_skips_no_pass_at_its_ends() {
    let folder = Folder::new();
    let flags = "llama-3.1-8b --train --cluster h100:4 --batch 64 --pp 4 --schedule zero-bubble --micro-batch 1";
    folder.json(&format!("plan {flags} --recompute none -o plan.json"));
    let text = folder.run("explain plan.json").stdout;
    let rows: Vec<&str> = text.lines().filter(|line| line.starts_with("1 ") && line.contains(" ~ ")).collect();
    let start = rows[0].split(' ').find(|word| word.contains('F')).unwrap();
    let mut passes: Vec<char> = start.chars().filter(|&letter| letter != '.').collect();
    passes.dedup();
    assert!(String::from_iter(passes).contains(&"FBW".repeat(6)), "{text}");
}
