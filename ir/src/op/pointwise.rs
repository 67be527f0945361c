//! Functions of one or two elements: the types that each takes, and what it does to integers.

use crate::{DType, Error, Scalar};

/// A function of one element. It takes floating-point types, and integers or booleans only where it says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unary {
    /// `-x`, also of integers.
    Neg,
    /// `|x|`, also of integers.
    Abs,
    /// `max(x, 0)`, also of integers.
    Relu,
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its tanh approximation.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `e` to the power `x`.
    Exp,
    /// The square root.
    Sqrt,
    /// `x * c`.
    Scale(Scalar),
    /// `x + c`.
    Offset(Scalar),
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// The error function.
    Erf,
    /// The natural logarithm.
    Log,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// `1 / x`.
    Reciprocal,
    /// The next whole number below.
    Floor,
    /// The nearest whole number, and the even one of two.
    Round,
    /// -1, 0 or 1, also of integers.
    Sign,
    /// Whether it is NaN, as a boolean.
    IsNan,
    /// The opposite of a boolean.
    Not,
}

/// A function of two elements. Operands broadcast as in NumPy.
///
/// Both are floating-point, or both have one integer type, whose arithmetic wraps around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`. Integers round toward zero, and a division of them by zero fails the run.
    Div,
    /// The larger. Of booleans, whether either is true.
    Max,
    /// The smaller. Of booleans, whether both are true.
    Min,
    /// `a` to the power `b`.
    Pow,
    /// The remainder with the sign of `a`, as in C.
    Rem,
    /// The remainder with the sign of `b`, as in Python.
    Mod,
    /// `a == b`, as a boolean. It also takes booleans.
    Equal,
    /// `a < b`, as a boolean.
    Less,
    /// `a <= b`, as a boolean.
    LessOrEqual,
}

impl Unary {
    /// The result's element type, or `None` if it does not take this one.
    pub(super) fn result(self, dtype: DType) -> Option<DType> {
        let takes = match self {
            Self::Not => dtype == DType::Bool,
            Self::Neg | Self::Abs | Self::Relu | Self::Sign => dtype != DType::Bool,
            _ => dtype.is_float(),
        };
        takes.then_some(if self == Self::IsNan { DType::Bool } else { dtype })
    }

    /// The function of an integer or a boolean, before the result is cut to its type.
    #[doc(hidden)]
    #[inline]
    pub fn of_integer(self, x: i64) -> Result<i64, Error> {
        Ok(match self {
            Self::Neg => x.wrapping_neg(),
            Self::Abs => x.wrapping_abs(),
            Self::Relu => x.max(0),
            Self::Sign => x.signum(),
            Self::Not => i64::from(x == 0),
            _ => return Err(Error::new(format!("{self:?} takes no integers"))),
        })
    }
}

impl Binary {
    /// The result's element type, or `None` if it does not take these.
    pub(super) fn result(self, a: DType, b: DType) -> Option<DType> {
        let common = if a == b { a } else { (a.is_float() && b.is_float()).then_some(DType::F32)? };
        match self {
            Self::Equal => Some(DType::Bool),
            Self::Max | Self::Min => Some(common),
            _ if common == DType::Bool => None,
            Self::Less | Self::LessOrEqual => Some(DType::Bool),
            _ => Some(common),
        }
    }

    /// The function of two integers or booleans, before the result is cut to its type.
    #[doc(hidden)]
    #[inline]
    pub fn of_integers(self, a: i64, b: i64) -> Result<i64, Error> {
        Ok(match self {
            Self::Div | Self::Rem | Self::Mod if b == 0 => return Err(Error::new("an integer is divided by zero")),
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.wrapping_div(b),
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            // Only 1 and -1 have a negative power that does not round to zero.
            Self::Pow if b < 0 && a.unsigned_abs() != 1 => 0,
            Self::Pow => (0..64).rev().fold(1i64, |power, bit| {
                power.wrapping_mul(power).wrapping_mul(if b.unsigned_abs() >> bit & 1 == 1 { a } else { 1 })
            }),
            Self::Rem => a.wrapping_rem(b),
            Self::Mod => a.wrapping_rem(b) + if a.wrapping_rem(b).signum() == -b.signum() { b } else { 0 },
            Self::Equal => i64::from(a == b),
            Self::Less => i64::from(a < b),
            Self::LessOrEqual => i64::from(a <= b),
        })
    }

    /// The function of two floating-point numbers. A boolean is 0 or 1, and the larger of NaN and anything is NaN.
    #[doc(hidden)]
    #[inline(always)]
    pub fn of_floats(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Max if a > b || a.is_nan() => a,
            Self::Min if a < b || a.is_nan() => a,
            Self::Max | Self::Min => b,
            Self::Pow => a.powf(b),
            Self::Mod if a % b == 0.0 => 0f32.copysign(b),
            Self::Mod if (a % b < 0.0) != (b < 0.0) => a % b + b,
            Self::Rem | Self::Mod => a % b,
            Self::Equal => f32::from(a == b),
            Self::Less => f32::from(a < b),
            Self::LessOrEqual => f32::from(a <= b),
        }
    }
}
