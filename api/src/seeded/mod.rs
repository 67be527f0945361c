//! Made-up weights and inputs, for checking a plan when there are no real ones.

mod inputs;

use std::collections::BTreeMap;

use shardwright_ir::{DType, Error, Graph, TensorType, Weights};

pub(crate) use self::inputs::seeded_inputs;

/// Pseudo-random weights for a graph. An element depends only on the seed, its weight's name and its index, so every
/// rank sees the same whatever slices it reads, and nothing is stored.
///
/// Matrices are scaled to keep activations near unit size, and vectors lie around 1.
#[derive(Clone, Debug)]
pub struct SeededWeights {
    types: BTreeMap<String, TensorType>,
    seed: u64,
}

impl SeededWeights {
    /// Weights for every parameter of the graph.
    pub fn new(graph: &Graph, seed: u64) -> Self {
        let types = graph.parameters().map(|value| (graph.node(value).path().to_owned(), graph.ty(value).clone()));
        Self { types: types.collect(), seed }
    }

    fn ty(&self, name: &str) -> Result<&TensorType, Error> {
        self.types.get(name).ok_or_else(|| Error::new(format!("there is no weight named `{name}`")))
    }
}

impl Weights for SeededWeights {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), Error> {
        self.ty(name).map(|ty| (ty.dtype(), ty.shape(&[]).to_vec()))
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), Error> {
        const BLOCK: usize = 256;
        let ty = self.ty(name)?;
        let (centre, spread) = match ty.shape(&[])[..] {
            // A convolution sums over all but its first dim.
            [outputs, _, _, _, ..] => (0.0, (3.0 * outputs as f32 / ty.elements() as f32).sqrt()),
            [_, .., inner] => (0.0, (3.0 / inner as f32).sqrt()),
            _ => (1.0, 0.25),
        };
        let stream = name.bytes().fold(self.seed, |state, byte| mix(state ^ u64::from(byte)));
        let (dtype, mut index) = (ty.dtype(), start as u64);
        let (mut elements, mut aligned) = ([0.0; BLOCK], [0u32; BLOCK]);
        for out in out.chunks_mut(BLOCK * dtype.bytes()) {
            let elements = &mut elements[..out.len() / dtype.bytes()];
            for element in elements.iter_mut() {
                let unit = (mix(stream.wrapping_add(index)) >> 40) as f32 / (1 << 23) as f32 - 1.0;
                (*element, index) = (centre + spread * unit, index.wrapping_add(1));
            }
            let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..elements.len() * dtype.bytes()];
            dtype.narrow(elements, bytes);
            out[..bytes.len()].copy_from_slice(bytes);
        }
        Ok(())
    }
}

/// SplitMix64's output function: a counter goes in, and bits that look random come out.
pub(crate) fn mix(counter: u64) -> u64 {
    let z = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
