//! The trained weights as a folder that transformers loads.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use shardwright_base::Error;
use shardwright_base::folder::{Folder, names, sync};
use shardwright_exec::{Job, together};
use shardwright_ir::{Graph, Tensor};
use shardwright_models::Model;

use crate::tensors::HEADER_START;
use crate::trained_tensors::TensorFile;

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const STAGING: &str = ".shardwright-partial";

/// Exports a model. In a job every process has one and makes the same calls, and the first writes.
pub struct Exporter {
    path: PathBuf,
    target: Option<Target>,
    model: Model,
}

impl Exporter {
    /// Fails unless the folder is new or empty, or holds an export of the same model.
    pub fn claim(path: &Path, model: &Model) -> Result<Self, Error> {
        let mut target = None;
        together::once("folder to export to", || Target::claim(path, model).map(|claimed| target = Some(claimed)))?;
        Ok(Self { path: path.to_owned(), target, model: model.clone() })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `weight` gives each of the graph's weights, whole and in f32 on the first rank. A tied one is one weight there, and so here.
    pub fn export(&self, graph: &Graph, weight: impl Fn(&str) -> Result<Tensor, Error>) -> Result<(), Error> {
        let mut weights = graph.parameters().map(|value| weight(graph.node(value).path()));
        let written = self.target.as_ref().map_or(Ok(()), |target| target.write(graph, &self.model, &mut weights));
        // All ranks gather each weight together, whether or not it is written.
        if Job::current()?.is_some() {
            weights.try_for_each(|weight| weight.map(drop))?;
        }
        together::once("export", || written)
    }
}

/// A folder that a model will be exported to.
///
/// The folder itself is never replaced, since it may be a mount point or someone's working directory. Whole files are
/// renamed into it, the config last, and without a config nothing takes it for a model. An earlier export of the same
/// model differs only in its weights, so one rename replaces it.
struct Target {
    folder: Folder,
    /// All files but the weights, with the config last.
    companions: Vec<(String, Vec<u8>)>,
}

/// The fields of the config among a model's companion files.
pub fn config(companions: &[(String, Vec<u8>)]) -> Map<String, Value> {
    let text = companions.iter().find(|(name, _)| name == CONFIG);
    text.and_then(|(_, text)| serde_json::from_slice(text).ok()).unwrap_or_default()
}

impl Target {
    /// Fails unless the folder is new or empty, or holds an export of the same model.
    fn claim(path: &Path, model: &Model) -> Result<Self, Error> {
        let mut companions = model.companion_files()?;
        let mut config = config(&companions);
        // The master weights are exported as they are: a short run's updates would round away in 16 bits.
        // transformers reads `torch_dtype` before version 4.56, and `dtype` from then on.
        config.extend(["dtype", "torch_dtype"].map(|field| (field.to_owned(), json!("float32"))));
        companions.retain(|(name, _)| name != CONFIG);
        companions.extend(model.named_templates()?.into_iter().map(|(name, text)| (name, text.into_bytes())));
        companions.push((CONFIG.to_owned(), format!("{:#}\n", Value::Object(config)).into_bytes()));

        let folder = Folder::claim(path, "--export")?;
        let names = names(path).map_err(|error| folder.failure(&error))?;
        let obstacle = if is_exported(&path.join(WEIGHTS)) {
            let differs = |name: &str, ours: &[u8]| fs::read(path.join(name)).is_ok_and(|theirs| theirs != ours);
            companions.iter().find(|(name, ours)| differs(name, ours)).map(|(name, _)| name)
        } else {
            names.iter().find(|&name| name != STAGING)
        };
        if let Some(name) = obstacle {
            let cause = format!("{} holds `{name}`, which is not from an export of {}", path.display(), model.name());
            return Err(Error::bad(cause).help("give --export a new or empty folder"));
        }
        Ok(Self { folder, companions })
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn write(
        &self,
        graph: &Graph,
        model: &Model,
        tensors: impl Iterator<Item = Result<Tensor, Error>>,
    ) -> Result<(), Error> {
        let staging = self.path().join(STAGING);
        let write = || {
            fs::create_dir_all(&staging)?;
            let published = model.published_tensors(graph);
            let header = published.iter().map(|(name, shape)| (name.as_str(), shape.clone()));
            let mut file = TensorFile::create(&staging.join(WEIGHTS), header)?;
            for (weight, tensor) in graph.parameters().zip(tensors) {
                file.write(graph.node(weight).path(), tensor.map_err(io::Error::other)?.bytes())?;
            }
            file.finish()?;
            for (name, bytes) in &self.companions {
                let mut file = File::create(make_room(&staging, name)?)?;
                file.write_all(bytes).and_then(|()| file.sync_all())?;
            }
            for name in [WEIGHTS].into_iter().chain(self.companions.iter().map(|(name, _)| name.as_str())) {
                fs::rename(staging.join(name), make_room(self.path(), name)?)?;
                sync(self.path());
            }
            Ok(())
        };
        let written = write();
        let _ = fs::remove_dir_all(&staging);
        written.map_err(|error| self.folder.failure(&error))
    }
}

/// The path of a file within a folder, after making any subfolder that it is in.
fn make_room(folder: &Path, name: &str) -> io::Result<std::path::PathBuf> {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    Ok(path)
}

fn is_exported(weights: &Path) -> bool {
    let mut start = [0; 8 + HEADER_START.len()];
    File::open(weights).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.ends_with(HEADER_START.as_bytes())
}
