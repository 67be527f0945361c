//! Reads one rank's slice of a weight, and nothing more of it.

use shardwright_ir::{Error, Layout, Mesh, TensorType, Weights};

use crate::copy::Transfer;

/// Elements converted at a time, when a weight is stored in another type than it is held in.
const BLOCK: usize = 1 << 14;

/// Fails unless the weight exists with the graph's shape, in a type that converts to the graph's.
pub(crate) fn check(weights: &dyn Weights, name: &str, ty: &TensorType) -> Result<(), Error> {
    let (dtype, shape) = weights.describe(name)?;
    if shape[..] == ty.shape(&[])[..] && (dtype == ty.dtype() || dtype.is_float() && ty.dtype().is_float()) {
        return Ok(());
    }
    Err(Error::new(format!("the weight `{name}` is {dtype}{shape:?}, but the graph needs {ty}")))
}

pub(crate) fn read(
    weights: &dyn Weights,
    name: &str,
    (ty, layout): (&TensorType, &Layout),
    (mesh, rank): (&Mesh, usize),
    out: &mut [u8],
) -> Result<(), Error> {
    let (stored, held) = (weights.describe(name)?.0, ty.dtype());
    let block = if stored == held { 0 } else { BLOCK };
    let (mut raw, mut wide) = (vec![0u32; block], vec![0.0; block]);
    let mut run = |start: usize, out: &mut [u8]| {
        if stored == held {
            return weights.read(name, start, out);
        }
        for (index, out) in out.chunks_mut(BLOCK * held.bytes()).enumerate() {
            let count = out.len() / held.bytes();
            let raw = &mut bytemuck::cast_slice_mut(&mut raw)[..count * stored.bytes()];
            weights.read(name, start + index * BLOCK, raw)?;
            stored.widen(raw, &mut wide[..count]);
            held.narrow(&wide[..count], out);
        }
        Ok(())
    };
    let transfer = Transfer::new(ty, &Layout::replicated().shard(ty, mesh, rank), &layout.shard(ty, mesh, rank));
    let mut outcome = Ok(());
    transfer.for_each(&[], &mut |from, to, length| {
        if outcome.is_ok() {
            outcome = run(from, &mut out[to * held.bytes()..][..length * held.bytes()]);
        }
    });
    outcome
}
