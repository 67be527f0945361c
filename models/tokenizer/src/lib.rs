//! Text to token ids and back, by the model's own `tokenizer.json`.

mod chat;
mod class;
mod python;
mod repr;
mod settings;
mod stream;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::json;
use shardwright_base::files::read_model_text;
use shardwright_model_files::error::{Error, Result};
use shardwright_model_files::files::Files;
use shardwright_model_files::json::Fields;

pub use self::chat::named_templates;
pub use self::chat::{ChatTemplate, Conversation};
use self::class::Rebuilt;
use self::settings::Settings;
pub use self::stream::TextStream;

/// A model's tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    settings: Arc<Settings>,
    rebuilt: Option<Arc<Rebuilt>>,
    files: Files,
    /// The model's, which a tokenizer with added tokens can outgrow.
    vocabulary: usize,
}

impl Tokenizer {
    #[doc(hidden)]
    pub fn open(files: &Files, model_config: &Fields, vocabulary: usize) -> Result<Self> {
        let help = "transformers writes one: `AutoTokenizer.from_pretrained(model).save_pretrained(folder)`";
        let path = files.required("tokenizer.json", help)?;
        let text = read_model_text(&path)?;
        let invalid = |error: &dyn fmt::Display| {
            Error::bad(format!("{} is not a valid tokenizer: {error}", path.display()))
                .help("delete it, and download or copy it again")
        };
        // The library panics on some syntax errors, such as a file that ends inside its decoder.
        serde_json::from_str::<IgnoredAny>(&text).map_err(|error| invalid(&error))?;
        let mut inner: tokenizers::Tokenizer = guarded(|| text.parse()).map_err(|error| invalid(&error))?;
        // Settings left over from training would cut or pad a prompt in silence.
        inner.with_padding(None).with_truncation(None).map_err(|error| invalid(&error))?;
        let settings = Arc::new(Settings::read(files, model_config, &inner)?);
        guarded(|| settings.apply(&mut inner)).map_err(|error| invalid(&error))?;
        let rebuilt = guarded(|| Rebuilt::new(&settings.class, &settings.config, &inner));
        let rebuilt = rebuilt.map_err(|error| invalid(&error))?.map(Arc::new);
        Ok(Self { inner: Arc::new(inner), settings, rebuilt, files: files.clone(), vocabulary })
    }

    /// The ids of a text, with the special tokens that the tokenizer adds by default, such as Llama's BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.ids(text, true)
    }

    /// The ids of a user's message in the model's chat template, up to where the answer starts.
    ///
    /// This reads the template, and downloads it if need be.
    pub fn encode_chat(&self, user_text: &str) -> Result<Vec<u32>, Error> {
        let conversation =
            Conversation { messages: vec![json!({"role": "user", "content": user_text})], ..Conversation::default() };
        self.chat_template(false)?.encode(&conversation, true)
    }

    /// Reads the chat template. A model may have another for conversations with tools.
    #[doc(hidden)]
    pub fn chat_template(&self, has_tools: bool) -> Result<ChatTemplate, Error> {
        ChatTemplate::read(self, has_tools)
    }

    /// The text of the token that ends a text, if the tokenizer names one.
    #[doc(hidden)]
    pub fn end_text(&self) -> Option<&str> {
        self.settings.named.get("eos_token").map(String::as_str)
    }

    /// Says why transformers may give other tokens for the texts that have been encoded so far, if it may.
    #[doc(hidden)]
    pub fn note(&self) -> Option<String> {
        if self.rebuilt.as_ref().is_some_and(|rebuilt| rebuilt.has_differed()) {
            return Some(
                "text is split as tokenizer.json says; transformers 5 follows the tokenizer's class instead, and would \
                 give other tokens for some of this text"
                    .to_owned(),
            );
        }
        self.settings.note(&self.inner)
    }

    /// The text of some ids, special tokens included. Ids that only pad the model's vocabulary have no text.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        guarded(|| self.inner.decode(ids, false))
            .map_err(|error| Error::bad(format!("cannot decode the tokens: {error}")))
    }

    /// Starts to decode, token by token, the text that follows a prompt.
    pub fn stream(&self, prompt_ids: &[u32]) -> TextStream {
        TextStream::new(self.clone(), prompt_ids)
    }

    fn ids(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let encoding = guarded(|| self.inner.encode_fast(text, add_special));
        let encoding = encoding.map_err(|error| Error::bad(format!("cannot tokenize the text: {error}")))?;
        if let Some(&id) = encoding.get_ids().iter().find(|&&id| id as usize >= self.vocabulary) {
            let (token, size) = (self.inner.id_to_token(id).unwrap_or_default(), self.vocabulary);
            return Err(Error::bad(format!("the token `{token}` has id {id}, but the model has only {size} tokens"))
                .help("use the tokenizer that was saved with this model"));
        }
        if let Some(rebuilt) = &self.rebuilt {
            rebuilt.compare(text, add_special, encoding.get_ids());
        }
        Ok(encoding.get_ids().to_vec())
    }
}

/// The library panics on a few inconsistent files, such as one whose post-processor adds a token that it never defines.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err("tokenizer.json is inconsistent".into()))
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocabulary", &self.vocabulary).finish_non_exhaustive()
    }
}
