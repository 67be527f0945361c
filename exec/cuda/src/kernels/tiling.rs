//! The builds of attention's kernels for tensor cores, and the heads that each takes.

use shardwright_ir::DType;

use super::matmul::TILE;

/// The elements of the 16 bytes that are copied at a time.
const CHUNK: usize = 8;
const WIDTHS: [usize; 2] = [64, 128];
/// Room for a Hopper kernel's queries or totals, beside its tiles.
const NOTES_BYTES: usize = 3 << 10;

/// The instruction that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Cores {
    /// `wgmma`, which only Hopper has.
    Hopper,
    /// `mma.sync`, which every GPU from Ampere on has.
    Ampere,
}

/// One build of the kernels: for an instruction, a 16-bit type, and tiles of so many columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tiling {
    pub(super) cores: Cores,
    pub(super) is_bf16: bool,
    pub(super) width: usize,
}

impl Tiling {
    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        let of_type = |cores, is_bf16| WIDTHS.map(|width| Self { cores, is_bf16, width });
        [Cores::Hopper, Cores::Ampere]
            .into_iter()
            .flat_map(move |cores| [of_type(cores, true), of_type(cores, false)])
            .flatten()
    }

    /// Those that take keys and values of this type and these widths, the fastest first.
    pub fn candidates(dtype: DType, widths: [usize; 2], has_cap: bool) -> impl Iterator<Item = Self> {
        let widest = widths[0].max(widths[1]);
        let width = if widest <= WIDTHS[0] { WIDTHS[0] } else { WIDTHS[1] };
        let has_whole_chunks = widths.iter().all(|width| width.is_multiple_of(CHUNK));
        let suits_hopper = widest <= width && !has_cap;
        Self::all()
            .filter(move |tiling| has_whole_chunks && tiling.dtype() == dtype && tiling.width == width)
            .filter(move |tiling| suits_hopper || tiling.cores != Cores::Hopper)
    }

    /// Whether a GPU of this architecture, as 90 for `sm_90`, has its instructions.
    pub fn runs_on(self, architecture: u32) -> bool {
        match self.cores {
            Cores::Hopper => architecture == 90,
            Cores::Ampere => architecture >= 80,
        }
    }

    /// What a rank does if this one fails its trial.
    pub(crate) fn fallback(self) -> &'static str {
        match self.cores {
            Cores::Hopper => "without Hopper's own instructions, which is slower",
            Cores::Ampere => "without tensor cores, which is much slower",
        }
    }

    pub(super) fn dtype(self) -> DType {
        if self.is_bf16 { DType::Bf16 } else { DType::F16 }
    }

    /// The shared memory that a launch gives a block. On Hopper it holds two own tiles, and two stages of two.
    pub(super) fn shared_bytes(self) -> usize {
        match self.cores {
            Cores::Hopper => 6 * TILE * self.width * self.dtype().bytes() + NOTES_BYTES,
            Cores::Ampere => 0,
        }
    }

    pub(super) fn definitions(self) -> String {
        let definitions = [
            format!("#define WIDTH {}", self.width),
            format!("#define HALF \"{}\"", self.dtype()),
            format!("#define IS_BF16 {}", self.is_bf16),
            format!("#define SHARED_BYTES {}", self.shared_bytes()),
        ];
        definitions.join("\n")
    }
}

impl std::fmt::Display for Tiling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let instruction = if self.cores == Cores::Hopper { "wgmma" } else { "mma" };
        write!(f, "{instruction}_{}_{}", self.dtype(), self.width)
    }
}
