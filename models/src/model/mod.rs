//! A model, from its name to its graphs and files.

mod served;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_base::files::{list, read_model_text};
use shardwright_hub::{Repo, Settings};
use shardwright_ir::{Architecture, DType, Graph};

use crate::checkpoint::Named;
use crate::decoder::check_micro_batch;
use crate::error::Result;
use crate::files::Files;
use crate::json::Fields;
use crate::network::{Network, text_model};
use crate::plain::{self, Plain};
use crate::sequence::Task;
use crate::spec::{Spec, has_extension};
use crate::storage::{self, Assumptions, Storage};
use crate::trace::Trace;
use crate::tuning::Tuning;
use crate::{
    Checkpoint, Decoder, DecoderShape, Dim, Error, ForwardShape, InputSpec, Progress, Tokenizer, generation, sidecars,
};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
/// The files beside the config and the weights that transformers needs to generate text.
const COMPANIONS: [&str; 8] = [
    GENERATION_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
];

/// A model that has been read and checked: a language model, or a plain network such as an ONNX file or a timm ResNet.
/// Its weights and tokenizer are read only when asked for.
#[derive(Clone, Debug)]
pub struct Model {
    name: String,
    files: Option<Files>,
    config: Fields,
    kind: Kind,
    /// Set if it was made from this text, and so cannot be opened by its name.
    description: Option<Arc<str>>,
    notes: Vec<String>,
    storage: Storage,
}

#[derive(Clone, Debug)]
enum Kind {
    Language(Network),
    Plain(Arc<dyn Plain>),
}

impl Model {
    /// Opens a model folder, a bare config (any `.json` file), an `.onnx` file, a preset such as `llama-3.1-8b`, or a
    /// Hub name: `org/name` or `org/name/file.onnx`, with an optional `@revision`. Downloads, now and later, report to
    /// `progress`.
    pub fn open(spec: &str, progress: Progress) -> Result<Self, Error> {
        match Spec::parse(spec)? {
            Spec::Preset(preset) => Self::new(preset.name, None, preset.config()?),
            Spec::Config(path) => Self::from_config(spec, &path),
            Spec::Onnx(path) => Self::onnx(spec, &path),
            Spec::Folder(folder) => Self::from_folder(spec, folder),
            Spec::Hub { name, revision, onnx } => {
                let files = Files::Hub(Arc::new(Repo::new(Settings::from_environment()?, name, revision, progress)));
                let Some(file) = onnx else { return Self::from_files(spec.trim(), files) };
                let path = files.required(file, "give the path of an .onnx file inside the repository")?;
                // Exporters put large weights under one of these names. The cache knows a revision by its config.
                for beside in [format!("{file}_data"), format!("{file}.data"), "config.json".to_owned()] {
                    files.optional(&beside)?;
                }
                Self::onnx(spec.trim(), &path)
            }
        }
    }

    /// A language model with no weights, from the paths of its [`companion_files`](Self::companion_files) in a folder.
    #[doc(hidden)]
    pub fn from_companions(folder: &Path, paths: BTreeMap<String, PathBuf>) -> Result<Self, Error> {
        Self::from_files(&folder.display().to_string(), Files::Listed(folder.to_owned(), paths))
    }

    /// A model with no weights, from the JSON of a config or of a traced PyTorch module.
    #[doc(hidden)]
    pub fn described(name: &str, text: &str) -> Result<Self, Error> {
        let read = || {
            let fields = Fields::parse(text.as_bytes())?;
            let Some(trace) = Trace::described(&fields, text)? else { return Self::new(name, None, fields) };
            let (config, kind) = (Fields::default(), Kind::Plain(Arc::new(trace)));
            Ok(Self {
                name: name.to_owned(),
                files: None,
                config,
                kind,
                description: None,
                notes: Vec::new(),
                storage: Storage::default(),
            })
        };
        Ok(Self { description: Some(text.into()), ..read().map_err(|error| error.within(name))? })
    }

    /// The text that it was [`described`](Self::described) by.
    #[doc(hidden)]
    pub fn description(&self) -> Option<Arc<str>> {
        self.description.clone()
    }

    /// Whether it is a PyTorch module, which only PyTorch can run.
    #[doc(hidden)]
    pub fn is_traced(&self) -> bool {
        matches!(&self.kind, Kind::Plain(plain) if plain.is_traced())
    }

    /// The same model as transformers holds it: with its own modules, and a language model's weights in this type.
    #[doc(hidden)]
    pub fn in_transformers(&self, dtype: DType) -> Result<Self, Error> {
        if !self.is_language_model() || !dtype.is_float() {
            return Ok(self.clone());
        }
        let network = Network::new(&self.config.clone().with("dtype", dtype.to_string()))?;
        let storage = Storage { keeps_modules_fused: true, ..self.storage.clone() };
        Ok(Self { kind: Kind::Language(network), storage, ..self.clone() })
    }

    /// The same model, stored and routed as the user supposes.
    #[doc(hidden)]
    pub fn assuming(&self, assumptions: Assumptions) -> Result<Self, Error> {
        assumptions.check()?;
        Ok(Self { storage: Storage { assumptions, ..self.storage.clone() }, ..self.clone() })
    }

    /// Its sizes, if it is a language model.
    #[doc(hidden)]
    pub fn architecture(&self) -> Result<Architecture, Error> {
        self.network().map(Network::architecture)
    }

    /// Whether its loss has a term that evens out the experts' loads over a whole step.
    #[doc(hidden)]
    pub fn balances_experts(&self) -> bool {
        self.network().is_ok_and(Network::balances_experts)
    }

    /// Fails if its weights are quantised, since nothing here can run those.
    #[doc(hidden)]
    pub fn check_not_quantized(&self) -> Result<(), Error> {
        let Some(format) = &self.storage.format else { return Ok(()) };
        let cause = format!("{} is quantised ({}), so it can be planned here but not run", self.name, format.source);
        Err(Error::bad(cause).help("use the model's bf16, f16 or f32 release"))
    }

    /// The tensors that hold a graph's weights in a published checkpoint. Their elements come in the order of the graph's.
    #[doc(hidden)]
    pub fn published_tensors(&self, graph: &Graph) -> Vec<(String, Vec<usize>)> {
        let mut in_place_of: BTreeMap<String, Vec<Named>> = BTreeMap::new();
        for mut regrouping in self.network().into_iter().flat_map(Network::regroupings) {
            for weight in regrouping.weights {
                in_place_of.insert(weight.name, std::mem::take(&mut regrouping.published));
            }
        }
        let tensors_of = |weight| {
            let node = graph.node(weight);
            in_place_of
                .remove(node.path())
                .unwrap_or_else(|| vec![Named::new(node.path().to_owned(), &node.ty().shape(&[]))])
        };
        graph.parameters().flat_map(tensors_of).map(|tensor| (tensor.name, tensor.shape)).collect()
    }

    /// An ONNX file is the model unless a config that we can use has its own weights beside it.
    fn from_folder(name: &str, folder: PathBuf) -> Result<Self> {
        let names = list(&folder);
        let onnx: Vec<&str> = names.iter().map(String::as_str).filter(|name| has_extension(name, &["onnx"])).collect();
        let has_own = names.iter().any(|name| has_extension(name, &["safetensors"]));
        match (Self::from_files(name, Files::Folder(folder.clone())), &onnx[..]) {
            (configured, []) => configured,
            (Ok(model), _) if has_own => Ok(model),
            (_, [file]) => Self::onnx(name, &folder.join(file)),
            (_, [first, ..]) => Err(Error::bad(format!("{name} holds several ONNX files: {}", onnx.join(", ")))
                .help(format!("name one, as in {}", folder.join(first).display()))),
        }
    }

    fn onnx(name: &str, path: &Path) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            files: None,
            config: Fields::default(),
            kind: Kind::Plain(plain::onnx(path)?),
            description: None,
            notes: Vec::new(),
            storage: Storage::default(),
        })
    }

    pub(crate) fn from_files(name: &str, files: Files) -> Result<Self> {
        let path = files.optional(CONFIG)?;
        let unasked = sidecars::fetch(&files);
        let help = "use a model in the format that transformers saves";
        let path = path.ok_or_else(|| sidecars::missing(&files, CONFIG, help))?;
        let note = sidecars::note(&files);
        let mut model = Self::read(name, Some(files.clone()), &path)?.beside(&files)?;
        model.notes.extend(note.into_iter().chain(unasked));
        Ok(model)
    }

    /// Takes the weights' format from a file beside the config, unless the config states it.
    fn beside(mut self, files: &Files) -> Result<Self> {
        if self.storage.format.is_none() {
            self.storage.format = sidecars::format(files).map_err(|error| error.within(&self.name))?;
        }
        Ok(self)
    }

    /// The sizes alone. A folder's own config still describes the weights that lie beside it.
    fn from_config(name: &str, path: &Path) -> Result<Self> {
        let model = Self::read(name, None, path)?;
        if path.ends_with(CONFIG) {
            model.beside(&Files::Folder(path.parent().unwrap_or(path).to_owned()))
        } else {
            Ok(model)
        }
    }

    fn read(name: &str, files: Option<Files>, config: &Path) -> Result<Self> {
        Self::new(name, files, Fields::read(config)?).map_err(|error| error.within(name))
    }

    fn new(name: &str, files: Option<Files>, config: Fields) -> Result<Self> {
        let text_model = text_model(&config)?;
        let left_out = text_model
            .as_ref()
            .map(|_| "only the model's text is planned and run: its parts for images are left out".to_owned());
        let config = text_model.unwrap_or(config);
        let kind = match plain::configured(&config)? {
            Some(plain) => Kind::Plain(plain),
            None => Kind::Language(Network::new(&config)?),
        };
        let mut notes = if let Kind::Language(network) = &kind { network.notes().to_vec() } else { Vec::new() };
        notes.extend(left_out);
        let storage =
            Storage { format: storage::of_config(&config)?, tuning: Tuning::of_config(&config)?, ..Storage::default() };
        Ok(Self { name: name.to_owned(), files, kind, config, description: None, notes, storage })
    }

    /// The name or path that it was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What its files ask for and do not get, such as an adapter beside the weights. Show these to the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether it is a language model of a built-in family, which can generate and train. Any other model has only a
    /// [`forward`](Self::forward) graph.
    pub fn is_language_model(&self) -> bool {
        matches!(self.kind, Kind::Language(_))
    }

    /// The number of token ids, and so of logits; 0 unless it is a language model.
    pub fn vocabulary(&self) -> usize {
        self.network().map_or(0, Network::vocabulary)
    }

    /// The most tokens that one sequence may have, prompt and answer together; 0 unless it is a language model.
    pub fn max_positions(&self) -> usize {
        self.network().map_or(0, Network::max_positions)
    }

    /// Whether it comes with weights. A preset, a bare config and a folder with no weights in any format do not.
    pub fn has_files(&self) -> bool {
        matches!(&self.kind, Kind::Plain(plain) if plain.holds_weights())
            || self.files.as_ref().is_some_and(Files::has_weights)
    }

    /// Opens its weights, downloading them if need be. Its tensors go by the graphs' names.
    pub fn checkpoint(&self) -> Result<Checkpoint, Error> {
        self.check_not_quantized()?;
        match &self.kind {
            Kind::Language(network) => {
                let mut checkpoint = Checkpoint::open(self.files("weights")?, &|stored| network.weight_name(stored))?;
                network
                    .regroupings()
                    .try_for_each(|regrouping| checkpoint.regroup(regrouping))
                    .map_err(|error| error.within(&self.name))?;
                Ok(checkpoint)
            }
            Kind::Plain(plain) => plain.checkpoint(self.files("weights")),
        }
    }

    /// What a forward pass is given. A language model takes `input_ids`, `[batch, tokens]`.
    pub fn inputs(&self) -> Vec<InputSpec> {
        if let Kind::Plain(plain) = &self.kind {
            return plain.inputs();
        }
        let dims = ["batch", "tokens"].map(|name| Dim::Named { name: name.to_owned(), default: None }).into();
        vec![InputSpec { name: "input_ids".to_owned(), dtype: DType::I32, dims, is_static: false }]
    }

    /// Builds the graph of one forward pass. Static inputs are not among its inputs.
    ///
    /// A language model's has no cache. It takes `positions` beside `input_ids`, gives `logits` as
    /// `[batch, tokens, vocabulary]`, and has `tokens` as a run-time size.
    pub fn forward(&self, shape: &ForwardShape, checkpoint: Option<&Checkpoint>) -> Result<Decoder, Error> {
        let built = shape.check(&self.inputs()).and_then(|()| match &self.kind {
            Kind::Plain(plain) => plain::forward(&**plain, shape, checkpoint),
            Kind::Language(network) => {
                let (batch, tokens, dtype) = (shape.dims["batch"], shape.dims["tokens"], shape.dtype);
                check_micro_batch(batch, tokens, dtype, network.max_positions())?;
                network.graph(Task::Forward { batch, tokens, dtype }, checkpoint, &self.storage)
            }
        });
        built.map_err(|error| error.within(&self.name))
    }

    /// Reads its `tokenizer.json`, downloading it if need be.
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        let vocabulary = self.network()?.vocabulary();
        Tokenizer::open(self.files("tokenizer")?, &self.config, vocabulary)
    }

    /// The tokens that end a text: those of `generation_config.json`, or else of the config. There may be none.
    pub fn end_tokens(&self) -> Result<Vec<u32>, Error> {
        if let Some(files) = &self.files
            && let Some(ids) = files
                .optional_fields(GENERATION_CONFIG)?
                .ids("eos_token_id")
                .map_err(|error| error.within(GENERATION_CONFIG))?
        {
            return Ok(ids);
        }
        let ids = self.config.ids("eos_token_id").map_err(|error| error.within(&self.name))?;
        let default = self.network()?.default_end_token().filter(|_| !self.config.has("eos_token_id"));
        Ok(ids.unwrap_or_else(|| default.into_iter().collect()))
    }

    /// Says why transformers would generate other tokens, if it would.
    #[doc(hidden)]
    pub fn generation_notes(&self) -> Result<Vec<String>, Error> {
        let Some(path) = self.files.as_ref().map(|files| files.optional(GENERATION_CONFIG)).transpose()?.flatten()
        else {
            return Ok(Vec::from_iter(generation::note(CONFIG, &self.config)));
        };
        let settings = Fields::read(&path)?;
        let mut notes = Vec::from_iter(generation::note(GENERATION_CONFIG, &settings));
        if settings.get("eos_token_id").is_none() && !self.end_tokens()?.is_empty() {
            notes.push(format!(
                "{GENERATION_CONFIG} names no end token, so transformers would go on past the one of {CONFIG}; \
                 --ignore-eos does that here"
            ));
        }
        Ok(notes)
    }

    /// Builds the graph that serves both prefill and decode.
    ///
    /// A weight is held in its stored type, or in the compute type if that is narrower. With a checkpoint, the stored
    /// types are its own, and it must hold exactly the weights that the config describes.
    pub fn decoder(&self, shape: &DecoderShape, checkpoint: Option<&Checkpoint>) -> Result<Decoder, Error> {
        let (network, checked) = (self.network()?, shape.check(self.max_positions()));
        let decoder = checked.and_then(|()| network.graph(Task::Generate(shape), checkpoint, &self.storage));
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
        let (network, checked) = (self.network()?, check_micro_batch(batch, tokens, dtype, self.max_positions()));
        let graph =
            checked.and_then(|()| network.graph(Task::Train { batch, tokens, dtype }, checkpoint, &self.storage));
        graph.map_err(|error| error.within(&self.name))
    }

    /// The names and UTF-8 contents of the files that make a folder of this model's weights one that transformers
    /// loads: `config.json` first, then those of the generation config and the tokenizer that the model has.
    pub fn companion_files(&self) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let config = self.config.clone().with("model_type", self.network()?.model_type());
        let mut companions = vec![("config.json".to_owned(), config.to_text().into_bytes())];
        let Some(files) = &self.files else { return Ok(companions) };
        for name in COMPANIONS {
            if let Some(path) = files.optional(name)? {
                companions.push((name.to_owned(), read_model_text(&path)?.into_bytes()));
            }
        }
        Ok(companions)
    }

    /// The chat templates other than the default one, each by its path within the model.
    #[doc(hidden)]
    pub fn named_templates(&self) -> Result<Vec<(String, String)>, Error> {
        self.files.as_ref().map_or(Ok(Vec::new()), shardwright_tokenizer::named_templates)
    }

    fn network(&self) -> Result<&Network> {
        let Kind::Language(network) = &self.kind else {
            return Err(Error::bad(format!("{} has only a forward pass, and cannot generate or train", self.name))
                .help(
                    "use `run`; generating and training need a language model in the format that transformers saves",
                ));
        };
        Ok(network)
    }

    /// Fails, saying what it can do instead, unless it is a language model.
    #[doc(hidden)]
    pub fn check_language_model(&self) -> Result<(), Error> {
        self.network().map(drop)
    }

    fn files(&self, wanted: &str) -> Result<&Files> {
        self.files.as_ref().ok_or_else(|| {
            Error::bad(format!("{} gives only a model's sizes, and has no {wanted}", self.name))
                .help("give a model folder or a Hub name, such as HuggingFaceTB/SmolLM2-135M-Instruct")
        })
    }
}

#[cfg(test)]
mod hub_tests;
