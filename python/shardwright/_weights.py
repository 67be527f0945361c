"""Gives the tensors of a parallelized model their memory and their values, one at a time."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from ._applied import from_all_ranks, from_first_rank
from ._errors import refusal
from ._guards import replacing_weights


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Each weight and buffer, under each of its names."""
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, which share the tensor's memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def share_of(whole: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The elements of `whole` that this rank holds of `target`. It makes no collective."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None).to_local()
    return whole.to(target.device, target.dtype)


@contextlib.contextmanager
def from_rank_0(model: nn.Module, device: str) -> Iterator[None]:
    """Around the splitting of a model, gives every rank the values that rank 0 has."""
    own = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    empty = from_all_ranks({name for name, tensor in own.items() if tensor.is_meta})
    if all(names == empty[0] for names in empty):
        targets = tensors(model)
        for name, whole in _broadcast({name: own.pop(name) for name in list(own) if name not in empty[0]}, device):
            if targets[name].device.type == whole.device.type and targets[name].device != whole.device:
                # As after `model.cuda()`, which puts every rank's copy on the first GPU.
                targets[name].data = whole
            else:
                targets[name].detach().copy_(whole)
        # Or no weight could be freed as it is split.
        del targets
        yield
        return
    if empty[0]:
        raise refusal(
            f"`{min(empty[0])}` is on the meta device on rank 0, but other ranks have values that rank 0 lacks",
            "load the model on rank 0; or on no rank, and call shardwright.load_pretrained after parallelize",
        )
    if dist.get_rank() != 0:
        own.clear()
    yield
    if empty[dist.get_rank()]:
        allocate(model, device)
    targets = tensors(model)
    for name, whole in _broadcast(own, device):
        if isinstance(targets[name], nn.Parameter):
            local(targets[name]).copy_(share_of(whole, targets[name]))
        else:
            targets[name].data = whole


def _broadcast(own: dict[str, torch.Tensor], device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Empties `own`, and yields rank 0's tensors one at a time, since all need not fit on a device."""
    for name, shape, dtype in from_first_rank([(name, one.shape, one.dtype) for name, one in own.items()]):
        mine = own.pop(name, None)
        if mine is not None and dist.get_rank() == 0:
            whole = mine.to(device).contiguous()
        else:
            whole = torch.empty(shape, dtype=dtype, device=device)
        dist.broadcast(whole, src=0)
        yield name, whole


def allocate(model: nn.Module, device: Any, recurse: bool = True) -> None:
    """As `to_empty`, but tied weights stay tied."""
    first_names: dict[torch.Tensor, str] = {}
    weights = model.named_parameters(remove_duplicate=False)
    sources = {name: first_names.setdefault(weight, name) for name, weight in weights}
    del first_names
    nn.Module.to_empty(model, device=device, recurse=recurse)
    for name, source in sources.items():
        if name != source:
            _assign(model, name, model.get_parameter(source))


def mend_to_empty(model: nn.Module) -> None:
    """PyTorch's `to_empty` leaves garbage in the buffers that no checkpoint has, such as rotary frequencies."""
    model.to_empty = functools.partial(_to_empty, model)


def _to_empty(model: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
    values = unsaved_buffers(model)
    with replacing_weights(model):
        allocate(model, device, recurse)
    for name, value in values.items():
        buffer = model.get_buffer(name)
        if not value.is_meta:
            _assign(model, name, value.to(device))
        elif buffer.is_floating_point():
            # So that it shows, if the caller does not set it.
            buffer.fill_(torch.nan)
    return model


def unsaved_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that a checkpoint lacks. Those whose values cannot be known are on the meta device."""
    saved = model.state_dict().keys()
    values = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in saved}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        unknown = [name for name, buffer in values.items() if buffer.is_meta and name.startswith(prefix)]
        if unknown and is_of_transformers(module):
            made = dict(skeleton(module).named_buffers(path, remove_duplicate=False))
            values.update({name: made[name] for name in unknown if name in made})
    return values


def is_of_transformers(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def own_class(model: nn.Module) -> Any:
    """The class that it had before `fully_shard`."""
    return next(one for one in type(model).__mro__ if not issubclass(one, FSDPModule))


def skeleton(model: Any) -> Any:
    """A transformers model made anew from its config, with real buffers and with its weights on the meta device."""

    def emptied(_module: nn.Module, _name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(emptied)
    with hook, torch.device("cpu"), torch.random.fork_rng(devices=[]):
        return own_class(model)(copy.deepcopy(model.config))


def _assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)
