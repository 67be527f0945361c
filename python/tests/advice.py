"""Refusals that take a job. Each `help:` is followed once, and works. `ranks.py` runs these on every rank."""

import copy
from functools import partial

import shardwright
import torch
import torch.distributed as dist
import transformers
from cases import TIED
from checkpoints import on_meta, published
from compare import advises, assert_same_step, assert_same_weights, pair
from torch.nn import functional as F

import models


def help_on_parallelize_works():
    torch.manual_seed(0)
    reference, batch = TIED(), models.padded(4, 9, seed=0)
    plan = partial(shardwright.plan, batch=4, seq=12, train=True)
    right = plan(reference, ranks=2)
    if dist.get_rank() == 0:
        right.save("shared-plan.json")
    dist.barrier()
    for wrong, advice, followed in [
        (plan(reference, ranks=4), "plan for 2", right),
        (plan(TIED(num_hidden_layers=1)), "plan for this very model", right),
        (
            plan(reference, recipe=["tp", "fsdp"][dist.get_rank()]),
            "Plan.load",
            shardwright.Plan.load("shared-plan.json"),
        ),
    ]:
        model = copy.deepcopy(reference)
        with advises(advice):
            shardwright.parallelize(model, wrong)
        assert_same_step(shardwright.parallelize(model, followed), reference, batch)

    model = copy.deepcopy(reference)
    with advises("call shardwright.parallelize(model, plan) first"):
        shardwright.forward_backward(model, batch)
    shardwright.parallelize(model, plan(reference, train=False))
    with advises("plan with train=True"):
        shardwright.forward_backward(model, batch)
    with advises("apply the plan to a fresh one"):
        shardwright.parallelize(model, right)
    assert_same_step(shardwright.parallelize(copy.deepcopy(reference), right), reference, batch)


def help_on_batches_works():
    model, reference = pair(TIED, mesh="dp=2")
    batch = models.padded(4, 9, seed=0)
    for wrong, advice in [
        ({"input_ids": batch["input_ids"]}, "put `labels` in the batch"),
        (models.padded(4, 9, seed=dist.get_rank()), "give every rank the step's whole batch"),
        ({**batch, "num_items_in_batch": 7}, "drop it"),
        ({**batch, "labels": batch["labels"].T}, "give tensors whose first dim counts the samples"),
    ]:
        with advises(advice):
            shardwright.forward_backward(model, wrong)
        assert_same_step(model, reference, batch)


def help_on_losses_works():
    torch.manual_seed(0)
    batch = models.rows(6), torch.tensor([0, -100, -100, 1, 2, 5])

    def joined(y, targets):
        return F.cross_entropy(y, targets) + y.square().mean()

    def under(mesh, score):
        return pair(partial(models.Scored, models.mlp(), score), batch, mesh=mesh)

    for advice, followed in [
        ("take one mean", ("dp=2", F.cross_entropy)),
        ("plan with accumulate=1, on a mesh of `tp` alone", ("tp=2", joined)),
    ]:
        with advises(advice):
            shardwright.forward_backward(under("dp=2", joined)[0], batch)
        assert_same_step(*under(*followed), batch)


def help_on_loading_works():
    untied = partial(TIED, tie_word_embeddings=False)
    reference = published(untied, "advised")
    with advises("make the model with tie_word_embeddings=False"):
        shardwright.load_pretrained(on_meta(TIED, recipe="tp"), "advised")
    model = on_meta(untied, recipe="tp")
    with advises("fill it with shardwright.load_pretrained first"):
        shardwright.save_pretrained(model, "advised-again")
    shardwright.load_pretrained(model, "advised")
    with advises("call shardwright.save_pretrained(model, folder) on every rank"):
        model.save_pretrained("advised-again")
    shardwright.save_pretrained(model, "advised-again")
    assert_same_weights(type(reference).from_pretrained("advised-again"), reference)


def help_on_the_trainer_works():
    from shardwright.trainer import Trainer

    batch = models.padded(4, 9, seed=1)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(4)]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}

    def train(**arguments):
        args = transformers.TrainingArguments("advised-trainer", max_steps=1, **quiet, **arguments)
        Trainer(pair(TIED, mesh="dp=2")[0], args, train_dataset=rows).train()

    for wrong, advice, followed in [
        ({"optim": "adafactor"}, 'use optim="adamw_torch"', {"optim": "adamw_torch"}),
        ({"auto_find_batch_size": True}, "drop it", {}),
    ]:
        with advises(advice):
            train(**wrong)
        train(**followed)


ON_TWO = [
    help_on_parallelize_works,
    help_on_batches_works,
    help_on_losses_works,
    help_on_loading_works,
    help_on_the_trainer_works,
]
