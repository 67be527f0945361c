//! A whole step: the micro-batches on the stages, the collectives of the weights, and the optimizer.

use shardwright_ir::{Collective, Recompute};

use super::collectives::{Group, exposed};
use super::layer::{Block, Blocks};
use super::{Kind, NARROW, Pricer, Seconds};
use crate::Setup;
use crate::engine::WeightBytes;

/// The bytes that the update moves for each weight of a shard, beside its moments: the gradient is read for the norm and for the
/// update, the master weight is read and written, and the 16-bit weight is written.
const UPDATE_BYTES: f64 = 22.0;
/// It reads and writes each moment.
const MOMENT_BYTES: f64 = 8.0;

/// A step, as its slowest stage spends it.
#[derive(Clone, Debug, Default)]
pub struct Estimate {
    pub forward: Seconds,
    pub recompute: Seconds,
    pub backward: Seconds,
    pub update: Seconds,
    /// The further seconds for which collectives run behind compute.
    pub hidden: Seconds,
    /// The collectives of one micro-batch and those made once a step, in the order of `Collective::ALL`.
    pub calls: [usize; Collective::ALL.len()],
}

impl Estimate {
    pub fn by_kind(&self) -> Seconds {
        self.forward + self.recompute + self.backward + self.update
    }

    pub fn seconds(&self) -> f64 {
        self.by_kind().total()
    }
}

/// So many blocks of one kind on a stage, in one mode of recompute.
#[derive(Clone, Copy)]
pub(super) struct Share<'b> {
    pub(super) block: &'b Block,
    pub(super) mode: Recompute,
    pub(super) count: usize,
}

/// The seconds of one gather of a block's weights, and of one reduction of their gradients.
#[derive(Clone, Copy, Default)]
struct WeightTraffic {
    gather: f64,
    reduce: f64,
}

impl Pricer<'_> {
    /// No stage count, ZeRO stage or recompute makes a step with these blocks faster.
    pub(crate) fn least_seconds(&self, setup: &Setup, blocks: &Blocks) -> f64 {
        let layers: f64 = self.kind_of_layer.iter().map(|&kind| blocks.layers[kind].seconds[0]).sum();
        let micro_batches = (self.job.batch / setup.micro_batch) as f64;
        let groups = (self.job.cluster.devices() / (setup.tp * setup.cp)) as f64;
        (layers + blocks.embedding.seconds[0] + blocks.head.seconds[0]) * micro_batches / groups
    }

    pub(crate) fn step(&self, setup: &Setup, blocks: &Blocks) -> Estimate {
        let micro_batches = setup.accumulation(self.job) as f64;
        let stages = self.shares(setup, blocks);
        let of_a_micro_batch =
            |stage: &[Share<'_>]| stage.iter().map(|one| one.count as f64 * one.block.seconds[one.mode as usize]).sum();
        let loads: Vec<f64> = stages.iter().map(|stage| of_a_micro_batch(stage)).collect();
        let slowest = (0..setup.pp).max_by(|&a, &b| loads[a].total_cmp(&loads[b])).unwrap_or(0);

        let mut estimate = Estimate::default();
        for &Share { block, mode, count } in &stages[slowest] {
            let runs = count as f64 * micro_batches;
            estimate.forward += block.forward * runs;
            estimate.recompute += block.recompute[mode as usize] * runs;
            estimate.backward += block.backward * runs;
            estimate.hidden += block.hidden * runs;
            for (calls, own) in estimate.calls.iter_mut().zip(block.calls) {
                *calls += count * own;
            }
        }
        // The first micro-batch must pass the other stages once, and the last must come back through them.
        let bubble = (loads.iter().sum::<f64>() - loads[slowest]) / setup.virtual_stages() as f64;
        estimate.forward[Kind::Bubble] += bubble / 3.0;
        estimate.backward[Kind::Bubble] += bubble * 2.0 / 3.0;
        self.add_transfers(setup, loads[slowest], &mut estimate);

        // The first stage is the last to finish its backward pass, so its weights' collectives end the step.
        let bytes = self.engine.weight_bytes(self.job, setup);
        if bytes.gathers_in_a_micro_batch > 0 {
            self.add_fsdp(setup, &bytes, &stages[0], &mut estimate);
        } else {
            self.add_collectives_of_a_step(setup, &bytes, &stages[0], &mut estimate);
        }
        self.add_update(setup, &bytes, &stages[0], &mut estimate);
        estimate
    }

    /// The blocks of each stage.
    pub(super) fn shares<'b>(&self, setup: &Setup, blocks: &'b Blocks) -> Vec<Vec<Share<'b>>> {
        let once = |block| Share { block, mode: Recompute::None, count: 1 };
        let mut stages: Vec<Vec<Share<'b>>> = vec![Vec::new(); setup.pp];
        stages[0].push(once(&blocks.embedding));
        for (stage, kinds) in self.chunks(setup) {
            for (position, &kind) in kinds.iter().enumerate() {
                let block = &blocks.layers[kind];
                let mode = setup.mode_at(position);
                match stages[stage].iter_mut().find(|share| std::ptr::eq(share.block, block) && share.mode == mode) {
                    Some(share) => share.count += 1,
                    None => stages[stage].push(Share { block, mode, count: 1 }),
                }
            }
        }
        stages[setup.pp - 1].push(once(&blocks.head));
        stages
    }

    fn add_transfers(&self, setup: &Setup, load: f64, estimate: &mut Estimate) {
        if setup.pp == 1 {
            return;
        }
        let job = self.job;
        let bytes = NARROW * (setup.stream_tokens(job) * job.model.hidden) as f64;
        let transfer = self.collective(Collective::Permute, bytes, setup.stage_group());
        let of_a_pass = setup.virtual_stages() as f64 * transfer;
        let is_hidden = self.engine.overlap(job, setup).stages;
        let left = if is_hidden { exposed(of_a_pass, load / 2.0, self.rates.other_exposed) } else { of_a_pass };
        let micro_batches = setup.accumulation(job) as f64;
        let each_pass = micro_batches * left + (setup.pp - 1) as f64 * transfer;
        estimate.forward[Kind::Transfers] += each_pass;
        estimate.backward[Kind::Transfers] += each_pass;
        estimate.hidden[Kind::Transfers] += 2.0 * micro_batches * (of_a_pass - left);
        estimate.calls[Collective::Permute as usize] += 2 * setup.virtual_stages();
    }

    /// Each block's weights are gathered while its neighbour runs, and its gradients are reduced after every micro-batch.
    fn add_fsdp(&self, setup: &Setup, bytes: &WeightBytes, stage: &[Share<'_>], estimate: &mut Estimate) {
        let micro_batches = setup.accumulation(self.job) as f64;
        let regathers = (bytes.gathers_in_a_micro_batch - 1) as f64;
        for &Share { block, mode, count } in stage {
            let WeightTraffic { gather, reduce } = self.weight_traffic(setup, bytes, block, &mut estimate.calls, count);
            let backward = block.backward.total() + block.recompute[mode as usize].total();
            let collectives = [gather, regathers * gather + reduce];
            let left = [(collectives[0], block.forward.total()), (collectives[1], backward)]
                .map(|(collectives, compute)| exposed(collectives, compute, self.rates.other_exposed));
            let runs = count as f64 * micro_batches;
            estimate.forward[Kind::WeightCollectives] += runs * left[0];
            estimate.backward[Kind::WeightCollectives] += runs * left[1];
            estimate.hidden[Kind::WeightCollectives] += runs * (collectives[0] + collectives[1] - left[0] - left[1]);
        }
    }

    /// The weights are gathered beside the first forward passes, and their gradients reduced beside the last backward passes.
    fn add_collectives_of_a_step(
        &self,
        setup: &Setup,
        bytes: &WeightBytes,
        stage: &[Share<'_>],
        estimate: &mut Estimate,
    ) {
        let mut all = WeightTraffic::default();
        let mut compute = [0.0; 2];
        for &Share { block, mode, count } in stage {
            let own = self.weight_traffic(setup, bytes, block, &mut estimate.calls, count);
            all.gather += count as f64 * own.gather;
            all.reduce += count as f64 * own.reduce;
            compute[0] += count as f64 * block.forward.total();
            compute[1] += count as f64 * (block.backward.total() + block.recompute[mode as usize].total());
        }
        // One chunk's collectives run while `pp` micro-batches go through the next.
        let virtual_stages = setup.virtual_stages() as f64;
        let micro_batches_beside = (setup.pp as f64 * (virtual_stages - 1.0) + 1.0) / virtual_stages;
        // Nothing runs beside those of the block at the start of the model.
        let least_share = self.rates.other_exposed.max(1.0 / (setup.layers_of(0) + 1) as f64);
        let is_hidden = self.engine.overlap(self.job, setup).weights;
        let left = [(all.gather, compute[0]), (all.reduce, compute[1])].map(|(collectives, compute)| {
            if is_hidden { exposed(collectives, micro_batches_beside * compute, least_share) } else { collectives }
        });
        estimate.forward[Kind::WeightCollectives] += left[0];
        estimate.backward[Kind::WeightCollectives] += left[1];
        estimate.hidden[Kind::WeightCollectives] += all.gather + all.reduce - left[0] - left[1];
    }

    /// It also counts the calls of so many such blocks.
    fn weight_traffic(
        &self,
        setup: &Setup,
        bytes: &WeightBytes,
        block: &Block,
        calls: &mut [usize],
        count: usize,
    ) -> WeightTraffic {
        let dense = Group { ranks: setup.shards(), stride: setup.tp };
        let sparse = Group { ranks: setup.expert_shards(), stride: setup.ep * setup.expert_tp };
        let mut traffic = WeightTraffic::default();
        let mut price = |kind: Collective, times: usize, bytes: f64, group: Group| {
            calls[kind as usize] += if group.ranks > 1 { times * count } else { 0 };
            self.collective(kind, bytes, group)
        };
        for (elements, group) in [(block.weights, dense), (block.expert_weights, sparse)] {
            if elements == 0.0 {
                continue;
            }
            let gradient = elements * bytes.reduced;
            if bytes.gathered == 0.0 {
                traffic.reduce += price(Collective::AllReduce, 1, gradient, group);
                continue;
            }
            let gathers = bytes.gathers_in_a_micro_batch.max(1);
            traffic.gather += price(Collective::AllGather, gathers, elements * bytes.gathered, group);
            traffic.reduce += price(Collective::ReduceScatter, 1, gradient, group);
            // The copies of a shard add up their gradients once a step.
            let copies = Group { ranks: setup.copies, stride: group.stride * group.ranks };
            let steps = if bytes.gathers_in_a_micro_batch > 0 { setup.accumulation(self.job) } else { 1 };
            traffic.reduce += price(Collective::AllReduce, 1, gradient / group.ranks as f64, copies) / steps as f64;
        }
        traffic
    }

    fn add_update(&self, setup: &Setup, bytes: &WeightBytes, stage: &[Share<'_>], estimate: &mut Estimate) {
        let is_sharded = bytes.sharded.optimizer + bytes.sharded.weights > 0.0;
        let [shards, expert_shards] =
            if is_sharded { [setup.shards(), setup.expert_shards()].map(|ranks| ranks as f64) } else { [1.0; 2] };
        let of_a_weight = UPDATE_BYTES + MOMENT_BYTES * self.job.optimizer.moments() as f64;
        let moved = |&Share { block, count, .. }: &Share<'_>| {
            let updated = block.weights / shards + block.expert_weights / expert_shards;
            // Gradients that stay whole are set to zero.
            count as f64 * (of_a_weight * updated + bytes.whole.gradients * (block.weights + block.expert_weights))
        };
        estimate.update[Kind::Optimizer] += self.traffic(stage.iter().map(moved).sum());
    }
}
