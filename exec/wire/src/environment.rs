//! The variables through which launchers describe a job.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;

/// A copy of the environment. It has no `Debug`, since it may hold the job's secret.
pub(crate) struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub(crate) fn of_this_process() -> Self {
        Self(env::vars_os().collect())
    }

    /// From words such as `RANK=1`. A later one replaces an earlier one of the same name.
    #[cfg(test)]
    pub(crate) fn parse(words: &str) -> Self {
        let pairs = words.split_whitespace().filter_map(|word| word.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// A variable without the spaces around it. An empty one counts as unset.
    pub(crate) fn bytes(&self, name: &str) -> Option<&[u8]> {
        let value = self.0.get(&OsString::from(name))?;
        Some(value.as_encoded_bytes().trim_ascii()).filter(|bytes| !bytes.is_empty())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.bytes(name).is_some()
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.bytes(name)?).ok()
    }

    pub(crate) fn number(&self, name: &str) -> Option<usize> {
        self.text(name)?.parse().ok()
    }
}
