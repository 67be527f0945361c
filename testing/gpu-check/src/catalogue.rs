//! Small graphs that between them reach every kernel, at sizes that cross the edges of quads, warps, tiles and blocks.

use rand::Rng;
use rand::seq::IndexedRandom;
use shardwright::ir::{
    AttentionVariant, Binary, DType, Error, Experts, Gating, Mask, Pooling, Reduction, RotaryPart, Routing, Tensor,
    Unary, ValueId, Window,
};

use crate::kernels::Draft;

pub(crate) type Built = Result<Vec<ValueId>, Error>;

pub(crate) struct Case {
    pub(crate) name: &'static str,
    /// Whether its ops have gradients.
    pub(crate) trains: bool,
    pub(crate) build: fn(&mut Draft) -> Built,
}

pub(crate) const CASES: &[Case] = &[
    Case { name: "pointwise", trains: true, build: pointwise },
    Case { name: "rare functions", trains: false, build: rare },
    Case { name: "integers", trains: false, build: integers },
    Case { name: "matmul", trains: true, build: matmul },
    Case { name: "matmul of a weight beyond the workspace", trains: false, build: large },
    Case { name: "reductions", trains: true, build: reductions },
    Case { name: "scans", trains: false, build: scans },
    Case { name: "softmax, norms and rotary", trains: true, build: rowwise },
    Case { name: "movement", trains: true, build: movement },
    Case { name: "gathers and the cache", trains: false, build: gathers },
    Case { name: "embedding, dropout and loss", trains: true, build: tokens },
    Case { name: "attention", trains: true, build: attention },
    Case { name: "decoding", trains: false, build: decoding },
    Case { name: "a sliding window's cache", trains: false, build: windows },
    Case { name: "variants of the norm and of rotary", trains: true, build: rowwise_variants },
    Case { name: "attention with caps, sinks and narrow values", trains: true, build: attention_variants },
    Case { name: "decoding with caps, sinks and a latent cache", trains: false, build: decoding_variants },
    Case { name: "attention of seeded shapes, for tensor cores", trains: true, build: seeded_attention },
    Case { name: "attention with gradients near the end of f16", trains: true, build: steep_attention },
    Case { name: "a prefill after a cache, for tensor cores", trains: false, build: later_prefills },
    Case { name: "routing", trains: false, build: routing },
    Case { name: "experts", trains: true, build: experts },
    Case { name: "convolution and pooling", trains: false, build: spatial },
];

fn pointwise(d: &mut Draft) -> Built {
    use Unary::{Abs, Exp, GeluTanh, Neg, Offset, Relu, Scale, Sigmoid, Silu, Sqrt, Tanh};
    let mut all = Vec::new();
    for function in [Neg, Abs, Relu, Silu, GeluTanh, Sigmoid, Tanh, Exp, Sqrt, Scale(3.0.into()), Offset(2.0.into())] {
        let x = if function == Sqrt { d.positive(&[3, 37]) } else { d.floats(&[3, 37]) };
        all.push(d.b.unary(function, x)?);
    }
    for function in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min] {
        for [left, right] in [[&[2, 523][..], &[2, 523]], [&[5, 1, 3], &[7, 1]]] {
            let (x, y) = (d.floats(left), if function == Binary::Div { d.positive(right) } else { d.floats(right) });
            all.push(d.b.binary(function, x, y)?);
        }
    }
    // Whole quads have a kernel of their own.
    let [x, y] = [0; 2].map(|_| d.floats(&[3, 1500]));
    let [silu, gelu] = [d.b.unary(Silu, x)?, d.b.unary(GeluTanh, y)?];
    let product = d.b.binary(Binary::Mul, silu, y)?;
    let sum = d.b.binary(Binary::Add, product, gelu)?;
    all.push(d.b.cast(sum, DType::F32)?);
    let x = d.floats(&[9]);
    all.push(d.b.cast(x, DType::F32)?);
    Ok(all)
}

fn rare(d: &mut Draft) -> Built {
    use Unary::{Cos, Erf, Floor, Gelu, IsNan, Log, Reciprocal, Round, Sign, Sin, Softplus};
    let (x, y, mut all) = (d.of(d.dtype, &[3, 37], -3.0..3.0), d.positive(&[37]), Vec::new());
    for function in [Gelu, Erf, Softplus, Sin, Cos, Floor, Round, Sign] {
        all.push(d.b.unary(function, x)?);
    }
    let logarithm = d.b.unary(Log, x)?;
    all.extend([logarithm, d.b.unary(IsNan, logarithm)?, d.b.unary(Reciprocal, y)?, d.b.binary(Binary::Pow, y, x)?]);
    for function in [Binary::Rem, Binary::Mod, Binary::Equal, Binary::Less, Binary::LessOrEqual] {
        all.push(d.b.binary(function, x, y)?);
    }
    for dtype in [DType::Bf16, DType::F16, DType::I32, DType::I64, DType::Bool] {
        all.push(d.b.cast(x, dtype)?);
    }
    Ok(all)
}

fn integers(d: &mut Draft) -> Built {
    use Binary::{Add, Div, Equal, Less, LessOrEqual, Max, Min, Mod, Mul, Pow, Rem, Sub};
    let mut all = Vec::new();
    for (dtype, least) in [(DType::I32, -90.0), (DType::I64, -90.0), (DType::U8, 0.0)] {
        let (x, y) = (d.of(dtype, &[4, 33], least..90.0), d.of(dtype, &[33], 1.0..7.0));
        for function in [Add, Sub, Mul, Div, Max, Min, Pow, Rem, Mod, Equal, Less, LessOrEqual] {
            all.push(d.b.binary(function, x, y)?);
        }
        for function in [Unary::Neg, Unary::Abs, Unary::Relu, Unary::Sign] {
            all.push(d.b.unary(function, x)?);
        }
        let (flags, long) = (d.b.cast(x, DType::Bool)?, d.of(dtype, &[20_001], least..90.0));
        all.extend([d.b.unary(Unary::Not, flags)?, d.b.cast(x, d.dtype)?, d.b.choose(flags, x, y)?]);
        all.extend([d.b.reduce(Reduction::Sum, long, &[0], false)?, d.b.reduce(Reduction::Max, x, &[0], true)?]);
        all.extend([d.b.cumulative_sum(x, 1)?, d.b.arg_extreme(x, 1, true, true)?]);
    }
    Ok(all)
}

fn matmul(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    let batches = [
        [&[2, 3, 5, 7][..], &[2, 3, 7, 4]],
        [&[2, 1, 5, 7], &[3, 7, 4]],
        [&[1, 70], &[70, 1]],
        [&[9, 33], &[2, 33, 67]],
    ];
    for [left, right] in batches {
        let (a, b) = (d.floats(left), d.floats(right));
        all.push(d.b.matmul(a, b)?);
    }
    let (x, weight, bias) = (d.floats(&[2, 35, 40]), d.floats(&[72, 40]), d.floats(&[72]));
    let (right, addend) = (d.floats(&[40, 3]), d.floats(&[35, 1]));
    all.extend([d.b.linear(x, weight, Some(bias))?, d.b.add_matmul(addend, x, right, -0.5, 0.25)?]);
    // cuBLAS takes no two types.
    let wide = d.of(DType::F32, &[70, 40], -1.0..1.0);
    all.push(d.b.linear(wide, weight, Some(bias))?);
    Ok(all)
}

fn large(d: &mut Draft) -> Built {
    if d.dtype != DType::F16 {
        return matmul(d);
    }
    let (x, weight) = (d.of(DType::F32, &[2, 2900], -1.0..1.0), d.floats(&[2900, 2900]));
    Ok(vec![d.b.linear(x, weight, None)?, d.b.matmul(x, weight)?])
}

fn reductions(d: &mut Draft) -> Built {
    let (long, mut all) = (d.positive(&[3, 9001]), Vec::new());
    for dims in [&[0][..], &[1], &[2], &[0, 2]] {
        let [x, y, z] = [0; 3].map(|_| d.floats(&[5, 34, 21]));
        all.extend([
            d.b.mean(x, dims, false)?,
            d.b.reduce(Reduction::Max, y, dims, true)?,
            d.b.reduce(Reduction::Min, z, dims, false)?,
        ]);
    }
    all.push(d.b.reduce(Reduction::Sum, long, &[1], false)?);
    // Long lines of whole quads have a kernel of their own.
    let [positive, negative] = [0.5..2.0, -2.0..-0.5].map(|range| d.of(d.dtype, &[2, 17_000], range));
    all.extend([d.b.mean(positive, &[1], false)?, d.b.reduce(Reduction::Max, negative, &[1], false)?]);
    Ok(all)
}

fn scans(d: &mut Draft) -> Built {
    let (x, near_one, mut all) = (d.floats(&[3, 301, 5]), d.of(d.dtype, &[3, 301, 5], 0.9..1.1), Vec::new());
    for dim in 0..3 {
        all.extend([d.b.cumulative_sum(x, dim)?, d.b.product(near_one, dim)?]);
        all.extend([d.b.arg_extreme(x, dim, true, false)?, d.b.arg_extreme(x, dim, false, true)?]);
    }
    Ok(all)
}

fn rowwise(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    for (shape, dim) in [(&[3, 5, 21][..], 0), (&[3, 45, 6], 1), (&[2, 2100], 1)] {
        let x = d.floats(shape);
        all.push(d.b.softmax(x, dim)?);
    }
    for [rows, width] in [[70, 37], [3, 2100]] {
        let ([x, y], [weight, other, bias]) =
            ([0; 2].map(|_| d.floats(&[rows, width])), [0; 3].map(|_| d.floats(&[width])));
        all.extend([d.b.rms_norm(x, weight, 0.01)?, d.b.layer_norm(y, other, Some(bias), 0.01)?]);
    }
    for half in [3, 260] {
        let (x, positions) = (d.floats(&[2, 3, 2, 2 * half]), d.indices(&[2, 3], 0..50));
        let frequencies: Vec<f32> = (0..half).map(|pair| 0.97f32.powi(pair as i32)).collect();
        all.push(d.b.rotary(x, positions, &frequencies, 1.25)?);
    }
    Ok(all)
}

fn movement(d: &mut Draft) -> Built {
    let ([x, y, z, w], other) = ([0; 4].map(|_| d.floats(&[3, 37, 40])), d.floats(&[3, 2, 40]));
    let index = d.indices(&[3], 0..37);
    let mut all = vec![d.b.transpose(x, &[2, 0, 1])?, d.b.transpose(y, &[1, 0, 2])?, d.b.select(z, index)?];
    all.extend([d.b.slice(z, 2, 3..20)?, d.b.concat(&[other, w], 1)?]);
    Ok(all)
}

fn gathers(d: &mut Draft) -> Built {
    let (x, column, indices) = (d.floats(&[3, 11, 6]), d.floats(&[11, 1]), d.indices(&[2, 5], -6..6));
    let (coordinates, literal) = (d.indices(&[3, 4, 2], -6..6), d.tensor(d.dtype, &[5, 7], -1.0..1.0));
    let mut all = vec![d.b.gather(x, indices, 1)?, d.b.gather(x, indices, 2)?, d.b.gather_nd(x, coordinates, 1)?];
    all.extend([d.b.expand(column, [2, 11, 5])?, d.b.constant(literal)?]);
    let (cache, positions) = (d.b.state("cache", d.dtype, [3, 20, 6])?, d.indices(&[3, 11], 0..20));
    all.push(d.b.cache_write(cache, x, positions)?);
    Ok(all)
}

fn tokens(d: &mut Draft) -> Built {
    let (table, ids) = (d.floats(&[23, 9]), d.indices(&[2, 150], 0..23));
    let (broad, few) = (d.floats(&[4, 1030]), d.indices(&[3], 0..4));
    let (x, logits, labels) = (d.floats(&[2, 3, 37]), d.floats(&[2, 5, 1001]), d.indices(&[2, 5], -200..1001));
    let rows = [d.b.embedding(table, ids, d.dtype)?, d.b.embedding(broad, few, DType::F32)?];
    let (many_logits, few_labels) = (d.floats(&[1, 3, 4500]), d.indices(&[1, 3], 0..4500));
    let losses = [d.b.cross_entropy(logits, labels)?, d.b.cross_entropy(many_logits, few_labels)?];
    Ok([&rows[..], &losses, &[d.b.dropout(x, 0.25)?]].concat())
}

fn attention(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    let shapes = [
        ([2, 37, 4, 20], 2, Mask::Causal, 0.0),
        ([1, 140, 1, 8], 1, Mask::Window(70), 0.25),
        ([1, 18, 1, 136], 1, Mask::None, 0.0),
    ];
    for (shape @ [batch, tokens, _, width], kv_heads, mask, rate) in shapes {
        let (q, [k, v]) = (d.floats(&shape), [0; 2].map(|_| d.floats(&[batch, tokens, kv_heads, width])));
        all.push(d.b.attention_with_dropout([q, k, v], mask, 0.5, rate)?);
    }
    Ok(all)
}

fn decoding(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    for (shape @ [batch, tokens, _, width], keys, mask) in [
        ([2, 1, 10, 20], 700, Mask::Causal),
        ([1, 2, 2, 128], 90, Mask::Window(30)),
        ([1, 40, 2, 6], 150, Mask::Causal),
        ([2, 1, 8, 64], 330, Mask::Causal),
        ([1, 3, 6, 128], 400, Mask::Window(130)),
    ] {
        let (q, [k, v]) = (d.floats(&shape), [0; 2].map(|_| d.floats(&[batch, keys, 2, width])));
        let positions = d.indices(&[batch, tokens], keys as i32 / 2..keys as i32);
        all.push(d.b.attention([q, k, v], Some(positions), mask, 0.5)?);
    }
    Ok(all)
}

/// Each run has one sequence near its start, and one whose ring has wrapped.
fn windows(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    for (tokens, window, starts) in [(1, 300, [0, 770]), (3, 1, [0, 9]), (75, 70, [2, 171])] {
        let q = d.floats(&[2, tokens, 2, 6]);
        let [k, v] = [0; 2].map(|_| d.floats(&[2, tokens, 2, 6]));
        let rings = [0; 2].map(|_| d.floats(&[2, window, 2, 6]));
        let positions: Vec<i32> = starts.into_iter().flat_map(|start| (start..).take(tokens)).collect();
        let positions = d.b.constant(Tensor::from_i32(&[2, tokens], &positions)?)?;
        all.push(d.b.window_attention(
            &[q, k, v, positions, rings[0], rings[1]],
            800.into(),
            0.5,
            Default::default(),
        )?);
        let ring = d.b.state(&format!("ring{window}"), d.dtype, [2, window, 2, 6])?;
        let last = d.b.constant(Tensor::from_i32(&[2], &[tokens as i32 / 2, tokens as i32 - 1])?)?;
        all.push(d.b.ring_write(ring, k, positions, last)?);
    }
    Ok(all)
}

fn rowwise_variants(d: &mut Draft) -> Built {
    let (x, weight, column) = (d.floats(&[70, 37]), d.floats(&[37]), d.floats(&[11, 1]));
    let mut all = vec![d.b.rms_norm_plus_one(x, weight, 0.01)?, d.b.expand(column, [2, 11, 5])?];
    for (start, is_interleaved) in [(0, false), (5, false), (3, true)] {
        let (x, positions) = (d.floats(&[2, 3, 2, 13]), d.indices(&[2, 3], 0..50));
        all.push(d.b.rotary_on(
            [x, positions],
            Some(RotaryPart { start, is_interleaved, least_position: 0 }),
            &[1.0, 0.5, 0.1],
            1.25,
        )?);
    }
    Ok(all)
}

fn attention_variants(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    for (value_width, mask, cap, has_sinks) in [(12, Mask::Causal, Some(1.5), false), (28, Mask::Window(9), None, true)]
    {
        let mut operands =
            vec![d.floats(&[2, 37, 4, 20]), d.floats(&[2, 37, 2, 20]), d.floats(&[2, 37, 2, value_width])];
        operands.extend(has_sinks.then(|| d.floats(&[4])));
        let variant = AttentionVariant { cap: cap.map(Into::into), has_sinks, values_are_keys: false };
        all.push(d.b.attention_as(&operands, mask, [0.5, 0.0], variant)?);
    }
    Ok(all)
}

fn decoding_variants(d: &mut Draft) -> Built {
    let (q, latent, positions) = (d.floats(&[2, 1, 3, 576]), d.floats(&[2, 140, 1, 576]), d.indices(&[2, 1], 45..140));
    let absorbed = AttentionVariant { values_are_keys: true, ..AttentionVariant::default() };
    let mut all = vec![d.b.attention_as(&[q, latent, latent, positions], Mask::Causal, [0.1, 0.0], absorbed)?];

    for (tokens, keys, width, window, cap) in
        [(1, 700, 6, 30, Some(1.5)), (40, 150, 6, 30, Some(1.5)), (1, 200, 16, 130, Some(1.5)), (2, 200, 16, 130, None)]
    {
        let variant = AttentionVariant { cap: cap.map(Into::into), has_sinks: true, values_are_keys: false };
        let [q, k, v] = [tokens, keys, keys].map(|length| d.floats(&[2, length, 2, width]));
        let (positions, sinks) = (d.indices(&[2, tokens], keys as i32 / 2..keys as i32), d.floats(&[2]));
        all.push(d.b.attention_as(&[q, k, v, positions, sinks], Mask::Causal, [0.5, 0.0], variant)?);

        let [k, v, old_k, old_v] = [tokens, tokens, window, window].map(|length| d.floats(&[2, length, 2, width]));
        let positions: Vec<i32> = [0, 177].into_iter().flat_map(|start| (start..).take(tokens)).collect();
        let positions = d.b.constant(Tensor::from_i32(&[2, tokens], &positions)?)?;
        all.push(d.b.window_attention(&[q, k, v, positions, old_k, old_v, sinks], 800.into(), 0.5, variant)?);
    }
    Ok(all)
}

/// The widths of keys and of values: those of the tiles, padded ones, and ones that take several panels.
const HEAD_WIDTHS: [[usize; 2]; 8] =
    [[64, 64], [128, 128], [64, 64], [128, 128], [16, 40], [80, 80], [192, 128], [256, 256]];

fn seeded_attention(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    for (index, [width, value_width]) in HEAD_WIDTHS.into_iter().enumerate() {
        // In f32 these take the plain kernels, which have their own cases.
        let most_tokens = if d.dtype == DType::F32 {
            9
        } else if width > 128 {
            80
        } else {
            150
        };
        let tokens = d.random.random_range(most_tokens / 3..=most_tokens);
        let [batch, kv_heads, group] =
            *[[1, 1, 3], [2, 1, 1], [1, 2, 1]].choose(&mut d.random).expect("there are three");
        let mask = [Mask::Causal, Mask::Window(d.random.random_range(2..tokens)), Mask::None][index % 3];
        let variant = AttentionVariant {
            cap: (index % 4 == 2).then(|| 1.5.into()),
            has_sinks: index % 4 == 3,
            values_are_keys: false,
        };
        let shapes = [[kv_heads * group, width], [kv_heads, width], [kv_heads, value_width]];
        let mut operands = shapes.map(|[heads, width]| d.floats(&[batch, tokens, heads, width])).to_vec();
        operands.extend(variant.has_sinks.then(|| d.floats(&[kv_heads * group])));
        all.push(d.b.attention_as(&operands, mask, [0.25, 0.0], variant)?);
    }
    Ok(all)
}

/// A weight's own gradient is beyond f16 here, and only its product with that weight is within it.
fn steep_attention(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    for width in [64, 136] {
        let [q, k] = [0; 2].map(|_| d.floats(&[1, 70, 1, width]));
        let v = d.of(d.dtype, &[1, 70, 1, width], -30.0..30.0);
        let mixed = d.b.attention([q, k, v], None, Mask::None, 0.01)?;
        all.push(d.b.unary(Unary::Scale(1000.0.into()), mixed)?);
    }
    Ok(all)
}

/// Queries at given positions, over a whole cache and over a window's ring that has wrapped.
fn later_prefills(d: &mut Draft) -> Built {
    let mut all = Vec::new();
    for width in [64, 128] {
        let q = d.floats(&[2, 45, 2, width]);
        let [k, v] = [0; 2].map(|_| d.floats(&[2, 150, 1, width]));
        let positions = d.indices(&[2, 45], 20..150);
        all.push(d.b.attention([q, k, v], Some(positions), Mask::Window(100), 0.25)?);

        let [k, v, old_k, old_v] = [45, 45, 70, 70].map(|length| d.floats(&[2, length, 1, width]));
        let positions: Vec<i32> = [2, 171].into_iter().flat_map(|start| (start..).take(45)).collect();
        let positions = d.b.constant(Tensor::from_i32(&[2, 45], &positions)?)?;
        all.push(d.b.window_attention(&[q, k, v, positions, old_k, old_v], 800.into(), 0.25, Default::default())?);
    }
    Ok(all)
}

/// In 16 bits, many scores are equal.
fn routing(d: &mut Draft) -> Built {
    let (few, many) = (d.floats(&[3, 50, 5]), d.floats(&[70, 288]));
    let grouped = Routing { top: 8, groups: 8, top_groups: 3, group_terms: 2 };
    Ok(vec![d.b.route(few, Routing::top(2))?, d.b.route(many, grouped)?])
}

/// The last has so many tokens that its experts go through the workspace in turns.
fn experts(d: &mut Draft) -> Built {
    let clamped = Gating::Clamped { alpha: 1.702.into(), limit: 7.0.into() };
    let mut all = Vec::new();
    for ([tokens, hidden, experts, inner], gating) in
        [([150, 37, 5, 21], Gating::Silu), ([3, 70, 9, 35], clamped), ([33_000, 1, 3, 1], Gating::Silu)]
    {
        let (x, scores) = (d.floats(&[tokens, hidden]), d.of(DType::F32, &[tokens, experts], 0.01..0.05));
        let choices = d.b.route(scores, Routing::top(2))?;
        let gates = d.b.binary(Binary::Mul, scores, choices)?;
        let is_interleaved = gating != Gating::Silu;
        let [gate_up, down] = [[2 * inner, hidden], [hidden, inner]].map(|[outputs, inputs]| {
            d.floats(&if is_interleaved { [experts, inputs, outputs] } else { [experts, outputs, inputs] })
        });
        let bias = is_interleaved.then(|| d.floats(&[experts, 2 * inner]));
        let how = Experts { top: 2, gating, is_interleaved, imbalance: 1.0.into() };
        all.push(d.b.experts([x, gates, gate_up, down], bias, how)?);
    }
    Ok(all)
}

fn spatial(d: &mut Draft) -> Built {
    let (x, mut window) = (d.floats(&[2, 6, 13, 11]), Window::new(&[3, 2]));
    (window.strides, window.dilations, window.pads) = (vec![2, 1], vec![1, 2], vec![[1, 0], [1, 1]]);
    let mut all = Vec::new();
    for (groups, outputs) in [(1, 70), (2, 18), (6, 6)] {
        let (weight, bias) = (d.floats(&[outputs, 6 / groups, 3, 2]), d.floats(&[outputs]));
        all.push(d.b.conv(x, weight, Some(bias), window.clone(), groups)?);
    }
    let (volume, cube) = (d.floats(&[1, 2, 4, 5, 6]), d.floats(&[9, 2, 2, 2, 2]));
    all.push(d.b.conv(volume, cube, None, Window::new(&[2, 2, 2]), 1)?);
    window.ceil = true;
    for pooling in [Pooling::Max, Pooling::Mean, Pooling::MeanWithPadding] {
        all.push(d.b.pool(pooling, x, window.clone())?);
    }
    let vectors = [d.floats(&[6]), d.floats(&[6]), d.floats(&[6]), d.positive(&[6])];
    all.push(d.b.batch_norm(x, vectors, 0.01)?);
    Ok(all)
}
