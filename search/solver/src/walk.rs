//! The order in which the beam visits nodes, and what it must remember on the way.
//!
//! The walk goes down the elimination tree depth first, small subtrees before large ones, which keeps few nodes
//! *live*: decided, but still in the scope of a bucket to come. A subtree with exact tables and no say in any budget
//! is left out, since its best options follow from the rest.
//!
//! Invariant: every node in the scope of a bucket is visited before the bucket's own node.

use crate::schedule::{Schedule, Scope};

const NONE: u32 = u32::MAX;

pub(crate) struct Walk {
    pub(crate) visits: Vec<u32>,
    /// For each node, the last visit that has it in scope, or else its own.
    last_use: Vec<u32>,
}

impl Walk {
    /// Visits the nodes whose buckets depend on anything in `matters`.
    pub(crate) fn new(schedule: &Schedule, matters: u8) -> Self {
        let count = schedule.order.len();
        let context = |node: u32| {
            let mut context: Scope = schedule.bucket(node).iter().flat_map(|part| part.scope.iter().copied()).collect();
            context.sort_unstable();
            context.dedup();
            context
        };
        // A node adopts the trees of all the buckets that mention it. Following each table to its reader would do
        // only if no bucket were split.
        let mut mentions = vec![Scope::new(); count];
        let mut children = vec![Scope::new(); count];
        let mut ancestor = vec![NONE; count];
        let mut sizes = vec![1_u32; count];
        let nodes: Vec<u32> = schedule.order.iter().copied().filter(|&n| schedule.depends(n) & matters != 0).collect();
        for &node in &nodes {
            for mut below in std::mem::take(&mut mentions[node as usize]) {
                while below != node {
                    let above = std::mem::replace(&mut ancestor[below as usize], node);
                    if above == NONE {
                        children[node as usize].push(below);
                        sizes[node as usize] += sizes[below as usize];
                        break;
                    }
                    below = above;
                }
            }
            context(node).into_iter().for_each(|member| mentions[member as usize].push(node));
        }

        let largest_first = |&node: &u32| std::cmp::Reverse((sizes[node as usize], node));
        let mut stack: Vec<u32> = nodes.iter().copied().filter(|&node| ancestor[node as usize] == NONE).collect();
        stack.sort_unstable_by_key(largest_first);
        let mut walk = Self { visits: Vec::with_capacity(nodes.len()), last_use: vec![NONE; count] };
        while let Some(node) = stack.pop() {
            for member in context(node).into_iter().chain([node]) {
                walk.last_use[member as usize] = walk.visits.len() as u32;
            }
            walk.visits.push(node);
            children[node as usize].sort_unstable_by_key(largest_first);
            stack.extend_from_slice(&children[node as usize]);
        }
        walk
    }

    pub(crate) fn skips(&self, node: u32) -> bool {
        self.last_use[node as usize] == NONE
    }

    /// Whether a node that has been visited still matters after the visit with this index.
    pub(crate) fn is_live_after(&self, node: u32, visit: usize) -> bool {
        self.last_use[node as usize] as usize > visit
    }
}
