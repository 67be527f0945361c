//! A text file of any size, line by line, whatever editor or shell wrote it.

use std::io::BufRead;

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use shardwright_base::Error;

/// A longer line comes in several pieces.
pub(crate) const PIECE_BYTES: usize = 1 << 16;
const NOT_TEXT: &str = "save it as UTF-8; if it is compressed, unpack it, or end its name in .gz if that is its format";

/// Reads UTF-8, or the UTF-16 that PowerShell writes. As in Python's text mode, CRLF and CR both become LF.
pub(crate) struct Lines {
    bytes: Box<dyn BufRead>,
    decoder: Decoder,
    /// The text that has been decoded, and how much of it has been handed out.
    decoded: String,
    taken: usize,
    /// What follows `decoded`, once that is known to be no more text.
    end: Option<Result<(), Error>>,
    /// The line of the latest piece, from 1.
    line: usize,
    at_line_start: bool,
    after_cr: bool,
}

impl Lines {
    pub(crate) fn new(bytes: Box<dyn BufRead>) -> Self {
        let (decoder, decoded) = (UTF_8.new_decoder(), String::with_capacity(PIECE_BYTES));
        Self { bytes, decoder, decoded, taken: 0, end: None, line: 0, at_line_start: true, after_cr: false }
    }

    pub(crate) fn line(&self) -> usize {
        self.line
    }

    /// The start of the file: half a piece at least, or all of its text. Call it before any piece is taken.
    pub(crate) fn head(&mut self) -> &str {
        while self.decoded.len() < PIECE_BYTES / 2 && self.end.is_none() {
            self.decode_more();
        }
        &self.decoded
    }

    /// Appends the rest of a line with its LF, or about [`PIECE_BYTES`] of it. False at the end of the file.
    pub(crate) fn piece(&mut self, text: &mut String) -> Result<bool, Error> {
        let start = text.len();
        self.line += usize::from(self.at_line_start);
        while text.len() - start < PIECE_BYTES {
            let Some(character) = self.character()? else { break };
            let after_cr = std::mem::replace(&mut self.after_cr, character == '\r');
            match character {
                '\n' if after_cr => continue,
                // Files that were joined have a byte-order mark at the start of each part.
                '\u{feff}' if self.at_line_start => continue,
                '\0' => return Err(Error::bad("this is not text: it has a zero byte").help(NOT_TEXT)),
                '\r' => text.push('\n'),
                other => text.push(other),
            }
            self.at_line_start = matches!(character, '\r' | '\n');
            if self.at_line_start {
                break;
            }
        }
        Ok(text.len() > start)
    }

    fn character(&mut self) -> Result<Option<char>, Error> {
        loop {
            if let Some(character) = self.decoded[self.taken..].chars().next() {
                self.taken += character.len_utf8();
                return Ok(Some(character));
            }
            if let Some(end) = &self.end {
                return end.clone().map(|()| None);
            }
            self.decoded.clear();
            self.taken = 0;
            self.decode_more();
        }
    }

    fn decode_more(&mut self) {
        let bytes = match self.bytes.fill_buf() {
            Ok(bytes) => bytes,
            Err(error) => return self.end = Some(Err(Error::bad(format!("cannot read it: {error}")))),
        };
        let is_last = bytes.is_empty();
        let (result, read) = self.decoder.decode_to_string_without_replacement(bytes, &mut self.decoded, is_last);
        self.bytes.consume(read);
        self.end = match result {
            DecoderResult::Malformed(..) => Some(Err(Error::bad("this is not UTF-8 text").help(NOT_TEXT))),
            DecoderResult::InputEmpty if is_last => Some(Ok(())),
            DecoderResult::InputEmpty | DecoderResult::OutputFull => None,
        };
    }
}
