//! The error for a pattern that matches nothing.

use std::collections::BTreeSet;

use shardwright_base::Error;
use shardwright_ir::{Pattern, layer_of};

use super::{BoundHints, Hint, shortened};

/// A path's last segment says what is wanted, and the rest only where, so a typo in it counts so many times over.
const LAST_SEGMENT_WEIGHT: usize = 3;

/// `search` says whether to look for the nearest path.
pub(super) fn no_match(bound: &BoundHints<'_>, hint: &Hint, search: bool) -> Error {
    let error = Error::bad(if hint.is_mark { "it matches no module or tensor" } else { "it matches no module" });
    let Some(pattern) = hint.pattern.parse::<Pattern>().ok().filter(|_| search) else { return error };
    if bound.paths(true).any(|path| pattern.matches(path)) {
        let module = hint.pattern.rsplit_once('.').map(|(module, _)| format!("did you mean `{module}`? "));
        return error.help(format!("{}A style goes on a module, and a mark on a tensor", module.unwrap_or_default()));
    }
    let Some(nearest) = nearest(&hint.pattern, bound.paths(hint.is_mark)) else {
        return error.help("the graph has no modules; make them with `Builder::module`");
    };
    let deep = format!("...{}", hint.pattern.replace("**", "...").trim_start_matches(['*', '.']));
    let deep = deep.replace(".*.", "...").replace(".....", "...");
    let spans = |deep: Pattern| bound.paths(hint.is_mark).any(|path| deep.matches(path));
    let depth = if hint.pattern.contains('*') && !nearest.ends_with(&hint.pattern) && deep.parse().is_ok_and(spans) {
        " `*` and `**` stay within one segment, and `...` spans any number"
    } else {
        ""
    };
    error.help(format!("did you mean `{nearest}`?{depth}"))
}

/// The path that is most like what was typed, with `*` for its layer if that is closer.
fn nearest<'a>(typed: &str, paths: impl Iterator<Item = &'a str>) -> Option<String> {
    let typed = shortened(typed).to_lowercase();
    let last = |path: &str| path.trim_end_matches('.').rsplit('.').next().unwrap_or_default().to_owned();
    let (wanted, mut candidates) = (last(&typed), BTreeSet::new());
    for path in paths.filter(|path| !path.is_empty()) {
        candidates.extend(layer_of(path).map(|(prefix, _, suffix)| format!("{prefix}*{suffix}")));
        candidates.insert(path.to_owned());
    }
    let wildcard = wanted.parse::<Pattern>().ok();
    candidates.into_iter().min_by_key(|path| {
        let path = path.to_lowercase();
        let typos = match last(&path) {
            own if wildcard.as_ref().is_some_and(|wildcard| wildcard.matches(&own)) => 0,
            // A name that is cut short, as `up` is of `up_proj`, is no typo.
            own if own.split('_').any(|word| word == wanted) => 0,
            own => strsim::osa_distance(&wanted, &own),
        };
        // `...` stands for any segments before those that were typed, so they are no part of the distance.
        let typed_end = typed.strip_prefix("...");
        let segments = typed_end.map_or(usize::MAX, |end| end.split('.').count());
        let start = path.rmatch_indices('.').nth(segments - 1).map_or(0, |(dot, _)| dot + 1);
        LAST_SEGMENT_WEIGHT * typos + strsim::osa_distance(typed_end.unwrap_or(&typed), &path[start..])
    })
}
