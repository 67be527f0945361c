//! Random graphs, with data for them.

mod spatial;
mod training_case;

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright_ir::{Binary, Builder, DType, Error, Graph, Mask, Reduction, Size, Tensor, Unary, ValueId};

pub(crate) use self::training_case::{Tensors, TrainingCase};
use crate::dice::Dice;

/// The kinds of op that [`RandomGraph::op`] adds.
pub(crate) const KINDS: usize = 19;
/// The kinds after those, which have no gradient.
pub(crate) const SPATIAL_KINDS: usize = 5;
const BOUND: usize = 6;

pub(crate) struct RandomGraph<'a> {
    dice: &'a Dice,
    b: Builder,
    /// Each source, and the range of its elements: whole numbers for i32, and otherwise eighths, which add exactly.
    sources: Vec<(ValueId, Range<i32>)>,
    values: Vec<ValueId>,
    run_time: Option<Size>,
    /// What the run-time size is in a run.
    length: usize,
    /// With this, each operand is a sum of so many terms, so that a plan can leave it pending.
    pub(crate) terms: Option<usize>,
    pub(crate) dtype: DType,
    /// Multiplies the sizes, for a graph that is only priced.
    pub(crate) scale: usize,
    /// Whether most operands depend on a weight, and none on state.
    pub(crate) trains: bool,
}

/// A graph and what it runs on.
pub(crate) struct Sample {
    pub(crate) graph: Graph,
    pub(crate) sources: BTreeMap<String, Tensor>,
    pub(crate) sizes: Vec<usize>,
}

impl<'a> RandomGraph<'a> {
    pub(crate) fn new(dice: &'a Dice) -> Self {
        let (b, sources, values) = Default::default();
        let length = 1 + dice.below(BOUND);
        Self {
            dice,
            b,
            sources,
            values,
            run_time: None,
            length,
            terms: None,
            dtype: DType::F32,
            scale: 1,
            trains: false,
        }
    }

    fn size(&mut self) -> Size {
        if !self.dice.one_in(6) {
            return (self.dice.pick(&[2, 1, 3, 4, 5, 6, 8, 12]) * self.scale).into();
        }
        *self.run_time.get_or_insert_with(|| self.b.size("n", BOUND * self.scale).unwrap())
    }

    /// The sizes of a recent value if it suits, so that ops chain, and otherwise new ones.
    pub(crate) fn sizes(&mut self, dims: RangeInclusive<usize>) -> Vec<Size> {
        let recent = self.values.iter().rev().skip(usize::from(self.dice.one_in(3))).map(|&value| self.b.ty(value));
        let mut suitable = recent.filter(|ty| dims.contains(&ty.dims()) && (self.scale > 1 || ty.elements() < 600));
        if let Some(ty) = suitable.next() {
            return ty.sizes().to_vec();
        }
        (0..self.dice.pick(&dims.collect::<Vec<_>>())).map(|_| self.size()).collect()
    }

    fn source(&mut self, dtype: DType, sizes: &[Size], range: Range<i32>) -> ValueId {
        if self.trains && dtype.is_float() && !self.dice.one_in(6) {
            return self.weighted(dtype, sizes, range);
        }
        let name = format!("s{}", self.sources.len());
        let fixed = sizes.iter().all(|size| size.symbol().is_none());
        let source = if fixed && dtype.is_float() && self.terms.is_none() && !self.trains && !self.dice.one_in(3) {
            let dtype = if self.values.is_empty() || !self.dice.one_in(3) { dtype } else { DType::Bf16 };
            let weight = self.b.parameter(&name, dtype, sizes.iter().map(|size| size.bound())).unwrap();
            self.sources.push((weight, range));
            return weight;
        } else {
            self.b.input(&name, dtype, sizes.iter().copied()).unwrap()
        };
        self.sources.push((source, range));
        source
    }

    fn indices(&mut self, sizes: &[Size], of: Size) -> ValueId {
        self.source(DType::I32, sizes, 0..of.at(&[self.length]) as i32)
    }

    /// The reduction of so many terms of mixed signs, in the module `terms`.
    pub(crate) fn reduced(&mut self, reduction: Reduction, terms: usize, sizes: &[Size]) -> ValueId {
        let terms = self.source(self.dtype, &[&[terms.into()], sizes].concat(), -8..9);
        self.b.module("terms", |b| b.reduce(reduction, terms, &[0], false)).unwrap()
    }

    /// A value of these sizes: often an earlier one, and sometimes one that a reshape gives factors.
    fn operand(&mut self, sizes: &[Size], dtype: Option<DType>) -> ValueId {
        let suits = |&&value: &&ValueId| self.b.ty(value).sizes() == sizes && self.b.ty(value).dtype() == self.dtype;
        if let Some(&value) = self.values.iter().rev().filter(suits).nth(usize::from(self.dice.one_in(3))) {
            return value;
        }
        let mut value = match self.terms {
            Some(terms) => self.reduced(Reduction::Sum, terms, sizes),
            None => self.source(self.dtype, sizes, -8..9),
        };
        if self.terms.is_some() && self.dice.one_in(2) && self.b.ty(value).elements() > 0 {
            let sizes = self.regrouped(sizes);
            self.b.reshape(value, sizes).unwrap();
        }
        if let Some(dtype) = dtype.filter(|&dtype| dtype != self.b.ty(value).dtype()) {
            value = self.b.cast(value, dtype).unwrap();
        }
        self.values.extend(Some(value).filter(|_| self.terms.is_none()));
        value
    }

    /// The same elements, with some neighbouring dims merged and then some cut into factors.
    fn regrouped(&self, sizes: &[Size]) -> Vec<Size> {
        let mut out: Vec<Size> = Vec::new();
        for &size in sizes {
            match out.last_mut().filter(|last| last.symbol().or(size.symbol()).is_none() && self.dice.one_in(2)) {
                Some(last) => *last = (last.bound() * size.bound()).into(),
                None => out.push(size),
            }
        }
        for _ in 0..if out.is_empty() { 0 } else { self.dice.below(3) } {
            let dim = self.dice.below(out.len());
            if out[dim].symbol().is_none() && out.len() < 5 {
                let (size, major) = (out[dim].bound(), self.dice.divisor(out[dim].bound().min(720)));
                let major = if size.is_multiple_of(major) { major } else { 1 };
                out.splice(dim..=dim, [major.into(), (size / major).into()]);
            }
        }
        out
    }

    fn broadcastable(&self, sizes: &[Size]) -> Vec<Size> {
        let kept = &sizes[if self.dice.one_in(3) { self.dice.below(sizes.len() + 1) } else { 0 }..];
        kept.iter().map(|&size| if self.dice.one_in(5) { 1.into() } else { size }).collect()
    }

    /// Adds an op of one of the [`KINDS`].
    pub(crate) fn op(&mut self, kind: usize) -> ValueId {
        let value = match kind {
            0..5 => self.arithmetic(kind),
            5..10 => self.by_dim(kind),
            13 if self.trains => self.by_token(15),
            KINDS.. => self.spatial(kind - KINDS),
            16 | 17 => self.by_element(kind),
            _ => self.by_token(kind),
        };
        self.values.push(value.unwrap());
        self.values[self.values.len() - 1]
    }

    fn arithmetic(&mut self, kind: usize) -> Result<ValueId, Error> {
        use Unary::{Abs, Exp, GeluTanh, Neg, Offset, Relu, Scale, Sigmoid, Silu, Sqrt, Tanh};
        let dice = self.dice;
        let sizes = self.sizes(if kind < 3 { 0..=3 } else { 2..=3 });
        if kind == 0 {
            let (scale, offset) = (Scale((-1.5).into()), Offset(2.0.into()));
            let function = dice.pick(&[Neg, Abs, Relu, Silu, GeluTanh, Sigmoid, Tanh, Exp, Sqrt, scale, offset]);
            let tame = matches!(function, Exp | Sqrt);
            let x = if tame { self.source(self.dtype, &sizes, 1..9) } else { self.operand(&sizes, None) };
            return self.b.unary(function, x);
        }
        let x = self.operand(&sizes, None);
        if kind < 3 {
            let function = dice.pick(&[Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min]);
            let other = self.broadcastable(&sizes);
            let y = if function == Binary::Div {
                self.source(self.dtype, &other, 4..9)
            } else {
                self.operand(&other, None)
            };
            let swapped = kind == 2 && function != Binary::Div;
            return if swapped { self.b.binary(function, y, x) } else { self.b.binary(function, x, y) };
        }
        let ((rows, k), n) = ((&sizes[..sizes.len() - 1], sizes[sizes.len() - 1]), self.size());
        let batch = self.broadcastable(&rows[..rows.len() - 1]);
        let right = self.operand(&[batch, if kind == 3 { vec![n, k] } else { vec![k, n] }].concat(), None);
        let addend = dice.one_in(2).then(|| self.operand(&self.broadcastable(&[rows, &[n]].concat()), None));
        match addend {
            _ if kind == 3 => self.b.linear(x, right, addend),
            Some(addend) => self.b.add_matmul(addend, x, right, dice.pick(&[1.0, -0.5, 0.0]), dice.pick(&[1.0, 0.25])),
            None => self.b.matmul(x, right),
        }
    }

    fn by_dim(&mut self, kind: usize) -> Result<ValueId, Error> {
        let (dice, sizes) = (self.dice, self.sizes(1..=3));
        let (x, dim) = (self.operand(&sizes, Some(self.dtype)), dice.below(sizes.len()));
        let (size, fixed) = (sizes[dim].bound(), sizes[dim].symbol().is_none());
        let dims: Vec<usize> = (0..sizes.len()).filter(|&other| other == dim || dice.one_in(3)).collect();
        match kind {
            5 if dice.one_in(3) => self.b.mean(x, &dims, dice.one_in(2)),
            5 => self.b.reduce(dice.reduction(), x, &dims, dice.one_in(2)),
            6 if dice.one_in(3) => self.b.softmax(x, dim),
            6 => {
                let [weight, bias] = [0; 2].map(|_| self.operand(&sizes[sizes.len() - 1..], None));
                if dice.one_in(2) {
                    self.b.rms_norm(x, weight, 0.01)
                } else {
                    self.b.layer_norm(x, weight, Some(bias), 0.01)
                }
            }
            7 => self.b.reshape(x, self.regrouped(&sizes)),
            8 if fixed && dice.one_in(2) => {
                let start = dice.below(size);
                self.b.slice(x, dim, start..start + 1 + dice.below(size - start))
            }
            9 if fixed => {
                let other = [&sizes[..dim], &[dice.below(4).into()], &sizes[dim + 1..]].concat();
                let y = self.b.input(&format!("s{}", self.sources.len()), self.dtype, other)?;
                self.sources.push((y, -8..9));
                let z = self.operand(&sizes, Some(self.dtype));
                self.b.concat(&[x, y, z], dim)
            }
            _ => self.b.transpose(x, &dice.shuffled(0..sizes.len())),
        }
    }

    fn by_element(&mut self, kind: usize) -> Result<ValueId, Error> {
        let mut sizes = self.sizes(kind - 16..=3);
        let Some(classes) = sizes.pop_if(|_| kind == 17).map(Size::bound) else {
            let x = self.operand(&sizes, None);
            return self.b.dropout(x, 0.25);
        };
        let classes = classes.max(1);
        let logits = self.operand(&[&sizes[..], &[classes.into()]].concat(), None);
        let labels = self.source(DType::I32, &sizes, -1..classes as i32);
        self.b.cross_entropy(logits, labels)
    }

    fn by_token(&mut self, kind: usize) -> Result<ValueId, Error> {
        let dice = self.dice;
        let sizes = self.sizes(if kind == 10 { 2..=2 } else { 2..=3 });
        let (batch, tokens) = (sizes[0], sizes[1]);
        let (kv_heads, group) = dice.pick(&[(2, 2), (3, 3), (1, 4), (2, 1), (2, 3), (4, 2)]);
        let heads = |count: usize| [batch, tokens, count.into(), 4.into()];
        match kind {
            10 => {
                let (table, shape) = (self.operand(&sizes, None), [self.size(), self.size()]);
                let ids = self.indices(&shape[dice.below(3)..], batch);
                self.b.embedding(table, ids, self.dtype)
            }
            11 => {
                let (x, index) = (self.operand(&sizes, None), self.indices(&[batch], tokens));
                self.b.select(x, index)
            }
            12 => {
                let (x, positions) = (self.operand(&heads(kv_heads), None), self.indices(&sizes[..2], 50.into()));
                self.b.rotary(x, positions, &[1.0, 0.1], 1.25)
            }
            13 if sizes.iter().all(|size| size.symbol().is_none()) || batch.symbol().is_none() && sizes.len() == 2 => {
                let cache = [&[batch, 7.into()], &sizes[2..]].concat();
                let state = self.b.state(&format!("state{}", self.values.len()), self.dtype, cache)?;
                let (update, positions) = (self.operand(&sizes, Some(self.dtype)), self.indices(&sizes[..2], 7.into()));
                self.b.cache_write(state, update, positions)
            }
            _ => {
                let keys = if matches!(kind, 13 | 15) { 5.into() } else { tokens };
                let q = self.operand(&heads(kv_heads * group), None);
                let [k, v] = [0; 2].map(|_| self.operand(&[batch, keys, kv_heads.into(), 4.into()], Some(self.dtype)));
                let positions = matches!(kind, 13 | 15).then(|| self.indices(&sizes[..2], keys));
                match dice.pick(&[Mask::Causal, Mask::Window(2), Mask::None]) {
                    mask if kind == 18 => self.b.attention_with_dropout([q, k, v], mask, 0.25, 0.25),
                    mask => self.b.attention([q, k, v], positions, mask, 0.25),
                }
            }
        }
    }

    /// The graph, with each of these as an output.
    pub(crate) fn graph(mut self, outputs: &[ValueId]) -> Graph {
        outputs.iter().for_each(|&value| self.b.output(&value.to_string(), value).unwrap());
        self.b.finish().unwrap()
    }

    /// The graph and its data. A session returns only the first copy of a replicated output, so each output is added
    /// to a `probe` with a row for every rank, and the result shows what each of them holds.
    pub(crate) fn sample(mut self, outputs: &[ValueId], ranks: usize) -> Sample {
        for &value in outputs {
            let shape: Vec<Size> =
                [ranks].into_iter().chain(vec![1; self.b.ty(value).dims()]).map(Size::from).collect();
            let rows = self.b.input(&format!("rows{value}"), DType::F32, shape).unwrap();
            self.sources.push((rows, 0..1));
            let probe = self.b.module("probe", |b| b.binary(Binary::Add, rows, value)).unwrap();
            self.b.batched_output(&value.to_string(), probe).unwrap();
        }
        let (graph, sizes, mut random) = (self.b.finish().unwrap(), vec![self.length], ChaCha8Rng::seed_from_u64(0));
        let data = |(value, range): (ValueId, Range<i32>)| {
            let (ty, shape) = (graph.ty(value), graph.ty(value).shape(&sizes));
            let unit = if ty.dtype().is_float() { 0.125 } else { 1.0 };
            let elements: Vec<f32> =
                (0..shape.iter().product()).map(|_: usize| random.random_range(range.clone()) as f32 * unit).collect();
            (
                graph.node(value).path().to_owned(),
                Tensor::from_f32(&shape, &elements).unwrap().cast(ty.dtype()).unwrap(),
            )
        };
        Sample { sources: self.sources.into_iter().map(data).collect(), graph, sizes }
    }
}
