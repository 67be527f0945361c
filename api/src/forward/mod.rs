//! One forward pass of a model: its sizes, and its inputs.

mod dims;
mod inputs;
mod seeded;

use shardwright_models::ForwardShape;

pub(crate) use self::dims::Dims;
pub(crate) use self::inputs::{conform, is_language, token_ids};
pub(crate) use self::seeded::seeded_inputs;

/// The sizes and the type, as one line of a report.
pub(crate) fn describe(shape: &ForwardShape, micro_batches: Option<usize>) -> String {
    let dims = shape.dims.iter().map(|(name, length)| format!("{name}={length}, "));
    let values = shape.values.iter().map(|(name, tensor)| format!("{name}={}, ", inputs::brief(tensor)));
    let work = match micro_batches {
        None => "one forward pass,".to_owned(),
        Some(1) => "training on".to_owned(),
        Some(count) => format!("training on {count} micro-batches of"),
    };
    format!("{work} {}{}", dims.chain(values).collect::<String>(), shape.dtype)
}
