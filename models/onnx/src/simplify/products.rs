//! Rules that take what surrounds a matmul into it.

use shardwright_ir::{self as ir, Binary, Op, Shape, ValueId};

use super::{Pass, Replaced, is_tame};

/// A matmul of the old graph.
#[derive(Clone, Copy)]
struct Product {
    value: ValueId,
    sides: [ValueId; 2],
    transposed: bool,
    alpha: f32,
    addend: Option<(ValueId, f32)>,
}

impl Product {
    fn of(p: &Pass<'_>, value: ValueId) -> Option<Self> {
        let (&Op::MatMul { transposed, alpha, beta, .. }, operands) = (p.node(value).op(), p.node(value).operands())
        else {
            return None;
        };
        let addend = operands.get(2).map(|&addend| (addend, beta.get()));
        Some(Self { value, sides: [operands[0], operands[1]], transposed, alpha: alpha.get(), addend })
    }

    /// Adds it to the new graph. `sides` are values of that.
    fn emit(self, p: &mut Pass<'_>, sides: [ValueId; 2]) -> Result<ValueId, ir::Error> {
        let addend = self.addend.map(|(addend, beta)| (p.copy.of(addend), beta));
        p.copy.beside(self.value).gemm(sides, self.transposed, self.alpha, addend)
    }

    fn copy(self, p: &mut Pass<'_>) -> Replaced {
        Some(self.emit(p, self.sides.map(|side| p.copy.of(side))))
    }
}

/// A `Gemm` takes only matrices, so exporters flatten the batch around it. Unflattened, it can be split by any dim.
pub(super) fn unflatten(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let flat = p.operand_of(&Op::Reshape, value).filter(|&flat| p.is_private(flat))?;
    let (product, mut shape) = (Product::of(p, flat)?, p.shape(value));
    let (&[_, depth], &[_, columns]) = (&p.shape(product.sides[0])[..], &p.shape(flat)[..]) else { return None };
    let by_column = product.addend.is_none_or(|(addend, _)| p.shape(addend).len() < 2);
    *shape.last_mut().filter(|last| **last == columns && by_column)? = depth;
    let [rows, right] = product.sides.map(|side| p.copy.of(side));
    (shape.len() > 2).then(|| p.copy.beside(flat).reshape(rows, shape).and_then(|rows| product.emit(p, [rows, right])))
}

/// Takes in a factor on either side, and a transpose of the right side. A tied table is then read in place.
pub(super) fn absorb_operands(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let mut product = Product::of(p, value)?;
    for side in 0..2 {
        if let Some((x, factor)) = p.scaled(product.sides[side]).filter(|scaled| is_tame(product.alpha * scaled.1)) {
            (product.sides[side], product.alpha) = (x, product.alpha * factor);
            return product.copy(p);
        }
    }
    let right = p.node(product.sides[1]);
    let Op::Transpose { order, .. } = right.op() else { return None };
    let (mut order, last) = (Shape::from_slice(order), order.len() - 1);
    order.swap(last - 1, last);
    // What is left of the transpose then moves whole rows, or nothing.
    if order[last] != last || !(order.is_sorted() || p.is_private(product.sides[1])) {
        return None;
    }
    product.transposed = !product.transposed;
    let [left, source] = [product.sides[0], right.operands()[0]].map(|side| p.copy.of(side));
    Some(p.copy.beside(product.sides[1]).transpose(source, &order).and_then(|right| product.emit(p, [left, right])))
}

/// Takes in a factor on the scores of attention, which are far larger than either side.
pub(super) fn absorb_scale(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let (x, factor) = p.scaled(value)?;
    let product = Product::of(p, x).filter(|product| p.is_private(x) && product.addend.is_none())?;
    // A layer's own output stays as it is, and so does an exact quotient of whole numbers.
    let is_scores = p.shape(product.sides[1]).len() > 2 && is_tame(product.alpha * factor);
    is_scores.then_some(Product { alpha: product.alpha * factor, ..product })?.copy(p)
}

/// Takes in a bias, which a style then splits with its weight.
pub(super) fn absorb_bias(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let fused = p.sides(Binary::Add, value).find_map(|(x, bias)| {
        let product = Product::of(p, x).filter(|product| p.is_private(x) && product.addend.is_none())?;
        let is_bias = *p.node(bias).op() == Op::Parameter && p.shape(bias).len() == 1 && p.shape(x) == p.shape(value);
        is_bias.then_some(Product { addend: Some((bias, 1.0)), ..product })
    });
    fused?.copy(p)
}
