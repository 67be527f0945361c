"""Any module can be planned, and no plan splits what would change its result."""

import warnings
from functools import partial

import pytest
import shardwright
import torch
from torch import nn
from torch.nn import functional as F

import models


class Around(nn.Module):
    def __init__(self, between=lambda x: x, after=lambda x: x):
        super().__init__()
        self.up, self.down, self.between, self.after = nn.Linear(24, 96), nn.Linear(96, 24), between, after

    def forward(self, x):
        return self.after(self.down(self.between(self.up(x))))


class Recurrent(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.lstm = nn.LSTM(24, 8, batch_first=batch_first)

    def forward(self, x):
        return self.lstm(x)[0]


def keeps_shards(between):
    try:
        shardwright.plan(Around(between), models.sequences(), mesh="tp=2", styles={"up": "colwise", "down": "rowwise"})
    except shardwright.BadInputError as error:
        assert "cannot be met" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    "between",
    [
        F.gelu,
        lambda x: 1 - x * x.sigmoid() / 2,
        lambda x: x.transpose(1, 2).contiguous().permute(0, 2, 1),
        lambda x: x.view(*x.shape[:2], -1, 8).softmax(-1).flatten(2),
        lambda x: x.cumsum(1) * torch.ones(5, 1),
        lambda x: torch.cat([x[:, 1:], x[:, :1]], dim=1),
    ],
)
def test_code_that_is_blind_to_a_width_runs_on_shards(between):
    assert keeps_shards(between)
    x = torch.randn(4, 5, 96)
    torch.testing.assert_close(torch.cat([between(shard) for shard in x.chunk(2, -1)], -1), between(x))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x / x.shape[-1],
        lambda x: x / x.size(2),
        lambda x: x / x[0].numel(),
        lambda x: x * [*x.shape][2],
        lambda x: x.softmax(-1),
        lambda x: x - x.max(-1, keepdim=True)[0],
        lambda x: x * torch.arange(96),
        lambda x: x.view(-1, 5, 12, 8).softmax(-1).flatten(2),
        lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
        lambda x: x.roll(1, -1),
        nn.LayerNorm(96),
        nn.PReLU(),
    ],
)
def test_code_that_minds_a_width_does_not(between):
    assert not keeps_shards(between)


@pytest.mark.parametrize(
    "model",
    [
        Around(lambda x: x - x.mean(0)),
        Around(lambda x: x / x.max()),
        Around(lambda x: x / x.sum()),
        Around(lambda x: x.softmax(dim=0)),
        Around(lambda x: x.flip(0)),
        Around(lambda x: x[1:]),
        Around(nn.BatchNorm1d(5)),
        Around(after=lambda y: y.flatten(1) @ y.flatten(1).T),
        Around(after=lambda y: y.square().mean().sqrt()),
        Around(lambda x: x.view(4, 5, 96)),
        Recurrent(batch_first=False),
        nn.TransformerEncoderLayer(24, 2, 32),
    ],
)
def test_a_batch_whose_samples_meet_is_not_split(model):
    with pytest.warns(UserWarning, match="no plan splits it"):
        assert shardwright.plan(model, models.sequences(), train=True, ranks=2).mesh == {"tp": 2}
    with pytest.warns(UserWarning), pytest.raises(shardwright.BadInputError, match="cannot use the mesh dp=2"):
        shardwright.plan(model, models.sequences(), train=True, mesh="dp=2")


@pytest.mark.parametrize(
    "model",
    [
        Around(after=lambda y: 2 * F.mse_loss(y, torch.zeros_like(y)) + y.abs().mean()),
        Around(after=lambda y: y.sum() / y.numel() + y.abs().sum() * (1 / len(y))),
        Around(after=lambda y: {"first": y[:, 0], "time_major": y.transpose(0, 1)}),
        Around(lambda x: x.flatten(0, 1).relu().view(-1, 5, 96)),
        Around(nn.BatchNorm1d(5).eval()),
        Around(nn.SyncBatchNorm(5)),
        Recurrent(batch_first=True),
        nn.TransformerEncoderLayer(24, 2, 32, batch_first=True),
        nn.Linear(24, 3),
    ],
)
def test_any_other_batch_is(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        plan = shardwright.plan(model, models.sequences(), train=True, batch=64, recipe="fsdp", ranks=2, accumulate=4)
    assert "count, replicas = 4, 2" in plan.export("torch") and "micro-batches of batch=16" in str(plan)
    assert plan.report["parameters"] == sum(weight.numel() for weight in model.parameters())


def test_a_traced_llama_costs_about_what_the_built_in_one_does():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 512, "max_position_embeddings": 1024}
    with torch.device("meta"):
        model = models.language(**sizes)
    options = {"cluster": "h100:1", "train": True, "accumulate": 1}
    traced = shardwright.plan(model, {"input_ids": models.tokens(8, 1024)}, **options)
    assert 1 <= traced.step_seconds / shardwright.plan(model, batch=8, seq=1024, **options).step_seconds < 1.6


def test_tracing_leaves_the_module_as_it_was():
    class Caching(Around):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    model, x = Caching(nn.Dropout()).eval(), models.rows()
    state = torch.get_rng_state()
    shardwright.plan(model, x, train=True, ranks=2)
    assert not (hasattr(model, "last") or model.training or model._forward_hooks)
    assert torch.equal(state, torch.get_rng_state())


def test_what_cannot_be_traced_says_why():
    with pytest.raises(shardwright.BadInputError, match="(?s)cannot trace Around.*must not depend on their elements"):
        shardwright.plan(Around(lambda x: x if x.sum() > 0 else -x), models.rows())
    with pytest.raises(shardwright.BadInputError, match="cannot trace Around"):
        shardwright.plan(Around(), torch.ones(4, 7))
    with pytest.raises(shardwright.BadInputError, match="weights of torch.float64"):
        shardwright.plan(Around().double(), models.rows().double())


@pytest.mark.parametrize(
    "score",
    [
        torch.sum,
        lambda y: y.square().sum() / 2,
        lambda y: F.mse_loss(y, torch.zeros_like(y), reduction="sum"),
        lambda y: y.mean() + y.sum(),
        lambda y: y.mean() * len(y),
    ],
)
def test_a_loss_that_grows_with_the_batch_keeps_it_whole(score):
    plan = partial(shardwright.plan, Around(after=score), models.sequences(), train=True)
    warns = partial(pytest.warns, UserWarning, match="the loss in the root module is a sum over the batch")
    with warns():
        whole = plan(ranks=2)
    assert (whole.mesh, whole.report["training"]["accumulation"]) == ({"tp": 2}, 1)
    with warns(), pytest.raises(shardwright.BadInputError, match="(?s)cannot use the mesh dp=2.*take the mean"):
        plan(mesh="dp=2")
    with warns(), pytest.raises(shardwright.BadInputError, match="micro-batches would change it"):
        plan(ranks=2, accumulate=2)
