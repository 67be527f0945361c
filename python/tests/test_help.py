"""Refusals whose `help:` takes Python to follow. It is followed once, and then the same call works."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import shardwright
import torch
import transformers
from compare import advises
from safetensors.numpy import save_file
from torch import nn

import models

onnx = pytest.importorskip("onnx")

LLAMA = Path(__file__).parents[2] / "models/tests/fixtures/llama3"
GENERATE = ["--ranks=1", "--prompt=one two", "--max-new-tokens=4"]


def help_of(error):
    return str(error).split("help: ")[1]


def code_in(error):
    return help_of(error).split("`")[1]


def test_the_line_that_merges_an_adapter(command, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(LLAMA), config)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    error = command("generate", adapter, *GENERATE, status=2)
    exec(code_in(error), {"peft": peft, "model": adapter, "folder": (merged := tmp_path / "merged")})
    assert "copy the base model's tokenizer files" in help_of(error)
    for file in LLAMA.glob("tokenizer*"):
        shutil.copy(file, merged)
    assert command("generate", merged, *GENERATE) != command("generate", LLAMA, *GENERATE)


def test_the_line_that_writes_a_tokenizer(command, tmp_path):
    models.gpt2().save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text('{"<|endoftext|>": 0, "o": 1, "n": 2, "on": 3}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\no n\n")
    error = command("generate", tmp_path, *GENERATE, status=2)
    exec(code_in(error), {"AutoTokenizer": transformers.AutoTokenizer, "model": tmp_path, "folder": tmp_path})
    command("generate", tmp_path, *GENERATE)


def test_pickled_weights_are_saved_again(command, tmp_path):
    shutil.copytree(LLAMA, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(LLAMA).state_dict(), tmp_path / "pytorch_model.bin")
    assert code_in(command("generate", tmp_path, *GENERATE, status=2)) == "save_pretrained"
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert command("generate", tmp_path, *GENERATE) == command("generate", LLAMA, *GENERATE)


def test_inputs_are_saved_again(command, tmp_path):
    file = tmp_path / "ids.npy"
    line = ["run", LLAMA, "--ranks=1", "--input", file, "-o", tmp_path / "out"]
    np.save(file, ids := np.array([[3, 4]]))
    assert "safetensors.numpy.save_file" in help_of(command(*line, status=2))
    save_file({"input_ids": ids.astype(np.float64)}, file)
    assert "use tensors of F32, BF16, F16, I64, I32" in help_of(command(*line, status=2))
    save_file({"input_ids": ids.astype(np.float32) / 2}, file)
    assert "save it as i32" in help_of(command(*line, status=2))
    save_file({"input_ids": ids.astype(np.int32)}, file)
    command(*line)


def onnx_file(path, body, opset=18, functions=""):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "own": 1]>'
    onnx.save(
        onnx.parser.parse_model(f"{header} net (float[2, 4] x) => (float[2, 4] y) {{ {body} }} {functions}"), path
    )
    return path


def test_the_line_that_expands_an_onnx_files_functions(tmp_path):
    twice = '<domain: "own", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }'
    old = onnx_file(tmp_path / "old.onnx", "y = own.Twice(x)", functions=twice)
    with advises("in Python: ") as refused:
        shardwright.plan(old, ranks=2)
    exec(help_of(refused.value).split("in Python: ")[1], {"OLD": old, "NEW": tmp_path / "new.onnx"})
    shardwright.plan(tmp_path / "new.onnx", ranks=2)


def test_an_old_onnx_file_is_upgraded(tmp_path):
    file = onnx_file(tmp_path / "old.onnx", "y = Add(x, x)", opset=6)
    with advises("upgrade it with onnx.version_converter"):
        shardwright.plan(file, ranks=2)
    onnx.save(onnx.version_converter.convert_version(onnx.load(file), 18), file)
    shardwright.plan(file, ranks=2)


def normed(norm):
    return models.Scored(nn.Sequential(nn.Linear(24, 8), norm))


ROWS = {"example_inputs": models.rows()}
ALONG_DP = {**ROWS, "train": True, "mesh": "dp=2"}
SUMMED = {**ROWS, "train": True, "model": models.Scored(models.mlp(), torch.sum), "ranks": 2}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("wrong", "advice", "changes"),
    [
        ({"model": models.mlp()}, "shardwright.plan(model, (x,))", {"example_inputs": (models.rows(),)}),
        (
            {"model": LLAMA, **ROWS},
            "drop them, and give batch= and seq=",
            {"example_inputs": None, "batch": 4, "seq": 8},
        ),
        ({"model": models.mlp(), **ROWS, "seq": 8}, "drop it", {"seq": None}),
        ({"model": models.mlp().double(), **ROWS}, "convert them to float32", {"model": models.mlp().double().float()}),
        ({"model": models.mlp(), "example_inputs": torch.ones(4, 7)}, "it must run on the example inputs", ROWS),
        ({"model": models.mlp().requires_grad_(False), **ROWS, "train": True}, "plan without train", {"train": False}),
        ({**SUMMED, "accumulate": 2}, "drop accumulate", {"accumulate": None}),
        ({**SUMMED, "mesh": "dp=2"}, "take the mean", {"model": models.Scored(models.mlp(), torch.mean)}),
        ({"model": normed(nn.BatchNorm1d(8)), **ALONG_DP}, "use only the axis `tp`", {"mesh": "tp=2"}),
        ({"model": normed(nn.BatchNorm1d(8)), **ALONG_DP}, "SyncBatchNorm", {"model": normed(nn.SyncBatchNorm(8))}),
        ({"model": normed(nn.BatchNorm1d(8)), **ALONG_DP}, "eval mode", {"model": normed(nn.BatchNorm1d(8).eval())}),
    ],
)
def test_the_arguments_of_plan(wrong, advice, changes):
    with advises(advice):
        shardwright.plan(**wrong)
    shardwright.plan(**wrong | changes)


def test_a_model_that_is_not_built_in_is_traced():
    plan = partial(shardwright.plan, models.language("Gemma"), ranks=2)
    with advises("shardwright.plan(model, (x,))"):
        plan()
    with advises("export it to torch"):
        (traced := plan((models.tokens(),))).export("transformers")
    traced.export("torch")
