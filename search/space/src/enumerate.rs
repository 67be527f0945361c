//! Every plan of a space, for the tests that hold the search to brute force.

use std::sync::Arc;

use index_vec::IndexVec;

use crate::fold::BlockId;
use crate::{Allowed, BlockPlan, Chain, Local, OptionId, Space};

impl Space<'_> {
    /// Every chain that is allowed, unless there are more than `most` or some layer is folded.
    pub fn every_chain(&self, allowed: &Allowed, most: usize) -> Option<Vec<Chain>> {
        if self.folded.blocks.iter().any(|block| block.is_folded) {
            return None;
        }
        let mut chains = vec![Chain::new()];
        for block in self.blocks.indices() {
            let mut longer = Vec::new();
            for chain in &chains {
                for options in self.every_choice(allowed, block, chain, most)? {
                    let plans = allowed.modes[block].iter().map(|&mode| BlockPlan { mode, options: options.clone() });
                    let plans = plans.filter(|plan| self.usage(block, plan).is_some());
                    longer.extend(plans.map(|plan| [&chain[..], &[Arc::new(plan)]].concat()));
                }
                if longer.len() > most {
                    return None;
                }
            }
            chains = longer;
        }
        Some(chains)
    }

    /// Every choice for a block's members that no link forbids, after these plans of the earlier blocks.
    fn every_choice(
        &self,
        allowed: &Allowed,
        block: BlockId,
        earlier: &Chain,
        most: usize,
    ) -> Option<Vec<IndexVec<Local, OptionId>>> {
        let about = &self.blocks[block];
        let mut choices = vec![IndexVec::new()];
        for (local, member) in about.members.iter_enumerated() {
            let owner = self.variables[member.variable].block;
            let options = match earlier.get(owner.index()) {
                Some(plan) => [plan.options[self.blocks[owner].local(member.variable)?]].into(),
                None => Arc::clone(&allowed.options[member.variable]),
            };
            let extend =
                |choice: &IndexVec<Local, OptionId>, option: OptionId| choice.iter().copied().chain([option]).collect();
            choices = choices.iter().flat_map(|choice| options.iter().map(|&option| extend(choice, option))).collect();
            for link in about.links.iter().filter(|link| link.from.max(link.to) == local) {
                choices.retain(|choice| self.tables[link.table].allows(choice[link.from], choice[link.to]));
            }
            if choices.len() > most {
                return None;
            }
        }
        Some(choices)
    }
}
