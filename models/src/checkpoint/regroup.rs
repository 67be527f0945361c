//! Weights that are published in other pieces than the graph has them in, such as one tensor for each expert.

use shardwright_base::ensure;

use super::{Checkpoint, Piece, Stored};
use crate::error::{Error, Result};

/// A tensor's name and shape.
pub(crate) struct Named {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
}

/// Two lists of tensors that have the same elements, in the same order.
pub(crate) struct Regrouping {
    pub(crate) weights: Vec<Named>,
    pub(crate) published: Vec<Named>,
}

impl Named {
    pub(crate) fn new(name: String, shape: &[usize]) -> Self {
        Self { name, shape: shape.to_vec() }
    }
}

impl Checkpoint {
    /// Replaces the published tensors by the graph's weights, unless it has none of them.
    pub(crate) fn regroup(&mut self, Regrouping { weights, published }: Regrouping) -> Result<()> {
        let Some(dtype) = published.iter().find_map(|tensor| self.tensors.get(&tensor.name)).map(|stored| stored.dtype)
        else {
            return Ok(());
        };
        let help = "use the config.json that was saved with these weights";
        let mut pieces: Vec<Piece> = Vec::new();
        for Named { name, shape } in &published {
            let missing = || Error::bad(format!("the weights do not match the config: {name} is missing")).help(help);
            let stored = self.tensors.remove(name).ok_or_else(missing)?;
            ensure!(
                stored.shape == *shape && stored.dtype == dtype,
                "the weights do not match the config: {name} is {}{:?}, not {dtype}{shape:?}", stored.dtype, stored.shape;
                "{help}"
            );
            pieces.extend(stored.pieces);
        }
        pieces.reverse();
        for Named { name, shape } in weights {
            ensure!(!self.has(&name), "the weights have {name} twice, once as {}", published[0].name; "save the model again");
            let bytes = (shape.iter().product::<usize>() * dtype.bytes()) as u64;
            self.tensors.insert(name, Stored { dtype, shape, pieces: take(&mut pieces, bytes) });
        }
        Ok(())
    }
}

/// Takes so many bytes off pieces that come in reverse, and counts their starts anew.
fn take(reversed: &mut Vec<Piece>, bytes: u64) -> Vec<Piece> {
    let mut taken = Vec::new();
    let mut start = 0;
    while let Some(next) = reversed.last_mut().filter(|_| start < bytes) {
        let length = next.bytes.min(bytes - start);
        taken.push(Piece { start, bytes: length, ..*next });
        start += length;
        next.offset += length;
        next.bytes -= length;
        if next.bytes == 0 {
            reversed.pop();
        }
    }
    taken
}
