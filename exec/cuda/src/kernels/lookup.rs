//! Kernels that read or write rows by an index. A rank answers for the rows that it holds.

use shardwright_ir::MAX_DIMS;

use super::abi::structs;
use super::common::{Data, Divisor, unit};
use super::fault::{Alarm, Cause};
use super::fusion::Fusable;
use super::modules::entry;
use super::{Address, Operand, Script, THREADS};

structs! {
    /// Indices into a dim of length `whole`, of which this rank holds so many from `start` on.
    Indices { data: Data, cause: Cause, whole: usize, start: usize, held: usize, alarm: Alarm }

    /// If it is `paired`, each index reads a sequence of its own. Between two types, a unit is an element.
    Gather { items: usize, row: Divisor, count: Divisor, indices: Indices, paired: bool, from: Data, to: Data, unit: i32 }

    GatherNd {
        items: usize, row: Divisor, in_batch: Divisor, depth: i32, lengths: [usize; MAX_DIMS], indices: Indices,
        from: Address, to: Address, unit: i32,
    }

    WriteRing {
        sequences: usize, tokens: usize, window: usize, row: usize, positions: Address, last: Indices, from: Address,
        to: Address, unit: i32,
    }

    WriteRows { sequences: usize, tokens: usize, row: usize, indices: Indices, from: Address, to: Address, unit: i32 }

    AddRows { tokens: usize, row: usize, padding_row: usize, indices: Indices, from: Data, to: Data }
}

/// The units in a row that is all dims of `x` from this one on, and the bytes of each.
fn units(x: &Operand, dim: usize, other: &Operand) -> (usize, i32) {
    let bytes = x.elements_from(dim) * x.dtype.bytes();
    let unit = unit([x.address, other.address, bytes as u64]);
    (bytes / unit, unit as i32)
}

impl Script {
    pub(super) fn indices(&self, indices: &Operand, cause: Cause, x: &Operand, dim: usize) -> Indices {
        let (whole, start, held) = (x.whole[dim], x.held[dim].start, x.shape[dim]);
        Indices { data: indices.data(), cause, whole, start, held, alarm: self.alarm }
    }

    pub(super) fn gather(&mut self, x: &Operand, indices: &Operand, (dim, cause): (usize, Cause), out: &Operand) {
        let (row, unit) = if x.dtype == out.dtype { units(x, dim + 1, out) } else { (x.elements_from(dim + 1), 0) };
        let items = out.elements() / x.elements_from(dim + 1) * row;
        let (row, count, paired) = (row.into(), indices.elements().into(), cause == Cause::Index);
        let indices = self.indices(indices, cause, x, dim);
        self.each(
            entry::gather,
            items,
            Gather { items, row, count, indices, paired, from: x.data(), to: out.data(), unit },
        );
    }

    pub(super) fn gather_nd(&mut self, x: &Operand, indices: &Operand, batch_dims: usize, out: &Operand) {
        let depth = indices.width();
        let (row, unit) = units(x, batch_dims + depth, out);
        let gather = GatherNd {
            items: out.elements() / x.elements_from(batch_dims + depth) * row,
            row: row.into(),
            in_batch: indices.shape[batch_dims..indices.shape.len() - 1].iter().product::<usize>().into(),
            depth: depth as i32,
            lengths: std::array::from_fn(|coordinate| x.shape.get(batch_dims + coordinate).copied().unwrap_or(0)),
            indices: Indices {
                data: indices.data(),
                cause: Cause::Gathered,
                whole: 0,
                start: 0,
                held: 0,
                alarm: self.alarm,
            },
            from: x.address,
            to: out.address,
            unit,
        };
        self.each(entry::gather_nd, gather.items, gather);
    }

    /// Writes the last window of each sequence's rows, up to its `last`, at their positions' slots.
    pub(super) fn write_ring(&mut self, [rows, positions, last]: [&Operand; 3], ring: &Operand) {
        let (row, unit) = units(ring, 2, rows);
        let write = WriteRing {
            sequences: rows.shape[0],
            tokens: rows.shape[1],
            window: ring.shape[1],
            row,
            positions: positions.address,
            last: self.indices(last, Cause::Index, rows, 1),
            from: rows.address,
            to: ring.address,
            unit,
        };
        self.launch(entry::write_ring, write.sequences * write.tokens, write);
    }

    /// Writes each sequence's rows at its indices of dim 1.
    pub(super) fn write_rows(&mut self, rows: &Operand, (indices, cause): (&Operand, Cause), out: &Operand) {
        let ((row, unit), sequences, tokens) = (units(out, 2, rows), indices.shape[0], indices.elements_from(1));
        let (indices, from, to) = (self.indices(indices, cause, out, 1), rows.address, out.address);
        let write = WriteRows { sequences, tokens, row, indices, from, to, unit };
        self.latest = Some(Fusable::Write(write, to..to + (out.elements() * out.dtype.bytes()) as Address));
        self.launch(entry::write_rows, sequences * tokens, write);
    }

    /// The gradient of an embedding's table.
    pub(super) fn add_rows(&mut self, incoming: &Operand, ids: &Operand, padding_row: Option<usize>, out: &Operand) {
        self.clear(out);
        let (tokens, row, indices) = (ids.elements(), out.width(), self.indices(ids, Cause::Index, out, 0));
        // The kernel reads this as -1, which is no row.
        let padding_row = padding_row.unwrap_or(usize::MAX);
        let rows = AddRows { tokens, row, padding_row, indices, from: incoming.data(), to: out.data() };
        self.launch(entry::add_rows, tokens * row.div_ceil(4 * THREADS), rows);
    }
}
