//! The layers that model families are made of. They choose each weight's type, and record its role.

use shardwright_ir::{Builder, DType, Graph, Size, ValueId, Weights};

use crate::Checkpoint;
use crate::error::Result;
use crate::recipe::{Role, Roles};
use crate::sequence::Task;

/// Decides the type that each weight is held in.
#[derive(Clone, Copy)]
pub(crate) struct Types<'a> {
    pub(crate) checkpoint: Option<&'a Checkpoint>,
    /// The stored type according to the config.
    pub(crate) declared: DType,
    pub(crate) task: Task<'a>,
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
        if stored.bytes() > compute.bytes() { compute } else { stored }
    }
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
    /// Builds a whole graph.
    pub(crate) fn build(types: Types<'_>, body: impl FnOnce(&mut Net<'_>) -> Result<()>) -> Result<(Graph, Roles)> {
        let (mut builder, mut roles) = (Builder::new(), Roles::default());
        body(&mut Net { b: &mut builder, prefix: String::new(), types, roles: &mut roles })?;
        Ok((builder.finish()?, roles))
    }

    pub(crate) fn module<T>(&mut self, name: &str, body: impl FnOnce(&mut Net<'_>) -> Result<T>) -> Result<T> {
        let prefix = format!("{}{name}.", self.prefix);
        self.b.module(name, |b| body(&mut Net { b, prefix, types: self.types, roles: self.roles }))
    }

    pub(crate) fn parameter(&mut self, name: &str, shape: &[usize], role: Role) -> Result<ValueId> {
        let dtype = self.types.held(&format!("{}{name}", self.prefix));
        let value = self.b.parameter(name, dtype, shape.iter().copied())?;
        self.roles.parameters.push((value, role));
        Ok(value)
    }

    /// PyTorch's `Linear`, as a module of its own. `role` is its weight's.
    pub(crate) fn linear(&mut self, name: &str, x: ValueId, width: usize, role: Role, bias: bool) -> Result<ValueId> {
        self.module(name, |net| {
            let weight = net.parameter("weight", &[width, net.width(x)], role)?;
            let bias_role = if role == Role::Row { Role::RowBias } else { role };
            let bias = bias.then(|| net.parameter("bias", &[width], bias_role)).transpose()?;
            net.project(x, weight, bias)
        })
    }

    /// A linear layer whose weight already exists.
    pub(crate) fn project(&mut self, x: ValueId, weight: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
        let y = self.b.linear(x, weight, bias)?;
        Ok(self.batched(y))
    }

    pub(crate) fn rms_norm(&mut self, name: &str, x: ValueId, epsilon: f32) -> Result<ValueId> {
        self.module(name, |net| {
            let weight = net.parameter("weight", &[net.width(x)], Role::Whole)?;
            Ok(net.b.rms_norm(x, weight, epsilon)?)
        })
    }

    /// Writes new keys or values to a cache of `context` tokens, and gives the cache.
    pub(crate) fn cached(&mut self, name: &str, update: ValueId, positions: ValueId, context: Size) -> Result<ValueId> {
        let mut sizes = self.b.ty(update).sizes().to_vec();
        sizes[1] = context;
        let cache = self.b.state(name, self.types.task.dtype(), sizes)?;
        self.batched(cache);
        Ok(self.b.cache_write(cache, update, positions)?)
    }

    /// Records that data parallelism splits a value by its batch.
    pub(crate) fn batched(&mut self, value: ValueId) -> ValueId {
        self.roles.batched.push(value);
        value
    }

    fn width(&self, x: ValueId) -> usize {
        self.b.ty(x).sizes().last().map_or(1, |size| size.bound())
    }
}
