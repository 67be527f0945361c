//! Small graphs with given numbers, and the plans that follow from the layouts of their sources.

use std::cmp::Reverse;

use shardwright_exec::{Held, Hyperparameters, StepOutcome, Trainer};
use shardwright_ir::{
    Builder, DType, Error, Graph, Layout, Mesh, Move, Pipelining, Plan, Reduction, Schedule, Tensor, ValueId,
};
use shardwright_rules::{Rules, Strategy};

use super::plans::Regime;
use super::{gather, lower, try_step};
use crate::plans::{Placed, Planner};
use crate::random_graph::Tensors;

#[derive(Default)]
pub(super) struct Draft {
    pub(super) b: Builder,
    weights: Tensors,
    layouts: Vec<(ValueId, &'static str)>,
}

impl Draft {
    pub(super) fn weight(&mut self, name: &str, tensor: Tensor, layout: &'static str) -> ValueId {
        let value = self.b.parameter(name, tensor.dtype(), tensor.shape().to_vec());
        self.weights.insert(name.to_owned(), tensor);
        self.placed(value, layout)
    }

    pub(super) fn input(&mut self, name: &str, dtype: DType, shape: &[usize], layout: &'static str) -> ValueId {
        let value = self.b.input(name, dtype, shape.to_vec());
        self.placed(value, layout)
    }

    pub(super) fn placed(&mut self, source: Result<ValueId, Error>, layout: &'static str) -> ValueId {
        self.layouts.push((source.unwrap(), layout));
        self.layouts[self.layouts.len() - 1].0
    }
}

pub(super) struct Case {
    pub(super) graph: Graph,
    pub(super) mesh: Mesh,
    pub(super) weights: Tensors,
    layouts: Vec<(ValueId, &'static str)>,
}

impl Case {
    /// The loss is the sum of all elements of what `build` returns.
    pub(super) fn new(mesh: &str, build: impl FnOnce(&mut Draft) -> Result<ValueId, Error>) -> Self {
        let mut draft = Draft::default();
        let mut terms = build(&mut draft).unwrap();
        let Draft { mut b, weights, layouts } = draft;
        if b.ty(terms).dtype() != DType::F32 {
            terms = b.cast(terms, DType::F32).unwrap();
        }
        let loss = b.reduce(Reduction::Sum, terms, &Vec::from_iter(0..b.ty(terms).dims()), false).unwrap();
        b.output("loss", loss).unwrap();
        Self { graph: b.finish().unwrap(), mesh: mesh.parse().unwrap(), weights, layouts }
    }

    /// Each op takes the strategy that reads the most split operands as they are held.
    pub(super) fn plan(&self, regime: Regime<'_>) -> Plan {
        let Self { graph, mesh, .. } = self;
        let cost = |hop: &shardwright_comm::Hop<'_>| {
            if matches!(hop.kind, Move::Collective(_)) { 100.0 + hop.bytes(&[]) as f64 } else { 1.0 }
        };
        let planner = Planner::new(graph, mesh, cost);
        let mut placed = planner.replicated();
        for &(source, text) in self.layouts.iter().filter(|_| mesh.ranks() > 1) {
            placed[source.index()].held = Layout::parse(text, graph.ty(source), mesh).unwrap();
        }
        for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
            let kept = |strategy: &&Strategy| {
                let reads = strategy.operands().iter().zip(graph.node(value).operands());
                let same = reads.filter(|(read, operand)| placed[operand.index()].held == **read);
                Reverse(same.map(|(read, _)| 1 + 4 * read.splits().len()).sum::<usize>())
            };
            placed[value.index()] =
                Placed::by(Rules::new().strategies(graph, value, mesh).iter().min_by_key(kept).unwrap());
        }
        regime.train(&planner, planner.plan(&placed))
    }

    pub(super) fn start(&self, regime: Regime<'_>) -> Run<'_> {
        self.start_under(&self.plan(regime), regime)
    }

    /// Each numbered module begins a chunk, but for the first.
    pub(super) fn start_in_stages(&self, regime: Regime<'_>, stages: usize, schedule: Schedule) -> Run<'_> {
        let layers = shardwright_passes::blocks(&self.graph).into_iter().filter(|block| block.is_layer);
        let cuts = layers.skip(1).map(|layer| layer.values.start).collect();
        let mut plan = self.plan(regime);
        plan.pipelining = Some(Pipelining::new(stages, cuts, schedule));
        self.start_under(&plan, regime)
    }

    fn start_under(&self, plan: &Plan, regime: Regime<'_>) -> Run<'_> {
        let trainer = Trainer::new(&lower(&self.graph, plan), &self.weights).unwrap();
        Run { mesh: &self.mesh, trainer, settings: Hyperparameters::new(regime.optimizer) }
    }
}

pub(super) struct Run<'a> {
    mesh: &'a Mesh,
    pub(super) trainer: Trainer,
    pub(super) settings: Hyperparameters,
}

impl Run<'_> {
    pub(super) fn step(&mut self, batches: &[Tensors], count: f32) -> StepOutcome {
        try_step(&mut self.trainer, batches, count, &self.settings).unwrap()
    }

    pub(super) fn get(&self, name: &str, held: Held) -> Vec<f32> {
        gather(&self.trainer, self.mesh, name, held)
    }
}

pub(super) fn floats(shape: &[usize], elements: &[f32]) -> Tensor {
    Tensor::from_f32(shape, elements).unwrap()
}

pub(super) fn filled(shape: &[usize], element: f32) -> Tensor {
    floats(shape, &vec![element; shape.iter().product()])
}

pub(super) fn waves(shape: &[usize], phase: usize) -> Tensor {
    let wave = |index: usize| ((index * index + 31 * phase) as f32 * 0.37).sin();
    floats(shape, &(0..shape.iter().product()).map(wave).collect::<Vec<_>>())
}

pub(super) fn integers(elements: &[i32]) -> Tensor {
    Tensor::from_i32(&[elements.len()], elements).unwrap()
}

pub(super) fn batch<const N: usize>(inputs: [(&str, Tensor); N]) -> Tensors {
    inputs.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
}
