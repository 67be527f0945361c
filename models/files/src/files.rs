//! Where a model's files come from.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use shardwright_base::files::list;
use shardwright_hub::Repo;

use crate::error::{Error, Result};
use crate::json::Fields;

/// The files of one model, by their names inside it.
#[derive(Clone, Debug)]
pub enum Files {
    Folder(PathBuf),
    Hub(Arc<Repo>),
    /// Only these files of a folder, each by its name and its path.
    Listed(PathBuf, BTreeMap<String, PathBuf>),
}

impl Files {
    /// A file that is already on this machine.
    pub fn local(&self, name: &str) -> Option<PathBuf> {
        match self {
            // A dangling link counts, so that reading it fails and it is not mistaken for an absent optional file.
            Self::Folder(folder) => Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok()),
            Self::Hub(repo) => repo.cached(name),
            Self::Listed(_, paths) => paths.get(name).cloned(),
        }
    }

    /// A file that the model may lack, downloaded if need be.
    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(_) | Self::Listed(..) => Ok(self.local(name)),
            Self::Hub(repo) => Ok(repo.fetch(name)?),
        }
    }

    /// The fields of a JSON file, or none if the model lacks it.
    pub fn optional_fields(&self, name: &str) -> Result<Fields> {
        self.optional(name)?.map_or_else(|| Ok(Fields::default()), |path| Fields::read(&path))
    }

    /// A file that the model must have, downloaded if need be. `help` is the way out if it has none.
    pub fn required(&self, name: &str, help: &str) -> Result<PathBuf> {
        self.optional(name)?.ok_or_else(|| self.missing(name, help))
    }

    pub fn missing(&self, name: &str, help: &str) -> Error {
        match self {
            Self::Folder(folder) | Self::Listed(folder, _) => {
                Error::bad(format!("{} has no {name}", folder.display())).help(help)
            }
            Self::Hub(repo) => repo.missing(name, help).into(),
        }
    }

    /// Whether there are weights in any format, so that ones we cannot read are never taken for none.
    pub fn has_weights(&self) -> bool {
        const ENDINGS: [&str; 9] =
            [".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"];
        match self {
            Self::Folder(folder) => list(folder).iter().any(|name| ENDINGS.iter().any(|ending| name.ends_with(ending))),
            Self::Hub(_) => true,
            Self::Listed(..) => false,
        }
    }
}
