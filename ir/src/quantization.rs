//! How a weight or a cache is stored in fewer bits than its type has. Plans are priced with it, and no back end runs it.

use std::fmt;

use crate::DType;

/// What an element is stored as.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// The model's own floating-point type, with no scales.
    #[strum(to_string = "bf16", serialize = "bfloat16")]
    Bf16,
    /// An 8-bit float. It stands for MXFP8 too.
    #[strum(to_string = "fp8", serialize = "mxfp8", serialize = "e4m3", serialize = "fp8_e4m3", serialize = "float8")]
    Fp8,
    /// An 8-bit integer.
    Int8,
    /// A 4-bit integer.
    Int4,
    /// A 4-bit float, with an 8-bit scale for 32 elements.
    Mxfp4,
    /// A 4-bit float, with an 8-bit scale for 16 elements.
    Nvfp4,
}

impl std::str::FromStr for Precision {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, crate::Error> {
        crate::names::parse("precision", text)
    }
}

/// The storage of a tensor, beside the type that ops compute with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Quantization {
    /// That of an element.
    pub precision: Precision,
    /// The lengths of a block in the last two dims. Its elements share a scale, so no shard may cut it.
    pub block: [usize; 2],
    /// The bits of a block's scale and zero point. Scales for whole rows or tensors are too few to count.
    pub scale_bits: u32,
    /// Whether the matmuls with it run in FP8.
    pub multiplies_in_fp8: bool,
}

impl Quantization {
    /// With no blocks, and multiplied in the wide type.
    pub fn plain(precision: Precision) -> Self {
        Self { precision, block: [1, 1], scale_bits: 0, multiplies_in_fp8: false }
    }

    /// The bytes of an element with its share of the scales, in a tensor of this type.
    pub fn bytes_per_element(self, dtype: DType) -> f64 {
        let bytes = match self.precision {
            Precision::Bf16 => dtype.bytes() as f64,
            Precision::Fp8 | Precision::Int8 => 1.0,
            Precision::Int4 | Precision::Mxfp4 | Precision::Nvfp4 => 0.5,
        };
        bytes + f64::from(self.scale_bits) / 8.0 / (self.block[0] as f64 * self.block[1] as f64)
    }

    /// The length of a block along one dim of a tensor with so many.
    pub(crate) fn block_along(self, dim: usize, dims: usize) -> usize {
        (dim + 2).checked_sub(dims).map_or(1, |minor| self.block[minor])
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.precision)?;
        match self.block {
            [1, 1] => Ok(()),
            [1, length] | [length, 1] => write!(f, " in groups of {length}"),
            [rows, columns] => write!(f, " in blocks of {rows} x {columns}"),
        }
    }
}

/// How one kind of weight is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stored {
    /// The mean bytes of an element.
    pub bytes: f64,
    /// The format of most elements.
    pub quantization: Option<Quantization>,
}

/// How the parts of a language model are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoredParts {
    /// Attention's projections.
    pub attention: Stored,
    /// The dense MLPs and the shared experts.
    pub mlp: Stored,
    /// The routed experts.
    pub experts: Stored,
    /// The head.
    pub head: Stored,
    /// Whether the KV cache is in FP8.
    pub has_fp8_cache: bool,
    /// The elements of all its weights.
    pub parameters: u64,
}
