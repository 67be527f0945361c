//! Tensors on disk: as safetensors files, and as text inside a JSON file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};
use sha2::{Digest, Sha256};
use shardwright_base::Error;
use shardwright_base::files::replace;
use shardwright_ir::{DType, Tensor, Weights};
use shardwright_models::Checkpoint;
use shardwright_planner::inputs::Tensors;

/// How every header starts. transformers requires the format, and the producer tells our files from others'.
pub(crate) const HEADER_START: &str = r#"{"__metadata__":{"format":"pt","producer":"shardwright"}"#;

/// Reads every tensor of a safetensors file.
pub fn load_tensors(path: &Path) -> Result<Tensors, Error> {
    let file = Checkpoint::open_file(path)?;
    let load =
        |name: &str| read_whole(&file, name).map_err(|error| error.within(format!("`{name}` in {}", path.display())));
    file.names().into_iter().map(|name| Ok((name.to_owned(), load(name)?))).collect()
}

/// One of the weights, whole.
pub fn read_whole(weights: &dyn Weights, name: &str) -> Result<Tensor, Error> {
    let (dtype, shape) = weights.describe(name)?;
    let mut tensor = Tensor::zeros(dtype, &shape)?;
    weights.read(name, 0, tensor.bytes_mut())?;
    if dtype == DType::Bool {
        tensor.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    Ok(tensor)
}

/// Writes a safetensors file, whole or not at all.
pub fn save_tensors(tensors: &Tensors, path: &Path) -> Result<(), Error> {
    let mut ordered: Vec<_> = tensors.iter().collect();
    // The widest first, so that every tensor is aligned.
    ordered.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bytes()));
    replace(path, |file| {
        file.write_all(&header(ordered.iter().map(|(name, t)| (name.as_str(), t.dtype(), t.shape().to_vec())))?)?;
        ordered.iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))
    })
}

/// All that comes before the elements, in a file of tensors of these names, types and shapes, in this order.
fn header<'a>(tensors: impl Iterator<Item = (&'a str, DType, Vec<usize>)>) -> io::Result<Vec<u8>> {
    let (mut entries, mut start) = (Map::new(), 0);
    for (name, dtype, shape) in tensors {
        if name == "__metadata__" {
            return Err(io::Error::other("a tensor is named `__metadata__`, which safetensors keeps for itself"));
        }
        let (end, dtype) = (start + dtype.bytes() * shape.iter().product::<usize>(), dtype.to_string().to_uppercase());
        entries.insert(name.to_owned(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
        start = end;
    }
    let comma = if entries.is_empty() { "" } else { "," };
    let mut text = format!("{HEADER_START}{comma}{}", &serde_json::to_string(&entries)?[1..]).into_bytes();
    // Readers map the file, and need the elements aligned.
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes(), &text[..]].concat())
}

/// Writes a safetensors file one tensor after the other, so that none need be held for long.
pub(crate) struct Writer {
    file: BufWriter<File>,
    hash: Sha256,
    bytes: u64,
}

impl Writer {
    /// Writes the header of a file that will hold these tensors, in this order.
    pub(crate) fn create<'a>(
        path: &Path,
        tensors: impl Iterator<Item = (&'a str, DType, Vec<usize>)>,
    ) -> io::Result<Self> {
        let file = BufWriter::with_capacity(1 << 17, File::create(path)?);
        let mut writer = Self { file, hash: Sha256::new(), bytes: 0 };
        writer.append(&header(tensors)?)?;
        Ok(writer)
    }

    /// The bytes so far.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    /// Waits for the disk, and returns the file's SHA-256.
    pub(crate) fn finish(self) -> io::Result<String> {
        self.file.into_inner()?.sync_all()?;
        Ok(format!("{:x}", self.hash.finalize()))
    }
}

/// A tensor in version 1 of the plan file and of a partition's program. It changes only with their versions.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Encoded {
    dtype: String,
    shape: Vec<usize>,
    /// Its bytes, row-major and little-endian.
    base64: String,
}

impl Encoded {
    pub(crate) fn new(tensor: &Tensor) -> Self {
        let (dtype, shape) = (tensor.dtype().to_string(), tensor.shape().to_vec());
        Self { dtype, shape, base64: STANDARD.encode(tensor.bytes()) }
    }

    pub(crate) fn decode(&self) -> Result<Tensor, Error> {
        let bytes = STANDARD.decode(&self.base64).map_err(|error| Error::bad(format!("it is not base64: {error}")))?;
        Ok(Tensor::from_bytes(self.dtype.parse()?, &self.shape, &bytes)?)
    }
}
