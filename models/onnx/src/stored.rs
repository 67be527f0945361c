//! Tensors as a model stores them: in its own file, or in others beside it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_base::files::{read_at, stays_inside};
use shardwright_base::{Error, Result, ensure, files};
use shardwright_ir::{DType, Tensor, TensorType, Weights};

use super::proto::{self, entry, varint};

const AGAIN: &str = "download or export the model again, with the data files beside it";

/// The element type that ONNX numbers so, or else that type's name.
pub(super) fn element_type(number: i64) -> Result<DType, String> {
    const NAMES: [&str; 17] = [
        "undefined",
        "",
        "",
        "int8",
        "uint16",
        "int16",
        "",
        "",
        "string",
        "",
        "",
        "double",
        "uint32",
        "uint64",
        "complex64",
        "complex128",
        "",
    ];
    match number {
        1 => Ok(DType::F32),
        2 => Ok(DType::U8),
        6 => Ok(DType::I32),
        7 => Ok(DType::I64),
        9 => Ok(DType::Bool),
        10 => Ok(DType::F16),
        16 => Ok(DType::Bf16),
        0..17 => Err(NAMES[number as usize].to_owned()),
        _ => Err(format!("number {number} (8 bits or fewer)")),
    }
}

/// A tensor whose bytes are known to suit its shape.
#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    /// At an offset of a file in the model's folder, or with no name of the model's own file.
    File(Option<String>, u64),
    Memory(Arc<Tensor>),
}

impl From<Tensor> for Stored {
    fn from(tensor: Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), place: Place::Memory(tensor.into()) }
    }
}

impl Stored {
    /// `file` is what the tensor was decoded from.
    pub(super) fn new(tensor: &proto::Tensor, dtype: DType, file: &[u8]) -> Result<Self> {
        let shape = tensor.dims.iter().map(|&length| usize::try_from(length)).collect::<Result<Vec<_>, _>>();
        let shape = shape.map_err(|_| Error::bad("it has a negative dim").help(AGAIN))?;
        let ty = TensorType::new(dtype, shape.iter().copied())?;
        let bytes = ty.elements() * dtype.bytes();
        let plain = if tensor.raw.is_empty() && dtype == DType::F32 { &tensor.floats } else { &tensor.raw };
        let place = if tensor.location == 1 {
            external(&tensor.external, bytes as u64)?
        } else if let Some(offset) = plain.first().and_then(|first| file.element_offset(first)) {
            ensure!(plain.len() == bytes, "it is {ty}, but has {} bytes", plain.len(); "{AGAIN}");
            Place::File(None, offset as u64)
        } else {
            let listed = if dtype == DType::I64 { &tensor.int64s } else { &tensor.int32s };
            Place::Memory(from_varints(&ty, listed)?.into())
        };
        Ok(Self { dtype, shape, place })
    }

    pub(super) fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

fn external(entries: &[proto::Entry], bytes: u64) -> Result<Place> {
    let location = entry(entries, "location").unwrap_or_default();
    let name = location.trim_start_matches("./");
    ensure!(
        stays_inside(name),
        "its data is at `{location}`, which is not a file inside the model's folder";
        "save the model again with its data beside it"
    );
    let number = |key, default| entry(entries, key).map_or(Ok(default), |text| text.trim().parse::<u64>());
    match (number("offset", 0), number("length", bytes)) {
        (Ok(offset), Ok(length)) if length == bytes => Ok(Place::File(Some(name.to_owned()), offset)),
        _ => Err(Error::bad(format!("its offset or length in {name} does not suit its {bytes} bytes")).help(AGAIN)),
    }
}

/// Without raw bytes, ONNX lists every type but f32 as integers, and a 16-bit float by its bits.
fn from_varints(ty: &TensorType, mut listed: &[u8]) -> Result<Tensor> {
    let wrong = || Error::bad(format!("it is {ty}, but has another number of elements")).help(AGAIN);
    if listed.len() < ty.elements() || (ty.dtype() == DType::F32 && ty.elements() > 0) {
        return Err(wrong());
    }
    let mut tensor = Tensor::zeros(ty.dtype(), &ty.shape(&[]))?;
    for element in tensor.bytes_mut().chunks_mut(ty.dtype().bytes()) {
        element.copy_from_slice(&varint(&mut listed).ok_or_else(wrong)?.to_le_bytes()[..element.len()]);
    }
    if listed.is_empty() { Ok(tensor) } else { Err(wrong()) }
}

/// A model's files, each opened when a tensor first needs it.
#[derive(Debug)]
pub(super) struct DataFiles {
    model: PathBuf,
    open: BTreeMap<Option<String>, (PathBuf, File, u64)>,
}

impl DataFiles {
    pub(super) fn new(model: &Path) -> Self {
        Self { model: model.to_owned(), open: BTreeMap::new() }
    }

    /// Opens the tensor's file, and fails unless all of the tensor is there.
    fn prepare(&mut self, stored: &Stored) -> Result<()> {
        let Place::File(name, offset) = &stored.place else { return Ok(()) };
        if !self.open.contains_key(name) {
            let path = name.as_deref().map_or(Ok(self.model.clone()), |name| self.beside(name))?;
            let (file, length) = files::open_regular(&path)?;
            self.open.insert(name.clone(), (path, file, length));
        }
        let (path, _, length) = &self.open[name];
        let end = offset.saturating_add((stored.elements() * stored.dtype.bytes()) as u64);
        ensure!(end <= *length, "{} is truncated: it has {length} of at least {end} bytes", path.display(); "{AGAIN}");
        Ok(())
    }

    /// A data file, which no link may lead out of the model's folder. In the Hub's cache the model is a link too, and
    /// the data then lies beside what that leads to.
    fn beside(&self, name: &str) -> Result<PathBuf> {
        let real = |path: &Path| path.canonicalize().map_err(|error| Error::unreadable(path, &error).help(AGAIN));
        let path = self.model.with_file_name(name);
        let (target, folder, model) = (real(&path)?, real(&self.model.with_file_name("."))?, real(&self.model)?);
        ensure!(
            target.starts_with(folder) || target.parent() == model.parent(),
            "{} is a link that leaves the model's folder", path.display();
            "put the file itself beside the model"
        );
        Ok(target)
    }

    fn read(&self, stored: &Stored, start: usize, out: &mut [u8]) -> Result<(), shardwright_ir::Error> {
        let (skipped, bytes) = (start.saturating_mul(stored.dtype.bytes()), stored.elements() * stored.dtype.bytes());
        if skipped.saturating_add(out.len()) > bytes {
            return Err(shardwright_ir::Error::new("a read goes past its end"));
        }
        match &stored.place {
            Place::Memory(tensor) => out.copy_from_slice(&tensor.bytes()[skipped..][..out.len()]),
            Place::File(name, offset) => {
                let (path, file, _) = &self.open[name];
                read_at(file, out, offset + skipped as u64)
                    .map_err(|error| shardwright_ir::Error::new(format!("cannot read {}: {error}", path.display())))?;
            }
        }
        Ok(())
    }

    pub(super) fn load(&mut self, stored: &Stored) -> Result<Tensor> {
        self.prepare(stored)?;
        let mut tensor = Tensor::zeros(stored.dtype, &stored.shape)?;
        self.read(stored, 0, tensor.bytes_mut())?;
        Ok(tensor)
    }
}

/// An ONNX model's weights, by the graph's names. Any number of threads may read at once.
#[derive(Debug)]
pub struct OnnxWeights {
    files: DataFiles,
    tensors: BTreeMap<String, Stored>,
}

impl OnnxWeights {
    pub(super) fn open(model: &Path, tensors: BTreeMap<String, Stored>) -> Result<Self> {
        let mut files = DataFiles::new(model);
        tensors.values().try_for_each(|stored| files.prepare(stored))?;
        Ok(Self { files, tensors })
    }

    fn named(&self, name: &str) -> Result<&Stored, shardwright_ir::Error> {
        self.tensors.get(name).ok_or_else(|| shardwright_ir::Error::new(format!("there is no weight named `{name}`")))
    }
}

impl Weights for OnnxWeights {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), shardwright_ir::Error> {
        self.named(name).map(|stored| (stored.dtype, stored.shape.clone()))
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), shardwright_ir::Error> {
        self.files.read(self.named(name)?, start, out).map_err(|error| error.within(format!("the weight `{name}`")))
    }
}
