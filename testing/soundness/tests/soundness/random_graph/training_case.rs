//! Graphs that end in a loss, with weights and batches for them.

use std::collections::BTreeMap;
use std::ops::Range;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright_ir::{Binary, DType, Graph, Op, Reduction, Size, Tensor, ValueId};

use super::RandomGraph;

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// A graph whose first output is a loss.
pub(crate) struct TrainingCase {
    pub(crate) graph: Graph,
    /// What the run-time size is in a run.
    pub(crate) sizes: Vec<usize>,
    /// The range of a source's elements, in eighths unless they are i32. Without one, it is -1 to 1.
    pub(crate) ranges: Vec<(ValueId, Range<i32>)>,
}

impl TrainingCase {
    pub(crate) fn weights(&self) -> Tensors {
        self.draw(&Op::Parameter, 0)
    }

    pub(crate) fn batch(&self, number: usize) -> Tensors {
        self.draw(&Op::Input, 1 + number as u64)
    }

    /// The numbers are not round, so that none sits on a corner of a function, where differences say nothing.
    fn draw(&self, op: &Op, seed: u64) -> Tensors {
        let (graph, mut random) = (&self.graph, ChaCha8Rng::seed_from_u64(seed));
        let tensor = |value: ValueId| {
            let range = self.ranges.iter().find(|own| own.0 == value).map_or(-8..9, |own| own.1.clone());
            let (dtype, shape) = (graph.ty(value).dtype(), graph.ty(value).shape(&self.sizes));
            let mut element = |_: usize| match random.random_range(range.clone()) as f32 {
                eighths if dtype.is_float() => (eighths + random.random::<f32>()) / 8.0,
                whole => whole,
            };
            let elements: Vec<f32> = (0..shape.iter().product()).map(&mut element).collect();
            (graph.node(value).path().to_owned(), Tensor::from_f32(&shape, &elements).unwrap().cast(dtype).unwrap())
        };
        graph.values().filter(|&value| graph.node(value).op() == op).map(tensor).collect()
    }
}

impl RandomGraph<'_> {
    /// A weight. It cannot have a run-time size, so for one of those it is broadcast against an input.
    pub(super) fn weighted(&mut self, dtype: DType, sizes: &[Size], range: Range<i32>) -> ValueId {
        let shape = sizes.iter().map(|size| if size.symbol().is_some() { 1 } else { size.bound() });
        let weight = self.b.parameter(&format!("s{}", self.sources.len()), dtype, shape).unwrap();
        self.sources.push((weight, range.clone()));
        if self.b.ty(weight).sizes() == sizes {
            return weight;
        }
        let input = self.b.input(&format!("s{}", self.sources.len()), dtype, sizes.iter().copied()).unwrap();
        self.sources.push((input, range));
        self.b.binary(Binary::Mul, input, weight).unwrap()
    }

    /// RandomGraphes inside a module.
    pub(crate) fn module<T>(&mut self, name: &str, random_graph: impl FnOnce(&mut Self) -> T) -> T {
        let mut b = std::mem::take(&mut self.b);
        let made = b.module(name, |b| {
            std::mem::swap(b, &mut self.b);
            let made = random_graph(self);
            std::mem::swap(b, &mut self.b);
            made
        });
        self.b = b;
        made
    }

    /// Ends the graph with a loss that weighs each element of these values by a number of its own.
    pub(crate) fn training_case(mut self, values: &[ValueId]) -> TrainingCase {
        // With this, there is always something to train.
        let mut loss = self.weighted(DType::F32, &[], -8..9);
        for &value in values {
            let sizes = self.b.ty(value).sizes().to_vec();
            let factors = self.b.input(&format!("factors{value}"), DType::F32, sizes.iter().copied()).unwrap();
            let terms = self.b.binary(Binary::Mul, value, factors).unwrap();
            let sum = self.b.reduce(Reduction::Sum, terms, &Vec::from_iter(0..sizes.len()), false).unwrap();
            loss = self.b.binary(Binary::Add, loss, sum).unwrap();
        }
        self.b.output("loss", loss).unwrap();
        TrainingCase { graph: self.b.finish().unwrap(), sizes: vec![self.length], ranges: self.sources }
    }
}
