//! Element types.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// bfloat16: the upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
    /// A signed 32-bit integer, for token ids and positions.
    I32,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I32)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::I32 => "i32",
        })
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads our names and PyTorch's: `bf16`, `bfloat16` or `torch.bfloat16`.
    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().trim_start_matches("torch.") {
            "f32" | "fp32" | "float32" | "float" => Ok(Self::F32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "f16" | "fp16" | "float16" | "half" => Ok(Self::F16),
            "i32" | "int32" => Ok(Self::I32),
            _ => Err(Error::new(format!("unknown element type `{text}`")).with_help("use f32, bf16, f16 or i32")),
        }
    }
}
