//! The work that a plan is for.

use std::fmt;

use shardwright_base::{Error, ensure};
use shardwright_ir::{DType, Phase};
use shardwright_models::{Checkpoint, Decoder, DecoderShape, ForwardShape, Model};

use crate::dims::{DEFAULT_SEQ, Dims};
use crate::inputs::{Tensors, brief};
use crate::request::Request;

const DEFAULT_NEW_TOKENS: usize = 64;
/// The most sequences in a training step.
const MAX_BATCH: usize = 1 << 24;

/// What one step does.
#[derive(Clone, Debug, PartialEq)]
pub enum Workload {
    /// A language model's prefill and its decode steps.
    Generate(GenerationSizes),
    /// A language model's training step.
    Train(TrainingSizes),
    /// One forward pass of any model. If a traced module trains, this is one micro-batch.
    Forward(ForwardShape),
    /// A graph of the user's own, which has its own sizes and types.
    Graph,
}

impl Workload {
    /// Its sizes, if it generates.
    pub fn generation(&self) -> Option<GenerationSizes> {
        if let Self::Generate(sizes) = self { Some(*sizes) } else { None }
    }

    /// Its sizes, if it trains a language model.
    pub fn training(&self) -> Option<TrainingSizes> {
        if let Self::Train(sizes) = self { Some(*sizes) } else { None }
    }

    /// Its shape, if it is a forward pass.
    pub fn forward(&self) -> Option<&ForwardShape> {
        if let Self::Forward(shape) = self { Some(shape) } else { None }
    }

    /// Whether a language model generates or trains.
    pub fn generates_or_trains(&self) -> bool {
        matches!(self, Self::Generate(_) | Self::Train(_))
    }

    /// A model's compute type.
    pub fn dtype(&self) -> Option<DType> {
        match self {
            Self::Generate(sizes) => Some(sizes.dtype),
            Self::Train(sizes) => Some(sizes.dtype),
            Self::Forward(shape) => Some(shape.dtype),
            Self::Graph => None,
        }
    }

    /// The samples in one run of the graph, if the model has a batch.
    pub(crate) fn batch_of_one_run(&self) -> Option<usize> {
        match self {
            Self::Generate(sizes) => Some(sizes.batch),
            Self::Train(sizes) => Some(sizes.batch / sizes.micro_batches),
            Self::Forward(shape) => shape.dims.get("batch").copied(),
            Self::Graph => None,
        }
    }

    /// The sizes and the type, as one line of a report. `micro_batches` is set in training.
    pub(crate) fn describe(&self, micro_batches: Option<usize>) -> Option<String> {
        match self {
            Self::Generate(sizes) => Some(sizes.to_string()),
            Self::Train(sizes) => Some(sizes.to_string()),
            Self::Forward(shape) => Some(describe_forward(shape, micro_batches)),
            Self::Graph => None,
        }
    }
}

/// One prefill of up to `seq` tokens for each of `batch` sequences, and then `new_tokens` decode steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GenerationSizes {
    /// The number of sequences.
    pub batch: usize,
    /// The tokens of the longest prompt.
    pub seq: usize,
    /// The number of decode steps.
    pub new_tokens: usize,
    /// The compute type.
    pub dtype: DType,
}

impl GenerationSizes {
    /// What the request leaves open shrinks to fit the model's limit. What it states is never changed.
    pub fn new(model: &Model, request: &Request, inputs: Option<&Tensors>) -> Result<Self, Error> {
        let limit = model.max_positions();
        let dims = Dims::bind(model, &request.sizes, inputs)?;
        let asked = request.sizes.max_new_tokens;
        let wanted = asked.unwrap_or(DEFAULT_NEW_TOKENS.min(limit / 2));
        let seq = dims.get("tokens").unwrap_or(DEFAULT_SEQ.min(limit.saturating_sub(wanted)).max(1));
        let new_tokens = asked.unwrap_or(DEFAULT_NEW_TOKENS.min(limit.saturating_sub(seq)));
        if seq.saturating_add(new_tokens) > limit {
            let more = if new_tokens > 0 { format!(" and {new_tokens} new ones") } else { String::new() };
            let cause = format!("a prompt of {seq} tokens{more} is too long: {} has {limit} positions", model.name());
            return Err(Error::bad(cause).help("shorten the prompt, or lower --seq or --max-new-tokens"));
        }
        Ok(Self { batch: dims.get("batch").unwrap_or(1), seq, new_tokens, dtype: request.dtype })
    }

    /// The most tokens of a sequence in all.
    pub fn context(&self) -> usize {
        self.seq.saturating_add(self.new_tokens)
    }

    /// The bounds of its graph, in which a layer with a sliding window caches only that window.
    pub fn shape(&self) -> DecoderShape {
        let mut shape = DecoderShape::new(self.batch, self.seq, self.context(), self.dtype);
        shape.windowed_cache = true;
        shape
    }

    /// The graph that serves both prefill and decode.
    pub fn decoder(&self, model: &Model, checkpoint: Option<&Checkpoint>) -> Result<Decoder, Error> {
        Ok(model.decoder(&self.shape(), checkpoint)?)
    }

    /// Decoding is priced at the mean length of its cache.
    pub(crate) fn phases(&self) -> Vec<Phase> {
        let mut phases = vec![Phase::new("prefill", vec![self.seq; 2], 1)];
        if self.new_tokens > 0 {
            phases.push(Phase::new("decode", vec![1, self.seq + self.new_tokens.div_ceil(2)], self.new_tokens));
        }
        phases
    }
}

impl fmt::Display for GenerationSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, seq, new_tokens, dtype } = self;
        write!(f, "batch {batch}, {seq} prompt tokens, {new_tokens} decode steps, {dtype}")
    }
}

/// A training step on `batch` sequences of `seq` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrainingSizes {
    /// The sequences of the whole step.
    pub batch: usize,
    /// The tokens of each.
    pub seq: usize,
    /// The compute type.
    pub dtype: DType,
    /// The number of micro-batches, which divides the batch.
    pub micro_batches: usize,
}

impl TrainingSizes {
    /// The requested step, as one micro-batch.
    pub(crate) fn new(model: &Model, request: &Request, inputs: Option<&Tensors>) -> Result<Self, Error> {
        let dims = Dims::bind(model, &request.sizes, inputs)?;
        let batch = dims.get("batch").unwrap_or(1);
        ensure!(
            request.sizes.max_new_tokens.is_none(),
            "--max-new-tokens conflicts with --train";
            "drop --max-new-tokens: a training step decodes nothing"
        );
        ensure!((1..=MAX_BATCH).contains(&batch), "the batch is {batch}, but must be from 1 to {MAX_BATCH}");
        let seq = dims.get("tokens").unwrap_or(DEFAULT_SEQ.min(model.max_positions()));
        Ok(Self { batch, seq, dtype: request.dtype, micro_batches: 1 })
    }

    /// The graph of one micro-batch.
    pub fn decoder(&self, model: &Model, checkpoint: Option<&Checkpoint>) -> Result<Decoder, Error> {
        Ok(model.loss_graph(self.batch / self.micro_batches, self.seq, self.dtype, checkpoint)?)
    }
}

impl fmt::Display for TrainingSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, seq, dtype, micro_batches } = self;
        match micro_batches {
            1 => write!(f, "training on {batch} x {seq} tokens, {dtype}"),
            count => write!(f, "training on {batch} x {seq} tokens in {count} micro-batches, {dtype}"),
        }
    }
}

/// The phases of a step that runs the graph once, at its bounds.
pub(crate) fn one_run() -> Vec<Phase> {
    vec![Phase::new("run", Vec::new(), 1)]
}

/// The phases of a training step.
pub(crate) fn micro_batches(count: usize) -> Vec<Phase> {
    vec![Phase::new("micro-batch", Vec::new(), count)]
}

fn describe_forward(shape: &ForwardShape, micro_batches: Option<usize>) -> String {
    let dims = shape.dims.iter().map(|(name, length)| format!("{name}={length}, "));
    let values = shape.values.iter().map(|(name, tensor)| format!("{name}={}, ", brief(tensor)));
    let work = match micro_batches {
        None => "one forward pass,".to_owned(),
        Some(1) => "training on".to_owned(),
        Some(count) => format!("training on {count} micro-batches of"),
    };
    format!("{work} {}{}", dims.chain(values).collect::<String>(), shape.dtype)
}
