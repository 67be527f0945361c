//! Borrows a few ranges of a rank's memory to write, and all the rest to read.

use std::ops::Range;

/// A rank's memory, less the `N` ranges that are being written.
pub(super) struct Rest<'a, const N: usize> {
    /// What lies before each of them, in ascending order, and after the last; each with its offset.
    before: [(usize, &'a [u8]); N],
    after: (usize, &'a [u8]),
}

impl<'a, const N: usize> Rest<'a, N> {
    /// The arena's plan keeps the written ranges apart from each other, and from all that is read meanwhile.
    pub(super) fn around(mut memory: &'a mut [u8], written: [Range<usize>; N]) -> (Self, [&'a mut [u8]; N]) {
        // An empty buffer may have its offset inside another, which must not be cut in two.
        let written = written.map(|range| if range.is_empty() { 0..0 } else { range });
        let mut order: [usize; N] = std::array::from_fn(|index| index);
        order.sort_unstable_by_key(|&index| written[index].end);
        let (mut before, mut offset) = ([(0, &[][..]); N], 0);
        let mut outs: [&mut [u8]; N] = std::array::from_fn(|_| Default::default());
        for (before, index) in before.iter_mut().zip(order) {
            let (gap, rest) = memory.split_at_mut(written[index].start - offset);
            (outs[index], memory) = rest.split_at_mut(written[index].len());
            (*before, offset) = ((offset, &*gap), written[index].end);
        }
        (Self { before, after: (offset, memory) }, outs)
    }

    pub(super) fn get(&self, range: Range<usize>) -> &'a [u8] {
        if range.is_empty() {
            return &self.before[0].1[..0];
        }
        let holds = |(offset, gap): &&(usize, &[u8])| range.start < offset + gap.len();
        let (offset, gap) = self.before.iter().find(holds).unwrap_or(&self.after);
        &gap[range.start - offset..range.end - offset]
    }
}
