//! Distributed tensors whose ops run at once, with no graph and no search, as DTensor's do.
//!
//! Each op takes the strategy that its operands reach most cheaply, from the same rules and costs as the search. That
//! is greedy: it cannot see that a later op will undo the choice, which is why a plan is never slower.
//!
//! ```
//! use shardwright_exec::eager::World;
//! use shardwright_ir::Tensor;
//!
//! let world = World::new("tp=2".parse()?)?;
//! let x = world.distribute(&Tensor::from_f32(&[1, 4], &[1.0, 2.0, 3.0, 4.0])?, "[Shard(1)]")?;
//! let w = world.distribute(&Tensor::from_f32(&[4, 1], &[1.0; 4])?, "(tp, None)")?;
//!
//! let y = world.apply(&[&x, &w], |b, v| b.matmul(v[0], v[1]))?;
//! assert_eq!(y.to_string(), "f32[1, 1] (None, None) sum(tp)");
//! assert_eq!(y.local()[1].to_f32(), [7.0]);
//! assert_eq!(y.full_tensor()?.to_f32(), [10.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod greedy;
mod ranks;

use std::fmt;
use std::sync::{Arc, Mutex};

use shardwright_comm::Cluster;
use shardwright_ir::{self as ir, Builder, Graph, Layout, Mesh, Phase, Route, Step, Tensor, TensorType, ValueId};
use shardwright_rules::Rules;

pub use self::greedy::{Strategies, StrategyCost};
use crate::Error;
use crate::copy::Transfer;
use crate::team::MAX_THREADS;

/// The most axes above size 1, as in a search: strategies and routes multiply with each.
const MAX_AXES: usize = 4;

#[derive(Debug)]
struct Inner {
    mesh: Mesh,
    cluster: Cluster,
    rules: Mutex<Rules>,
}

/// The ranks of a mesh, driven from one thread. Clones are the same world.
#[derive(Clone, Debug)]
pub struct World(Arc<Inner>);

/// A tensor with a shard on each rank of a [`World`]. It prints as its type and layout.
#[derive(Clone, Debug)]
pub struct DistributedTensor {
    world: World,
    ty: TensorType,
    layout: Layout,
    shards: Arc<[Tensor]>,
}

impl World {
    /// CPU ranks on this mesh.
    pub fn new(mesh: Mesh) -> Result<Self, Error> {
        let cluster = Cluster::cpu(mesh.ranks(), u64::MAX)?;
        Self::priced_for(mesh, cluster)
    }

    /// As [`new`](Self::new), but choosing as it would on `cluster`. The ranks are still threads of this process.
    pub fn priced_for(mesh: Mesh, cluster: Cluster) -> Result<Self, Error> {
        shardwright_comm::Pricer::new(&cluster, &mesh, &[])?;
        if mesh.ranks() > MAX_THREADS || mesh.axes().filter(|axis| axis.size() > 1).count() > MAX_AXES {
            return Err(bad(format!("the mesh {mesh} is past the limit of {MAX_THREADS} ranks or of {MAX_AXES} axes")));
        }
        Ok(Self(Arc::new(Inner { mesh, cluster, rules: Mutex::default() })))
    }

    /// The mesh.
    pub fn mesh(&self) -> &Mesh {
        &self.0.mesh
    }

    /// Splits a whole tensor. The layout is in either form that [`Layout::parse`] reads.
    pub fn distribute(&self, tensor: &Tensor, layout: &str) -> Result<DistributedTensor, Error> {
        let (ty, mesh) = (TensorType::new(tensor.dtype(), tensor.shape().iter().copied())?, self.mesh());
        let wanted = self.parse(layout, &ty)?;
        let layout = wanted.resolved();
        let slice = |rank| {
            let shard = layout.shard(&ty, mesh, rank);
            let mut local = Tensor::zeros(ty.dtype(), &shard.shape())?;
            let whole = Layout::replicated().shard(&ty, mesh, rank);
            Transfer::new(&ty, &whole, &shard).copy(&[], tensor.bytes(), local.bytes_mut());
            Ok(local)
        };
        let shards = (0..mesh.ranks()).map(slice).collect::<Result<_, Error>>()?;
        DistributedTensor { world: self.clone(), ty, layout, shards }.converted(&wanted)
    }

    /// Takes each rank's shard of a tensor of this whole shape. Ranks that the layout gives the same elements must
    /// hold the same values.
    pub fn from_local(&self, shards: Vec<Tensor>, shape: &[usize], layout: &str) -> Result<DistributedTensor, Error> {
        let mesh = self.mesh();
        if shards.len() != mesh.ranks() {
            return Err(bad(format!("there are {} shards for the {} ranks of {mesh}", shards.len(), mesh.ranks())));
        }
        let ty = TensorType::new(shards[0].dtype(), shape.iter().copied())?;
        let layout = self.parse(layout, &ty)?;
        for (rank, local) in shards.iter().enumerate() {
            let (dtype, wanted) = (ty.dtype(), layout.shard(&ty, mesh, rank).shape());
            if (local.dtype(), local.shape()) != (dtype, &wanted[..]) {
                let given = format!("{}{:?}", local.dtype(), local.shape());
                return Err(bad(format!("rank {rank}'s shard is {given}, but the layout gives it {dtype}{wanted:?}")));
            }
            let unused = mesh.axes().filter(|&axis| !layout.is_split_on(axis) && !layout.is_pending_on(axis));
            let halves = layout.splits().iter().filter_map(|split| split.axis.complement());
            let copies = unused.chain(halves.filter(|&half| !layout.is_split_on(half)));
            let first = copies.fold(rank, |rank, axis| mesh.moved(rank, axis, 0));
            if shards[first] != *local {
                return Err(bad(format!("ranks {first} and {rank} hold the same elements, but with different values")));
            }
        }
        Ok(DistributedTensor { world: self.clone(), ty, layout, shards: shards.into() })
    }

    /// Runs the ops that `ops` adds to a builder, given a value for each operand, and returns the value that it does.
    pub fn apply(
        &self,
        operands: &[&DistributedTensor],
        ops: impl FnOnce(&mut Builder, &[ValueId]) -> Result<ValueId, ir::Error>,
    ) -> Result<DistributedTensor, Error> {
        let (graph, result) = self.graph(operands, ops)?;
        let mut values: Vec<DistributedTensor> = operands.iter().copied().cloned().collect();
        for value in graph.values().skip(operands.len()) {
            let given: Vec<_> = graph.node(value).operands().iter().map(|operand| &values[operand.index()]).collect();
            let layouts: Vec<_> = given.iter().map(|tensor| &tensor.layout).collect();
            let chosen = self.price(&graph, value, &layouts, &once())?.into_chosen();
            let converted = given.iter().zip(&chosen.routes).map(|(tensor, route)| tensor.along(route));
            let converted = converted.collect::<Result<Vec<_>, _>>()?;
            let (ty, layout) = (TensorType::new(graph.ty(value).dtype(), graph.ty(value).shape(&[]))?, chosen.result);
            let shards = ranks::compute(self.mesh(), graph.node(value).op(), &converted, &ty, &layout)?;
            values.push(DistributedTensor { world: self.clone(), ty, layout, shards: shards.into() });
        }
        Ok(values.swap_remove(result.index()))
    }

    /// The strategies of the one op that `op` adds, with what each would cost from the operands' layouts.
    pub fn strategies(
        &self,
        operands: &[&DistributedTensor],
        op: impl FnOnce(&mut Builder, &[ValueId]) -> Result<ValueId, ir::Error>,
    ) -> Result<Strategies, Error> {
        let (graph, value) = self.graph(operands, op)?;
        if graph.values().len() != operands.len() + 1 || value.index() != operands.len() {
            return Err(bad("strategies are listed for one op, so add exactly one and return its value".to_owned()));
        }
        let layout = |operand: &ValueId| &operands[operand.index()].layout;
        Ok(self.price(&graph, value, &graph.node(value).operands().iter().map(layout).collect::<Vec<_>>(), &once())?)
    }

    fn graph(
        &self,
        operands: &[&DistributedTensor],
        ops: impl FnOnce(&mut Builder, &[ValueId]) -> Result<ValueId, ir::Error>,
    ) -> Result<(Graph, ValueId), Error> {
        if let Some(stranger) = operands.iter().find(|tensor| tensor.world.mesh() != self.mesh()) {
            return Err(bad(format!("an operand lies on the mesh {}, not on {}", stranger.world.mesh(), self.mesh())));
        }
        let mut b = Builder::new();
        let input = |(index, tensor): (usize, &&DistributedTensor)| {
            b.input(&format!("operand {index}"), tensor.ty.dtype(), tensor.ty.shape(&[]))
        };
        let inputs = operands.iter().enumerate().map(input).collect::<Result<Vec<_>, _>>()?;
        let result = ops(&mut b, &inputs)?;
        b.output("result", result)?;
        let graph = b.finish()?;
        if !graph.sizes().is_empty() || graph.values().skip(inputs.len()).any(|v| graph.node(v).op().is_source()) {
            let error = ir::Error::new("eager ops can declare no input, parameter, state or run-time size");
            return Err(error.with_help("distribute the tensor, and pass it as an operand").into());
        }
        Ok((graph, result))
    }

    fn parse(&self, layout: &str, ty: &TensorType) -> Result<Layout, Error> {
        let layout = Layout::parse(layout, ty, self.mesh())?;
        if layout.suits(ty, self.mesh()) {
            Ok(layout)
        } else {
            Err(bad(format!("no reduction of {ty} can be pending")))
        }
    }
}

impl DistributedTensor {
    /// The type of the whole tensor.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// How it lies on the mesh.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Each rank's shard.
    pub fn local(&self) -> &[Tensor] {
        &self.shards
    }

    /// The same tensor in another layout, by the cheapest route.
    pub fn redistribute(&self, layout: &str) -> Result<Self, Error> {
        self.converted(&self.world.parse(layout, &self.ty)?)
    }

    /// The whole tensor, with any pending reduction done.
    pub fn full_tensor(&self) -> Result<Tensor, Error> {
        Ok(self.converted(&Layout::replicated())?.shards[0].clone())
    }

    fn converted(&self, layout: &Layout) -> Result<Self, Error> {
        self.along(&self.world.route(&self.ty, &self.layout, layout, &once())?)
    }

    fn along(&self, route: &Route) -> Result<Self, Error> {
        route.steps.iter().try_fold(self.clone(), |tensor, step: &Step| {
            Ok(Self { shards: ranks::convert(&tensor, step)?.into(), layout: step.to.clone(), ..tensor })
        })
    }
}

impl fmt::Display for DistributedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.ty, self.layout.text(&self.ty, self.world.mesh()))
    }
}

fn once() -> [Phase; 1] {
    [Phase::new("op", Vec::new(), 1)]
}

fn bad(cause: String) -> Error {
    ir::Error::new(cause).into()
}
