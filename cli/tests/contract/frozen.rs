//! Frozen weights and LoRA adapters.

use std::fs;

use crate::Folder;

const LLAMA: &str = "plan llama-3.1-8b --train --cluster l40s:2 --batch 4 --seq 4096";

#[test]
fn only_the_adapters_have_gradients_and_moments() {
    let folder = Folder::new();
    // In and out, for q, k, v, o and the MLP's three projections.
    let adapters: u64 = 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432);
    for target in ["native", "torch"] {
        folder.fails(&format!("{LLAMA} --target {target}"), 1, "fits");
        let plan = folder.json(&format!("{LLAMA} --target {target} --lora-rank 16 --mesh dp=2 --zero 0"));
        assert_eq!(plan["parameters"], 8_030_261_248 + adapters);
        let [gradients, optimizer] =
            ["gradient_bytes", "optimizer_bytes"].map(|key| plan["training"][key].as_u64().unwrap());
        assert!(gradients <= 6 * adapters && (8 * adapters..=12 * adapters).contains(&optimizer), "{target}");
    }
    folder.fails("plan llama-3.1-8b --cluster h100:1 --lora-rank 16", 2, "--train");
    folder.fails(&format!("{LLAMA} --lora-rank 0"), 2, "--lora-rank");
}

/// The fixtures are never made anew: every later release must open them as they are.
#[test]
fn stored_plans_and_traces_keep_their_frozen_weights() {
    let folder = Folder::new();
    let moments = |text: &str| {
        fs::write(folder.path("plan.json"), text).unwrap();
        folder.json("explain plan.json")["plan"]["training"]["optimizer_bytes"].as_u64().unwrap()
    };
    let lora = "plan llama3 --train --ranks 1 --batch 2 --seq 8 --lora-rank 2";
    assert_eq!(
        moments(include_str!("../fixtures/lora-plan-v6.json")),
        folder.json(lora)["training"]["optimizer_bytes"]
    );
    // Two linear layers of 16 x 16, of which the first is frozen.
    assert_eq!(moments(include_str!("../fixtures/trace-v2.json")), 8 * 256);
}
