//! The names that functions have in a stored graph. A name, once here, never changes.

use std::fmt::Debug;

use shardwright_base::Error;
use shardwright_ir::{Binary, Pooling, Reduction, Unary};

pub(super) struct Names<T: 'static>(&'static [(T, &'static str)]);

pub(super) const UNARY: Names<Unary> = Names(&[
    (Unary::Neg, "neg"),
    (Unary::Abs, "abs"),
    (Unary::Relu, "relu"),
    (Unary::Silu, "silu"),
    (Unary::GeluTanh, "gelu_tanh"),
    (Unary::Sigmoid, "sigmoid"),
    (Unary::Tanh, "tanh"),
    (Unary::Exp, "exp"),
    (Unary::Sqrt, "sqrt"),
    (Unary::Gelu, "gelu"),
    (Unary::Erf, "erf"),
    (Unary::Log, "log"),
    (Unary::Softplus, "softplus"),
    (Unary::Sin, "sin"),
    (Unary::Cos, "cos"),
    (Unary::Reciprocal, "reciprocal"),
    (Unary::Floor, "floor"),
    (Unary::Round, "round"),
    (Unary::Sign, "sign"),
    (Unary::IsNan, "is_nan"),
    (Unary::Not, "not"),
]);

pub(super) const BINARY: Names<Binary> = Names(&[
    (Binary::Add, "add"),
    (Binary::Sub, "sub"),
    (Binary::Mul, "mul"),
    (Binary::Div, "div"),
    (Binary::Max, "max"),
    (Binary::Min, "min"),
    (Binary::Pow, "pow"),
    (Binary::Rem, "rem"),
    (Binary::Mod, "mod"),
    (Binary::Equal, "equal"),
    (Binary::Less, "less"),
    (Binary::LessOrEqual, "less_or_equal"),
]);

pub(super) const REDUCTION: Names<Reduction> =
    Names(&[(Reduction::Sum, "sum"), (Reduction::Max, "max"), (Reduction::Min, "min")]);

pub(super) const POOLING: Names<Pooling> =
    Names(&[(Pooling::Max, "max"), (Pooling::Mean, "mean"), (Pooling::MeanWithPadding, "mean_with_padding")]);

impl<T: Copy + Debug + PartialEq> Names<T> {
    pub(super) fn name(&self, function: T) -> Result<String, Error> {
        let found = self.0.iter().find(|known| known.0 == function);
        found.map(|known| known.1.to_owned()).ok_or_else(|| Error::bad(format!("{function:?} has no stored form")))
    }

    pub(super) fn parse(&self, name: &str) -> Result<T, Error> {
        let found = self.0.iter().find(|known| known.1 == name);
        found.map(|known| known.0).ok_or_else(|| Error::bad(format!("`{name}` is no function that this release knows")))
    }
}
