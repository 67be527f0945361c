//! Weights in safetensors files, read in place.

mod header;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use shardwright_base::ensure;
use shardwright_base::files::read_at;
use shardwright_base::files::stays_inside;
use shardwright_ir::{DType, Graph, Tensor, Weights};

use self::header::Entry;
use crate::error::{Error, Result};
use crate::files::Files;
use crate::json::Fields;
use crate::sidecars;

pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// Gives the graph's name for a stored tensor, or none if it is to be left out.
type Naming<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A model's weights: open safetensors files whose headers have been checked, or an ONNX file's own.
///
/// A read is one positioned read of a file, so any number of threads may read at once.
pub struct Checkpoint {
    files: Vec<(PathBuf, File)>,
    /// Each tensor, with the index of its file.
    tensors: HashMap<String, (usize, Entry)>,
    /// Weights in another format, in place of any files.
    foreign: Option<Box<dyn Weights + Send>>,
}

impl Checkpoint {
    /// Opens any one safetensors file. Its tensors go by their stored names.
    pub fn open_file(path: &Path) -> Result<Self, Error> {
        let mut checkpoint = Self { files: Vec::new(), tensors: HashMap::new(), foreign: None };
        checkpoint.add(path.to_owned(), &|name| Some(name.to_owned()))?;
        Ok(checkpoint)
    }

    /// The names of the tensors in its safetensors files, sorted.
    pub fn names(&self) -> Vec<&str> {
        self.tensors.keys().map(String::as_str).collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub(crate) fn foreign(weights: Box<dyn Weights + Send>) -> Self {
        Self { files: Vec::new(), tensors: HashMap::new(), foreign: Some(weights) }
    }

    pub(crate) fn open(files: &Files, naming: Naming<'_>) -> Result<Self> {
        let mut checkpoint = Self { files: Vec::new(), tensors: HashMap::new(), foreign: None };
        // A cached index settles it, with no need to ask the Hub for a single file.
        let single = if files.local(INDEX).is_some() { files.local(SINGLE) } else { files.optional(SINGLE)? };
        if let Some(path) = single {
            checkpoint.add(path, naming)?;
            return Ok(checkpoint);
        }
        let help =
            format!("weights must be in {SINGLE}, or listed in {INDEX}; transformers' `save_pretrained` does so");
        let index = files.optional(INDEX)?.ok_or_else(|| sidecars::missing(files, SINGLE, &help))?;
        for name in shard_names(&index)? {
            checkpoint
                .add(files.required(&name, &format!("{INDEX} lists it; download or copy the model again"))?, naming)?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: PathBuf, naming: Naming<'_>) -> Result<()> {
        let (file, entries) = header::open(&path, naming)?;
        for (name, entry) in entries {
            if let Some((other, _)) = self.tensors.get(&name) {
                let Some((first, _)) = self.files.get(*other) else {
                    return Err(Error::bad(format!("{} has `{name}` twice, under two spellings", path.display()))
                        .help("save the model again with transformers' `save_pretrained`"));
                };
                let (first, second) = (first.display(), path.display());
                return Err(Error::bad(format!("`{name}` is in both {first} and {second}"))
                    .help("the files come from different saves; download or copy the model again"));
            }
            self.tensors.insert(name, (self.files.len(), entry));
        }
        self.files.push((path, file));
        Ok(())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether two tensors have the same shape and values.
    pub(crate) fn equal(&self, a: &str, b: &str) -> Result<bool> {
        const CHUNK: usize = 1 << 16;
        let ((a_type, shape), (b_type, b_shape)) = (self.describe(a)?, self.describe(b)?);
        if shape != b_shape {
            return Ok(false);
        }
        let elements: usize = shape.iter().product();
        for start in (0..elements).step_by(CHUNK) {
            let chunk = |name, dtype| -> Result<Tensor> {
                let mut chunk = Tensor::zeros(dtype, &[CHUNK.min(elements - start)])?;
                self.read(name, start, chunk.bytes_mut()).map_err(Error::Failed)?;
                Ok(chunk)
            };
            let (a, b) = (chunk(a, a_type)?, chunk(b, b_type)?);
            if a != b && a.to_f32() != b.to_f32() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Checks that it holds the graph's parameters, and nothing else but `harmless` tensors.
    pub(crate) fn check(&self, graph: &Graph, harmless: impl Fn(&str) -> bool) -> Result<()> {
        let (mut missing, mut wrong, mut used) = (Vec::new(), Vec::new(), HashSet::new());
        for parameter in graph.parameters() {
            let (name, shape) = (graph.node(parameter).path(), graph.ty(parameter).shape(&[]));
            used.insert(name);
            match self.tensors.get(name).map(|(_, entry)| entry) {
                None => missing.push(name.to_owned()),
                Some(entry) if entry.shape[..] != shape[..] => {
                    wrong.push(format!("{name} is {:?}, not {shape:?}", entry.shape));
                }
                Some(entry) if !entry.dtype.is_float() => wrong.push(format!("{name} holds integers")),
                Some(_) => {}
            }
        }
        let unused = self.tensors.keys().filter(|name| !used.contains(name.as_str()) && !harmless(name));
        let mut unused: Vec<_> = unused.cloned().collect();
        unused.sort();
        let groups = [("missing", missing), ("of the wrong shape or type", wrong), ("not in the config", unused)];
        let report: String = groups.iter().map(|(kind, names)| summary(kind, names)).collect();
        ensure!(
            report.is_empty(),
            "the weights do not match the config{report}";
            "use the config.json that was saved with these weights"
        );
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<&(usize, Entry), shardwright_ir::Error> {
        self.tensors.get(name).ok_or_else(|| shardwright_ir::Error::new(format!("there is no weight named `{name}`")))
    }
}

impl Weights for Checkpoint {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), shardwright_ir::Error> {
        if let Some(weights) = &self.foreign {
            return weights.describe(name);
        }
        self.entry(name).map(|(_, entry)| (entry.dtype, entry.shape.clone()))
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), shardwright_ir::Error> {
        if let Some(weights) = &self.foreign {
            return weights.read(name, start, out);
        }
        let (file, entry) = self.entry(name)?;
        let skipped = (start as u64).saturating_mul(entry.dtype.bytes() as u64);
        if skipped.saturating_add(out.len() as u64) > entry.bytes {
            return Err(shardwright_ir::Error::new(format!("a read goes past the end of `{name}`")));
        }
        let (path, file) = &self.files[*file];
        read_at(file, out, entry.offset + skipped).map_err(|error| {
            shardwright_ir::Error::new(format!("cannot read `{name}` from {}: {error}", path.display()))
        })
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({} tensors in {} files)", self.tensors.len(), self.files.len())
    }
}

/// The files that an index lists. As in transformers, their own headers then say what each holds.
fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let shown = index.display();
    let map = Fields::read(index)?.object("weight_map").map_err(|error| error.within(&shown))?.unwrap_or_default();
    let mut names = BTreeSet::new();
    for (tensor, file) in map.iter() {
        let name = file.as_str().unwrap_or_default();
        ensure!(stays_inside(name), "{shown} puts `{tensor}` in {file}, which is not a file inside the model's folder");
        names.insert(name.to_owned());
    }
    ensure!(!names.is_empty(), "{shown} lists no weights under `weight_map`");
    Ok(names)
}

fn summary(kind: &str, names: &[String]) -> String {
    const SHOWN: usize = 4;
    if names.is_empty() {
        return String::new();
    }
    let lines: String = names.iter().take(SHOWN).map(|name| format!("\n    {name}")).collect();
    let rest = if names.len() > SHOWN { format!("\n    and {} more", names.len() - SHOWN) } else { String::new() };
    format!("\n  {} {kind}:{lines}{rest}", names.len())
}
