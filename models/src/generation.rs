//! The settings of a generation config that make transformers choose other tokens than we do.

use serde_json::Value;

use crate::json::{Fields, brief, is_off, number};

/// Settings that have no effect when they are false, empty or 0.
const OFF_BY_DEFAULT: [&str; 19] = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "constraints",
    "diversity_penalty",
    "do_sample",
    "dola_layers",
    "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "max_time",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "token_healing",
    "watermarking_config",
];
/// Those that have none when they are 1.
const ONE_BY_DEFAULT: [&str; 6] = [
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "repetition_penalty",
];
/// Those for which any value has an effect.
const UNSET_BY_DEFAULT: [&str; 2] = ["forced_bos_token_id", "forced_eos_token_id"];
/// Those that count only beside `do_sample`.
const OF_SAMPLING: [&str; 8] =
    ["epsilon_cutoff", "eta_cutoff", "min_p", "temperature", "top_h", "top_k", "top_p", "typical_p"];

/// Names the settings in effect among the fields of `file`, if there are any.
pub(crate) fn note(file: &str, settings: &Fields) -> Option<String> {
    let samples = settings.get("do_sample").is_some_and(|value| !is_off(value));
    let has_effect = |(key, value): &(&str, &Value)| {
        (OFF_BY_DEFAULT.contains(key) && !is_off(value))
            || (ONE_BY_DEFAULT.contains(key) && number(value) != Some(1.0))
            || UNSET_BY_DEFAULT.contains(key)
            || (OF_SAMPLING.contains(key) && samples)
    };
    let given = settings.iter().filter(|(_, value)| !value.is_null());
    let named: Vec<String> = given.filter(has_effect).map(|(key, value)| format!("{key}={}", brief(value))).collect();
    (!named.is_empty())
        .then(|| format!("transformers applies these settings of {file}, and we do not: {}", named.join(", ")))
}
