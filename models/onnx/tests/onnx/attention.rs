//! `Attention` and `RotaryEmbedding`, beyond the standard's node tests: how they split, and what they refuse.

use shardwright::ir::{Op, Tensor};
use shardwright::{Planned, Tensors};

use crate::wire::Sketch;
use crate::{differences, forced, on_ranks, op_names, open, plan_for};

fn wave(count: usize, frequency: f32) -> Vec<f32> {
    (0..count).map(|index| (index as f32 * frequency).sin()).collect()
}

/// Five tokens with six heads and three KV heads, each 4 wide, after two past tokens. `zeros` is a mask that hides nothing.
fn layer(attention: &str) -> Sketch {
    let mut sketch = Sketch::new(25).input("x", 1, "2 5 8").floats("zeros", &[5, 7], &[0.0; 35]);
    let weights: [(&str, &[usize]); 8] = [
        ("q_proj.weight", &[8, 24]),
        ("k_proj.weight", &[8, 12]),
        ("v_proj.weight", &[8, 12]),
        ("o_proj.weight", &[24, 8]),
        ("past_k", &[2, 3, 2, 4]),
        ("past_v", &[2, 3, 2, 4]),
        ("cos", &[1, 5, 2]),
        ("sin", &[1, 5, 2]),
    ];
    for (index, (name, shape)) in weights.into_iter().enumerate() {
        sketch = sketch.floats(name, shape, &wave(shape.iter().product(), 0.7 + index as f32));
    }
    sketch.nodes(&format!(
        "q0 = MatMul x q_proj.weight; k0 = MatMul x k_proj.weight; v = MatMul x v_proj.weight; \
         q = RotaryEmbedding q0 cos sin num_heads:6 interleaved:1; k = RotaryEmbedding k0 cos sin num_heads:3; \
         a = Attention {attention}; y = MatMul a o_proj.weight"
    ))
}

fn inputs() -> Tensors {
    [("x".to_owned(), Tensor::from_f32(&[2, 5, 8], &wave(80, 0.3)).unwrap())].into()
}

/// The output on one rank, which every strategy of every op must give too.
fn run_every_way(sketch: &Sketch) -> (Planned, Tensors) {
    let folder = tempfile::tempdir().unwrap();
    let model = open(&sketch.save(folder.path())).unwrap();
    let planned = plan_for(&model, on_ranks(1), &inputs()).unwrap();
    let expected = shardwright::run(&model, &on_ranks(1), &inputs()).unwrap().outputs;
    for plan in forced::every_strategy(planned.graph(), &"a=3".parse().unwrap()) {
        let outputs = forced::run(planned.graph(), &plan, &model.checkpoint().unwrap(), &inputs()).unwrap();
        assert_eq!(differences(&outputs, &expected, 1e-4, 1e-4), None);
    }
    (planned, expected)
}

#[test]
fn with_no_mask_it_is_one_op_that_agrees_with_the_formula() {
    for form in ["", "is_causal:1", "is_causal:1 left_window_size:2", "right_window_size:0"] {
        let with = |mask| layer(&format!("q k v {mask} past_k past_v q_num_heads:6 kv_num_heads:3 {form}"));
        let (fused, ours) = run_every_way(&with("_"));
        let (unfused, expected) = run_every_way(&with("zeros"));
        let has_softmax = |planned: &Planned| op_names(planned.graph()).contains(&"softmax[3]".to_owned());
        assert!(!has_softmax(&fused) && has_softmax(&unfused), "{form}");
        assert_eq!(differences(&ours, &expected, 1e-4, 1e-4), None, "{form}");
    }
}

#[test]
fn grouped_heads_stay_split_from_the_projections_to_the_output() {
    for mask in ["_", "zeros"] {
        let folder = tempfile::tempdir().unwrap();
        let sketch = layer(&format!("q k v {mask} past_k past_v q_num_heads:6 kv_num_heads:3 is_causal:1"));
        let mut options = on_ranks(3);
        options.hints.mark_sharding("[qkv]_proj.weight", "(None, tp)").mark_sharding("o_proj.weight", "(tp, None)");
        let planned = plan_for(&open(&sketch.save(folder.path())).unwrap(), options, &inputs()).unwrap();
        let report = planned.report().unwrap();
        assert_eq!(report.collectives.values().sum::<usize>(), 1, "{report}");
        let graph = planned.graph();
        let attends = |&value: &_| matches!(graph.node(value).op(), Op::Attention { .. } | Op::Softmax { .. });
        let result = &planned.plan().stages[0].nodes[graph.values().find(attends).unwrap().index()].result.from;
        assert_eq!(result.splits()[0].dim, if mask == "_" { 2 } else { 1 }, "{report}");
    }
}

#[test]
fn a_mask_with_one_column_broadcasts_at_opset_23_and_is_padded_after() {
    for (opset, expected) in [(23, [4.0, 4.0]), (24, [3.0, 3.0])] {
        let sketch = Sketch::new(opset).input("v", 1, "1 1 2 1").input("q", 1, "1 1 2 1").input("mask", 1, "2 1");
        let zeros = |shape: &[usize]| Tensor::from_f32(shape, &[0.0; 2]).unwrap();
        let v = Tensor::from_f32(&[1, 1, 2, 1], &[3.0, 5.0]).unwrap();
        let inputs = [("v", v), ("q", zeros(&[1, 1, 2, 1])), ("mask", zeros(&[2, 1]))];
        let inputs = inputs.map(|(name, tensor)| (name.to_owned(), tensor)).into();
        let folder = tempfile::tempdir().unwrap();
        let model = open(&sketch.nodes("y = Attention q q v mask").save(folder.path())).unwrap();
        assert_eq!(shardwright::run(&model, &on_ranks(1), &inputs).unwrap().outputs["y"].to_f32(), expected);
    }
}

#[test]
fn a_query_that_sees_no_key_gives_zeros() {
    let sketch = Sketch::new(23).input("x", 1, "1 1 2 1").input("mask", 9, "2 2").nodes("y = Attention x x x mask");
    let mask = Tensor::from_i32(&[2, 2], &[0, 0, 0, 1]).unwrap().cast(shardwright::ir::DType::Bool).unwrap();
    let x = Tensor::from_f32(&[1, 1, 2, 1], &[3.0, 5.0]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let inputs = [("x".to_owned(), x), ("mask".to_owned(), mask)].into();
    let ran = shardwright::run(&open(&sketch.save(folder.path())).unwrap(), &on_ranks(1), &inputs).unwrap();
    assert_eq!(ran.outputs["y"].to_f32(), [0.0, 5.0]);
}

#[test]
fn a_faulty_node_is_refused_with_its_cause() {
    for (attention, expected) in [
        ("q k v", "its attribute `q_num_heads` is missing"),
        ("q k v q_num_heads:5 kv_num_heads:3", "a hidden size of 24 does not make 5 heads"),
        ("q k v q_num_heads:6 kv_num_heads:2", "disagree"),
        ("k q q q_num_heads:3 kv_num_heads:6", "6 KV heads do not divide 3 heads"),
        ("q k v zeros q_num_heads:6 kv_num_heads:3", "must end in a dim of at most 5"),
        ("q k v _ past_k q_num_heads:6 kv_num_heads:3", "its input 5 is missing"),
        ("q k v q_num_heads:6 kv_num_heads:3 left_window_size:-2", "must be at least -1"),
        ("q k v softmax_precision:11", "Attention with `softmax_precision` = 11"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let planned = open(&layer(attention).save(folder.path())).and_then(|m| plan_for(&m, on_ranks(1), &inputs()));
        let error = planned.unwrap_err().to_string();
        assert!(error.contains(expected), "{attention}: {error}");
    }
}
