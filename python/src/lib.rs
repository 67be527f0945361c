//! `shardwright._native`: the library and the command, for the Python package to wrap. `_native.pyi` has its types.
#![cfg(feature = "extension")]

mod deployment;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use shardwright::{AnyPlan, Error, ErrorKind, Model, Progress, Target};

pyo3::import_exception!(shardwright._errors, BadInputError);
pyo3::import_exception!(shardwright._errors, NoFitError);
pyo3::import_exception!(shardwright._errors, ShardwrightError);

/// How long Ctrl-C may go unnoticed.
const PATIENCE: Duration = Duration::from_millis(50);

fn raised(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::BadInput => BadInputError::new_err(error.to_string()),
        ErrorKind::NoFit => NoFitError::new_err(error.to_string()),
        _ => ShardwrightError::new_err(error.to_string()),
    }
}

/// The same for the command's exit status and its message.
fn refused((status, message): (u8, String)) -> PyErr {
    if status == 2 { BadInputError::new_err(message) } else { ShardwrightError::new_err(message) }
}

fn open_model(name: &str, description: Option<String>) -> Result<Model, Error> {
    Ok(match description {
        Some(text) => Model::described(name, &text)?,
        None => Model::open(name, Progress::default())?,
    })
}

/// Works on another thread, with the GIL released. On Ctrl-C it returns at once, and sets the flag that the work gets.
fn patiently<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(Arc<AtomicBool>) -> Result<T, Error> + Send + 'static,
) -> PyResult<T> {
    let (interrupt, (sender, receiver)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let (flag, receiver) = (interrupt.clone(), Mutex::new(receiver));
    // As much stack as the command's main thread has.
    std::thread::Builder::new().stack_size(8 << 20).spawn(move || drop(sender.send(work(flag))))?;
    loop {
        match py.detach(|| receiver.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(PATIENCE)) {
            Ok(result) => return result.map_err(raised),
            Err(RecvTimeoutError::Disconnected) => return Err(PyRuntimeError::new_err("the planner panicked")),
            Err(RecvTimeoutError::Timeout) => {
                py.check_signals().inspect_err(|_| interrupt.store(true, Ordering::Relaxed))?
            }
        }
    }
}

/// A checked plan.
#[pyclass(frozen, module = "shardwright._native")]
struct Planned(Arc<AnyPlan>);

impl Planned {
    fn applied(&self) -> PyResult<&shardwright::Planned> {
        self.0.with_its_program("parallelize").map_err(raised)
    }

    fn with<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&AnyPlan) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let planned = self.0.clone();
        patiently(py, move |_| work(&planned))
    }
}

#[pymethods]
impl Planned {
    /// The report as text and as JSON.
    fn report(&self, py: Python<'_>) -> PyResult<(String, String)> {
        self.with(py, |planned| {
            planned.report().map(|report| (report.to_string(), serde_json::json!(report).to_string()))
        })
    }

    fn explain(&self, py: Python<'_>) -> PyResult<String> {
        self.with(py, |planned| Ok(planned.explain()?.to_string()))
    }

    fn export(&self, py: Python<'_>, to: String) -> PyResult<String> {
        self.with(py, move |planned| planned.export(to.parse()?))
    }

    fn to_json(&self, py: Python<'_>) -> PyResult<String> {
        self.with(py, |planned| Ok(planned.to_json()))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, move |planned| planned.save(&path))
    }

    fn save_html(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, move |planned| planned.save_html(&path))
    }

    /// The shape of each weight, by its name in PyTorch.
    fn weights(&self) -> PyResult<BTreeMap<String, Vec<usize>>> {
        Ok(self.applied()?.torch_weights())
    }

    /// Whether it is for a built-in language model, whose graph has every weight of the model.
    fn is_built_in(&self) -> PyResult<bool> {
        Ok(!self.applied()?.graph().sizes().is_empty())
    }

    fn is_for_cpu(&self) -> bool {
        self.0.cluster().is_cpu()
    }
}

/// This host's GPUs, as PyTorch sees them.
#[derive(FromPyObject)]
struct LocalGpus {
    name: String,
    count: usize,
    total_bytes: u64,
}

/// Plans the model of this name, or of this description, under the flags of `shardwright plan`. With no cluster among
/// them, it plans for `gpus`, or else for this machine's cores.
#[pyfunction]
fn plan(
    py: Python<'_>,
    name: String,
    description: Option<String>,
    flags: Vec<String>,
    gpus: Option<LocalGpus>,
) -> PyResult<Planned> {
    let mut options = shardwright_cli::options(&flags).map_err(refused)?;
    let has_target = flags.iter().any(|flag| flag.starts_with("--target="));
    let planned = patiently(py, move |interrupt| {
        let is_named = description.is_none();
        let model = open_model(&name, description)?;
        // A module is meant for PyTorch. A name may be meant for anything, and PyTorch has no `ep` and no quantised weights.
        let has_experts = model.architecture().is_ok_and(|sizes| sizes.experts().is_some());
        let suits_torch = !is_named || !(has_experts || model.check_not_quantized().is_err());
        if !has_target && suits_torch && (model.is_language_model() || model.is_traced()) {
            options.target = Target::Torch;
        }
        // Left to itself, the library would take a launcher's processes for a job of its own, and wait for them.
        if options.cluster.is_none() {
            let ranks = options.mesh.as_ref().map(|mesh| mesh.ranks()).or(options.ranks);
            options.cluster = Some(match gpus {
                Some(LocalGpus { name, count, total_bytes }) => {
                    // The flag counts CPU ranks, and conflicts with any other cluster.
                    options.ranks = None;
                    let ranks = ranks.unwrap_or(count);
                    shardwright::these_gpus(&name, ranks, count.min(ranks), total_bytes)?
                }
                None => {
                    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
                    shardwright::this_machine(ranks.unwrap_or_else(cores))?
                }
            });
        }
        options.interrupt = Some(interrupt);
        AnyPlan::search(&model, &options)
    });
    planned.map(|planned| Planned(planned.into()))
}

/// Loads a plan file.
#[pyfunction]
fn load(py: Python<'_>, path: PathBuf, model: Option<String>) -> PyResult<Planned> {
    patiently(py, move |_| Ok(Planned(AnyPlan::open(&path, model.as_deref(), Progress::default())?.into())))
}

/// Loads the text of a plan file.
#[pyfunction]
fn from_json(py: Python<'_>, text: String) -> PyResult<Planned> {
    patiently(py, move |_| Ok(Planned(AnyPlan::from_json(&text)?.into())))
}

/// Runs the command, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>, program: Option<PathBuf>) -> u8 {
    let code = py.detach(|| shardwright_cli::main(arguments, program));
    (0..=u8::MAX).find(|&status| ExitCode::from(status) == code).unwrap_or(1)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Planned>()?;
    module.add_class::<deployment::Deployed>()?;
    module.add_function(wrap_pyfunction!(deployment::size, module)?)?;
    module.add_function(wrap_pyfunction!(deployment::load_deployment, module)?)?;
    module.add_function(wrap_pyfunction!(deployment::deployment_from_json, module)?)?;
    module.add_function(wrap_pyfunction!(plan, module)?)?;
    module.add_function(wrap_pyfunction!(load, module)?)?;
    module.add_function(wrap_pyfunction!(from_json, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
