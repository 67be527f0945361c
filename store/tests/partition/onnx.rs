//! ONNX files as models: how they are found, their dims, and their static inputs.

use std::fs;

use shardwright::ir::Tensor;
use shardwright::{Model, Options, Partition, PlanFile, Progress, Recipe, partition, plan, run, verify};
use shardwright_fixtures::open;
use tempfile::TempDir;

use crate::{assert_refused, on, tensors, wave};

fn path(name: &str) -> String {
    format!("{}/tests/fixtures/forward/{name}.onnx", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn a_folder_is_its_only_onnx_file() {
    let folder = TempDir::new().unwrap();
    let attempt = || Ok(Model::open(folder.path().to_str().unwrap(), Progress::default())?.inputs()[0].to_string());
    fs::write(folder.path().join("config.json"), r#"{"model_type": "bert"}"#).unwrap();
    assert_refused(attempt(), &["`bert` is not supported"]);
    fs::copy(path("relu"), folder.path().join("a.onnx")).unwrap();
    assert_eq!(attempt().unwrap(), "`x` f32[2, width]");
    fs::copy(path("relu"), folder.path().join("b.onnx")).unwrap();
    assert_refused(attempt(), &["several ONNX files: a.onnx, b.onnx"]);
}

#[test]
fn tokens_shrink_to_fit_a_table_and_seeded_ids_stay_inside_theirs() {
    let (model, mut options) = (open(&path("encoder")), on("2"));
    (options.batch, options.recipe) = (Some(3), Some(Recipe::Fsdp));
    let verified = verify(&model, &options, None).unwrap();
    assert!(verified.matches && verified.plan.to_string().contains("batch_size=3, sequence_length=32, f32"));
    options.seq = Some(40);
    assert!(verify(&model, &options, None).unwrap().matches);
    // What the user states is never changed.
    options.seq = Some(41);
    assert_refused(plan(&model, &options), &["41"]);

    let ids = |tokens| Tensor::from_i64(&[1, tokens], &vec![1; tokens]).unwrap();
    let ragged = tensors([("input_ids", ids(3)), ("attention_mask", ids(4))]);
    assert_refused(run(&model, &on("1"), &ragged), &["3 by the input `input_ids`", "4 by the input `attention_mask`"]);
}

#[test]
fn a_dim_with_no_default_must_be_given() {
    let (model, mut options) = (open(&path("relu")), on("2"));
    assert_refused(plan(&model, &options), &["nothing gives a length to `width`", "--dim width=N"]);
    (options.dims, options.batch) = ([("width".to_owned(), 5)].into(), Some(2));
    assert!(verify(&model, &options, None).unwrap().matches);
    options.batch = Some(3);
    assert_refused(plan(&model, &options), &["--batch binds nothing", "`x` f32[2, width]"]);
    (options.batch, options.recipe) = (None, Some(Recipe::Ddp));
    assert_refused(plan(&model, &options), &["no input of this model starts with a dynamic batch"]);
}

#[test]
fn a_static_input_is_recorded_and_must_match() {
    let (model, mut options, folder) = (open(&path("reshape")), on("2"), TempDir::new().unwrap());
    let inputs = |shape: [i64; 2]| tensors([("x", wave(&[2, 6])), ("shape", Tensor::from_i64(&[2], &shape).unwrap())]);
    assert_refused(plan(&model, &options), &["`shape` decide shapes", "--input"]);
    options.inputs = Some(inputs([4, -1]));
    partition(&model, &options, folder.path()).unwrap();
    let (stored, mut saved) = (Partition::open(folder.path()).unwrap(), Options::default());
    saved.plan = Some(PlanFile::from_json(&plan(&model, &options).unwrap().to_file().to_json()).unwrap());
    assert!(verify(&model, &saved, None).unwrap().matches);
    let both = |shape| [run(&model, &saved, &inputs(shape)), stored.run(&Options::default(), &inputs(shape))];
    both([4, -1]).into_iter().for_each(|ran| assert_eq!(ran.unwrap().outputs["y"], wave(&[4, 3])));
    both([3, 4]).into_iter().for_each(|ran| assert_refused(ran, &["`shape`", "is [3, 4]", "made for [4, -1]"]));
}
