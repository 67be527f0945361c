//! A model's files, the fields of those that are JSON, and the error of all that reads them.

pub mod error;
#[expect(missing_docs, reason = "the crate is internal, and its names say enough")]
pub mod files;
#[expect(missing_docs, reason = "as above")]
pub mod json;
