//! Hints files, and the hints that a plan file keeps.

use std::path::Path;

use shardwright::{Error, Options, PlanFile, Planned, Recipe};

use crate::{held, notes, options, plan, tiny};

const TOML: &str = include_str!("../fixtures/megatron.toml");
const JSON: &str = include_str!("../fixtures/tp_plan.json");

fn plan_from(name: &str, bytes: impl AsRef<[u8]>) -> Result<Planned, String> {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut options) = (folder.path().join(name), options("tp=2", &[]));
    std::fs::write(&path, bytes).unwrap();
    let planned = options.hints.add_file(&path).map(drop).and_then(|()| shardwright::plan(&tiny("llama3"), &options));
    planned.map_err(|error| error.to_string().replace(path.to_str().unwrap(), name))
}

fn load(json: &str) -> Result<Planned, Error> {
    let mut options = Options::default();
    options.plan = Some(PlanFile::from_json(json)?);
    shardwright::plan(&tiny("llama3"), &options)
}

#[test]
fn each_way_to_save_the_megatron_hints_gives_one_plan() {
    let wanted = plan_from("hints.toml", TOML).unwrap();
    assert_eq!(wanted.report().unwrap().collectives["all_reduce"], 5);
    let utf16: Vec<u8> = [0xfeff].into_iter().chain(TOML.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let files: [(&str, Vec<u8>); 7] = [
        ("utf16.toml", utf16),
        ("windows.toml", format!("\u{feff}{}", TOML.replace('\n', "\r\n")).into()),
        ("mac.toml", TOML.replace('\n', "\r").into()),
        ("base.json", JSON.into()),
        ("no-extension", JSON.into()),
        ("whole.json", JSON.replace("\"layers", "\"model.layers").into()),
        (
            "config.json",
            format!(r#"{{"model_type": "llama", "bos_token_id": 1, "base_model_tp_plan": {JSON}}}"#).into(),
        ),
    ];
    for (name, bytes) in files {
        assert!(plan_from(name, bytes).unwrap().plan() == wanted.plan(), "{name}");
    }
}

#[test]
fn a_mark_may_be_an_array_and_a_repeated_key_is_a_later_hint() {
    let planned = plan_from("a.toml", r#"hint = [{ pattern = "lm_head", mark = ["None", [0]] }]"#).unwrap();
    assert_eq!(held(&planned, "lm_head"), "(None, tp)");
    let planned = plan_from("a.json", r#"{"lm_head": "colwise", "lm_head": "rowwise"}"#).unwrap();
    assert_eq!(notes(&planned), ["1 is overridden by hint 2 at lm_head"]);
}

#[test]
fn bad_files_are_refused_with_the_line() {
    let tables = [
        "style = 'colwise'",
        "pattern = 'lm_head'",
        "pattern = 'lm_head'\nstlye = 'colwise'",
        "pattern = 1\nstyle = 'colwise'",
        "pattern = 'lm_head'\nstyle = 'colwise'\nmark = '(tp, None)'",
        "pattern = 'lm_head'\nmark = '(tp, None)'\naxis = 'tp'",
        "pattern = 'lm_head'\nstyle = 'colwise@tp'\naxis = 'dp'",
    ];
    let files = [
        ("a.toml", tables.map(|table| format!("[[hint]]\n{table}\n")).concat()),
        ("a.toml", TOML.replace("o_proj", "out_proj").replace("\"R\"", "\"S7\"")),
        ("a.toml", TOML.replace("version = 1", "version = 2\nnew = true")),
        ("a.toml", "\nlm_head = 'colwise'".into()),
        ("a.toml", "[[hint]]\npattern = 'lm_head".into()),
        ("a.toml", "# nothing".into()),
        ("a.json", "{'lm_head': 'colwise'}".into()),
        ("a.json", "null".into()),
        ("a.json", r#"{"lm_head": null, "model.norm": ["replicate"]}"#.into()),
        ("a.json", r#"{"layers.*.mlp.up_proj": "packed_colwise", "layers.*.mlp.up": "colwise"}"#.into()),
        ("a.json", r#"{"tp_plan": {"lm_head": "colwise"}, "model.norm": "replicate"}"#.into()),
        ("a.json", r#"{"model_type": "llama"}"#.into()),
    ];
    insta::assert_snapshot!("bad_files", files.map(|(name, text)| plan_from(name, text).unwrap_err()).join("\n\n"));
}

#[test]
fn a_saved_plan_keeps_its_hints_and_their_notes() {
    let mut options = options("dp=2,tp=2", &[]);
    options.recipe = Some(Recipe::Fsdp);
    options.hints.add_file(Path::new("tests/fixtures/tp_plan.json")).unwrap().mark_sharding("...mlp", "(dp, tp, None)");
    let planned = shardwright::plan(&tiny("llama3"), &options).unwrap();
    let json = planned.to_file().to_json();
    let loaded = load(&json).unwrap();
    assert!(notes(&planned).len() > 1);
    assert_eq!(loaded.report().unwrap().to_string(), planned.report().unwrap().to_string());
    assert_eq!(loaded.to_file().to_json(), json);

    let broken =
        load(&json.replace(r#""mark": "(dp, tp, None)""#, r#""mark": "(tp, dp, None)""#)).unwrap_err().to_string();
    assert!(broken.starts_with("the plan breaks the hint `...mlp=(tp, dp, None)`: it has %"), "{broken}");
    let broken = load(&json.replace(r#""style": "rowwise""#, r#""style": "colwise""#)).unwrap_err().to_string();
    assert!(broken.starts_with("the plan breaks the hint `model.layers.*.self_attn.o_proj=colwise`"), "{broken}");
}

#[test]
fn a_saved_plan_needs_no_hints_and_takes_no_new_ones() {
    let file = plan("tp=2", &[]).unwrap().to_file();
    assert!(!file.to_json().contains("\"hints\"") && load(&file.to_json()).is_ok());
    let mut options = Options::default();
    options.plan = Some(file);
    options.hints.parallelize_module("lm_head", "colwise");
    let error = shardwright::plan(&tiny("llama3"), &options).unwrap_err().to_string();
    assert!(error.starts_with("--plan conflicts with --style"), "{error}");
}
