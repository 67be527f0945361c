//! Decoding as tokens arrive.
//!
//! A token has no text of its own: it may hold part of a character, and SentencePiece drops the space that starts a
//! text. So new tokens are decoded behind the ones before them, and the stream returns what they added.

use super::Tokenizer;
use crate::error::{Error, Result};

/// Turns generated tokens into text, piece by piece. [`Tokenizer::stream`] makes one.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// The latest tokens. The first `settled` end on a whole character, and are there only as context.
    window: Vec<u32>,
    settled: usize,
    /// The start of the window's text, which the caller already has. It is decoded when first needed.
    known: Option<String>,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, window: prompt.to_vec(), settled: prompt.len(), known: None }
    }

    /// Adds a token, and returns the text that it completes. That is empty in the middle of a character.
    pub fn push(&mut self, id: u32) -> Result<String, Error> {
        self.window.push(id);
        let text = self.tokenizer.decode(&self.window)?;
        let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let new = self.beyond_known(whole)?;
        if new.is_empty() {
            return Ok(new);
        }
        if whole.len() == text.len() {
            self.window.drain(..self.settled);
            (self.settled, self.known) = (self.window.len(), None);
        } else {
            self.known = Some(whole.to_owned());
        }
        Ok(new)
    }

    /// Returns what was held back: U+FFFD for a character that was never completed.
    pub fn finish(mut self) -> Result<String, Error> {
        let text = self.tokenizer.decode(&self.window)?;
        self.beyond_known(&text)
    }

    fn beyond_known(&mut self, text: &str) -> Result<String> {
        let known = match self.known.take() {
            Some(known) => known,
            None => self.tokenizer.decode(&self.window[..self.settled])?,
        };
        let common: usize =
            text.chars().zip(known.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
        self.known = Some(known);
        Ok(text[common..].to_owned())
    }
}
