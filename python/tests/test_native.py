"""The `train` and `generate` commands, beside plain transformers, on seeded folders and data."""

import json
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import shardwright
import torch
import transformers
from safetensors.torch import load_file, save_file

from models import language

TOKENIZER = Path(__file__).parents[2] / "models/tests/fixtures/llama3"
WORDS = ["the", "cat's", "<mat>", "é", "日本", '"two"', "a\nb", "<|end_turn|>", "<|new|>", "<|old|>"]
TEMPLATE = """{{ bos_token }}{% if tools %}{{ tools | tojson(indent=2) }}{{ tools[0] }}{% endif %}
{% for message in messages %}
<|{{ message.role }}|>{{ message.reasoning_content }}{{ message.content | tojson }}
{{- message.tool_calls | tojson(sort_keys=true, separators=(',', ':'), ensure_ascii=true) if message.tool_calls }}
{{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}{{ mood | string if mood is defined }}"""
TOOLS = [{"name": "it's", "parameters": {"z": [1e-5, 1e16, 2.0, None, True], "a": {}, "é🙂": "<\"'\n"}}]


def folder(path, family, **changes):
    """A saved model whose pad token is its end token, and whose config adds tokens that tokenizer.json lacks."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    language(
        family, vocab_size=320, max_position_embeddings=1024, pad_token_id=tokenizer.eos_token_id, **changes
    ).save_pretrained(path)
    shutil.copy(TOKENIZER / "tokenizer.json", path)
    config = json.loads((TOKENIZER / "tokenizer_config.json").read_text())
    config |= {"chat_template": TEMPLATE, "additional_special_tokens": ["<|old|>"]}
    config["added_tokens_decoder"] = {len(tokenizer): {"content": "<|new|>", "lstrip": True, "special": True}}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return transformers.AutoModelForCausalLM.from_pretrained(
        path
    ), transformers.PreTrainedTokenizerFast.from_pretrained(path)


def records(dice, tokenizer):
    """A record of each form, with the ids and the labels that it stands for."""

    def text():
        return " ".join(dice.choices(WORDS, k=dice.randint(2, 5)))

    def chat(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    def answer(record, prompt, whole):
        same = next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
        return record, whole, [-100] * same + whole[same:]

    ids = tokenizer(text() + tokenizer.eos_token + text())["input_ids"]
    mask = [dice.random() < 0.7 for _ in ids]
    labels = [token if bit else -100 for token, bit in zip(ids, mask, strict=True)]
    yield {"input_ids": ids, "completion_mask": list(map(int, mask))}, ids, labels
    left, right = [0] * dice.randint(0, 3), [0] * dice.randint(0, 3)
    yield {"input_ids": left + ids + right, "attention_mask": left + [1] * len(ids) + right}, ids, ids

    prompt, completion = text(), text() + "."
    whole = tokenizer(prompt + completion + tokenizer.eos_token)["input_ids"]
    yield answer({"prompt": prompt, "completion": completion}, tokenizer(prompt)["input_ids"], whole)

    asked = [{"role": "user", "content": text()}]
    reply = [{"role": "assistant", "content": text(), "thinking": text(), "tool_calls": TOOLS}]
    yield answer({"prompt": asked, "completion": reply}, chat(asked, add_generation_prompt=True), chat(asked + reply))
    record = {"messages": asked + reply, "tools": json.dumps(TOOLS), "chat_template_kwargs": {"mood": ["calm", None]}}
    yield answer(record, [], chat(asked + reply, tools=TOOLS, mood=["calm", None]))
    plain = text()
    yield answer({"text": plain}, [], tokenizer(plain)["input_ids"])


@pytest.mark.parametrize(
    ("seed", "family", "changes", "flags"),
    [
        (0, "Llama", {}, "--mesh tp=2 --recipe tp"),
        (1, "Qwen3", {"tie_word_embeddings": True}, "--mesh dp=3 --zero 3"),
        (
            2,
            "Ministral",
            {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
            "--ranks 2 --accumulate 3",
        ),
    ],
)
def test_training_on_every_form_of_record_gives_the_weights_of_transformers(
    command, tmp_path, seed, family, changes, flags
):
    torch.manual_seed(seed)
    dice = random.Random(seed)
    model, tokenizer = folder(tmp_path / "model", family, **changes)
    cases = [*records(dice, tokenizer), *records(dice, tokenizer)]
    dice.shuffle(cases)
    (tmp_path / "data.json").write_text(json.dumps([record for record, _, _ in cases], indent=1))
    words = ["--data", tmp_path / "data.json", "--export", tmp_path / "tuned", *flags.split()]
    settings = "--steps 2 --batch 6 --optimizer sgd --lr 0.1 --json"
    steps = json.loads(command("train", tmp_path / "model", *words, *settings.split()))["steps"]

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in zip(steps, [cases[:6], cases[6:]], strict=True):
        _, ids, labels = zip(*batch, strict=True)
        inputs = {
            "input_ids": (ids, 0),
            "labels": (labels, -100),
            "attention_mask": ([[1] * len(row) for row in ids], 0),
        }
        inputs = {
            name: torch.nn.utils.rnn.pad_sequence(
                list(map(torch.tensor, rows)), batch_first=True, padding_value=padding
            )
            for name, (rows, padding) in inputs.items()
        }
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step["tokens"] == (inputs["labels"][:, 1:] != -100).sum()
        assert step["loss"] == pytest.approx(loss.item(), abs=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_a_model_saved_without_its_head_or_prefix_generates_as_in_transformers(command, tmp_path):
    torch.manual_seed(0)
    model, tokenizer = folder(tmp_path, "Llama", tie_word_embeddings=True)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name.removeprefix("model."): weight for name, weight in weights.items()}, tmp_path / "bare")
    (tmp_path / "bare").replace(tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaModel"]}))
    prompt = tokenizer("the <|new|> cat<|old|>", return_tensors="pt")["input_ids"]
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :].tolist()
    generated = command("generate", tmp_path, "--prompt", "the <|new|> cat<|old|>", "--max-new-tokens", 6, "--json")
    assert json.loads(generated)["ids"] == expected


def test_the_line_that_converts_a_table_keeps_its_text(command, tmp_path):
    model = Path(__file__).parents[2] / "models/tests/fixtures/llama3"
    (tmp_path / "a.csv").write_text('\ufeffprompt,completion\r\n"one, two",007\r\nNone,"a\nb"\r\n', newline="")
    line = command("train", model, "--steps=1", "--data", tmp_path / "a.csv", status=2).split("for FILE: python")[1]
    subprocess.run(shlex.quote(sys.executable) + line.replace("FILE", "a.csv"), shell=True, check=True, cwd=tmp_path)
    records = [json.loads(line) for line in (tmp_path / "data.jsonl").read_text().splitlines()]
    assert records == [{"prompt": "one, two", "completion": "007"}, {"prompt": "None", "completion": "a\nb"}]


def test_degrees_and_a_whole_run_are_keywords():
    sizes = {"train": True, "cluster": "h100:8", "batch": 16, "seq": 512}
    plan = shardwright.plan("llama-3.2-1b", **sizes, tp=2, micro_batch=2, tokens=1e9, price=2.5)
    assert plan.degrees == {"dp": 4, "cp": 1, "tp": 2, "ep": 1, "pp": 1}
    assert (plan.report["micro_batch"], plan.report["training"]["accumulation"]) == (2, 2)
    assert plan.report["cost"] == pytest.approx(plan.report["days"] * 24 * 8 * 2.5)
    native = shardwright.plan("llama-3.2-1b", **sizes, dp=2, cp=2, sequence_parallel=False, target="native")
    assert [native.degrees[name] for name in ("dp", "cp", "tp")] == [2, 2, 2]
