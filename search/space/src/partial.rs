//! Builds a space in two steps, since the first is enough to rule most meshes out.
//!
//! The first step prices the ops and the conversions between them. The second prices each way in which ZeRO could split each
//! weight, which in a model with experts takes twice as long.

use std::sync::Arc;

use index_vec::IndexVec;
use shardwright_ir::Error;
use shardwright_passes::Flow;

use crate::weights::UnpricedWeight;
use crate::{BlockSpace, Setting, Space, Timeline, links, liveness, variables};

/// A space in which a trained weight costs nothing to gather, reduce or update, and which knows nothing of memory.
///
/// Invariant: its forward and backward passes take as long as those of the complete space, in any layouts.
pub struct PartialSpace<'a> {
    space: Space<'a>,
    weights: Vec<UnpricedWeight>,
}

impl<'a> PartialSpace<'a> {
    /// There is none if a layer of a stack has too many options to be solved apart from the rest.
    pub fn new(setting: &Setting<'_, 'a>) -> Result<Option<Self>, Error> {
        let mut partial = Self::unordered(setting)?;
        Ok(links::add_transfers(&mut partial.space).then_some(partial))
    }

    /// Its layers have no order of elimination yet, so it cannot be priced.
    pub(crate) fn unordered(setting: &Setting<'_, 'a>) -> Result<Self, Error> {
        let folded = &setting.folded;
        let flow = setting.flow()?;
        let mut space = Space {
            timeline: Timeline::new(folded, flow.is_some()),
            folded: Arc::clone(folded),
            pricer: setting.pricer.clone(),
            restriction: setting.restriction.clone(),
            training: setting.training,
            has_narrow_routes: setting.roles.is_some(),
            pools: IndexVec::new(),
            pool_of: Vec::new(),
            domains: IndexVec::new(),
            variables: IndexVec::new(),
            producers: vec![None; folded.graph.values().len()],
            holders: vec![None; folded.graph.values().len()],
            outputs: vec![None; folded.graph.outputs().len()],
            tables: IndexVec::new(),
            blocks: folded.blocks.iter().map(|_| BlockSpace::default()).collect(),
            seconds_per_persistent_byte: 0.0,
        };
        let weights = variables::add(&mut space, &setting.context(flow.as_ref()));
        links::add(&mut space, flow.as_ref(), setting.modes)?;
        Ok(Self { space, weights })
    }

    /// What there is of it. Only the seconds of its forward and backward passes may be priced.
    pub fn space(&self) -> &Space<'a> {
        &self.space
    }

    /// As [`Space::new`]. The setting is the one that it was made from.
    pub fn complete(self, setting: &Setting<'_, 'a>) -> Result<Option<Space<'a>>, Error> {
        let Self { mut space, weights } = self;
        let flow = setting.flow()?;
        variables::price_weights(&mut space, &setting.context(flow.as_ref()), &weights)?;
        links::renew_tables(&mut space, |domain| weights.iter().any(|weight| weight.domain == domain));
        if !links::add_transfers(&mut space) {
            return Ok(None);
        }
        liveness::add(&mut space, flow.as_ref(), setting.buffers);
        space.seconds_per_persistent_byte = space.find_seconds_per_persistent_byte();
        Ok(Some(space))
    }
}

impl Setting<'_, '_> {
    fn flow(&self) -> Result<Option<Flow<'_>>, Error> {
        self.training.map(|_| Flow::new(&self.folded.graph)).transpose()
    }

    fn context<'c>(&'c self, flow: Option<&'c Flow<'c>>) -> variables::Context<'c> {
        variables::Context { folded: &self.folded, flow, demands: self.demands, roles: self.roles, ties: self.ties }
    }
}
