//! Hints: what the user demands of a plan, by the names of modules and tensors.
//!
//! A hint stays text until there is a graph, so that every bad one is reported at once and a plan file can store it as
//! it was given. It is then bound to the graph (`bind`), turned into claims on each mesh (`claims`), and merged with
//! the recipe and the other hints into pins (`resolve`).

mod axes;
mod bind;
mod blame;
mod claims;
mod file;
mod resolve;
mod spec;
mod style;
mod suggest;

use std::fmt;
use std::path::Path;

use serde::Serialize;
use shardwright_base::Error;
use shardwright_ir::Pattern;

pub(crate) use self::bind::BoundHints;
pub(crate) use self::blame::culprits;
pub(crate) use self::resolve::Resolved;
pub use self::style::Style;

/// Constraints on a plan, in order. The search fills in the rest, and where two disagree, the later wins.
///
/// Patterns are those of [`Pattern`]. Hints are checked when planning starts, all at once.
#[derive(Clone, Debug, Default)]
pub struct Hints(Vec<Hint>);

impl Hints {
    /// Gives a style to each module that the pattern matches: a [`Style`], or its text, such as `"colwise@tp"`.
    pub fn parallelize_module(&mut self, pattern: &str, style: impl fmt::Display) -> &mut Self {
        self.0.push(Hint::new(pattern, false, &style.to_string()));
        self
    }

    /// Fixes the layout of each module's output, parameter, state, input and output that the pattern matches.
    ///
    /// The spec is torch_xla's, as in `("dp", None, ("tp", 2))`: an entry for each tensor dim, which is an axis's name
    /// or index, `None`, or a tuple of axes with the major first. Along other axes the tensor is replicated.
    pub fn mark_sharding(&mut self, pattern: &str, spec: &str) -> &mut Self {
        self.0.push(Hint::new(pattern, true, spec));
        self
    }

    /// Adds the hints of a TOML file, or of a transformers `tp_plan` saved as JSON.
    pub fn add_file(&mut self, path: &Path) -> Result<&mut Self, Error> {
        self.0.extend(file::read(path)?);
        Ok(self)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The hints, and one more if `colwise` would leave this module's output split by default.
    pub(crate) fn with_whole_output(&self, module: &str) -> Self {
        let leaves_split = |hint: &&Hint| {
            let style = hint.text.parse::<Style>().ok().filter(|_| !hint.is_mark);
            style.is_some_and(|style| style.kind == style::Kind::Colwise && style.output.is_none())
                && hint.pattern.parse::<Pattern>().is_ok_and(|pattern| pattern.matches(module))
        };
        let gather = self.0.iter().find(leaves_split).map(|_| Hint::new(module, false, "prepare_output(R)"));
        Self(self.0.iter().cloned().chain(gather).collect())
    }

    #[doc(hidden)]
    pub fn list(&self) -> &[Hint] {
        &self.0
    }
}

/// One hint, as it was given.
#[derive(Clone, Debug)]
pub struct Hint {
    /// What it selects.
    pub pattern: String,
    /// Whether it is a mark, and not a style.
    pub is_mark: bool,
    /// The style or the spec.
    pub text: String,
    /// The file that it came from, and the line if that is known.
    origin: Option<String>,
    /// It is from a `tp_plan`, whose paths may start inside the base model.
    may_omit_base: bool,
}

impl Hint {
    fn new(pattern: &str, is_mark: bool, text: &str) -> Self {
        let (pattern, text) = (pattern.trim().to_owned(), text.trim().to_owned());
        Self { pattern, is_mark, text, origin: None, may_omit_base: false }
    }

    /// The hint as errors name it.
    fn label(&self) -> String {
        let origin = self.origin.as_ref().map(|origin| format!(" ({origin})")).unwrap_or_default();
        format!("the hint `{}={}`{origin}", shortened(&self.pattern), shortened(&self.text))
    }
}

/// What became of one hint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HintReport {
    /// The hint, as `PATTERN=STYLE` or `PATTERN=SPEC`.
    pub hint: String,
    /// The paths of the modules and tensors that it selects.
    pub matches: Vec<String>,
    /// Where it overrides the recipe, where a later hint overrides it, and where only a part of it applies.
    pub notes: Vec<String>,
}

impl HintReport {
    #[doc(hidden)]
    pub fn new(hint: String, matches: Vec<String>, notes: Vec<String>) -> Self {
        Self { hint, matches, notes }
    }
}

/// The start of a text that is too long to quote whole.
fn shortened(text: &str) -> String {
    text.char_indices().nth(120).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

/// Fails with all the faults as one error, if there are any.
fn all_at_once(mut faults: Vec<Error>) -> Result<(), Error> {
    if faults.len() < 2 {
        return faults.pop().map_or(Ok(()), Err);
    }
    let lines: String = faults.iter().map(|fault| format!("\n{fault}").replace('\n', "\n  ")).collect();
    Err(Error::bad(format!("{} hints cannot be used{lines}", faults.len())))
}

/// The items of a Python-like list, without their spaces: cut at the commas outside brackets, with one allowed last.
fn items(text: &str) -> Vec<&str> {
    let mut depth = 0i64;
    let cut = |c| {
        depth += i64::from(matches!(c, '(' | '[')) - i64::from(matches!(c, ')' | ']'));
        c == ',' && depth == 0
    };
    let mut items: Vec<&str> = text.split(cut).map(str::trim).collect();
    items.pop_if(|last| last.is_empty());
    items
}

/// What lies between the brackets of a tuple or list.
fn bracketed(text: &str) -> Option<&str> {
    let between = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    between('(', ')').or_else(|| between('[', ']'))
}

/// A word without its quotes, which a word processor may have curled.
fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['\'', '"', '‘', '’', '“', '”'])
}
