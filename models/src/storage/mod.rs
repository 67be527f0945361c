//! How a model's weights and cache are stored: as its files say, or as the user supposes.

mod formats;

use regex::Regex;
use shardwright_base::ensure;
use shardwright_ir::{Precision, Quantization};

pub(crate) use self::formats::{of_config, of_side_file};
use crate::error::{Error, Result};
use crate::tuning::{MAX_LORA_RANK, Tuning};

const HEAD: &str = "lm_head";
/// With real routing, NVIDIA's runs of Qwen3-235B lose from 8% to 20% of the throughput that they have with an even one.
const USUAL_IMBALANCE: f64 = 1.2;
const MOST_IMBALANCE: f64 = 1024.0;

/// What a plan supposes of a model. Whatever is not set is the checkpoint's own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Assumptions {
    /// The storage of the projections' weights.
    pub weights: Option<Precision>,
    /// That of the KV cache.
    pub cache: Option<Precision>,
    /// What the projections multiply in.
    pub matmul: Option<Precision>,
    /// Where experts are split, the fullest rank's tokens over the mean.
    pub imbalance: Option<f64>,
    /// In training, the rank of an adapter on every projection, with all other weights frozen.
    pub lora_rank: Option<usize>,
}

/// A model's own format, and what is supposed beside it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Storage {
    pub(crate) format: Option<Format>,
    pub(crate) assumptions: Assumptions,
    pub(crate) tuning: Tuning,
    /// Whether projections that transformers has as one module are the work of that module, which can then take no style.
    pub(crate) keeps_modules_fused: bool,
}

/// What a quantised checkpoint says of itself.
#[derive(Clone, Debug)]
pub(crate) struct Format {
    /// The file or key that says so, and the method that it names.
    pub(crate) source: String,
    /// A module has the storage of the first group that has it.
    groups: Vec<Group>,
    /// The modules that stay as they are.
    exceptions: Vec<Modules>,
    has_fp8_cache: bool,
}

#[derive(Clone, Debug)]
struct Group {
    /// Without them, it has every projection.
    targets: Option<Vec<Modules>>,
    quantization: Quantization,
}

/// Some modules, by their paths.
#[derive(Clone, Debug)]
enum Modules {
    /// Those with these segments in a row.
    Named(String),
    Matching(Regex),
}

impl Assumptions {
    /// The imbalance, or its default.
    pub fn expert_imbalance(&self) -> f64 {
        self.imbalance.unwrap_or(USUAL_IMBALANCE)
    }

    /// The flags of those that are set.
    pub fn flags(&self) -> impl Iterator<Item = &'static str> + use<> {
        let given = [
            ("--weight-dtype", self.weights.is_some()),
            ("--kv-dtype", self.cache.is_some()),
            ("--matmul-dtype", self.matmul.is_some()),
            ("--expert-imbalance", self.imbalance.is_some()),
            ("--lora-rank", self.lora_rank.is_some()),
        ];
        given.into_iter().filter(|flag| flag.1).map(|flag| flag.0)
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (flag, given) in [("--kv-dtype", self.cache), ("--matmul-dtype", self.matmul)] {
            if let Some(other) = given.filter(|given| !matches!(given, Precision::Bf16 | Precision::Fp8)) {
                return Err(Error::bad(format!("{flag} cannot be {other}")).help("use bf16 or fp8"));
            }
        }
        ensure!(
            (1.0..=MOST_IMBALANCE).contains(&self.expert_imbalance()),
            "--expert-imbalance is {}, but must be from 1 to {MOST_IMBALANCE}", self.expert_imbalance();
            "give the fullest rank's tokens over the mean, such as 1.2"
        );
        ensure!(
            self.lora_rank.is_none_or(|rank| (1..=MAX_LORA_RANK).contains(&rank)),
            "--lora-rank must be from 1 to {MAX_LORA_RANK}";
            "give a rank such as 16"
        );
        Ok(())
    }
}

impl Storage {
    /// That of a projection's weight. Training always has 16-bit weights.
    pub(crate) fn of_module(&self, path: &str, weight: &str, trains: bool) -> Option<Quantization> {
        let Assumptions { weights, matmul, .. } = self.assumptions;
        let has = |format: &Format, asked| {
            !format.groups.is_empty() && format.groups.iter().all(|group| group.quantization.precision == asked)
        };
        let is_kept = |format: &&Format| !trains && weights.is_none_or(|asked| has(format, asked));
        let stored = match self.format.as_ref().filter(is_kept) {
            Some(format) => format.of_module(&published_paths(path, weight)),
            None => weights.filter(|_| path != HEAD).map(usual_format),
        };
        let mut stored = stored.unwrap_or(Quantization::plain(Precision::Bf16));
        if let Some(matmul) = matmul {
            stored.multiplies_in_fp8 = matmul == Precision::Fp8 && path != HEAD;
        }
        (stored != Quantization::plain(Precision::Bf16)).then_some(stored)
    }

    pub(crate) fn of_cache(&self) -> Option<Quantization> {
        let own = self.format.as_ref().is_some_and(|format| format.has_fp8_cache);
        self.assumptions
            .cache
            .map_or(own, |asked| asked == Precision::Fp8)
            .then_some(Quantization::plain(Precision::Fp8))
    }
}

/// The commonest format of each precision. Those of 8 bits have a scale for each row.
fn usual_format(precision: Precision) -> Quantization {
    let (group, scale_bits) = match precision {
        Precision::Int4 => (128, 20),
        Precision::Mxfp4 => (32, 8),
        Precision::Nvfp4 => (16, 8),
        _ => (1, 0),
    };
    Quantization { block: [1, group], scale_bits, ..Quantization::plain(precision) }
}

/// What checkpoints call the module of one of the graph's weights. The first expert stands for all.
fn published_paths(path: &str, weight: &str) -> Vec<String> {
    let own = match path.rsplit_once('.') {
        Some((mlp, "experts")) => {
            let mixtral = mlp.replace(".mlp", ".block_sparse_moe");
            let [usual, numbered] = if weight == "down_proj" { [weight, "w2"] } else { ["gate_proj", "w1"] };
            vec![
                format!("{path}.{weight}"),
                path.to_owned(),
                format!("{path}.0.{usual}"),
                format!("{mixtral}.experts.0.{numbered}"),
            ]
        }
        Some((fused, _)) if fused.ends_with("_proj") => vec![fused.to_owned()],
        _ => vec![path.to_owned()],
    };
    // A model that also takes images has its text model under either of two prefixes.
    let wrapped =
        |path: String| [format!("language_model.{path}"), path.replacen("model.", "model.language_model.", 1), path];
    own.into_iter().flat_map(wrapped).collect()
}

impl Format {
    fn of_module(&self, paths: &[String]) -> Option<Quantization> {
        let is_among = |list: &[Modules]| list.iter().any(|modules| paths.iter().any(|path| modules.have(path)));
        let group = self.groups.iter().find(|group| group.targets.as_deref().is_none_or(is_among))?;
        (!is_among(&self.exceptions)).then_some(group.quantization)
    }
}

impl Modules {
    /// Reads a path, one with `*`, or a regular expression after `re:`.
    fn parse(text: &str) -> Result<Self> {
        let expression = match text.strip_prefix("re:") {
            Some(expression) => format!("^(?:{expression})"),
            None if text.contains('*') => format!(r"(^|\.){}($|\.)", regex::escape(text).replace(r"\*", ".*")),
            None => return Ok(Self::Named(format!(".{text}."))),
        };
        let unreadable = |_| {
            Error::bad(format!("`{text}` is not a regular expression that can be read here"))
                .help("list the modules by name")
        };
        Regex::new(&expression).map(Self::Matching).map_err(unreadable)
    }

    fn have(&self, path: &str) -> bool {
        match self {
            Self::Named(segments) => format!(".{path}.").contains(segments),
            Self::Matching(expression) => expression.is_match(path),
        }
    }
}
