//! Neighbouring instructions as one launch. In a decode step, a small kernel costs little more than its launch does.
//!
//! The fused kernels write all that the two would, with the same bits. Their blocks do not wait for each other, so nothing is
//! fused where the later result reuses memory that the earlier instruction reads.

use std::ops::Range;

use super::abi::structs;
use super::common::{BATCH_QUADS, Data, Type};
use super::lookup::WriteRows;
use super::modules::entry;
use super::pointwise::{Function, Map};
use super::rowwise::Norm;
use super::step::Patch;
use super::{Address, ENOUGH_BLOCKS, Script};

structs! {
    /// The norm's operand is first made as the sum of the terms.
    NormOfSum { norm: Norm, terms: [Data; 2] }

    /// Dense ones of one size, which each thread does one after the other.
    Maps { each: [Map; 2] }

    /// The grid's second dim chooses between the two.
    RowWrites { each: [WriteRows; 2] }
}

/// The argument of a launch that may be fused with a neighbour.
#[derive(Debug)]
pub(super) enum Fusable {
    /// A dense one.
    Map(Box<Map>),
    Norm(Norm),
    /// With the bytes that it writes into.
    Write(WriteRows, Range<Address>),
}

fn bytes(data: Data, elements: usize) -> Range<Address> {
    let element = if data.r#type == Type::F32 { 4 } else { 2 };
    data.bytes..data.bytes + (element * elements) as Address
}

fn overlap(a: &Range<Address>, b: &Range<Address>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Whether threads that each have the same elements of two tensors stay out of each other's way.
fn are_same_or_apart(a: &Range<Address>, b: &Range<Address>) -> bool {
    a == b || !overlap(a, b)
}

/// The bytes of a dense map's inputs, and then of its result.
fn tensors_of(map: &Map) -> Vec<Range<Address>> {
    map.inputs[..map.term.inputs as usize].iter().chain([&map.out]).map(|&data| bytes(data, map.walk.row)).collect()
}

impl Script {
    /// Makes the launch that has not yet been taken do the work of the one that was taken last, if it can. The caller must then
    /// drop that one. The two must run one after the other on a stream, and always both.
    pub fn absorb_previous(&mut self) -> bool {
        let (Some(earlier), [_]) = (self.previous.take(), &self.launches[..]) else { return false };
        let Some(later) = self.latest.take() else { return false };
        let alone = std::mem::take(&mut self.launches);
        self.launch_both(&earlier, &later);
        let has_fused = !self.launches.is_empty();
        if !has_fused {
            self.launches = alone;
            self.latest = Some(later);
        }
        has_fused
    }

    fn launch_both(&mut self, earlier: &Fusable, later: &Fusable) {
        match (earlier, later) {
            (Fusable::Map(sum), &Fusable::Norm(norm)) if sum.term.function == Function::Add => {
                self.norm_of_sum(sum, norm)
            }
            (Fusable::Map(first), Fusable::Map(second)) if first.walk.row == second.walk.row => {
                let (earlier, later) = (tensors_of(first), tensors_of(second));
                if earlier.iter().all(|a| later.iter().all(|b| are_same_or_apart(a, b))) {
                    self.launch(
                        entry::map_twice,
                        first.walk.items.div_ceil(BATCH_QUADS),
                        Maps { each: [**first, **second] },
                    );
                }
            }
            (Fusable::Write(first, cache), Fusable::Write(second, other_cache)) => {
                let reads = |write: &WriteRows, cache: &Range<Address>| cache.contains(&write.from);
                if !overlap(cache, other_cache) && !reads(second, cache) && !reads(first, other_cache) {
                    let blocks = (first.sequences * first.tokens).max(second.sequences * second.tokens);
                    self.launch_patched(
                        entry::write_rows_twice,
                        [blocks, 2],
                        RowWrites { each: [*first, *second] },
                        Patch::None,
                    );
                }
            }
            _ => {}
        }
    }

    fn norm_of_sum(&mut self, sum: &Map, norm: Norm) {
        let elements = norm.teams.lines * norm.width;
        let [total, out] = [sum.out, norm.out].map(|data| bytes(data, elements));
        let takes_the_sum = sum.walk.row == elements && total == bytes(norm.x, elements);
        let weights_are_not_the_sum =
            [norm.weight, norm.bias].iter().all(|&data| !overlap(&total, &bytes(data, norm.width)));
        let spares_the_terms = tensors_of(sum).iter().all(|tensor| are_same_or_apart(tensor, &out));
        // A large sum is faster in its own kernel.
        let is_small = norm.teams.blocks() <= ENOUGH_BLOCKS;
        if takes_the_sum && weights_are_not_the_sum && spares_the_terms && is_small {
            let terms = [sum.inputs[0], sum.inputs[1]];
            self.launch(entry::normalise_sum, norm.teams.blocks(), NormOfSum { norm, terms });
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwright_ir::{Builder, DType};

    use super::super::pointwise::{Function, Term};
    use super::super::{Address, Operand, Script};

    const ROWS: usize = 8;
    const WIDTH: usize = 2048;
    const TENSOR: Address = (2 * ROWS * WIDTH) as Address;

    /// Whether a sum of the tensors at 1 and 2 into that at 3 is fused with what takes it to this address.
    fn fuses(then: impl Fn(&mut Script, &Operand, &Operand), address: Address) -> bool {
        let [a, b, sum, out] = [TENSOR, 2 * TENSOR, 3 * TENSOR, address]
            .map(|address| Operand::unsplit(address, DType::Bf16, &[ROWS, WIDTH]));
        let mut script = Script::new(1 << 30, 1 << 31);
        script.map(Term::of(Function::Add, 2), &[&a, &b], &sum);
        script.take();
        then(&mut script, &sum, &out);
        let has_fused = script.absorb_previous();
        assert_eq!(script.take().len(), 1);
        has_fused
    }

    #[test]
    fn a_result_may_replace_a_term_exactly_and_may_not_lie_across_one() {
        let mut b = Builder::new();
        let x = b.input("x", DType::Bf16, [WIDTH]).unwrap();
        let normed = b.rms_norm(x, x, 0.1).unwrap();
        b.output("normed", normed).unwrap();
        let graph = b.finish().unwrap();
        let norm = |script: &mut Script, x: &Operand, out: &Operand| {
            let weight = Operand::unsplit(9 * TENSOR, DType::Bf16, &[WIDTH]);
            script.norm(graph.node(normed).op(), &[x.clone(), weight], out).unwrap();
        };
        let scale = |script: &mut Script, x: &Operand, out: &Operand| script.map(Term::scale(2.0), &[x], out);
        for (address, is_safe) in [(4 * TENSOR, true), (TENSOR, true), (TENSOR + 64, false), (TENSOR / 2, false)] {
            assert_eq!([fuses(norm, address), fuses(scale, address)], [is_safe; 2], "{address}");
        }
    }
}
