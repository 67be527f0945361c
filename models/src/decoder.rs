//! The graphs of a language model, and the limits on their sizes.

use shardwright_base::ensure;
use shardwright_ir::{DType, Graph, Mesh, Pin, ValueId};

use crate::error::Result;
use crate::recipe::Roles;
use crate::{Error, Recipe};

const MAX_BATCH: usize = 1 << 24;

/// The bounds of a [`Decoder`], and the type that it computes in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DecoderShape {
    /// The number of sequences.
    pub batch: usize,
    /// The most tokens of a sequence in one run: the longest prompt.
    pub tokens: usize,
    /// The most tokens of a sequence in all: the length of the KV cache.
    pub context: usize,
    /// The type of the activations, the cache and the logits.
    pub dtype: DType,
    /// Whether a layer with a sliding window caches only that window. Each run must then continue its sequences at
    /// consecutive positions, or start them anew from 0, and the tokens after `last` are not cached. It is off in a
    /// new shape.
    pub windowed_cache: bool,
}

impl DecoderShape {
    /// A shape, which [`Model::decoder`](crate::Model::decoder) checks against the model.
    pub fn new(batch: usize, tokens: usize, context: usize, dtype: DType) -> Self {
        Self { batch, tokens, context, dtype, windowed_cache: false }
    }

    pub(crate) fn check(&self, max_positions: usize) -> Result<()> {
        let Self { batch, tokens, context, dtype, .. } = *self;
        check_batch(batch, dtype)?;
        ensure!(tokens > 0, "a prompt needs at least 1 token");
        ensure!(tokens <= context, "a prompt of {tokens} tokens does not fit in a context of {context}");
        ensure!(
            context <= max_positions,
            "a context of {context} tokens ({tokens} of them the prompt) is over the model's limit of {max_positions}";
            "shorten the prompt, or ask for fewer new tokens"
        );
        Ok(())
    }
}

pub(crate) fn check_micro_batch(batch: usize, tokens: usize, dtype: DType, max_positions: usize) -> Result<()> {
    check_batch(batch, dtype)?;
    ensure!(tokens > 0, "a sequence needs at least 1 token");
    ensure!(
        tokens <= max_positions,
        "a sequence of {tokens} tokens is over the model's limit of {max_positions}";
        "use shorter sequences"
    );
    Ok(())
}

fn check_batch(batch: usize, dtype: DType) -> Result<()> {
    ensure!(dtype.is_float(), "a model cannot compute in {dtype}"; "use f32, bf16 or f16");
    ensure!((1..=MAX_BATCH).contains(&batch), "the batch is {batch}, but must be from 1 to {MAX_BATCH}");
    Ok(())
}

/// A model's graph, and what its recipes need to know about it.
///
/// [`Model::forward`](crate::Model::forward) builds one for any model, and
/// [`Model::loss_graph`](crate::Model::loss_graph) a language model's for training.
/// [`Model::decoder`](crate::Model::decoder)
/// builds the one for both prefill and decode:
///
/// - Its run-time sizes are `tokens` and `context`, in that order.
/// - Its inputs, all i32, are `input_ids` and `positions`, both `[batch, tokens]`, and `last`, `[batch]`: the index of
///   the token whose logits are wanted.
/// - Each attention module has the states `key_cache` and `value_cache`, `[batch, context, KV heads, width]`. With
///   [`DecoderShape::windowed_cache`], a sliding window that is shorter than the context takes its place.
/// - Its output is `logits`, `[batch, vocabulary]`.
///
/// Parameters have the checkpoint's names, and modules have transformers' paths.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub(crate) graph: Graph,
    pub(crate) roles: Roles,
}

impl Decoder {
    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The graph alone.
    pub fn into_graph(self) -> Graph {
        self.graph
    }

    /// The inputs whose dim 0 is the batch.
    #[doc(hidden)]
    pub fn batch_inputs(&self) -> &[ValueId] {
        &self.roles.batch_inputs
    }

    /// The inputs whose dim 1 is the sequence. Only a built-in language model has any.
    #[doc(hidden)]
    pub fn sequence_inputs(&self) -> &[ValueId] {
        &self.roles.sequence_inputs
    }

    /// A recipe as constraints on the search. The mesh needs the axes that the recipe names.
    /// Along any other, the weights are replicated.
    pub fn pins(&self, recipe: Recipe, mesh: &Mesh) -> Result<Vec<Pin>, Error> {
        self.roles.pins(recipe, mesh)
    }
}
