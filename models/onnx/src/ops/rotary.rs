//! `RotaryEmbedding`. The file brings its own cosines and sines, so it is arithmetic within each head, and splits by
//! batch, heads or tokens.

use shardwright_base::{Result, ensure};
use shardwright_ir::Binary::{Add, Mul, Sub};
use shardwright_ir::ValueId;

use super::Takes::Int;
use super::attention::split_heads;
use super::{Call, FLAG, Rule, lengths, op};

pub(super) const RULES: &[Rule] = &[op("RotaryEmbedding", 23, 4, rotary).takes(&[
    ("interleaved", FLAG),
    ("num_heads", Int),
    ("rotary_embedding_dim", Int),
])];

/// The dim of a head's elements.
const WIDTH: usize = 3;

fn rotary(c: &Call<'_>) -> Result<ValueId> {
    let given = c.x()?;
    // With four dims the heads come before the tokens, and with three they come after.
    let heads_dim = if c.shape(given).len() == 4 { 1 } else { 2 };
    let x = if heads_dim == 1 { given } else { split_heads(c, given, "num_heads")? };
    let width = c.shape(x)[WIDTH];
    let asked = lengths(&[c.int("rotary_embedding_dim").unwrap_or(0)])?[0];
    let turned = if asked == 0 { width } else { asked };
    ensure!(
        turned <= width && turned.is_multiple_of(2),
        "it cannot turn {turned} of a head's {width} elements in pairs"
    );
    let pairs = turned / 2;

    let interleaved = c.flag("interleaved");
    let step = if interleaved { 2 } else { 1 };
    let first = c.stepped(x, WIDTH, 0, pairs, step)?;
    let second = c.stepped(x, WIDTH, if interleaved { 1 } else { pairs as i64 }, pairs, step)?;
    let cos = factors(c, 1, heads_dim, pairs)?;
    let sin = factors(c, 2, heads_dim, pairs)?;
    let real = c.binary(Sub, c.binary(Mul, first, cos)?, c.binary(Mul, second, sin)?)?;
    let imaginary = c.binary(Add, c.binary(Mul, first, sin)?, c.binary(Mul, second, cos)?)?;
    ensure!(c.shape(real) == c.shape(first), "it has angles for more sequences or tokens than its input has");

    let mut parts = if interleaved { vec![alternating(c, real, imaginary)?] } else { vec![real, imaginary] };
    if turned < width {
        parts.push(c.stepped(x, WIDTH, turned as i64, width - turned, 1)?);
    }
    c.reshape(c.concat(&parts, WIDTH)?, &c.shape(given))
}

/// The cosines or the sines of each token, with a dim of 1 for the heads. With position ids, the input is a table.
fn factors(c: &Call<'_>, input: usize, heads_dim: usize, pairs: usize) -> Result<ValueId> {
    let mut factors = c.input(input)?;
    if let Some(positions) = c.optional(3) {
        ensure!(c.shape(factors).len() == 2, "with position ids, its input {input} must be [positions, {pairs}]");
        factors = c.gather(factors, positions, 0)?;
    }
    let mut shape = c.shape(factors);
    ensure!(
        shape.len() == 3 && shape[2] == pairs,
        "its input {input} must give [batch, tokens, {pairs}] numbers, and gives {shape:?}"
    );
    shape.insert(heads_dim, 1);
    c.reshape(factors, &shape)
}

/// Heads whose even elements come from one tensor, and whose odd ones from another.
fn alternating(c: &Call<'_>, even: ValueId, odd: ValueId) -> Result<ValueId> {
    let mut shape = c.shape(even);
    let column = [&shape[..], &[1]].concat();
    let pairs = c.concat(&[c.reshape(even, &column)?, c.reshape(odd, &column)?], WIDTH + 1)?;
    shape[WIDTH] *= 2;
    c.reshape(pairs, &shape)
}
