//! From a plan file alone back to its plan.

use shardwright_models::{Model, Progress};

use crate::{Error, PlanFile, Planned};

impl PlanFile {
    /// Loads the plan for the model that it names, or for `model` if that has moved. It reads no weights.
    ///
    /// A plan for a graph of your own loads through [`plan_graph`](crate::plan_graph) instead.
    pub fn load(&self, model: Option<&str>, progress: Progress) -> Result<Planned, Error> {
        if self.forward()?.is_none() {
            self.workload().map_err(|error| error.help("from Rust, give it to `plan_graph` with its graph"))?;
        }
        if let Some(description) = self.description().filter(|_| model.is_none()) {
            return self.for_model(&Model::described(self.model(), description)?, None);
        }
        let lost = |error: shardwright_models::Error| {
            let error = Error::from(error);
            if model.is_some() {
                return error;
            }
            let context = format!("cannot open `{}`, the model that the plan was made for", self.model());
            error.within(context).help("if it has moved, say where it is with --model")
        };
        self.for_model(&Model::open(model.unwrap_or(self.model()), progress).map_err(lost)?, None)
    }
}
