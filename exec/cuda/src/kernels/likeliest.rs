//! Greedy decoding's choice of a token, so that only that leaves the GPU.

use shardwright_ir::DType;

use super::abi::structs;
use super::common::Data;
use super::modules::entry;
use super::{Address, Script};

structs! {
    Likeliest { rows: usize, length: usize, logits: Data, out: Address }
}

impl Script {
    /// Finds the largest of each row of some logits. Returns where it leaves them: for each row an f32, and its index as a u32.
    ///
    /// It does nothing unless the workspace has room for all rows.
    pub fn likeliest(&mut self, logits: Address, dtype: DType, [rows, length]: [usize; 2]) -> Option<Address> {
        let (out, bytes) = self.room();
        (8 * rows <= bytes).then(|| {
            self.launch(entry::likeliest, rows, Likeliest { rows, length, logits: Data::new(logits, dtype), out });
            out
        })
    }
}
