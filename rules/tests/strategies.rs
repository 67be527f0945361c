//! Which strategies the rules offer. The workflows' crate runs them all, to see that they are right.

use serde_json::{Value, from_value};
use shardwright_ir::{Binary, Builder, DType, Error, Graph, Mask, Mesh, Reduction, Unary, ValueId};
use shardwright_rules::{Rules, Strategy};

/// A graph of one op, named as in the DTensor fixture, on inputs of these shapes.
fn one_op(name: &str, shapes: &[Vec<usize>]) -> Result<(Graph, ValueId), Error> {
    let mut b = Builder::new();
    let mut x = Vec::new();
    for (index, shape) in shapes.iter().enumerate() {
        let dtype = if (name, index) == ("embedding", 1) { DType::I32 } else { DType::F32 };
        x.push(b.input(&index.to_string(), dtype, shape.iter().copied())?);
    }
    let y = match name {
        "mm" | "bmm" => b.matmul(x[0], x[1]),
        "addmm" | "addmm_full_bias" | "baddbmm" => b.add_matmul(x[2], x[0], x[1], 1.0, 1.0),
        "add" | "add_broadcast" => b.binary(Binary::Add, x[0], x[1]),
        "add_scalar" => b.unary(Unary::Offset(2.0.into()), x[0]),
        "mul" | "mul_broadcast" => b.binary(Binary::Mul, x[0], x[1]),
        "sum" | "sum_keepdim" => b.reduce(Reduction::Sum, x[0], &[1], name == "sum_keepdim"),
        "sum_all" => b.reduce(Reduction::Sum, x[0], &[0, 1, 2], false),
        "mean" | "mean_uneven" => b.mean(x[0], &[1], false),
        "softmax" => b.softmax(x[0], 2),
        "layer_norm" => b.layer_norm(x[0], x[1], Some(x[2]), 1e-5),
        "embedding" => b.embedding(x[0], x[1], DType::F32),
        "reshape" => b.reshape(x[0], [16, 6]),
        _ if name.starts_with("sdpa") => b.attention([x[0], x[1], x[2]], None, Mask::Causal, 1.0),
        _ => panic!("no op is named {name}"),
    }?;
    b.output("y", y)?;
    Ok((b.finish()?, y))
}

#[test]
fn every_sound_strategy_of_dtensor_has_a_counterpart() {
    let reference: Value = serde_json::from_str(include_str!("fixtures/dtensor-strategies.json")).unwrap();
    let (mesh, mut compared) = ("tp=2".parse::<Mesh>().unwrap(), 0);
    for op in reference["ops"].as_array().unwrap() {
        let name = op["name"].as_str().unwrap();
        // PyTorch has the addend first, and the heads before the tokens.
        let (addend, heads) = (usize::from(name.contains("addmm") || name == "baddbmm"), name.starts_with("sdpa"));
        let mut shapes: Vec<Vec<usize>> = from_value(op["input_shapes"].clone()).unwrap();
        shapes.rotate_left(addend);
        shapes.iter_mut().filter(|_| heads).for_each(|shape| shape.swap(1, 2));
        let (graph, y) = one_op(name, &shapes).unwrap();
        let placements = |strategy: &Strategy| -> Vec<String> {
            let layouts = strategy.operands().iter().chain([strategy.result()]);
            layouts.map(|layout| layout.placements(&mesh)[0].to_string()).collect()
        };
        let ours: Vec<_> = Rules::new().strategies(&graph, y, &mesh).iter().map(placements).collect();
        for strategy in op["strategies"].as_array().unwrap().iter().filter(|s| !s.to_string().contains("avg")) {
            let mut theirs: Vec<&str> = strategy["inputs"].as_array().unwrap().iter().flat_map(Value::as_str).collect();
            theirs.rotate_left(addend);
            // Masking is the kernel's own work here: the ids are plain replicas, and the result a plain sum.
            theirs.iter_mut().filter(|input| **input == "P(mask)").for_each(|input| *input = "R");
            theirs.push(strategy["output"].as_str().unwrap().trim_end_matches("(mask)"));
            theirs.iter_mut().filter(|tensor| heads && **tensor == "S1").for_each(|tensor| *tensor = "S2");
            assert!(ours.iter().any(|ours| *ours == theirs), "{name} lacks {theirs:?}");
            compared += 1;
        }
    }
    assert_eq!(compared, 94);
}

#[test]
fn strategies_as_text() {
    let table = |name: &str, shapes: &[Vec<usize>], mesh: &str| {
        let ((graph, y), mesh) = (one_op(name, shapes).unwrap(), mesh.parse::<Mesh>().unwrap());
        let strategies = Rules::new().strategies(&graph, y, &mesh);
        let lines = strategies.iter().map(|strategy| format!("  {}\n", strategy.text(&graph.types(y), &mesh)));
        format!("{name} of {shapes:?} on {mesh}\n{}", lines.collect::<String>())
    };
    insta::assert_snapshot!(
        [
            table("addmm", &[vec![4, 6], vec![6, 8], vec![8]], "tp=2"),
            table("reshape", &[vec![12, 8]], "tp=4"),
            table("sdpa", &[vec![1, 1, 9, 8], vec![1, 5, 3, 8], vec![1, 5, 3, 8]], "tp=2"),
            table("sdpa", &[vec![1, 1, 4, 8], vec![1, 5, 2, 8], vec![1, 5, 2, 8]], "tp=4"),
        ]
        .concat()
    );
}

#[test]
fn the_cache_is_keyed_by_types_and_sizes_and_not_by_names() {
    let mut rules = Rules::new();
    let mut strategies = |k: usize, mesh: &str| {
        let (graph, y) = one_op("mm", &[vec![4, k], vec![k, 8]]).unwrap();
        rules.strategies(&graph, y, &mesh.parse().unwrap())
    };
    let first = strategies(6, "tp=2");
    assert!(std::sync::Arc::ptr_eq(&first, &strategies(6, "dp=2")));
    assert_ne!(first, strategies(1, "tp=2"));
    assert_ne!(first, strategies(6, "tp=3"));
}
