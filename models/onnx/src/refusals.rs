//! All that a file has and we do not support, gathered into one error.

use std::collections::BTreeMap;

use shardwright_base::{Error, Result};

#[derive(Default)]
pub(super) struct Refusals {
    /// Each feature, with how often it occurs and where it first does.
    features: BTreeMap<String, (usize, String)>,
    is_old: bool,
    calls_functions: bool,
}

impl Refusals {
    pub(super) fn add(&mut self, feature: String, place: &str) {
        self.features.entry(feature).or_insert_with(|| (0, place.to_owned())).0 += 1;
    }

    /// Adds something that a later opset would mend.
    pub(super) fn add_old(&mut self, feature: String, place: &str) {
        self.is_old = true;
        self.add(feature, place);
    }

    /// Adds a call of a function that the file itself defines.
    pub(super) fn add_function(&mut self, name: &str, place: &str) {
        self.calls_functions = true;
        self.add(format!("the function {name}"), place);
    }

    pub(super) fn check(self) -> Result<()> {
        if self.features.is_empty() {
            return Ok(());
        }
        let line = |(feature, (count, first)): (&String, &(usize, String))| {
            let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            format!("\n  {}, at `{}`{more}", printable(feature), printable(first))
        };
        let help = if self.calls_functions {
            "expand the file's functions into their ops, in Python: import onnx.inliner; \
             onnx.save(onnx.inliner.inline_local_functions(onnx.load(OLD)), NEW)"
        } else if self.is_old {
            "export the model at the opset named or a later one, or upgrade it with onnx.version_converter"
        } else {
            "export the model without these, in f32, f16 or bf16; docs/onnx.md lists what is supported"
        };
        let lines: String = self.features.iter().map(line).collect();
        Err(Error::bad(format!("the model uses what is not supported:{lines}")).help(help))
    }
}

/// A name from the file, cut short and with nothing in it that a terminal would obey.
fn printable(text: &str) -> String {
    text.chars().take(160).map(|c| if c.is_control() { '?' } else { c }).collect()
}
