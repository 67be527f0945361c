//! ResNets against timm. The real one is downloaded unless it is cached:
//! `cargo xtask test --test workflows -- --ignored resnet`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardwright::ir::Tensor;
use shardwright::{Model, Options, Progress, Ran, Tensors, load_tensors, plan, run};
use shardwright_fixtures::{list, open};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../models/tests/fixtures").join(name)
}

fn run_on(model: &Model, ranks: usize, param_memory: Option<u64>, input: &Tensor) -> Ran {
    let mut options = Options::default();
    (options.ranks, options.param_memory) = (Some(ranks), param_memory);
    run(model, &options, &Tensors::from([("input".to_owned(), input.clone())])).unwrap()
}

fn from_config(config: &Value) -> Result<Model, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config.json");
    std::fs::write(&path, config.to_string()).unwrap();
    let opened = Model::open(path.to_str().unwrap(), Progress::default());
    opened.map_err(|error| error.to_string().replace(path.to_str().unwrap(), "CONFIG"))
}

#[test]
fn tiny_resnets_match_timm_with_their_weights_split() {
    for name in ["resnet", "resnext"] {
        let (model, expected) = (open(fixture(name).to_str().unwrap()), fixture(name).join("expected.safetensors"));
        let expected = load_tensors(&expected).unwrap();
        let whole = run_on(&model, 1, None, &expected["input"]).plan.parameter_bytes;
        for (ranks, budget) in [(1, whole), (2, whole), (2, whole * 11 / 20), (3, whole * 2 / 5)] {
            let ran = run_on(&model, ranks, Some(budget), &expected["input"]);
            assert!(ran.plan.parameter_bytes <= budget);
            assert_eq!(ran.outputs["logits"].shape(), expected["logits"].shape());
            for (ours, theirs) in ran.outputs["logits"].to_f32().into_iter().zip(expected["logits"].to_f32()) {
                assert!((ours - theirs).abs() <= 1e-4, "{name} on {ranks} within {budget}: {ours} for {theirs}");
            }
        }
    }
}

#[test]
fn each_of_timms_resnets_has_its_weights_or_is_refused_by_name() {
    let counts = std::fs::read(fixture("resnet/architectures.json")).unwrap();
    let mut loaded = 0;
    for (name, count) in serde_json::from_slice::<BTreeMap<String, u64>>(&counts).unwrap() {
        match from_config(&json!({"architecture": name})) {
            Ok(model) => {
                let mut options = Options::default();
                options.ranks = Some(1);
                assert_eq!(plan(&model, &options).unwrap().report().unwrap().parameters, count, "{name}");
                loaded += 1;
            }
            Err(error) => assert!(error.contains(&format!("`{name}` is not supported")), "{error}"),
        }
    }
    assert_eq!(loaded, 33);
}

#[test]
fn configs_that_would_be_misread_are_refused() {
    let configs = [
        json!({"architecture": "seresnet50"}),
        json!({"architecture": "resnet18", "global_pool": "max"}),
        json!({"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 224]}}),
        json!({"architecture": "resnet18", "model_args": {"output_stride": 8, "act_layer": "silu", "drop_rate": 0.1}}),
        json!({"architecture": "resnet18", "model_args": {"layers": [2, 2, 2, 100_000]}}),
        json!({"architecture": "resnet18", "model_args": {"cardinality": 2}}),
        json!({"architecture": "resnet50", "model_args": {"base_width": 1, "channels": [8, 8, 8, 8]}}),
        json!({"architecture": "resnet50", "model_args": {"stem_type": "wide"}}),
    ];
    insta::assert_snapshot!(configs.map(|config| from_config(&config).unwrap_err()).join("\n\n"));
}

#[test]
#[ignore = "needs ResNet-18"]
fn resnet18_matches_timm_with_less_than_its_weights_on_each_rank() {
    let reference: Value = serde_json::from_str(include_str!("../fixtures/resnet18.json")).unwrap();
    let pixel = |at: i32| {
        let (n, c, h, w) = (at / 224 / 224 / 3, at / 224 / 224 % 3, at / 224 % 224, at % 224);
        (((n + 1) * h + (2 * n + c + 1) * w + (h * w) / (16 * (n + 1)) + 37 * c) % 256 - 128) as f32 / 64.0
    };
    let input = Tensor::from_f32(&[4, 3, 224, 224], &(0..4 * 3 * 224 * 224).map(pixel).collect::<Vec<_>>()).unwrap();
    let model = open("timm/resnet18.a1_in1k");
    for ranks in [2, 4] {
        let ran = run_on(&model, ranks, Some(24 << 20), &input);
        assert!(ran.plan.parameter_bytes <= 24 << 20 && 4 * ran.plan.parameters > 24 << 20, "{}", ran.plan);
        let (logits, images) = (ran.outputs["logits"].to_f32(), list::<Value>(&reference["images"]));
        assert_eq!(logits.len(), 1000 * images.len());
        for (image, logits) in images.iter().zip(logits.chunks(1000)) {
            let top = list::<usize>(&image["top5_ids"]).into_iter().zip(list::<f32>(&image["top5_logits"]));
            for (class, logit) in top.chain(list(&image["first16"]).into_iter().enumerate()) {
                assert!(
                    (logits[class] - logit).abs() <= 1e-3,
                    "on {ranks}, class {class}: {} for {logit}",
                    logits[class]
                );
            }
        }
    }
}
