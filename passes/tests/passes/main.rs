//! The checker, the arena, the simulator and the passes of training, on a small stack of MLPs.

mod arena;
mod checker;
mod simulator;
mod timetables;
mod training;

use shardwright_comm::Cluster;
use shardwright_ir::{
    Builder, DType, Demand, Error, Graph, Optimizer, Phase, Pin, Placement, Plan, Recompute, Reduction, Training, Unary,
};
use shardwright_passes::Program;
use shardwright_search::{Candidate, Limits, Search, ZeroPin};

const RANKS: usize = 4;
const LAYERS: usize = 3;
const ROWS: usize = 4096;
const WIDTH: usize = 1024;
const HIDDEN: usize = 4 * WIDTH;
const PARAMETERS: u64 = (LAYERS * 2 * WIDTH * HIDDEN) as u64;

/// Its one output is the sum of the last layer's result, which serves as a loss.
fn mlps() -> Result<Graph, Error> {
    let mut b = Builder::new();
    let mut x = b.input("x", DType::Bf16, [ROWS, WIDTH])?;
    for layer in 0..LAYERS {
        x = b.module(&format!("layers.{layer}"), |b| {
            let up = b.parameter("up", DType::Bf16, [HIDDEN, WIDTH])?;
            let hidden = b.linear(x, up, None)?;
            let hidden = b.unary(Unary::Silu, hidden)?;
            let down = b.parameter("down", DType::Bf16, [WIDTH, HIDDEN])?;
            b.linear(hidden, down, None)
        })?;
    }
    let wide = b.cast(x, DType::F32)?;
    let loss = b.reduce(Reduction::Sum, wide, &[0, 1], false)?;
    b.output("loss", loss)?;
    b.finish()
}

/// A plan whose layouts are all pinned, so that the search only fills in the routes between them.
struct Case {
    graph: Graph,
    cluster: Cluster,
    phases: [Phase; 1],
    plan: Plan,
}

impl Case {
    /// Inference with Megatron's split: `up` by rows, and `down` by columns.
    fn tensor_parallel() -> Self {
        let graph = mlps().unwrap();
        let mut candidate = Candidate::new(format!("tp={RANKS}").parse().unwrap());
        let axis = candidate.mesh.axis("tp").unwrap();
        for (place, weight) in graph.parameters().enumerate() {
            let split = Placement::Split(place % 2);
            candidate
                .pins
                .extend([Demand::Held(axis, split), Demand::Read(axis, split)].map(|one| Pin::new(weight, one)));
        }
        let phases = [Phase::new("run", Vec::new(), 1)];
        let cluster = cluster();
        let plan = Search::new(&graph, &cluster, &phases).best(&[candidate], &Limits::default()).unwrap().plan;
        Self { graph, cluster, phases, plan }
    }

    /// A training step in which each rank takes a part of the rows.
    fn data_parallel(zero: u8, recompute: Recompute, micro_batches: usize) -> Self {
        let graph = mlps().unwrap();
        let mut candidate = Candidate::new(format!("dp={RANKS}").parse().unwrap());
        let axis = candidate.mesh.axis("dp").unwrap();
        candidate.zero = Some(ZeroPin::new(zero, Some(axis)));
        for value in graph.values() {
            let node = graph.node(value);
            if graph.parameters().any(|weight| weight == value) {
                candidate.pins.push(Pin::new(value, Demand::Read(axis, Placement::Replicate)));
            } else if node.ty().dims() == 2 && !node.op().is_source() {
                candidate.pins.push(Pin::new(value, Demand::Held(axis, Placement::Split(0))));
            }
        }
        let phases = [Phase::new("micro-batch", Vec::new(), micro_batches)];
        let cluster = cluster();
        let training = Training::new(Optimizer::AdamW, micro_batches);
        let search = Search::training(&graph, &cluster, &phases, training, Some(recompute)).unwrap();
        let plan = search.best(&[candidate], &Limits::default()).unwrap().plan;
        drop(search);
        Self { graph, cluster, phases, plan }
    }

    /// Inference, and training at each ZeRO stage with each mode of recompute.
    fn all() -> Vec<Self> {
        let stages =
            (0..=3).flat_map(|zero| Recompute::ALL.iter().map(move |&mode| Self::data_parallel(zero, mode, 3)));
        stages.chain([Self::tensor_parallel()]).collect()
    }

    fn program(&self) -> Program {
        Program::new(&self.graph, &self.plan, &self.cluster).unwrap()
    }
}

fn cluster() -> Cluster {
    Cluster::preset(&format!("h100:{RANKS}")).unwrap()
}
