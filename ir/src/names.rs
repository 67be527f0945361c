//! Reads an enum by the names that strum derives for it.

use std::fmt::Display;

use strum::{EnumMessage, VariantArray};

use crate::Error;

/// The variant with this name or alias, in any case.
pub fn find<T: VariantArray + EnumMessage + Copy>(text: &str) -> Option<T> {
    find_by(|name| name.eq_ignore_ascii_case(text.trim()))
}

/// The variant that has a name or alias which `matches`.
pub fn find_by<T: VariantArray + EnumMessage + Copy>(matches: impl Fn(&str) -> bool) -> Option<T> {
    T::VARIANTS.iter().copied().find(|variant| variant.get_serializations().iter().any(|name| matches(name)))
}

/// As [`find`], with the error of [`unknown`].
pub fn parse<T: VariantArray + EnumMessage + Copy + Display>(what: &str, text: &str) -> Result<T, Error> {
    find(text).ok_or_else(|| unknown::<T>(what, text))
}

/// An error that lists the names. `what` is the enum in a word, such as `optimizer`.
pub fn unknown<T: VariantArray + Display>(what: &str, text: &str) -> Error {
    Error::new(format!("unknown {what} `{text}`")).with_help(use_one_of::<T>())
}

/// As in `use none, selective or full`.
pub fn use_one_of<T: VariantArray + Display>() -> String {
    let mut names: Vec<String> = T::VARIANTS.iter().map(T::to_string).collect();
    let last = names.pop().unwrap_or_default();
    format!("use {} or {last}", names.join(", "))
}
