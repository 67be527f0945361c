//! The plan of a space with the lowest peak of memory.

use std::sync::Arc;

use shardwright_ir::Error;

use super::relaxation::Relaxation;
use super::{Budgets, Chooser, Finalist, Fit, Lower, Turn};

impl Fit<'_> {
    /// The smallest plan that is found, with at most so many bytes of weights if any has. It does not depend on the budget for
    /// memory, so a search with its peak as the budget can always fall back on it.
    pub fn smallest(&self, parameters: u64, lower: Lower<'_>) -> Result<Option<Finalist>, Error> {
        let space = &*self.space;
        // With no memory at all, the relaxation minimises the overflow.
        let nothing = Budgets { memory: 0, parameters };
        let mut node = Relaxation::new(space, self.allowed.clone(), nothing);
        if !node.solve(space, f64::INFINITY)? {
            return Ok(None);
        }
        let size = |finalist: &Finalist| {
            let found = &finalist.found;
            (found.program.memory().parameters.max(parameters), found.memory.peak)
        };
        let mut finalists = Vec::new();
        for chooser in Chooser::for_fastest(space, &node)? {
            let Some(proposal) = chooser.choose(nothing) else { continue };
            finalists.push(Finalist { found: lower(&proposal.chain)?, chain: proposal.chain });
        }
        let Some(mut smallest) = finalists.into_iter().min_by_key(size) else { return Ok(None) };
        while space.is_small() {
            let (least_parameters, peak) = size(&smallest);
            let is_over = least_parameters > parameters;
            let budgets = Budgets { memory: if is_over { u64::MAX } else { peak.saturating_sub(1) }, parameters };
            let Some(smaller) = self.any_within(budgets, lower)?.filter(|smaller| size(smaller) < size(&smallest))
            else {
                break;
            };
            smallest = smaller;
        }
        Ok(Some(smallest))
    }

    fn any_within(&self, budgets: Budgets, lower: Lower<'_>) -> Result<Option<Finalist>, Error> {
        let mut fit = Fit::new(Arc::clone(&self.space), self.allowed.clone(), budgets, None);
        let turn = Turn::UNLIMITED;
        while fit.promise(turn.incumbent).is_some() {
            if let Some(finalist) = fit.advance(turn, lower)? {
                return Ok(Some(finalist));
            }
        }
        Ok(None)
    }
}
