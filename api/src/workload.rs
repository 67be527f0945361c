//! The sizes that a decoder is planned for.

use std::fmt;

use shardwright_comm::Cluster;
use shardwright_ir::{DType, Phase};
use shardwright_models::{Checkpoint, Decoder, DecoderShape, Model};

use crate::forward::Dims;
use crate::{Error, Options};

pub(crate) const DEFAULT_SEQ: usize = 2048;
const DEFAULT_NEW_TOKENS: usize = 64;
/// The most sequences in a training step.
const MAX_BATCH: usize = 1 << 24;
/// The one phase of a training step.
pub(crate) const MICRO_BATCH: &str = "micro-batch";

/// One prefill of up to `seq` tokens for each of `batch` sequences, and then `new_tokens` decode steps; or a
/// training step on as many sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub(crate) batch: usize,
    pub(crate) seq: usize,
    pub(crate) new_tokens: usize,
    pub(crate) dtype: DType,
    /// Set if it trains. It divides the batch.
    pub(crate) micro_batches: Option<usize>,
}

impl Workload {
    /// What the options leave open shrinks to fit the model's limit. What they state is never changed.
    pub(crate) fn new(model: &Model, options: &Options, cluster: &Cluster) -> Result<Self, Error> {
        let limit = model.max_positions();
        let (dtype, bound) = (options.dtype_on(cluster), Dims::bind(model, options, options.inputs.as_ref())?);
        let (batch, seq) = (bound.get("batch").unwrap_or(1), bound.get("tokens"));
        if options.train.is_some() {
            if options.max_new_tokens.is_some() {
                return Err(
                    Error::bad("--max-new-tokens conflicts with --train").help("a training step decodes nothing")
                );
            }
            if !(1..=MAX_BATCH).contains(&batch) {
                return Err(Error::bad(format!("the batch is {batch}, but must be from 1 to {MAX_BATCH}")));
            }
            let seq = seq.unwrap_or(DEFAULT_SEQ.min(limit));
            return Ok(Self { batch, seq, new_tokens: 0, dtype, micro_batches: Some(1) });
        }
        let wanted = options.max_new_tokens.unwrap_or(DEFAULT_NEW_TOKENS.min(limit / 2));
        let seq = seq.unwrap_or(DEFAULT_SEQ.min(limit.saturating_sub(wanted)).max(1));
        let new_tokens = options.max_new_tokens.unwrap_or(DEFAULT_NEW_TOKENS.min(limit.saturating_sub(seq)));
        if seq.saturating_add(new_tokens) > limit {
            let more = if new_tokens > 0 { format!(" and {new_tokens} new ones") } else { String::new() };
            let cause = format!("a prompt of {seq} tokens{more} is too long: {} has {limit} positions", model.name());
            return Err(Error::bad(cause).help("shorten the prompt, or lower --seq or --max-new-tokens"));
        }
        Ok(Self { batch, seq, new_tokens, dtype, micro_batches: None })
    }

    /// The length of the KV cache.
    pub(crate) fn context(&self) -> usize {
        self.seq.saturating_add(self.new_tokens)
    }

    pub(crate) fn decoder(&self, model: &Model, checkpoint: Option<&Checkpoint>) -> Result<Decoder, Error> {
        if let Some(count) = self.micro_batches {
            return Ok(model.loss_graph(self.batch / count, self.seq, self.dtype, checkpoint)?);
        }
        Ok(model.decoder(&DecoderShape::new(self.batch, self.seq, self.context(), self.dtype), checkpoint)?)
    }

    /// Decoding is priced at the mean length of its cache.
    pub(crate) fn phases(&self) -> Vec<Phase> {
        if let Some(count) = self.micro_batches {
            return vec![Phase::new(MICRO_BATCH, Vec::new(), count)];
        }
        let decode = Phase::new("decode", vec![1, self.seq + self.new_tokens.div_ceil(2)], self.new_tokens);
        [Phase::new("prefill", vec![self.seq; 2], 1)]
            .into_iter()
            .chain((self.new_tokens > 0).then_some(decode))
            .collect()
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, seq, new_tokens, dtype, micro_batches } = self;
        match micro_batches {
            None => write!(f, "batch {batch}, {seq} prompt tokens, {new_tokens} decode steps, {dtype}"),
            Some(1) => write!(f, "training on {batch} x {seq} tokens, {dtype}"),
            Some(count) => write!(f, "training on {batch} x {seq} tokens in {count} micro-batches, {dtype}"),
        }
    }
}
