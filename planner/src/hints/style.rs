//! Styles, and their text.

use std::fmt;
use std::str::FromStr;

use shardwright_base::Error;
use shardwright_ir::{Placement, TensorType};

use super::{bracketed, items, shortened, unquoted};

/// How a module is split along one mesh axis, as by PyTorch's `parallelize_module`. Other axes stay free.
///
/// The axis is `tp`, or the mesh's last if it has none of that name. A split keeps attention heads whole.
///
/// It prints and parses as `--style` takes it: `colwise`, `rowwise(output=S1)@tp`. PyTorch's own spelling, such as
/// `RowwiseParallel(output_layouts=Shard(1))`, and the names in a transformers `tp_plan` parse too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Style {
    pub(super) kind: Kind,
    pub(super) axis: Option<String>,
    pub(super) input: Option<Along>,
    pub(super) output: Option<Along>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Kind {
    Colwise,
    Rowwise,
    /// With the sequence dim.
    #[strum(to_string = "sequence_parallel")]
    Sequence(usize),
    Replicate,
    PrepareInput,
    PrepareOutput,
}

/// A placement whose dim may count from the end, as `Shard(-1)` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Along {
    Fixed(Placement),
    FromEnd(usize),
}

impl Style {
    /// Splits a linear by its outputs, or an embedding by its width. The output is split on its last dim.
    pub fn colwise() -> Self {
        Self::new(Kind::Colwise)
    }

    /// Splits a linear by its inputs, or an embedding by its rows. The output is replicated.
    pub fn rowwise() -> Self {
        Self::new(Kind::Rowwise)
    }

    /// Replicates the weights, and has the module read its input split on this dim. PyTorch's default is 1.
    pub fn sequence_parallel(dim: usize) -> Self {
        Self::new(Kind::Sequence(dim))
    }

    /// Replicates every weight in the module, along every axis unless one is chosen. Its activations stay free.
    pub fn replicate() -> Self {
        Self::new(Kind::Replicate)
    }

    /// Converts the module's first input, so that its ops read it this way.
    pub fn prepare_input(desired: Placement) -> Self {
        Self::new(Kind::PrepareInput).input(desired)
    }

    /// Converts the module's output to this placement.
    pub fn prepare_output(desired: Placement) -> Self {
        Self::new(Kind::PrepareOutput).output(desired)
    }

    /// Chooses the mesh axis, by name.
    #[must_use]
    pub fn on(self, axis: &str) -> Self {
        Self { axis: Some(axis.to_owned()), ..self }
    }

    /// Fixes how the input reaches the module. Without it, the search chooses.
    #[must_use]
    pub fn input(self, placement: Placement) -> Self {
        Self { input: Some(Along::Fixed(placement)), ..self }
    }

    /// Fixes how the output leaves the module, in place of the style's default.
    #[must_use]
    pub fn output(self, placement: Placement) -> Self {
        Self { output: Some(Along::Fixed(placement)), ..self }
    }

    fn new(kind: Kind) -> Self {
        Self { kind, axis: None, input: None, output: None }
    }

    fn named(name: &str) -> Result<Self, Error> {
        Ok(match name.to_lowercase().replace(['_', '-', ' '], "").as_str() {
            "colwise" | "colwiseparallel" | "embeddingcolwise" | "unitcolwise" => Self::colwise(),
            "colwisegatheroutput" | "colwiserep" => Self::colwise().output(Placement::Replicate),
            "rowwise" | "rowwiseparallel" | "embeddingrowwise" | "unitrowwise" => Self::rowwise(),
            "rowwisesplitinput" | "rowwiserep" => Self::rowwise().input(Placement::Replicate),
            "sequenceparallel" | "sequence" => Self::sequence_parallel(1),
            "replicate" | "replicated" | "replicatedwithgradallreduce" => Self::replicate(),
            "prepareinput" | "preparemoduleinput" => Self::new(Kind::PrepareInput),
            "prepareoutput" | "preparemoduleoutput" => Self::new(Kind::PrepareOutput),
            _ => {
                return Err(Error::bad(format!("unknown style `{}`", shortened(name)))
                    .help("use colwise, rowwise, sequence_parallel, replicate, prepare_input or prepare_output"));
            }
        })
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), Error> {
        match (key, self.kind) {
            // PyTorch must be told how a plain tensor arrives and may leave. Here every value knows its layout.
            ("input_layouts", Kind::PrepareInput) | ("output_layouts", Kind::PrepareOutput) => {
                Along::parse(value)?;
            }
            ("use_local_output", _) => {}
            ("input" | "input_layouts", _) | ("" | "desired_input_layouts", Kind::PrepareInput) => {
                self.input = Some(Along::parse(value)?);
            }
            ("output" | "output_layouts", _) | ("" | "desired_output_layouts", Kind::PrepareOutput) => {
                self.output = Some(Along::parse(value)?);
            }
            ("sequence_dim", Kind::Sequence(_)) => {
                let unreadable = || Error::bad(format!("`{}` is not a dim", shortened(value))).help("count from 0");
                self.kind = Kind::Sequence(value.parse().map_err(|_| unreadable())?);
            }
            _ => {
                let given = shortened(if key.is_empty() { value } else { key });
                return Err(Error::bad(format!("{} takes no `{given}`", self.kind))
                    .help("name each option, as in rowwise(input=R, output=S1) or sequence_parallel(sequence_dim=0)"));
            }
        }
        Ok(())
    }
}

impl FromStr for Style {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let unreadable = || {
            Error::bad(format!("cannot read the style `{}`", shortened(text)))
                .help("write NAME, NAME@AXIS or NAME(OPTIONS)@AXIS, as in rowwise(output=S1)@tp")
        };
        let (outside, options) = match text.split_once('(') {
            Some((before, rest)) => {
                let (options, after) = rest.rsplit_once(')').ok_or_else(unreadable)?;
                (format!("{before}{after}"), options)
            }
            None => (text.to_owned(), ""),
        };
        let (name, axis) = outside.split_once('@').map_or((&*outside, None), |(name, axis)| (name, Some(axis)));
        if name.trim().is_empty() || axis.is_some_and(|axis| unquoted(axis).is_empty()) {
            return Err(unreadable());
        }
        let mut style = Self { axis: axis.map(|axis| unquoted(axis).to_owned()), ..Self::named(unquoted(name))? };
        let mut seen = Vec::new();
        for option in items(options) {
            let (key, value) = option.split_once('=').filter(|(key, _)| !key.contains('(')).unwrap_or(("", option));
            let key = key.trim();
            if seen.contains(&key) {
                return Err(Error::bad(format!("the option `{}` repeats another", shortened(option))).help("drop one"));
            }
            seen.push(key);
            style.set(key, value.trim())?;
        }
        match style {
            Self { kind: kind @ Kind::PrepareInput, input: None, .. }
            | Self { kind: kind @ Kind::PrepareOutput, output: None, .. } => {
                Err(Error::bad(format!("{kind} needs the placement that is desired")).help(format!("write {kind}(R)")))
            }
            _ => Ok(style),
        }
    }
}

impl fmt::Display for Style {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = Vec::new();
        if let Kind::Sequence(dim @ (0 | 2..)) = self.kind {
            options.push(format!("sequence_dim={dim}"));
        }
        options.extend(self.input.map(|input| format!("input={input}")));
        options.extend(self.output.map(|output| format!("output={output}")));
        self.kind.fmt(f)?;
        if !options.is_empty() {
            write!(f, "({})", options.join(", "))?;
        }
        self.axis.iter().try_for_each(|axis| write!(f, "@{axis}"))
    }
}

impl Along {
    /// Reads a placement, or PyTorch's tuple of them in which only the first is set.
    fn parse(text: &str) -> Result<Self, Error> {
        let listed = bracketed(text).map_or_else(|| vec![text], items);
        let Some((first, _)) = listed.split_first().filter(|(_, rest)| rest.iter().all(|item| *item == "None")) else {
            return Err(Error::bad(format!("`{}` is not one placement", shortened(text)))
                .help("a style covers one axis and a module's first input; use a mark for anything else"));
        };
        let first = unquoted(first);
        match first.replacen('-', "", 1).parse() {
            Ok(Placement::Split(back)) if first.contains('-') && back > 0 => Ok(Self::FromEnd(back)),
            _ => Ok(Self::Fixed(first.parse()?)),
        }
    }

    /// The placement on a tensor, which errors call `name`.
    pub(super) fn on(self, name: &str, ty: &TensorType) -> Result<Placement, Error> {
        let placement = match self {
            Self::Fixed(Placement::Split(dim)) if dim >= ty.dims() => None,
            Self::Fixed(placement) => Some(placement),
            Self::FromEnd(back) => ty.dims().checked_sub(back).map(Placement::Split),
        };
        let missing = || Error::bad(format!("{name} is {ty}, which has no dim for {self}"));
        placement.ok_or_else(|| missing().help("dims count from 0, or back from -1"))
    }
}

impl fmt::Display for Along {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(placement) => placement.fmt(f),
            Self::FromEnd(back) => write!(f, "S-{back}"),
        }
    }
}
