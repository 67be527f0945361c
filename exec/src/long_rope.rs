//! Refuses a short text in a program that has LongRoPE's frequencies for long ones.

use shardwright_ir::{Error, Op, Tensor};
use shardwright_passes::{Action, Program};

use crate::rewind::integers;

/// The position that some sequence of each run must reach.
pub(crate) struct LongRopeCheck(usize);

impl LongRopeCheck {
    pub(crate) fn of(program: &Program) -> Option<Self> {
        let least_positions = program.instructions().iter().filter_map(|step| match step.action {
            Action::Compute(Op::Rotary { part, .. }) => Some(part?.least_position),
            _ => None,
        });
        least_positions.max().filter(|&position| position > 0).map(Self)
    }

    pub(crate) fn check(&self, inputs: &[(&str, &Tensor)]) -> Result<(), Error> {
        let Self(original) = *self;
        let length = integers(inputs, "positions").iter().max().map_or(0, |&last| i64::from(last) + 1);
        if length > original as i64 {
            return Ok(());
        }
        let cause = format!(
            "the text has {length} tokens, and the plan has the model's rotary frequencies for over {original}"
        );
        Err(Error::new(cause)
            .with_help(format!("plan again, with a --seq and --max-new-tokens of at most {original} in all")))
    }
}
