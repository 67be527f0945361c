//! From a request to a plan. It builds the graphs, turns recipes and hints into pins, hands those to the search, and says
//! what to do if there is no plan. It is given a cluster, and never looks at the machine that it runs on.
//!
//! `language`, `forward` and `graph` are the ways in. Each makes `round`s, which `rounds` has searched. `framework` is the way in for
//! Megatron and torchtitan, and `deployment` for vLLM and SGLang, which need no graph.
//!
//! This crate is internal. Its items are promised only as `shardwright` exports them.

mod advice;
mod degrees;
mod deployment;
mod dims;
mod experts;
pub mod fold;
mod forward;
mod framework;
mod graph;
mod hints;
pub mod inputs;
mod language;
mod meshes;
mod pins;
mod pipelines;
mod planned;
mod request;
mod round;
mod rounds;
mod stages;
mod targeted;
mod task;
mod workload;

pub use advice::memory_breakdown;
pub use deployment::{Deployment, SizeOptions};
pub use dims::Dims;
pub use forward::{check_forward, plan_beside, plan_forward};
pub use framework::{FrameworkPlan, plan_for_framework};
pub use graph::plan_graph;
pub use hints::{Hint, HintReport, Hints, Style};
pub use language::plan_language;
pub use planned::{FasterPipeline, Planned, RecipeReport, Roles, SearchResult};
pub use request::{Campaign, Effort, Request, SearchProgress, Sizes};
pub use stages::{PipelineDegree, StageRequest};
pub use task::Task;
pub use workload::{GenerationSizes, TrainingSizes, Workload};
