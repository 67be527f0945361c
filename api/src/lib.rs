//! Plans how to split a model across devices, says how close to optimal that is, and runs the plan.
//!
//! ```
//! use shardwright::{Cluster, Model, Options, Progress};
//!
//! let model = Model::open("llama-3.1-70b", Progress::default())?;
//! let mut options = Options::default();
//! options.cluster = Some(Cluster::preset("h100:8")?);
//!
//! let report = shardwright::plan(&model, &options)?.report()?;
//! assert_eq!(report.placements["model.layers.0.mlp.up_proj.weight"], ["S0"]);
//! assert_eq!(report.placements["model.layers.0.mlp.down_proj.weight"], ["S1"]);
//! assert!(report.objective <= 1.01 * report.lower_bound);
//! println!("{report}");
//! # Ok::<(), shardwright::Error>(())
//! ```
//!
//! [`plan_graph`] does the same for a graph of your own, made with [`ir::Builder`]; [`Planned::session`] runs it.

mod any_plan;
mod calibrate;
mod clusters;
mod damage;
mod deployment;
mod device;
mod framework_plan;
mod generate;
mod inputs;
mod job;
mod machine;
mod options;
mod partition;
mod plan;
mod plan_file;
mod planned;
mod run;
mod seeded;
mod train;
mod verify;

#[doc(hidden)]
pub use any_plan::AnyPlan;
pub use calibrate::calibrate;
#[doc(hidden)]
pub use calibrate::{Corrected, correct_by_nccl_tests, correct_by_step};
pub use clusters::{open_cluster, save_cluster};
pub use deployment::{Deployment, size};
pub use device::Device;
pub use framework_plan::{FrameworkPlan, plan_for_framework};
pub use generate::{Generated, Generation, Generator, Sequence, generate};
#[doc(hidden)]
pub use machine::cluster as this_machine;
#[doc(hidden)]
pub use machine::these_gpus;
pub use options::Options;
pub use partition::{LoadedRank, Partition, Partitioned, load_partition, partition};
pub use plan::{plan, plan_graph};
pub use plan_file::PlanFile;
pub use planned::Planned;
pub use run::{Ran, Runner, run};
pub use seeded::SeededWeights;
#[doc(hidden)]
pub use shardwright_base::{files::write_whole, units::parse_latency};
pub use shardwright_ir as ir;
#[cfg(unix)]
#[doc(inline)]
pub use shardwright_launch::{Backend, Launch, launch, relay};
pub use train::{TrainEvent, TrainSettings, TrainStep, Trained, train};
pub use verify::{Verified, verify};
#[doc(inline)]
pub use {
    shardwright_base::{Error, ErrorKind},
    shardwright_comm::{Cluster, format_bytes, format_seconds, parse_bytes},
    shardwright_exec::{Counters, Held, Hyperparameters, Job, Session, StepOutcome, Trainer, eager},
    shardwright_models::{Dim, InputSpec, Model, Progress, Recipe},
    shardwright_passes::{Pass, Program},
    shardwright_planner::{
        HintReport, Hints, PipelineDegree, RecipeReport, SearchProgress, SizeOptions, Style, inputs::Tensors,
    },
    shardwright_report::{
        Alternative, AxisReport, Change, CollectiveCause, Comparison, Decision, Degrees, DeploymentReport, Explanation,
        KindMemory, KindTime, ModuleCost, Obstacle, PhaseReport, PrefillPool, Report, Sizing, StageReport,
        TargetReport, TrainingReport, Why,
    },
    shardwright_search::{TrainOptions, ZeroStage},
    shardwright_store::{load_tensors, save_tensors},
    shardwright_targets::{Framework, Target},
};

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
