//! One micro-batch in one layer, on one rank: its kernels and collectives, and what it saves for the backward pass.
//!
//! Both frameworks fuse a norm, a rotation or an activation into one kernel, which reads and writes each element once.

use shardwright_comm::Kernel;
use shardwright_ir::{Collective, ContextComm, LayerKind, MixtureSizes, Recompute};

use super::collectives::{Group, exposed};

use super::{Kind, NARROW, Pricer, Seconds};
use crate::Setup;
use crate::engine::Piece;
use crate::projections::{self, Projection, Split};

/// Attention's backward computes the scores again, and then four products, where its forward has two.
const ATTENTION_BACKWARD: f64 = 2.5;
/// Attention works on whole tiles, so each query pays for about this many keys beyond those that it sees.
const MASKED_KEYS: f64 = 128.0;
/// An elementwise op's backward reads a gradient beside the op's inputs.
const ELEMENTWISE_BACKWARD: f64 = 1.5;
/// The share of a layer's launches that its forward pass makes.
const FORWARD_LAUNCHES: f64 = 0.4;
/// A weight's gradient is added to its f32 sum, which is read and written.
const ACCUMULATION_BYTES: f64 = 8.0;
/// The op before a matmul writes its result in FP8 too, in two orientations.
const ROUNDING_BYTES: f64 = 2.0;
/// A hop of a ring merges its result, of 2 bytes, into an f32 sum.
const MERGING_BYTES: f64 = 10.0;

/// A layer, the embedding or the head.
#[derive(Clone, Debug, Default)]
pub(crate) struct Block {
    pub(super) forward: Seconds,
    pub(super) backward: Seconds,
    /// For each mode of recompute, what that adds to the backward pass, and the bytes that wait for it.
    pub(super) recompute: [Seconds; 3],
    pub(super) saved_bytes: [f64; 3],
    /// For each mode, all its seconds.
    pub(super) seconds: [f64; 3],
    /// The seconds of its collectives that run behind compute.
    pub(super) hidden: Seconds,
    /// The most bytes that its backward pass needs beside what is saved.
    pub(super) working_bytes: f64,
    /// The elements of a rank's weights, as it reads them: those of experts, and the others.
    pub(super) expert_weights: f64,
    pub(super) weights: f64,
    /// How many collectives of each kind it makes, in the order of `Collective::ALL`.
    pub(super) calls: [usize; Collective::ALL.len()],
}

/// The blocks of a model under one setup. They do not depend on its stages, its ZeRO stage or its recompute.
#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    pub(super) layers: Vec<Block>,
    pub(super) embedding: Block,
    pub(super) head: Block,
}

struct Builder<'b> {
    pricer: &'b Pricer<'b>,
    setup: &'b Setup,
    selective: &'static [Piece],
    block: Block,
    /// The tokens that a rank's split projections see, and those that it has between them.
    tokens: f64,
    stream_tokens: f64,
    hidden: f64,
    in_fp8: bool,
}

/// One projection's matmuls: so many groups of so many rows.
#[derive(Clone, Copy)]
struct Rows {
    groups: usize,
    each: f64,
}

impl Pricer<'_> {
    pub(crate) fn blocks(&self, setup: &Setup) -> Blocks {
        Blocks {
            layers: self.kinds.iter().map(|&kind| Builder::new(self, setup).layer(kind)).collect(),
            embedding: Builder::new(self, setup).embedding(),
            head: Builder::new(self, setup).head(),
        }
    }

    /// The seconds to read and write so many bytes.
    pub(super) fn traffic(&self, bytes: f64) -> f64 {
        self.kernel(Kernel::new(self.job.dtype, 0.0, bytes)) / self.rates.elementwise
    }

    fn kernel(&self, mut kernel: Kernel) -> f64 {
        kernel.training = true;
        self.job.cluster.kernel_seconds(&kernel)
    }
}

impl<'b> Builder<'b> {
    fn new(pricer: &'b Pricer<'b>, setup: &'b Setup) -> Self {
        let job = pricer.job;
        Self {
            pricer,
            setup,
            selective: pricer.engine.selective(job),
            block: Block::default(),
            tokens: setup.tokens(job) as f64,
            stream_tokens: setup.stream_tokens(job) as f64,
            hidden: job.model.hidden as f64,
            in_fp8: job.in_fp8,
        }
    }

    fn layer(mut self, kind: LayerKind) -> Block {
        let model = &self.pricer.job.model;
        let rates = self.pricer.rates;
        self.attention(kind.window);
        self.around_a_branch();
        let mut launch_ms = rates.layer_launch_ms;
        match model.mixture.filter(|_| kind.is_routed) {
            Some(mixture) => {
                self.experts(mixture);
                self.mlp(mixture.shared_inner);
                launch_ms += (mixture.experts / self.setup.ep) as f64 * rates.expert_launch_ms;
            }
            None => self.mlp(model.inner),
        }
        wait_for_the_host(&mut self.block.forward, FORWARD_LAUNCHES * launch_ms / 1e3);
        wait_for_the_host(&mut self.block.backward, (1.0 - FORWARD_LAUNCHES) * launch_ms / 1e3);
        self.block.recompute[Recompute::Full as usize] = self.block.forward;
        self.block.saved_bytes[Recompute::Full as usize] = self.stream_bytes();
        self.finish()
    }

    fn embedding(mut self) -> Block {
        let table = self.head_projection().elements(self.setup.tp);
        self.block.weights = table;
        self.elementwise(Piece::Rest, 2.0 * NARROW * self.tokens * self.hidden);
        self.block.backward[Kind::Elementwise] += self.pricer.traffic(table * (2.0 * NARROW + ACCUMULATION_BYTES));
        self.tensor_collectives(1, [0.0; 2]);
        self.finish()
    }

    fn head(mut self) -> Block {
        self.in_fp8 = false;
        let projection = self.head_projection();
        let compute = self.project(projection);
        self.tensor_collectives(1, compute);
        let logits = self.tokens * projection.shard(self.setup.tp)[1] as f64;
        self.elementwise(Piece::Rest, 3.0 * NARROW * logits + 2.0 * self.stream_bytes());
        self.block.working_bytes = logits * self.pricer.engine.bytes_per_logit() + 2.0 * self.stream_bytes();
        self.finish()
    }

    fn head_projection(&self) -> Projection {
        let model = &self.pricer.job.model;
        Projection { inputs: model.hidden, outputs: model.vocabulary, split: Split::Columns, piece: Piece::Rest }
    }

    fn finish(mut self) -> Block {
        let once = self.block.forward.total() + self.block.backward.total();
        self.block.seconds = self.block.recompute.map(|again| once + again.total());
        self.block
    }

    /// The bytes of the value that one layer hands to the next.
    fn stream_bytes(&self) -> f64 {
        NARROW * self.stream_tokens * self.hidden
    }

    /// The bytes of an element that is saved only as a projection's input.
    fn input_bytes(&self) -> f64 {
        if self.in_fp8 { 1.0 } else { NARROW }
    }

    /// The norm before attention or an MLP, and the addition after it.
    fn around_a_branch(&mut self) {
        self.save(Piece::Rest, self.stream_bytes());
        self.elementwise(Piece::Norm, 2.0 * self.stream_bytes());
        self.save(Piece::Norm, self.input_bytes() * self.stream_tokens * self.hidden);
        self.elementwise(Piece::Rest, 3.0 * self.stream_bytes());
    }

    fn attention(&mut self, window: Option<usize>) {
        let model = &self.pricer.job.model;
        self.around_a_branch();
        let mut compute = [0.0; 2];
        for projection in projections::of_attention(model) {
            let [forward, backward] = self.project(projection);
            compute = [compute[0] + forward, compute[1] + backward];
            if projection.split == Split::None {
                self.save(Piece::Rest, 2.0 * NARROW * self.stream_tokens * projection.outputs as f64);
            }
        }
        self.tensor_collectives(2, compute);

        let bytes_of = |width: usize| NARROW * self.tokens * (width as f64 / self.setup.tp as f64);
        let [queries, keys, values] = model.attention_widths().map(bytes_of);
        let result = bytes_of(model.attended_width());
        let piece = if model.latent.is_some() { Piece::LatentExpansion } else { Piece::Rest };
        self.elementwise(piece, 2.0 * (queries + keys));
        if model.has_head_norms {
            self.elementwise(piece, 2.0 * (queries + keys));
            self.save(piece, queries + keys);
        }
        self.save(piece, queries + keys + values);
        self.save(Piece::Rest, result * if self.in_fp8 { 1.5 } else { 1.0 });

        let keys_of_a_query = projections::mean_keys(self.pricer.job.seq, window) + MASKED_KEYS;
        let flops = 2.0 * keys_of_a_query * (queries + result) / NARROW;
        let mut kernel = Kernel::new(self.pricer.job.dtype, flops, queries + keys + values + result);
        kernel.matrix_units = true;
        let forward = self.pricer.kernel(kernel) / self.pricer.rates.attention;
        self.spend(Piece::Attention, Kind::Attention, [forward, ATTENTION_BACKWARD * forward]);
        if self.setup.cp > 1 {
            self.context_collectives([queries, keys, values, result], forward);
        }
    }

    /// `bytes` are those of a rank's queries, keys, values and result.
    fn context_collectives(&mut self, bytes: [f64; 4], attention_seconds: f64) {
        let [_, keys, values, result] = bytes;
        let group = self.setup.context_group();
        let ranks = group.ranks as f64;
        let seconds = match self.setup.cp_comm {
            ContextComm::Ring => {
                let hops = group.ranks - 1;
                self.elementwise(Piece::Attention, hops as f64 * MERGING_BYTES * result / NARROW);
                let forward = self.call(Collective::Permute, hops, keys + values, group);
                // The gradients of the keys and values travel with them.
                let backward = self.call(Collective::Permute, group.ranks, 2.0 * (keys + values), group);
                // The last block has no transfer to hide.
                let beside = attention_seconds * hops as f64 / ranks;
                let share = self.pricer.rates.other_exposed;
                self.hide(Kind::ContextCollectives, [forward, backward], [beside, ATTENTION_BACKWARD * beside], share)
            }
            ContextComm::AllGather => {
                let all = ranks * (keys + values);
                self.save(Piece::Attention, all - (keys + values));
                [
                    self.call(Collective::AllGather, 1, all, group),
                    self.call(Collective::ReduceScatter, 1, 2.0 * all, group),
                ]
            }
            _ => {
                // Each is put in order for its all-to-all, and the result is kept in both layouts.
                self.elementwise(Piece::Attention, 2.0 * bytes.iter().sum::<f64>());
                self.save(Piece::Rest, result);
                let each_pass: f64 = bytes.iter().map(|&bytes| self.call(Collective::AllToAll, 2, bytes, group)).sum();
                [each_pass / 2.0; 2]
            }
        };
        self.spend(Piece::Attention, Kind::ContextCollectives, seconds);
    }

    fn mlp(&mut self, inner: usize) {
        if inner == 0 {
            return;
        }
        let [up, down] = projections::of_mlp(&self.pricer.job.model, inner);
        let [up_seconds, down_seconds] = [up, down].map(|projection| self.project(projection));
        self.tensor_collectives(2, [0, 1].map(|pass| up_seconds[pass] + down_seconds[pass]));
        self.activate(Piece::Activation, self.tokens / self.setup.tp as f64, up, down);
    }

    /// The activation between two projections, on as many elements as so many whole tokens have.
    fn activate(&mut self, piece: Piece, tokens: f64, up: Projection, down: Projection) {
        let before = NARROW * tokens * up.outputs as f64;
        let after = tokens * down.inputs as f64;
        self.elementwise(piece, before + NARROW * after);
        self.save(Piece::UpProjection, before);
        self.save(piece, self.input_bytes() * after);
        // The activation's backward has its incoming gradient beside the one that it gives.
        self.block.working_bytes = self.block.working_bytes.max(before + 2.0 * NARROW * self.tokens * self.hidden);
    }

    fn experts(&mut self, mixture: MixtureSizes) {
        let Setup { ep, expert_tp, .. } = *self.setup;
        let job = self.pricer.job;
        let router =
            Projection { inputs: job.model.hidden, outputs: mixture.experts, split: Split::None, piece: Piece::Rest };
        self.project(router);

        // A slot is one token at one of its experts. The fullest rank sets the pace.
        let slots = self.stream_tokens * mixture.top as f64 * job.imbalance.min(ep as f64);
        let slot_bytes = NARROW * slots * self.hidden;
        let rows =
            Rows { groups: mixture.experts / ep, each: slots * (expert_tp * ep) as f64 / mixture.experts as f64 };
        let [up, down] = projections::of_mlp(&job.model, mixture.inner);
        for projection in [up, down] {
            self.block.expert_weights += rows.groups as f64 * projection.elements(expert_tp);
            let [forward, backward] = self.matmuls(rows, projection.shard(expert_tp));
            let tails = rows.groups as f64 * self.pricer.rates.expert_matmul_us / 1e6;
            self.spend(projection.piece, Kind::Experts, [forward + tails, backward + 2.0 * tails]);
        }
        self.activate(Piece::ExpertActivation, slots, up, down);
        self.save(Piece::Rest, self.input_bytes() * slots * expert_tp as f64 * self.hidden);
        // The slots are copied into the experts' order, and their results back. A plain all-to-all needs them by rank first.
        let by_rank = if ep > 1 && !self.setup.uses_deep_ep(job) { 4.0 } else { 0.0 };
        self.elementwise(Piece::Rest, (by_rank + 2.0 * expert_tp as f64) * slot_bytes + 2.0 * self.stream_bytes());
        self.block.working_bytes += 2.0 * slot_bytes;
        self.dispatch(mixture, slot_bytes);
    }

    /// Each pass sends the slots to their experts, and brings the results back. Nothing runs beside that.
    fn dispatch(&mut self, mixture: MixtureSizes, slot_bytes: f64) {
        let job = self.pricer.job;
        let group = self.setup.expert_group();
        let mut each_pass = self.call(Collective::AllToAll, 4, slot_bytes, group) / 2.0;
        if self.setup.uses_deep_ep(job) {
            let in_a_node =
                Group { ranks: (job.cluster.devices_per_node() / group.stride).clamp(1, group.ranks), ..group };
            let nodes = group.ranks.div_ceil(in_a_node.ranks);
            let all_to_all = |places: usize, group: Group| {
                self.pricer.collective(Collective::AllToAll, slot_bytes * copies_for_a_slot(mixture, places), group)
            };
            let between_nodes = if nodes > 1 { all_to_all(nodes, group) } else { 0.0 };
            each_pass = 2.0 * between_nodes.max(all_to_all(group.ranks, in_a_node));
        }
        self.spend(Piece::Rest, Kind::ExpertCollectives, [each_pass; 2]);

        let inner_group = Group { ranks: self.setup.expert_tp, stride: 1 };
        let gathered = slot_bytes * inner_group.ranks as f64;
        let both_passes = self.call(Collective::AllGather, 2, gathered, inner_group)
            + self.call(Collective::ReduceScatter, 2, gathered, inner_group);
        self.spend(Piece::Rest, Kind::TensorCollectives, [both_passes / 2.0; 2]);
    }

    /// The collectives around some split projections, whose matmuls take `compute`. A column-parallel one and a row-parallel one
    /// are two `ends`.
    fn tensor_collectives(&mut self, ends: usize, compute: [f64; 2]) {
        let group = self.setup.tensor_group();
        let bytes = NARROW * self.tokens * self.hidden;
        let both_passes = if self.setup.sequence_parallel {
            self.call(Collective::AllGather, ends, bytes, group)
                + self.call(Collective::ReduceScatter, ends, bytes, group)
        } else {
            self.call(Collective::AllReduce, ends, bytes, group)
        };
        let mut seconds = [both_passes / 2.0; 2];
        if self.setup.overlaps_tensor_collectives(self.pricer.job) && compute[0] > 0.0 {
            seconds = self.hide(Kind::TensorCollectives, seconds, compute, self.pricer.rates.tensor_exposed);
        }
        self.spend(Piece::Rest, Kind::TensorCollectives, seconds);
    }

    /// Returns its seconds in each pass.
    fn project(&mut self, projection: Projection) -> [f64; 2] {
        let tokens = if projection.split == Split::None { self.stream_tokens } else { self.tokens };
        let seconds = self.matmuls(Rows { groups: 1, each: tokens }, projection.shard(self.setup.tp));
        self.block.weights += projection.elements(self.setup.tp);
        self.spend(projection.piece, Kind::Matmuls, seconds);
        seconds
    }

    /// The seconds of a projection's forward, and of its two gradients.
    fn matmuls(&mut self, rows: Rows, [inputs, outputs]: [usize; 2]) -> [f64; 2] {
        let tokens = rows.each.ceil() as usize;
        let groups = rows.groups as f64;
        let product = |[m, n, k]: [usize; 3], result_bytes: f64| {
            let [rows_of_result, columns, depth] = [m, n, k].map(|size| size as f64);
            let bytes = NARROW * depth * (rows_of_result + columns) + result_bytes * rows_of_result * columns;
            let mut kernel = Kernel::new(self.pricer.job.dtype, 0.0, groups * bytes);
            kernel.matmul = Some([rows.groups, m, n, k].map(|size| size as u64));
            self.pricer.kernel(kernel) / if self.in_fp8 { self.pricer.rates.fp8_speedup } else { 1.0 }
        };
        let forward = product([tokens, outputs, inputs], NARROW);
        let backward =
            product([tokens, inputs, outputs], NARROW) + product([outputs, inputs, tokens], ACCUMULATION_BYTES);
        if self.in_fp8 {
            let rounding =
                [inputs, outputs].map(|width| self.pricer.traffic(ROUNDING_BYTES * groups * rows.each * width as f64));
            self.spend(Piece::Rest, Kind::Elementwise, rounding);
        }
        [forward, backward]
    }

    /// An op whose forward reads and writes so many bytes.
    fn elementwise(&mut self, piece: Piece, bytes: f64) {
        let seconds = [bytes, ELEMENTWISE_BACKWARD * bytes].map(|bytes| self.pricer.traffic(bytes));
        self.spend(piece, Kind::Elementwise, seconds);
    }

    /// The seconds of so many calls.
    fn call(&mut self, kind: Collective, calls: usize, bytes: f64, group: Group) -> f64 {
        self.block.calls[kind as usize] += if group.ranks > 1 { calls } else { 0 };
        calls as f64 * self.pricer.collective(kind, bytes, group)
    }

    /// What is left in each pass of collectives that run beside compute.
    fn hide(&mut self, kind: Kind, collectives: [f64; 2], compute: [f64; 2], least_share: f64) -> [f64; 2] {
        let left = [0, 1].map(|pass| exposed(collectives[pass], compute[pass], least_share));
        self.block.hidden[kind] += collectives[0] + collectives[1] - left[0] - left[1];
        left
    }

    fn spend(&mut self, piece: Piece, kind: Kind, [forward, backward]: [f64; 2]) {
        self.block.forward[kind] += forward;
        self.block.backward[kind] += backward;
        if self.selective.contains(&piece) {
            self.block.recompute[Recompute::Selective as usize] += Seconds::of(kind, forward);
        }
    }

    fn save(&mut self, piece: Piece, bytes: f64) {
        self.block.saved_bytes[Recompute::None as usize] += bytes;
        if !self.selective.contains(&piece) {
            self.block.saved_bytes[Recompute::Selective as usize] += bytes;
        }
    }
}

/// The host runs ahead of long kernels and behind short ones, so a pass takes more than the longer of the two.
fn wait_for_the_host(pass: &mut Seconds, launch_seconds: f64) {
    let busy = pass.total();
    pass[Kind::Launches] = (busy * busy + launch_seconds * launch_seconds).sqrt() - busy;
}

/// The places that a token's experts lie in, over their number, if all the experts are dealt out to so many places.
fn copies_for_a_slot(mixture: MixtureSizes, places: usize) -> f64 {
    let reachable = ((places * mixture.top_groups) as f64 / mixture.groups as f64).max(1.0);
    let missed = (0..mixture.top).fold(1.0, |share, _| share * (1.0 - 1.0 / reachable));
    reachable * (1.0 - missed) / mixture.top as f64
}
