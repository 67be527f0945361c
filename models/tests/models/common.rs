//! What the tests share.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_models::{Error, Model, Progress};
use tempfile::TempDir;

pub(crate) const FIXTURES: [&str; 7] = ["llama2", "llama3", "mistral", "qwen2", "qwen3", "gpt2", "gpt2_bare"];

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub(crate) fn open(spec: impl AsRef<Path>) -> Result<Model, Error> {
    Model::open(spec.as_ref().to_str().unwrap(), Progress::default())
}

/// A copy of a fixture, for a test to spoil.
pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn of(name: &str) -> Self {
        let Self(folder) = Self::empty();
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub(crate) fn open(&self) -> Result<Model, Error> {
        open(self.0.path())
    }

    pub(crate) fn write(&self, file: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    pub(crate) fn remove(&self, file: &str) -> &Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    /// Replaces some fields of a JSON file.
    pub(crate) fn set(&self, file: &str, fields: Value) -> &Self {
        let mut whole: Value = serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap();
        whole.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.write(file, whole.to_string())
    }

    /// The text of an error that must be bad input, with `MODEL` for the folder.
    pub(crate) fn refusal<T: std::fmt::Debug>(&self, result: Result<T, Error>) -> String {
        let error = result.unwrap_err();
        assert!(matches!(error, Error::BadInput(_)), "{error}");
        error.to_string().replace(self.0.path().to_str().unwrap(), "MODEL")
    }
}
