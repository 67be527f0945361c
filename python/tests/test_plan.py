"""`shardwright.plan` beside the command."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import shardwright
import torch
import transformers
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import models

ROOT = Path(__file__).parents[2]
LLAMA = ROOT / "models/tests/fixtures/llama3"
SLOW = {"model": "llama-3.1-405b", "cluster": "h100:4096", "train": True, "batch": 2048, "seq": 8192}
# Four axes that may do anything take the search many seconds.
SLOW |= {"mesh": "a=8,b=8,c=8,d=8", "target": "native"}


def figures(plan):
    return {key: value for key, value in plan.report.items() if key != "model"}


def test_the_plan_is_the_commands(command, tmp_path):
    hints = {"styles": {"...o_proj": "rowwise"}, "marks": {"lm_head.weight": (None, None)}}
    plan = shardwright.plan(LLAMA, cluster="h100:6", mesh={"dp": 2, "tp": 3}, train=True, batch=4, seq=8, **hints)
    flags = "--cluster=h100:6 --mesh=dp=2,tp=3 --train --batch=4 --seq=8 --target=torch"
    flags += " --style=...o_proj=rowwise --mark=lm_head.weight=(None,None)"
    theirs = json.loads(command("plan", LLAMA, *flags.split(), "--json"))
    assert {**plan.report, "hints": None} == {**theirs, "hints": None}
    assert (plan.mesh, plan.placements["model.layers.1.self_attn.o_proj.weight"][1]) == ({"dp": 2, "tp": 3}, "S1")
    plan.save(tmp_path / "plan.json")
    assert command("plan", LLAMA, "--plan", tmp_path / "plan.json") == f"{plan}\n"
    assert command("explain", tmp_path / "plan.json") == f"{plan.explain()}\n"


def test_a_path_a_config_and_a_model_give_one_plan():
    config = transformers.AutoConfig.from_pretrained(LLAMA)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    ways = [LLAMA, str(LLAMA), config, empty, transformers.AutoModelForCausalLM.from_pretrained(LLAMA)]
    first, *others = (figures(shardwright.plan(model, ranks=3, dtype=torch.float32, seq=8)) for model in ways)
    assert first["target"]["name"] == "torch" and all(other == first for other in others)


def test_weights_are_priced_in_the_type_that_pytorch_holds_them_in():
    plan = shardwright.plan(LLAMA, ranks=1)
    assert plan.report["parameter_bytes"] == 4 * plan.report["parameters"]
    plan = shardwright.plan(transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.bfloat16), ranks=1)
    assert plan.report["parameter_bytes"] == 2 * plan.report["parameters"]


def test_pytorchs_own_styles_are_hints():
    styles = {"...up_proj": ColwiseParallel(), "...down_proj": RowwiseParallel(output_layouts=Replicate())}
    placements = shardwright.plan(models.language(), mesh="tp=2", styles=styles).placements
    assert [placements[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("up", "down")] == [["S0"], ["S1"]]


def test_a_plan_with_no_model_file_is_saved_whole(command, tmp_path):
    for plan in (
        shardwright.plan(models.language(), ranks=2),
        shardwright.plan(models.Net(), models.images(), ranks=2, train=True),
    ):
        plan.save(path := tmp_path / "plan.json")
        assert shardwright.Plan.load(path).report == plan.report == pickle.loads(pickle.dumps(plan)).report
        assert command("export", path, "--to", "torch") == plan.export("torch")
        plan.save_html(tmp_path / "page.html")
        assert plan.report["model"] in (tmp_path / "page.html").read_text()


def test_an_onnx_file_is_planned_natively():
    plan = shardwright.plan(ROOT / "models/onnx/tests/fixtures/bert.onnx", ranks=2)
    assert "target" not in plan.report
    with pytest.raises(shardwright.BadInputError, match="its PyTorch modules are not known"):
        plan.export("torch")


@pytest.mark.parametrize(
    ("options", "error", "status"),
    [
        ({"cluster": "h100:1", "memory": "1KiB"}, shardwright.NoFitError, 1),
        ({"cluster": "h1000:8"}, shardwright.BadInputError, 2),
        ({"zero": 3}, ValueError, 2),
        ({"batch": 0}, ValueError, 2),
        ({"mesh": "dp"}, ValueError, 2),
        ({"cluster": "h100:2", "mesh": "dp=2", "recipe": "tp"}, ValueError, 2),
    ],
)
def test_errors_have_the_commands_text(command, options, error, status):
    with pytest.raises(error) as raised:
        shardwright.plan(LLAMA, **options)
    printed = command("plan", LLAMA, "--target=torch", *(f"--{k}={v}" for k, v in options.items()), status=status)
    assert printed.split("\n\n")[0].strip() == f"error: {raised.value}"


def test_mistakes_name_a_way_out(tmp_path):
    model, refused = models.language(), shardwright.BadInputError
    plan = shardwright.plan(model, ranks=2)
    with pytest.raises(refused, match=r"did you mean `model.layers.\*.mlp.up_proj`"):
        shardwright.plan(model, styles={"...up_prj": "colwise"})
    with pytest.raises(refused, match="give example inputs"):
        shardwright.plan(models.Net())
    with pytest.raises(refused, match="(?s)gemma.*example inputs"):
        shardwright.plan(models.language("Gemma"))
    with pytest.raises(TypeError, match="must be a name"):
        shardwright.plan(3)
    with pytest.raises(refused, match="torchrun --nproc-per-node 2"):
        shardwright.parallelize(model, plan)
    with pytest.raises(refused, match=r"`lm_head.weight` is \[120, 64\] in the plan, and missing or tied"):
        shardwright.parallelize(models.language(tie_word_embeddings=True), plan)
    with pytest.raises(refused, match="the plan has no `model.layers.2"):
        shardwright.parallelize(models.language(num_hidden_layers=3), plan)
    with pytest.raises(shardwright.ShardwrightError, match="cannot write"):
        plan.save(tmp_path / "no/such/folder.json")


def test_a_notebook_shows_the_report_as_text():
    config = models.language().config
    config.name_or_path = "<script>"
    page = shardwright.plan(config, ranks=2)._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "per rank" in page


def test_ctrl_c_ends_a_search_while_other_threads_run():
    # The timer is a Python thread, so it can fire only if the GIL is free.
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        shardwright.plan(**SLOW)
    assert time.monotonic() - start < 2
    while time.monotonic() - start < 60:
        used = time.process_time()
        time.sleep(0.3)
        if time.process_time() - used < 0.03:
            return
    pytest.fail("the search went on")


def test_ctrl_c_ends_the_command():
    flags = [SLOW["model"], "--train", "--cluster=h100:4096", "--batch=2048", f"--mesh={SLOW['mesh']}"]
    with subprocess.Popen([sys.executable, "-m", "shardwright", "plan", *flags]) as process:
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=5) == -signal.SIGINT
