//! The time and the memory of a replica, in closed form.
//!
//! `step` prices one step of the scheduler, from the `kernels` and the cluster's own formulas. `memory` says how many sequences
//! fit, and `load` what a steady number of them comes to. As in the cluster's formulas, all arithmetic is exactly rounded.

mod kernels;
mod load;
mod memory;
mod step;

use shardwright_comm::Span;
use shardwright_frameworks::projections::{self, Projection};
use shardwright_ir::LayerKind;

pub use self::kernels::{Attention, all_reduce_seconds};
pub use self::load::Point;
pub(crate) use self::load::{MOST_BUSY, MOST_DEEP_EP_SEQUENCES};
pub use self::memory::Memory;
pub use self::step::Batch;
use crate::{Rates, Replica, Role, Server, Service};

/// The bytes of a 16-bit number.
const NARROW: f64 = 2.0;

/// Prices one replica, which has passed the [`check`](crate::check).
#[derive(Clone)]
pub struct Pricer<'a> {
    pub(crate) server: &'a dyn Server,
    pub(crate) service: &'a Service,
    pub(crate) replica: Replica,
    pub(crate) role: Role,
    /// The engine's own, unless a fit replaces them.
    pub rates: Rates,
    pub token_budget: usize,
    pub memory: Memory,
    /// The distinct layers, each with its count.
    kinds: Vec<(LayerKind, usize)>,
    attention: Vec<Projection>,
    /// Where the ranks of `tp` lie, those of a stage, and two that are a stage apart.
    tensor_span: Span,
    stage_span: Span,
    transfer_span: Span,
}

impl<'a> Pricer<'a> {
    pub fn new(server: &'a dyn Server, service: &'a Service, replica: Replica, role: Role) -> Self {
        let mut kinds: Vec<(LayerKind, usize)> = Vec::new();
        for layer in &service.model.layers {
            match kinds.iter_mut().find(|(kind, _)| kind == layer) {
                Some((_, count)) => *count += 1,
                None => kinds.push((*layer, 1)),
            }
        }
        let cluster = &service.cluster;
        // If any group straddles two nodes, the one with the first node's last rank does.
        let member = cluster.devices_per_node().min(replica.gpus()) - 1;
        let group = |ranks: usize| cluster.span((0..ranks).map(|position| member - member % ranks + position));
        let mut pricer = Self {
            server,
            service,
            replica,
            role,
            rates: server.rates(),
            token_budget: server.token_budget(service, replica),
            memory: Memory::default(),
            kinds,
            attention: projections::of_attention(&service.model),
            tensor_span: group(replica.tp),
            stage_span: group(replica.stage_ranks()),
            transfer_span: cluster.span([0, replica.gpus() - replica.stage_ranks()]),
        };
        pricer.memory = pricer.count_memory();
        pricer
    }

    /// Whether DeepEP sends each token to its experts alone. Otherwise all ranks of a stage gather all tokens.
    pub fn uses_deep_ep(&self) -> bool {
        let Replica { dp, ep, .. } = self.replica;
        let ranks = self.replica.stage_ranks();
        let cluster = &self.service.cluster;
        let divides_evenly = self.service.model.experts().is_some_and(|mixture| mixture.experts.is_multiple_of(ep));
        let is_wide = dp > 1 && ep == ranks && ranks > cluster.host_devices().max(8) && cluster.has_nvlink();
        // The engines have no such path for gpt-oss.
        is_wide && divides_evenly && self.service.model.model_type != "gpt_oss" && self.server.has_deep_ep(self.role)
    }

    fn stage_layers(&self) -> usize {
        self.service.model.layers.len().div_ceil(self.replica.pp)
    }

    /// A rank's heads of keys and values. Past one to a rank they are copied.
    fn kv_heads(&self) -> usize {
        self.service.model.kv_heads.div_ceil(self.replica.tp)
    }

    /// A rank's share of an expert's width, in whole blocks.
    fn expert_inner(&self, inner: usize) -> usize {
        let block = self.service.stored.experts.quantization.map_or(1, |format| format.block[1]);
        (inner / self.replica.expert_tp()).next_multiple_of(block)
    }
}

/// `base` to a power that is not negative. Between whole powers it is linear.
fn power(base: f64, exponent: f64) -> f64 {
    let mut result = 1.0 - exponent.fract() * (1.0 - base);
    let mut square = base;
    let mut rest = exponent as u64;
    while rest > 0 {
        if rest % 2 == 1 {
            result *= square;
        }
        square *= square;
        rest /= 2;
    }
    result
}
