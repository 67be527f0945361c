//! What a file may hold, where its data may lie, and how the rest is refused.

use std::fs;
use std::path::Path;

use shardwright::ir::Tensor;
use shardwright::{ErrorKind, Tensors};

use crate::wire::{Sketch, field, header, number};
use crate::{on_ranks, open};

fn x(shape: &[usize], elements: &[f32]) -> Tensors {
    [("x".to_owned(), Tensor::from_f32(shape, elements).unwrap())].into()
}

fn run(path: &Path, inputs: &Tensors) -> Result<Vec<f32>, String> {
    let ran = open(path).and_then(|model| shardwright::run(&model, &on_ranks(2), inputs));
    ran.map(|ran| ran.outputs["y"].to_f32()).map_err(|error| error.to_string())
}

fn outcome(sketch: &Sketch, inputs: &Tensors) -> Result<Vec<f32>, String> {
    let folder = tempfile::tempdir().unwrap();
    run(&sketch.save(folder.path()), inputs).map_err(|error| error.replace(folder.path().to_str().unwrap(), "."))
}

#[test]
fn all_that_is_unsupported_is_in_one_error() {
    let sketch = Sketch::new(17).input("x", 1, "2").input("wide", 11, "2").nodes(
        "a = Einsum x; b = Einsum a; c = com.example.Relu b; d = Relu c leak:1; e = Cast d to:3; \
         f = Pad e mode:mirror; g where = MaxPool f kernel_shape:2; h = Neg g where; y = Add h wide",
    );
    insta::assert_snapshot!(outcome(&sketch, &Tensors::new()).unwrap_err(), @r"
    ./model.onnx: the model uses what is not supported:
      Cast with `to` = int8, at `e`
      MaxPool with `kernel_shape` = a value of another kind than the standard's, at `g`
      Pad with `mode` = mirror, at `f`
      input 1 of Neg, at `h`
      output 1 of MaxPool, at `g`
      the attribute `leak` of Relu, at `d`
      the element type double, at `wide`
      the op Einsum, at `a` and 1 more
      the op com.example.Relu, at `c`
      help: export the model without these, in f32, f16 or bf16; docs/onnx.md lists what is supported
    ");
}

/// A model whose one node calls a function of the file, which negates.
fn calling_a_function() -> Vec<u8> {
    let opset = |domain: &str, version| [field(1, domain), number(2, version)].concat();
    let body = [field(1, "a"), field(2, "b"), field(4, "Neg")].concat();
    let signature = [field(1, "Flip"), field(10, "local"), field(4, "a"), field(5, "b")].concat();
    let function = [signature, field(7, body), field(9, opset("", 18))].concat();
    let model = Sketch::new(18).input("x", 1, "2").nodes("y = local.Flip x").bytes();
    [model, field(8, opset("local", 1)), field(25, function)].concat()
}

#[test]
#[ignore = "needs the onnx package"]
fn the_advice_for_a_function_works() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old.onnx", "new.onnx"].map(|name| folder.path().join(name));
    fs::write(&old, calling_a_function()).unwrap();
    let inputs = x(&[2], &[1.0, -2.0]);
    let error = run(&old, &inputs).unwrap_err();
    assert!(error.contains("the function local.Flip, at `y`"), "{error}");
    let advice = error.split_once("in Python: ").unwrap().1;
    let script = advice.replace("OLD", &format!("{old:?}")).replace("NEW", &format!("{new:?}"));
    let python = std::env::var("SHARDWRIGHT_PYTHON").unwrap_or_else(|_| "python3".to_owned());
    assert!(std::process::Command::new(python).args(["-c", &script]).status().unwrap().success());
    assert_eq!(run(&new, &inputs).unwrap(), [-1.0, 2.0]);
}

#[test]
fn an_opset_decides_what_an_op_means() {
    let softmax = |opset| Sketch::new(opset).input("x", 1, "1 2 2").nodes("y = Softmax x axis:1");
    let zeros = x(&[1, 2, 2], &[0.0; 4]);
    assert_eq!(outcome(&softmax(11), &zeros).unwrap(), [0.25; 4]);
    assert_eq!(outcome(&softmax(13), &zeros).unwrap(), [0.5; 4]);
    assert!(outcome(&softmax(9), &zeros).unwrap_err().contains("Softmax before opset 11"));
    assert!(outcome(&softmax(99), &zeros).unwrap_err().contains("it has opset 99"));
}

#[test]
fn a_faulty_graph_is_refused_at_its_node() {
    let base = Sketch::new(18).input("x", 1, "2").ints("three", &[3]).ints("zero", &[0]).ints("huge", &[1 << 50]);
    for (nodes, expected) in [
        ("y = Relu later; later = Relu x", "the Relu `y`: nothing before it makes `later`"),
        ("y = Relu x; y = Neg x", "two tensors are named `y`"),
        ("y = Reshape x three", "[2] cannot be reshaped to [3]"),
        ("y = Add x three", "one element type"),
        ("y = Gather x three", "the index 3 is out of range for a dim of 2"),
        ("y = Div three zero", "divided by zero"),
        ("y = Expand x huge", "1125899906842624 is not a length"),
        ("y = Range 0 1e12 1", "over the limit"),
        ("y = Softmax x axis:1", "there is no axis 1"),
        ("y = Add x", "its input 1 is missing"),
        ("n = ArgMax x; y = ConstantOfShape n", "`n` decides a shape"),
    ] {
        let error = outcome(&base.clone().nodes(nodes), &x(&[2], &[1.0, 2.0])).unwrap_err();
        assert!(error.contains(expected), "{nodes}: {error}");
    }
}

#[test]
fn an_index_out_of_range_fails_the_run() {
    let sketch = Sketch::new(13).input("x", 7, "n").floats("table", &[2], &[5.0, 7.0]).nodes("y = Gather table x");
    let ids = |ids: &[i64]| [("x".to_owned(), Tensor::from_i64(&[ids.len()], ids).unwrap())].into();
    assert_eq!(outcome(&sketch, &ids(&[1, -2, 0])).unwrap(), [7.0, 5.0, 5.0]);
    // The first would be 0 if it were cut to 32 bits.
    for id in [1 << 32, -3] {
        assert!(outcome(&sketch, &ids(&[0, id])).unwrap_err().contains(&format!("the index {id} is out of range")));
    }
}

#[test]
fn elements_may_be_listed_in_place_of_raw_bytes() {
    let listed = |name, dtype, tag, bytes: &[u8]| field(5, [header(name, dtype, &[2]), field(tag, bytes)].concat());
    let minus_two = &number(1, -2)[1..];
    let sketch = Sketch::new(13)
        .with(listed("floats", 1, 4, &[1.5f32, 2.5].map(f32::to_le_bytes).concat()))
        .with(listed("halves", 10, 5, &[0x80, 0x78, 0x80, 0x80, 0x01]))
        .with(listed("longs", 7, 7, &[&[3], minus_two].concat()))
        .nodes("a = Cast halves to:1; b = Cast longs to:1; y = Concat floats a b axis:0");
    assert_eq!(outcome(&sketch, &Tensors::new()).unwrap(), [1.5, 2.5, 1.0, 2.0, 3.0, -2.0]);
}

/// `y = x * w`, with the two elements of `w` at offset 4 of a file.
fn external(location: &str) -> Sketch {
    let entry = |key, value| field(13, [field(1, key), field(2, value)].concat());
    let weight = [header("w", 1, &[2]), entry("location", location), entry("offset", "4"), number(14, 1)].concat();
    Sketch::new(13).input("x", 1, "2").with(field(5, weight)).nodes("y = Mul x w")
}

#[test]
fn external_data_stays_in_the_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, data) = (root.path().join("model"), [0.0f32, 2.0, 3.0].map(f32::to_le_bytes).concat());
    fs::create_dir_all(folder.join("sub")).unwrap();
    for file in ["outside", "model/w.data", "model/sub/w.data"] {
        fs::write(root.path().join(file), &data).unwrap();
    }
    fs::write(folder.join("short"), &data[..11]).unwrap();
    let with = |location: &str| run(&external(location).save(&folder), &x(&[2], &[1.0, 10.0]));
    for location in ["w.data", "./w.data", "sub/w.data"] {
        assert_eq!(with(location).unwrap(), [2.0, 30.0]);
    }
    let absolute = root.path().join("outside");
    for location in ["../outside", "sub/../../outside", absolute.to_str().unwrap(), "..\\outside", "C:outside", ""] {
        assert!(with(location).unwrap_err().contains("not a file inside the model's folder"), "{location}");
    }
    assert!(with("short").unwrap_err().contains("short is truncated"));
    assert!(with("sub").unwrap_err().contains("not a regular file"));
    assert!(with("absent").unwrap_err().contains("absent"));
    // Planning reads no weights.
    shardwright::plan(&open(&folder.join("model.onnx")).unwrap(), &on_ranks(2)).unwrap();

    #[cfg(unix)]
    {
        use std::os::unix::fs::symlink;
        symlink(&absolute, folder.join("link")).unwrap();
        symlink(root.path(), folder.join("up")).unwrap();
        for location in ["link", "up/outside"] {
            assert!(with(location).unwrap_err().contains("a link that leaves the model's folder"), "{location}");
        }
        // The Hub's cache links both files into one folder of blobs.
        let snapshot = root.path().join("snapshot");
        fs::create_dir(&snapshot).unwrap();
        symlink(external("weights").save(&folder), snapshot.join("model.onnx")).unwrap();
        symlink(folder.join("w.data"), snapshot.join("weights")).unwrap();
        assert_eq!(run(&snapshot.join("model.onnx"), &x(&[2], &[1.0, 1.0])).unwrap(), [2.0, 3.0]);
    }
}

#[test]
fn what_is_no_model_is_bad_input() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) = (folder.path().join("model.onnx"), external("w").bytes());
    let crowded = field(7, field(1, []).repeat(1 << 22));
    for (bytes, expected) in [
        (&b""[..], "empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (&whole[..whole.len() / 2], "truncated"),
        (&crowded, "more than the limit"),
    ] {
        fs::write(&path, bytes).unwrap();
        let error = open(&path).unwrap_err();
        assert!(error.kind() == ErrorKind::BadInput && error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn an_op_that_cannot_split_is_named_in_the_plan() {
    let folder = tempfile::tempdir().unwrap();
    let sketch = Sketch::new(13).input("x", 1, "6").ints("axis", &[0]).nodes("sums = CumSum x axis; y = Relu sums");
    let model = open(&sketch.save(folder.path())).unwrap();
    let ran = shardwright::run(&model, &on_ranks(2), &x(&[6], &[1.0; 6])).unwrap();
    assert_eq!(ran.outputs["y"].to_f32(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_eq!(ran.plan.unsplittable, ["cumulative_sum[0]"]);
    assert!(ran.plan.to_string().contains("no way to split"), "{}", ran.plan);
}

#[test]
fn styles_split_a_convolution_by_its_channels() {
    let folder = tempfile::tempdir().unwrap();
    let weights: Vec<f32> = (0..16).map(|index| index as f32).collect();
    let sketch = Sketch::new(13).input("x", 1, "1 4 3").floats("a.weight", &[4, 4, 1], &weights);
    let sketch = sketch.floats("b.weight", &[4, 4, 1], &weights).nodes("h = Conv x a.weight; y = Conv h b.weight");
    let (model, mut options) = (open(&sketch.save(folder.path())).unwrap(), on_ranks(2));
    options.hints.parallelize_module("a", "colwise").parallelize_module("b", "rowwise");
    let plan = shardwright::run(&model, &options, &x(&[1, 4, 3], &[1.0; 12])).unwrap().plan;
    assert_eq!(["a.weight", "b.weight"].map(|name| plan.placements[name].concat()), ["S0", "S1"]);
    assert_eq!((plan.collectives["all_reduce"], plan.collectives["all_gather"]), (1, 0));
}
