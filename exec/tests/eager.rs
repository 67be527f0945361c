//! Eager ops from every layout of their operands, against the same ops on one rank.

use shardwright_exec::eager::{DistributedTensor, World};
use shardwright_ir::{Binary, Builder, DType, Error, Mask, Reduction, Tensor, Unary, ValueId};

type Ops = fn(&mut Builder, &[ValueId]) -> Result<ValueId, Error>;

fn world(mesh: &str) -> World {
    World::new(mesh.parse().unwrap()).unwrap()
}

/// Small whole numbers of both signs, whose sums are exact in any order and in 16 bits.
fn numbers(shape: &[usize], seed: usize) -> Tensor {
    let elements: Vec<f32> =
        (0..shape.iter().product()).map(|i: usize| ((i * 5 + seed * 3) % 7) as f32 - 3.0).collect();
    Tensor::from_f32(shape, &elements).unwrap()
}

/// Every choice of R, P and a split dim for each axis.
fn layouts(dims: usize, axes: usize) -> Vec<String> {
    let one: Vec<String> = ["R".into(), "P".into()].into_iter().chain((0..dims).map(|dim| format!("S{dim}"))).collect();
    (1..axes).fold(one.clone(), |all, _| all.iter().flat_map(|a| one.iter().map(move |b| format!("{a},{b}"))).collect())
}

/// Distributes a tensor. Pending terms get noise that cancels, so that an op which is not linear cannot pass as one.
fn spread(world: &World, tensor: &Tensor, layout: &str) -> DistributedTensor {
    let plain = world.distribute(tensor, layout).unwrap();
    let Some(&axis) = plain.layout().pending().first() else { return plain };
    let noisy = |(rank, shard): (usize, &Tensor)| {
        let sign = [2.0, -2.0, 0.0][world.mesh().coordinate(rank, axis).min(2)];
        let terms: Vec<f32> = shard.to_f32().iter().enumerate().map(|(i, x)| x + sign * (1 + i % 3) as f32).collect();
        Tensor::from_f32(shard.shape(), &terms).unwrap().cast(shard.dtype()).unwrap()
    };
    world.from_local(plain.local().iter().enumerate().map(noisy).collect(), tensor.shape(), layout).unwrap()
}

/// Tries every combination of layouts, or where those are many, a stride through them that meets each layout.
fn check(mesh: &str, tensors: &[Tensor], ops: Ops) {
    let run = |world: &World, layouts: &[&str]| {
        let operands: Vec<_> = tensors.iter().zip(layouts).map(|(t, layout)| spread(world, t, layout)).collect();
        world.apply(&operands.iter().collect::<Vec<_>>(), ops).unwrap().full_tensor().unwrap()
    };
    let (wanted, world) = (run(&world("tp=1"), &["R"; 3]), world(mesh));
    let each: Vec<_> = tensors.iter().map(|tensor| layouts(tensor.shape().len(), world.mesh().axes().len())).collect();
    let total: usize = each.iter().map(Vec::len).product();
    for mut index in (0..total).step_by(if total > 1000 {
        211
    } else if total > 300 {
        7
    } else {
        1
    }) {
        let mut pick = |count: usize| (index % count, index /= count).0;
        let layouts: Vec<&str> = each.iter().map(|layouts| layouts[pick(layouts.len())].as_str()).collect();
        let got = run(&world, &layouts);
        assert_eq!((got.dtype(), got.shape()), (wanted.dtype(), wanted.shape()));
        let close = got.to_f32().iter().zip(wanted.to_f32()).all(|(a, b)| (a - b).abs() <= 1e-5);
        assert!(close, "{layouts:?} on {mesh}: {:?} for {:?}", got.to_f32(), wanted.to_f32());
    }
}

#[test]
fn ops_match_one_rank_from_every_layout() {
    let cases: [(&[&[usize]], Ops); 10] = [
        (&[&[5, 3], &[3, 2]], |b, v| b.matmul(v[0], v[1])),
        (&[&[3, 5, 2], &[3, 5, 4], &[3, 4, 2]], |b, v| b.add_matmul(v[0], v[1], v[2], 0.5, 2.0)),
        (&[&[5, 3], &[3]], |b, v| b.binary(Binary::Mul, v[0], v[1])),
        (&[&[5, 3], &[5, 3]], |b, v| b.concat(v, 1)),
        (&[&[5, 3]], |b, v| b.unary(Unary::Relu, v[0])),
        (&[&[5, 3]], |b, v| b.mean(v[0], &[0], false)),
        (&[&[5, 3]], |b, v| b.reduce(Reduction::Max, v[0], &[0], true).and_then(|max| b.softmax(max, 1))),
        (&[&[6, 4]], |b, v| b.reshape(v[0], [4, 3, 2]).and_then(|x| b.transpose(x, &[2, 0, 1]))),
        (&[&[5, 3], &[3]], |b, v| b.rms_norm(v[0], v[1], 1e-5)),
        (&[&[2, 3, 2, 4]], |b, v| b.attention([v[0]; 3], None, Mask::Causal, 0.25)),
    ];
    for (shapes, ops) in cases {
        let tensors: Vec<Tensor> = shapes.iter().enumerate().map(|(seed, shape)| numbers(shape, seed)).collect();
        check("tp=3", &tensors, ops);
        check("dp=2,tp=2", &tensors, ops);
    }
}

#[test]
fn sixteen_bit_tensors_keep_their_type() {
    let tensors = [numbers(&[5, 3], 0).cast(DType::Bf16).unwrap(), numbers(&[3, 2], 1).cast(DType::F16).unwrap()];
    check("tp=2", &tensors, |b, v| b.matmul(v[0], v[1]));
}

#[test]
fn a_dim_split_twice_is_nested_with_the_first_axis_major() {
    let x = Tensor::from_f32(&[5], &[0.0, 1.0, 2.0, 3.0, 4.0]).unwrap();
    let split = world("dp=2,tp=2").distribute(&x, "[Shard(0), Shard(0)]").unwrap();
    let held = |tensor: &DistributedTensor| tensor.local().iter().map(Tensor::to_f32).collect::<Vec<_>>();
    assert_eq!(held(&split), [vec![0.0, 1.0], vec![2.0], vec![3.0], vec![4.0]]);
    assert_eq!(held(&split.redistribute("((tp, dp),)").unwrap()), [vec![0.0, 1.0], vec![3.0], vec![2.0], vec![4.0]]);
    assert_eq!(split.full_tensor().unwrap(), x);
}

#[test]
fn an_op_takes_the_strategy_that_is_listed_first() {
    let world = world("tp=2");
    let [a, b] =
        [([8, 6], "S1"), ([6, 4], "S0")].map(|(shape, layout)| world.distribute(&numbers(&shape, 0), layout).unwrap());
    let listed = world.strategies(&[&a, &b], |b, v| b.matmul(v[0], v[1])).unwrap();
    let [first, second, ..] = listed.as_slice() else { panic!("{listed}") };
    assert_eq!(first.text, "(None, tp), (tp, None) -> (None, None) sum(tp)");
    assert!(first.redistribution_seconds == 0.0 && second.redistribution_seconds > 0.0);
    assert_eq!(listed.to_string().lines().count(), 1 + 6);
    assert_eq!(*world.apply(&[&a, &b], |b, v| b.matmul(v[0], v[1])).unwrap().layout(), first.result);
}

#[test]
fn bad_input_is_refused() {
    let (two, x) = (world("tp=2"), numbers(&[3], 0));
    let (here, elsewhere) = (two.distribute(&x, "S0").unwrap(), world("dp=3").distribute(&x, "S0").unwrap());
    let ids = two.distribute(&Tensor::from_i32(&[2], &[0, 9]).unwrap(), "S0").unwrap();
    let table = two.distribute(&numbers(&[4, 2], 0), "R").unwrap();
    let errors = [
        (two.from_local(vec![x.clone()], &[3], "R"), "1 shards for the 2 ranks"),
        (
            two.from_local(vec![x.clone(), x.clone()], &[3], "S0"),
            "rank 0's shard is f32[3], but the layout gives it f32[2]",
        ),
        (two.from_local(vec![x.clone(), numbers(&[3], 1)], &[3], "R"), "ranks 0 and 1 hold the same elements"),
        (two.distribute(&x, "S1"), "cannot split dim 1"),
        (ids.redistribute("P"), "no reduction of i32[2] can be pending"),
        (two.apply(&[&here, &elsewhere], |b, v| b.binary(Binary::Add, v[0], v[1])), "lies on the mesh dp=3"),
        (two.apply(&[&here], |b, _| b.parameter("w", DType::F32, [3])), "can declare no input, parameter"),
        (two.apply(&[&table, &ids], |b, v| b.embedding(v[0], v[1], DType::F32)), "rank 1 failed: embedding: id 9"),
    ];
    for (outcome, wanted) in errors {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(wanted), "{error}");
    }
}
