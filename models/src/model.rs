//! A model, from its name to its graphs and files.

use std::path::Path;
use std::sync::Arc;

use shardwright_ir::DType;

use crate::decoder::check_micro_batch;
use crate::error::Result;
use crate::files::Files;
use crate::hub::{Repo, Settings};
use crate::json::{self, Fields};
use crate::network::{Network, model_type};
use crate::sequence::Task;
use crate::spec::Spec;
use crate::{Checkpoint, Decoder, DecoderShape, Error, Progress, Tokenizer};

/// The files beside the config and the weights that transformers needs to generate text.
const COMPANIONS: [&str; 7] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
];

/// A model whose config has been read and checked. Its weights and tokenizer are read only when asked for.
#[derive(Clone, Debug)]
pub struct Model {
    name: String,
    files: Option<Files>,
    config: Fields,
    network: Network,
}

impl Model {
    /// Opens a model folder, a bare config (any `.json` file), a preset such as `llama-3.1-8b`, or a Hub name:
    /// `org/name` or `org/name@revision`. Downloads, now and later, report to `progress`.
    pub fn open(spec: &str, progress: Progress) -> Result<Self, Error> {
        match Spec::parse(spec)? {
            Spec::Preset(preset) => Self::new(preset.name, None, preset.config()?),
            Spec::Config(path) => Self::read(spec, None, &path),
            Spec::Folder(folder) => Self::from_files(spec, Files::Folder(folder)),
            Spec::Hub { name, revision } => {
                let repo = Repo::new(Settings::from_environment()?, name, revision, progress);
                Self::from_files(spec.trim(), Files::Hub(Arc::new(repo)))
            }
        }
    }

    pub(crate) fn from_files(name: &str, files: Files) -> Result<Self> {
        let path = files.required("config.json", "use a model in the format that transformers saves")?;
        Self::read(name, Some(files), &path)
    }

    fn read(name: &str, files: Option<Files>, config: &Path) -> Result<Self> {
        Self::new(name, files, Fields::read(config)?).map_err(|error| error.within(name))
    }

    fn new(name: &str, files: Option<Files>, config: Fields) -> Result<Self> {
        Ok(Self { name: name.to_owned(), files, network: Network::new(&config)?, config })
    }

    /// The name or path that it was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of token ids, and so of logits.
    pub fn vocabulary(&self) -> usize {
        self.network.vocabulary()
    }

    /// The most tokens that one sequence may have, prompt and answer together.
    pub fn max_positions(&self) -> usize {
        self.network.max_positions()
    }

    /// Whether it comes with weights. A preset, a bare config and a folder with no weights in any format do not.
    pub fn has_files(&self) -> bool {
        self.files.as_ref().is_some_and(Files::has_weights)
    }

    /// Opens its safetensors files, downloading them if need be. Its tensors go by the graphs' names.
    pub fn checkpoint(&self) -> Result<Checkpoint, Error> {
        Checkpoint::open(self.files("weights")?, &|stored| self.network.weight_name(stored))
    }

    /// Reads its `tokenizer.json`, downloading it if need be.
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        Tokenizer::open(self.files("tokenizer")?, self.vocabulary())
    }

    /// The tokens that end a text: those of `generation_config.json`, or else of the config. There may be none.
    pub fn end_tokens(&self) -> Result<Vec<u32>, Error> {
        const FILE: &str = "generation_config.json";
        if let Some(files) = &self.files
            && let Some(ids) = files.optional_fields(FILE)?.ids("eos_token_id").map_err(|error| error.within(FILE))?
        {
            return Ok(ids);
        }
        let ids = self.config.ids("eos_token_id").map_err(|error| error.within(&self.name))?;
        let default = self.network.default_end_token().filter(|_| !self.config.has("eos_token_id"));
        Ok(ids.unwrap_or_else(|| default.into_iter().collect()))
    }

    /// Builds the graph that serves both prefill and decode.
    ///
    /// A weight is held in its stored type, or in the compute type if that is narrower. With a checkpoint, the stored
    /// types are its own, and it must hold exactly the weights that the config describes.
    pub fn decoder(&self, shape: &DecoderShape, checkpoint: Option<&Checkpoint>) -> Result<Decoder, Error> {
        let checked = shape.check(self.max_positions());
        let decoder = checked.and_then(|()| self.network.graph(Task::Generate(shape), checkpoint));
        decoder.map_err(|error| error.within(&self.name))
    }

    /// Builds the graph of one micro-batch of training, with the config's dropout and no cache.
    ///
    /// - Its one run-time size is `tokens`.
    /// - Its inputs are `input_ids`, `positions` and `labels`, all i32 `[batch, tokens]`. A label is the token that
    ///   follows, and a negative one is ignored.
    /// - Its output is `loss`, the f32 sum of the tokens' cross-entropies.
    ///
    /// Every weight is held in `dtype`, whatever it is stored in. Names are those of [`decoder`](Self::decoder).
    pub fn loss_graph(
        &self,
        batch: usize,
        tokens: usize,
        dtype: DType,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Decoder, Error> {
        let checked = check_micro_batch(batch, tokens, dtype, self.max_positions());
        let graph = checked.and_then(|()| self.network.graph(Task::Train { batch, tokens, dtype }, checkpoint));
        graph.map_err(|error| error.within(&self.name))
    }

    /// The names and UTF-8 contents of the files that make a folder of this model's weights one that transformers
    /// loads: `config.json` first, then those of the generation config and the tokenizer that the model has.
    pub fn companion_files(&self) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let config = self.config.clone().with("model_type", model_type(&self.config)?);
        let mut companions = vec![("config.json".to_owned(), config.to_text().into_bytes())];
        let Some(files) = &self.files else { return Ok(companions) };
        for name in COMPANIONS {
            if let Some(path) = files.optional(name)? {
                companions.push((name.to_owned(), json::read_text(&path)?.into_bytes()));
            }
        }
        Ok(companions)
    }

    fn files(&self, wanted: &str) -> Result<&Files> {
        self.files.as_ref().ok_or_else(|| {
            Error::bad(format!("{} gives only a model's sizes, and has no {wanted}", self.name))
                .help("give a model folder or a Hub name, such as HuggingFaceTB/SmolLM2-135M-Instruct")
        })
    }
}
