//! Weights in safetensors files, read in place.

mod header;
mod regroup;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use shardwright_base::ensure;
use shardwright_base::files::read_at;
use shardwright_base::files::stays_inside;
use shardwright_ir::{DType, Graph, Tensor, Weights};

pub(crate) use self::regroup::{Named, Regrouping};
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
    tensors: HashMap<String, Stored>,
    /// Weights in another format, in place of any files.
    foreign: Option<Box<dyn Weights + Send>>,
}

struct Stored {
    dtype: DType,
    shape: Vec<usize>,
    /// Its bytes, in order. There is at least one.
    pieces: Vec<Piece>,
}

/// Some bytes of a file, which are those of a tensor from `start` on.
#[derive(Clone, Copy)]
struct Piece {
    file: usize,
    offset: u64,
    bytes: u64,
    start: u64,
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
            if let Some(other) = self.tensors.get(&name) {
                let Some((first, _)) = self.files.get(other.pieces[0].file) else {
                    return Err(Error::bad(format!("{} has `{name}` twice, under two spellings", path.display()))
                        .help("save the model again with transformers' `save_pretrained`"));
                };
                let (first, second) = (first.display(), path.display());
                return Err(Error::bad(format!("`{name}` is in both {first} and {second}"))
                    .help("the files come from different saves; download or copy the model again"));
            }
            let pieces = vec![Piece { file: self.files.len(), offset: entry.offset, bytes: entry.bytes, start: 0 }];
            self.tensors.insert(name, Stored { dtype: entry.dtype, shape: entry.shape, pieces });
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
            match self.tensors.get(name) {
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

    fn entry(&self, name: &str) -> Result<&Stored, shardwright_ir::Error> {
        self.tensors.get(name).ok_or_else(|| shardwright_ir::Error::new(format!("there is no weight named `{name}`")))
    }
}

impl Weights for Checkpoint {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), shardwright_ir::Error> {
        if let Some(weights) = &self.foreign {
            return weights.describe(name);
        }
        self.entry(name).map(|entry| (entry.dtype, entry.shape.clone()))
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), shardwright_ir::Error> {
        if let Some(weights) = &self.foreign {
            return weights.read(name, start, out);
        }
        let Stored { dtype, pieces, .. } = self.entry(name)?;
        let mut at = (start as u64).saturating_mul(dtype.bytes() as u64);
        if at.saturating_add(out.len() as u64) > pieces.last().map_or(0, |last| last.start + last.bytes) {
            return Err(shardwright_ir::Error::new(format!("a read goes past the end of `{name}`")));
        }
        let mut rest = out;
        let mut pieces = pieces[pieces.partition_point(|piece| piece.start + piece.bytes <= at)..].iter();
        while let Some(piece) = pieces.next().filter(|_| !rest.is_empty()) {
            let length = (piece.start + piece.bytes - at).min(rest.len() as u64);
            let (part, later) = rest.split_at_mut(length as usize);
            let (path, file) = &self.files[piece.file];
            read_at(file, part, piece.offset + (at - piece.start)).map_err(|error| {
                shardwright_ir::Error::new(format!("cannot read `{name}` from {}: {error}", path.display()))
            })?;
            at += length;
            rest = later;
        }
        Ok(())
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
