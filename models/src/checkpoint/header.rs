//! The header of a safetensors file: eight bytes of length, then JSON that says where each tensor lies.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use serde::Deserialize;
use shardwright_base::ensure;
use shardwright_base::files;
use shardwright_ir::DType;

use super::Naming;
use crate::error::{Error, Result};
use crate::json::Fields;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const AGAIN: &str = "delete it, and download or copy it again";

/// A tensor's place in a file. Its bytes are known to lie inside the file, and to suit its shape.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

#[derive(Deserialize)]
struct Stored {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// Opens a file, and lists its tensors in their stored order, under the names that `naming` gives.
pub(super) fn open(path: &Path, naming: Naming<'_>) -> Result<(File, Vec<(String, Entry)>)> {
    let (mut file, length) = files::open_regular(path)?;
    let (shown, unreadable) = (path.display(), |error| shardwright_base::Error::unreadable(path, &error));
    let mut start = Vec::new();
    (&file).take(32).read_to_end(&mut start).map_err(unreadable)?;
    files::refuse_lfs_pointer(path, &start)?;
    let is_foreign = start.starts_with(b"PK\x03\x04") && start.get(8) != Some(&b'{') || start.starts_with(b"\x93NUMPY");
    ensure!(!is_foreign, "{shown} is a file of NumPy's or PyTorch's, and not a safetensors file";
        "load it in Python, and write it with safetensors.numpy.save_file or safetensors.torch.save_file");
    let Some((size, rest)) = start.split_first_chunk().filter(|(_, rest)| !rest.is_empty()) else {
        return Err(Error::bad(format!("{shown} is truncated: it has only {length} bytes")).help(AGAIN));
    };
    let size = u64::from_le_bytes(*size);
    ensure!(size <= MAX_HEADER_BYTES && rest[0] == b'{', "{shown} is not a safetensors file"; "{AGAIN}");
    let end = 8 + size;
    ensure!(end <= length, "{shown} is truncated: it has {length} bytes, and its header alone needs {end}"; "{AGAIN}");

    let mut header = vec![0; size as usize];
    file.seek(SeekFrom::Start(8)).and_then(|_| file.read_exact(&mut header)).map_err(unreadable)?;
    let fields = Fields::parse(&header).map_err(|error| error.within(format!("the header of {shown}")).help(AGAIN))?;
    let (mut entries, mut spans) = (Vec::new(), Vec::new());
    for (name, value) in fields.iter().filter(|(name, _)| *name != "__metadata__") {
        let within = |error: Error| error.within(format!("`{name}` in {shown}"));
        let stored = Stored::deserialize(value).map_err(|error| within(Error::bad(error.to_string()).help(AGAIN)))?;
        spans.push((stored.data_offsets, name));
        // What is left out may have any type, as a mask of booleans does.
        if let Some(known) = naming(name) {
            entries.push((known, Entry::new(stored, end).map_err(within)?));
        }
    }
    entries.sort_by_key(|(_, entry)| (entry.offset, entry.bytes));
    spans.sort_unstable();
    let mut data = 0;
    for ([first, last], name) in spans {
        let follows = first == data && first <= last;
        ensure!(follows, "{shown} is damaged: `{name}` overlaps a tensor or follows a gap"; "{AGAIN}");
        data = last;
    }
    let end = end.saturating_add(data);
    ensure!(end <= length, "{shown} is truncated: it has {length} of its {end} bytes"; "{AGAIN}");
    ensure!(end == length, "{shown} is damaged: it has {length} bytes, but its header describes {end}"; "{AGAIN}");
    Ok((file, entries))
}

impl Entry {
    /// `data` is where the header ends, which the stored offsets count from.
    fn new(stored: Stored, data: u64) -> Result<Self> {
        let Stored { dtype, shape, data_offsets: [start, end] } = stored;
        let dtype = match dtype.as_str() {
            "F32" => DType::F32,
            "BF16" => DType::Bf16,
            "F16" => DType::F16,
            "I32" => DType::I32,
            "I64" => DType::I64,
            "U8" => DType::U8,
            "BOOL" => DType::Bool,
            _ => {
                return Err(Error::bad(format!("the element type {dtype} is not supported")).help(
                    "use tensors of F32, BF16, F16, I64, I32, U8 or BOOL; for a model, its bf16, f16 or f32 release",
                ));
            }
        };
        let bytes = shape.iter().try_fold(dtype.bytes() as u64, |bytes, &size| bytes.checked_mul(size as u64));
        match bytes.filter(|&bytes| end.checked_sub(start) == Some(bytes) && end.checked_add(data).is_some()) {
            Some(bytes) => Ok(Self { dtype, shape, offset: data + start, bytes }),
            None => Err(Error::bad(format!("the bytes {start}..{end} do not suit {dtype}{shape:?}")).help(AGAIN)),
        }
    }
}
