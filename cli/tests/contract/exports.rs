//! `--target` and `export`.

use std::fs;

use serde_json::Value;

use crate::Folder;

#[test]
fn a_plan_for_torch_is_saved_exported_and_run() {
    let folder = Folder::new();
    let plan = folder.json("plan llama3 --mesh tp=3 --recipe tp --seq 12 --target torch -o plan.json");
    assert_eq!(plan["target"]["name"], "torch");
    assert!(plan["target"]["native_step_seconds"].as_f64().unwrap() <= plan["step_seconds"].as_f64().unwrap());
    assert_eq!(folder.json("plan llama3 --plan plan.json"), plan);
    assert_eq!(folder.json("verify llama3 --plan plan.json")["matches"], true);

    let printed = folder.run("export plan.json --to transformers").stdout;
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["model.layers.*.self_attn.q_proj"], "colwise");
    assert_eq!(folder.json("export plan.json --to transformers")["text"], printed);
    assert_eq!(folder.run("export plan.json --to transformers -o tp_plan.json").stdout, "");
    assert_eq!(fs::read_to_string(folder.path("tp_plan.json")).unwrap(), printed);
    // As hints, it leads back to the same weights.
    let again = folder.json("plan llama3 --mesh tp=3 --seq 12 --target torch --hints tp_plan.json");
    assert_eq!(again["placements"], plan["placements"]);
}

#[test]
fn what_cannot_be_exported_leaves_no_file() {
    let folder = Folder::new();
    folder.json("plan llama3 --mesh tp=2 --recipe tp --seq 12 -o plan.json");
    folder.fails("export plan.json --to torch -o out.py", 2, "plan again with --target torch");
    folder.fails("export plan.json --to jax -o out.py", 2, "all shards of a JAX array must be of one size");
    assert!(!folder.path("out.py").exists());
    folder.fails("export plan.json --to flax", 2, "use torch, transformers, jax, megatron, torchtitan, vllm or sglang");
    folder.fails("export missing.json --to torch", 2, "missing.json");
    folder.fails("plan llama3 --target xla", 2, "use native, torch, megatron, torchtitan, vllm or sglang");
    folder.fails("plan llama3 --plan plan.json --target torch", 2, "--plan conflicts with --target");
    folder.json("plan llama3 --ranks 1 --target torch -o alone.json");
    folder.fails("export alone.json --to torch -o alone.json", 2, "would overwrite the plan");
}
