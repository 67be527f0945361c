//! The problem on which a tiling's kernels are compared with the plain ones.

use shardwright_ir::{Error, Tensor};

use super::attention::{Attention, Masking};
use super::matmul::TILE;
use super::step::Patch;
use super::{Address, Launch, Operand, Script, Tiling};

/// The queries of the problem that stands for decoding.
const FEW: usize = 8;

/// The same small problem for the plain kernels and for those of a tiling, in the workspace.
pub struct Trial {
    /// What to put where, before the launches.
    pub inputs: Vec<(Address, Tensor)>,
    /// The launches of both.
    pub launches: Vec<Launch>,
    /// What is to be compared afterwards.
    pub results: Vec<Compared>,
}

/// One result of both kernels.
pub struct Compared {
    /// A tensor of its type and shape.
    pub like: Tensor,
    /// Where the plain kernel's lies, and then the other's.
    pub addresses: [Address; 2],
}

impl Tiling {
    /// A causal problem of more tiles than a block owns, with its gradients if it `trains`, and one of few queries.
    ///
    /// The addresses are those of a [`Script`].
    pub fn trial(self, workspace: Address, fault: Address, trains: bool) -> Result<Trial, Error> {
        let shape = [1, 2 * TILE + 8, 1, self.width];
        let elements = shape.iter().product::<usize>();
        let mut script = Script::new(workspace, fault);
        // The start of the room is for the backward's totals, and for the parts of decoding.
        let start = script.room().0 + (1 << 20);
        let mut places = (start..).step_by(elements * self.dtype().bytes());
        let mut tensor = || Operand::unsplit(places.next().unwrap_or(start), self.dtype(), &shape);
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
            let [mut decoded, out, gradients @ ..]: [Operand; 5] = std::array::from_fn(|_| tensor());
            let attention = script.problem_under(masking, [&q, &k, &v, &out], None, &[])?;
            script.attend_by_tiles(attention, Patch::None);
            decoded.shape[1] = FEW;
            let decoding = Attention { rows: FEW, tokens: FEW, causal: false, out: decoded.data(), ..attention };
            script.attend_by_tiles(decoding, Patch::None);
            let mut results = vec![out, decoded];
            if trains {
                let outs = gradients.each_ref().map(Operand::data);
                script.gradients(attention, Patch::None, incoming.data(), outs, None)?;
                results.extend(gradients);
            }
            Ok::<_, Error>(results)
        });
        let compared = |(plain, fused): (Operand, Operand)| {
            Ok(Compared { like: Tensor::zeros(plain.dtype, &plain.shape)?, addresses: [plain.address, fused.address] })
        };
        let results = plain?.into_iter().zip(fused?).map(compared).collect::<Result<_, Error>>()?;
        Ok(Trial { inputs, launches: script.take(), results })
    }
}
