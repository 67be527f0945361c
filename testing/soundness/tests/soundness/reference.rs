//! A naive interpreter in f64: one element at a time, with no shards and no code in common with the kernels.

use std::collections::BTreeMap;

use shardwright_ir::{Binary, Graph, Op, Pooling, Reduction, Scalar, Tensor, Unary, Window};

#[derive(Clone, Debug)]
pub(crate) struct Array {
    pub(crate) shape: Vec<usize>,
    pub(crate) elements: Vec<f64>,
}

/// Every index of a shape, row-major.
fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |outer, &size| {
        outer.iter().flat_map(|outer| (0..size).map(move |index| [&outer[..], &[index]].concat())).collect()
    })
}

fn with(index: &[usize], dim: usize, value: usize) -> Vec<usize> {
    [&index[..dim], &[value], &index[dim + 1..]].concat()
}

impl Array {
    /// The element at an index, broadcasting as NumPy does.
    fn at(&self, index: &[usize]) -> f64 {
        let own = self.shape.iter().zip(&index[index.len() - self.shape.len()..]);
        self.elements[own.fold(0, |flat, (&size, &index)| flat * size + if size == 1 { 0 } else { index })]
    }

    /// The elements along one dim through an index.
    fn line(&self, index: &[usize], dim: usize) -> Vec<f64> {
        (0..self.shape[dim]).map(|at| self.at(&with(index, dim, at))).collect()
    }
}

/// The outputs of one run from zero state. `sources` has the inputs and the parameters.
pub(crate) fn evaluate(graph: &Graph, sources: &BTreeMap<String, Tensor>, sizes: &[usize]) -> Vec<Array> {
    interpret(graph, &|name| sources[name].to_f32().into_iter().map(f64::from).collect(), sizes, false)
}

/// The same from elements in f64. In `training`, dropout has the masks of step 0 at seed 0.
pub(crate) fn interpret(
    graph: &Graph,
    source: &dyn Fn(&str) -> Vec<f64>,
    sizes: &[usize],
    training: bool,
) -> Vec<Array> {
    let mut values: Vec<Array> = Vec::new();
    for (value, node) in graph.values().map(|value| (value, graph.node(value))) {
        let kept =
            |rate: Scalar, index: &[usize]| if training { mask(value.index(), rate.get().into(), index) } else { 1.0 };
        let shape = node.ty().shape(sizes).to_vec();
        let x: Vec<&Array> = node.operands().iter().map(|operand| &values[operand.index()]).collect();
        let elements = match node.op() {
            Op::Input | Op::Parameter => source(node.path()),
            Op::State => vec![0.0; shape.iter().product()],
            Op::Reshape | Op::Cast(_) => x[0].elements.clone(),
            op => indices(&shape).iter().map(|index| element(op, &x, index, &kept)).collect(),
        };
        values.push(Array { shape, elements });
    }
    graph.outputs().iter().map(|output| values[output.value.index()].clone()).collect()
}

/// What dropout multiplies an element by. A resumed run must draw the same masks, so the hash is pinned here.
fn mask(node: usize, rate: f64, index: &[usize]) -> f64 {
    let (&last, outer) = index.split_last().unwrap_or((&0, &[]));
    let key = [0, 0, node].iter().chain(outer).fold(0u64, |key, &number| {
        let x = key.wrapping_add((number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    });
    let x = (last as u32 ^ key as u32).wrapping_mul(0x9e37_79b1);
    let x = (x ^ (x >> 16)).wrapping_add((key >> 32) as u32).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    if f64::from(x ^ (x >> 16)) < rate * 2f64.powi(32) { 0.0 } else { 1.0 / (1.0 - rate) }
}

fn element(op: &Op, x: &[&Array], index: &[usize], kept: &dyn Fn(Scalar, &[usize]) -> f64) -> f64 {
    let last = index.len().saturating_sub(1);
    match *op {
        Op::Unary(function) => unary(function, x[0].at(index)),
        Op::Binary(function) => binary(function, x[0].at(index), x[1].at(index)),
        Op::MatMul { transposed, alpha, beta, .. } => {
            let right = |k| if transposed { [index[last], k] } else { [k, index[last]] };
            let term = |k| x[0].at(&with(index, last, k)) * x[1].at(&[&index[..last - 1], &right(k)].concat());
            let product: f64 = (0..x[0].shape[x[0].shape.len() - 1]).map(term).sum();
            f64::from(alpha.get()) * product + x.get(2).map_or(0.0, |addend| f64::from(beta.get()) * addend.at(index))
        }
        Op::Reduce { reduction, mean, ref dims, keep, .. } => {
            let mut first = index.to_vec();
            dims.iter().filter(|_| !keep).for_each(|&dim| first.insert(dim, 0));
            let reduced = indices(&dims.iter().map(|&dim| x[0].shape[dim]).collect::<Vec<_>>());
            let terms = reduced.iter().map(|at| {
                dims.iter().zip(at).for_each(|(&dim, &at)| first[dim] = at);
                x[0].at(&first)
            });
            match reduction {
                Reduction::Sum => terms.sum::<f64>() / if mean { reduced.len() as f64 } else { 1.0 },
                Reduction::Max => terms.fold(f64::NEG_INFINITY, f64::max),
                _ => terms.fold(f64::INFINITY, f64::min),
            }
        }
        Op::Softmax { dim, .. } => softmax(&x[0].line(index, dim))[index[dim]],
        Op::Norm { centred, epsilon, .. } => {
            let row = x[0].line(index, last);
            let mean = if centred { row.iter().sum::<f64>() / row.len() as f64 } else { 0.0 };
            let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64;
            let normal = (row[index[last]] - mean) / (variance + f64::from(epsilon.get())).sqrt();
            normal * x[1].at(index) + x.get(2).map_or(0.0, |bias| bias.at(index))
        }
        Op::Transpose { ref order, .. } => {
            let mut source = index.to_vec();
            order.iter().zip(index).for_each(|(&dim, &at)| source[dim] = at);
            x[0].at(&source)
        }
        Op::Slice { dim, start, .. } => x[0].at(&with(index, dim, start + index[dim])),
        Op::Concat { dim, .. } => {
            let mut places = x.iter().flat_map(|part| (0..part.shape[dim]).map(move |at| (part, at)));
            places.nth(index[dim]).map(|(part, at)| part.at(&with(index, dim, at))).unwrap()
        }
        Op::Embedding => x[0].at(&[x[1].at(&index[..last]) as usize, index[last]]),
        Op::Select => x[0].at(&[&[index[0], x[1].at(&index[..1]) as usize], &index[1..]].concat()),
        Op::Rotary { ref frequencies, scale, .. } => {
            let (half, head) = (frequencies.len(), x[0].line(index, 3));
            let pair = index[3] % half;
            let (sin, cos) = (x[1].at(&index[..2]) * f64::from(frequencies[pair].get())).sin_cos();
            let (a, b) = (head[pair], head[pair + half]);
            f64::from(scale.get()) * if index[3] < half { a * cos - b * sin } else { b * cos + a * sin }
        }
        Op::Attention { scale, causal, window, dropout, .. } => {
            let position = x.get(3).map_or(index[1], |positions| positions.at(&index[..2]) as usize);
            let seen = |&key: &usize| !causal || (key <= position && window.is_none_or(|size| position - key < size));
            let kv_head = index[2] / (x[0].shape[2] / x[1].shape[2]);
            let keys: Vec<_> = (0..x[1].shape[1]).filter(seen).map(|key| [index[0], key, kv_head, index[3]]).collect();
            let dot = |key| x[0].line(index, 3).iter().zip(x[1].line(key, 3)).map(|(q, k)| q * k).sum::<f64>();
            let scores: Vec<f64> = keys.iter().map(|key| f64::from(scale.get()) * dot(key)).collect();
            let kept = |key: usize| kept(dropout, &[index[0], index[1], index[2], key]);
            softmax(&scores).iter().zip(&keys).map(|(weight, key)| weight * kept(key[1]) * x[2].at(key)).sum()
        }
        Op::Dropout { rate, .. } => x[0].at(index) * kept(rate, index),
        Op::LogitMax | Op::LogitSum | Op::CrossEntropy => {
            let logits = x[0].line(&[index, &[0]].concat(), index.len());
            match op {
                Op::LogitMax => logits.into_iter().fold(f64::NEG_INFINITY, f64::max),
                Op::LogitSum => logits.iter().map(|logit| (logit - x[1].at(index)).exp()).sum(),
                _ if x[1].at(index) < 0.0 => 0.0,
                _ => -softmax(&logits)[x[1].at(index) as usize].ln(),
            }
        }
        Op::WindowAttention { scale, .. } => {
            let position = x[3].at(&index[..2]) as usize;
            let start = position - index[1];
            let window = x[4].shape[1];
            let kv_head = index[2] / (x[0].shape[2] / x[1].shape[2]);
            let row = |fresh: usize, ring: usize, key: usize| match key.checked_sub(start) {
                Some(token) => x[fresh].line(&[index[0], token, kv_head, 0], 3),
                None => x[ring].line(&[index[0], key % window, kv_head, 0], 3),
            };
            let keys = (position + 1).saturating_sub(window)..=position;
            let dot = |key| x[0].line(index, 3).iter().zip(row(1, 4, key)).map(|(q, k)| q * k).sum::<f64>();
            let scores: Vec<f64> = keys.clone().map(|key| f64::from(scale.get()) * dot(key)).collect();
            softmax(&scores).iter().zip(keys).map(|(weight, key)| weight * row(2, 5, key)[index[3]]).sum()
        }
        Op::RingWrite => {
            let slot = |token| x[2].at(&[index[0], token]) as usize % x[0].shape[1];
            let writer = (0..=x[3].at(&index[..1]) as usize).rfind(|&token| slot(token) == index[1]);
            writer.map_or(x[0].at(index), |token| x[1].at(&with(index, 1, token)))
        }
        Op::CacheWrite => {
            let writer = (0..x[1].shape[1]).rfind(|&token| x[2].at(&[index[0], token]) as usize == index[1]);
            writer.map_or(x[0].at(index), |token| x[1].at(&with(index, 1, token)))
        }
        Op::Conv { ref window, groups, .. } => {
            let (inputs, group) = (x[1].shape[1], index[1] / (x[1].shape[0] / groups));
            let term = |at: &Vec<usize>| {
                let pixel = tap(x[0], window, &with(index, 1, group * inputs + at[0]), &at[1..]);
                pixel.unwrap_or(0.0) * x[1].at(&[&index[1..2], at].concat())
            };
            indices(&x[1].shape[1..]).iter().map(term).sum::<f64>() + x.get(2).map_or(0.0, |bias| bias.at(&index[1..2]))
        }
        Op::Pool { pooling, ref window, .. } => {
            let taps = indices(&window.kernel);
            let pixels: Vec<f64> = taps.iter().filter_map(|at| tap(x[0], window, index, at)).collect();
            let is_padded = |at: &&Vec<usize>| {
                let end = |dim: usize| x[0].shape[2 + dim] + window.pads[dim][0] + window.pads[dim][1];
                (0..at.len())
                    .all(|dim| index[2 + dim] * window.strides[dim] + at[dim] * window.dilations[dim] < end(dim))
            };
            match pooling {
                Pooling::Max => pixels.into_iter().fold(f64::NEG_INFINITY, f64::max),
                Pooling::Mean => pixels.iter().sum::<f64>() / pixels.len() as f64,
                _ => pixels.iter().sum::<f64>() / taps.iter().filter(is_padded).count() as f64,
            }
        }
        Op::BatchNorm { epsilon, .. } => {
            let [weight, bias, mean, variance] = [1, 2, 3, 4].map(|operand| x[operand].at(&index[1..2]));
            (x[0].at(index) - mean) / (variance + f64::from(epsilon.get())).sqrt() * weight + bias
        }
        _ => panic!("the reference lacks {op}"),
    }
}

/// The element under one tap of the window of an output, unless that is padding.
fn tap(x: &Array, window: &Window, output: &[usize], tap: &[usize]) -> Option<f64> {
    let place = |dim: usize| {
        let padded = output[2 + dim] * window.strides[dim] + tap[dim] * window.dilations[dim];
        padded.checked_sub(window.pads[dim][0]).filter(|&place| place < x.shape[2 + dim])
    };
    Some(x.at(&[&output[..2], &(0..tap.len()).map(place).collect::<Option<Vec<_>>>()?].concat()))
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores.iter().map(|score| (score - largest).exp() / sum).collect()
}

fn unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Relu => x.max(0.0),
        Unary::Silu => x / (1.0 + (-x).exp()),
        Unary::GeluTanh => 0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Tanh => x.tanh(),
        Unary::Exp => x.exp(),
        Unary::Sqrt => x.sqrt(),
        Unary::Scale(factor) => x * f64::from(factor.get()),
        Unary::Offset(offset) => x + f64::from(offset.get()),
        _ => panic!("the reference lacks {function:?}"),
    }
}

fn binary(function: Binary, a: f64, b: f64) -> f64 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Max => a.max(b),
        Binary::Min => a.min(b),
        _ => panic!("the reference lacks {function:?}"),
    }
}
