//! The name and the version with which a plan for another engine begins.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use shardwright_base::files::read_text;
use shardwright_base::{Error, ensure};

/// A format of JSON files.
pub struct Format {
    pub(crate) name: &'static str,
    pub(crate) version: u64,
    /// What such a file holds, and how to make one.
    pub(crate) what: &'static str,
    pub(crate) remake: &'static str,
}

#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

/// The text of a plan file of any format.
pub fn read_plan_text(path: &Path) -> Result<String, Error> {
    read_text(path, crate::plan_file::MAX_BYTES)
}

impl Format {
    /// Whether a text says that it is of this format.
    pub fn is_that_of(&self, text: &str) -> bool {
        serde_json::from_str(text).is_ok_and(|header: Header| header.format.as_deref() == Some(self.name))
    }

    /// Reads the text of a file.
    pub fn parse<F: DeserializeOwned>(&self, text: &str) -> Result<F, Error> {
        let Self { version: latest, what, remake, .. } = *self;
        let unreadable = |error| Error::bad(format!("not a valid plan file: {error}")).help(remake);
        let Header { format, version } = serde_json::from_str(text).map_err(unreadable)?;
        ensure!(format.as_deref() == Some(self.name), "not {what}"; "{remake}");
        match version {
            Some(version) if version == latest => serde_json::from_str(text).map_err(unreadable),
            Some(newer) if newer > latest => {
                let cause = format!("the plan has version {newer}, and this release reads up to {latest}");
                Err(Error::bad(cause).help("upgrade Shardwright, or plan again"))
            }
            _ => Err(Error::bad("the plan has no valid `version`").help(remake)),
        }
    }
}
