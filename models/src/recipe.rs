//! The usual hand-written plans, as pins. They follow from the role of each value, so they know no model family.

use std::fmt;
use std::str::FromStr;

use shardwright_ir::{Axis, Demand, Graph, Layout, Mesh, Pin, Placement, Split, TensorType, ValueId};

use crate::error::{Error, Result};

/// A plan that people write by hand, over mesh axes named `dp` and `tp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// Data parallelism: the batch is split along `dp`, and every rank holds all the weights.
    Ddp,
    /// As [`Ddp`](Self::Ddp), but the weights are held split along `dp`, and gathered for each use.
    Fsdp,
    /// Megatron's tensor parallelism along `tp`: column-parallel projections, then row-parallel ones.
    Tp,
    /// [`Fsdp`](Self::Fsdp) along `dp` and [`Tp`](Self::Tp) along `tp`.
    FsdpTp,
}

impl Recipe {
    /// Every recipe.
    pub const ALL: &'static [Self] = &[Self::Ddp, Self::Fsdp, Self::Tp, Self::FsdpTp];

    fn axis(self, mesh: &Mesh, name: &str) -> Result<Axis> {
        mesh.axis(name).map_err(|_| {
            let example =
                if self == Self::FsdpTp { "dp=2,tp=2".to_owned() } else { format!("{name}={}", mesh.ranks()) };
            Error::bad(format!("the recipe {self} needs a mesh axis named `{name}`, but the mesh is {mesh}"))
                .help(format!("use a mesh such as {example}"))
        })
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ddp => "ddp",
            Self::Fsdp => "fsdp",
            Self::Tp => "tp",
            Self::FsdpTp => "fsdp+tp",
        })
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|recipe| recipe.to_string().eq_ignore_ascii_case(text.trim()));
        found
            .copied()
            .ok_or_else(|| Error::bad(format!("unknown recipe `{text}`")).help("use ddp, fsdp, tp or fsdp+tp"))
    }
}

/// What tensor parallelism does with a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Split on this dim, in whole heads.
    Split(usize),
    /// Split on the middle factor of a dim that is `[parts, heads, unit]`, so that a rank has the same heads of each.
    Fused { dim: usize, parts: usize, unit: usize },
    /// The bias of a projection that is split by its inputs. Its op may read it as a pending sum, to add it once.
    RowBias,
    /// Not split: a norm's weights, or a table of positions.
    Whole,
}

/// What recipes need to know about a graph, recorded while it is built.
#[derive(Clone, Debug, Default)]
pub(crate) struct Roles {
    pub(crate) parameters: Vec<(ValueId, Role)>,
    /// The values that data parallelism splits by dim 0: the results of the heavy ops, the caches and the losses.
    pub(crate) batched: Vec<ValueId>,
}

impl Roles {
    pub(crate) fn pins(&self, graph: &Graph, recipe: Recipe, mesh: &Mesh) -> Result<Vec<Pin>> {
        let dp = (recipe != Recipe::Tp).then(|| recipe.axis(mesh, "dp")).transpose()?;
        let tp = matches!(recipe, Recipe::Tp | Recipe::FsdpTp).then(|| recipe.axis(mesh, "tp")).transpose()?;
        let mut pins = Vec::new();
        for &(value, role) in &self.parameters {
            // How the weight is held, and how it is read, along each axis.
            let mut along = Vec::new();
            if let Some(dp) = dp {
                let whole = Demand::Held(dp, Placement::Replicate);
                let held = if recipe == Recipe::Ddp { whole } else { Demand::Chunked(dp, 0) };
                along.push((held, Some(Demand::Read(dp, Placement::Replicate))));
            }
            let as_stored = |axis, placement| {
                (Demand::Held(axis, placement), (role != Role::RowBias).then_some(Demand::Read(axis, placement)))
            };
            let mut exact = None;
            match (tp, role) {
                (None, _) => {}
                (Some(tp), Role::Split(dim)) => along.push(as_stored(tp, Placement::Split(dim))),
                (Some(tp), Role::RowBias | Role::Whole) => along.push(as_stored(tp, Placement::Replicate)),
                (Some(tp), Role::Fused { dim, parts, unit }) => {
                    exact = Some(fused_layout(graph.ty(value), Split::on_factor(dim, tp, parts, unit), dp)?);
                    // With its input whole, the projection has no cheaper way than to read the weight as it is held.
                    for (user, _) in graph.users(value).filter(|&(_, operand)| operand == 1) {
                        pins.push(Pin::read_by(user, graph.node(user).operands()[0], tp, Placement::Replicate));
                    }
                }
            }
            // Left free, an axis that the recipe does not name would turn it into another recipe.
            let others = mesh.axes().filter(|&axis| axis.size() > 1 && ![dp, tp].contains(&Some(axis)));
            along.extend(others.map(|axis| as_stored(axis, Placement::Replicate)));
            pins.extend(exact.clone().map(|layout| Pin::new(value, Demand::Layout(layout))));
            for (held, read) in along {
                let demands = exact.is_none().then_some(held).into_iter().chain(read);
                pins.extend(demands.map(|demand| Pin::new(value, demand)));
            }
        }
        if let Some(dp) = dp {
            pins.extend(self.batched.iter().map(|&value| Pin::new(value, Demand::Held(dp, Placement::Split(0)))));
        }
        Ok(pins)
    }
}

/// A placement means a dim's leading factor, so a split of the heads inside a fused dim takes a whole layout.
fn fused_layout(ty: &TensorType, heads: Split, chunks: Option<Axis>) -> Result<Layout> {
    let several = ty.sizes()[heads.dim].bound() > heads.outer * heads.unit;
    // A bias has no other dim, so its chunks lie within a rank's heads of each part.
    let chunks = chunks.map(|axis| Split::on_factor(0, axis, if heads.dim == 0 { heads.outer } else { 1 }, 1));
    Ok(Layout::new(ty, several.then_some(heads).into_iter().chain(chunks))?)
}
