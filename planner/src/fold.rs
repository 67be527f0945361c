//! Folding repeated layers into one line.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_ir::{LayerFinder, layer_of};

/// Rows that differ only in their layer's number, as one.
pub struct Folded<T> {
    /// The path, with `*` for all layers or a list such as `{0-3,7}` for some.
    pub path: String,
    /// How many rows it stands for.
    pub count: usize,
    /// What they have in common.
    pub row: T,
}

/// Folds rows, keeping the order in which each first appears. `all` are the paths that `*` stands among.
pub fn fold<'a, T: Ord + Clone>(
    rows: impl Iterator<Item = (&'a str, T)>,
    all: impl Iterator<Item = &'a str>,
) -> Vec<Folded<T>> {
    let layers = layers_by_prefix(all);
    let mut groups: BTreeMap<_, (usize, usize, BTreeSet<usize>)> = BTreeMap::new();
    for (place, (path, row)) in rows.enumerate() {
        let (prefix, number, suffix) = layer_of(path).map_or((path, None, ""), |(a, number, b)| (a, Some(number), b));
        let (_, count, numbers) = groups.entry((prefix, suffix, row)).or_insert((place, 0, BTreeSet::new()));
        *count += 1;
        numbers.extend(number);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|group| group.1.0);
    let folded = |((prefix, suffix, row), (_, count, numbers)): (_, (_, _, BTreeSet<usize>))| {
        let middle = match numbers.len() {
            0 => String::new(),
            2.. if layers.get(prefix) == Some(&numbers) => "*".to_owned(),
            1 => ranges(&numbers),
            _ => format!("{{{}}}", ranges(&numbers)),
        };
        Folded { path: format!("{prefix}{middle}{suffix}"), count, row }
    };
    groups.into_iter().map(folded).collect()
}

fn layers_by_prefix<'a>(paths: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, BTreeSet<usize>> {
    let mut layers: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    let mut finder = LayerFinder::default();
    let mut latest = None;
    for layer @ (prefix, number) in paths.filter_map(|path| finder.layer_of(path)) {
        if latest.replace(layer) != Some(layer) {
            layers.entry(prefix).or_default().insert(number);
        }
    }
    layers
}

/// Paths with their layers folded. `*` stands for every layer among `all`.
pub(crate) fn folded_paths<'a>(
    paths: impl Iterator<Item = &'a str>,
    all: impl Iterator<Item = &'a str>,
) -> Vec<String> {
    fold(paths.map(|path| (path, ())), all).into_iter().map(|folded| folded.path).collect()
}

/// Layers' numbers, as in `0-3,7`.
pub fn ranges(numbers: &BTreeSet<usize>) -> String {
    let numbers: Vec<usize> = numbers.iter().copied().collect();
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| b - a == 1).map(range).collect::<Vec<_>>().join(",")
}
