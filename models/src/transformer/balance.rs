//! The loss that evens out the experts' loads, as transformers has it.
//!
//! It is the number of experts, times the sum over them of each one's share of the choices times its mean probability. Both
//! are taken over all routed layers and all tokens of the graph, so a step must be one micro-batch.

use shardwright_ir::{Binary, DType, Reduction, Tensor, Unary, ValueId};

use super::mixture::Mixture;
use crate::error::Result;
use crate::net::Net;
use crate::sequence::Sequence;

/// The label of a position that is padding. Like any negative label it has no loss, and the balance loss leaves it out too.
pub const PADDING_LABEL: i32 = -2;

/// Sums over the layers so far.
pub(super) struct Tally {
    labels: ValueId,
    /// `[batch, tokens, 1]`: 1 at a token, and 0 at padding.
    is_token: ValueId,
    layers: usize,
    /// For each expert, the tokens that chose it, and the sum of its probabilities.
    sums: Option<[ValueId; 2]>,
}

impl Tally {
    pub(super) fn new(net: &mut Net<'_>, sequence: Sequence, labels: ValueId) -> Result<Self> {
        let is_padding = compare(net, Binary::Equal, PADDING_LABEL, labels)?;
        let is_token = net.b.unary(Unary::Not, is_padding)?;
        let is_token = net.b.cast(is_token, DType::F32)?;
        let is_token = net.b.reshape(is_token, [sequence.batch, sequence.tokens, 1.into()])?;
        Ok(Self { labels, is_token, layers: 0, sums: None })
    }

    pub(super) fn count(&mut self, net: &mut Net<'_>, choices: ValueId, probabilities: ValueId) -> Result<()> {
        let mut add = |part: usize, x: ValueId| -> Result<ValueId> {
            let of_tokens = net.b.binary(Binary::Mul, x, self.is_token)?;
            let sum = net.b.reduce(Reduction::Sum, of_tokens, &[0, 1], false)?;
            Ok(self.sums.map_or(Ok(sum), |before| net.b.binary(Binary::Add, before[part], sum))?)
        };
        self.sums = Some([add(0, choices)?, add(1, probabilities)?]);
        self.layers += 1;
        Ok(())
    }

    /// The term to add to the summed loss. The step divides that by its targets, so this is multiplied by them.
    pub(super) fn loss(self, net: &mut Net<'_>, mixture: &Mixture) -> Result<Option<ValueId>> {
        let (Some([choices, probabilities]), Some(weight)) = (self.sums, mixture.balance_weight) else {
            return Ok(None);
        };
        let products = net.b.binary(Binary::Mul, choices, probabilities)?;
        let sum = total(net, products)?;

        let tokens = total(net, self.is_token)?;
        let pairs = net.b.binary(Binary::Mul, tokens, tokens)?;
        let pairs = net.b.unary(Unary::Offset(f32::MIN_POSITIVE.into()), pairs)?;
        let is_target = compare(net, Binary::LessOrEqual, 0, self.labels)?;
        let is_target = net.b.cast(is_target, DType::F32)?;
        let targets = total(net, is_target)?;
        let share = net.b.binary(Binary::Div, targets, pairs)?;
        let factor = weight * mixture.experts as f32 / (self.layers * self.layers) as f32;
        let factor = net.b.unary(Unary::Scale(factor.into()), share)?;
        Ok(Some(net.b.binary(Binary::Mul, sum, factor)?))
    }
}

fn compare(net: &mut Net<'_>, how: Binary, left: i32, labels: ValueId) -> Result<ValueId> {
    let left = net.b.constant(Tensor::from_i32(&[1], &[left])?)?;
    Ok(net.b.binary(how, left, labels)?)
}

fn total(net: &mut Net<'_>, x: ValueId) -> Result<ValueId> {
    let dims: Vec<usize> = (0..net.b.ty(x).dims()).collect();
    Ok(net.b.reduce(Reduction::Sum, x, &dims, false)?)
}
