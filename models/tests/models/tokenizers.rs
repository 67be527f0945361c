//! Encoding, chat templates and streaming.

use std::fs;

use crate::common::{Scratch, fixture};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shardwright_models::{Checkpoint, Decoder, Error, Model, TextStream, Tokenizer};

const CONFIG: &str = "tokenizer_config.json";

fn tokenizer(scratch: &Scratch) -> Tokenizer {
    scratch.open().unwrap().tokenizer().unwrap()
}

fn chat(scratch: &Scratch) -> Result<String, Error> {
    let tokenizer = tokenizer(scratch);
    tokenizer.decode(&tokenizer.encode_chat("Hi <b>")?)
}

/// A tokenizer of Llama 2's kind: `▁` for a space, a token for each byte, and the first space dropped on decoding.
fn sentencepiece() -> Scratch {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let tokens = bytes.chain(["▁", "a", "b", "▁a", "▁b"].map(str::to_owned));
    let vocabulary: Map<String, Value> = tokens.enumerate().map(|(id, token)| (token, id.into())).collect();
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let decoders = json!([replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]);
    let file = json!({
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocabulary, "merges": ["▁ a", "▁ b"]},
        "decoder": {"type": "Sequence", "decoders": decoders},
    });
    let scratch = Scratch::of("llama3");
    scratch.write("tokenizer.json", file.to_string());
    scratch
}

/// What each token returns, and then what is left.
fn pieces(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> Vec<String> {
    let mut stream = tokenizer.stream(prompt);
    let mut pieces: Vec<String> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
    pieces.push(stream.finish().unwrap());
    pieces
}

#[test]
fn ids_are_those_of_transformers_whatever_padding_is_stored() {
    #[derive(Deserialize)]
    struct Case {
        text: String,
        ids: Vec<u32>,
        chat_ids: Vec<u32>,
    }
    let cases = fs::read(fixture("llama3").join("expected_tokens.json")).unwrap();
    let scratch = Scratch::of("llama3");
    let stored = json!({
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 64}, "direction": "Left", "pad_id": 1, "pad_type_id": 0, "pad_token": "x"},
    });
    let tokenizer = tokenizer(scratch.set("tokenizer.json", stored));
    for Case { text, ids, chat_ids } in serde_json::from_slice::<[Case; 4]>(&cases).unwrap() {
        assert_eq!(tokenizer.encode(&text).unwrap(), ids);
        assert_eq!(tokenizer.encode_chat(&text).unwrap(), chat_ids);
        assert_eq!(tokenizer.decode(&ids).unwrap(), format!("<|begin|>{text}"));
    }
}

#[test]
fn a_stream_continues_its_prompt_in_whole_characters() {
    let text = "a b  ba é\n日本🙂 a\n\n b";
    for scratch in [Scratch::of("llama3"), sentencepiece()] {
        let tokenizer = tokenizer(&scratch);
        let ids = tokenizer.encode(text).unwrap();
        let whole = tokenizer.decode(&ids).unwrap();
        assert!(whole.ends_with(text));
        for cut in 0..=ids.len() {
            let (prompt, pieces) =
                (tokenizer.decode(&ids[..cut]).unwrap(), pieces(&tokenizer, &ids[..cut], &ids[cut..]));
            if !prompt.contains('\u{fffd}') {
                assert_eq!(prompt + &pieces.concat(), whole, "{pieces:?}");
                assert_eq!(pieces.last().unwrap(), "");
            }
        }
    }
}

#[test]
fn a_stream_holds_back_only_what_is_unfinished() {
    let scratch = sentencepiece();
    let (tokenizer, a, spaced_b, padding) = (tokenizer(&scratch), 257, 260, 300);
    assert_eq!(pieces(&tokenizer, &[a], &[spaced_b, 0xc3, 0xa9, 0xc3]), [" b", "", "é", "", "\u{fffd}"]);
    assert_eq!(pieces(&tokenizer, &[a], &[b'\n'.into(), 0xff, a]), ["\n", "", "\u{fffd}a", ""]);
    assert_eq!(pieces(&tokenizer, &[a], &[padding, padding, spaced_b]), ["", "", " b", ""]);
}

#[test]
fn templates_are_found_and_rendered_as_in_transformers() {
    let scratch = Scratch::of("llama3");
    let named = json!([{"name": "tools", "template": "no"}, {"name": "default", "template": "{{ bos_token }}yes"}]);
    scratch.set(CONFIG, json!({"chat_template": named, "bos_token": {"content": "<|end|>"}}));
    assert_eq!(chat(&scratch).unwrap(), "<|end|>yes");

    let check = |template: &str, expected: &str| {
        assert_eq!(chat(scratch.write("chat_template.jinja", template)).unwrap(), expected);
    };
    check("a\r\n  {% if tools is none %}\r\nb\r\n{% endif %}\r\n{{ pad_token }}c\n", "a\nb\nc");
    check("{%- generation -%} {{ messages[::-1][0].content.split(' ')[-1] }}{% endgeneration %}", "<b>");
    check("{% set n = namespace(x=0) %}{% for i in range(9) %}{% set n.x = 7 %}{% break %}{% endfor %}{{ n.x }}", "7");
    check("{% for x in [tools, 3, messages, 'a'] %}{{ 'y' if x is iterable else 'n' }}{% endfor %}", "nnyy");
    check("{% for x in ['a', messages[0], none, 1] %}{{ x is sequence }} {% endfor %}", "True True False False ");
    check("{{ true is number }} {{ absent | length }} {{ 'éa'.find('a') }} {{ 'éa'.index('a') }}", "True 0 1 1");
    check("{{ 'a' ~ messages[0] }}", "a{'role': 'user', 'content': 'Hi <b>'}");
    check("{{ messages | join }} {{ messages[0].items() | list | length }}", "{'role': 'user', 'content': 'Hi <b>'} 2");
    check(
        "{{ 'a-b-c'.rsplit('-', 1) }} {{ 'a-b'.partition('-')[2] }} {{ 'ab'.removeprefix('a') }}",
        "['a-b', 'c'] b b",
    );
    check("{%+ generation %}a{% endgeneration %}", "a");
    check("{{ strftime_now('%d %b %Y') | length }}", "11");
    scratch.remove(CONFIG).write("special_tokens_map.json", r#"{"eos_token": "<|end|>"}"#);
    check("{{ eos_token }}", "<|end|>");
}

#[test]
fn a_conversation_with_tools_has_a_template_of_its_own() {
    let scratch = Scratch::of("llama3");
    fs::create_dir(scratch.path("additional_chat_templates")).unwrap();
    scratch.write("additional_chat_templates/tool_use.jinja", "tools").write("chat_template.jinja", "plain");
    let tokenizer = tokenizer(&scratch);
    for (has_tools, expected) in [(true, "tools"), (false, "plain")] {
        let ids = tokenizer.chat_template(has_tools).unwrap().encode(&Default::default(), false).unwrap();
        assert_eq!(tokenizer.decode(&ids).unwrap(), expected);
    }
    let exported = scratch.open().unwrap().named_templates().unwrap();
    assert_eq!(exported, [("additional_chat_templates/tool_use.jinja".to_owned(), "tools".to_owned())]);
}

#[test]
fn a_class_brings_its_special_tokens_and_a_note_where_it_would_split_otherwise() {
    let scratch = sentencepiece();
    for (legacy, agrees, differs) in [(false, "a b", "a</s>b"), (true, "a</s>b", " a")] {
        scratch.write(CONFIG, json!({"tokenizer_class": "LlamaTokenizerFast", "legacy": legacy}).to_string());
        let tokenizer = tokenizer(&scratch);
        assert_eq!(tokenizer.end_text(), Some("</s>"));
        tokenizer.encode(agrees).unwrap();
        assert_eq!(tokenizer.note(), None);
        tokenizer.encode(differs).unwrap();
        assert!(tokenizer.note().unwrap().contains("would give other tokens"));
    }

    let scratch = Scratch::of("llama3");
    for (class, is_noted) in [("Qwen2Tokenizer", true), ("GPT2Tokenizer", false), ("BertTokenizer", true)] {
        let tokenizer = tokenizer(scratch.set(CONFIG, json!({ "tokenizer_class": class })));
        tokenizer.encode("cafe\u{301}").unwrap();
        assert_eq!(tokenizer.note().is_some(), is_noted, "{class}");
    }
}

#[test]
fn the_options_of_a_listed_token_win_over_those_of_the_file() {
    let scratch = Scratch::of("llama3");
    let expected = tokenizer(&scratch).encode("a<|end|>b").unwrap();
    let listed = json!({"added_tokens_decoder": {"0": {"content": "<|end|>", "special": true, "rstrip": true}}});
    assert_eq!(tokenizer(scratch.set(CONFIG, listed)).encode("a<|end|>\n b").unwrap(), expected);
}

#[test]
fn bad_tokenizers_and_templates_are_refused() {
    let scratch = Scratch::of("llama3");
    let template = |template: Value| scratch.refusal(chat(scratch.set(CONFIG, json!({"chat_template": template}))));
    let mut refusals = vec![
        template(Value::Null),
        template("{{ raise_exception('a system message is needed') }}".into()),
        template("{% if %}".into()),
        template("{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}".into()),
    ];
    refusals.push(scratch.refusal(tokenizer(scratch.set("config.json", json!({"vocab_size": 50}))).encode("z")));

    let whole = fs::read_to_string(scratch.path("tokenizer.json")).unwrap();
    scratch.write("tokenizer.json", whole.replace(r#""special_tokens":{"<|begin|>""#, r#""special_tokens":{"other""#));
    refusals.push(scratch.refusal(tokenizer(&scratch).encode("!")));
    let cut = &whole[..whole.find("\"decoder\"").unwrap() + 20];
    for text in [cut, "{}"] {
        refusals.push(scratch.refusal(scratch.write("tokenizer.json", text).open().unwrap().tokenizer()));
    }
    refusals.push(scratch.refusal(scratch.remove("tokenizer.json").open().unwrap().tokenizer()));
    insta::assert_snapshot!(refusals.join("\n"));
}

// Ranks are threads, so these must stay shareable.
const _: fn() = || {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Model, Checkpoint, Decoder, Tokenizer, TextStream, Error)>();
};
