//! Writes what training has made of its tensors: f32, and finite.

use std::io;
use std::path::Path;

use shardwright_ir::DType;

use crate::tensors::Writer;

pub(crate) struct TensorFile(Writer);

impl TensorFile {
    /// Writes the header of a file that will hold tensors of these names and shapes, in this order.
    pub(crate) fn create<'a>(path: &Path, tensors: impl Iterator<Item = (&'a str, Vec<usize>)>) -> io::Result<Self> {
        Writer::create(path, tensors.map(|(name, shape)| (name, DType::F32, shape))).map(Self)
    }

    /// The bytes so far.
    pub(crate) fn bytes(&self) -> u64 {
        self.0.bytes()
    }

    /// Writes elements of the tensor `name`. It refuses ones that are not finite, which no run could go on from.
    pub(crate) fn write(&mut self, name: &str, elements: &[u8]) -> io::Result<()> {
        let finite = |all, &bytes| all & f32::from_le_bytes(bytes).is_finite();
        if !elements.as_chunks().0.iter().fold(true, finite) {
            return Err(io::Error::other(format!(
                "`{name}` is no longer finite, so training has diverged; lower --lr"
            )));
        }
        self.0.append(elements)
    }

    /// Waits for the disk, and returns the file's SHA-256.
    pub(crate) fn finish(self) -> io::Result<String> {
        self.0.finish()
    }
}
