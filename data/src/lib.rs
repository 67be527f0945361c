//! Training data: read and checked whole, and then served in order.
//!
//! The data is a row of documents, each a run of tokens. A place in it is a token's index, so it means the same under
//! any batch size or sequence length. A document that is longer than a sequence is served as several, each of which
//! starts at the last target of the one before: every token but a document's first is a target exactly once.
//!
//! This crate is internal, and may change in any release.

mod lines;
mod record;
mod text;

use std::ops::Range;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use shardwright_base::Error;
use shardwright_ir::Tensor;
use shardwright_models::{Model, Tokenizer};

use self::lines::{Lines, PIECE_BYTES};
use self::record::Record;
use self::text::Encoder;

const MAX_TOKENS: usize = 1 << 30;
const MAX_RECORD_BYTES: usize = 16 << 20;
/// The label of a token that is not a target. As an `i32` it is negative, which the graph ignores.
const IGNORED: u32 = u32::MAX;

/// All of a data file's tokens and labels.
#[derive(Default)]
pub struct Data {
    path: PathBuf,
    ids: Vec<u32>,
    /// Each token's label. Those past the end are their own, so data with no `labels` needs none.
    labels: Vec<u32>,
    /// Where each document ends. Each has at least two tokens.
    ends: Vec<usize>,
    /// The most positions of any line of `input_ids`, which may not be cut, and the first line that has so many.
    longest_ids: (usize, usize),
    /// The most positions of any text.
    longest_text: usize,
    /// How many lines of `text` have too few tokens for a target, and the first of them.
    passed_over: (usize, usize),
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
        let (mut lines, mut data) = (Lines::open(path)?, Self { path: path.to_owned(), ..Self::default() });
        data.fill(&mut lines, model).map_err(|error| error.within(data.place(lines.line())))?;
        let shown = path.display();
        if data.ends.is_empty() {
            return Err(Error::bad(format!("{shown}, line 1: the data is empty, or has no text of 2 tokens or more"))
                .help("give plain text, or JSON Lines with `text` or `input_ids`"));
        }
        let starts = [0].into_iter().chain(data.ends.iter().copied());
        if starts.zip(&data.ends).all(|(start, &end)| (start + 1..end).all(|at| data.label(at) == IGNORED)) {
            return Err(Error::bad(format!("{shown} has nothing to learn from: the label of every target is -100"))
                .help("give the tokens to learn their own ids as labels"));
        }
        Ok(data)
    }

    fn fill(&mut self, lines: &mut Lines, model: &Model) -> Result<(), Error> {
        let mut text = String::new();
        while text.len() < MAX_RECORD_BYTES && text.trim_start().is_empty() && lines.piece(&mut text)? {}
        if text.trim_start().is_empty() && text.len() < MAX_RECORD_BYTES {
            return Ok(());
        }
        let ending = self.path.extension().unwrap_or_default().to_ascii_lowercase();
        if ["jsonl", "ndjson", "json"].iter().any(|known| ending == *known) || Record::is_meant(&text) {
            return self.fill_records(lines, text.trim_start_matches('\n').to_owned(), model);
        }
        let tokenizer = tokenizer(model)?;
        let mut encoder = Encoder::new(&tokenizer);
        while !text.is_empty() {
            while text.len() < PIECE_BYTES / 2 && lines.piece(&mut text)? {}
            encoder.push(&text, &mut self.ids)?;
            self.check_size()?;
            text.clear();
            lines.piece(&mut text)?;
        }
        self.end_text(1);
        Ok(())
    }

    /// `line` holds the start of the first record.
    fn fill_records(&mut self, lines: &mut Lines, mut line: String, model: &Model) -> Result<(), Error> {
        let mut opened = None;
        while !line.is_empty() {
            while !line.ends_with('\n') && lines.piece(&mut line)? {
                if line.len() > MAX_RECORD_BYTES {
                    return Err(Error::bad(format!(
                        "the line is longer than the limit of {} MiB",
                        MAX_RECORD_BYTES >> 20
                    ))
                    .help("split it, or give the text as a plain file, whose lines may have any length"));
                }
            }
            match (!line.trim().is_empty()).then(|| Record::parse(&line, model.vocabulary())).transpose()? {
                None => {}
                Some(Record::Text(text)) => {
                    let tokenizer = opened.take().map_or_else(|| tokenizer(model), Ok)?;
                    Encoder::new(opened.insert(tokenizer)).push(&text, &mut self.ids)?;
                    self.end_text(lines.line());
                }
                Some(Record::Tokens { ids, labels }) => {
                    if let Some(labels) = labels.filter(|labels| *labels != ids) {
                        self.labels.extend(&self.ids[self.labels.len()..]);
                        self.labels.extend(labels);
                    }
                    if ids.len() - 1 > self.longest_ids.0 {
                        self.longest_ids = (ids.len() - 1, lines.line());
                    }
                    self.ids.extend(ids);
                    self.ends.push(self.ids.len());
                }
            }
            self.check_size()?;
            line.clear();
            lines.piece(&mut line)?;
        }
        Ok(())
    }

    fn end_text(&mut self, line: usize) {
        let start = self.ends.last().copied().unwrap_or(0);
        if self.ids.len() < start + 2 {
            self.ids.truncate(start);
            let (count, first) = self.passed_over;
            self.passed_over = (count + 1, if count == 0 { line } else { first });
            return;
        }
        self.longest_text = self.longest_text.max(self.ids.len() - start - 1);
        self.ends.push(self.ids.len());
    }

    fn check_size(&self) -> Result<(), Error> {
        if self.ids.len() <= MAX_TOKENS {
            return Ok(());
        }
        Err(Error::bad(format!("the data has more than the limit of {MAX_TOKENS} tokens"))
            .help("split the file, and go on from one part to the next with --save and --resume"))
    }

    fn place(&self, line: usize) -> String {
        format!("{}, line {line}", self.path.display())
    }

    fn label(&self, at: usize) -> u32 {
        self.labels.get(at).copied().unwrap_or(self.ids[at])
    }

    /// What the user should know of lines that are not trained on.
    pub fn note(&self) -> Option<String> {
        let (count, first) = self.passed_over;
        let others = if count > 1 { format!(" ({count} such lines in all)") } else { String::new() };
        (count > 0)
            .then(|| format!("{}: the text has no token to predict, and is passed over{others}", self.place(first)))
    }

    /// The sequence length that holds every line of `input_ids`, and every text of up to `cap` positions.
    pub fn seq(&self, cap: usize) -> usize {
        self.longest_ids.0.max(self.longest_text.min(cap))
    }

    /// Fails if a line of `input_ids` has more than `most` positions, which `limit` puts in words.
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
        let (mut ids, mut labels) = (vec![0; rows * tokens], vec![IGNORED.cast_signed(); rows * tokens]);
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

fn tokenizer(model: &Model) -> Result<Tokenizer, Error> {
    model.tokenizer().map_err(|error| match Error::from(error) {
        error if model.has_files() => error,
        error => error.help(r#"give token ids as JSON Lines, such as {"input_ids": [1, 2, 3]}, or a model's folder"#),
    })
}

#[cfg(test)]
mod tests;
