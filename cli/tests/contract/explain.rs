//! `shardwright explain`, as a user runs it.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const CONFIG: &str = r#"{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 4096, "vocab_size": 32000,
    "intermediate_size": 11008, "num_attention_heads": 32, "max_position_embeddings": 4096}"#;

/// The exit status, and the JSON.
fn run(folder: &Path, line: &str) -> (i32, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
    let output = command.current_dir(folder).args(line.split(' ')).arg("--json").output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

/// A folder with a config, and a plan for it.
fn planned() -> (TempDir, Value) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tiny.json"), CONFIG).unwrap();
    let (status, report) = run(folder.path(), "plan tiny.json --cluster h100:2 -o plan.json");
    assert_eq!(status, 0, "{report}");
    (folder, report)
}

#[test]
fn every_question_at_once_gives_one_object_and_a_page() {
    let (folder, report) = planned();
    let (_, other) = run(folder.path(), "plan tiny.json --cluster h100:2 --recipe fsdp -o other.json");
    let (status, found) = run(folder.path(), "explain plan.json --why lm_head --against other.json --html report.html");
    assert_eq!(status, 0, "{found}");
    assert_eq!(found["plan"], report);
    assert_eq!(found["why"]["decisions"][0]["name"], "lm_head.weight");
    assert_eq!(found["against"]["seconds"][0]["other"], other["step_seconds"]);
    assert!(fs::read_to_string(folder.path().join("report.html")).unwrap().contains("<td>fsdp</td>"));
}

#[test]
fn a_model_that_has_moved_is_asked_for() {
    let (folder, report) = planned();
    fs::rename(folder.path().join("tiny.json"), folder.path().join("elsewhere.json")).unwrap();
    let (status, found) = run(folder.path(), "explain plan.json");
    let error = found["error"].as_str().unwrap();
    assert!(status == 2 && error.contains("`tiny.json`") && error.contains("--model"), "{error}");

    let (status, found) = run(folder.path(), "explain plan.json --model elsewhere.json");
    assert_eq!((status, &found["plan"]["step_seconds"]), (0, &report["step_seconds"]));
}

#[test]
fn faults_have_their_status_and_name_their_cause() {
    let (folder, _) = planned();
    for (line, expected, cause) in [
        ("explain missing.json", 2, "cannot read missing.json"),
        ("explain tiny.json", 2, "not a plan file"),
        ("explain plan.json --against tiny.json", 2, "tiny.json: not a plan file"),
        ("explain plan.json --model llama-3.2-1b", 2, "does not suit this model"),
        ("explain plan.json --why mlp", 2, "matches no module or weight"),
        ("explain plan.json --why down_proj", 2, "write `...down_proj`"),
        ("explain plan.json --html ./plan.json", 2, "would overwrite a plan"),
        ("explain plan.json --html missing/report.html", 1, "cannot write"),
    ] {
        let (status, found) = run(folder.path(), line);
        assert!(status == expected && found["error"].as_str().unwrap().contains(cause), "{line}: {status}, {found}");
    }
}
