//! The search for the fastest sharding plan within a memory budget. It never looks at an op's kind or a model's name.
//!
//! ```
//! use shardwright_comm::Cluster;
//! use shardwright_ir::{Builder, Collective, DType, Phase, Unary};
//! use shardwright_search::{Candidate, Limits, Search, meshes};
//!
//! let mut b = Builder::new();
//! let x = b.input("x", DType::Bf16, [16, 8192])?;
//! let up = b.parameter("up", DType::Bf16, [32768, 8192])?;
//! let down = b.parameter("down", DType::Bf16, [8192, 32768])?;
//! let hidden = b.linear(x, up, None)?;
//! let hidden = b.unary(Unary::Relu, hidden)?;
//! let y = b.linear(hidden, down, None)?;
//! b.output("y", y)?;
//! let graph = b.finish()?;
//!
//! let (cluster, phases) = (Cluster::preset("h100:8")?, [Phase::new("step", vec![], 1)]);
//! let candidates: Vec<Candidate> = meshes(&cluster).into_iter().map(Candidate::new).collect();
//! let found = Search::new(&graph, &cluster, &phases).best(&candidates, &Limits::default())?;
//!
//! // Column parallel and then row parallel, with one all-reduce; and the bound proves that nothing is faster.
//! assert_eq!(found.program.count(Collective::AllReduce), 1);
//! assert_eq!(found.lower_bound, found.objective);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod choice;
mod degrees;
mod experts;
mod jobs;
mod meshes;
mod outer;
mod parallelism;
mod preference;
mod recipes;
mod regularity;
mod request;
mod search;
mod spaces;
mod stages;
mod task;
mod training;

pub use meshes::meshes;
pub use request::{Candidate, Limits, SearchError};
pub use search::Search;
#[doc(inline)]
pub use shardwright_fit::Found;
#[doc(inline)]
pub use shardwright_solver::{Choice, Problem, ProblemError, Solution, SolveSettings, Unsolved};
#[doc(inline)]
pub use shardwright_space::ZeroPin;
pub use training::{TrainOptions, ZeroStage};
// What the planner and the targets build on. These are no promise to other crates.
#[doc(hidden)]
pub use {
    choice::{Chosen, Rounds, Scope, choose},
    degrees::{FixedDegrees, RoleMeshes, data_degree, inner_degrees, role_of},
    meshes::{MeshChoice, MeshFamily},
    parallelism::{AttentionSplit, ExpertSplit, Parallelism},
    recipes::PricedRecipe,
    search::LabelledInputs,
    shardwright_rules::{AxisRole, RoleSettings},
    shardwright_space::{ExtraBytes, Passage, Restriction},
    stages::{Arrangement, Pipelines, Searched, StageSettings, StagedOutcome, fastest_pipeline, matching_cuts},
};
