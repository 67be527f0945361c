//! What a plan does and costs, for people: the `summary`, the answers of `explain`, and the `page` that draws both.
//!
//! This crate is internal. Its items are promised only as `shardwright` exports them.

mod deployment;
mod explain;
mod framework;
mod page;
mod summary;

pub use deployment::{DeploymentReport, PrefillPool, Sizing, report as deployment_report};
pub use explain::{
    Alternative, Change, CollectiveCause, Comparison, Decision, Explanation, KindMemory, KindTime, ModuleCost,
    Obstacle, Why, against, explain, why,
};
pub use framework::{explain as framework_explanation, report as framework_report};
pub use page::{deployment_html, framework_html, html};
pub use summary::{AxisReport, Degrees, PhaseReport, Report, StageReport, TargetReport, TrainingReport, report};
