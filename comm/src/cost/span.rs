//! Where a group of ranks lies in a cluster.

use crate::Cluster;

/// All that a collective's time depends on about its group: how many ranks, on how many nodes, how evenly spread.
///
/// Groups with equal spans cost the same, so a span can key a cache. [`Cluster::span`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub(crate) ranks: u32,
    pub(crate) nodes: u32,
    /// The ranks on the fullest node, which has the longest local path.
    pub(crate) most: u32,
    /// The ranks on the emptiest node, which has the smallest share of the network.
    pub(crate) fewest: u32,
}

#[doc(hidden)]
impl Span {
    pub fn ranks(self) -> usize {
        self.ranks as usize
    }

    pub fn nodes(self) -> usize {
        self.nodes as usize
    }
}

impl Cluster {
    /// Where the devices with these indices lie. Devices are numbered node by node.
    ///
    /// Order and repeats do not matter. An index past the last device lies where it would in a larger cluster.
    pub fn span(&self, ranks: impl IntoIterator<Item = usize>) -> Span {
        let mut ranks: Vec<usize> = ranks.into_iter().collect();
        ranks.sort_unstable();
        ranks.dedup();
        let node_of = |rank: usize| if self.network.is_some() { rank / self.devices_per_node } else { 0 };
        let count = |ranks: &[usize]| u32::try_from(ranks.len()).unwrap_or(u32::MAX);
        let all = count(&ranks);
        let mut span = Span { ranks: all, nodes: 0, most: 0, fewest: all };
        for node in ranks.chunk_by(|&a, &b| node_of(a) == node_of(b)) {
            span.nodes += 1;
            span.most = span.most.max(count(node));
            span.fewest = span.fewest.min(count(node));
        }
        span
    }
}
