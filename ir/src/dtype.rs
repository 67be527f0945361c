//! Element types.

use std::str::FromStr;

use crate::Error;

/// The type of a tensor's elements.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    #[strum(to_string = "f32", serialize = "fp32", serialize = "float32", serialize = "float")]
    F32,
    /// bfloat16: the upper half of an `f32`.
    #[strum(to_string = "bf16", serialize = "bfloat16")]
    Bf16,
    /// IEEE half precision.
    #[strum(to_string = "f16", serialize = "fp16", serialize = "float16", serialize = "half")]
    F16,
    /// A signed 32-bit integer, for token ids and positions.
    #[strum(to_string = "i32", serialize = "int32")]
    I32,
    /// A signed 64-bit integer.
    #[strum(to_string = "i64", serialize = "int64", serialize = "long")]
    I64,
    /// An unsigned byte.
    #[strum(to_string = "u8", serialize = "uint8")]
    U8,
    /// A byte that is 0 for false and 1 for true.
    Bool,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16)
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads our names and PyTorch's: `bf16`, `bfloat16` or `torch.bfloat16`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let dtype = crate::names::find(text.trim().to_ascii_lowercase().trim_start_matches("torch."));
        let is_storage = text.trim().parse::<crate::Precision>().is_ok();
        let help = format!(
            "use f32, bf16 or f16{}",
            if is_storage { "; --weight-dtype prices quantised weights" } else { "" }
        );
        dtype.ok_or_else(|| Error::new(format!("unknown element type `{text}`")).with_help(help))
    }
}
