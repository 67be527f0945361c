"""What each rank runs under torchrun: `ranks.py [NAME...]`. It writes each case's fault, if any, to $RESULTS."""

import gc
import json
import os
import re
import runpy
import sys
import time
import traceback
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import advice
import architectures
import checkpoints
import families
import loops
import pytest
import shardwright
import torch
import torch.distributed as dist
import trainers
from cases import CASES, SEQUENCE, TIED
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import models

STEPS = 3
FOLDER = Path()


def counted(mode):
    kinds = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
    counts = Counter()
    for op, count in mode.get_comm_counts().items():
        counts[next((kind for word, kind in kinds.items() if word in str(op).replace("_", "")), str(op))] += count
    return counts


def listed(plan):
    """The collectives of a whole step, from the report's table."""
    counts = Counter()
    for words in map(str.split, str(plan).splitlines()):
        if words[1:2] == ["x"] and words[2].replace("-", "_") in plan.collectives:
            counts[words[2].replace("-", "_")] += int(words[0])
    if plan.report.get("training", {}).get("accumulation", 1) == 1:
        assert counts == +Counter(plan.collectives)
    return counts


def output(model, x):
    y = model(x)
    return getattr(y, "logits", y).float()


def loss(model, x):
    y = output(model, x)
    if x.is_floating_point():
        return (y - 1).square().mean()
    return torch.nn.functional.cross_entropy(y[:, :-1].flatten(0, 1), x[:, 1:].flatten())


def optimizer(model):
    # Unlike Adam, SGD shows a gradient of the wrong scale. `foreach` is what a GPU would take.
    return torch.optim.SGD(model.parameters(), lr=0.02, foreach=True)


def unsharded(case, batches):
    """The outputs before and after training, and each step's loss and gradient norm."""
    torch.manual_seed(0)
    model, steps = case.model().train(), []
    before, update = output(model, batches[0]).detach(), optimizer(model)
    for batch in batches if case.options.get("train") else []:
        (value := loss(model, batch)).backward()
        steps.append([value.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        update.step()
        update.zero_grad()
    return before, steps, output(model, batches[0]).detach()


def reference(case, batches, known={}):  # noqa: B006
    key = (case.model, case.batch, bool(case.options.get("train")))
    if key not in known:
        shared = [unsharded(case, batches) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(shared)
        known[key] = shared[0]
    return known[key]


def check(case):
    torch.manual_seed(1)
    batches = [case.batch() for _ in range(STEPS)]
    before, steps, after = reference(case, batches)
    close = {"atol": case.tolerance, "rtol": case.tolerance}

    # Only rank 0 has the right weights.
    torch.manual_seed(dist.get_rank())
    model = case.model().train()
    names = [name for name, _ in model.named_parameters()]
    sizes = {"example_inputs": batches[0]} if case.traced else {"batch": len(batches[0]), "seq": batches[0].shape[1]}
    plan = shardwright.plan(model, **sizes, **case.options)
    code = plan.export("torch")
    assert all(text in code for text in case.code) and not any(text in code for text in case.absent), code
    assert shardwright.parallelize(model, plan) is model
    assert [name for name, _ in model.named_parameters()] == names, "a weight was untied or renamed"
    stored = torch.tensor(sum(getattr(weight, "_local_tensor", weight).nbytes for weight in model.parameters()))
    dist.all_reduce(stored, dist.ReduceOp.MAX)
    # At stages 1 and 2 the plan counts the gathered weights, and `parameters` gives the shards.
    if "stage 1" not in code and "stage 2" not in code:
        assert stored == plan.report["parameter_bytes"], f"{stored}\n{plan}\n{code}"

    def compare(expected):
        for x, wanted in shardwright.micro_batches(model, batches[0], expected):
            with torch.no_grad():
                assert_close(output(model, x), wanted, **close)

    with nullcontext() if steps else CommDebugMode() as mode:
        compare(before)
    if not steps:
        assert counted(mode) == listed(plan), f"{counted(mode)}\n{plan}\n{code}"
        return
    update, count = optimizer(model), plan.report["training"]["accumulation"]
    for batch, expected in zip(batches, steps, strict=True):
        total = torch.zeros(())
        with CommDebugMode() if case.counts and batch is batches[0] else nullcontext() as mode:
            for (x,) in shardwright.micro_batches(model, batch):
                (value := loss(model, x) / count).backward()
                total += value.detach()
        assert mode is None or counted(mode) == listed(plan), f"{counted(mode)}\n{plan}\n{code}"
        norm = shardwright.clip_grad_norm_(model, 1.0)
        update.step()
        update.zero_grad()
        dist.all_reduce(total)
        assert_close([total.item() / dist.get_world_size(), norm.item()], expected, **close)
    compare(after)


def generates_as_one_rank():
    torch.manual_seed(0)
    model, prompt = TIED().eval(), models.tokens(2, 5)
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    shardwright.parallelize(model, shardwright.plan(model, recipe="tp", batch=2, seq=5, max_new_tokens=6))
    assert torch.equal(model.generate(prompt, max_new_tokens=6, do_sample=False), expected)


def a_meta_model_is_filled_from_a_checkpoint():
    from torch.distributed import checkpoint

    torch.manual_seed(0)
    whole, x = models.Net(), models.images()
    checkpoint.save(whole.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    with torch.device("meta"):
        model = models.Net()
    plan = shardwright.plan(model, x, train=True, mesh="tp=2", param_memory=35_000)
    shardwright.parallelize(model, plan).to_empty(device="cpu")
    checkpoint.load(model.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    assert_close(model(x), whole(x))
    update = torch.optim.AdamW(model.parameters(), foreach=True)
    loss(model, x).backward()
    update.step()
    assert loss(model, x) < loss(whole, x)


def frozen_weights_stay_frozen():
    model, x = TIED(), models.tokens()
    model.model.layers[0].requires_grad_(False)
    shardwright.parallelize(model, shardwright.plan(model, train=True, seq=12, recipe="tp", styles=SEQUENCE))
    loss(model, x).backward()
    assert all((weight.grad is None) == ("layers.0" in name) for name, weight in model.named_parameters())
    # Nothing would reduce the gradients of a plan for inference.
    model = TIED()
    shardwright.parallelize(model, shardwright.plan(model, recipe="ddp", batch=2))
    assert not loss(model, x).requires_grad


def copies_of_an_activation_drop_the_same_elements():
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), *models.mlp())
    shardwright.parallelize(model, shardwright.plan(model, models.rows(), mesh="tp=2", train=True))
    outputs = [None, None]
    dist.all_gather_object(outputs, model(torch.ones(4, 24)).tolist())
    assert outputs[0] == outputs[1]


def mistakes_are_refused_on_every_rank():
    model = TIED()
    with pytest.raises(shardwright.BadInputError, match="rank 1 has another plan than rank 0"):
        shardwright.parallelize(model, shardwright.plan(model, batch=2, recipe=["tp", "fsdp"][dist.get_rank()]))
    with pytest.raises(shardwright.BadInputError, match="the plan is for 4 ranks, and the job has 2"):
        shardwright.parallelize(model, shardwright.plan(model, ranks=4))
    plan = shardwright.plan(model, recipe="fsdp", batch=2)
    shardwright.parallelize(model, plan)
    with pytest.raises(shardwright.BadInputError, match="already parallelized"):
        shardwright.parallelize(model, plan)
    with pytest.raises(ValueError, match="a multiple of 2"):
        next(shardwright.micro_batches(model, models.tokens(3)))


def pytorch_runs_the_exported_module():
    exported = runpy.run_path(str(FOLDER / "exported.py"))
    torch.manual_seed(0)
    model, x = TIED(), models.tokens()
    expected = output(model, x)
    mesh = exported["make_mesh"]()
    exported["parallelize"](model, mesh)
    assert model.model.layers[0].mlp.up_proj.weight.to_local().shape == (24, 64)
    for part, wanted in exported["micro_batches"](model, mesh, x, expected):
        assert_close(output(model, part), wanted)


def transformers_runs_the_exported_plan():
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    x, expected = models.tokens(1), json.loads((FOLDER / "report.json").read_text())
    dist.broadcast(x, 0)
    config = DistributedConfig(tp_size=2, tp_plan=json.loads((FOLDER / "tp_plan.json").read_text()))
    model = AutoModelForCausalLM.from_pretrained(FOLDER / "model", distributed_config=config)
    with torch.no_grad(), CommDebugMode() as mode:
        found = output(model, x)
    assert_close(found, output(AutoModelForCausalLM.from_pretrained(FOLDER / "model"), x))
    assert counted(mode) == +Counter(expected["collectives"])
    for name, weight in model.named_parameters():
        (placement,) = getattr(weight, "placements", [None])
        lies = f"S{placement.dim % weight.ndim}" if placement is not None and placement.is_shard() else "R"
        assert [lies] == expected["placements"][name], name


def the_readme_trains():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(compile(example, "README.md", "exec"), names := {})
    weights = list(names["model"].parameters())
    assert sum(weight.to_local().numel() for weight in weights) < 0.7 * sum(weight.numel() for weight in weights)
    assert all(names["optimizer"].state[weight]["step"] == 1 for weight in weights)


OTHERS = {
    2: [
        generates_as_one_rank,
        a_meta_model_is_filled_from_a_checkpoint,
        frozen_weights_stay_frozen,
        copies_of_an_activation_drop_the_same_elements,
        mistakes_are_refused_on_every_rank,
        transformers_runs_the_exported_plan,
        the_readme_trains,
        *loops.ON_TWO,
        *trainers.ON_TWO,
        *checkpoints.ON_TWO,
        *advice.ON_TWO,
    ],
    3: [],
    4: [pytorch_runs_the_exported_module, *loops.ON_FOUR, *checkpoints.ON_FOUR],
}


def work(ranks):
    checks = {name: lambda case=case: check(case) for name, case in CASES[ranks].items()}
    if ranks == 2:
        for turn, one in enumerate(architectures.ALL):
            # One in five makes every way to train come up once.
            checks[one.name if turn % 5 == 0 else f"{one.name}_before_a_release"] = partial(architectures.check, one)
            checks[f"{one.name}_swept_before_a_release"] = partial(architectures.sweep, one)
        checks |= families.WORK
    return checks | {function.__name__: function for function in OTHERS[ranks]}


if __name__ == "__main__":
    from datetime import timedelta

    # Or each collection walks all that the imports made.
    gc.freeze()
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    for name, function in work(dist.get_world_size()).items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        start = time.monotonic()
        try:
            function()
            fault = ""
        except Exception:
            fault = traceback.format_exc()
        Path(os.environ["RESULTS"], f"{name}.{dist.get_rank()}").write_text(fault)
        if dist.get_rank() == 0:
            print(f"{name}: {'FAILED' if fault else 'ok'} in {time.monotonic() - start:.1f} s", flush=True)
    dist.destroy_process_group()
