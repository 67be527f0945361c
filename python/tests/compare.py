"""A parallelized model beside a plain one."""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import shardwright
import torch
from torch.testing import assert_close

SLOW_DEVICES = Path(__file__).with_name("slow-devices.toml")
Refused = partial(pytest.raises, shardwright.BadInputError)


def advises(advice):
    return Refused(match=f"(?s)help: .*{re.escape(advice)}")


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def pair(build, example=None, **options):
    """A model under a plan for training, and a plain copy."""
    torch.manual_seed(0)
    reference = build()
    sizes = {"batch": 4, "seq": 12} if example is None else {"example_inputs": example}
    plan = shardwright.plan(reference, **{"train": True, "accumulate": 1, **sizes, **options})
    return shardwright.parallelize(copy.deepcopy(reference), plan), reference


def assert_same_gradients(model, reference, tolerance=2e-5):
    for (name, expected), found in zip(reference.named_parameters(), model.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None), name
        if found.grad is not None:
            close = {"atol": tolerance, "rtol": 10 * tolerance, "msg": lambda text, name=name: f"{name}: {text}"}
            assert_close(whole(found.grad), expected.grad, **close)


def assert_same_step(model, reference, batch, tolerance=2e-5, accumulates=False):
    if not accumulates:
        model.zero_grad()
        reference.zero_grad()
    expected = reference(**batch).loss if isinstance(batch, dict) else reference(*batch)
    expected.backward()
    assert_close(shardwright.forward_backward(model, batch), expected.detach(), atol=tolerance, rtol=tolerance)
    assert_same_gradients(model, reference, tolerance)


def assert_same_weights(model, reference, tolerance=0):
    found, expected = ({**dict(one.named_parameters()), **dict(one.named_buffers())} for one in (model, reference))
    assert_close({name: whole(tensor) for name, tensor in found.items()}, expected, atol=tolerance, rtol=tolerance)
