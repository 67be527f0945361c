//! Turns a file's text or records into documents of tokens.

use std::path::Path;

use serde_json::Value;
use shardwright_base::Error;
use shardwright_models::{ChatTemplate, Conversation, Model, Tokenizer};

use crate::fields::Fields;
use crate::format::{self, Format};
use crate::lines::{Lines, PIECE_BYTES};
use crate::record::{FORMS, Record};
use crate::text::{Encoder, common_prefix};
use crate::tokenized::Sequence;
use crate::{Data, IGNORED, json};

const MAX_TOKENS: usize = 1 << 30;
const TOO_SHORT: &str = "the text has no token to predict, and is passed over";
const NO_END_TOKEN: &str = "the text gets no end token, where TRL would add one; write one into it if you want it";
const LIKE_JSON: &str = "this starts like JSON, but is trained on as plain text, brackets and all";
/// With these, other trainers leave a message out of the loss. TRL does not.
const MESSAGE_WEIGHTS: [&str; 4] = ["weight", "train", "training", "masked"];
const PROMPT_DIFFERS: &str =
    "the prompt's last tokens change once the completion follows, so the loss starts where they do";

pub(crate) fn read(path: &Path, model: &Model) -> Result<Data, Error> {
    let (mut lines, format) = format::open(path)?;
    let data = Data {
        path: path.to_owned(),
        is_array: matches!(format, Format::JsonArray | Format::JsonStream),
        ..Data::default()
    };
    let mut reader = Reader { data, model, tokenizer: None, templates: [None, None] };
    let mut item = 0;
    let outcome = match format {
        Format::Text => reader.plain_text(&mut lines),
        Format::JsonLines => json::read_lines(&mut lines, &mut |record, line| reader.record(record, line)),
        Format::JsonArray => json::read_array(&mut lines, &mut item, &mut |record, item| reader.record(record, item)),
        Format::JsonStream => json::read_stream(&mut lines, &mut item, &mut |record, item| reader.record(record, item)),
    };
    let place = reader.data.place(if reader.data.is_array { item } else { lines.line() });
    outcome.map_err(|error| error.within(place))?;
    reader.data.notes.of_tokenizer = reader.tokenizer.and_then(|tokenizer| tokenizer.note());
    Ok(reader.data)
}

/// The tokenizer and the templates are read only once a record needs them.
struct Reader<'a> {
    data: Data,
    model: &'a Model,
    tokenizer: Option<Tokenizer>,
    /// For conversations without tools, and with them.
    templates: [Option<ChatTemplate>; 2],
}

impl Reader<'_> {
    fn plain_text(&mut self, lines: &mut Lines) -> Result<(), Error> {
        let mut text = String::new();
        while text.len() < json::MAX_RECORD_BYTES && text.trim_start().is_empty() {
            if !lines.piece(&mut text)? {
                return Ok(());
            }
        }
        let start: String = text.chars().filter(|character| !character.is_whitespace()).take(2).collect();
        if ["{", "[", "{\"", "{'", "[{", "[[", "[\""].contains(&start.as_str()) {
            self.data.notes.add(LIKE_JSON, 1);
        }
        let tokenizer = self.tokenizer()?;
        let mut encoder = Encoder::new(&tokenizer);
        while !text.is_empty() {
            while text.len() < PIECE_BYTES / 2 && lines.piece(&mut text)? {}
            encoder.push(&text, &mut self.data.ids)?;
            self.check_size()?;
            text.clear();
            lines.piece(&mut text)?;
        }
        self.end_text(1);
        Ok(())
    }

    fn record(&mut self, record: Value, number: usize) -> Result<(), Error> {
        let Value::Object(fields) = record else {
            return Err(
                Error::bad("this is not a JSON object").help(format!("{FORMS}; plain text belongs in a .txt file"))
            );
        };
        let mut fields = Fields::new(fields);
        match Record::take(&mut fields, self.model.vocabulary())? {
            Record::Tokens(sequences) => sequences.into_iter().for_each(|sequence| self.push(sequence, number)),
            Record::Text(text) => self.text(&text, number)?,
            Record::Completion { prompt, completion } => self.completion(&prompt, &completion, number)?,
            Record::Chat { conversation, prompt_messages } => self.chat(conversation, prompt_messages, number)?,
        }
        fields.left().for_each(|name| self.data.notes.add_unused_field(name));
        self.check_size()
    }

    fn text(&mut self, text: &str, number: usize) -> Result<(), Error> {
        let tokenizer = self.tokenizer()?;
        Encoder::new(&tokenizer).push(text, &mut self.data.ids)?;
        if self.end_text(number) && tokenizer.end_text().is_some_and(|end| !text.ends_with(end)) {
            self.data.notes.add(NO_END_TOKEN, number);
        }
        Ok(())
    }

    fn completion(&mut self, prompt: &str, completion: &str, number: usize) -> Result<(), Error> {
        let tokenizer = self.tokenizer()?;
        let end = tokenizer.end_text().ok_or_else(|| {
            Error::bad("a completion must end in the end token, and the tokenizer names none")
                .help("set `eos_token` in tokenizer_config.json")
        })?;
        let whole = [prompt, completion, if completion.ends_with(end) { "" } else { end }].concat();
        self.push_answer(&tokenizer.encode(prompt)?, tokenizer.encode(&whole)?, number);
        Ok(())
    }

    fn chat(&mut self, mut conversation: Conversation, prompt_messages: usize, number: usize) -> Result<(), Error> {
        let way_out = |error| {
            Error::from(error).help("use the model's Instruct version, or write each conversation out as `text`")
        };
        for name in MESSAGE_WEIGHTS {
            if conversation.messages.iter().any(|message| message.get(name).is_some()) {
                self.data.notes.add_unused_field(&format!("messages[].{name}"));
            }
        }
        let has_tools = !conversation.tools.is_empty();
        let tokenizer = self.tokenizer()?;
        let template = match &mut self.templates[usize::from(has_tools)] {
            Some(template) => template,
            unread => unread.insert(tokenizer.chat_template(has_tools).map_err(way_out)?),
        };
        let whole = template.encode(&conversation, false)?;
        conversation.messages.truncate(prompt_messages);
        let prompt = if prompt_messages == 0 { Vec::new() } else { template.encode(&conversation, true)? };
        self.push_answer(&prompt, whole, number);
        Ok(())
    }

    /// Adds a sequence that is learnt from where it leaves its prompt.
    fn push_answer(&mut self, prompt: &[u32], ids: Vec<u32>, number: usize) {
        let given = common_prefix(prompt, &ids);
        if given < prompt.len() {
            self.data.notes.add(PROMPT_DIFFERS, number);
        }
        let mut labels = ids.clone();
        labels[..given].fill(IGNORED);
        self.push(Sequence { ids, labels }, number);
    }

    /// Adds a sequence that may not be cut.
    fn push(&mut self, Sequence { ids, labels }: Sequence, number: usize) {
        let data = &mut self.data;
        if ids.len() < 2 {
            return data.notes.add(TOO_SHORT, number);
        }
        if labels != ids {
            data.labels.extend(&data.ids[data.labels.len()..]);
            data.labels.extend(labels);
        }
        if ids.len() - 1 > data.longest_ids.0 {
            data.longest_ids = (ids.len() - 1, number);
        }
        data.ids.extend(ids);
        data.ends.push(data.ids.len());
    }

    /// Makes a document of the tokens since the last one, and returns whether there were enough.
    fn end_text(&mut self, number: usize) -> bool {
        let data = &mut self.data;
        let start = data.ends.last().copied().unwrap_or(0);
        if data.ids.len() < start + 2 {
            data.ids.truncate(start);
            data.notes.add(TOO_SHORT, number);
            return false;
        }
        data.longest_text = data.longest_text.max(data.ids.len() - start - 1);
        data.ends.push(data.ids.len());
        true
    }

    fn check_size(&self) -> Result<(), Error> {
        if self.data.ids.len() <= MAX_TOKENS {
            return Ok(());
        }
        Err(Error::bad(format!("the data has more than the limit of {MAX_TOKENS} tokens"))
            .help("split the file, and go on from one part to the next with --save and --resume"))
    }

    fn tokenizer(&mut self) -> Result<Tokenizer, Error> {
        if let Some(tokenizer) = &self.tokenizer {
            return Ok(tokenizer.clone());
        }
        let tokenizer = self.model.tokenizer().map_err(|error| match Error::from(error) {
            error if self.model.has_files() => error,
            error => {
                error.help(r#"give token ids as JSON Lines, such as {"input_ids": [1, 2, 3]}, or a model's folder"#)
            }
        })?;
        Ok(self.tokenizer.insert(tokenizer).clone())
    }
}
