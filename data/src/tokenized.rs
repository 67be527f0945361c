//! A record that has been tokenized already: `input_ids`, with its labels, masks and packing.

use std::ops::Range;

use shardwright_base::Error;

use crate::IGNORED;
use crate::fields::Fields;

/// transformers' label for a token that is not a target.
const NO_TARGET: i64 = -100;
/// TRL's columns in which a 0 takes a token out of the loss.
const LOSS_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];

/// Tokens that attend to each other. Each label is that of the token in the same place, as in transformers.
pub(crate) struct Sequence {
    pub(crate) ids: Vec<u32>,
    pub(crate) labels: Vec<u32>,
}

/// The sequences of a record with these `input_ids`: one, or each of those that are packed into it.
pub(crate) fn sequences(ids: &[i64], fields: &mut Fields, vocabulary: usize) -> Result<Vec<Sequence>, Error> {
    let lengths = fields.integers("seq_lengths")?;
    let mut column = |name: &str| match fields.integers(name)? {
        Some(list) if list.len() != ids.len() => {
            let cause = format!("`{name}` has {} entries, and `input_ids` has {}", list.len(), ids.len());
            Err(Error::bad(cause).help("give one for each token, in the same place and not shifted"))
        }
        list => Ok(list),
    };
    let mut labels = column("labels")?.unwrap_or_else(|| ids.to_vec());
    for name in LOSS_MASKS {
        apply_mask(name, &column(name)?.unwrap_or_default(), &mut labels)?;
    }
    let real = column("attention_mask")?.map_or(Ok(0..ids.len()), |mask| unpadded(&mask))?;
    if real.len() < 2 {
        return Err(Error::bad(format!("`input_ids` needs at least 2 tokens, and has {}", real.len()))
            .help("remove the line: a token's target is the one after it"));
    }
    let spans = match (lengths, column("position_ids")?) {
        (Some(lengths), _) => spans_of_lengths(&lengths, real)?,
        (None, Some(positions)) => spans_of_positions(&positions, real)?,
        (None, None) => vec![real],
    };

    let token = |field: &str, id: i64| {
        u32::try_from(id).ok().filter(|&id| (id as usize) < vocabulary).ok_or_else(|| {
            Error::bad(format!("the token {id} in `{field}` is outside the vocabulary of {vocabulary}"))
                .help("tokenize with this model's tokenizer; only `labels` may hold -100")
        })
    };
    let label = |&id: &i64| if id == NO_TARGET { Ok(IGNORED) } else { token("labels", id) };
    let sequence = |span: Range<usize>| {
        Ok(Sequence {
            ids: ids[span.clone()].iter().map(|&id| token("input_ids", id)).collect::<Result<_, _>>()?,
            labels: labels[span].iter().map(label).collect::<Result<_, _>>()?,
        })
    };
    spans.into_iter().map(sequence).collect()
}

fn apply_mask(name: &str, mask: &[i64], labels: &mut [i64]) -> Result<(), Error> {
    for (&bit, label) in mask.iter().zip(labels) {
        match bit {
            0 => *label = NO_TARGET,
            1 => {}
            _ => {
                return Err(Error::bad(format!("`{name}` holds {bit}"))
                    .help("give 1 for a token to learn, and 0 for any other"));
            }
        }
    }
    Ok(())
}

/// The tokens between the padding on either side.
fn unpadded(mask: &[i64]) -> Result<Range<usize>, Error> {
    let start = mask.iter().take_while(|&&bit| bit == 0).count();
    let end = start + mask[start..].iter().take_while(|&&bit| bit == 1).count();
    if mask[end..].iter().any(|&bit| bit != 0) {
        return Err(Error::bad("`attention_mask` is not one run of ones between zeros")
            .help("only padding can be masked; use `labels` of -100 to leave tokens out of the loss"));
    }
    Ok(start..end)
}

fn spans_of_lengths(lengths: &[i64], real: Range<usize>) -> Result<Vec<Range<usize>>, Error> {
    let wrong = || {
        Error::bad(format!("`seq_lengths` does not add up to the {} tokens of `input_ids`", real.len()))
            .help("give the length of each sequence that is packed into the record, or remove the field")
    };
    let mut spans = Vec::new();
    let mut start = real.start;
    for &length in lengths {
        let end = start.saturating_add(usize::try_from(length).map_err(|_| wrong())?);
        spans.push(start..end);
        start = end;
    }
    if start == real.end { Ok(spans) } else { Err(wrong()) }
}

/// A packed sequence starts wherever the positions start again.
fn spans_of_positions(positions: &[i64], real: Range<usize>) -> Result<Vec<Range<usize>>, Error> {
    let mut spans: Vec<Range<usize>> = Vec::new();
    for index in real {
        match spans.last_mut() {
            _ if positions[index] == 0 => spans.push(index..index + 1),
            Some(span) if positions[index] == span.len() as i64 => span.end += 1,
            _ => {
                return Err(Error::bad(format!("`position_ids` jumps to {} at entry {index}", positions[index]))
                    .help("count up from 0 in each sequence, or remove the field"));
            }
        }
    }
    Ok(spans)
}
