//! `checkpoint.json`, version 1. These types are the file format: change them only with a new version.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use shardwright_base::Error;
use shardwright_base::files::read_text;

pub(super) const NAME: &str = "checkpoint.json";
const FORMAT: &str = "shardwright-checkpoint";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 256 << 20;
pub(super) const RESTORE: &str = "restore it from a copy, or train anew without --resume, and --save to another folder";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    #[serde(flatten)]
    pub(super) run: Run,
    /// The ranks' files are in the folder `shards-<generation>`.
    pub(super) generation: u64,
    pub(super) files: Vec<RankFile>,
    pub(super) tensors: BTreeMap<String, Sharded>,
}

/// All that a run needs to go on, beside its tensors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[expect(missing_docs, reason = "docs/train.md describes the file's fields")]
pub struct Run {
    pub model: String,
    pub config: Map<String, Value>,
    pub optimizer: String,
    pub learning_rate: f32,
    pub betas: [f32; 2],
    pub epsilon: f32,
    pub weight_decay: f32,
    pub clip: Option<f32>,
    pub seed: u64,
    pub batch: usize,
    pub seq: usize,
    pub dtype: String,
    pub steps: u64,
    pub updates: u64,
    pub loss_scale: Option<f32>,
    pub good_steps: u64,
    pub data_digest: String,
    pub data_cursor: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct RankFile {
    pub(super) bytes: u64,
    pub(super) sha256: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Sharded {
    pub(super) shape: Vec<usize>,
    pub(super) shards: Vec<Piece>,
}

/// One shard of a tensor. It holds every combination of its indices, row-major, as f32.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Piece {
    pub(super) rank: usize,
    /// Where its elements start in that rank's file, in bytes.
    pub(super) offset: u64,
    /// For each dim, the indices held, as ascending half-open ranges.
    pub(super) ranges: Vec<Vec<[usize; 2]>>,
}

impl Piece {
    pub(super) fn shape(&self) -> Vec<usize> {
        self.ranges.iter().map(|ranges| ranges.iter().map(|[start, end]| end - start).sum()).collect()
    }
}

#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
    #[serde(default)]
    sha256: String,
}

impl Manifest {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let (text, shown) = (read_text(path, MAX_BYTES)?, path.display());
        let damaged = |cause: &dyn std::fmt::Display| Error::bad(format!("{shown} is damaged: {cause}")).help(RESTORE);
        let Header { format, version, sha256 } = serde_json::from_str(&text).map_err(|error| damaged(&error))?;
        if format.as_deref() != Some(FORMAT) {
            let cause = format!("{shown} is not the manifest of a Shardwright checkpoint");
            return Err(Error::bad(cause).help("give a folder that --save wrote"));
        }
        if let Some(newer) = version.filter(|&version| version > VERSION) {
            let cause = format!("{shown} has version {newer}, and this release reads up to {VERSION}");
            return Err(Error::bad(cause).help("upgrade Shardwright"));
        }
        if version != Some(VERSION) || digest(&text.replacen(&sha256, "", 1)) != sha256 {
            return Err(damaged(&"its checksum does not match"));
        }
        let manifest: Self = serde_json::from_str(&text).map_err(|error| damaged(&error))?;
        match manifest.tensors.iter().find(|(_, tensor)| !tensor.is_sound(&manifest.files)) {
            Some((name, _)) => Err(damaged(&format!("the shards of `{name}` do not make up the tensor"))),
            None => Ok(manifest),
        }
    }

    /// A field a line, and a tensor a line: indenting every range would make it ten times as long.
    pub(super) fn to_text(&self) -> String {
        let Value::Object(mut fields) = json!(self) else { unreachable!("a struct serialises as an object") };
        let tensors = fields.shift_remove("tensors").unwrap_or_default();
        let lines = |map: &Map<String, Value>, indent: &str| {
            map.iter().map(|(key, value)| format!("{indent}{}: {value}", json!(key))).collect::<Vec<_>>().join(",\n")
        };
        let (fields, tensors) = (lines(&fields, "  "), tensors.as_object().map(|all| lines(all, "    ")));
        let body = format!("{fields},\n  \"tensors\": {{\n{}\n  }}", tensors.unwrap_or_default());
        let text = |sha256: &str| {
            format!(
                "{{\n  \"format\": \"{FORMAT}\",\n  \"version\": {VERSION},\n  \"sha256\": \"{sha256}\",\n{body}\n}}\n"
            )
        };
        text(&digest(&text("")))
    }
}

/// White space is left out, so that a copy whose line ends were converted is still good.
fn digest(text: &str) -> String {
    format!("{:x}", text.split_ascii_whitespace().fold(Sha256::new(), Sha256::chain_update).finalize())
}

impl Sharded {
    /// Whether its shards lie inside it and inside their files, and have as many elements between them as it has.
    fn is_sound(&self, files: &[RankFile]) -> bool {
        let bytes = |shape: &[usize]| shape.iter().try_fold(4u64, |bytes, &size| bytes.checked_mul(size as u64));
        let ascends = |(ranges, &size): (&Vec<[usize; 2]>, &usize)| {
            ranges.as_flattened().iter().chain([&size]).is_sorted() && ranges.iter().all(|[start, end]| start < end)
        };
        let held = |piece: &Piece| {
            let inside = piece.ranges.len() == self.shape.len() && piece.ranges.iter().zip(&self.shape).all(ascends);
            let held = bytes(&inside.then(|| piece.shape())?)?;
            (piece.offset.checked_add(held)? <= files.get(piece.rank)?.bytes).then_some(held)
        };
        let total = self.shards.iter().try_fold(0u64, |total, piece| total.checked_add(held(piece)?));
        total.is_some() && total == bytes(&self.shape)
    }
}
