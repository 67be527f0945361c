//! Files to train on.

use crate::Folder;

const TRAIN: &str = "train llama3 --ranks 1 --steps 1 --batch 1 --data";
const MAX_RECORD_BYTES: usize = 16 << 20;
const TEXT: &str = r#"{"text": "one two"}"#;

#[test]
fn on_records() {
    let chat = |rest: &str| format!(r#"{{"messages": [{{"role": "user", "content": "..."}}]{rest}}}"#);
    Folder::new().follow_texts(
        &format!("{TRAIN} a.jsonl"),
        "a.jsonl",
        &[
            ["", "JSON in which a record needs `text`", TEXT],
            [r#"{"text": "one two"},"#, "give one object a line, or one array of them", &format!("[{TEXT}]")],
            [
                r#"{"text": "one two", "score": NaN}"#,
                "write null in its place",
                r#"{"text": "one two", "score": null}"#,
            ],
            [r#"{"q": "one", "a": "two"}"#, "rename or join the fields", r#"{"prompt": "one", "completion": "two"}"#],
            [
                &format!("{TEXT}\n{}", r#"{"prompt": "a", "completion": "b", "label": false}"#),
                "remove such records",
                TEXT,
            ],
            [r#"{"messages": ["..."]}"#, r#"such as [{"role": "user", "content": "..."}]"#, &chat("")],
            [&chat(r#", "tools": "{""#), "give a list of JSON schemas", &chat(r#", "tools": [{"type": "object"}]"#)],
            [
                &chat(r#", "chat_template_kwargs": 1"#),
                r#"such as {"enable_thinking": false}"#,
                &chat(r#", "chat_template_kwargs": {"enable_thinking": false}"#),
            ],
        ],
    );
}

#[test]
fn on_token_ids() {
    let ids = |rest: &str| format!(r#"{{"input_ids": [3, 4, 5, 6], {rest}}}"#);
    let labelled = ids(r#""labels": [3, -100, 5, 6]"#);
    Folder::new().follow_texts(
        &format!("{TRAIN} a.jsonl"),
        "a.jsonl",
        &[
            [r#"{"input_ids": [[3, 4]]}"#, "give a flat list", r#"{"input_ids": [3, 4]}"#],
            [r#"{"input_ids": [3, -100, 5, 6]}"#, "only `labels` may hold -100", &labelled],
            [&format!("{labelled}\n{}", r#"{"input_ids": [3]}"#), "remove the line", &labelled],
            [&ids(r#""labels": [-100, 5, 6]"#), "give one for each token", &labelled],
            [&ids(r#""labels": [3, -100, -100, -100]"#), "their own ids as labels", &labelled],
            [&ids(r#""attention_mask": [1, 0, 1, 1]"#), "use `labels` of -100", &labelled],
            [
                &ids(r#""completion_mask": [0, 0, 2, 2]"#),
                "give 1 for a token",
                &ids(r#""completion_mask": [0, 0, 1, 1]"#),
            ],
            [&ids(r#""seq_lengths": [2]"#), "the length of each sequence", &ids(r#""seq_lengths": [2, 2]"#)],
            [&ids(r#""position_ids": [0, 1, 5, 6]"#), "count up from 0", &ids(r#""position_ids": [0, 1, 0, 1]"#)],
        ],
    );
}

#[test]
fn on_files_that_hold_no_records() {
    let folder = Folder::new();
    folder.write("latin.txt", b"caf\xe9 noir");
    folder.follow(&format!("{TRAIN} latin.txt"), "save it as UTF-8", || folder.write("latin.txt", "café noir"));
    // What `git lfs pull` does is to put the file in the pointer's place.
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    folder.follow_texts(&format!("{TRAIN} a.jsonl"), "a.jsonl", &[[pointer, "run `git lfs pull`", TEXT]]);
    for file in ["words.jsonl", "words.txt", "parts/a.txt"] {
        folder.write(file, r#""one two""#);
    }
    folder.follow_flags(
        TRAIN,
        &[["words.jsonl", "plain text belongs in a .txt file", "words.txt"], ["parts", "give one file", "parts/a.txt"]],
    );
}

#[test]
fn on_records_that_are_too_long() {
    let folder = Folder::new();
    let record = |tokens| format!(r#"{{"input_ids": {:?}}}"#, vec![3; tokens]);
    let long = |field: &str| format!(r#"{{{field}: "{}"}}"#, "7#".repeat(200));
    folder.follow_texts(
        &format!("{TRAIN} a.jsonl"),
        "a.jsonl",
        &[
            [&record(400), "shorten the record", &record(385)],
            [&long(r#""prompt": "", "completion""#), "give it as `text`", &long(r#""text""#)],
        ],
    );
    let padded = format!(r#"{{"text": "one two", "unused": "{}"}}"#, "a".repeat(MAX_RECORD_BYTES));
    folder.follow_texts(&format!("{TRAIN} a.jsonl"), "a.jsonl", &[[&padded, "split it", &[TEXT, TEXT].join("\n")]]);
}

#[test]
fn on_a_model_that_cannot_tokenize_them() {
    let folder = Folder::new();
    let line = format!("{TRAIN} a.jsonl");
    let config = "llama3/tokenizer_config.json";
    folder.write("a.jsonl", r#"{"prompt": "one", "completion": " two"}"#);
    folder.follow_texts(&line, config, &[["{}", "set `eos_token`", r#"{"eos_token": "<|end_turn|>"}"#]]);
    let chat = r#"{"messages": [{"role": "user", "content": "one two"}]}"#;
    folder.follow_texts(&line, "a.jsonl", &[[chat, "write each conversation out as `text`", TEXT]]);
    let ids = r#"{"input_ids": [1, 2, 3]}"#;
    folder.follow_texts(&line.replace("llama3", "llama3/config.json"), "a.jsonl", &[[TEXT, ids, ids]]);
}
