//! What the user should know of records that are not trained on as they might expect.

use std::collections::BTreeSet;

/// A file of free-form records could have any number of field names.
const MOST_FIELDS: usize = 12;

#[derive(Default)]
pub(crate) struct Notes {
    /// Each note, with the first record that it holds for and the number of them.
    counted: Vec<(&'static str, usize, usize)>,
    unused_fields: BTreeSet<String>,
    pub(crate) of_tokenizer: Option<String>,
}

impl Notes {
    pub(crate) fn add(&mut self, note: &'static str, record: usize) {
        match self.counted.iter_mut().find(|(known, ..)| *known == note) {
            Some((.., count)) => *count += 1,
            None => self.counted.push((note, record, 1)),
        }
    }

    pub(crate) fn add_unused_field(&mut self, name: &str) {
        if self.unused_fields.len() < MOST_FIELDS && !self.unused_fields.contains(name) {
            self.unused_fields.insert(name.to_owned());
        }
    }

    /// `place` names a record by its number.
    pub(crate) fn lines(&self, place: impl Fn(usize) -> String) -> Vec<String> {
        let mut lines = Vec::from_iter(self.of_tokenizer.clone());
        for &(note, first, count) in &self.counted {
            let others = if count > 1 { format!(" ({count} such records in all)") } else { String::new() };
            lines.push(format!("{}: {note}{others}", place(first)));
        }
        if !self.unused_fields.is_empty() {
            let names: Vec<String> =
                self.unused_fields.iter().map(|name| format!("`{}`", name.escape_debug())).collect();
            lines.push(format!("these fields of the data have no effect: {}", names.join(", ")));
        }
        lines
    }
}
