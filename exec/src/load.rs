//! Reads one rank's slice of a weight, and nothing more of it.

use shardwright_ir::{Error, Layout, Mesh, Precision, TensorType, Weights};
use shardwright_passes::{Buffer, Program, Source};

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

/// Fails if a program has anything quantised, which no back end has kernels for.
pub fn check_not_quantized(program: &Program) -> Result<(), Error> {
    if let Some(stored) = program.buffers().iter().find_map(|buffer| buffer.ty.quantization()) {
        let what =
            if stored.precision == Precision::Bf16 { "fp8 matmuls".to_owned() } else { format!("tensors in {stored}") };
        let error = Error::new(format!("the plan has {what}, which only other engines can run"));
        return Err(error.with_help(
            "use the model's bf16, f16 or f32 release, and drop any --weight-dtype, --kv-dtype and --matmul-dtype",
        ));
    }
    Ok(())
}

/// One rank's shard of a weight.
#[derive(Clone, Copy)]
pub(crate) struct Slice<'a> {
    weights: &'a dyn Weights,
    name: &'a str,
    ty: &'a TensorType,
    layout: &'a Layout,
    mesh: &'a Mesh,
    rank: usize,
}

impl Slice<'_> {
    /// Reads it into a buffer of its own size.
    pub(crate) fn read(self, out: &mut [u8]) -> Result<(), Error> {
        self.stream(out, &mut |_| Ok(()))
    }

    /// Reads it in order, and hands `room` over each time that it is full, and at the end.
    pub(crate) fn stream(self, room: &mut [u8], take: &mut dyn FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error> {
        let Self { weights, name, ty, layout, mesh, rank } = self;
        let (stored, held) = (weights.describe(name)?.0, ty.dtype());
        let block = if stored == held { 0 } else { BLOCK };
        let (mut raw, mut wide) = (vec![0u32; block], vec![0.0; block]);
        let mut read = |start: usize, out: &mut [u8]| {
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
        let (mut filled, mut outcome) = (0, Ok(()));
        let transfer = Transfer::new(ty, &Layout::replicated().shard(ty, mesh, rank), &layout.shard(ty, mesh, rank));
        // The runs come in the shard's own order.
        transfer.for_each(&[], &mut |mut from, _, mut left| {
            while left > 0 && outcome.is_ok() {
                let count = left.min((room.len() - filled) / held.bytes());
                outcome = read(from, &mut room[filled..][..count * held.bytes()]);
                (from, left, filled) = (from + count, left - count, filled + count * held.bytes());
                if filled == room.len() && outcome.is_ok() {
                    (outcome, filled) = (take(room), 0);
                }
            }
        });
        outcome.and_then(|()| take(&room[..filled]))
    }
}

/// Each buffer that starts with a weight or with one of the optimizer's moments, and this rank's part of that.
pub(crate) fn slices<'a>(
    program: &'a Program,
    rank: usize,
    weights: &'a dyn Weights,
    moments: &'a [&'a dyn Weights],
) -> impl Iterator<Item = (usize, Slice<'a>)> {
    let stage = program.stage_of_rank(rank);
    let own = program.buffers_of(stage).filter_map(move |index| match &program.buffers()[index].source {
        Some(Source::Parameter(name) | Source::Master(name)) => Some((index, weights, name)),
        _ => None,
    });
    let trained = program.trained_on(stage).iter();
    let kept = trained
        .flat_map(move |one| one.moments.iter().zip(moments).map(|(&index, &source)| (index, source, &one.name)));
    own.chain(kept).map(move |(index, weights, name)| {
        let Buffer { ty, layout, .. } = &program.buffers()[index];
        (index, Slice { weights, name, ty, layout, mesh: program.mesh(), rank: program.position_of(rank) })
    })
}
