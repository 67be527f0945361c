//! The problem on which a tiling's kernels are compared with the plain ones.

use shardwright_ir::{Error, HeldIndices, Shape, Tensor};

use super::attention::Masking;
use super::matmul::TILE;
use super::step::Patch;
use super::{Address, Launch, Operand, Script, Tiling};

/// The same small problem for the plain kernels and for those of a tiling, in the workspace.
pub struct Trial {
    /// What to put where, before the launches.
    pub inputs: Vec<(Address, Tensor)>,
    /// The launches of both.
    pub launches: Vec<Launch>,
    /// Where each result lies: the plain kernel's, and then the other's. Each is like the first input.
    pub results: Vec<[Address; 2]>,
}

impl Tiling {
    /// A causal problem of more tiles than a block owns, with its gradients if it `trains`. The addresses are those of a [`Script`].
    pub fn trial(self, workspace: Address, fault: Address, trains: bool) -> Result<Trial, Error> {
        let shape = [1, 2 * TILE + 8, 1, self.width];
        let elements = shape.iter().product::<usize>();
        let mut script = Script::new(workspace, fault);
        // The start of the room is for the backward's totals.
        let start = script.room().0 + (1 << 20);
        let mut places = (start..).step_by(elements * self.dtype().bytes());
        let mut tensor = || Operand {
            address: places.next().unwrap_or(start),
            dtype: self.dtype(),
            shape: Shape::from_slice(&shape),
            held: vec![HeldIndices::default(); shape.len()],
            whole: Shape::from_slice(&shape),
            leading: None,
        };
        let [q, k, v, incoming] = std::array::from_fn(|_| tensor());
        let mut inputs = Vec::new();
        for (seed, operand) in [&q, &k, &v, &incoming].into_iter().enumerate() {
            // Any numbers will do, if no two lines or columns are alike.
            let value = |index: usize| ((index + seed * elements).pow(2) % 251) as f32 / 125.0 - 1.0;
            let values = Tensor::from_f32(&shape, &Vec::from_iter((0..elements).map(value)))?;
            inputs.push((operand.address, values.cast(self.dtype())?));
        }

        let masking = Masking { scale: 0.25, causal: true, window: None, keys: shape[1], cap: 0.0 };
        let [plain, fused] = [Vec::new(), vec![self]].map(|tilings| {
            script.tilings = tilings;
            let [out, gradients @ ..]: [Operand; 4] = std::array::from_fn(|_| tensor());
            let attention = script.problem_under(masking, [&q, &k, &v, &out], None, &[])?;
            script.attend_by_tiles(attention, Patch::None);
            if trains {
                script.gradients(
                    attention,
                    Patch::None,
                    incoming.data(),
                    gradients.each_ref().map(Operand::data),
                    None,
                )?;
            }
            let results = [&out].into_iter().chain(gradients.iter().filter(|_| trains));
            Ok::<_, Error>(Vec::from_iter(results.map(|result| result.address)))
        });
        let results = plain?.into_iter().zip(fused?).map(Into::into).collect();
        Ok(Trial { inputs, launches: script.take(), results })
    }
}
