//! Hugging Face models as Shardwright graphs, with their recipes, weights and tokenizers.
//!
//! ```
//! use shardwright_ir::{DType, Mesh};
//! use shardwright_models::{DecoderShape, Model, Progress, Recipe};
//!
//! // A preset needs no files. A folder, a `config.json` or a Hub name opens the same way.
//! let model = Model::open("llama-3.1-8b", Progress::default())?;
//! let decoder = model.decoder(&DecoderShape::new(1, 128, 192, DType::Bf16), None)?;
//!
//! let graph = decoder.graph();
//! let parameters: usize = graph.parameters().map(|weight| graph.ty(weight).elements()).sum();
//! assert_eq!(parameters, 8_030_261_248);
//!
//! // Megatron's tensor parallelism, as constraints for the search.
//! let mesh: Mesh = "tp=8".parse()?;
//! let pins = decoder.pins(Recipe::Tp, &mesh)?;
//! assert!(pins.iter().any(|pin| graph.node(pin.value).path() == "lm_head.weight"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checkpoint;
mod config;
mod decoder;
mod generation;
mod gpt2;
mod inputs;
mod model;
mod net;
mod network;
mod plain;
mod presets;
mod recipe;
mod resnet;
mod retype;
mod rotary;
mod sequence;
mod sidecars;
mod spec;
mod storage;
mod trace;
mod transformer;
mod tuning;

pub use checkpoint::Checkpoint;
pub use decoder::{Decoder, DecoderShape};
pub use inputs::{Dim, InputSpec};
pub use model::Model;
pub use plain::ForwardShape;
pub use recipe::Recipe;
#[doc(inline)]
pub use shardwright_hub::Progress;
#[doc(inline)]
pub use shardwright_model_files::error::Error;
use shardwright_model_files::{error, files, json};
#[doc(hidden)]
pub use shardwright_tokenizer::{ChatTemplate, Conversation};
#[doc(inline)]
pub use shardwright_tokenizer::{TextStream, Tokenizer};
#[doc(hidden)]
pub use {storage::Assumptions, transformer::PADDING_LABEL};
