//! Patterns against PyTorch's own selections, and the spellings that it lacks.

use serde_json::Value;
use shardwright_ir::{LayerFinder, Pattern};

fn matches(pattern: &str, path: &str) -> bool {
    pattern.parse::<Pattern>().unwrap().matches(path)
}

#[test]
fn patterns_select_what_pytorch_selects() {
    let reference: Value = serde_json::from_str(include_str!("fixtures/wildcards.json")).unwrap();
    let paths = reference["modules"].as_array().unwrap().iter().map(|module| module["path"].as_str().unwrap());
    let cases = reference["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 40);
    for case in cases {
        let pattern = case["pattern"].as_str().unwrap();
        let selected: Value = paths.clone().filter(|path| matches(pattern, path)).collect();
        assert_eq!(selected, case["matches"], "{pattern}");
    }
}

#[test]
fn each_spelling_matches_some_paths_and_not_others() {
    let cases: [(&str, &[&str], &[&str]); 13] = [
        ("...up", &["up", "a.up", "a.0.b.up"], &["", "a.sup", "up.a"]),
        ("a...up", &["a.up", "a.b.c.up"], &["aup", "b.a.up"]),
        ("a...", &["a", "a.b.c"], &["", "ab"]),
        ("...", &["", "a", "a.b"], &[]),
        ("a.{2-11}", &["a.2", "a.10", "a.11"], &["a.1", "a.12", "a.110", "a.", "a.+3"]),
        ("{0-1,7}.b", &["0.b", "7.b", "{0-1,7}.b"], &["2.b", "17.b"]),
        ("*{1-2}", &["fc1", "2"], &["fc11", "fc99999999999999999999991"]),
        ("{q,k}", &["{q,k}"], &["q"]),
        ("[]a]", &["]", "a"], &["b"]),
        ("[!]]", &["a"], &["]"]),
        ("[a-]", &["a", "-"], &["b"]),
        ("[!2-1]", &["1", "é"], &["11"]),
        ("[]", &["[]"], &["]"]),
    ];
    for (pattern, wanted, unwanted) in cases {
        wanted.iter().for_each(|path| assert!(matches(pattern, path), "{pattern} misses {path}"));
        unwanted.iter().for_each(|path| assert!(!matches(pattern, path), "{pattern} takes {path}"));
    }
}

/// Backtracking would try more than 2^100 ways here, and never finish.
#[test]
fn hostile_patterns_finish() {
    assert!(!matches(&("*a".repeat(250) + "b"), &"a".repeat(2000)));
    assert!(!matches(&("...a".repeat(120) + "...b"), &["a"; 2000].join(".")));
    assert!(matches(&"...*a".repeat(100), &["aa"; 2000].join(".")));
}

#[test]
fn bad_patterns_are_refused() {
    let error = |text: &str| text.parse::<Pattern>().unwrap_err().to_string();
    assert_eq!(error("a.{5-2}"), "a range in `{5-2}` runs backwards\n  help: put its low end first");
    assert_eq!(error(&"*".repeat(513)), "a pattern has 513 bytes, and the limit is 512");
}

#[test]
fn a_layer_is_found_by_its_whole_number_whatever_came_before() {
    let mut finder = LayerFinder::default();
    for (path, layer) in [
        ("layers.1.mlp", Some(("layers.", 1))),
        ("layers.1", Some(("layers.", 1))),
        ("layers.1.experts.3", Some(("layers.", 1))),
        ("layers.10.mlp", Some(("layers.", 10))),
        ("layers.10x", None),
        ("layers.01.heads.2", Some(("layers.01.heads.", 2))),
        ("layers", None),
    ] {
        assert_eq!(finder.layer_of(path), layer, "{path}");
    }
}
