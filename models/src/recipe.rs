//! The usual hand-written plans, as pins. They follow from the role of each value, so they know no model family.

use std::str::FromStr;

use shardwright_base::ensure;
use shardwright_ir::{Axis, Demand, Graph, Mesh, Op, Pin, Placement, ValueId};

use crate::error::{Error, Result};

/// A plan that people write by hand, over mesh axes named `dp` and `tp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Recipe {
    /// Data parallelism: the batch is split along `dp`, and every rank holds all the weights.
    Ddp,
    /// As [`Ddp`](Self::Ddp), but the weights are held split along `dp`, and gathered for each use.
    Fsdp,
    /// Megatron's tensor parallelism along `tp`: column-parallel projections, then row-parallel ones.
    Tp,
    /// [`Fsdp`](Self::Fsdp) along `dp` and [`Tp`](Self::Tp) along `tp`.
    #[strum(to_string = "fsdp+tp")]
    FsdpTp,
}

impl Recipe {
    /// Every recipe.
    pub const ALL: &'static [Self] = <Self as strum::VariantArray>::VARIANTS;

    fn axis(self, mesh: &Mesh, name: &str) -> Result<Axis> {
        mesh.axis(name).map_err(|_| {
            let example =
                if self == Self::FsdpTp { "dp=2,tp=2".to_owned() } else { format!("{name}={}", mesh.ranks()) };
            Error::bad(format!("the recipe {self} needs a mesh axis named `{name}`, but the mesh is {mesh}"))
                .help(format!("use a mesh such as {example}"))
        })
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(shardwright_ir::names::parse("recipe", text)?)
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
    /// It has no dim to split, even to store it.
    Scalar,
}

/// What recipes need to know about a graph, recorded while it is built.
#[derive(Clone, Debug, Default)]
pub(crate) struct Roles {
    pub(crate) parameters: Vec<(ValueId, Role)>,
    /// The values that data parallelism splits by dim 0: the results of the heavy ops, the caches and the losses.
    pub(crate) batched: Vec<ValueId>,
    /// The inputs whose dim 0 is the batch, and those whose dim 1 is the sequence.
    pub(crate) batch_inputs: Vec<ValueId>,
    pub(crate) sequence_inputs: Vec<ValueId>,
    /// Whether nothing is known of how its layers pair up, which tensor parallelism needs.
    is_plain: bool,
}

impl Roles {
    /// The roles in any graph, given the inputs whose dim 0 is the batch. The batch is followed from op to op by their
    /// factors, and is split in the result of every op that reads a weight.
    pub(crate) fn of_plain(graph: &Graph, inputs: &[ValueId]) -> Self {
        let mut batch_dims: Vec<Option<usize>> = vec![None; graph.values().len()];
        inputs.iter().for_each(|input| batch_dims[input.index()] = Some(0));
        let mut batched = Vec::new();
        for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
            let (operands, signature) = (graph.node(value).operands(), graph.shared_signature(value));
            let follow = |(index, operand): (usize, &ValueId)| {
                let factor = signature.dim(index, batch_dims[operand.index()]?).first()?;
                let leads = |&dim: &usize| signature.dim(operands.len(), dim).first() == Some(factor);
                let is_free = signature.factors()[*factor].role == shardwright_ir::Role::Free;
                (0..graph.ty(value).dims()).find(leads).filter(|_| is_free)
            };
            let dim = operands.iter().enumerate().find_map(follow);
            batch_dims[value.index()] = dim;
            let reads_weight = operands.iter().any(|&operand| *graph.node(operand).op() == Op::Parameter);
            batched.extend((dim == Some(0) && reads_weight).then_some(value));
        }
        if batched.is_empty() {
            batched = inputs.to_vec();
        }
        let role = |weight| (weight, if graph.ty(weight).elements() <= 1 { Role::Scalar } else { Role::Whole });
        let parameters = graph.parameters().map(role).collect();
        Self { parameters, batched, batch_inputs: inputs.to_vec(), sequence_inputs: Vec::new(), is_plain: true }
    }

    pub(crate) fn pins(&self, recipe: Recipe, mesh: &Mesh) -> Result<Vec<Pin>> {
        ensure!(
            !self.is_plain || matches!(recipe, Recipe::Ddp | Recipe::Fsdp),
            "the recipe {recipe} needs to know a model's projections, and is only for the built-in language models";
            "use ddp or fsdp, name the layers with --style, or drop --recipe and let the search find the splits"
        );
        ensure!(
            !self.batched.is_empty(),
            "the recipe {recipe} splits the batch, and no input of this model starts with a dynamic batch dim";
            "drop --recipe, or export the model with a dynamic batch"
        );
        let mut pins = Vec::new();
        if recipe != Recipe::Tp {
            let dp = recipe.axis(mesh, "dp")?;
            for &(value, role) in &self.parameters {
                // Plain chunks cannot lie within a split of the heads, and a fused bias has no other dim.
                let is_fused = recipe == Recipe::FsdpTp && matches!(role, Role::Fused { dim: 0, .. });
                let whole = recipe == Recipe::Ddp || is_fused || role == Role::Scalar;
                let held = if whole { Demand::Held(dp, Placement::Replicate) } else { Demand::Chunked(dp, 0) };
                pins.push(Pin::new(value, held));
                pins.push(Pin::new(value, Demand::Read(dp, Placement::Replicate)));
            }
            pins.extend(self.batched.iter().map(|&value| Pin::new(value, Demand::Held(dp, Placement::Split(0)))));
        }
        if matches!(recipe, Recipe::Tp | Recipe::FsdpTp) {
            let tp = recipe.axis(mesh, "tp")?;
            for &(value, role) in &self.parameters {
                let placement = match role {
                    Role::Split(dim) => Placement::Split(dim),
                    Role::Fused { dim, parts, unit } => Placement::Strided { dim, parts, unit },
                    Role::RowBias | Role::Whole | Role::Scalar => Placement::Replicate,
                };
                pins.push(Pin::new(value, Demand::Held(tp, placement)));
                if role != Role::RowBias {
                    pins.push(Pin::new(value, Demand::Read(tp, placement)));
                }
            }
        }
        // Left free, an axis that the recipe does not name would turn it into another recipe.
        let named = |axis: Axis| match mesh.name(axis).as_str() {
            "dp" => recipe != Recipe::Tp,
            "tp" => matches!(recipe, Recipe::Tp | Recipe::FsdpTp),
            _ => false,
        };
        for axis in mesh.axes().filter(|&axis| axis.size() > 1 && !named(axis)) {
            for &(value, role) in &self.parameters {
                pins.push(Pin::new(value, Demand::Held(axis, Placement::Replicate)));
                pins.extend((role != Role::RowBias).then(|| Pin::new(value, Demand::Read(axis, Placement::Replicate))));
            }
        }
        Ok(pins)
    }
}
