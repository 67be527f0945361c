//! Reads an enum by the names that strum derives for it.

use std::fmt::Display;

use strum::{EnumMessage, VariantArray};

use crate::Error;

/// The variant with this name or alias. Case and the marks between words do not count, so `all-reduce`, `all_reduce`
/// and `AllReduce` are one name.
pub fn find<T: VariantArray + EnumMessage + Copy>(text: &str) -> Option<T> {
    let letters = |name: &str| name.trim().replace(['-', '_', ' '], "").to_lowercase();
    let wanted = letters(text);
    T::VARIANTS.iter().copied().find(|variant| variant.get_serializations().iter().any(|name| letters(name) == wanted))
}

/// As [`find`], with an error that lists the names. `what` is the enum in a word, such as `optimizer`.
pub fn parse<T: VariantArray + EnumMessage + Copy + Display>(what: &str, text: &str) -> Result<T, Error> {
    find(text).ok_or_else(|| Error::new(format!("unknown {what} `{text}`")).with_help(use_one_of::<T>()))
}

/// As in `use none, selective or full`.
pub fn use_one_of<T: VariantArray + Display>() -> String {
    let mut names: Vec<String> = T::VARIANTS.iter().map(T::to_string).collect();
    let last = names.pop().unwrap_or_default();
    format!("use {} or {last}", names.join(", "))
}
