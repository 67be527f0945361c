//! Wildcard patterns over dotted module paths.
//!
//! Both levels, segments within a path and characters within a segment, are matched by carrying the set of positions
//! reached so far. Nothing backtracks, so the work is at most the pattern's length times the path's.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use smallvec::{SmallVec, smallvec};

use crate::Error;
use crate::error::ensure;

const MAX_BYTES: usize = 512;
/// The digits of the largest number that a range can hold.
const MAX_DIGITS: usize = 20;

/// Selects modules by their paths, as the keys of PyTorch's `parallelize_module` do.
///
/// | Spelling | Matches |
/// |---|---|
/// | `*`, `?` | Any characters, or any one, within a dotted segment. As in PyTorch, `**` is the same as `*` |
/// | `[1-2]`, `[!0]` | One character that is in the set, or is not |
/// | `{0-11}`, `{0-3,7}` | A whole number in these ranges, ends included |
/// | `...` | In place of a dot, or at either end: any number of segments, or none |
///
/// The last two select nothing in PyTorch, so each of its patterns keeps its meaning. The empty pattern is the root.
/// A pattern has at most 512 bytes.
///
/// ```
/// use shardwright_ir::Pattern;
///
/// let pattern: Pattern = "model.layers.{8-11}...[qk]_proj".parse()?;
/// assert!(pattern.matches("model.layers.10.self_attn.q_proj"));
/// assert!(!pattern.matches("model.layers.1.self_attn.q_proj"));
/// # Ok::<(), shardwright_ir::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    text: String,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Segment {
    AnyDepth,
    Name(Vec<Token>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Star,
    Literal(char),
    /// `?` is the negation of the empty set.
    Set {
        negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    /// It also matches its own text, as it does in PyTorch.
    Number {
        text: Vec<char>,
        ranges: Vec<RangeInclusive<u64>>,
    },
}

impl Pattern {
    /// Whether it matches the whole of a dotted path.
    pub fn matches(&self, path: &str) -> bool {
        let names: SmallVec<[&str; 8]> = path.split('.').filter(|_| !path.is_empty()).collect();
        spans(&self.segments, names.len(), |segment, at, next| {
            match (segment, names.get(at)) {
                (Segment::AnyDepth, _) => next[at..].fill(true),
                (Segment::Name(tokens), Some(name)) => next[at + 1] = name_matches(tokens, name),
                (Segment::Name(_), None) => {}
            }
            *segment == Segment::AnyDepth
        })
    }
}

/// Whether the items can lead from position 0 to `end`. `step` marks where one item leads from one position, and
/// returns true if no later position could add to that.
fn spans<T>(items: &[T], end: usize, step: impl Fn(&T, usize, &mut [bool]) -> bool) -> bool {
    let mut reached: SmallVec<[bool; 32]> = smallvec![false; end + 1];
    reached[0] = true;
    for item in items {
        let mut next: SmallVec<[bool; 32]> = smallvec![false; end + 1];
        (0..=end).filter(|&at| reached[at]).any(|at| step(item, at, &mut next));
        if !next.contains(&true) {
            return false;
        }
        reached = next;
    }
    reached[end]
}

fn name_matches(tokens: &[Token], name: &str) -> bool {
    let name: SmallVec<[char; 32]> = name.chars().collect();
    spans(tokens, name.len(), |token, at, next| {
        match (token, name.get(at)) {
            (Token::Star, _) => next[at..].fill(true),
            (_, None) => {}
            (Token::Literal(wanted), Some(c)) => next[at + 1] = c == wanted,
            (Token::Set { negated, ranges }, Some(c)) => {
                next[at + 1] = ranges.iter().any(|range| range.contains(c)) != *negated;
            }
            (Token::Number { text, ranges }, Some(_)) => {
                if name[at..].starts_with(text) {
                    next[at + text.len()] = true;
                }
                // The whole run of digits is the number, or `*{1-2}` would match 11.
                let digits = name[at..].iter().take_while(|c| c.is_ascii_digit()).take(MAX_DIGITS + 1);
                let digits: String = digits.collect();
                let starts = at == 0 || !name[at - 1].is_ascii_digit();
                if starts && digits.parse().is_ok_and(|number| ranges.iter().any(|range| range.contains(&number))) {
                    next[at + digits.len()] = true;
                }
            }
        }
        *token == Token::Star
    })
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        ensure!(text.len() <= MAX_BYTES, "a pattern has {} bytes, and the limit is {MAX_BYTES}", text.len());
        let mut segments = Vec::new();
        for (index, part) in text.split("...").enumerate() {
            if index > 0 && segments.last() != Some(&Segment::AnyDepth) {
                segments.push(Segment::AnyDepth);
            }
            // As in PyTorch, a closing dot means nothing, and any other empty segment matches nothing.
            for name in part.split_terminator('.') {
                segments.push(Segment::Name(tokens(name)?));
            }
        }
        Ok(Self { text: text.to_owned(), segments })
    }
}

/// Reads one segment. As in Python's `fnmatch`, a bracket that opens nothing stands for itself.
fn tokens(name: &str) -> Result<Vec<Token>, Error> {
    let name: Vec<char> = name.chars().collect();
    let (mut tokens, mut at) = (Vec::new(), 0);
    while let Some(&c) = name.get(at) {
        let token = match c {
            '*' => Some((Token::Star, 1)),
            '?' => Some((Token::Set { negated: true, ranges: Vec::new() }, 1)),
            '[' => set(&name[at..]),
            '{' => number(&name[at..])?,
            _ => None,
        };
        let (token, length) = token.unwrap_or((Token::Literal(c), 1));
        if token != Token::Star || tokens.last() != Some(&Token::Star) {
            tokens.push(token);
        }
        at += length;
    }
    Ok(tokens)
}

/// The set that `text` starts with, and its length.
fn set(text: &[char]) -> Option<(Token, usize)> {
    let negated = text.get(1) == Some(&'!');
    let first = 1 + usize::from(negated);
    // The first member may itself be `]`.
    let close = first + 1 + text.get(first + 1..)?.iter().position(|&c| c == ']')?;
    let (mut members, mut ranges) = (&text[first..close], Vec::new());
    while let [low, '-', high, rest @ ..] | [low @ high, rest @ ..] = members {
        ranges.push(*low..=*high);
        members = rest;
    }
    Some((Token::Set { negated, ranges }, close + 1))
}

/// The numeric ranges that `text` starts with, and their length.
fn number(text: &[char]) -> Result<Option<(Token, usize)>, Error> {
    let Some(close) = text.iter().position(|&c| c == '}') else { return Ok(None) };
    let inside: String = text[1..close].iter().collect();
    let range = |part: &str| {
        let (low, high) = part.split_once('-').unwrap_or((part, part));
        Some(low.trim().parse().ok()?..=high.trim().parse().ok()?)
    };
    let Some(ranges) = inside.split(',').map(range).collect::<Option<Vec<_>>>() else { return Ok(None) };
    if ranges.iter().any(RangeInclusive::is_empty) {
        return Err(Error::new(format!("a range in `{{{inside}}}` runs backwards")).with_help("put its low end first"));
    }
    Ok(Some((Token::Number { text: text[..=close].to_vec(), ranges }, close + 1)))
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
