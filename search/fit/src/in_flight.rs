//! What a space says of a pipeline whose stages all have its mesh: a bound, an estimate, and layouts to start from.
//!
//! The budgets here are those of all the stages together.

use shardwright_ir::Error;
use shardwright_space::Chain;

use super::Fit;
use super::frontier::anchors;
use super::relaxation::Relaxation;

/// A solved relaxation, in which activations count once for each micro-batch in flight.
pub struct Relaxed {
    /// The seconds that one stage would take for the work of all.
    pub seconds: f64,
    /// The plans that it mixes, the heaviest first. Where the budget binds, some are above it and some below.
    pub chains: Vec<Chain>,
}

impl Fit<'_> {
    /// The stages of no pipeline that fits take less in all. There is no bound if none fits.
    ///
    /// Each stage holds at least one micro-batch, and hides no more than one stage with all the layers would.
    pub fn bound_on_all_stages(&self) -> Result<Option<f64>, Error> {
        let mut node = Relaxation::new(&self.space, self.allowed.clone(), self.budgets);
        Ok(node.solve(&self.space, f64::INFINITY)?.then_some(node.bound))
    }

    /// With `zero`, every weight that can takes that stage.
    pub fn relax_in_flight(&self, in_flight: f64, zero: Option<u8>) -> Result<Option<Relaxed>, Error> {
        let space = &*self.space;
        let allowed = zero.map_or_else(|| self.allowed.clone(), |stage| space.at_one_stage(&self.allowed, stage));
        let mut node = Relaxation::new(space, allowed, self.budgets);
        node.in_flight = in_flight;
        let fits = node.solve(space, f64::INFINITY)?;
        let Some(mix) = node.mix.as_ref().filter(|mix| fits && !mix.overflows) else { return Ok(None) };
        // A column leaves open what all layers read, such as a mask.
        let chains = if space.shared_variables().is_empty() {
            mix.columns.iter().map(|(_, column)| column.chain.clone()).collect()
        } else {
            anchors(space, &node, mix)?.iter().filter_map(|anchor| anchor.plan(space)).collect()
        };
        Ok(Some(Relaxed { seconds: node.bound.max(mix.uncontended), chains }))
    }
}
