//! Ops on each element alone.

use shardwright_base::{Error, Result, ensure};
use shardwright_ir::Binary::{self, Add, Div, Equal, Less, LessOrEqual, Max, Min, Mod, Mul, Pow, Rem, Sub};
use shardwright_ir::{DType, Tensor, Unary, ValueId};

use super::Takes::{Float, Int, Text, Type};
use super::{ANY, Call, FLAG, Rule, Takes, op, several};
use crate::stored::element_type;

const ALPHA: &[(&str, Takes)] = &[("alpha", Float)];
/// These two bear only on types of 8 bits or fewer.
const SATURATE: (&str, Takes) = ("saturate", FLAG);
const ROUND_MODE: (&str, Takes) = ("round_mode", Text(&["up", "down", "nearest"]));

pub(super) const RULES: &[Rule] = &[
    op("Abs", 6, 1, |c| c.unary(Unary::Abs, c.x()?)),
    op("Ceil", 6, 1, |c| c.unary(Unary::Neg, c.unary(Unary::Floor, c.unary(Unary::Neg, c.x()?)?)?)),
    op("Cos", 7, 1, |c| c.unary(Unary::Cos, c.x()?)),
    op("Erf", 9, 1, |c| c.unary(Unary::Erf, c.x()?)),
    op("Exp", 6, 1, |c| c.unary(Unary::Exp, c.x()?)),
    op("Floor", 6, 1, |c| c.unary(Unary::Floor, c.x()?)),
    op("Identity", 1, 1, |c| c.x()),
    op("IsNaN", 9, 1, |c| c.unary(Unary::IsNan, c.x()?)),
    op("IsInf", 10, 1, is_inf).takes(&[("detect_negative", FLAG), ("detect_positive", FLAG)]),
    op("Log", 6, 1, |c| c.unary(Unary::Log, c.x()?)),
    op("Neg", 6, 1, |c| c.unary(Unary::Neg, c.x()?)),
    op("Not", 1, 1, |c| c.unary(Unary::Not, c.x()?)),
    op("Reciprocal", 6, 1, |c| c.unary(Unary::Reciprocal, c.x()?)),
    op("Round", 11, 1, |c| c.unary(Unary::Round, c.x()?)),
    op("Sign", 9, 1, |c| c.unary(Unary::Sign, c.x()?)),
    op("Sin", 7, 1, |c| c.unary(Unary::Sin, c.x()?)),
    op("Sqrt", 6, 1, |c| c.unary(Unary::Sqrt, c.x()?)),
    op("Cast", 9, 1, cast).takes(&[("to", Type), SATURATE, ROUND_MODE]),
    op("CastLike", 15, 2, |c| c.cast(c.x()?, c.dtype(c.input(1)?))).takes(&[SATURATE, ROUND_MODE]),
    op("Add", 7, 2, |c| pair(c, Add)),
    op("Sub", 7, 2, |c| pair(c, Sub)),
    op("Mul", 7, 2, |c| pair(c, Mul)),
    op("Div", 7, 2, |c| pair(c, Div)),
    op("Mod", 10, 2, |c| pair(c, if c.flag("fmod") { Rem } else { Mod })).takes(&[("fmod", FLAG)]),
    op("Pow", 7, 2, pow),
    op("Max", 8, ANY, |c| all(c, Max)),
    op("Min", 8, ANY, |c| all(c, Min)),
    op("Sum", 8, ANY, |c| all(c, Add)),
    op("Mean", 8, ANY, |c| c.with(Div, all(c, Add)?, c.inputs.len() as f32)).in_f32(),
    op("And", 7, 2, |c| pair(c, Min)),
    op("Or", 7, 2, |c| pair(c, Max)),
    op("Xor", 7, 2, |c| c.unary(Unary::Not, pair(c, Equal)?)),
    op("Equal", 11, 2, |c| pair(c, Equal)),
    op("Less", 9, 2, |c| pair(c, Less)),
    op("LessOrEqual", 12, 2, |c| pair(c, LessOrEqual)),
    op("Greater", 9, 2, |c| c.binary(Less, c.input(1)?, c.x()?)),
    op("GreaterOrEqual", 12, 2, |c| c.binary(LessOrEqual, c.input(1)?, c.x()?)),
    op("Where", 9, 3, |c| c.choose(c.x()?, c.input(1)?, c.input(2)?)),
    op("Clip", 11, 3, clip),
    op("Relu", 6, 1, |c| c.unary(Unary::Relu, c.x()?)),
    op("Sigmoid", 6, 1, |c| c.unary(Unary::Sigmoid, c.x()?)),
    op("Softplus", 1, 1, |c| c.unary(Unary::Softplus, c.x()?)),
    op("Tanh", 6, 1, |c| c.unary(Unary::Tanh, c.x()?)),
    op("Gelu", 20, 1, gelu).takes(&[("approximate", Text(&["none", "tanh"]))]),
    op("LeakyRelu", 6, 1, |c| below_zero(c, c.with(Mul, c.x()?, c.float("alpha", 0.01))?)).takes(ALPHA).in_f32(),
    op("PRelu", 9, 2, |c| below_zero(c, pair(c, Mul)?)),
    op("Elu", 6, 1, |c| elu(c, 1.0)).takes(ALPHA).in_f32(),
    op("Selu", 6, 1, |c| c.with(Mul, elu(c, 1.673_263_2)?, c.float("gamma", 1.050_701)))
        .takes(&[("alpha", Float), ("gamma", Float)])
        .in_f32(),
    op("HardSigmoid", 6, 1, |c| hard_sigmoid(c, c.float("alpha", 0.2), c.float("beta", 0.5)))
        .takes(&[("alpha", Float), ("beta", Float)])
        .in_f32(),
    op("HardSwish", 14, 1, |c| gated(c, hard_sigmoid(c, 1.0 / 6.0, 0.5)?)).in_f32(),
    op("Mish", 18, 1, |c| gated(c, c.unary(Unary::Tanh, c.unary(Unary::Softplus, c.x()?)?)?)).in_f32(),
    op("Swish", 24, 1, |c| gated(c, c.unary(Unary::Sigmoid, c.with(Mul, c.x()?, c.float("alpha", 1.0))?)?))
        .takes(ALPHA)
        .in_f32(),
    op("Softsign", 1, 1, |c| c.binary(Div, c.x()?, c.with(Add, c.unary(Unary::Abs, c.x()?)?, 1.0)?)).in_f32(),
    several("Dropout", 10, [3, 2], dropout).takes(&[("ratio", Float), ("seed", Int)]).knowing(&[2]),
];

fn pair(c: &Call<'_>, function: Binary) -> Result<ValueId> {
    c.binary(function, c.x()?, c.input(1)?)
}

fn all(c: &Call<'_>, function: Binary) -> Result<ValueId> {
    c.all()?[1..].iter().try_fold(c.x()?, |so_far, &next| c.binary(function, so_far, next))
}

fn cast(c: &Call<'_>) -> Result<ValueId> {
    c.cast(c.x()?, element_type(c.required("to")?).map_err(Error::bad)?)
}

fn is_inf(c: &Call<'_>) -> Result<ValueId> {
    // Nothing equals NaN.
    let side = |name, infinity| c.with(Equal, c.x()?, if c.int(name) == Some(0) { f32::NAN } else { infinity });
    c.binary(Max, side("detect_negative", f32::NEG_INFINITY)?, side("detect_positive", f32::INFINITY)?)
}

/// The exponent may have another type than the base, which is the result's.
fn pow(c: &Call<'_>) -> Result<ValueId> {
    let [base, exponent] = [c.x()?, c.input(1)?].map(|value| (value, c.dtype(value)));
    let power = |common| c.cast(c.binary(Pow, c.cast(base.0, common)?, c.cast(exponent.0, common)?)?, base.1);
    match (base.1, exponent.1) {
        (a, b) if a == b => power(a),
        (a, _) if a.is_float() => power(DType::F32),
        // f32 would round a whole power of an integer.
        (_, b) if b.is_float() => {
            let is_whole = c.binary(Equal, c.unary(Unary::Floor, exponent.0)?, exponent.0)?;
            let (exact, rounded) = (power(DType::I64)?, power(DType::F32)?);
            c.op(|b| b.choose(is_whole, exact, rounded))
        }
        _ => power(DType::I64),
    }
}

fn clip(c: &Call<'_>) -> Result<ValueId> {
    let bounded = |x, (index, function)| c.optional(index).map_or(Ok(x), |bound| c.binary(function, x, bound));
    [(1, Max), (2, Min)].into_iter().try_fold(c.x()?, bounded)
}

fn gelu(c: &Call<'_>) -> Result<ValueId> {
    c.unary(if c.text("approximate") == "tanh" { Unary::GeluTanh } else { Unary::Gelu }, c.x()?)
}

/// The input, but `negative` where that is below zero.
fn below_zero(c: &Call<'_>, negative: ValueId) -> Result<ValueId> {
    c.choose(c.with(Less, c.x()?, 0.0)?, negative, c.x()?)
}

/// `exp(x) - 1` would cancel near zero. It is `2t / (1 - t)`, with `t = tanh(x / 2)`.
fn elu(c: &Call<'_>, alpha: f32) -> Result<ValueId> {
    let t = c.unary(Unary::Tanh, c.with(Mul, c.x()?, 0.5)?)?;
    below_zero(c, c.binary(Div, c.with(Mul, t, -2.0 * c.float("alpha", alpha))?, c.with(Sub, t, 1.0)?)?)
}

fn hard_sigmoid(c: &Call<'_>, alpha: f32, beta: f32) -> Result<ValueId> {
    c.with(Min, c.unary(Unary::Relu, c.with(Add, c.with(Mul, c.x()?, alpha)?, beta)?)?, 1.0)
}

fn gated(c: &Call<'_>, gate: ValueId) -> Result<ValueId> {
    c.binary(Mul, c.x()?, gate)
}

/// Outside training it drops nothing, whatever its ratio and seed.
fn dropout(c: &Call<'_>) -> Result<Vec<ValueId>> {
    ensure!(
        c.fixed_int(2)?.is_none_or(|training| training == 0),
        "Dropout in training mode is not supported";
        "export the model after `model.eval()`"
    );
    let kept = c.constant(Tensor::from_bytes(DType::Bool, &[], &[1])?)?;
    Ok(vec![c.x()?, c.expand(kept, &c.shape(c.x()?))?])
}
