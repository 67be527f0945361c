//! `shardwright calibrate`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};
use shardwright::{
    AnyPlan, Cluster, Corrected, Device, correct_by_nccl_tests, correct_by_step, open_cluster, save_cluster,
};

use crate::planning::{positive, seconds};
use crate::{Failure, log, progress};

#[derive(Args)]
pub(crate) struct Calibrate {
    /// Save the file here, rather than print it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The number of ranks to measure with [default: one a core or GPU]
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with_all = ["nccl_tests", "plan"])]
    ranks: Option<usize>,
    /// The kind of device
    #[arg(long, value_name = "cpu|cuda", default_value = "cpu", conflicts_with_all = ["nccl_tests", "plan"])]
    device: Device,
    /// In place of measuring, correct the links and the network by what nccl-tests printed
    #[arg(long, value_name = "FILE", num_args = 1..)]
    nccl_tests: Vec<PathBuf>,
    /// The preset or the cluster file that nccl-tests ran on, unless there is a --plan
    #[arg(long, value_name = "CLUSTER", requires = "nccl_tests", conflicts_with = "plan")]
    cluster: Option<String>,
    /// In place of measuring, correct this saved plan's cluster by the plan's measured step
    #[arg(long, value_name = "FILE", requires = "step_seconds")]
    plan: Option<PathBuf>,
    /// That step
    #[arg(long, value_name = "SECONDS", value_parser = seconds, requires = "plan", allow_negative_numbers = true)]
    step_seconds: Option<Duration>,
    /// Where the plan's model is now, if it has moved
    #[arg(long, requires = "plan")]
    model: Option<String>,
}

impl Calibrate {
    /// The JSON and the text.
    pub(crate) fn run(&self) -> Result<(Value, String), Failure> {
        let real = |path: &PathBuf| path.canonicalize().ok();
        let mut inputs = self.nccl_tests.iter().chain(&self.plan).filter_map(real);
        if self.output.as_ref().and_then(real).is_some_and(|output| inputs.any(|input| input == output)) {
            return Err(Failure::bad_input("-o would overwrite a file that is read\n  help: name a new file"));
        }
        let cluster = if self.plan.is_none() && self.nccl_tests.is_empty() {
            log("measuring this machine; keep it idle for a few seconds");
            shardwright::calibrate(self.ranks, self.device)?
        } else {
            self.corrected()?
        };
        if let Some(path) = &self.output {
            save_cluster(&cluster, path)?;
            log(&format!("wrote {0}; plan with --cluster {0}", path.display()));
        }
        Ok((json!({ "cluster": cluster.to_toml() }), cluster.to_toml().trim_end().to_owned()))
    }

    /// The collectives come first, so that the step corrects only what they leave.
    fn corrected(&self) -> Result<Cluster, Failure> {
        let open = |path: &PathBuf| AnyPlan::open(path, self.model.as_deref(), progress::downloads());
        let plan = self.plan.as_ref().map(open).transpose()?;
        let mut cluster = match (&plan, &self.cluster) {
            (Some(plan), _) => plan.cluster().clone(),
            (None, Some(spec)) => open_cluster(spec)?,
            (None, None) => {
                return Err(Failure::bad_input(
                    "--nccl-tests needs a cluster to correct\n  help: add one such as --cluster h100:64",
                ));
            }
        };
        let told = |Corrected { cluster, notes }| {
            notes.iter().for_each(|note| log(note));
            cluster
        };
        if !self.nccl_tests.is_empty() {
            cluster = told(correct_by_nccl_tests(&cluster, &self.nccl_tests)?);
        }
        if let Some((plan, step)) = plan.zip(self.step_seconds) {
            cluster = told(correct_by_step(&cluster, &plan, step.as_secs_f64())?);
        }
        Ok(cluster)
    }
}
