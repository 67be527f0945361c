//! Deployments for vLLM and SGLang.

use std::path::Path;

use shardwright_base::files::write_whole;
use shardwright_store::deployment::{FORMAT, File};
use shardwright_store::header::read_plan_text;

use crate::plan_file::model_of_a_plan;
use crate::{DeploymentReport, Error, Framework, Model, Progress, SizeOptions};

/// The servers that take a load: how many, how each is split, and the command that starts one.
#[derive(Clone, Debug)]
pub struct Deployment(shardwright_planner::Deployment);

/// Finds the fewest GPUs that serve a language model at a rate and a latency, or the most that a cluster can serve. It reads no
/// weights.
///
/// ```
/// use std::time::Duration;
///
/// use shardwright::{Cluster, Model, Progress, SizeOptions};
///
/// let mut options = SizeOptions::new(Cluster::preset("h100")?, 4000, 1000);
/// options.rate = Some(20.0);
/// options.tpot = Some(Duration::from_millis(30));
///
/// let report = shardwright::size(&Model::open("llama-3.1-70b", Progress::default())?, &options)?.report();
/// assert!(report.best.requests_per_second >= 20.0 && report.best.tpot_seconds <= 0.03);
/// assert!(report.command.contains("vllm serve"));
/// # Ok::<(), shardwright::Error>(())
/// ```
///
/// # Errors
/// [`NoFit`](crate::ErrorKind::NoFit) if nothing meets the limits. The error says which one binds, and the best that can be had.
pub fn size(model: &Model, options: &SizeOptions) -> Result<Deployment, Error> {
    shardwright_planner::Deployment::search(model, options).map(Deployment)
}

impl Deployment {
    /// Loads a saved deployment for the model that it names, or for `model` if that has moved.
    pub fn open(path: &Path, model: Option<&str>, progress: Progress) -> Result<Self, Error> {
        let file = FORMAT.parse(&read_plan_text(path)?).map_err(|error| error.within(path.display()))?;
        Self::load(&file, model, progress)
    }

    fn load(file: &File, model: Option<&str>, progress: Progress) -> Result<Self, Error> {
        file.for_model(&model_of_a_plan(file.model(), file.description(), model, progress)?).map(Self)
    }

    /// Writes its file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        write_whole(path, &self.to_json())
    }

    /// The deployment in figures.
    pub fn report(&self) -> DeploymentReport {
        shardwright_report::deployment_report(&self.0)
    }

    /// The deployment as one self-contained HTML page.
    pub fn html(&self) -> String {
        shardwright_report::deployment_html(&self.0)
    }

    /// The shell script that starts a server. It fails unless `to` is the deployment's own target.
    pub fn export(&self, to: Framework) -> Result<String, Error> {
        self.0.export(to)
    }
}

#[doc(hidden)]
impl Deployment {
    /// Whether a file says that it holds one.
    pub fn is_in(path: &Path) -> bool {
        read_plan_text(path).is_ok_and(|text| FORMAT.is_that_of(&text))
    }

    pub fn to_json(&self) -> String {
        File::new(&self.0).to_json()
    }

    pub fn from_json(text: &str) -> Result<Self, Error> {
        Self::load(&FORMAT.parse(text)?, None, Progress::default())
    }

    pub fn save_html(&self, path: &Path) -> Result<(), Error> {
        write_whole(path, &self.html())
    }
}
