//! Which files a model asks the Hub for, against the mock.

use std::ffi::OsString;
use std::fs;
use std::sync::Arc;

use shardwright_hub::{Repo, Settings};
use shardwright_mock_hub::{COMMIT, Mock, Reply};
use tempfile::TempDir;

use crate::files::Files;
use crate::{Model, Progress};

fn open(hub: &Mock, cache: &TempDir) -> Model {
    let variable = |name: &str| match name {
        "HF_ENDPOINT" => Some(OsString::from(hub.endpoint())),
        "HF_HUB_CACHE" => Some(cache.path().into()),
        _ => None,
    };
    let settings = Settings::new(variable, Some(cache.path())).unwrap();
    let repo = Repo::new(settings, "org/tiny", "main", Progress::default());
    Model::from_files("org/tiny", Files::Hub(Arc::new(repo))).unwrap()
}

#[test]
fn opening_a_model_fetches_only_its_config() {
    let (hub, cache) = (Mock::serving("llama3"), TempDir::new().unwrap());
    open(&hub, &cache);
    let snapshot = cache.path().join("models--org--tiny/snapshots").join(COMMIT);
    assert_eq!(shardwright_base::files::list(&snapshot), ["config.json"]);
}

#[test]
fn sidecars_are_asked_for_until_the_hub_has_answered() {
    let (hub, cache) = (Mock::serving("llama3"), TempDir::new().unwrap());
    hub.meddle(|request, reply| {
        if request.path.ends_with("hf_quant_config.json") {
            *reply = Reply::new(503, &[]);
        }
    });
    assert!(open(&hub, &cache).notes()[0].contains("the Hub did not say whether"));
    hub.requests();
    open(&hub, &cache);
    assert_eq!(hub.requests().len(), 1, "a cached model does not wait for a busy Hub");

    // A mirror's 404 does not say that the file is absent from the Hub.
    hub.meddle(|_, reply| *reply = Reply::new(404, &[]));
    assert!(open(&hub, &cache).notes().is_empty());
    assert_eq!(hub.requests().len(), 2);
    open(&hub, &cache);
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn a_cached_model_makes_no_request() {
    for fixture in ["llama3", "mistral"] {
        let (hub, cache) = (Mock::serving(fixture), TempDir::new().unwrap());
        let everything = || {
            let model = open(&hub, &cache);
            model.checkpoint().unwrap();
            (model.end_tokens().unwrap(), model.tokenizer().and_then(|tokenizer| tokenizer.encode_chat("Hi")))
        };
        let first = everything();
        assert_eq!(first.1.is_ok(), fixture == "llama3");
        assert!(!hub.requests().is_empty());
        assert_eq!(everything(), first);
        assert_eq!(hub.requests().len(), 0, "{fixture}");
    }
}

#[test]
fn pythons_listing_of_a_commit_says_which_files_it_lacks() {
    let (hub, cache) = (Mock::serving("qwen3"), TempDir::new().unwrap());
    let model = open(&hub, &cache);
    let trees = cache.path().join("models--org--tiny/trees");
    fs::create_dir(&trees).unwrap();
    fs::write(trees.join(format!("{COMMIT}.json")), r#"{"files": {"config.json": {}}}"#).unwrap();
    hub.requests();
    assert!(model.end_tokens().unwrap().is_empty() && hub.requests().is_empty());
}
