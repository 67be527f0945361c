//! The `generate` workflow: prompts in, text out.

mod generator;

use std::time::Instant;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use shardwright_exec::{Likeliest, together};
use shardwright_ir::Weights;
use shardwright_models::{Model, TextStream, Tokenizer};
use shardwright_planner::{GenerationSizes, Planned};
use shardwright_report::report;

pub use self::generator::Generator;
use crate::damage::damaged_weight;
use crate::plan::{common_plan, plan_stored};
use crate::{Error, Options, Report};

/// What to generate. Make one with [`new`](Self::new), and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The prompts, which run as one batch.
    pub prompts: Vec<String>,
    /// Go on past the model's end tokens.
    pub ignore_eos: bool,
    /// Put each prompt in the model's chat template, as a user's message.
    pub chat: bool,
    /// 0, the default, always takes the likeliest token.
    pub temperature: f32,
    /// The seed for sampling.
    pub seed: u64,
}

impl Generation {
    /// Greedy generation from these prompts, as they are.
    pub fn new(prompts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let prompts = prompts.into_iter().map(Into::into).collect();
        Self { prompts, ignore_eos: false, chat: false, temperature: 0.0, seed: 0 }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.temperature.is_finite() && self.temperature >= 0.0 {
            return Ok(());
        }
        Err(Error::bad(format!("the temperature is {}, and must be 0 or more", self.temperature)))
    }
}

/// What followed one prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Sequence {
    /// The new tokens, with the end token if one stopped it.
    pub ids: Vec<u32>,
    /// Their text, without that end token.
    pub text: String,
}

/// The result of [`generate`]. It serialises as the `--json` of `shardwright generate`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Generated {
    /// What followed the first prompt.
    #[serde(flatten)]
    pub first: Sequence,
    /// What followed each prompt.
    pub sequences: Vec<Sequence>,
    /// The measured seconds of the prefill.
    pub prefill_seconds: f64,
    /// The measured mean seconds of a decode step, or 0 if there was none.
    pub decode_seconds_per_token: f64,
    /// The settings in the model's files with which transformers would have generated otherwise.
    pub notes: Vec<String>,
    /// The plan that ran.
    pub plan: Report,
}

/// Plans for the prompts, loads the model, and generates. `on_text` gets each prompt's index and new text as it comes.
pub fn generate(
    model: &Model,
    options: &Options,
    generation: &Generation,
    on_text: impl FnMut(usize, &str),
) -> Result<Generated, Error> {
    model.check_language_model()?;
    generation.check()?;
    options.check_infers("generate")?;
    options.check_runs_here()?;
    if !model.has_files() {
        let cause = format!("{} has no weights to generate with", model.name());
        return Err(Error::bad(cause).help("give a Hub name or a model's folder; `plan` and `verify` need no weights"));
    }
    let prompts = Prompts::new(model, generation)?;
    let mut sized = options.clone();
    let workload = match &options.plan {
        Some(file) => {
            sized.max_new_tokens = None;
            file.0.workload()?.generation().ok_or_else(|| file.0.not_for_a_language_model())?
        }
        None => {
            let unless_named = |name, length| (!options.dims.contains_key(name)).then_some(length);
            sized.batch = options.batch.or(unless_named("batch", prompts.ids.len()));
            sized.seq = options.seq.or(unless_named("tokens", prompts.longest));
            GenerationSizes::new(model, &sized.request()?, sized.inputs.as_ref())?
        }
    };
    // This fails before any weight is fetched.
    let steps = prompts.steps(workload, options.max_new_tokens, "plan")?;
    let checkpoint = model.checkpoint()?;
    let planned = common_plan(model, &sized, Some(&checkpoint), || plan_stored(model, &sized, Some(&checkpoint)))?;
    continue_prompts(&planned, &checkpoint, &prompts, steps, generation, on_text)
}

/// The prompts as tokens, none of them empty, and what their model knows of text.
pub(crate) struct Prompts {
    ids: Vec<Vec<u32>>,
    longest: usize,
    tokenizer: Tokenizer,
    ends: Vec<u32>,
    notes: Vec<String>,
}

impl Prompts {
    pub(crate) fn new(model: &Model, generation: &Generation) -> Result<Self, Error> {
        let tokenizer = model.tokenizer()?;
        let encode = |text: &String| if generation.chat { tokenizer.encode_chat(text) } else { tokenizer.encode(text) };
        let ids: Vec<Vec<u32>> = generation.prompts.iter().map(encode).collect::<Result<_, _>>()?;
        let longest = ids.iter().map(Vec::len).max().filter(|_| !ids.iter().any(Vec::is_empty));
        let longest = longest.ok_or_else(|| Error::bad("a prompt is empty").help("give each --prompt some text"))?;
        let ends = if generation.ignore_eos { Vec::new() } else { model.end_tokens()? };
        let notes = tokenizer.note().into_iter().chain(model.generation_notes()?).collect();
        Ok(Self { ids, longest, tokenizer, ends, notes })
    }

    /// The number of tokens to generate, if they fit. `verb` is the command that sets the sizes.
    pub(crate) fn steps(&self, workload: GenerationSizes, asked: Option<usize>, verb: &str) -> Result<usize, Error> {
        let (count, longest, steps) = (self.ids.len(), self.longest, asked.unwrap_or(workload.new_tokens));
        let full = asked.is_none() && steps == 0;
        if count > workload.batch
            || longest > workload.seq
            || longest.saturating_add(steps) > workload.context()
            || full
        {
            let asked = format!("{count} x {longest} prompt tokens and {} new ones", steps.max(1));
            let help = format!("shorten the prompt, or {verb} with a larger --batch, --seq or --max-new-tokens");
            return Err(Error::bad(format!("{asked} are too long for a plan of {workload}")).help(help));
        }
        Ok(steps)
    }
}

/// Loads the weights, and generates up to `steps` tokens for each prompt.
pub(crate) fn continue_prompts(
    planned: &Planned,
    weights: &dyn Weights,
    Prompts { ids: prompts, tokenizer, ends, notes, .. }: &Prompts,
    steps: usize,
    &Generation { temperature, seed, .. }: &Generation,
    mut on_text: impl FnMut(usize, &str),
) -> Result<Generated, Error> {
    let mut generator = Generator::running(planned, &planned.program, weights)?;
    together::agree("prompt or sampling", (prompts, ends, steps, temperature, seed))?;
    let mut streams: Vec<Option<TextStream>> = prompts.iter().map(|prompt| Some(tokenizer.stream(prompt))).collect();
    let mut sequences = vec![Sequence::default(); prompts.len()];
    let mut random: Vec<ChaCha8Rng> = (0..prompts.len() as u64).map(|row| sampler(seed, row)).collect();
    let (mut tokens, mut seconds) = (vec![0; prompts.len()], Vec::new());
    while seconds.len() < steps && streams.iter().any(Option::is_some) {
        let start = Instant::now();
        let chosen: Result<Vec<u32>, Error> = if temperature == 0.0 && !seconds.is_empty() {
            generator.decode_greedily(&tokens)?.into_iter().map(finite).collect()
        } else {
            let logits = if seconds.is_empty() { generator.prefill(prompts)? } else { generator.decode(&tokens)? };
            let rows = logits.chunks((logits.len() / prompts.len()).max(1));
            rows.zip(&mut random).map(|(logits, random)| choose(logits, temperature, random)).collect()
        };
        tokens = chosen.map_err(|error| damaged_weight(&planned.graph, weights).unwrap_or(error))?;
        seconds.push(start.elapsed().as_secs_f64());
        for (row, (slot, &token)) in streams.iter_mut().zip(&tokens).enumerate() {
            let Some(stream) = slot else { continue };
            let ended = ends.contains(&token);
            let mut text = if ended { String::new() } else { stream.push(token)? };
            text.extend(slot.take_if(|_| ended || seconds.len() == steps).map(TextStream::finish).transpose()?);
            on_text(row, &text);
            sequences[row].ids.push(token);
            sequences[row].text += &text;
        }
    }
    let decoding = seconds.get(1..).unwrap_or_default();
    Ok(Generated {
        first: sequences[0].clone(),
        sequences,
        prefill_seconds: seconds.first().copied().unwrap_or(0.0),
        decode_seconds_per_token: decoding.iter().fold(0.0, |sum, step| sum + step) / decoding.len().max(1) as f64,
        notes: notes.clone(),
        plan: report(planned)?,
    })
}

/// Each prompt draws from a stream of its own, so its text does not depend on the rest of the batch.
fn sampler(seed: u64, row: u64) -> ChaCha8Rng {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    random.set_stream(row);
    random
}

fn finite(Likeliest { logit, token }: Likeliest) -> Result<u32, Error> {
    if !logit.is_finite() {
        return Err(Error::failed("the model's logits are not finite")
            .help("the activations may overflow a 16-bit type: try --dtype f32"));
    }
    Ok(token)
}

fn choose(logits: &[f32], temperature: f32, random: &mut ChaCha8Rng) -> Result<u32, Error> {
    let found = Likeliest::of(logits);
    let likeliest = finite(found)?;
    if temperature == 0.0 {
        return Ok(likeliest);
    }
    let top = found.logit;
    let weight = |logit: &f32| (f64::from(logit - top) / f64::from(temperature)).exp();
    let mut left = random.random::<f64>() * logits.iter().map(weight).sum::<f64>();
    let drawn = logits.iter().position(|logit| {
        left -= weight(logit);
        left < 0.0
    });
    Ok(drawn.map_or(likeliest, |token| token as u32))
}
