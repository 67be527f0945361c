//! Runs a sharded program on the CPUs or GPUs that it was made for. Ranks are threads of one process, or the processes of a [`Job`].
//! A [`Session`] runs inference, and a [`Trainer`] takes training steps.
//!
//! ```
//! use std::collections::BTreeMap;
//! use std::sync::Arc;
//! use shardwright_comm::Cluster;
//! use shardwright_exec::Session;
//! use shardwright_ir::{Builder, DType, Layout, Mesh, NodePlan, Plan, Route, Tensor, Unary};
//! use shardwright_passes::Program;
//!
//! let mut b = Builder::new();
//! let x = b.input("x", DType::F32, [3])?;
//! let y = b.unary(Unary::Relu, x)?;
//! b.batched_output("y", y)?;
//! let graph = b.finish()?;
//!
//! // One rank takes two elements, and the other the third.
//! let mesh: Mesh = "dp=2".parse()?;
//! let split = Route::new(Layout::parse("S0", graph.ty(x), &mesh)?, vec![]);
//! let nodes = [NodePlan::new(vec![], split.clone()), NodePlan::new(vec![split.clone()], split.clone())];
//! let plan = Plan::new(mesh, nodes.map(Arc::new).into(), vec![split]);
//! let program = Program::new(&graph, &plan, &Cluster::cpu(2, 1 << 30)?)?;
//!
//! let mut session = Session::new(&program, &BTreeMap::new())?;
//! let outputs = session.run(&[("x", &Tensor::from_f32(&[3], &[1.0, -2.0, 3.0])?)])?;
//! assert_eq!(outputs[0].to_f32(), [1.0, 0.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod assembly;
mod board;
mod communicator;
mod convert;
mod copy;
mod courier;
pub mod eager;
mod error;
mod gpu;
mod job;
mod likeliest;
mod load;
mod long_rope;
mod panics;
mod processes;
mod rank;
mod rewind;
mod session;
mod spawn;
mod team;
mod threads;
#[doc(hidden)]
pub mod together;
mod trainer;
mod wait;

pub use error::Error;
#[doc(hidden)]
pub use gpu::{Gpus, local_gpus};
pub use job::Job;
#[doc(hidden)]
pub use job::{HAS_MPI, HOW_TO_GET_MPI};
#[doc(hidden)]
pub use likeliest::Likeliest;
#[doc(hidden)]
pub use load::check_not_quantized;
pub use session::Session;
pub use trainer::{Counters, Held, Hyperparameters, StepOutcome, Trainer};
