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
    /// A signed 64-bit integer.
    I64,
    /// An unsigned byte.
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

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::Bool => "bool",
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
            "i64" | "int64" | "long" => Ok(Self::I64),
            "u8" | "uint8" => Ok(Self::U8),
            "bool" => Ok(Self::Bool),
            _ => Err(Error::new(format!("unknown element type `{text}`")).with_help("use f32, bf16 or f16")),
        }
    }
}
