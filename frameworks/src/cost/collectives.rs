//! The groups of ranks, and what their collectives add to a step.
//!
//! A collective always costs what the cluster says. A framework can only hide some of that.

use shardwright_ir::Collective;

use super::Pricer;
use crate::Setup;

/// So many ranks, each so far from the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Group {
    pub(super) ranks: usize,
    pub(super) stride: usize,
}

impl Setup {
    pub(super) fn tensor_group(&self) -> Group {
        Group { ranks: self.tp, stride: 1 }
    }

    pub(super) fn context_group(&self) -> Group {
        Group { ranks: self.cp, stride: self.tp }
    }

    pub(super) fn expert_group(&self) -> Group {
        Group { ranks: self.ep, stride: self.expert_tp }
    }

    pub(super) fn stage_group(&self) -> Group {
        Group { ranks: self.pp, stride: self.stage_ranks() }
    }
}

impl Pricer<'_> {
    /// The time of a collective in the group that has the first node's last rank. If any group straddles two nodes, that one does.
    pub(super) fn collective(&self, kind: Collective, bytes: f64, group: Group) -> f64 {
        if group.ranks < 2 {
            return 0.0;
        }
        let cluster = &self.job.cluster;
        let span = *self.spans.borrow_mut().entry(group).or_insert_with(|| {
            let member = cluster.devices_per_node().min(cluster.devices()) - 1;
            let first = member - member / group.stride % group.ranks * group.stride;
            cluster.span((0..group.ranks).map(|position| first + position * group.stride))
        });
        cluster.collective_seconds(kind, bytes as u64, span)
    }
}

/// What collectives of so many seconds add to the compute that they run beside.
pub(super) fn exposed(collectives: f64, compute: f64, least_share: f64) -> f64 {
    (collectives - compute).max(least_share * collectives)
}
