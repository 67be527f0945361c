//! `size`, and what it returns.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardwright::{Deployment, Progress};

use crate::{open_model, patiently, raised, refused};

/// A checked deployment.
#[pyclass(frozen, module = "shardwright._native")]
pub(crate) struct Deployed(Deployment);

#[pymethods]
impl Deployed {
    /// The report as text and as JSON.
    fn report(&self) -> (String, String) {
        let report = self.0.report();
        (report.to_string(), serde_json::json!(report).to_string())
    }

    fn export(&self, to: &str) -> PyResult<String> {
        to.parse().and_then(|to| self.0.export(to)).map_err(raised)
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.0.save(&path).map_err(raised)
    }

    fn save_html(&self, path: PathBuf) -> PyResult<()> {
        self.0.save_html(&path).map_err(raised)
    }
}

/// Sizes the model of this name, or of this description, under the flags of `shardwright size`.
#[pyfunction]
pub(crate) fn size(
    py: Python<'_>,
    name: String,
    description: Option<String>,
    flags: Vec<String>,
) -> PyResult<Deployed> {
    let options = shardwright_cli::size_options(&flags).map_err(refused)?;
    patiently(py, move |_| shardwright::size(&open_model(&name, description)?, &options).map(Deployed))
}

#[pyfunction]
pub(crate) fn load_deployment(py: Python<'_>, path: PathBuf, model: Option<String>) -> PyResult<Deployed> {
    patiently(py, move |_| Deployment::open(&path, model.as_deref(), Progress::default()).map(Deployed))
}

#[pyfunction]
pub(crate) fn deployment_from_json(py: Python<'_>, text: String) -> PyResult<Deployed> {
    patiently(py, move |_| Deployment::from_json(&text).map(Deployed))
}
