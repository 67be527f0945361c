//! Limits on a search that no pin can state, such as where a framework is able to convert a value, and what it holds in memory.

use shardwright_ir::{Error, GradientPlan, Layout, Mesh, Plan, Recompute, ValueId};
use shardwright_passes::Memory;

/// Where a value passes from one layout to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    /// From its op to the layout that it is held in.
    Result,
    /// To this op, as the operand at this position.
    Operand(ValueId, usize),
    /// Out of the graph.
    Output,
}

/// The bytes that an op of a training step needs in a framework, beyond those that it needs in our own program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExtraBytes {
    /// From its forward to its backward.
    pub saved: u64,
    /// While its forward runs.
    pub forward: u64,
    /// While its backward runs.
    pub backward: u64,
}

/// The plans of one graph that something else can carry out.
///
/// Under a restriction, a conversion has at most one collective, nothing is gathered again for the backward pass, and
/// a ZeRO stage that is asked for holds for every weight that can take it.
pub trait Restriction: Send + Sync {
    /// Fails if no plan on this mesh will do.
    fn admits(&self, mesh: &Mesh) -> Result<(), Error>;

    /// Whether a layer may take this mode.
    fn recomputes(&self, mode: Recompute) -> bool;

    /// Values of one class that have the same op and types get the same answers, and so share their options.
    fn class(&self, value: ValueId) -> usize;

    /// Whether an op may run with its operands, and then its result, in these layouts.
    fn runs(&self, value: ValueId, layouts: &[Layout], mesh: &Mesh) -> bool;

    /// Whether a value may be converted right after its op, even if it has one user.
    fn is_held(&self, value: ValueId) -> bool;

    /// Whether a value may be stored, held or returned in this layout.
    fn holds(&self, value: ValueId, layout: &Layout, mesh: &Mesh) -> bool;

    /// Whether the gradients of a value's users may be added up in this layout.
    fn sums(&self, value: ValueId, gradient: &Layout, mesh: &Mesh) -> bool;

    /// Whether ZeRO may cut a weight that is read in one layout into the shards of another.
    fn shards(&self, read: &Layout, shard: &Layout, mesh: &Mesh) -> bool;

    /// The rule that holds for a value at a passage, as a number of the restriction's own.
    fn rule(&self, value: ValueId, passage: Passage) -> u8;

    /// Whether a rule lets a value go from one layout to another.
    fn converts(&self, rule: u8, from: &Layout, to: &Layout, mesh: &Mesh) -> bool;

    /// The same for its gradient, which goes the other way.
    fn converts_gradient(&self, rule: u8, from: &Layout, to: &Layout, mesh: &Mesh) -> bool;

    /// What an op adds to a training step's memory, with its operands and its result in these layouts.
    fn extra_bytes(&self, value: ValueId, layouts: &[&Layout]) -> ExtraBytes;

    /// The bytes that a weight has throughout the micro-batches of a training step.
    fn lasting_bytes(&self, weight: ValueId, plan: &GradientPlan, micro_batches: usize) -> u64;

    /// A whole plan's memory, unless that is our own program's. The two methods above only guide the search to it.
    fn memory(&self, plan: &Plan) -> Option<Memory>;
}
