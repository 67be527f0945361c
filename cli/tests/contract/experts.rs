//! Mixtures of experts and quantised weights, as a user meets them.

use serde_json::json;
use shardwright::ir::Tensor;
use shardwright::{Tensors, load_tensors, save_tensors};

use crate::Folder;

const MIXTRAL: &str = "plan mixtral-8x7b --cluster h100:8 --batch 64 --seq 512";

fn with_experts() -> Folder {
    let folder = Folder::new();
    for model in ["gpt_oss", "deepseek_v3"] {
        folder.copy(&format!("../models/tests/fixtures/families/{model}"), model);
    }
    folder
}

#[test]
fn ep_is_kept_to_and_never_beats_the_search() {
    let folder = Folder::new();
    let free = folder.json(MIXTRAL);
    for ep in [1, 2, 4, 8] {
        let fixed = folder.json(&format!("{MIXTRAL} --ep {ep}"));
        assert_eq!(fixed["degrees"]["ep"], ep);
        assert!(fixed["step_seconds"].as_f64() >= free["lower_bound"].as_f64().map(|bound| bound * 0.999));
    }
    folder.fails(&format!("{MIXTRAL} --ep 3"), 2, "--ep 3 does not divide the 8 ranks");
    folder.fails("plan llama-3.1-8b --cluster h100:8 --ep 2", 2, "experts");
}

#[test]
fn training_finds_an_ep_that_takes_only_a_part_of_a_node() {
    let folder = Folder::new();
    let flags = "plan deepseek-v3 --train --cluster h100:512 --batch 2048 --seq 4096";
    let free = folder.json(&format!("{flags} -o plan.json"));
    let seconds = free["step_seconds"].as_f64().unwrap();
    let by_node = folder.json(&format!("{flags} --ep 8"))["step_seconds"].as_f64().unwrap();
    assert_eq!(free["degrees"]["ep"], 4);
    assert!(seconds < by_node / 1.02, "{seconds} s, and {by_node} s with ep 8");
    assert!(seconds <= 1.01 * free["lower_bound"].as_f64().unwrap());
    let text = folder.run("plan deepseek-v3 --plan plan.json").stdout;
    assert!(text.contains("of optimal, among plans with the same ep in all layers"), "{text}");
    assert_eq!(free["bound_for_one_ep"], true);
}

#[test]
fn the_bound_is_not_said_to_be_for_one_ep_where_each_was_not_searched() {
    let folder = Folder::new();
    let flags = "plan mixtral-8x7b --train --cluster h100:32 --mesh a=4,b=8 --batch 32 --seq 2048";
    let text = folder.run(flags).stdout;
    assert!(text.contains("optimal") && !text.contains("same ep"), "{text}");
    assert!(folder.json(flags).get("bound_for_one_ep").is_none());
}

#[test]
fn no_searched_ep_cuts_an_axis_that_a_hint_names() {
    let folder = Folder::new();
    let flags = "plan qwen3-30b-a3b --train --batch 128 --seq 4096 --dp 32 --mark model.layers.*.mlp=(dp,None,None)";
    for stages in ["--cluster h100:32 --pp 1", "--cluster h100:64 --pp 2 --zero 1"] {
        assert_eq!(folder.json(&format!("{flags} {stages}"))["mesh"], json!([{"name": "dp", "size": 32}]), "{stages}");
    }
}

#[test]
fn training_finds_an_ep_whose_mesh_has_four_axes() {
    let plan = Folder::new().json("plan gpt-oss-120b --train --pp 1 --cluster h200:128 --batch 128 --seq 4096 --cp 4");
    assert_eq!(plan["degrees"], json!({"dp": 16, "cp": 4, "tp": 2, "ep": 4, "pp": 1}));
}

#[test]
fn training_finds_an_ep_at_degrees_that_lose_with_any_other() {
    let folder = Folder::new();
    // With ep 8, two layers' gathered experts leave these degrees too little room.
    let flags = "plan deepseek-v3 --train --cluster h100:256 --batch 256 --seq 4096 --tp 1 --pp 1";
    let fixed = folder.json(&format!("{flags} --cp 1 --ep 16"))["step_seconds"].as_f64().unwrap();
    let free = folder.json(flags);
    assert!(free["step_seconds"].as_f64().unwrap() <= 1.01 * fixed);
    let hurried = folder.json(&format!("{flags} --cp 1 --time-limit 0.001"));
    assert_eq!(hurried["timed_out"], true);
    assert!([free, hurried].iter().all(|plan| plan["lower_bound"].as_f64().unwrap() <= fixed));
}

#[test]
fn training_finds_an_ep_where_nothing_fits_without_one() {
    let flags = "deepseek-v3 --train --cluster h100:256 --batch 256 --seq 4096 --cp 1 --tp 1 --memory 56GiB";
    let plan = Folder::new().json(&format!("plan {flags}"));
    assert_eq!(plan["degrees"]["ep"], 16);
}

#[test]
fn an_ep_whose_meshes_have_too_many_axes_does_not_stop_the_search_of_the_others() {
    let folder = Folder::new();
    let flags = "plan qwen3-30b-a3b --train --cluster h100:144 --cp 2 --tp 8 --batch 9 --seq 1024";
    let seconds = |more: &str| folder.json(&format!("{flags} {more}"))["step_seconds"].as_f64().unwrap();
    assert!(seconds("") <= 1.01 * seconds("--ep 48"));
}

#[test]
fn sinks_do_not_make_context_parallelism_read_as_tensor_parallelism() {
    let folder = Folder::new();
    let flags = "plan gpt-oss-20b --train --cluster h100:8 --batch 1 --seq 65536 --cp 8 --tp 1";
    let plan = folder.json(&format!("{flags} --cp-comm all-to-all"));
    assert_eq!([&plan["degrees"]["cp"], &plan["degrees"]["tp"]], [8, 1]);
    folder.fails(&format!("{flags} --cp-comm ring"), 2, "sinks");
}

#[test]
fn a_dispatch_that_an_all_to_all_would_beat_is_warned_of() {
    let folder = Folder::new();
    let warns = |flags: &str| folder.run(&format!("{MIXTRAL} {flags}")).stdout.contains("about 4x the bytes");
    assert!(warns("--dp 8 --ep 8") && !warns("--tp 8 --ep 8"));
}

#[test]
fn what_pytorch_cannot_do_with_experts_is_named() {
    let folder = Folder::new();
    let flags = "plan mixtral-8x7b --train --cluster h100:64 --batch 256 --seq 4096 --target torch";
    let refusal = folder.fails(flags, 1, "8 experts over at most 8 ranks");
    assert!(refusal.contains("try --target native"), "{refusal}");
    folder.fails(&format!("{flags} --ep 8"), 2, "the target torch has no expert parallelism");
}

#[test]
fn a_refused_ep_comes_with_one_that_works() {
    let folder = Folder::new();
    for ep in [12, 8, 20] {
        folder.fails(&format!("plan mixtral-8x7b --cluster h100:12 --ep {ep}"), 2, "--ep 6");
    }
    assert_eq!(folder.json("plan mixtral-8x7b --cluster h100:12 --ep 6")["degrees"]["ep"], 6);
}

#[test]
fn long_layers_do_not_hide_the_collectives_beside_short_ones_in_the_bound() {
    // Its layers take turns between full attention and a window of 128.
    let plan = Folder::new().json("plan gpt-oss-120b --train --cluster h100:64 --batch 64 --seq 16384");
    assert!(plan["step_seconds"].as_f64().unwrap() <= 1.02 * plan["lower_bound"].as_f64().unwrap());
}

#[test]
fn imbalance_costs_time_only_where_experts_are_split() {
    let folder = Folder::new();
    let seconds = |flags: &str| folder.json(&format!("{MIXTRAL} {flags}"))["step_seconds"].as_f64().unwrap();
    assert!(seconds("--ep 8 --expert-imbalance 2") > 1.05 * seconds("--ep 8 --expert-imbalance 1"));
    assert_eq!(seconds("--ep 1 --expert-imbalance 2"), seconds("--ep 1 --expert-imbalance 1"));
    folder.fails(&format!("{MIXTRAL} --expert-imbalance 0.5"), 2, "must be from 1");
}

#[test]
fn a_small_batch_reads_only_the_experts_that_it_touches() {
    let folder = Folder::new();
    let decode = |batch| {
        let plan = folder.json(&format!("plan qwen3-30b-a3b --cluster h200:1 --seq 16 --batch {batch}"));
        plan["phases"][1]["seconds"].as_f64().unwrap()
    };
    // Reading all 61 GB would take 13 ms at the H200's peak.
    assert!(decode(1) < 0.009 && decode(256) > 0.013);
}

/// The fixture is never made anew: every later release must open it as it is.
#[test]
fn a_plan_of_version_5_opens_with_what_it_supposed() {
    let folder = with_experts();
    std::fs::write(folder.path("v5.json"), include_str!("../fixtures/experts-plan-v5.json")).unwrap();
    let stored = folder.json("plan deepseek_v3 --plan v5.json");
    let flags = "--cluster h100:2 --ep 2 --seq 8 --weight-dtype fp8 --kv-dtype fp8 --expert-imbalance 1.5";
    let fresh = folder.json(&format!("plan deepseek_v3 {flags}"));
    assert_eq!((&stored["degrees"]["ep"], &stored["cache_bytes"]), (&json!(2), &fresh["cache_bytes"]));
    let text = folder.run("plan deepseek_v3 --plan v5.json").stdout;
    assert!(text.contains("1.5x") && text.contains("fp8"), "{text}");
}

/// As above.
#[test]
fn a_partition_with_a_program_of_version_4_opens_whole_and_runs() {
    let folder = with_experts();
    folder.copy("tests/fixtures/experts-partition-v4", "parts");
    folder.json("partition deepseek_v3 --ranks 3 --ep 3 --dim batch=1 --dim tokens=5 -o latent");
    let input = Tensors::from([("input_ids".to_owned(), Tensor::from_i32(&[1, 5], &[7, 9, 30, 4, 11]).unwrap())]);
    save_tensors(&input, &folder.path("in")).unwrap();
    for pair in [["parts", "gpt_oss --ranks 1"], ["latent", "deepseek_v3 --ranks 1"]] {
        let [ours, theirs] = pair.map(|what| {
            folder.json(&format!("run {what} --input in --output out"));
            load_tensors(&folder.path("out")).unwrap()["logits"].to_f32()
        });
        assert!(ours.len() == 5 * 61 && ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 1e-4), "{pair:?}");
    }
}

#[test]
fn an_axis_named_ep_splits_the_experts() {
    let folder = Folder::new();
    assert_eq!(folder.json(&format!("{MIXTRAL} --mesh dp=2,ep=4"))["degrees"]["ep"], 4);
    folder.fails(&format!("{MIXTRAL} --mesh dp=2,ep=4 --ep 2"), 2, "conflicts with --ep 2");
    folder.fails(&format!("{MIXTRAL} --mesh tp=8 --ep 4"), 2, "give --dp and --tp in place of --mesh");
    assert_eq!(folder.json(&format!("{MIXTRAL} --tp 8 --ep 4"))["degrees"]["ep"], 4);
    folder.fails("plan mixtral-8x7b --cluster h100:16 --mesh ep=16", 2, "longer than the 8 experts");
}

#[test]
fn blocks_that_a_degree_would_cut_are_named_or_avoided() {
    let folder = Folder::new();
    // 2,880 is no multiple of 4 groups of 32.
    folder.fails("plan gpt-oss-120b --cluster h100:8 --tp 8 --ep 1", 2, "mxfp4 in groups of 32");
    folder.fails("plan gpt-oss-120b --cluster h100:4 --recipe tp", 2, "mxfp4 in groups of 32");
    assert_eq!(folder.json("plan gpt-oss-120b --cluster h100:8 --ep 1")["degrees"]["ep"], 1);
    // The projection to the queries' latent has 12 blocks, and stays whole.
    assert_eq!(folder.json("plan deepseek-v3 --cluster h200:16 --tp 16")["degrees"]["tp"], 16);
}

#[test]
fn fp8_decodes_faster_than_bf16() {
    let folder = Folder::new();
    let decode =
        |flags| folder.json(&format!("plan llama-3.1-70b --cluster h200:8 {flags}"))["phases"][1]["seconds"].as_f64();
    assert!(decode("--weight-dtype fp8 --matmul-dtype fp8") < decode(""));
}

#[test]
fn an_export_is_refused_at_once() {
    let folder = Folder::new();
    folder.json(&format!("{MIXTRAL} -o plan.json"));
    folder.fails("export plan.json --to torch", 2, "plan again with --target torch");
    for to in ["transformers", "jax"] {
        folder.fails(
            &format!("export plan.json --to {to}"),
            2,
            &format!("has experts, which the export to {to} does not know"),
        );
    }
}
