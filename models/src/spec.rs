//! What a user means by the name of a model.

use std::path::{Path, PathBuf};

use shardwright_base::ensure;
use shardwright_base::files::{list, stays_inside};

use crate::error::{Error, Result, nearest};
use crate::presets::{self, Preset};

/// A model as it was named. What is on disk comes first, then presets, then the Hub.
pub(crate) enum Spec<'a> {
    Folder(PathBuf),
    Config(PathBuf),
    Onnx(PathBuf),
    Preset(&'static Preset),
    /// `onnx` is a file inside the repository.
    Hub {
        name: &'a str,
        revision: &'a str,
        onnx: Option<&'a str>,
    },
}

const FORMS: &str =
    "give a model folder, a config.json, an .onnx file, a preset such as llama-3.1-8b, or a Hub name such as org/name";

impl<'a> Spec<'a> {
    pub(crate) fn parse(text: &'a str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "the model's name is empty"; "{FORMS}");
        let path = match (text.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => PathBuf::from(text),
        };
        if path.is_dir() {
            return Ok(Self::Folder(path));
        }
        if path.try_exists().map_err(|error| shardwright_base::Error::unreadable(&path, &error))? {
            if has_extension(text, &["onnx"]) {
                return Ok(Self::Onnx(path));
            }
            ensure!(has_extension(text, &["json"]), "{text} is neither a folder nor a .json or .onnx file"; "{FORMS}");
            return Ok(Self::Config(path));
        }
        let text = text.trim();
        if let Some(preset) = presets::ALL.iter().find(|preset| preset.name.eq_ignore_ascii_case(text)) {
            return Ok(Self::Preset(preset));
        }
        if let Some(name) = text.strip_prefix("https://huggingface.co/") {
            let name = name.split('/').take(2).collect::<Vec<_>>().join("/");
            return Err(Error::bad(format!("{text} is an address, not a name")).help(format!("use `{name}`")));
        }

        let (name, revision) = text.split_once('@').map_or((text, None), |(name, revision)| (name, Some(revision)));
        let inner = name.match_indices('/').nth(1).map(|(end, _)| (&name[..end], &name[end + 1..]));
        let inner = inner.filter(|(_, file)| has_extension(file, &["onnx"]) && stays_inside(file));
        let (typed, (name, onnx)) = (name, inner.map_or((name, None), |(name, file)| (name, Some(file))));
        let is_file = has_extension(name, &["json", "safetensors", "onnx", "gguf", "bin"]);
        let Some((owner, _)) = name.split_once('/').filter(|(a, b)| !is_file && is_hub_word(a) && is_hub_word(b))
        else {
            return Err(not_found(text, &path, is_file || text.contains(['/', '\\'])));
        };
        // `models/lama` is far more often a typo than a download.
        if revision.is_none() && Path::new(owner).is_dir() {
            let similar = similar_path(&path).map(|similar| format!("did you mean {similar}? "));
            let help = format!("{}To use the Hub, write `{typed}@main`", similar.unwrap_or_default());
            return Err(Error::bad(format!("there is no file or folder {text}")).help(help));
        }
        let revision = revision.unwrap_or("main");
        ensure!(stays_inside(revision), "`{revision}` is not a revision"; "put a branch, tag or commit after the @");
        Ok(Self::Hub { name, revision, onnx })
    }
}

fn not_found(text: &str, path: &Path, is_path: bool) -> Error {
    let names = presets::ALL.iter().map(|preset| preset.name);
    // Three edits would turn almost any short word into a short name.
    let preset = nearest(text, names.clone(), (text.len() / 3).min(3));
    let longer = names.clone().find(|name| name.starts_with(&format!("{}-", text.to_lowercase())));
    let preset = longer.or(preset).filter(|_| !is_path).map(str::to_owned);
    let similar = similar_path(path).or(preset).map(|similar| format!("did you mean {similar}?"));
    if is_path {
        return Error::bad(format!("there is no file or folder {text}")).help(similar.unwrap_or(FORMS.to_owned()));
    }
    let all = format!("a Hub name has the form org/name; the presets are {}", names.collect::<Vec<_>>().join(", "));
    Error::bad(format!("there is no preset, file or folder named `{text}`")).help(similar.unwrap_or(all))
}

fn similar_path(path: &Path) -> Option<String> {
    let (parent, name) = (path.parent()?, path.file_name()?.to_str()?);
    let siblings = list(&Path::new(".").join(parent)).into_iter().filter(|sibling| sibling != name);
    Some(parent.join(nearest(name, siblings, 2)?).display().to_string())
}

pub(crate) fn has_extension(text: &str, extensions: &[&str]) -> bool {
    Path::new(text).extension().is_some_and(|found| extensions.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// The Hub's rule for each half of a name. The cache joins the halves with `--`.
fn is_hub_word(word: &str) -> bool {
    let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let joined = word.contains("--") || word.contains("..");
    plain && !joined && (1..=96).contains(&word.len()) && word.trim_matches(['-', '.']) == word
}
