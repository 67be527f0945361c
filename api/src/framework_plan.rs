//! Plans for Megatron and torchtitan.

use std::path::Path;

use shardwright_base::ensure;
use shardwright_base::files::write_whole;
use shardwright_store::framework_plan::{FORMAT, File};
use shardwright_store::header::read_plan_text;

use crate::plan_file::model_of_a_plan;
use crate::{Error, Explanation, Framework, Model, Options, Progress, Report};

/// A setup of Megatron or torchtitan that fits its budget. Those run their own code, so it has no graph and no program.
#[derive(Clone, Debug)]
pub struct FrameworkPlan(pub(crate) shardwright_planner::FrameworkPlan);

/// Finds the fastest way for `options.target` to train a language model, which must be [`Megatron`](crate::Target::Megatron) or
/// [`Torchtitan`](crate::Target::Torchtitan). It searches the stages too, and reads no weights.
///
/// ```
/// use shardwright::{Cluster, Framework, Model, Options, Progress, Target, TrainOptions};
///
/// let mut options = Options::default();
/// options.cluster = Some(Cluster::preset("h100:64")?);
/// options.target = Target::Megatron;
/// options.train = Some(TrainOptions::default());
/// options.batch = Some(128);
///
/// let plan = shardwright::plan_for_framework(&Model::open("llama-3.1-70b", Progress::default())?, &options)?;
/// assert!(plan.export(Framework::Megatron)?.contains("--global-batch-size 128"));
/// # Ok::<(), shardwright::Error>(())
/// ```
pub fn plan_for_framework(model: &Model, options: &Options) -> Result<FrameworkPlan, Error> {
    ensure!(options.plan.is_none(), "--target {} conflicts with --plan", options.target; "drop one of them");
    let campaign = options.campaign(options.train.is_some())?;
    let plan = shardwright_planner::plan_for_framework(model, &options.request()?)?;
    Ok(FrameworkPlan(shardwright_planner::FrameworkPlan { campaign, ..plan }))
}

impl FrameworkPlan {
    /// Loads a saved plan for the model that it names, or for `model` if that has moved.
    pub fn open(path: &Path, model: Option<&str>, progress: Progress) -> Result<Self, Error> {
        let file = FORMAT.parse(&read_plan_text(path)?).map_err(|error| error.within(path.display()))?;
        Self::load(&file, model, progress)
    }

    pub(crate) fn load(file: &File, model: Option<&str>, progress: Progress) -> Result<Self, Error> {
        file.for_model(&model_of_a_plan(file.model(), file.description(), model, progress)?).map(Self)
    }

    /// Writes its file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        write_whole(path, &File::new(&self.0).to_json())
    }

    /// The plan in figures.
    pub fn report(&self) -> Report {
        shardwright_report::framework_report(&self.0)
    }

    /// Breaks its time and its memory down by kind.
    pub fn explain(&self) -> Explanation {
        shardwright_report::framework_explanation(&self.0)
    }

    /// The plan as one self-contained HTML page.
    pub fn html(&self) -> String {
        shardwright_report::framework_html(&self.0)
    }

    /// Megatron's flags, or a torchtitan recipe. It fails unless `to` is the plan's own target.
    pub fn export(&self, to: Framework) -> Result<String, Error> {
        self.0.export(to)
    }
}
