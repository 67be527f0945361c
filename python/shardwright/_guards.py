"""Refuses, as they are made, the changes to a parallelized model that its plan would not cover.

A weight that came later would be neither broadcast nor reduced, so it would drift apart between the ranks. A check in
the forward pass would not do: wrappers such as peft's go round the model's hooks.
"""

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ._errors import BadInputError, refusal

# Each module of a parallelized model, with that model.
_ROOTS: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
# The attribute of a weight that has left its model. PyTorch cannot swap a tensor that has a weak reference.
_REPLACED = "_shardwright_replaced"


@contextlib.contextmanager
def replacing_weights(model: nn.Module) -> Iterator[None]:
    """Marks the weights that the block replaces, so that an optimizer which still holds them is refused."""
    _mark(model, is_replaced=True)
    try:
        yield
    finally:
        _mark(model, is_replaced=False)


def _mark(model: nn.Module, is_replaced: bool) -> None:
    for weight in model.parameters():
        setattr(weight, _REPLACED, is_replaced)


def watch(model: nn.Module) -> None:
    _install()
    _ROOTS.update(dict.fromkeys(model.modules(), weakref.ref(model)))


@functools.cache
def _install() -> None:
    nn.modules.module.register_module_module_registration_hook(_check_module)
    nn.modules.module.register_module_parameter_registration_hook(_check_weight)
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if any(getattr(weight, _REPLACED, False) for group in optimizer.param_groups for weight in group["params"]):
        raise refusal(
            "the optimizer holds weights that have since been replaced, so it would train nothing",
            "make it after shardwright.parallelize and shardwright.load_pretrained",
        )


def _root(module: nn.Module | None) -> nn.Module | None:
    # A module that defines equality may have no hash.
    reference = _ROOTS.get(module) if isinstance(module, Hashable) and module is not None else None
    return None if reference is None else reference()


def _check_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel) and _root(child) is not None:
        raise refusal(
            f"{type(parent).__name__} cannot wrap a parallelized model, which reduces its own gradients",
            "use shardwright.trainer.Trainer; with accelerate, prepare the optimizer, but not the model or the loader",
        )
    root = _root(parent)
    if root is not None and child is not None:
        if not set(child.parameters()) <= set(root.parameters()):
            raise _late(root, parent, name)
        _ROOTS.update(dict.fromkeys(child.modules(), weakref.ref(root)))


def _check_weight(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
    root = _root(module)
    if root is None or weight is None:
        return
    before = module._parameters.get(name)
    # `fully_shard` puts its gathered weights in place this way, but only if the module has a `__setattr__` of its own.
    may_be_gathered = type(module).__setattr__ is not nn.Module.__setattr__
    if before is None or (isinstance(before, DTensor) and not isinstance(weight, DTensor) and not may_be_gathered):
        raise _late(root, module, name)


def _late(root: nn.Module, parent: nn.Module, name: str) -> BadInputError:
    path = next((path for path, module in root.named_modules() if module is parent), "")
    return refusal(
        f"`{f'{path}.{name}'.lstrip('.')}` adds weights to a parallelized model, and they would differ between ranks",
        "add them first, then plan the whole model with example inputs, and parallelize that",
    )
