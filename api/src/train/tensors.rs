//! Writes f32 tensors as a safetensors file, one after the other, so that none need be held for long.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Map, json};
use sha2::{Digest, Sha256};

/// How every header starts. transformers requires the format, and the producer tells our files from others'.
pub(super) const HEADER_START: &str = r#"{"__metadata__":{"format":"pt","producer":"shardwright"}"#;

pub(super) struct TensorFile {
    file: BufWriter<File>,
    hash: Sha256,
    bytes: u64,
}

impl TensorFile {
    /// Writes the header of a file that will hold tensors of these names and shapes, in this order.
    pub(super) fn create<'a>(path: &Path, tensors: impl Iterator<Item = (&'a str, Vec<usize>)>) -> io::Result<Self> {
        let (mut entries, mut start) = (Map::new(), 0);
        for (name, shape) in tensors {
            let end = start + 4 * shape.iter().product::<usize>();
            entries.insert(name.to_owned(), json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, end] }));
            start = end;
        }
        let comma = if entries.is_empty() { "" } else { "," };
        let mut header = format!("{HEADER_START}{comma}{}", &serde_json::to_string(&entries)?[1..]).into_bytes();
        // Readers map the file, and need the elements aligned.
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = Self { file: BufWriter::new(File::create(path)?), hash: Sha256::new(), bytes: 0 };
        file.append(&(header.len() as u64).to_le_bytes())?;
        file.append(&header)?;
        Ok(file)
    }

    /// The bytes so far.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Writes elements of the tensor `name`. It refuses ones that are not finite, which no run could go on from.
    pub(super) fn write(&mut self, name: &str, elements: &[u8]) -> io::Result<()> {
        let finite = |all, &bytes| all & f32::from_le_bytes(bytes).is_finite();
        if !elements.as_chunks().0.iter().fold(true, finite) {
            return Err(io::Error::other(format!(
                "`{name}` is no longer finite, so training has diverged; lower --lr"
            )));
        }
        self.append(elements)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    /// Waits for the disk, and returns the file's SHA-256.
    pub(super) fn finish(self) -> io::Result<String> {
        self.file.into_inner()?.sync_all()?;
        Ok(format!("{:x}", self.hash.finalize()))
    }
}
