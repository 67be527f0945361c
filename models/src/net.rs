//! The layers that model families are made of. They choose each weight's type, and record its role.

use shardwright_base::ensure;
use shardwright_ir::{Binary, Builder, DType, Op, Size, ValueId, Weights};

use crate::error::Result;
use crate::recipe::{Role, Roles};
use crate::sequence::Task;
use crate::storage::Storage;
use crate::{Checkpoint, Decoder, tuning};

const HEAD: &str = "lm_head.weight";

/// Decides the type that each weight is held in.
#[derive(Clone, Copy)]
pub(crate) struct Types<'a> {
    pub(crate) checkpoint: Option<&'a Checkpoint>,
    /// The stored type according to the config.
    pub(crate) declared: DType,
    pub(crate) task: Task<'a>,
    pub(crate) storage: &'a Storage,
}

impl Types<'_> {
    fn held(&self, name: &str) -> DType {
        let compute = self.task.dtype();
        // An update is smaller than the gaps between the numbers of a narrower type.
        if matches!(self.task, Task::Train { .. }) {
            return compute;
        }
        // A weight that the checkpoint lacks is reported once the graph is whole, together with all other mismatches.
        let stored = self.checkpoint.and_then(|checkpoint| checkpoint.describe(name).ok()).map(|(dtype, _)| dtype);
        let stored = stored.filter(|dtype| dtype.is_float()).unwrap_or(self.declared);
        // Nor is it held in the other 16-bit type, which cuBLAS would not multiply with.
        if stored.bytes() >= compute.bytes() { compute } else { stored }
    }
}

/// How tensor parallelism splits a linear layer.
#[derive(Clone, Copy)]
pub(crate) enum Projection {
    /// By its outputs: a projection into heads, the MLP or the vocabulary.
    Column,
    /// By its inputs: a projection back to the hidden size.
    Row,
    /// Not at all: a projection into a latent that all heads read.
    Whole,
    /// By the heads, each `unit` wide, inside each of the `parts` that its outputs join.
    Fused { parts: usize, unit: usize },
}

impl Projection {
    /// The roles of the weight, whose outputs are this one of its two dims, and of the bias.
    fn roles(self, outputs: usize) -> [Role; 2] {
        match self {
            Self::Column => [Role::Split(outputs), Role::Split(0)],
            Self::Whole => [Role::Whole; 2],
            Self::Row => [Role::Split(1 - outputs), Role::RowBias],
            Self::Fused { parts, unit } => [outputs, 0].map(|dim| Role::Fused { dim, parts, unit }),
        }
    }
}

/// The embedding of tokens.
#[derive(Clone, Copy)]
pub(crate) struct TokenTable {
    pub(crate) weight: ValueId,
    vocabulary: usize,
    is_head: bool,
}

/// A [`Builder`] inside one module of a network.
pub(crate) struct Net<'a> {
    pub(crate) b: &'a mut Builder,
    /// The module's path, with a closing dot.
    prefix: String,
    types: Types<'a>,
    roles: &'a mut Roles,
}

impl Net<'_> {
    /// Builds a whole graph, and checks any checkpoint against it.
    pub(crate) fn build(types: Types<'_>, body: impl FnOnce(&mut Net<'_>) -> Result<()>) -> Result<Decoder> {
        let (mut builder, mut roles) = (Builder::new(), Roles::default());
        body(&mut Net { b: &mut builder, prefix: String::new(), types, roles: &mut roles })?;
        let graph = builder.finish()?;
        if let Some(checkpoint) = types.checkpoint {
            // A tied table may be stored twice.
            checkpoint.check(&graph, |name| name == HEAD)?;
        }
        roles.batch_inputs = graph.values().filter(|&value| *graph.node(value).op() == Op::Input).collect();
        roles.sequence_inputs =
            roles.batch_inputs.iter().copied().filter(|&input| graph.ty(input).dims() > 1).collect();
        Ok(Decoder { graph, roles })
    }

    pub(crate) fn module<T>(&mut self, name: &str, body: impl FnOnce(&mut Net<'_>) -> Result<T>) -> Result<T> {
        let prefix = format!("{}{name}.", self.prefix);
        self.b.module(name, |b| body(&mut Net { b, prefix, types: self.types, roles: self.roles }))
    }

    pub(crate) fn parameter(&mut self, name: &str, shape: &[usize], role: Role) -> Result<ValueId> {
        let dtype = self.types.held(&format!("{}{name}", self.prefix));
        self.parameter_in(name, dtype, shape, role)
    }

    /// A weight that is held in this type, whatever it is stored in.
    pub(crate) fn parameter_in(&mut self, name: &str, dtype: DType, shape: &[usize], role: Role) -> Result<ValueId> {
        let value = self.b.parameter(name, dtype, shape.iter().copied())?;
        self.roles.parameters.push((value, role));
        let Storage { tuning, assumptions, .. } = self.types.storage;
        // A part of a fused projection, such as `q.weight`, goes by the whole.
        let name_there =
            name.split_once('.').filter(|_| self.prefix.ends_with("_proj.")).map_or(name, |(_, whole)| whole);
        if self.trains() && tuning.is_frozen(self.prefix.trim_end_matches('.'), name_there, assumptions.lora_rank) {
            self.b.freeze(value);
        }
        Ok(value)
    }

    /// The weight of a projection, which may be quantised. Its inputs are its last dim, unless it `is_transposed`.
    pub(crate) fn matrix(&mut self, name: &str, shape: &[usize], role: Role, is_transposed: bool) -> Result<ValueId> {
        let weight = self.parameter(name, shape, role)?;
        let mut quantization = self.types.storage.of_module(self.prefix.trim_end_matches('.'), name, self.trains());
        if let Some(quantization) = quantization.as_mut().filter(|_| is_transposed) {
            quantization.block.reverse();
        }
        self.b.quantize(weight, quantization);
        Ok(weight)
    }

    fn trains(&self) -> bool {
        matches!(self.types.task, Task::Train { .. })
    }

    pub(crate) fn expert_imbalance(&self) -> f32 {
        self.types.storage.assumptions.expert_imbalance() as f32
    }

    pub(crate) fn in_type(&mut self, x: ValueId, dtype: DType) -> Result<ValueId> {
        Ok(if self.b.ty(x).dtype() == dtype { x } else { self.b.cast(x, dtype)? })
    }

    /// The `[vocabulary, hidden]` embedding, which may be the head's weight too.
    ///
    /// As in transformers, a tied table may be stored under either name, and two that differ stay apart.
    pub(crate) fn token_table(&mut self, name: &str, shape: [usize; 2], tied: bool) -> Result<TokenTable> {
        let (name, is_head) = match self.types.checkpoint.filter(|checkpoint| tied && checkpoint.has(HEAD)) {
            None => (name, tied),
            Some(checkpoint) if !checkpoint.has(name) => (HEAD, true),
            Some(checkpoint) => (name, checkpoint.equal(name, HEAD)?),
        };
        Ok(TokenTable { weight: self.parameter(name, &shape, Role::Split(0))?, vocabulary: shape[0], is_head })
    }

    /// The logits of hidden states.
    pub(crate) fn head(&mut self, table: TokenTable, x: ValueId) -> Result<ValueId> {
        if !table.is_head {
            return self.linear("lm_head", x, table.vocabulary, Projection::Column, false);
        }
        let y = self.b.module("lm_head", |b| b.linear(x, table.weight, None))?;
        Ok(self.batched(y))
    }

    /// PyTorch's `Linear`, whose weight is `[out, in]`.
    pub(crate) fn linear(
        &mut self,
        name: &str,
        x: ValueId,
        width: usize,
        how: Projection,
        bias: bool,
    ) -> Result<ValueId> {
        let project = |net: &mut Net<'_>, prefix: &str| {
            let [weight_role, bias_role] = how.roles(0);
            let weight = net.matrix(&format!("{prefix}weight"), &[width, net.width(x)], weight_role, false)?;
            let bias = bias.then(|| net.parameter(&format!("{prefix}bias"), &[width], bias_role)).transpose()?;
            let y = net.b.linear(x, weight, bias)?;
            Ok(net.batched(y))
        };
        // A name such as `qkv_proj.q` is that of a part of one module.
        let Some((fused, part)) = name.split_once('.') else {
            return self.with_adapter(name, x, how, |net| project(net, ""));
        };
        ensure!(
            self.adapter_rank(fused).is_none(),
            "LoRA on `{fused}`, which holds several projections, is not built in";
            "give the peft model and example inputs to `shardwright.plan` in Python"
        );
        if self.types.storage.keeps_modules_fused {
            return self.module(fused, |net| project(net, &format!("{part}.")));
        }
        self.module(name, |net| project(net, ""))
    }

    /// Transformers' `Conv1D`: a linear layer with a bias, whose weight is `[in, out]`.
    pub(crate) fn conv1d(&mut self, name: &str, x: ValueId, width: usize, how: Projection) -> Result<ValueId> {
        self.with_adapter(name, x, how, |net| {
            let [weight_role, bias_role] = how.roles(1);
            let weight = net.matrix("weight", &[net.width(x), width], weight_role, true)?;
            let bias = net.parameter("bias", &[width], bias_role)?;
            let y = net.b.add_matmul(bias, x, weight, 1.0, 1.0)?;
            Ok(net.batched(y))
        })
    }

    pub(crate) fn adapter_rank(&self, module: &str) -> Option<usize> {
        let Storage { tuning, assumptions, .. } = self.types.storage;
        tuning.rank_of(&format!("{}{module}", self.prefix), assumptions.lora_rank).filter(|_| self.trains())
    }

    /// A projection of `x` as a module. If it has an adapter, its modules are those of peft.
    fn with_adapter(
        &mut self,
        name: &str,
        x: ValueId,
        how: Projection,
        project: impl FnOnce(&mut Net<'_>) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let Some(rank) = self.adapter_rank(name) else { return self.module(name, project) };
        self.module(name, |net| {
            let y = net.module(tuning::BASE, project)?;
            let width_of_y = net.width(y);
            let [role, _] = how.roles(0);
            let [down_role, up_role] =
                if matches!(how, Projection::Row) { [role, Role::Whole] } else { [Role::Whole, role] };
            let mut through = |module: &str, x: ValueId, width: usize, role: Role| {
                net.module(module, |net| {
                    let weight = net.parameter("weight", &[width, net.width(x)], role)?;
                    let y = net.b.linear(x, weight, None)?;
                    Ok(net.batched(y))
                })
            };
            let narrow = through(tuning::DOWN, x, rank, down_role)?;
            let change = through(tuning::UP, narrow, width_of_y, up_role)?;
            Ok(net.b.binary(Binary::Add, y, change)?)
        })
    }

    pub(crate) fn layer_norm(&mut self, name: &str, x: ValueId, epsilon: f32) -> Result<ValueId> {
        self.module(name, |net| {
            let weight = net.parameter("weight", &[net.width(x)], Role::Whole)?;
            let bias = net.parameter("bias", &[net.width(x)], Role::Whole)?;
            Ok(net.b.layer_norm(x, weight, Some(bias), epsilon)?)
        })
    }

    /// PyTorch's `Dropout`. The module is empty unless it drops something in training.
    pub(crate) fn dropout(&mut self, name: &str, x: ValueId, rate: f32) -> Result<ValueId> {
        let drops = rate > 0.0 && self.trains();
        Ok(self.b.module(name, |b| if drops { b.dropout(x, rate) } else { Ok(x) })?)
    }

    /// If it `adds_one`, it multiplies by `1 + weight`.
    pub(crate) fn rms_norm(&mut self, name: &str, x: ValueId, epsilon: f32, adds_one: bool) -> Result<ValueId> {
        self.module(name, |net| {
            let weight = net.parameter("weight", &[net.width(x)], Role::Whole)?;
            Ok(if adds_one { net.b.rms_norm_plus_one(x, weight, epsilon) } else { net.b.rms_norm(x, weight, epsilon) }?)
        })
    }

    /// A cache for `length` tokens of such keys or values as `update`.
    pub(crate) fn cache(&mut self, name: &str, update: ValueId, length: Size) -> Result<ValueId> {
        let mut sizes = self.b.ty(update).sizes().to_vec();
        sizes[1] = length;
        let cache = self.b.state(name, self.types.task.dtype(), sizes)?;
        self.b.quantize(cache, self.types.storage.of_cache());
        Ok(self.batched(cache))
    }

    /// Records that data parallelism splits a value by its batch.
    pub(crate) fn batched(&mut self, value: ValueId) -> ValueId {
        self.roles.batched.push(value);
        value
    }

    pub(crate) fn width(&self, x: ValueId) -> usize {
        self.b.ty(x).sizes().last().map_or(1, |size| size.bound())
    }
}
