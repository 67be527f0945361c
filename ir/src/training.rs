//! What a plan says about a training step, beside its forward pass.

use std::str::FromStr;

use crate::{Error, Route};

/// The rule that updates the weights, as PyTorch defines it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Adam with decoupled weight decay.
    #[default]
    AdamW,
    /// Gradient descent with no momentum.
    Sgd,
}

impl Optimizer {
    /// How many f32 tensors it keeps for each weight.
    pub const fn moments(self) -> usize {
        match self {
            Self::AdamW => 2,
            Self::Sgd => 0,
        }
    }
}

impl FromStr for Optimizer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        crate::names::parse("optimizer", text)
    }
}

/// What a layer computes again in the backward pass, rather than keep. A layer is a numbered module: `layers.3`.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumMessage,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Recompute {
    /// Nothing.
    #[default]
    None,
    /// The cheap ops whose operands are kept anyway, such as norms and activation functions.
    Selective,
    /// Everything, from the layer's input.
    Full,
}

impl Recompute {
    /// Every mode, from the fastest to the smallest.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;
}

impl FromStr for Recompute {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        crate::names::parse("recompute", text)
    }
}

/// A training step: the graph runs forward and backward on each micro-batch, and then the weights are updated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Training {
    /// The update.
    pub optimizer: Optimizer,
    /// The number of micro-batches.
    pub accumulation: usize,
}

impl Training {
    /// A step of so many micro-batches.
    pub fn new(optimizer: Optimizer, accumulation: usize) -> Self {
        Self { optimizer, accumulation }
    }
}

/// How gradients flow through one node.
///
/// An op's backward reads its result's gradient with the result's splits and nothing pending. It leaves an operand's
/// with that operand's splits, pending over the axes along which the ranks read the same operand for different work.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GradientPlan {
    /// For each operand that gets a gradient, the route to the layout in which its users' gradients are added up.
    pub operands: Vec<Option<Route>>,
    /// From the layout in which this value's gradients are added up, to the one that its op's backward reads; for a
    /// weight, to the layout of its optimizer state.
    pub result: Route,
    /// For a weight, how ZeRO splits it. None is stage 0. A frozen weight has no gradient, and has this plan only to say so.
    pub zero: Option<Zero>,
    /// For a value with several users: whether their backwards keep it as its op produced it and convert it once more,
    /// rather than keep it as it is held. Megatron's sequence parallelism does so.
    pub regathers: bool,
}

impl GradientPlan {
    /// A plan with these routes, and no ZeRO.
    pub fn new(operands: Vec<Option<Route>>, result: Route) -> Self {
        Self { operands, result, zero: None, regathers: false }
    }
}

/// Stores some of what belongs to a weight in a finer layout than ops read the weight in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Zero {
    /// 1 splits the optimizer's state, 2 the gradient too, and 3 the weight too.
    pub stage: u8,
    /// From the finer layout to the one that the weight is read in.
    pub gather: Route,
}

impl Zero {
    /// A stage, with the route back from its shards.
    pub fn new(stage: u8, gather: Route) -> Self {
        Self { stage, gather }
    }
}
