"""A training step of a parallelized model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._applied import Applied, applied_to
from ._errors import refusal

if TYPE_CHECKING:
    import torch


def forward_backward(model: torch.nn.Module, batch: Any) -> torch.Tensor:
    """Adds to the gradients what `model(**batch).loss.backward()` would on one device, and returns that loss.

    Every rank gives the step's whole batch, of any size: a dict of keyword arguments, a tuple of arguments, or a tensor.
    The model must return its loss: alone, as `loss`, or first in a tuple. Each rank runs its own micro-batches, and
    weighs each by the number of targets in it.
    """
    return step(model, batch, lambda part: _loss_in(_call(model, part)))


def micro_batches(model: torch.nn.Module, *batch: Any) -> Iterator[Any]:
    """Yields this rank's share of a whole step's tensors, on its device, for each of the plan's micro-batches.

    Tensors give a tuple of their parts, and one dict gives a dict.

    Run each one's backward before taking the next: gathers and reductions that the plan makes once a step wait for the
    last. Divide each loss by the number of micro-batches, which is `plan.report["training"]["accumulation"]`. That is
    exact only if all have equally many targets; `forward_backward` is for any.
    """
    applied = applied_to(model)
    if len(batch) == 1 and isinstance(batch[0], Mapping):
        return _dicts(model, applied, batch[0])
    return applied.micro_batches(model, applied.mesh, *batch)


def _dicts(model: torch.nn.Module, applied: Applied, batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    import torch

    from ._batches import part_of, size_of

    size = size_of(batch)
    for (rows,) in applied.micro_batches(model, applied.mesh, torch.arange(size)):
        yield part_of(batch, slice(int(rows[0]), int(rows[-1]) + 1), size, applied.mesh.device_type)


def step(model: torch.nn.Module, batch: Any, loss_of: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """`forward_backward`, with the function that gives the loss of a part of the batch."""
    from ._batches import check_is_shared, part_of, size_of
    from ._weighing import Weighing

    applied = applied_to(model)
    if applied.accumulation is None:
        raise refusal("the model's plan is for inference", "plan with train=True")
    if applied.has_stale_gradients:
        raise refusal(
            "an earlier step failed, and this PyTorch cannot drop its gradients",
            "start again from a checkpoint, or use a PyTorch that has FSDPModule.reset_iter_state",
        )
    if isinstance(batch, Mapping) and "num_items_in_batch" in batch:
        raise refusal("the batch has num_items_in_batch, but forward_backward counts the targets itself", "drop it")
    if any(weight.is_meta for weight in model.parameters()):
        raise refusal("the model is on the meta device", "fill it with shardwright.load_pretrained first")
    check_is_shared(batch)
    shares = applied.accumulation * applied.replicas
    if shares == 1:
        # With no rows to deal out, the tensors may have any shapes.
        with _shares(model, applied, shares) as own:
            next(own)
            loss = loss_of(part_of(batch, slice(None), 0, applied.mesh.device_type))
            loss.backward()
        return loss.detach().float()

    size = size_of(batch)
    with _fresh_gradients(model), _shares(model, applied, shares) as own:
        weighing = Weighing(model, applied.accumulation)
        for (share,) in own:
            start = int(share) * size // shares
            samples = (int(share) + 1) * size // shares - start
            # A rank that gets no sample must still join the collectives, so it runs one that counts for nothing.
            part = part_of(batch, slice(start, start + max(samples, 1)), size, applied.mesh.device_type)
            weighing.backward(loss_of(part), part, samples)
        return weighing.finish()


def _shares(model: torch.nn.Module, applied: Applied, shares: int) -> contextlib.closing[Any]:
    """The numbers of this rank's shares of a batch."""
    import torch

    numbers: Any = applied.micro_batches(model, applied.mesh, torch.arange(shares))
    return contextlib.closing(numbers)


@contextlib.contextmanager
def _fresh_gradients(model: torch.nn.Module) -> Iterator[None]:
    """Sets earlier gradients aside, and adds the block's own to them unless it fails."""
    earlier = {weight: weight.grad for weight in model.parameters() if weight.grad is not None}
    model.zero_grad()
    try:
        yield
    except BaseException:
        _drop_unreduced_gradients(model)
        model.zero_grad()
        raise
    finally:
        for weight, gradient in earlier.items():
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)


def _drop_unreduced_gradients(model: Any) -> None:
    """Between micro-batches `fully_shard` keeps them with its gathered weights, where `zero_grad` does not reach."""
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
    elif hasattr(model, "reshard"):
        applied_to(model).has_stale_gradients = True


def _call(model: torch.nn.Module, part: Any) -> Any:
    if isinstance(part, Mapping):
        return model(**part)
    return model(*part) if isinstance(part, tuple) else model(part)


def _loss_in(output: Any) -> torch.Tensor:
    import torch

    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, tuple | list) and output and not hasattr(output, "loss"):
        loss = output[0]
    else:
        loss = getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        raise refusal(
            "the model returned no loss",
            "put `labels` in the batch; or plan and parallelize a module whose forward returns the loss",
        )
    return loss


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
