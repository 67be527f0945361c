use std::fs;
use std::io::Write;

use serde_json::{Value, json};
use shardwright_models::Progress;

use super::*;
use crate::json::MAX_RECORD_BYTES;
use crate::lines::PIECE_BYTES;

/// A number that looks random, from a counter.
fn scrambled(counter: u64) -> usize {
    Sha256::digest(counter.to_le_bytes())[0].into()
}

fn model() -> Model {
    Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/llama3"), Progress::default()).unwrap()
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Data, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    let prefix = folder.path().join("").display().to_string();
    Data::read(&folder.path().join(name), &model()).map_err(|error| error.to_string().replace(&prefix, ""))
}

/// The ids and the labels of the next micro-batch.
fn next(data: &Data, cursor: &mut usize, rows: usize, seq: usize) -> [Vec<i32>; 2] {
    let [ids, _, labels] = data.micro_batch(cursor, rows, seq).unwrap().tensors;
    [ids, labels].map(|tensor| bytemuck::cast_slice(tensor.bytes()).to_vec())
}

#[test]
fn lines_are_shifted_padded_and_served_in_a_ring() {
    let lines = r#"{"input_ids": [1, 2, 3, 4]}
        {"input_ids": [5, 6, 7], "labels": [5, -100, 9], "source": "any"}
        {"input_ids": [0, 8, 9, 0], "attention_mask": [0, 1, 1, 0], "text": "not this"}"#;
    let (data, cursor) = (read("a.jsonl", lines).unwrap(), &mut 0);
    assert_eq!(data.seq(2), 3);
    assert_eq!(next(&data, cursor, 2, 8), [[1, 2, 3, 5, 6, 0], [2, 3, 4, -1, 9, -2]]);
    assert_eq!(next(&data, cursor, 2, 8), [[8, 0, 0, 1, 2, 3], [9, -2, -2, 2, 3, 4]]);
    assert_eq!(data.micro_batch(cursor, 2, 8).unwrap().targets, 2);
}

#[test]
fn every_token_of_a_text_but_the_first_is_a_target_once() {
    let text = "The ranks agree.\n\nNothing is dropped: ∑ 日本 🙂\n";
    let (ids, data) = (model().tokenizer().unwrap().encode(text).unwrap(), read("a.txt", text).unwrap());
    let ids: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
    for seq in [1, 5, ids.len() - 2, ids.len() - 1, 1000] {
        let (cursor, count) = (&mut 0, (ids.len() - 1).div_ceil(seq));
        let served: Vec<_> = (0..=count).map(|_| next(&data, cursor, 1, seq)).collect();
        let all = |part: usize| served[..count].iter().flat_map(|row| row[part].clone()).collect::<Vec<_>>();
        assert_eq!([all(0), all(1)], [&ids[..ids.len() - 1], &ids[1..]], "with {seq} positions");
        assert_eq!(served[count], served[0]);
    }
}

#[test]
fn a_long_text_gets_the_tokens_that_it_would_get_whole() {
    let words = ["the ", "there", "\n", "  ", "of", "é", "日本", " and", "ing", "\n\n"];
    let text: String = (0..80_000).map(|at| words[scrambled(at) % words.len()]).collect();
    for text in [text.replace('\n', ""), text] {
        let whole = model().tokenizer().unwrap().encode(&text).unwrap();
        assert!(text.len() > 3 * PIECE_BYTES && read("a.txt", &text).unwrap().ids == whole);
        assert!(read("a.jsonl", serde_json::json!({ "text": text }).to_string()).unwrap().ids == whole);
    }
}

#[test]
fn how_a_file_was_saved_makes_no_difference() {
    let records = "{\"text\": \"é 🙂 one\"}\n{\"input_ids\": [1, 2, 3]}\n";
    for (name, text) in [("a.jsonl", records), ("a.txt", "é 🙂 one\n\ntwo\n")] {
        let wide = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect();
        let saved = [format!("\u{feff}{text}"), text.replace('\n', "\r\n"), text.replace('\n', "\r")];
        for bytes in saved.map(String::into_bytes).into_iter().chain([u16::to_le_bytes, u16::to_be_bytes].map(wide)) {
            assert_eq!(read(name, &bytes).unwrap().digest(), read(name, text).unwrap().digest(), "{bytes:?}");
        }
    }
    let expected = read("a.jsonl", records).unwrap().digest();
    let spaced = format!("\n \n{}", records.replace('\n', " \n\t\n"));
    for (name, text) in [("a.jsonl", records.trim_end()), ("a", &spaced), ("a.txt", &records.replace('3', "3.0"))] {
        assert_eq!(read(name, text).unwrap().digest(), expected, "{text}");
    }
    assert_ne!(read("a.jsonl", records.replace('3', "4")).unwrap().digest(), expected);
}

#[test]
fn a_text_with_no_target_is_passed_over_with_a_note() {
    let data = read("a.jsonl", "{\"text\": \"one\"}\n{\"text\": \"\"}\n{\"text\": \"\"}").unwrap();
    assert_eq!(data.ends.len(), 1);
    assert!(
        data.notes()[1]
            .ends_with("line 2: the text has no token to predict, and is passed over (2 such records in all)")
    );
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn digest(records: &[Value]) -> String {
    read("a.json", Value::from(records).to_string()).unwrap().digest()
}

#[test]
fn every_form_of_record_is_the_same_in_every_kind_of_file() {
    let records = [
        json!({"messages": [turn("user", "é 🙂"), turn("assistant", "two")]}),
        json!({"prompt": "one\n", "completion": "two"}),
        json!({"prompt": [turn("user", "one")], "completion": [turn("assistant", "two")]}),
        json!({"text": "one two"}),
        json!({"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}),
    ];
    let lines: Vec<String> = records.iter().map(Value::to_string).collect();
    let array = Value::from(&records[..]);
    let expected = digest(&records);
    let indented: String = records.iter().map(|record| format!("{record:#}\n")).collect();
    let spaced = format!("\n\n{}\n\n", lines.join("\n \n"));
    for text in [lines.join("\n"), spaced, format!("{array}"), format!("\n{array:#}\n"), indented] {
        let wide: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let narrow = [text.replace('\n', "\r\n"), text.replace('\n', "\r"), format!("\u{feff}{text}"), text];
        for bytes in narrow.map(String::into_bytes).into_iter().chain([wide]) {
            // Tools that pack in parallel write one member after another.
            let (first, second) = bytes.split_at(9);
            let packed = [gzip(first), gzip(second)].concat();
            for (name, bytes) in [("a.JSONL", &bytes), ("train", &bytes), ("a.json.gz", &packed), ("a.gz", &packed)] {
                assert_eq!(read(name, bytes).unwrap().digest(), expected, "{name}: {bytes:?}");
            }
        }
    }
}

#[test]
fn masks_and_packing_are_the_labels_and_sequences_that_they_stand_for() {
    let masked = json!({"input_ids": [1, 2, 3, 4], "completion_mask": [0, 0, 1, 1], "assistant_masks": [true, true, true, false]});
    assert_eq!(digest(&[masked]), digest(&[json!({"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, -100]})]));
    let apart = digest(&[json!({"input_ids": [1, 2, 3]}), json!({"input_ids": [4, 5]})]);
    assert_eq!(digest(&[json!({"input_ids": [1, 2, 3, 4, 5], "seq_lengths": [3, 2]})]), apart);
    let padded = json!({"input_ids": [0, 1, 2, 3, 4, 5], "position_ids": [1, 0, 1, 2, 0, 1], "attention_mask": [0, 1, 1, 1, 1, 1]});
    assert_eq!(digest(&[padded]), apart);
}

#[test]
fn a_completion_alone_is_learnt_with_its_end_token() {
    let tokenizer = model().tokenizer().unwrap();
    let end = tokenizer.end_text().unwrap();
    for completion in ["two".to_owned(), format!("two{end}")] {
        let data = read("a.jsonl", json!({"prompt": "one\n", "completion": completion}).to_string()).unwrap();
        let learnt: Vec<u32> = data.labels.iter().copied().filter(|&label| label != IGNORED).collect();
        assert_eq!(tokenizer.decode(&learnt).unwrap(), format!("two{end}"));
    }
}

#[test]
fn sharegpt_is_a_conversation_and_unused_fields_are_named() {
    let shared = json!({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b", "name": null}], "id": 1});
    let data = read("a.jsonl", shared.to_string()).unwrap();
    assert_eq!(data.digest(), digest(&[json!({"messages": [turn("user", "a"), turn("assistant", "b")]})]));
    assert_eq!(data.notes(), ["these fields of the data have no effect: `id`"]);
}

#[test]
fn a_prompt_is_not_learnt_because_a_text_repeats_it() {
    let split = json!({"prompt": "one\n", "completion": "two"});
    assert_eq!(digest(&[json!({"text": "one\ntwo", "prompt": "one\n", "completion": "two"})]), digest(&[split]));
}

#[test]
fn records_are_never_taken_for_text_in_silence() {
    let records =
        [json!({"id": 1, "messages": [turn("user", "a"), json!({"role": "user", "content": "b", "weight": 0})]})];
    let data = read("a.txt", format!("{:#}", Value::from(&records[..]))).unwrap();
    assert_eq!(data.digest(), digest(&records));
    assert_eq!(data.notes(), ["these fields of the data have no effect: `id`, `messages[].weight`"]);
    for (name, text) in [("a", r#"[[{"role": "user"}]]"#), ("a", "{'text': 'one'}"), ("a.txt", "{\n\"a\": 1}")] {
        assert!(read(name, text).unwrap().notes()[0].contains("starts like JSON"), "{text}");
    }
    assert!(read("a.txt", "[Chorus] one two").unwrap().notes().is_empty());
    assert!(read("a.jsonl", r#"{"text": "é two", "score": NaN}"#).err().unwrap().contains("write null"));
}

#[test]
fn what_a_refusal_advises_works() {
    let unknown = r#"{"question": "one", "answer": "two"}"#;
    assert!(read("train", unknown).err().unwrap().contains("end its name in .txt"));
    assert_eq!(read("train.txt", unknown).unwrap().ids, model().tokenizer().unwrap().encode(unknown).unwrap());
    assert!(read("a.txt", gzip(b"one two")).err().unwrap().contains("end its name in .gz"));
    assert_eq!(read("a.txt.gz", gzip(b"one two")).unwrap().digest(), read("a.txt", "one two").unwrap().digest());
    let pair = r#"{"prompt": "one", "chosen": " two", "rejected": " six"}"#;
    assert!(read("a.jsonl", pair).err().unwrap().contains("rename `chosen` to `completion`"));
    let whole = json!({"prompt": "one", "chosen": [turn("user", "one"), turn("assistant", "two")]}).to_string();
    assert!(read("a.jsonl", &whole).err().unwrap().contains("rename `chosen` to `messages`"));
    assert!(read("a.jsonl", whole.replace("chosen", "messages")).is_ok());
    assert!(read("a.jsonl", pair.replace("chosen", "completion")).unwrap().notes()[0].ends_with("`rejected`"));
}

#[test]
fn bad_data_is_refused_with_its_line() {
    let third: [&[u8]; 23] = [
        br#"{"input_ids": [1, 2"#,
        br#"{"input_ids": [1, 307]}"#,
        br#"{"input_ids": [1, -100]}"#,
        br#"{"input_ids": [1, 2.5]}"#,
        br#"{"input_ids": [[1, 2]]}"#,
        br#"{"input_ids": "1 2"}"#,
        br#"{"input_ids": [1]}"#,
        br#"{"input_ids": [1, 2], "labels": [2]}"#,
        br#"{"input_ids": [1, 2], "labels": [1, -1]}"#,
        br#"{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}"#,
        br#"{"input_ids": [1, 2], "completion_mask": [0, 2]}"#,
        br#"{"input_ids": [1, 2], "seq_lengths": [3]}"#,
        br#"{"input_ids": [1, 2], "position_ids": [0, 2]}"#,
        br#"{"messages": []}"#,
        br#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#,
        br#"{"messages": [{"role": "user", "content": "a"}], "tools": "{"}"#,
        br#"{"prompt": "a", "completion": "b", "label": false}"#,
        br#"{"prompt": [{"role": "user", "content": "a"}], "completion": "b"}"#,
        br#"{"prompt": "a"}"#,
        br#"{"text": 7}"#,
        br#"["text"]"#,
        b"{\"text\": \"caf\xe9\"}",
        b"\0",
    ];
    let lines = third.map(|line| read("a.jsonl", [b"{\"input_ids\": [1, 2]}\r\n\r\n", line].concat()));
    let files = [
        read("empty.txt", ""),
        read("blank.jsonl", "\n \n"),
        read("latin.txt", b"one\ntwo\ncaf\xe9\n"),
        read("masked.jsonl", r#"{"input_ids": [1, 2], "labels": [1, -100]}"#),
        read("pointer", "version https://git-lfs.github.com/spec/v1\n"),
        read("table", b"PAR1\x15\0"),
        read("table.csv", "text\none two\n"),
        read("cut.txt.gz", &gzip(b"one two")[..20]),
        read("array.json", r#"[{"text": "one two"}, {"text": 7}]"#),
        read("cut.json", "[{\"text\": \"one two\"},\n{\"te"),
        read("long.json", format!(r#"[{{"text": "{}"}}]"#, " ".repeat(MAX_RECORD_BYTES + 2 * PIECE_BYTES))),
        read("long.jsonl", format!(r#"{{"text": "{}"}}"#, " ".repeat(MAX_RECORD_BYTES))),
    ];
    let errors: Vec<String> = lines.into_iter().chain(files).map(|outcome| outcome.err().unwrap()).collect();
    insta::assert_snapshot!(errors.join("\n"));
}
