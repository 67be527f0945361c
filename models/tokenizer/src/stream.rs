//! Decoding as tokens arrive.
//!
//! A token has no text of its own: it may hold part of a character, and SentencePiece drops the space that starts a
//! text. So new tokens are decoded behind the ones before them, and the stream returns what they added.

use std::char::REPLACEMENT_CHARACTER;

use shardwright_model_files::error::{Error, Result};

use super::Tokenizer;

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
    pub(crate) fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, window: prompt.to_vec(), settled: prompt.len(), known: None }
    }

    /// Adds a token, and returns the text that it completes. That is empty in the middle of a character.
    pub fn push(&mut self, id: u32) -> Result<String, Error> {
        self.window.push(id);
        let (text, known) = self.decode()?;
        let whole = text.trim_end_matches(REPLACEMENT_CHARACTER);
        let new = whole.get(known..).unwrap_or_default();
        if !new.is_empty() && whole.len() == text.len() {
            self.window.drain(..self.settled);
            (self.settled, self.known) = (self.window.len(), None);
        } else if !new.is_empty() {
            self.known = Some(whole.to_owned());
        }
        Ok(new.to_owned())
    }

    /// Returns what was held back: U+FFFD for a character that was never completed.
    pub fn finish(mut self) -> Result<String, Error> {
        let (text, known) = self.decode()?;
        Ok(text[known..].to_owned())
    }

    /// The window's text, and how many of its bytes the caller already has.
    fn decode(&mut self) -> Result<(String, usize)> {
        let (context, fresh) = self.window.split_at(self.settled);
        let known = match &mut self.known {
            Some(known) => known,
            unknown => unknown.insert(self.tokenizer.decode(context)?),
        };
        let mut text = self.tokenizer.decode(&self.window)?;
        // One stray byte makes SentencePiece's decoder spoil its whole run of bytes, finished characters too.
        if !text.starts_with(&**known) && !known.ends_with(REPLACEMENT_CHARACTER) {
            text = format!("{known}{}", self.tokenizer.decode(fresh)?);
        }
        let common = text.chars().zip(known.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
        Ok((text, common))
    }
}
