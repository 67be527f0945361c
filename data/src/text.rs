//! Tokenizes a text of any length in pieces, because a tokenizer needs about a hundred times its input in memory.
//!
//! A piece is encoded with the end of the text before it, and that end is encoded alone. Where the two results part,
//! the cut had changed the tokens, so those are taken back. The outcome is that of encoding the text whole, with the
//! tokenizer's own start and end tokens once each.

use shardwright_base::Error;
use shardwright_models::Tokenizer;

use crate::lines::PIECE_BYTES;

/// Far more than a word, which is as far as a cut can matter.
const CONTEXT_BYTES: usize = 512;

/// One text, on its way to tokens.
pub(crate) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The end of what has been encoded.
    context: String,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, context: String::new() }
    }

    /// Continues the text. `ids` must end with this text's tokens so far.
    pub(crate) fn push(&mut self, mut text: &str, ids: &mut Vec<u32>) -> Result<(), Error> {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            self.piece(piece, ids)?;
            text = rest;
        }
        Ok(())
    }

    fn piece(&mut self, piece: &str, ids: &mut Vec<u32>) -> Result<(), Error> {
        let before = if self.context.is_empty() { Vec::new() } else { self.tokenizer.encode(&self.context)? };
        self.context.push_str(piece);
        let after = self.tokenizer.encode(&self.context)?;
        let same = common_prefix(&before, &after);
        if ids.ends_with(&before[same..]) {
            ids.truncate(ids.len() - (before.len() - same));
            ids.extend(&after[same..]);
        } else {
            // The cut is inside a word longer than the context, so it ends a token there.
            let alone = self.tokenizer.encode(piece)?;
            ids.extend(&alone[common_prefix(&self.tokenizer.encode("")?, &alone)..]);
        }
        self.context.drain(..self.context.floor_char_boundary(self.context.len().saturating_sub(CONTEXT_BYTES)));
        Ok(())
    }
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
