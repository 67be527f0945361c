//! Undoes what exporting did to a model, so that the search sees its structure and the kernels make fewer passes.
//!
//! A pass copies the graph, and offers each node to the rules. A rule reads the old graph and writes the new one; what
//! it leaves unused goes in the next pass. Invariant: a rule's result equals its node's but for rounding.

mod functions;
mod products;
mod views;

use std::collections::HashMap;

use shardwright_base::Result;
use shardwright_ir::rewrite::{Copier, Draft};
use shardwright_ir::{self as ir, Binary, Graph, Node, Op, Unary, ValueId};

/// Real models settle in five or six.
const MAX_PASSES: usize = 12;

/// A node's replacement in the new graph, if the rule applies.
type Replaced = Option<Result<ValueId, ir::Error>>;

const RULES: [fn(&mut Pass<'_>, ValueId) -> Replaced; 11] = [
    views::reshape,
    views::transpose,
    views::fused_parts,
    products::unflatten,
    products::absorb_operands,
    products::absorb_scale,
    products::absorb_bias,
    functions::activation,
    functions::norm,
    functions::norm_bias,
    functions::small_power,
];

pub(super) fn simplified(mut draft: Draft) -> Result<Graph> {
    for _ in 0..MAX_PASSES {
        let (mut pass, mut changed) = (Pass::new(&draft)?, false);
        for value in pass.copy.needed() {
            let replaced = RULES.iter().find_map(|rule| rule(&mut pass, value));
            changed |= replaced.is_some();
            let new = replaced.unwrap_or_else(|| pass.copy.copy(value))?;
            pass.copy.set(value, new);
        }
        let outputs = draft.outputs.iter().map(|(name, value, batched)| (name.clone(), pass.copy.of(*value), *batched));
        draft = Draft { outputs: outputs.collect(), builder: pass.copy.b };
        if !changed {
            break;
        }
    }
    finished(&draft)
}

/// The last copy. A number that is added or multiplied becomes part of its op, and every other constant is made anew
/// for each user: shared, a mask would tie all layers together in the search.
fn finished(draft: &Draft) -> Result<Graph> {
    let mut pass = Pass::new(draft)?;
    for value in pass.copy.needed() {
        let node = pass.node(value);
        let new = match pass.with_number(value) {
            _ if matches!(node.op(), Op::Constant(_)) => continue,
            Some((function, x)) => {
                let x = pass.copy.own(x, value)?;
                pass.copy.beside(value).unary(function, x)?
            }
            None => {
                let operands = node.operands().iter().map(|&operand| pass.copy.own(operand, value));
                let operands = operands.collect::<Result<Vec<_>, _>>()?;
                pass.copy.repeat(node, &operands)?
            }
        };
        pass.copy.set(value, new);
    }
    let mut outputs = draft.outputs.clone();
    for (_, value, _) in &mut outputs {
        *value = pass.copy.own(*value, *value)?;
    }
    Ok(pass.copy.finish(&outputs)?)
}

struct Pass<'a> {
    copy: Copier<'a>,
    /// For an old value that is cut into equal parts, its view with a dim for them.
    parted: HashMap<ValueId, ValueId>,
}

impl<'a> Pass<'a> {
    fn new(draft: &'a Draft) -> Result<Self> {
        let copy = Copier::new(draft.builder.graph(), draft.outputs.iter().map(|output| output.1))?;
        Ok(Self { copy, parted: HashMap::new() })
    }

    fn node(&self, value: ValueId) -> &'a Node {
        self.copy.old.node(value)
    }

    fn shape(&self, value: ValueId) -> ir::Shape {
        self.node(value).ty().shape(&[])
    }

    /// Whether one node alone reads a value, so that a rule may do away with it.
    fn is_private(&self, value: ValueId) -> bool {
        self.copy.uses(value) == 1
    }

    fn operand_of(&self, op: &Op, value: ValueId) -> Option<ValueId> {
        (self.node(value).op() == op).then(|| self.node(value).operands()[0])
    }

    /// The operands of a function: in both orders if that makes no difference, and in none if a value is not that function.
    fn sides(&self, function: Binary, value: ValueId) -> impl Iterator<Item = (ValueId, ValueId)> + use<> {
        let pair = (*self.node(value).op() == Op::Binary(function)).then(|| self.node(value).operands());
        let commutes = matches!(function, Binary::Add | Binary::Mul);
        let swapped = pair.filter(|_| commutes).map(|pair| (pair[1], pair[0]));
        pair.map(|pair| (pair[0], pair[1])).into_iter().chain(swapped)
    }

    /// `x` and `c`, if a value is that function of `x` and one floating-point number `c`, in the shape of `x`.
    fn by_number(&self, function: Binary, value: ValueId) -> Option<(ValueId, f32)> {
        self.sides(function, value).find_map(|(x, number)| {
            let Op::Constant(literal) = self.node(number).op() else { return None };
            let number = literal.tensor();
            let suits = number.elements() == 1 && number.dtype().is_float() && self.shape(x) == self.shape(value);
            suits.then(|| (x, number.to_f32()[0]))
        })
    }

    /// `x` and `c`, if a value is `c * x` for a `c` that neither overflows nor vanishes.
    fn scaled(&self, value: ValueId) -> Option<(ValueId, f32)> {
        let divided = || self.by_number(Binary::Div, value).map(|(x, divisor)| (x, divisor.recip()));
        self.by_number(Binary::Mul, value).or_else(divided).filter(|(_, factor)| is_tame(*factor))
    }

    /// A value as a function of one operand, where that gives the very same bits.
    fn with_number(&self, value: ValueId) -> Option<(Unary, ValueId)> {
        let as_unary = |function, make: fn(f32) -> Unary| self.by_number(function, value).map(|(x, c)| (make(c), x));
        as_unary(Binary::Mul, |c| Unary::Scale(c.into()))
            .or_else(|| as_unary(Binary::Add, |c| Unary::Offset(c.into())))
            .or_else(|| as_unary(Binary::Sub, |c| Unary::Offset((-c).into())))
    }
}

fn is_tame(factor: f32) -> bool {
    (1e-6..1e6).contains(&factor.abs())
}
