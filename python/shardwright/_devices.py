"""The processes and devices that a plan is for by default, and the device that a model goes to."""

from __future__ import annotations

import ctypes.util
import importlib.util
import os
import sys
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ._errors import refusal

if TYPE_CHECKING:
    import torch


@dataclass
class LocalGpus:
    name: str
    count: int
    total_bytes: int


def processes() -> int | None:
    """The size of the job, if this process is part of one."""
    if _backends() is not None:
        return int(sys.modules["torch.distributed"].get_world_size())
    return _number("WORLD_SIZE")


def local_gpus() -> LocalGpus | None:
    """The GPUs that this host's ranks would run on, if any."""
    # Importing PyTorch takes seconds, which is worth it only where there is a driver.
    if "torch" not in sys.modules and not (importlib.util.find_spec("torch") and ctypes.util.find_library("cuda")):
        return None
    import torch

    if not torch.cuda.is_available() or _is_gloo():
        return None
    count = torch.cuda.device_count()
    ranks = _number("LOCAL_WORLD_SIZE") or count
    if ranks > count:
        warnings.warn(f"this host has {ranks} processes and GPUs for {count}, so the plan is for CPUs", stacklevel=3)
        return None
    first = torch.cuda.get_device_properties(0)
    return LocalGpus(first.name, ranks, first.total_memory)


def device_type_for(model: torch.nn.Module, is_planned_for_cpu: bool, asked: str | None) -> str:
    import torch

    backends = _backends()
    serves_cpu = backends is None or "cpu" in backends
    if asked == "cpu" and not serves_cpu:
        raise refusal("the process group has no back end for the CPU", 'make it with "gloo", or drop device_type')
    if asked is not None:
        return asked
    if own := {weight.device.type for weight in model.parameters()} - {"cpu", "meta"}:
        return str(min(own))
    wants_gpu = not serves_cpu or not (is_planned_for_cpu or _is_gloo())
    return "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"


def _backends() -> dict[str, str] | None:
    """The default process group's back end for each type of device, once there is such a group."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def _is_gloo() -> bool:
    return set((_backends() or {}).values()) == {"gloo"}


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else None
