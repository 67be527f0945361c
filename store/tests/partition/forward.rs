//! One forward pass: its results, its dims and its inputs.

use std::fs;

use shardwright::ir::{Builder, DType, Tensor, Unary};
use shardwright::{
    Generation, PlanFile, Progress, Recipe, Runner, Tensors, TrainOptions, generate, load_tensors, plan, plan_graph,
    run, save_tensors, verify,
};
use shardwright_fixtures::{fixture, likeliest, list, on_cpus, open};
use tempfile::TempDir;

use crate::{assert_close, assert_refused, on, read_json, resnet, split, tensors, wave};

#[test]
fn a_language_model_gives_transformers_logits_at_every_position() {
    for name in ["llama3", "mistral", "qwen3", "gpt2"] {
        let expected = read_json(format!("{}/expected.json", fixture(name)).as_ref());
        let (prompt, logits): (Vec<i64>, Vec<f32>) = (list(&expected["ids"]), list(&expected["logits"]));
        let text = [prompt.clone(), list(&expected["greedy_ids"])].concat();
        let rows = [vec![1; text.len()], text.clone()].concat();
        let (model, ids) = (open(&fixture(name)), Tensor::from_i64(&[2, text.len()], &rows).unwrap());
        let mut saved = on("1");
        (saved.cluster, saved.plan) =
            (None, Some(plan(&model, &on_cpus("tp=2", [3, text.len(), 1])).unwrap().to_file()));
        for (options, dtype) in [(on("1"), DType::I64), (split(&model, 3), DType::I32), (saved, DType::I64)] {
            let outputs = run(&model, &options, &tensors([("input_ids", ids.cast(dtype).unwrap())])).unwrap().outputs;
            assert_eq!(outputs["logits"].shape(), [2, text.len(), model.vocabulary()]);
            let all = outputs["logits"].to_f32();
            let at = |position: usize| &all[(text.len() + position) * model.vocabulary()..][..model.vocabulary()];
            assert!(at(prompt.len() - 1).iter().zip(&logits).all(|(a, b)| (a - b).abs() <= 1e-4), "{name}");
            assert!((prompt.len()..text.len()).all(|next| i64::from(likeliest(at(next - 1))) == text[next]), "{name}");
        }
    }
}

#[test]
fn a_language_model_names_what_is_wrong_with_its_ids() {
    let model = open(&fixture("llama3"));
    let attempt = |name, shape: &[usize], ids: &[i64]| {
        run(&model, &on("1"), &tensors([(name, Tensor::from_i64(shape, ids).unwrap())]))
    };
    assert_refused(attempt("ids", &[1, 1], &[0]), &["`input_ids` is missing", "rename `ids` to `input_ids`"]);
    assert_refused(attempt("input_ids", &[2], &[0, 1]), &["`input_ids` has the shape [2]", "[batch, tokens]"]);
    assert_refused(attempt("input_ids", &[1, 0], &[]), &["at least one token"]);
    assert_refused(attempt("input_ids", &[1, 1], &[307]), &["holds 307", "0 to 306"]);
    assert_refused(attempt("input_ids", &[1, 1], &[-1]), &["holds -1"]);
    assert_refused(attempt("input_ids", &[1, 1], &[1 << 32]), &["would change"]);
    assert_refused(attempt("input_ids", &[1, 385], &[0; 385]), &["385 tokens", "384"]);
}

#[test]
fn dims_come_from_inputs_and_flags_and_must_agree() {
    let temporary = TempDir::new().unwrap();
    let model = resnet(temporary.path(), 0);
    let sizes = |change: &dyn Fn(&mut shardwright::Options)| {
        let mut options = on("1");
        change(&mut options);
        Ok(plan(&model, &options)?.report()?.to_string().lines().nth(1).unwrap().to_owned())
    };
    let image = || Some(tensors([("input", wave(&[2, 3, 20, 8]))]));
    let dim = |name: &str, length| [(name.to_owned(), length)].into();
    assert_eq!(sizes(&|_| ()).unwrap(), "one forward pass, batch=1, height=16, width=16, f32");
    let both = sizes(&|o| (o.batch, o.dims) = (Some(4), dim("width", 9)));
    assert_eq!(both.unwrap(), "one forward pass, batch=4, height=16, width=9, f32");
    let given = sizes(&|o| (o.batch, o.inputs) = (Some(2), image()));
    assert_eq!(given.unwrap(), "one forward pass, batch=2, height=20, width=8, f32");

    let listed = "`input` f32[batch, 3, height, width]";
    assert_refused(
        sizes(&|o| (o.batch, o.inputs) = (Some(3), image())),
        &["2 by the input `input`", "3 by --batch", listed],
    );
    assert_refused(sizes(&|o| (o.batch, o.dims) = (Some(3), dim("batch", 2))), &["3 by --batch", "2 by --dim"]);
    assert_refused(sizes(&|o| o.dims = dim("hieght", 8)), &["did you mean `height`?", listed]);
    assert_refused(sizes(&|o| o.seq = Some(8)), &["--seq binds nothing", listed]);
    assert_refused(sizes(&|o| o.inputs = Some(tensors([("input", wave(&[1, 4, 8, 8]))]))), &["[1, 4, 8, 8]", listed]);
    assert_refused(sizes(&|o| o.max_new_tokens = Some(8)), &["--max-new-tokens does not apply"]);
    assert_refused(sizes(&|o| o.train = Some(TrainOptions::default())), &["cannot generate or train"]);
    assert_refused(sizes(&|o| o.recipe = Some(Recipe::Tp)), &["only for the built-in language models"]);
    assert_refused(generate(&model, &on("1"), &Generation::new(["a"]), |_, _| ()), &["use `run`"]);
}

#[test]
fn a_plain_network_takes_recipes_and_hints_and_its_plan_is_saved_and_explained() {
    let temporary = TempDir::new().unwrap();
    let (model, inputs) = (resnet(temporary.path(), 0), tensors([("input", wave(&[4, 3, 16, 16]))]));
    let alone = run(&model, &on("1"), &inputs).unwrap().outputs;
    for (recipe, placement) in [(Recipe::Ddp, "R"), (Recipe::Fsdp, "S0")] {
        let mut options = on("2");
        options.recipe = Some(recipe);
        let ran = run(&model, &options, &inputs).unwrap();
        assert!(ran.plan.placements.values().all(|placements| placements == &[placement]), "{recipe}");
        assert_eq!(ran.plan.collectives["all_gather"] > 0, recipe == Recipe::Fsdp);
        assert_close(&ran.outputs, &alone);
    }

    let mut options = split(&model, 2);
    options.batch = Some(4);
    options.hints.parallelize_module("fc", "rowwise");
    let verified = verify(&model, &options, None).unwrap();
    assert!(verified.matches && verified.plan.placements["fc.weight"] == ["S1"]);

    let file = PlanFile::from_json(&plan(&model, &options).unwrap().to_file().to_json()).unwrap();
    let planned = file.load(None, Progress::default()).unwrap();
    assert!(planned.explain().unwrap().to_string().contains("one forward pass, batch=4"));
    assert!(planned.why(&"layer4.0.conv2".parse().unwrap()).unwrap().to_string().contains("layer4.0.conv2"));
    let mut saved = shardwright::Options::default();
    saved.plan = Some(file);
    assert_close(&run(&model, &saved, &inputs).unwrap().outputs, &alone);
    assert_refused(run(&model, &saved, &tensors([("input", wave(&[2, 3, 16, 16]))])), &["plan takes [4, 3, 16, 16]"]);
    assert_refused(plan(&open(&fixture("llama3")), &saved), &["does not suit"]);
}

#[test]
fn an_input_is_converted_only_if_no_element_changes() {
    let attempt = |given: Tensor, wanted: DType| {
        let mut b = Builder::new();
        let x = b.input("x", wanted, [1]).unwrap();
        let y = b.unary(if wanted == DType::Bool { Unary::Not } else { Unary::Abs }, x).unwrap();
        b.output("y", y).unwrap();
        let planned = plan_graph(b.finish().unwrap(), &[], &[], &on("1")).unwrap();
        Runner::new(&planned, &Tensors::new())?.run(&tensors([("x", given)])).map(|outputs| outputs["y"].to_f32()[0])
    };
    let (float, integer) = (|x| Tensor::from_f32(&[1], &[x]).unwrap(), |x| Tensor::from_i64(&[1], &[x]).unwrap());
    assert_eq!(attempt(float(-0.5), DType::F16), Ok(0.5));
    assert_eq!(attempt(float(-3.0), DType::I64), Ok(3.0));
    assert_eq!(attempt(integer(1 << 24), DType::F32), Ok(16_777_216.0));
    assert_eq!(attempt(integer(0), DType::Bool), Ok(1.0));
    for (given, wanted) in [
        (float(0.1), DType::F16),
        (float(0.5), DType::I64),
        (float(f32::NAN), DType::I32),
        (float(2f32.powi(63)), DType::I64),
        (integer((1 << 24) + 1), DType::F32),
        (integer(i64::MAX), DType::F32),
        (integer(256), DType::U8),
        (integer(2), DType::Bool),
    ] {
        assert_refused(attempt(given, wanted), &["`x`", "would change"]);
    }
}

#[test]
fn tensors_of_every_type_survive_a_file_and_a_failed_write_keeps_the_old_one() {
    let temporary = TempDir::new().unwrap();
    let (path, flags) = (temporary.path().join("t.safetensors"), Tensor::from_i32(&[3], &[1, 0, 1]).unwrap());
    let types = [DType::Bool, DType::F16, DType::I64, DType::U8, DType::Bf16, DType::I32, DType::F32];
    let mut all: Tensors = types.iter().map(|&dtype| (dtype.to_string(), flags.cast(dtype).unwrap())).collect();
    all.extend(tensors([("scalar", wave(&[])), ("empty", wave(&[2, 0]))]));
    save_tensors(&all, &path).unwrap();
    assert_refused(save_tensors(&tensors([("__metadata__", flags)]), &path), &["`__metadata__`"]);
    assert_eq!(load_tensors(&path).unwrap(), all);
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 1);
}
