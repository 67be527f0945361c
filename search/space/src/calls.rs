//! The true seconds of a block's collectives in the background, once all its weights are decided.
//!
//! A GPU issues those of one kind over the same axes as one call, whose latency they share. An option is priced as if all of
//! the block's weights were in that call, which is the least that it can cost.

use shardwright_comm::Hop;
use shardwright_ir::{DType, Route, TensorType};
use shardwright_passes::{When, fabric_of, is_bucketed};

use crate::fold::BlockId;
use crate::{BlockPlan, Space, Usage};

/// One weight's gather or reduction.
struct Transfer<'t> {
    route: &'t Route,
    ty: TensorType,
    /// The dilution that its option is priced at.
    dilution: f64,
    /// One second of it on one micro-batch, as it adds to the block's usage.
    unit: Usage,
    /// Only those that agree in these two can share a call.
    when: When,
    is_gather: bool,
}

/// One collective of a transfer.
struct Collective<'c> {
    transfer: &'c Transfer<'c>,
    hop: Hop<'c>,
    fabric: usize,
    bytes: u64,
}

impl Collective<'_> {
    fn shares_a_call_with(&self, other: &Self) -> bool {
        self.transfer.when == other.transfer.when
            && self.transfer.is_gather == other.transfer.is_gather
            && self.hop.kind == other.hop.kind
            && self.hop.axes == other.hop.axes
    }
}

impl Space<'_> {
    /// What a block's calls take beyond the sum over its options.
    pub fn lone_call_usage(&self, block: BlockId, plan: &BlockPlan) -> Usage {
        let transfers = self.transfers(block, plan);
        let mut collectives = Vec::new();
        for transfer in &transfers {
            for hop in transfer.route.hops().map(|(from, step)| Hop::new(&transfer.ty, from, step)) {
                let Some(fabric) = fabric_of(&self.pricer, &hop) else { continue };
                collectives.push(Collective { bytes: hop.bytes(&[]), transfer, hop, fabric });
            }
        }
        let mut extra = Usage::default();
        for own @ Collective { transfer, hop, fabric, bytes } in &collectives {
            let call_bytes: u64 =
                collectives.iter().filter(|other| own.shares_a_call_with(other)).map(|other| other.bytes).sum();
            let dilution = call_bytes.max(1) as f64 / (*bytes).max(1) as f64;
            let seconds =
                self.pricer.hop_among(hop, &[], dilution) - self.pricer.hop_among(hop, &[], transfer.dilution);
            extra.add_scaled(&transfer.unit, seconds);
            extra.background_traffic[*fabric] += seconds * transfer.unit.dot(&Usage::every_second(1.0));
        }
        extra
    }

    fn transfers(&self, block: BlockId, plan: &BlockPlan) -> Vec<Transfer<'_>> {
        let Some(training) = self.training.filter(|_| self.overlaps()) else { return Vec::new() };
        let micro_batches = self.micro_batches();
        let [on_the_first, on_the_last] = [When::First, When::Last].map(|when| when.among(training.accumulation));
        let mut transfers = Vec::new();
        for (member, &option) in
            self.blocks[block].members.iter().zip(&plan.options).filter(|(member, _)| member.is_own)
        {
            let Some(weight) = &self.option(member, option).weight else { continue };
            let ty = &self.pools[self.domains[member.domain].pools[0]].ty;
            let dilution = weight.dilution;
            let none = Usage::default();
            if let Some(route) = &weight.routes.gather {
                let regather = if member.gathers > 1 { micro_batches } else { 0.0 };
                let (unit, when) = match weight.stage {
                    3 => (Usage { gather: micro_batches, regather, ..none }, When::Always),
                    _ if ty.dtype() == DType::F32 => (Usage { update_gather: 1.0, ..none }, When::Last),
                    _ => (Usage { refresh: 1.0, ..none }, on_the_first),
                };
                transfers.push(Transfer { route, ty: ty.clone(), dilution, unit, when, is_gather: true });
            }
            if !is_bucketed(ty) {
                let is_once = weight.stage < 2;
                let unit =
                    if is_once { Usage { last_reduce: 1.0, ..none } } else { Usage { reduce: micro_batches, ..none } };
                let ty = if is_once && training.accumulation > 1 { ty.with_dtype(DType::F32) } else { ty.clone() };
                let when = if is_once { on_the_last } else { When::Always };
                transfers.push(Transfer { route: &weight.routes.reduce, ty, dilution, unit, when, is_gather: false });
            }
        }
        transfers
    }
}
