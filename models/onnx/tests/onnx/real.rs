//! Real models against onnxruntime.

use shardwright::load_tensors;

use crate::{differences, is_head_parallel, on_ranks, open, plan_for, prepared};

#[test]
#[ignore = "needs the exported models"]
fn real_models_match_onnxruntime() {
    let names = std::env::var("SHARDWRIGHT_ONNX_MODELS").expect("run this through `cargo xtask onnx`");
    for name in names.split(',') {
        let folder = prepared(name);
        let model = open(&folder.join("model.onnx")).unwrap();
        let [inputs, expected] =
            ["input", "output"].map(|file| load_tensors(&folder.join(format!("{file}.safetensors"))).unwrap());
        let whole = plan_for(&model, on_ranks(1), &inputs).unwrap().report().unwrap().parameter_bytes;
        for ranks in 1..=3 {
            // A tenth above an even share.
            let (mut options, budget) = (on_ranks(ranks), whole * 11 / 10 / ranks as u64);
            options.param_memory = Some(budget);
            let ran = shardwright::run(&model, &options, &inputs).unwrap();
            assert!(ran.plan.parameter_bytes <= budget);
            assert_eq!(differences(&ran.outputs, &expected, 1e-3, 0.0), None, "{name} on {ranks} ranks");
        }
        if !name.starts_with("resnet") {
            let mut options = on_ranks(3);
            (options.seq, options.param_memory) = ((!name.starts_with("vit")).then_some(16), Some(whole * 11 / 30));
            assert!(is_head_parallel(&shardwright::plan(&model, &options).unwrap()), "{name}");
        }
    }
}
