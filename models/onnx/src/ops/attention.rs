//! `Attention`, on `[batch, heads, tokens, width]`.
//!
//! Our own attention stores no scores, but knows only causal masks and windows. Every other form becomes two matmuls
//! around a softmax. Both split by batch, heads or queries.

use shardwright_base::{Error, Result, ensure};
use shardwright_ir::Binary::{Add, Div, Equal, Less, LessOrEqual, Min, Mul};
use shardwright_ir::{DType, MAX_ELEMENTS, Mask, Reduction, Tensor, Unary, ValueId};

use super::Takes::{Float, Int, OneOf};
use super::{Call, FLAG, Rule, lengths, several};

pub(super) const RULES: &[Rule] = &[several("Attention", 23, [7, 4], attention).takes(&[
    ("is_causal", FLAG),
    ("kv_num_heads", Int),
    ("left_window_size", Int),
    ("q_num_heads", Int),
    ("qk_matmul_output_mode", OneOf(&[0, 1, 2, 3])),
    ("right_window_size", Int),
    ("scale", Float),
    ("softcap", Float),
    // The 16-bit types and f32. A softmax is computed in f32 for all of them.
    ("softmax_precision", OneOf(&[1, 10, 16])),
])];

/// The positions of the optional inputs.
const MASK: usize = 3;
const PAST_KEYS: usize = 4;
const PAST_VALUES: usize = 5;
const VALID_KEYS: usize = 6;
/// The position of the output that shows the scores.
const SCORES: usize = 3;

/// Swaps the heads and the tokens.
const SWAPPED: [usize; 4] = [0, 2, 1, 3];

/// A node's tensors, each with four dims, and their sizes. The keys and values include the past ones.
struct Problem {
    q: ValueId,
    k: ValueId,
    v: ValueId,
    batch: usize,
    heads: usize,
    kv_heads: usize,
    queries: usize,
    keys: usize,
    past: usize,
    scale: f32,
    softcap: f32,
    /// How far before its own position a query sees, and how far after it, if there is a limit.
    left: Option<usize>,
    right: Option<usize>,
}

/// The result, and the scores at the stage that the node asks for.
struct Attended {
    y: ValueId,
    scores: Option<ValueId>,
}

fn attention(c: &Call<'_>) -> Result<Vec<ValueId>> {
    let problem = Problem::new(c)?;
    let Attended { mut y, scores } = match problem.fused_mask(c) {
        Some(mask) => Attended { y: problem.fused(c, mask)?, scores: None },
        None => problem.unfused(c)?,
    };
    if c.shape(c.x()?).len() == 3 {
        let hidden = problem.heads * c.shape(y)[3];
        y = c.reshape(c.transpose(y, &SWAPPED)?, &[problem.batch, problem.queries, hidden])?;
    }
    Ok([y, problem.k, problem.v].into_iter().chain(scores).collect())
}

/// A tensor of `[batch, tokens, hidden]` as `[batch, tokens, heads, width]`. The attribute `count` gives the heads.
pub(super) fn split_heads(c: &Call<'_>, x: ValueId, count: &str) -> Result<ValueId> {
    let shape = c.shape(x);
    let [batch, tokens, hidden] = shape[..] else {
        return Err(Error::bad(format!("it needs 3 or 4 dims, and has the shape {shape:?}")));
    };
    let heads = lengths(&[c.required(count)?])?[0];
    ensure!(heads > 0 && hidden.is_multiple_of(heads), "a hidden size of {hidden} does not make {heads} heads");
    c.reshape(x, &[batch, tokens, heads, hidden / heads])
}

/// An input as `[batch, heads, tokens, width]`.
fn by_heads(c: &Call<'_>, input: usize, count: &str) -> Result<ValueId> {
    let x = c.input(input)?;
    ensure!(c.dtype(x).is_float(), "its input {input} must be floating-point");
    if c.shape(x).len() == 4 { Ok(x) } else { c.transpose(split_heads(c, x, count)?, &SWAPPED) }
}

/// One side of the window. The standard writes no limit as -1.
fn window_side(c: &Call<'_>, name: &str) -> Result<Option<usize>> {
    let size = c.int(name).unwrap_or(-1);
    ensure!(size >= -1, "its `{name}` is {size}, and must be at least -1");
    Ok(usize::try_from(size).ok().filter(|&size| size <= MAX_ELEMENTS))
}

impl Problem {
    fn new(c: &Call<'_>) -> Result<Self> {
        let q = by_heads(c, 0, "q_num_heads")?;
        let mut k = by_heads(c, 1, "kv_num_heads")?;
        let mut v = by_heads(c, 2, "kv_num_heads")?;
        let new_keys = c.shape(k)[2];
        if c.optional(PAST_KEYS).or(c.optional(PAST_VALUES)).is_some() {
            ensure!(c.optional(VALID_KEYS).is_none(), "it has both past keys and `nonpad_kv_seqlen`");
            k = c.concat(&[c.input(PAST_KEYS)?, k], 2)?;
            v = c.concat(&[c.input(PAST_VALUES)?, v], 2)?;
        }
        let [q_shape, k_shape, v_shape] = [q, k, v].map(|x| c.shape(x));
        ensure!(
            q_shape[0] == k_shape[0] && q_shape[3] == k_shape[3] && k_shape[..3] == v_shape[..3],
            "as [batch, heads, tokens, width], the queries {q_shape:?}, keys {k_shape:?} and values {v_shape:?} disagree"
        );
        let heads = q_shape[1];
        let kv_heads = k_shape[1];
        ensure!(kv_heads > 0 && heads.is_multiple_of(kv_heads), "{kv_heads} KV heads do not divide {heads} heads");
        let softcap = c.float("softcap", 0.0);
        ensure!(softcap >= 0.0, "its `softcap` is {softcap}, and must be at least 0");
        let right = window_side(c, "right_window_size")?;
        Ok(Self {
            q,
            k,
            v,
            batch: q_shape[0],
            heads,
            kv_heads,
            queries: q_shape[2],
            keys: k_shape[2],
            past: k_shape[2] - new_keys,
            scale: c.float("scale", (q_shape[3] as f64).sqrt().recip() as f32),
            softcap,
            left: window_side(c, "left_window_size")?,
            right: if c.flag("is_causal") { Some(0) } else { right },
        })
    }

    /// The mask under which our own attention computes the node, if it can.
    fn fused_mask(&self, c: &Call<'_>) -> Option<Mask> {
        let shows_scores = c.node.outputs.get(SCORES).is_some_and(|name| !name.is_empty());
        let changes_scores = self.softcap > 0.0 || c.optional(MASK).or(c.optional(VALID_KEYS)).is_some();
        let values_are_like_keys = c.shape(self.v) == c.shape(self.k) && c.dtype(self.v) == c.dtype(self.k);
        let queries_have_keys = self.past == 0 || self.past + self.queries <= self.keys;
        if shows_scores || changes_scores || !values_are_like_keys || !queries_have_keys {
            return None;
        }
        match (self.left, self.right) {
            (None, None) => Some(Mask::None),
            (None, Some(0)) => Some(Mask::Causal),
            (Some(left), Some(0)) => Some(Mask::Window(left + 1)),
            _ => None,
        }
    }

    fn fused(&self, c: &Call<'_>, mask: Mask) -> Result<ValueId> {
        let [q, k, v] = [self.q, self.k, self.v].map(|x| c.transpose(x, &SWAPPED));
        let qkv = [q?, k?, v?];
        let mut positions = None;
        if self.past > 0 && mask != Mask::None {
            let row = c.list(self.queries, |query| query + self.past as i64)?;
            positions = Some(c.expand(c.cast(row, DType::I32)?, &[self.batch, self.queries])?);
        }
        c.transpose(c.op(|b| b.attention(qkv, positions, mask, self.scale))?, &SWAPPED)
    }

    fn unfused(&self, c: &Call<'_>) -> Result<Attended> {
        let products = self.product(c, self.q, self.k, true, self.scale)?;
        let mut capped = products;
        if self.softcap > 0.0 {
            capped = c.with(Mul, c.unary(Unary::Tanh, c.with(Div, products, self.softcap)?)?, self.softcap)?;
        }
        let bias = self.bias(c)?;
        let biased = bias.map_or(Ok(capped), |bias| c.binary(Add, capped, bias))?;
        ensure!(c.shape(biased) == c.shape(products), "its mask does not broadcast to {:?}", c.shape(products));
        let weights = c.op(|b| b.softmax(biased, 3))?;
        let y = self.product(c, weights, self.v, false, 1.0)?;

        // The softmax of a query that sees no key is NaN, and the standard asks for zeros.
        let sees_no_key = bias.map_or(Ok(None), |bias| hidden_rows(c, bias))?;
        let cleared = |x| sees_no_key.map_or(Ok(x), |rows| c.choose(rows, c.scalar(x, 0.0)?, x));
        let scores = match c.int("qk_matmul_output_mode").unwrap_or(0) {
            0 => products,
            1 => capped,
            2 => biased,
            _ => cleared(weights)?,
        };
        Ok(Attended { y: cleared(y)?, scores: Some(scores) })
    }

    /// Each head of `x` times its group's head of `shared`, which is read in place and not repeated.
    fn product(&self, c: &Call<'_>, x: ValueId, shared: ValueId, transposed: bool, alpha: f32) -> Result<ValueId> {
        let shared = c.cast(shared, c.dtype(x))?;
        if self.kv_heads == self.heads {
            return c.op(|b| b.gemm([x, shared], transposed, alpha, None));
        }
        let grouped = |x, members| c.reshape(x, &[&[self.batch, self.kv_heads, members], &c.shape(x)[2..]].concat());
        let sides = [grouped(x, self.heads / self.kv_heads)?, grouped(shared, 1)?];
        let product = c.op(|b| b.gemm(sides, transposed, alpha, None))?;
        c.reshape(product, &[self.batch, self.heads, self.queries, c.shape(product)[4]])
    }

    /// What is added to the scores: minus infinity for a key that is hidden, and else zero or the mask's own number.
    fn bias(&self, c: &Call<'_>) -> Result<Option<ValueId>> {
        let mut conditions = self.position_conditions(c)?;
        let mut bias = None;
        match c.optional(MASK) {
            Some(mask) if c.dtype(mask) == DType::Bool => conditions.push(self.padded(c, mask, 0.0)?),
            Some(mask) => bias = Some(self.padded(c, c.cast(mask, c.dtype(self.q))?, f32::NEG_INFINITY)?),
            None => {}
        }
        let Some(mut visible) = conditions.pop() else { return Ok(bias) };
        for condition in conditions {
            visible = c.binary(Min, visible, condition)?;
        }
        let bias = bias.map_or_else(|| c.scalar(self.q, 0.0), Ok)?;
        c.choose(visible, bias, c.scalar(self.q, f32::NEG_INFINITY)?).map(Some)
    }

    /// A mask hides the keys past its end. But at opset 23 a last dim of 1 broadcasts, as PyTorch's exports expect.
    fn padded(&self, c: &Call<'_>, mask: ValueId, hidden: f32) -> Result<ValueId> {
        let mut shape = c.shape(mask);
        let Some(length) = shape.last_mut().filter(|length| **length <= self.keys) else {
            return Err(Error::bad(format!("its mask is {shape:?}, and must end in a dim of at most {}", self.keys)));
        };
        if *length == self.keys {
            return Ok(mask);
        }
        if *length == 1 && c.opset == 23 {
            *length = self.keys;
            return c.expand(mask, &shape);
        }
        *length = self.keys - *length;
        c.concat(&[mask, c.expand(c.scalar(mask, hidden)?, &shape)?], shape.len() - 1)
    }

    /// What the positions of a query and a key must satisfy, as booleans that broadcast to the scores.
    fn position_conditions(&self, c: &Call<'_>) -> Result<Vec<ValueId>> {
        let key = c.list(self.keys, |key| key)?;
        let mut position = c.along(c.list(self.queries, |query| query + self.past as i64)?, 0, 2)?;
        let shifted = |x, by: i64| c.binary(Add, x, c.constant(Tensor::from_i64(&[], &[by])?)?);
        let mut conditions = Vec::new();
        if let Some(valid) = c.optional(VALID_KEYS) {
            ensure!(c.shape(valid) == [self.batch], "`nonpad_kv_seqlen` must have one length for each sequence");
            let valid = c.along(valid, 0, 4)?;
            conditions.push(c.binary(Less, key, valid)?);
            // The queries are the last of a sequence's valid tokens.
            position = c.binary(Add, position, shifted(valid, -(self.queries as i64))?)?;
        }
        if let Some(left) = self.left {
            conditions.push(c.binary(LessOrEqual, shifted(position, -(left as i64))?, key)?);
        }
        if let Some(right) = self.right {
            conditions.push(c.binary(LessOrEqual, key, shifted(position, right as i64)?)?);
        }
        Ok(conditions)
    }
}

/// Which rows of a bias hide every key, unless it is known that none does.
fn hidden_rows(c: &Call<'_>, bias: ValueId) -> Result<Option<ValueId>> {
    let is_hidden = c.with(Equal, bias, f32::NEG_INFINITY)?;
    let rows = c.reduce(Reduction::Min, is_hidden, &[c.shape(bias).len() - 1])?;
    let none_is = c.known(rows).is_some_and(|known| known.tensor().bytes().iter().all(|&row| row == 0));
    Ok((!none_is).then_some(rows))
}
