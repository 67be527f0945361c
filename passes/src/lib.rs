//! From a sharding plan to the program that every rank runs, with its check, its time and its memory.
//! This crate does not search.
//!
//! ```
//! use std::sync::Arc;
//! use shardwright_comm::Cluster;
//! use shardwright_ir::{Builder, Collective, DType, Layout, Mesh, Move, NodePlan, Plan, Reduction, Route, Step};
//! use shardwright_passes::Program;
//!
//! let mut b = Builder::new();
//! let x = b.input("x", DType::F32, [10])?;
//! let sum = b.reduce(Reduction::Sum, x, &[0], false)?;
//! b.output("sum", sum)?;
//! let graph = b.finish()?;
//!
//! // By hand: each rank sums its half, and an all-reduce finishes the sum.
//! let mesh: Mesh = "dp=2".parse()?;
//! let stay = |text, value| Layout::parse(text, graph.ty(value), &mesh).map(|layout| Route::new(layout, vec![]));
//! let mut finish = stay("P", sum)?;
//! finish.steps.push(Step::new(Move::Collective(Collective::AllReduce), mesh.axes().collect(), Layout::replicated()));
//! let nodes = [NodePlan::new(vec![], stay("R", x)?), NodePlan::new(vec![stay("S0", x)?], stay("P", sum)?)];
//! let plan = Plan::new(mesh.clone(), nodes.map(Arc::new).into(), vec![finish]);
//!
//! let program = Program::new(&graph, &plan, &Cluster::cpu(2, 1 << 30)?)?;
//! assert_eq!(program.count(Collective::AllReduce), 1);
//! # Ok::<(), shardwright_ir::Error>(())
//! ```

mod arena;
mod blocks;
mod check;
mod compile;
mod emit;
mod lower;
mod overlap;
mod price_kinds;
mod program;
mod ring_attention;
#[doc(hidden)]
pub mod stages;
mod text;
mod time;
mod train;

pub use arena::Memory;
pub use check::check;
pub use program::{Action, Buffer, Instruction, Part, Program, Source, Trained, TrainingStep, When};
pub use train::{Pass, Pipeline};
// What the search and the runtime must agree on with lowering. These are no promise to other crates.
#[doc(hidden)]
pub use {
    arena::padded,
    blocks::{Block, blocks},
    check::check_timetable,
    overlap::{FABRICS, GroupedCall, fabric_of},
    program::Lane,
    time::{OpCost, Overhead, kernel_on, node_cost},
    train::{BUCKET_BYTES, Flow, StepPricer, WeightCost, WeightRoutes, gradient_layout, is_bucketed},
};
