//! Attention on tensor cores: which problems its kernels take, their launches, and the trial that they must pass first.

use shardwright_ir::{DType, Error, HeldIndices, Shape, Tensor};

use super::attention::{Attention, AttentionGradients, Masking};
use super::common::{Data, Type};
use super::matmul::TILE;
use super::modules::entry;
use super::step::Patch;
use super::{Address, Launch, Operand, Script};

/// The threads of a block. Each of its warps owns 16 lines of a tile.
pub(super) const THREADS: usize = 2 * TILE;
/// The elements of the 16 bytes that are copied at a time.
const CHUNK: usize = 8;

/// One build of the kernels: for a 16-bit type, and for tiles of so many columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tiling {
    pub(super) is_bf16: bool,
    pub(super) width: usize,
}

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
    /// Every one.
    pub const ALL: [Self; 4] = [
        Self { is_bf16: true, width: 64 },
        Self { is_bf16: true, width: 128 },
        Self { is_bf16: false, width: 64 },
        Self { is_bf16: false, width: 128 },
    ];

    /// The one for keys and values of this type and these widths, if there is any.
    pub fn of(dtype: DType, widths: [usize; 2]) -> Option<Self> {
        let suits = matches!(dtype, DType::Bf16 | DType::F16) && widths.iter().all(|width| width.is_multiple_of(CHUNK));
        let width = if widths[0].max(widths[1]) <= 64 { 64 } else { 128 };
        suits.then_some(Self { is_bf16: dtype == DType::Bf16, width })
    }

    fn dtype(self) -> DType {
        if self.is_bf16 { DType::Bf16 } else { DType::F16 }
    }

    pub(super) fn definitions(self) -> String {
        let half = self.dtype();
        format!("#define WIDTH {}\n#define HALF \"{half}\"\n#define IS_BF16 {}", self.width, self.is_bf16)
    }

    /// A causal problem of more than one tile, with its gradients if it `trains`. The addresses are those of a [`Script`].
    pub fn trial(self, workspace: Address, fault: Address, trains: bool) -> Result<Trial, Error> {
        let shape = [1, TILE + 8, 1, self.width];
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

impl std::fmt::Display for Tiling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}_{}", self.dtype(), self.width)
    }
}

impl Script {
    /// The tiling that takes a problem, if the rank has it. `read` and `written` are its tensors beyond the usual ones.
    pub(super) fn tiling(
        &self,
        attention: &Attention,
        patch: Patch,
        read: &[Data],
        written: &[Data],
    ) -> Option<Tiling> {
        let &Attention { q, k, v, out, key_ring, value_ring, width, value_width, .. } = attention;
        let dtype = match q.r#type {
            Type::Bf16 => DType::Bf16,
            Type::F16 => DType::F16,
            _ => return None,
        };
        let can_read = |x: &Data| x.bytes == 0 || (x.r#type == q.r#type && x.bytes.is_multiple_of(16));
        let can_write = |x: &Data| x.r#type == Type::F32 || can_read(x);
        let suits = [q, k, v, key_ring, value_ring].iter().chain(read).all(can_read)
            && written.iter().chain([&out]).all(can_write);
        // Only dropout has a patch, and only the plain kernels have dropout.
        let tiling = Tiling::of(dtype, [width as usize, value_width as usize]).filter(|_| matches!(patch, Patch::None));
        tiling.filter(|tiling| suits && self.tilings.contains(tiling))
    }

    pub(super) fn attend_fused(&mut self, tiling: Tiling, attention: Attention) {
        let slabs = (attention.value_width as usize).div_ceil(tiling.width);
        let blocks = attention.pairs * attention.rows.div_ceil(TILE) * slabs;
        self.launch(entry::fused_attention.tiled(tiling), blocks, attention);
    }

    pub(super) fn fused_gradients(&mut self, tiling: Tiling, gradients: AttentionGradients) {
        let Attention { pairs, rows, keys, width, value_width, .. } = gradients.attention;
        let [query_tiles, key_tiles] = [rows, keys as usize].map(|lines| pairs * lines.div_ceil(TILE));
        let [key_slabs, value_slabs] = [width, value_width].map(|width| (width as usize).div_ceil(tiling.width));
        self.launch(entry::fused_totals.tiled(tiling), query_tiles, gradients);
        let passes = [
            (entry::fused_queries, query_tiles * key_slabs),
            (entry::fused_keys, key_tiles * key_slabs),
            (entry::fused_values, key_tiles * value_slabs),
        ];
        for ((kernel, blocks), out) in passes.into_iter().zip(gradients.outs) {
            self.launch(kernel.tiled(tiling), if out.bytes == 0 { 0 } else { blocks }, gradients);
        }
    }
}
