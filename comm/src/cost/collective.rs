//! The time of a collective.
//!
//! An algorithm is a latency, summed along its longest path, and two loads: the bytes that a device pushes through its
//! link, and the time that the worst-placed node spends on the network. Link and network work at once, so the slower
//! one counts. A collective takes the time of its best algorithm, as NCCL's tuner intends.

use shardwright_ir::Collective;

use super::{Span, ramped};
use crate::Cluster;
use crate::cluster::{Link, Network};

/// The share of a ring's rate that a tree keeps, from NCCL's tuning model.
const TREE_EFFICIENCY: f64 = 0.92;

/// NCCL's figures for its parallel aggregated trees (PAT): the share of a ring's rate, and the seconds for each rank.
const PAT_EFFICIENCY: f64 = 0.75;
const PAT_SECONDS_PER_RANK: f64 = 2.8e-6;

/// Posting one more message of an all-to-all costs this share of a hop: they are in flight together.
const HOPS_PER_PEER: f64 = 1.0 / 3.0;

impl Cluster {
    /// The seconds that one collective takes over a group, while its sibling groups do the same.
    ///
    /// `bytes` is the size that nccl-tests reports: the buffer of an all-reduce, the gathered output of an all-gather,
    /// the unscattered input of a reduce-scatter, and all that one rank sends in an all-to-all or a permute.
    /// A group of one costs nothing.
    pub fn collective_seconds(&self, kind: Collective, bytes: u64, span: Span) -> f64 {
        if span.ranks < 2 {
            return 0.0;
        }
        let network = self.network.as_ref().filter(|_| span.nodes > 1);
        let transfer = Transfer { link: &self.link, network, span, bytes: bytes as f64 };
        match kind {
            Collective::AllGather | Collective::ReduceScatter => transfer.ring(1.0).min(transfer.aggregated_trees()),
            Collective::AllToAll => transfer.all_to_all(),
            Collective::Permute => transfer.permute(),
            // An all-reduce; and it is the dearest kind, so the safe price for one that this model does not know.
            _ => transfer.ring(2.0).min(transfer.tree()).min(transfer.in_switch()),
        }
    }
}

/// One buffer on its way through one group.
struct Transfer<'a> {
    link: &'a Link,
    /// Absent if the group lies on one node.
    network: Option<&'a Network>,
    span: Span,
    bytes: f64,
}

impl Transfer<'_> {
    /// Each lap passes all shards but one through every rank, and so through every node's share of the network.
    fn ring(&self, laps: f64) -> f64 {
        let (ranks, nodes) = (f64::from(self.span.ranks), f64::from(self.span.nodes));
        let latency = laps * self.hops(ranks - nodes, nodes - 1.0);
        let load = laps * (ranks - 1.0) / ranks;
        self.seconds(latency, self.over_link(load), load / f64::from(self.span.fewest))
    }

    /// Reduces along a chain inside each node and up two binary trees of nodes, then broadcasts back.
    fn tree(&self) -> f64 {
        if self.network.is_none() {
            // On one node the chain has the ring's hops and more than its load.
            return f64::INFINITY;
        }
        let latency = 2.0 * self.hops(f64::from(self.span.most - 1), self.tree_depth());
        let load = f64::from((self.span.most - 1).min(2)) / TREE_EFFICIENCY;
        self.seconds(latency, self.over_link(load), self.tree_network_load())
    }

    /// Gathers or scatters along a binomial tree for each shard, which spares a long ring's chain of network hops.
    /// NCCL offers it only to groups with one rank a node.
    fn aggregated_trees(&self) -> f64 {
        if self.span.most > 1 {
            return f64::INFINITY;
        }
        let ranks = f64::from(self.span.ranks);
        let latency = self.hops(0.0, self.tree_depth()) + ranks * PAT_SECONDS_PER_RANK;
        self.seconds(latency, 0.0, (ranks - 1.0) / (ranks * PAT_EFFICIENCY))
    }

    /// The node's switch reduces and broadcasts, so a device sends its buffer once and its reduced shard once.
    /// Between nodes it is the tree again.
    fn in_switch(&self) -> f64 {
        let link = self.link;
        if link.in_switch_efficiency == 0.0 || self.span.fewest < 2 {
            return f64::INFINITY;
        }
        let latency = link.in_switch_latency + 2.0 * self.hops(0.0, self.tree_depth());
        let load = 1.0 + 1.0 / f64::from(self.span.fewest);
        self.seconds(
            latency,
            load * self.bytes / (link.bandwidth * link.in_switch_efficiency),
            self.tree_network_load(),
        )
    }

    /// Every piece goes straight to its owner, so a rank's remote pieces all use its own share of the network.
    fn all_to_all(&self) -> f64 {
        let ranks = f64::from(self.span.ranks);
        let (near, far) = (f64::from(self.span.most - 1), f64::from(self.span.ranks - self.span.fewest));
        let latency = self.one_hop() + HOPS_PER_PEER * self.hops(ranks - 2.0, 0.0);
        self.seconds(latency, self.over_link(near / ranks), far / ranks)
    }

    /// A span does not say who sends to whom, so in a group on several nodes some pair is taken to cross the network.
    fn permute(&self) -> f64 {
        self.seconds(self.one_hop(), self.over_link(1.0), 1.0)
    }

    fn tree_depth(&self) -> f64 {
        f64::from(u64::from(self.span.nodes).next_power_of_two().ilog2())
    }

    /// An inner node of one tree is a leaf of the other, and sends the buffer twice in all; two nodes just swap it.
    fn tree_network_load(&self) -> f64 {
        f64::from((self.span.nodes - 1).min(2)) / (TREE_EFFICIENCY * f64::from(self.span.fewest))
    }

    fn hops(&self, local: f64, remote: f64) -> f64 {
        local * self.link.hop_latency + self.network.map_or(0.0, |network| remote * network.hop_latency)
    }

    fn one_hop(&self) -> f64 {
        self.network.map_or(self.link.hop_latency, |network| network.hop_latency)
    }

    /// The seconds to push `load` buffers through one device's link, if any two ranks share a node.
    fn over_link(&self, load: f64) -> f64 {
        if self.span.most < 2 {
            return 0.0;
        }
        let efficiency = if self.span.ranks == 2 { self.link.pair_efficiency } else { self.link.efficiency };
        load * self.bytes / (self.link.bandwidth * efficiency)
    }

    /// The whole time, where `network_load` counts the buffers that pass through one device's share of the network.
    /// A group gets only its own devices' shares, since its sibling groups are using the rest.
    fn seconds(&self, path_latency: f64, link_seconds: f64, network_load: f64) -> f64 {
        let latency = self.link.latency + path_latency;
        let remote = self.network.map_or(0.0, |network| {
            ramped(network_load * self.bytes / (network.bandwidth * network.efficiency), latency, network.ramp)
        });
        latency + ramped(link_seconds, latency, self.link.ramp).max(remote)
    }
}
