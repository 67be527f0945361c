//! Training data: read and checked whole, and then served in order.
//!
//! The data is a row of documents, each a run of tokens. A place in it is a token's index, so it means the same under
//! any batch size or sequence length. A document that is longer than a sequence is served as several, each of which
//! starts at the last target of the one before: every token but a document's first is a target exactly once.
//!
//! This crate is internal, and may change in any release.

mod fields;
mod format;
mod json;
mod lines;
mod notes;
mod read;
mod record;
mod text;
mod tokenized;

use std::ops::Range;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use shardwright_base::Error;
use shardwright_ir::Tensor;
use shardwright_models::{Model, PADDING_LABEL};

use self::notes::Notes;

/// The label of a token that is not a target. As an `i32` it is negative, which the graph ignores.
const IGNORED: u32 = u32::MAX;

/// All of a data file's tokens and labels.
#[derive(Default)]
pub struct Data {
    path: PathBuf,
    /// Whether its records go by their number, and not by their line.
    is_array: bool,
    ids: Vec<u32>,
    /// Each token's label. Those past the end are their own, so data with no `labels` needs none.
    labels: Vec<u32>,
    /// Where each document ends. Each has at least two tokens.
    ends: Vec<usize>,
    /// The most positions of any sequence that may not be cut, which is all but a text, and the first record that has so many.
    longest_ids: (usize, usize),
    /// The most positions of any text.
    longest_text: usize,
    notes: Notes,
}

/// The inputs of one run of the graph.
pub struct MicroBatch {
    tensors: [Tensor; 3],
    /// The labels that count.
    pub targets: usize,
}

impl MicroBatch {
    /// The graph's inputs, by name.
    pub fn inputs(&self) -> [(&str, &Tensor); 3] {
        let [ids, positions, labels] = &self.tensors;
        [("input_ids", ids), ("positions", positions), ("labels", labels)]
    }
}

impl Data {
    /// Reads and checks a whole file, with the tokenizer of a model.
    pub fn read(path: &Path, model: &Model) -> Result<Self, Error> {
        let data = read::read(path, model)?;
        let shown = path.display();
        if data.ends.is_empty() {
            return Err(Error::bad(format!("{shown}, line 1: the data is empty, or has no text of 2 tokens or more"))
                .help(format!("give plain text, or JSON in which {}", record::FORMS)));
        }
        let starts = [0].into_iter().chain(data.ends.iter().copied());
        if starts.zip(&data.ends).all(|(start, &end)| (start + 1..end).all(|at| data.label(at) == IGNORED)) {
            return Err(Error::bad(format!("{shown} has nothing to learn from: every target is masked, or part of a prompt"))
                .help("give the tokens to learn their own ids as labels, or check that the chat template writes the completions"));
        }
        Ok(data)
    }

    fn place(&self, number: usize) -> String {
        format!("{}, {} {number}", self.path.display(), if self.is_array { "record" } else { "line" })
    }

    fn label(&self, at: usize) -> u32 {
        self.labels.get(at).copied().unwrap_or(self.ids[at])
    }

    /// What the user should know of how the records were read.
    pub fn notes(&self) -> Vec<String> {
        self.notes.lines(|number| self.place(number))
    }

    /// The sequence length that holds every text of up to `cap` positions, and every other record.
    pub fn seq(&self, cap: usize) -> usize {
        self.longest_ids.0.max(self.longest_text.min(cap))
    }

    /// Fails if a record other than a text has more than `most` positions, which `limit` puts in words.
    pub fn check_fits(&self, most: usize, limit: &str, help: &str) -> Result<(), Error> {
        let (positions, line) = self.longest_ids;
        if positions <= most {
            return Ok(());
        }
        let cause = format!("its {} tokens need {positions} positions, and {limit} {most}", positions + 1);
        Err(Error::bad(cause).within(self.place(line)).help(help))
    }

    /// Identifies the tokens and labels, however the file spelt them.
    pub fn digest(&self) -> String {
        let (mut hash, mut start) = (Sha256::new(), 0);
        for &end in &self.ends {
            hash.update(((end - start) as u64).to_le_bytes());
            hash.update(bytemuck::cast_slice(&self.ids[start..end]));
            hash.update(bytemuck::cast_slice(self.labels.get(start..end).unwrap_or_default()));
            start = end;
        }
        format!("{:x}", hash.finalize())
    }

    /// The positions of the sequence at `cursor`, which moves on to the next.
    fn sequence(&self, cursor: &mut usize, seq: usize) -> Range<usize> {
        // A document's last token starts no sequence.
        let document = self.ends.partition_point(|&end| end <= cursor.saturating_add(1));
        let (start, end) = match self.ends.get(document) {
            Some(&end) => (self.ends[..document].last().map_or(*cursor, |&start| start.max(*cursor)), end),
            None => (0, self.ends[0]),
        };
        *cursor = (end - 1).min(start.saturating_add(seq));
        start..*cursor
    }

    /// The next `rows` sequences, padded to the longest. No position attends to the padding, since it comes last.
    pub fn micro_batch(&self, cursor: &mut usize, rows: usize, seq: usize) -> Result<MicroBatch, Error> {
        let sequences: Vec<Range<usize>> = (0..rows).map(|_| self.sequence(cursor, seq)).collect();
        let tokens = sequences.iter().map(Range::len).max().unwrap_or(1);
        let (mut ids, mut labels) = (vec![0; rows * tokens], vec![PADDING_LABEL; rows * tokens]);
        for (row, sequence) in sequences.into_iter().enumerate() {
            for (slot, at) in (row * tokens..).zip(sequence) {
                (ids[slot], labels[slot]) = (self.ids[at].cast_signed(), self.label(at + 1).cast_signed());
            }
        }
        let targets = labels.iter().filter(|&&label| label >= 0).count();
        let positions = (0..rows * tokens).map(|at| (at % tokens) as i32).collect();
        let [ids, positions, labels] = [ids, positions, labels].map(|all| Tensor::from_i32(&[rows, tokens], &all));
        Ok(MicroBatch { tensors: [ids?, positions?, labels?], targets })
    }
}

#[cfg(test)]
mod tests;
