//! Where rounding or a default could give a wrong answer with no error. The right ones are onnxruntime's.

use shardwright::Tensors;
use shardwright::ir::{DType, Tensor};

use crate::wire::Sketch;
use crate::{on_ranks, open};

const IDENTITY: [f32; 4] = [1.0, 0.0, 0.0, 1.0];

fn run(sketch: Sketch, dtype: DType, inputs: &[(&str, Tensor)]) -> Tensor {
    let (folder, mut options) = (tempfile::tempdir().unwrap(), on_ranks(1));
    options.dtype = Some(dtype);
    let inputs: Tensors = inputs.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
    shardwright::run(&open(&sketch.save(folder.path())).unwrap(), &options, &inputs).unwrap().outputs["y"].clone()
}

fn floats(shape: &[usize], elements: &[f32]) -> Tensor {
    Tensor::from_f32(shape, elements).unwrap()
}

#[test]
fn a_row_that_a_computed_mask_hides_is_no_nan_in_16_bits() {
    let sketch = Sketch::new(13).input("x", 1, "2 2").input("hidden", 1, "2 2").floats("w", &[2, 2], &IDENTITY);
    let inputs = [("x", floats(&[2, 2], &[0.0; 4])), ("hidden", floats(&[2, 2], &[1.0, 1.0, 1.0, 0.0]))];
    for dtype in [DType::Bf16, DType::F16] {
        let masked = sketch.clone().nodes("s = MatMul x w; m = Mul hidden -3.4028235e38; a = Add s m; y = Softmax a");
        assert_eq!(run(masked, dtype, &inputs).to_f32(), [0.5, 0.5, 0.0, 1.0]);
        let infinite = sketch.clone().nodes("s = MatMul x w; m = Log hidden; y = Add s m");
        assert_eq!(run(infinite, dtype, &inputs).to_f32(), [0.0, 0.0, 0.0, f32::NEG_INFINITY]);
    }
}

#[test]
fn a_norm_that_is_spelt_out_does_not_overflow_f16() {
    for length in ["r = ReduceL2 s", "q = Pow s 2; t = ReduceSum q; r = Sqrt t"] {
        let sketch = Sketch::new(13).input("x", 1, "1 2").floats("w", &[2, 2], &IDENTITY);
        let y = run(
            sketch.nodes(&format!("s = MatMul x w; {length}; y = Div s r")),
            DType::F16,
            &[("x", floats(&[1, 2], &[300.0, 400.0]))],
        );
        assert!(y.to_f32().iter().zip([0.6, 0.8]).all(|(ours, right)| (ours - right).abs() < 1e-3), "{length}: {y:?}");
    }
}

#[test]
fn a_resize_divides_by_its_scale_in_f32() {
    let resized = |length: usize, scale: f32, attributes: &str| {
        let sketch = Sketch::new(13).input("x", 1, &length.to_string()).floats("roi", &[0], &[]).floats(
            "scales",
            &[1],
            &[scale],
        );
        let x = floats(&[length], &Vec::from_iter((0..length).map(|at| at as f32)));
        run(sketch.nodes(&format!("y = Resize x roi scales {attributes}")), DType::F32, &[("x", x)]).to_f32()
    };
    let nearest = resized(20, 1.6, "coordinate_transformation_mode:asymmetric nearest_mode:floor");
    assert_eq!([7, 8, 16, 24].map(|at| nearest[at]), [4.0, 5.0, 10.0, 15.0]);
    assert_eq!(resized(4, 1.2, "mode:linear"), [0.0, 1.0, 2.0, 3.0]);
}

#[test]
fn an_integer_power_is_exact_and_empty_axes_squeeze_all() {
    let (x, sketch) = ([("x", Tensor::from_i64(&[1, 1], &[4097]).unwrap())], Sketch::new(13).input("x", 7, "1 1"));
    assert_eq!(run(sketch.clone().nodes("y = Pow x 2"), DType::F32, &x).to_i64(), [16_785_409]);
    assert_eq!(run(sketch.ints("none", &[]).nodes("y = Squeeze x none"), DType::F32, &x).shape(), [0; 0]);
}

#[test]
fn the_default_length_keeps_counted_positions_inside_their_table() {
    let sketch = Sketch::new(14).input("attention_mask", 7, "batch seq").floats("table", &[34, 2], &[0.0; 68]);
    let sketch = sketch.ints("one", &[1]).nodes("c = CumSum attention_mask one; p = Add c one; y = Gather table p");
    let folder = tempfile::tempdir().unwrap();
    let report =
        shardwright::plan(&open(&sketch.save(folder.path())).unwrap(), &on_ranks(1)).unwrap().report().unwrap();
    assert!(report.to_string().contains("seq=32,"), "{report}");
}
