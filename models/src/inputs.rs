//! The inputs of a network, before its sizes are bound.

use std::collections::BTreeSet;
use std::fmt;

use shardwright_ir::DType;

/// One input of a network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputSpec {
    /// Its name.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its dims.
    pub dims: Vec<Dim>,
    /// Whether its elements decide shapes, so that a graph is built for given ones and does not take the input.
    pub is_static: bool,
}

/// A dim of an [`InputSpec`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// It always has this length.
    Fixed(usize),
    /// Its length is chosen when a graph is built. Dims of one name have one length.
    #[non_exhaustive]
    Named {
        /// The name.
        name: String,
        /// The length that the network was made for, if it has one.
        default: Option<usize>,
    },
}

impl InputSpec {
    /// The names of the dims that count samples: those that lead an input, and only those called a batch if any is.
    pub fn batch_dims(inputs: &[Self]) -> Vec<&str> {
        let leading = inputs.iter().filter(|input| !input.is_static).filter_map(|input| input.dims.first()?.name());
        likeliest(leading.filter(|name| !is_of_tokens(name)), |name| name.to_lowercase().contains("batch"))
    }

    /// The names of the dims that count tokens: those called so, or else the last of integer `[batch, tokens]` inputs.
    pub fn token_dims(inputs: &[Self]) -> Vec<&str> {
        let (batch, given) = (Self::batch_dims(inputs), inputs.iter().filter(|input| !input.is_static));
        let called =
            given.clone().flat_map(|input| &input.dims).filter_map(Dim::name).filter(|name| is_of_tokens(name));
        let ids = given.filter(|input| !input.dtype.is_float() && input.dims.len() == 2);
        let names = called.chain(ids.filter_map(|input| input.dims[1].name()));
        likeliest(names.filter(|name| !batch.contains(name)), is_of_tokens)
    }
}

/// The length of a cache, alone or with the new tokens, is another dim than that of the tokens.
fn is_of_tokens(name: &str) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| name.to_lowercase().contains(word));
    has(&["seq", "token"]) && !has(&["past", "total", "cache", "+", "*"])
}

/// The names that are `sure`, or all if none is; each once.
fn likeliest<'a>(names: impl Iterator<Item = &'a str>, sure: impl Fn(&str) -> bool) -> Vec<&'a str> {
    let names: BTreeSet<&str> = names.collect();
    let any = names.iter().any(|name| sure(name));
    names.into_iter().filter(|name| !any || sure(name)).collect()
}

impl fmt::Display for InputSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.dims.iter().map(Dim::to_string).collect();
        write!(f, "`{}` {}[{}]", self.name, self.dtype, dims.join(", "))
    }
}

impl Dim {
    /// Its name, unless it is fixed.
    pub fn name(&self) -> Option<&str> {
        if let Self::Named { name, .. } = self { Some(name) } else { None }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(length) => length.fmt(f),
            Self::Named { name, .. } => name.fmt(f),
        }
    }
}
