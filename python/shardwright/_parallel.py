"""Applies a plan in PyTorch, by running the code that `Plan.export("torch")` writes."""

from __future__ import annotations

import hashlib
import linecache
import math
from typing import TYPE_CHECKING, Any, TypeVar

from ._applied import ATTRIBUTE, Applied, applied_to, from_all_ranks, from_first_rank
from ._devices import device_type_for, processes
from ._errors import refusal
from ._plan import Plan
from ._versions import require

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound="torch.nn.Module")


def parallelize(model: Model, plan: Plan, device_type: str | None = None) -> Model:
    """Splits a model in place as the plan says, and returns it. Every rank must call it, before it makes an optimizer.

    It joins torchrun's process group if that is not yet done, and gives every rank the weights of rank 0, so the other
    ranks' models may be on the meta device. If rank 0's is there too, it stays there for `load_pretrained` to fill.

    The device is the GPU of `LOCAL_RANK` if the model is on a GPU, if the group is NCCL's, or if the plan is for GPUs
    and the host has one.

    Ranks that differ only along `tp` must be given the same inputs, and gradients are averaged along the other axes.
    `forward_backward` and `micro_batches` deal a batch out that way.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"the plan must come from shardwright.plan or Plan.load, and is {type(plan)}")
    require("torch", "parallelize")
    from . import _guards, _transformers, _weights

    source = plan.export("torch")
    _check_model(model, plan)
    _check_ranks(plan)
    digest = hashlib.sha256(source.encode()).hexdigest()
    code = _load(source, f"<shardwright plan {digest[:12]}>")
    mesh = code["make_mesh"](device_type_for(model, plan._planned.is_for_cpu(), device_type))
    _agree(digest)
    _share_random_state(mesh)
    _share_modes(model)
    cached_configs = _transformers.cached_configs(model)
    with _guards.replacing_weights(model), _weights.from_rank_0(model, mesh.device_type):
        code["parallelize"](model, mesh)
    _weights.mend_to_empty(model)
    _transformers.mend(model)
    _guards.watch(model)
    accumulation = plan.report.get("training", {}).get("accumulation")
    setattr(model, ATTRIBUTE, Applied(mesh, code["micro_batches"], accumulation, cached_configs))
    return model


def device_mesh(model: torch.nn.Module) -> DeviceMesh:
    """The mesh that `parallelize` put a model on."""
    return applied_to(model).mesh


def _load(source: str, name: str) -> dict[str, Any]:
    # So that a traceback can show its lines.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names: dict[str, Any] = {}
    exec(compile(source, name, "exec"), names)  # noqa: S102  The source is ours, and holds names only as literals.
    return names


def _check_model(model: torch.nn.Module, plan: Plan) -> None:
    if any(hasattr(weight, "device_mesh") for weight in model.parameters()) or hasattr(model, ATTRIBUTE):
        raise refusal("the model is already parallelized", "apply the plan to a fresh one")
    planned = plan._planned.weights()
    # A built-in model's names are its own, whatever peft has wrapped it in. A router's bias is a buffer in PyTorch.
    prefix = "base_model.model." if plan._planned.is_built_in() else ""
    found = {name.removeprefix(prefix): list(weight.shape) for name, weight in model.named_parameters()}
    buffers = {name.removeprefix(prefix): list(buffer.shape) for name, buffer in model.named_buffers()}
    found |= {name: shape for name, shape in buffers.items() if name in planned}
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
    ranks = math.prod(plan.mesh.values())
    launch = f"start it with `torchrun --nproc-per-node {ranks} SCRIPT`"
    size = processes()
    if size is None:
        raise refusal(f"the plan is for {ranks} ranks, and this process is in no group", launch)
    if size != ranks:
        raise refusal(f"the plan is for {ranks} ranks, and the job has {size}", f"plan for {size}, or {launch}")


def _agree(digest: str) -> None:
    """Ranks with different plans would wait for each other for ever."""
    digests = from_all_ranks(digest)
    if others := [rank for rank, other in enumerate(digests) if other != digests[0]]:
        raise refusal(
            f"rank {others[0]} has another plan than rank 0",
            "plan once, and give every rank the same file with Plan.load; a time limit can end two searches differently",
        )


def _share_modes(model: torch.nn.Module) -> None:
    """`from_pretrained` on rank 0 turns dropout off and reads how to generate, which `from_config` elsewhere does not."""
    modes = {name: module.training for name, module in model.named_modules()}
    modes, generation = from_first_rank((modes, vars(model).get("generation_config")))
    for name, module in model.named_modules():
        module.training = modes.get(name, module.training)
    if generation is not None:
        vars(model)["generation_config"] = generation


def _share_random_state(mesh: DeviceMesh) -> None:
    """Ranks that hold copies of one activation must drop the same elements of it."""
    import torch
    import torch.distributed as dist

    if "tp" in (mesh.mesh_dim_names or ()):
        generator = torch if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type)
        state = generator.get_rng_state().to(mesh.device_type)
        dist.broadcast(state, group=mesh.get_group("tp"), group_src=0)
        generator.set_rng_state(state.cpu())
