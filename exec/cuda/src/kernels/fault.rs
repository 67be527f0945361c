//! Bad input that a kernel meets, such as an id outside its table. The kernel records it and goes on, within its
//! tensors, and the host reads the record after the run.

use std::mem::offset_of;

use bytemuck::pod_read_unaligned;
use shardwright_ir::Error;

use super::Address;
use super::abi::{enums, structs};

/// The bytes of a rank's record of a fault. They are zero until a kernel meets bad input.
pub const FAULT_BYTES: usize = size_of::<Fault>();

enums! {
    Cause { Id, Index, Position, Label, Gathered, Attended, DivisionByZero, OutOfTurn }
}

structs! {
    /// Instructions count from 1 here.
    Fault { instruction: i32, cause: Cause, value: i64, bound: i64 }

    Alarm { record: Address, instruction: i32 }
}

/// The index of the instruction that met bad input, if any did, and the error in the words of the CPU's kernels.
pub fn fault(record: &[u8; FAULT_BYTES]) -> Option<(usize, Error)> {
    let [instruction, cause] = [offset_of!(Fault, instruction), offset_of!(Fault, cause)]
        .map(|offset| pod_read_unaligned::<i32>(&record[offset..][..4]));
    let [value, bound] = [offset_of!(Fault, value), offset_of!(Fault, bound)]
        .map(|offset| pod_read_unaligned::<i64>(&record[offset..][..8]));
    let instruction = usize::try_from(instruction).ok()?.checked_sub(1)?;
    let outside = |what: &str| format!("{what} {value} is out of range: it must be at least 0 and below {bound}");
    let texts = [
        (Cause::Id, outside("id")),
        (Cause::Index, outside("index")),
        (Cause::Position, outside("position")),
        (Cause::Label, outside("label")),
        (Cause::Gathered, format!("the index {value} is out of range for a dim of {bound}")),
        (Cause::Attended, format!("position {value} is outside the {bound} keys")),
        (
            Cause::OutOfTurn,
            format!("position {value} should be {bound}: a sliding window's cache needs consecutive positions"),
        ),
        (Cause::DivisionByZero, "an integer is divided by zero".to_owned()),
    ];
    let text = texts.into_iter().find(|text| text.0 as i32 == cause).map(|text| text.1);
    Some((instruction, Error::new(text.unwrap_or_else(|| "a kernel met bad input".to_owned()))))
}
