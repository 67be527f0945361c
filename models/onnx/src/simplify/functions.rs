//! Rules that know an activation or a norm again by its formula.

use std::f32::consts::FRAC_1_SQRT_2;

use shardwright_ir::{Binary, Op, Unary, ValueId};

use super::{Pass, Replaced};

/// `sqrt(2 / pi)`, and the weight of the cube, in GELU's tanh approximation.
const GELU_SLOPE: f32 = 0.797_884_6;
const GELU_CUBE: f32 = 0.044_715;

fn is_near(a: f32, b: f32) -> bool {
    (a - b).abs() <= 1e-6 * b.abs()
}

impl Pass<'_> {
    /// A value as a number times at most three others, whatever the order in which they were multiplied.
    fn factors(&self, value: ValueId) -> (f32, Vec<ValueId>) {
        let (mut number, mut open, mut factors) = (1.0, vec![value], Vec::new());
        // A bound on the steps, since a chain of factors may be as long as the graph.
        for _ in 0..8 {
            let Some(next) = open.pop() else { break };
            if let Some((x, factor)) = self.scaled(next) {
                number *= factor;
                open.push(x);
            } else if let Some((a, b)) = self.sides(Binary::Mul, next).next() {
                open.extend([a, b]);
            } else {
                factors.push(next);
            }
        }
        factors.extend(open);
        (number, factors)
    }

    /// Whether a value is `number` times `x` to a power.
    fn is_monomial(&self, value: ValueId, number: f32, x: ValueId, power: usize) -> bool {
        let (own, factors) = self.factors(value);
        is_near(own, number) && factors == vec![x; power]
    }

    /// The activation that is `number * x * gate`.
    fn gated(&self, number: f32, x: ValueId, gate: ValueId) -> Option<Unary> {
        if let Some(inner) = self.operand_of(&Op::Unary(Unary::Sigmoid), gate) {
            return (number == 1.0 && self.is_monomial(inner, 1.0, x, 1)).then_some(Unary::Silu);
        }
        let (curve, _) = self.by_number(Binary::Add, gate).filter(|&(_, one)| one == 1.0 && number == 0.5)?;
        if let Some(inner) = self.operand_of(&Op::Unary(Unary::Erf), curve) {
            return self.is_monomial(inner, FRAC_1_SQRT_2, x, 1).then_some(Unary::Gelu);
        }
        let (sum, slope) = self.scaled(self.operand_of(&Op::Unary(Unary::Tanh), curve)?)?;
        let is_cubic = self.sides(Binary::Add, sum).any(|(a, b)| a == x && self.is_monomial(b, GELU_CUBE, x, 3));
        (is_cubic && is_near(slope, GELU_SLOPE)).then_some(Unary::GeluTanh)
    }

    /// What a value is the mean of, along the last dim.
    fn row_mean_of(&self, value: ValueId) -> Option<ValueId> {
        let Op::Reduce { mean: true, keep: true, dims, .. } = self.node(value).op() else { return None };
        (dims[..] == [self.shape(value).len().checked_sub(1)?]).then(|| self.node(value).operands()[0])
    }

    /// `x` and `epsilon`, if a value is `x / sqrt(mean(x * x) + epsilon)`.
    fn normalised(&self, value: ValueId) -> Option<(ValueId, f32)> {
        let inverse = |value| {
            let is_one =
                |one| matches!(self.node(one).op(), Op::Constant(one) if one.tensor().bytes() == 1f32.to_le_bytes());
            let divided = || self.sides(Binary::Div, value).find(|&(one, _)| is_one(one)).map(|pair| pair.1);
            self.operand_of(&Op::Unary(Unary::Reciprocal), value).or_else(divided)
        };
        let multiplied = self.sides(Binary::Mul, value).filter_map(|(x, factor)| Some((x, inverse(factor)?)));
        self.sides(Binary::Div, value).chain(multiplied).find_map(|(x, root)| {
            let (mean, epsilon) = self.by_number(Binary::Add, self.operand_of(&Op::Unary(Unary::Sqrt), root)?)?;
            self.sides(Binary::Mul, self.row_mean_of(mean)?).any(|pair| pair == (x, x)).then_some((x, epsilon))
        })
    }

    /// Whether a value is a vector as long as the rows of `x`, and `result` has the shape of `x`.
    fn is_row(&self, vector: ValueId, x: ValueId, result: ValueId) -> bool {
        let shape = self.shape(x);
        shape.last().is_some_and(|&width| self.shape(vector)[..] == [width]) && shape == self.shape(result)
    }
}

/// SiLU, and GELU in both its forms.
pub(super) fn activation(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let (number, factors) = p.factors(value);
    let &[a, b] = &factors[..] else { return None };
    let (function, x) = [(a, b), (b, a)].into_iter().find_map(|(x, gate)| Some((p.gated(number, x, gate)?, x)))?;
    let x = Some(p.copy.of(x)).filter(|_| p.shape(x) == p.shape(value))?;
    Some(p.copy.beside(value).unary(function, x))
}

/// RMS and layer normalisation, up to the weight.
pub(super) fn norm(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let (x, weight, epsilon) = p.sides(Binary::Mul, value).find_map(|(plain, weight)| {
        p.normalised(plain).filter(|&(x, _)| p.is_row(weight, x, value)).map(|(x, epsilon)| (x, weight, epsilon))
    })?;
    let uncentred = p.sides(Binary::Sub, x).find(|&(x, mean)| p.row_mean_of(mean) == Some(x)).map(|pair| pair.0);
    let (x, weight) = (p.copy.of(uncentred.unwrap_or(x)), p.copy.of(weight));
    let b = p.copy.beside(value);
    Some(if uncentred.is_some() { b.layer_norm(x, weight, None, epsilon) } else { b.rms_norm(x, weight, epsilon) })
}

pub(super) fn norm_bias(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let (norm, operands, epsilon) = p.sides(Binary::Add, value).find_map(|(norm, bias)| {
        let (&Op::Norm { centred: true, epsilon, .. }, &[x, weight]) = (p.node(norm).op(), p.node(norm).operands())
        else {
            return None;
        };
        (p.is_private(norm) && p.is_row(bias, x, value)).then_some((norm, [x, weight, bias], epsilon.get()))
    })?;
    let [x, weight, bias] = operands.map(|operand| p.copy.of(operand));
    Some(p.copy.beside(norm).layer_norm(x, weight, Some(bias), epsilon))
}

/// A square or a cube as products, which are many times faster than a power.
pub(super) fn small_power(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let (x, power) = p.by_number(Binary::Pow, value).filter(|&(_, power)| power == 2.0 || power == 3.0)?;
    let x = p.copy.of(x);
    Some((1..power as usize).try_fold(x, |so_far, _| p.copy.beside(value).binary(Binary::Mul, so_far, x)))
}
