//! Greedy decoding's choice of a token, so that only that leaves the GPU.

use shardwright_ir::DType;

use super::abi::structs;
use super::common::Data;
use super::modules::entry;
use super::step::Patch;
use super::{Address, ENOUGH_BLOCKS, Script, THREADS};

/// A row is cut into parts only if each thread is left with so many logits.
const LEAST_LOGITS: usize = 4;

structs! {
    Likeliest { rows: usize, length: usize, logits: Data, out: Address }
}

impl Script {
    /// Finds the largest of each part of each row of some logits. Returns where it leaves them, and the parts of a row. Each
    /// is an f32, and its index in the row as a u32.
    ///
    /// It does nothing unless the workspace has room for all.
    pub fn likeliest(&mut self, logits: Address, dtype: DType, [rows, length]: [usize; 2]) -> Option<(Address, usize)> {
        let (out, bytes) = self.room();
        let parts = (ENOUGH_BLOCKS / rows).min(length / (LEAST_LOGITS * THREADS)).max(1);
        let likeliest = Likeliest { rows, length, logits: Data::new(logits, dtype), out };
        (8 * rows * parts <= bytes).then(|| {
            self.launch_patched(entry::likeliest, [rows, parts], likeliest, Patch::None);
            (out, parts)
        })
    }
}
