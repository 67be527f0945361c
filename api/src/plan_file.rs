//! Saved plans.

use std::path::Path;

use shardwright_models::{Model, Progress};
use shardwright_planner::Workload;
use shardwright_store as store;

use crate::{Error, Planned};

/// A saved plan. Set it as [`Options::plan`](crate::Options::plan) to use it.
#[derive(Clone, Debug)]
pub struct PlanFile(pub(crate) store::PlanFile);

impl PlanFile {
    /// Reads a plan file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if store::partition::is_at(path) {
            let cause = format!("{} is a partition, and not a plan file", path.display());
            return Err(Error::bad(cause).help("make one with `shardwright plan MODEL -o FILE`"));
        }
        store::PlanFile::open(path).map(Self)
    }

    /// Reads the text of a plan file, of this or any earlier version.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        store::PlanFile::from_json(text).map(Self)
    }

    /// The text of the file.
    pub fn to_json(&self) -> String {
        self.0.to_json()
    }

    /// Writes the file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        self.0.save(path)
    }

    /// Loads the plan for the model that it names, or for `model` if that has moved. It reads no weights.
    ///
    /// A plan for a graph of your own loads through [`plan_graph`](crate::plan_graph) instead.
    pub fn load(&self, model: Option<&str>, progress: Progress) -> Result<Planned, Error> {
        let file = &self.0;
        if file.workload()? == Workload::Graph {
            return Err(file.not_for_a_language_model().help("from Rust, give it to `plan_graph` with its graph"));
        }
        file.for_model(&model_of_a_plan(file.model(), file.description(), model, progress)?, None).map(Planned)
    }
}

/// The model that a plan names or describes, unless it has moved.
pub(crate) fn model_of_a_plan(
    name: &str,
    description: Option<&str>,
    moved_to: Option<&str>,
    progress: Progress,
) -> Result<Model, Error> {
    if let Some(place) = moved_to {
        return Ok(Model::open(place, progress)?);
    }
    if let Some(description) = description {
        return Ok(Model::described(name, description)?);
    }
    Model::open(name, progress).map_err(|error| {
        let context = format!("cannot open `{name}`, the model that the plan was made for");
        Error::from(error).within(context).help("if it has moved, say where it is with --model")
    })
}

impl Planned {
    /// The plan as a file, with repeated layers folded.
    pub fn to_file(&self) -> PlanFile {
        PlanFile(store::PlanFile::new(&self.0))
    }
}
