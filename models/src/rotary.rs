//! The frequencies of rotary position embeddings.
//!
//! They are rounded to f32 at the same steps as in transformers: a position in the tens of thousands magnifies the
//! last bit of a frequency into a visible angle.

use std::f64::consts::TAU;

use shardwright_base::ensure;
use shardwright_ir::{RotaryPart, ValueId};

use crate::error::{Error, Result, nearest};
use crate::json::{Fields, number};
use crate::net::Net;
use crate::sequence::Sequence;

pub(crate) const MAX_POSITIONS: usize = 1 << 30;
const ORIGINAL: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";
const COMMON_KEYS: [&str; 5] = ["rope_type", "type", "rope_theta", SHARE, ORIGINAL];
/// `finetuned` is left over from the YaRN authors' code, where it changes nothing at a fixed factor.
const YARN_KEYS: [&str; 8] =
    ["factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"];

const LONG_KEYS: [&str; 4] = ["short_factor", "long_factor", "factor", "attention_factor"];

/// What a family and its other keys say of the rotation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RotaryDefaults {
    pub(crate) head_width: usize,
    pub(crate) max_positions: usize,
    pub(crate) theta: f64,
    /// The share of each head that turns, if the family lets that be less than all.
    pub(crate) share: Option<f64>,
}

/// The attributes of a model's rotary ops.
#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    frequencies: Vec<f32>,
    /// LongRoPE's for a sequence of more than so many tokens.
    long: Option<(usize, Vec<f32>)>,
    scale: f32,
    /// The base of the frequencies, and whether they are scaled for a longer context.
    pub(crate) base: f64,
    pub(crate) is_scaled: bool,
    /// What YaRN multiplies the scores of latent attention by.
    pub(crate) score_gain: f64,
    /// How many positions they serve.
    pub(crate) max_positions: usize,
    /// One for each key that has no effect.
    pub(crate) notes: Vec<String>,
}

impl Rotary {
    /// Reads `rope_theta` and `rope_scaling`, or the `rope_parameters` that replace them in transformers 5.
    pub(crate) fn new(config: &Fields, defaults: RotaryDefaults) -> Result<Self> {
        let scaling = config.object("rope_scaling")?.filter(|scaling| scaling.iter().next().is_some());
        let parameters = config.object("rope_parameters")?.unwrap_or_default();
        let (key, rope) = scaling.as_ref().map_or(("rope_parameters", &parameters), |rope| ("rope_scaling", rope));
        let theta = rope.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(defaults.theta);
        // Versions of transformers disagree on which spelling wins, so a config must not depend on it.
        for other in [config, &parameters] {
            ensure!(
                other.positive("rope_theta")?.is_none_or(|other| other == theta),
                "`rope_theta`, `rope_scaling` and `rope_parameters` disagree on the rotary base";
                "put all rotary settings in `rope_parameters`, and remove the other two"
            );
        }
        let original = config.count(ORIGINAL, 1, MAX_POSITIONS)?;
        let is_null =
            defaults.share.is_some_and(|share| share != 1.0) && config.is_null(SHARE) && rope.get(SHARE).is_none();
        ensure!(!is_null, "`{SHARE}` is null"; "give the share of each head that turns");
        let share = rope.positive(SHARE)?.or(config.positive(SHARE)?).or(defaults.share).unwrap_or(1.0);
        let scaled = turning_width(defaults, share)
            .and_then(|width| Self::scaled(rope, theta, width, defaults.max_positions, original));
        scaled.map_err(|error| error.within(format!("`{key}`")))
    }

    /// The columns of a head that turn.
    pub(crate) fn turning_width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The length after which a sequence has other frequencies, if there is one.
    pub(crate) fn changes_after(&self) -> Option<usize> {
        self.long.as_ref().map(|(original, _)| *original)
    }

    /// Rotates `[batch, tokens, heads, width]`. Without a `part`, the first columns of each head turn.
    pub(crate) fn apply(
        &self,
        net: &mut Net<'_>,
        x: ValueId,
        sequence: Sequence,
        part: Option<RotaryPart>,
    ) -> Result<ValueId> {
        let long = self.long.as_ref().filter(|(original, _)| sequence.longest() > *original);
        let frequencies = long.map_or(&self.frequencies, |(_, frequencies)| frequencies);
        let least_position = long.map_or(0, |(original, _)| *original);
        let is_usual = part.is_none() && long.is_none() && 2 * frequencies.len() == net.width(x);
        let part = (!is_usual).then(|| RotaryPart { least_position, ..part.unwrap_or_default() });
        Ok(net.b.rotary_on([x, sequence.positions], part, frequencies, self.scale)?)
    }

    fn scaled(rope: &Fields, theta: f64, width: usize, max_positions: usize, original: Option<usize>) -> Result<Self> {
        let kind = rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default");
        let notes = check_keys(rope, kind)?;
        ensure!(theta > 1.0, "`rope_theta` is {theta}, but must be above 1");
        let original = original.or(rope.count(ORIGINAL, 1, MAX_POSITIONS)?).unwrap_or(max_positions) as f64;
        let needed = |key| rope.positive(key)?.ok_or_else(|| Error::bad(format!("{kind} scaling needs `{key}`")));

        let power = |i: usize| f64::from(theta as f32).powf(f64::from((2 * i) as f32 / width as f32)) as f32;
        let powers: Vec<f32> = (0..width / 2).map(power).collect();
        let mut rotary = Self {
            frequencies: powers.iter().map(|x| x.recip()).collect(),
            long: None,
            scale: 1.0,
            base: theta,
            is_scaled: kind != "default",
            score_gain: 1.0,
            max_positions,
            notes,
        };
        match kind {
            "linear" => {
                let factor = needed("factor")? as f32;
                rotary.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
            "llama3" => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                ensure!(low <= high, "`high_freq_factor` must not be below `low_freq_factor`");
                rotary.llama3(needed("factor")? as f32, low, high, original);
            }
            "yarn" => {
                let implied = rope.has("factor") && rope.get("factor").is_none();
                let factor = if implied { max_positions as f64 / original } else { needed("factor")? };
                rotary.yarn(rope, &powers, theta, factor, original)?;
            }
            "longrope" => rotary.longrope(rope, &powers, original)?,
            // Dynamic scaling starts past `max_positions`, where no decoder may go.
            _ => {}
        }
        let finite = rotary.frequencies.iter().chain([&rotary.scale]).all(|value| value.is_finite());
        ensure!(finite, "these settings give frequencies that are not finite");
        Ok(rotary)
    }

    /// Each frequency has a factor of its own, from one list up to the original length and from another past it.
    fn longrope(&mut self, rope: &Fields, powers: &[f32], original: f64) -> Result<()> {
        let frequencies = |key: &str| -> Result<Vec<f32>> {
            let factors = rope.positives(key)?.filter(|factors| factors.len() == powers.len());
            let factors = factors
                .ok_or_else(|| Error::bad(format!("longrope scaling needs `{key}`, with {} numbers", powers.len())))?;
            Ok(factors.iter().zip(powers).map(|(factor, power)| (factor * power).recip()).collect())
        };
        self.frequencies = frequencies("short_factor")?;
        self.long = Some((original as usize, frequencies("long_factor")?));
        let stretch = rope.positive("factor")?.unwrap_or(self.max_positions as f64 / original);
        let usual = if stretch <= 1.0 { 1.0 } else { (1.0 + stretch.ln() / original.ln()).sqrt() };
        self.scale = rope.positive("attention_factor")?.unwrap_or(usual) as f32;
        Ok(())
    }

    /// Slows the long waves by `factor`, keeps the short ones, and blends those between.
    fn llama3(&mut self, factor: f32, low: f64, high: f64, original: f64) {
        for frequency in &mut self.frequencies {
            let wavelength = frequency.recip() * TAU as f32;
            if wavelength > (original / low) as f32 {
                *frequency /= factor;
            } else if wavelength >= (original / high) as f32 {
                let blend = (wavelength.recip() * original as f32 - low as f32) / (high - low) as f32;
                *frequency = (1.0 - blend) * *frequency / factor + blend * *frequency;
            }
        }
    }

    /// As [`llama3`](Self::llama3), but blending by index, and with a scale that sharpens the attention.
    fn yarn(&mut self, rope: &Fields, powers: &[f32], theta: f64, factor: f64, original: f64) -> Result<()> {
        // transformers reads a zero in these fields as absent.
        let setting = |key| if rope.get(key).and_then(number) == Some(0.0) { Ok(None) } else { rope.positive(key) };
        let gain = |weight: f64| if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 };
        self.scale = match (rope.positive("attention_factor")?, setting("mscale")?, setting("mscale_all_dim")?) {
            (Some(scale), ..) => scale,
            (None, Some(above), Some(below)) => gain(above) / gain(below),
            _ => gain(1.0),
        } as f32;

        self.score_gain = setting("mscale_all_dim")?.map_or(1.0, |weight| gain(weight).powi(2));

        let width = 2.0 * powers.len() as f64;
        let index = |turns: f64| width * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
        let mut low = index(setting("beta_fast")?.unwrap_or(32.0));
        let mut high = index(setting("beta_slow")?.unwrap_or(1.0));
        if rope.flag("truncate")?.unwrap_or(!rope.has("truncate")) {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(width - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        for (i, (frequency, power)) in self.frequencies.iter_mut().zip(powers).enumerate() {
            let kept = 1.0 - ((i as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
            *frequency = (factor as f32 * power).recip() * (1.0 - kept) + *frequency * kept;
        }
        // Qwen's instructions for long texts add this scaling and leave `max_position_embeddings` as it was.
        self.max_positions = self.max_positions.max((original * factor) as usize).min(MAX_POSITIONS);
        Ok(())
    }
}

fn turning_width(defaults: RotaryDefaults, share: f64) -> Result<usize> {
    ensure!(share == 1.0 || defaults.share.is_some(), "`{SHARE}` is {share}, but only whole heads can be rotated");
    let width = (defaults.head_width as f64 * share) as usize;
    ensure!(
        width.is_multiple_of(2) && (2..=defaults.head_width).contains(&width),
        "`{SHARE}` is {share}, which does not leave an even part of a head of {}",
        defaults.head_width
    );
    Ok(width)
}

/// A near miss of an absent key is refused as a typo. Any other unknown key gets a note, since transformers only warns of it.
fn check_keys(rope: &Fields, kind: &str) -> Result<Vec<String>> {
    let own: &[&str] = match kind {
        "default" => &[],
        "linear" | "dynamic" => &["factor"],
        "llama3" => &["factor", "low_freq_factor", "high_freq_factor"],
        "yarn" => &YARN_KEYS,
        "longrope" => &LONG_KEYS,
        _ => {
            return Err(Error::bad(format!("the rotary type `{kind}` is not supported"))
                .help("the supported types are default, linear, dynamic, llama3, yarn and longrope"));
        }
    };
    let known: Vec<&str> = COMMON_KEYS.iter().chain(own).copied().collect();
    let mut notes = Vec::new();
    for (key, _) in rope.iter().filter(|(key, value)| !value.is_null() && !known.contains(key)) {
        let cause = format!("the rotary type `{kind}` has no key `{key}`");
        if let Some(meant) = nearest(key, &known, 2).filter(|meant| !rope.has(meant)) {
            return Err(Error::bad(cause).help(format!("did you mean `{meant}`?")));
        }
        notes.push(format!("{cause}, so that has no effect, as in transformers"));
    }

    Ok(notes)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn frequencies_are_those_of_transformers() {
        let cases: Vec<Value> = serde_json::from_str(include_str!("../tests/fixtures/rotary.json")).unwrap();
        assert_eq!(cases.len(), 9);
        for case in cases {
            let config = Fields::parse(case["config"].to_string().as_bytes()).unwrap();
            let expected: Vec<f32> = serde_json::from_value(case["frequencies"].clone()).unwrap();
            let defaults =
                RotaryDefaults { head_width: 2 * expected.len(), max_positions: 131072, theta: 1e4, share: None };
            let rotary = Rotary::new(&config, defaults).unwrap();
            assert_eq!(rotary.scale, case["scale"].as_f64().unwrap() as f32, "{config:?}");
            // PyTorch's vectorised `pow` is now and then one bit from the correctly rounded result.
            let pairs = rotary.frequencies.iter().zip(&expected);
            let bits: Vec<u32> = pairs.map(|(a, b)| a.to_bits().abs_diff(b.to_bits())).filter(|&d| d > 0).collect();
            assert!(bits.len() <= 2 && bits.iter().all(|&bits| bits <= 2), "{bits:?} in {config:?}");
        }
    }
}
