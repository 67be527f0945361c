"""Keeps transformers' own code right on a parallelized model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from ._errors import refusal
from ._weights import is_of_transformers, own_class


def mend(model: nn.Module) -> None:
    for module in filter(is_of_transformers, model.modules()):
        # `fully_shard` renames the class, and `Trainer` goes by the name to tell whether to shift the labels.
        vars(module)["_get_name"] = functools.partial(str, own_class(module).__name__)
    if is_of_transformers(model):
        vars(model)["save_pretrained"] = functools.partial(_save_unless_sharded, model)


def _save_unless_sharded(model: Any, *arguments: Any, **options: Any) -> Any:
    is_sharded = any(isinstance(weight, DTensor) for weight in model.parameters())
    if is_sharded and options.get("state_dict") is None:
        raise refusal(
            "this rank holds only its shards of the model",
            "call shardwright.save_pretrained(model, folder) on every rank",
        )
    return type(model).save_pretrained(model, *arguments, **options)


def cached_configs(model: nn.Module) -> list[Any]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return list({id(config): config for config in configs if getattr(config, "use_cache", False)}.values())


@contextlib.contextmanager
def caching_again(configs: list[Any]) -> Iterator[None]:
    """Recompute turns the KV cache off, which a saved model should not inherit."""
    turned_off = [config for config in configs if not config.use_cache]
    for config in turned_off:
        config.use_cache = True
    try:
        yield
    finally:
        for config in turned_off:
            config.use_cache = False
