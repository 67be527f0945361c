//! Pieces of Python source. A name from a model reaches the source only through [`literal`], so it stays text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use shardwright_ir::{Graph, layer_of};

use crate::PlanView;

/// A function that both modules select by, as PyTorch's `parallelize_module` does.
pub(crate) const MATCHES: &str = r#"def _matches(name, pattern):
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
"#;

/// A string literal in plain ASCII.
pub(crate) fn literal(text: &str) -> String {
    let mut literal = String::from('"');
    for c in text.chars() {
        // Writing to a string cannot fail.
        let _ = match c {
            '"' | '\\' => write!(literal, "\\{c}"),
            ' '..='~' => write!(literal, "{c}"),
            ..='\u{ffff}' => write!(literal, "\\u{:04x}", u32::from(c)),
            _ => write!(literal, "\\U{:08x}", u32::from(c)),
        };
    }
    literal + "\""
}

pub(crate) fn literals<S: AsRef<str>>(texts: impl IntoIterator<Item = S>) -> String {
    texts.into_iter().map(|text| literal(text.as_ref())).collect::<Vec<_>>().join(", ")
}

pub(crate) fn tuple(items: impl IntoIterator<Item = String>) -> String {
    let items: Vec<String> = items.into_iter().collect();
    format!("({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
}

/// The constants that say what a plan was made for.
pub(crate) fn purpose(PlanView { model, cluster, sizes, .. }: &PlanView<'_>) -> String {
    let sizes = sizes.as_ref().map(|sizes| format!(", {sizes}")).unwrap_or_default();
    format!("MODEL = {}\nPLANNED_FOR = {}\n", literal(model), literal(&format!("{cluster}{sizes}")))
}

/// Makes wildcard patterns that select given modules or tensors of one graph, and no others.
pub(crate) struct Patterns<'a> {
    /// Every path and parent of a path, in segments.
    all: BTreeSet<Vec<&'a str>>,
}

impl<'a> Patterns<'a> {
    pub(crate) fn new(graph: &'a Graph) -> Self {
        let paths = graph.values().map(|value| graph.node(value).path()).chain(graph.calls());
        let paths: BTreeSet<Vec<&str>> = paths.map(|path| path.split('.').collect()).collect();
        Self { all: paths.iter().flat_map(|path| (1..=path.len()).map(|end| path[..end].to_vec())).collect() }
    }

    /// Each path's entry under as few patterns as will do, in the order of the paths.
    pub(crate) fn fold<'p, T: Ord + Clone>(&self, entries: impl IntoIterator<Item = (&'p str, T)>) -> Vec<(String, T)> {
        let mut groups: BTreeMap<_, (usize, BTreeSet<usize>)> = BTreeMap::new();
        for (place, (path, entry)) in entries.into_iter().enumerate() {
            let (before, number, after) = layer_of(path).map_or((path, None, ""), |(a, n, b)| (a, Some(n), b));
            groups.entry((before, after, entry)).or_insert((place, BTreeSet::new())).1.extend(number);
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|group| group.1.0);
        let mut patterns = Vec::new();
        for ((before, after, entry), (_, numbers)) in groups {
            let middles = match numbers.len() {
                0 => vec![String::new()],
                count @ 2.. if count == self.matches(before, after) => vec!["*".to_owned()],
                _ => by_tens(&numbers),
            };
            let pattern = |middle| (format!("{}{middle}{}", escaped(before), escaped(after)), entry.clone());
            patterns.extend(middles.into_iter().map(pattern));
        }
        patterns
    }

    pub(crate) fn of<'p>(&self, paths: impl IntoIterator<Item = &'p str>) -> Vec<String> {
        self.fold(paths.into_iter().map(|path| (path, ()))).into_iter().map(|pair| pair.0).collect()
    }

    /// How many paths have any one segment between these.
    fn matches(&self, before: &str, after: &str) -> usize {
        let (before, after): (Vec<_>, Vec<_>) =
            (before.split_terminator('.').collect(), after.split('.').skip(1).collect());
        let fits = |path: &&Vec<&str>| {
            path.len() == before.len() + 1 + after.len() && path.starts_with(&before) && path.ends_with(&after)
        };
        self.all.iter().filter(fits).count()
    }
}

/// A pattern for each ten: `[0-9]` and `1[014]` are 0 to 11, and 14.
fn by_tens(numbers: &BTreeSet<usize>) -> Vec<String> {
    let numbers: Vec<usize> = numbers.iter().copied().collect();
    let digits = |run: &[usize]| match run {
        [first, _, .., last] => format!("{}-{}", first % 10, last % 10),
        _ => run.iter().map(|number| (number % 10).to_string()).collect(),
    };
    let pattern = |ten: &[usize]| {
        let tens = if ten[0] < 10 { String::new() } else { (ten[0] / 10).to_string() };
        let ones: String = ten.chunk_by(|a, b| b - a == 1).map(digits).collect();
        if ten.len() == 1 { tens + &ones } else { format!("{tens}[{ones}]") }
    };
    numbers.chunk_by(|a, b| a / 10 == b / 10).map(pattern).collect()
}

fn escaped(name: &str) -> String {
    name.chars().map(|c| if "*?[".contains(c) { format!("[{c}]") } else { c.to_string() }).collect()
}

#[cfg(test)]
mod tests {
    use super::{by_tens, escaped, literal};

    #[test]
    fn layers_are_matched_by_tens() {
        assert_eq!(by_tens(&(0..12).chain([14, 25, 130, 131, 132]).collect()), ["[0-9]", "1[014]", "25", "13[0-2]"]);
    }

    #[test]
    fn names_cannot_leave_their_quotes_or_match_others() {
        assert_eq!(literal("a\"\\\n\u{2028}é😀"), r#""a\"\\\u000a\u2028\u00e9\U0001f600""#);
        assert_eq!(escaped("w[0]*?"), "w[[]0][*][?]");
    }
}
