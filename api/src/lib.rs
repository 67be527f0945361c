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

mod calibrate;
mod clusters;
mod device;
mod explain;
mod export;
mod forward;
mod generate;
mod generator;
mod hints;
mod job;
mod machine;
mod options;
mod partition;
mod plan_file;
mod planned;
mod planning;
mod report;
mod run;
mod seeded;
mod target;
mod tensors;
mod torch;
mod train;
mod train_options;
mod verify;
mod workload;

pub use calibrate::calibrate;
pub use clusters::{open_cluster, save_cluster};
pub use device::Device;
pub use explain::{
    Alternative, Change, CollectiveCause, Comparison, Decision, Explanation, KindMemory, KindTime, ModuleCost,
    Obstacle, Why,
};
pub use export::Framework;
pub use generate::{Generated, Generation, Sequence, generate};
pub use generator::Generator;
pub use hints::{Hints, Style};
#[doc(hidden)]
pub use machine::cluster as this_machine;
pub use options::{Options, SearchProgress};
pub use partition::{LoadedRank, Partition, Partitioned, load_partition, partition};
pub use plan_file::PlanFile;
pub use planned::Planned;
pub use planning::{plan, plan_graph};
pub use report::{AxisReport, HintReport, PhaseReport, RecipeReport, Report, TargetReport, TrainingReport};
pub use run::{Ran, Runner, run};
pub use seeded::SeededWeights;
pub use shardwright_base::{Error, ErrorKind};
pub use shardwright_comm::{Cluster, format_bytes, format_seconds, parse_bytes};
pub use shardwright_exec::{Counters, Held, Hyperparameters, Job, Session, StepOutcome, Trainer, eager};
pub use shardwright_ir as ir;
#[cfg(unix)]
pub use shardwright_launch::{Backend, Launch, launch, relay};
pub use shardwright_models::{Dim, InputSpec, Model, Progress, Recipe};
pub use shardwright_passes::{Pass, Program};
pub use target::Target;
pub use tensors::{Tensors, load_tensors, save_tensors};
pub use train::{TrainEvent, TrainSettings, TrainStep, Trained, train};
pub use train_options::{TrainOptions, ZeroStage};
pub use verify::{Verified, verify};

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
