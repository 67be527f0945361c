//! The time and the memory of a setup, in closed form.
//!
//! `layer` prices one micro-batch in one layer. `step` puts the layers on their stages, and `memory` counts what each stage holds.

mod collectives;
mod layer;
mod memory;
mod seconds;
mod step;

use std::cell::RefCell;

use hashbrown::HashMap;
use shardwright_comm::Span;
use shardwright_ir::LayerKind;

use self::collectives::Group;
pub(crate) use self::layer::Blocks;
pub use self::memory::StageMemory;
pub use self::seconds::{Kind, Seconds};
pub use self::step::Estimate;
use crate::projections::multiply_adds_per_token;
use crate::{Engine, Job, Rates, Setup};

/// The bytes of a 16-bit number.
const NARROW: f64 = 2.0;

/// Prices the setups of one job under one framework.
pub struct Pricer<'a> {
    pub(crate) engine: &'a dyn Engine,
    pub(crate) job: &'a Job,
    rates: Rates,
    /// The distinct layers, and for each layer of the model its position among those.
    kinds: Vec<LayerKind>,
    kind_of_layer: Vec<usize>,
    spans: RefCell<HashMap<Group, Span>>,
}

impl<'a> Pricer<'a> {
    pub fn new(engine: &'a dyn Engine, job: &'a Job) -> Self {
        Self::at_rates(engine, job, engine.rates())
    }

    /// With other constants than the framework's own, for the fit.
    pub fn at_rates(engine: &'a dyn Engine, job: &'a Job, rates: Rates) -> Self {
        let mut kinds = Vec::new();
        let mut kind_of_layer = Vec::new();
        for layer in &job.model.layers {
            let position = kinds.iter().position(|kind| kind == layer).unwrap_or(kinds.len());
            if position == kinds.len() {
                kinds.push(*layer);
            }
            kind_of_layer.push(position);
        }
        Self { engine, job, rates, kinds, kind_of_layer, spans: RefCell::default() }
    }

    /// The step of a setup that has passed the [`check`](crate::check).
    pub fn estimate(&self, setup: &Setup) -> Estimate {
        self.step(setup, &self.blocks(setup))
    }

    /// What each of its stages holds at its fullest.
    pub fn memory(&self, setup: &Setup) -> Vec<StageMemory> {
        self.stage_memories(setup, &self.blocks(setup))
    }

    /// The FLOPs that the model needs for a step. What is computed again does not count.
    pub fn model_flops(&self) -> f64 {
        let Job { model, batch, seq, .. } = self.job;
        let layers: f64 = model.layers.iter().map(|&layer| multiply_adds_per_token(self.job, layer)).sum();
        // The backward pass has twice the forward's.
        3.0 * 2.0 * (layers + (model.vocabulary * model.hidden) as f64) * *batch as f64 * *seq as f64
    }

    /// Each chunk with its stage, and the kinds of its layers.
    fn chunks<'s>(&'s self, setup: &'s Setup) -> impl Iterator<Item = (usize, &'s [usize])> {
        let mut rest = &self.kind_of_layer[..];
        setup.chunks.iter().enumerate().map(move |(chunk, &layers)| {
            let (own, later) = rest.split_at(layers);
            rest = later;
            (chunk % setup.pp, own)
        })
    }
}
