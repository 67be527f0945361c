"""Applies a plan in PyTorch, by running the code that `Plan.export("torch")` writes."""

from __future__ import annotations

import hashlib
import linecache
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ._errors import refusal
from ._plan import Plan

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound="torch.nn.Module")

_ATTRIBUTE = "_shardwright"


@dataclass
class _Applied:
    mesh: DeviceMesh
    micro_batches: Callable[..., Iterator[tuple[torch.Tensor, ...]]]


def parallelize(model: Model, plan: Plan, device_type: str | None = None) -> Model:
    """Splits a model in place as the plan says, and returns it. Every rank must call it, before it makes an optimizer.

    It joins torchrun's process group if that is not yet done, and gives every rank the weights of rank 0. A model on
    the meta device stays there, for `to_empty` and a checkpoint to fill. The device is a GPU if the model is on one, or
    if the plan is for GPUs and there is one.

    Ranks that differ only along `tp` must be given the same inputs, and gradients are averaged along the other axes.
    `micro_batches` deals a batch out that way.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"the plan must come from shardwright.plan or Plan.load, and is {type(plan)}")
    source = plan.export("torch")
    _check_model(model, plan)
    _check_ranks(plan)
    digest = hashlib.sha256(source.encode()).hexdigest()
    code = _load(source, f"<shardwright plan {digest[:12]}>")
    mesh = code["make_mesh"](device_type or _device_type(model, plan))
    _agree(digest)
    _share_weights(model, mesh)
    _share_random_state(mesh)
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    code["parallelize"](model, mesh)
    # SequenceParallel thaws a norm's weights.
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    setattr(model, _ATTRIBUTE, _Applied(mesh, code["micro_batches"]))
    return model


def micro_batches(model: torch.nn.Module, *batch: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields this rank's share of a whole step's tensors, on its device, as a tuple for each of the plan's micro-batches.

    Run each one's backward before taking the next: gathers and reductions that the plan makes once a step wait for the
    last. Divide each loss by the number of micro-batches, which is `plan.report["training"]["accumulation"]`.
    """
    applied = _applied(model)
    return applied.micro_batches(model, applied.mesh, *batch)


def device_mesh(model: torch.nn.Module) -> DeviceMesh:
    """The mesh that `parallelize` put a model on."""
    return _applied(model).mesh


def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> torch.Tensor:
    """Clips a parallelized model's gradients by their 2-norm, and returns that as it was.

    PyTorch's own function cannot join norms from different meshes, and a weight that `tp` splits is on another mesh
    than one that it does not.
    """
    import torch

    groups: dict[object, list[torch.Tensor]] = {}
    for weight in model.parameters():
        if weight.grad is not None:
            key = (getattr(weight.grad, "device_mesh", None), getattr(weight.grad, "placements", None))
            groups.setdefault(key, []).append(weight)
    norms = [torch.nn.utils.get_total_norm([weight.grad for weight in group]) for group in groups.values()]
    whole = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    total = torch.nn.utils.get_total_norm(whole)
    for group in groups.values():
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total


def _applied(model: torch.nn.Module) -> _Applied:
    applied = getattr(model, _ATTRIBUTE, None)
    if not isinstance(applied, _Applied):
        raise refusal("the model has no plan", "call shardwright.parallelize(model, plan) first")
    return applied


def _load(source: str, name: str) -> dict[str, Any]:
    # So that a traceback can show its lines.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names: dict[str, Any] = {}
    exec(compile(source, name, "exec"), names)  # noqa: S102  The source is ours, and holds names only as literals.
    return names


def _check_model(model: torch.nn.Module, plan: Plan) -> None:
    if any(hasattr(weight, "device_mesh") for weight in model.parameters()) or hasattr(model, _ATTRIBUTE):
        raise refusal("the model is already parallelized", "apply the plan to a fresh one")
    found = {name: list(weight.shape) for name, weight in model.named_parameters()}
    planned = plan._planned.weights()
    faults = [
        f"`{name}` is {shape} in the plan, and {found.get(name, 'missing or tied')} in the model"
        for name, shape in planned.items()
        if found.get(name) != shape
    ]
    if plan._planned.is_built_in():
        faults += [f"the plan has no `{name}`" for name in found if name not in planned]
    if faults:
        more = f", and {len(faults) - 1} more weights differ" if faults[1:] else ""
        raise refusal(
            f"the plan for {plan.report['model']} does not suit this model: {faults[0]}{more}",
            "plan for this very model; if it has modules of its own, give example inputs",
        )


def _check_ranks(plan: Plan) -> None:
    import torch.distributed as dist

    ranks = math.prod(plan.mesh.values())
    launch = f"start it with `torchrun --nproc-per-node {ranks} SCRIPT`"
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        raise refusal(f"the plan is for {ranks} ranks, and this process is in no group", launch)
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if size != ranks:
        raise refusal(f"the plan is for {ranks} ranks, and the job has {size}", f"plan for {size}, or {launch}")


def _device_type(model: torch.nn.Module, plan: Plan) -> str:
    import torch

    own = {weight.device.type for weight in model.parameters()} - {"cpu", "meta"}
    return min(own, default="cuda" if torch.cuda.is_available() and not plan._planned.is_for_cpu() else "cpu")


def _agree(digest: str) -> None:
    """Ranks with different plans would wait for each other for ever."""
    import torch.distributed as dist

    digests: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(digests, digest)
    if others := [rank for rank, other in enumerate(digests) if other != digests[0]]:
        raise refusal(
            f"rank {others[0]} has another plan than rank 0",
            "plan once, and give every rank the same file with Plan.load; a time limit can end two searches differently",
        )


def _share_weights(model: torch.nn.Module, mesh: DeviceMesh) -> None:
    import torch
    import torch.distributed as dist

    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.is_meta:
                # One at a time, since the whole model need not fit on a device.
                copy = tensor.detach().to(mesh.device_type).contiguous()
                dist.broadcast(copy, src=0)
                tensor.copy_(copy)


def _share_random_state(mesh: DeviceMesh) -> None:
    """Ranks that hold copies of one activation must drop the same elements of it."""
    import torch
    import torch.distributed as dist

    if "tp" in (mesh.mesh_dim_names or ()):
        generator = torch if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type)
        state = generator.get_rng_state().to(mesh.device_type)
        dist.broadcast(state, group=mesh.get_group("tp"), group_src=0)
        generator.set_rng_state(state.cpu())
