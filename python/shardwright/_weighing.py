"""Joins the mean losses of all ranks' micro-batches into the mean over the whole batch.

Each loss counts by its number of targets. Their total is known only after the last forward pass, so the backward passes
divide by an estimate, and the gradients are corrected at the end.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from . import _targets
from ._errors import refusal
from ._weights import local


class Weighing:
    def __init__(self, model: torch.nn.Module, accumulation: int) -> None:
        self._model = model
        self._accumulation = accumulation
        # The targets that one rank is expected to have in the whole step.
        self._estimate: torch.Tensor | None = None
        # For each micro-batch, its loss times its first count, and then its counts.
        self._rows: list[torch.Tensor] = []
        self._precision = 0.0

    def backward(self, loss: torch.Tensor, part: Any, samples: int) -> None:
        counts = _targets.counts(self._model, loss, part) * bool(samples)
        if self._estimate is None:
            self._estimate = counts[0].clone()
            dist.all_reduce(self._estimate)
            self._estimate = (self._estimate * self._accumulation / dist.get_world_size()).clamp(min=1)
        loss.backward((counts[0] / self._estimate).to(loss.dtype))
        # The mean of no targets is NaN.
        total = torch.where(counts[0] > 0, loss.detach() * counts[0], 0)
        self._rows.append(torch.cat([total[None], counts]))
        self._precision = torch.finfo(loss.dtype).eps

    def finish(self) -> torch.Tensor:
        """Corrects the gradients, and returns the whole batch's loss."""
        own = torch.stack(self._rows)
        tables = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(tables, own)
        table = torch.cat(tables)
        shares = (table[:, 1:] / table[:, 1:].sum(0)).nan_to_num()
        if not torch.allclose(shares, shares[:, :1], rtol=4 * self._precision, atol=0):
            raise refusal(
                "cannot weigh the micro-batches: the loss joins means over different targets",
                f"take one mean, or {_targets.UNSPLIT}",
            )
        total, targets = table[:, :2].sum(0)
        # Ranks along `tp` repeat each other's rows, and gradients are averaged along the other axes.
        per_rank = targets / dist.get_world_size()
        correction = float(self._estimate / per_rank) if targets > 0 else 1.0
        if correction != 1.0:
            for weight in self._model.parameters():
                if weight.grad is not None:
                    local(weight.grad).mul_(correction)
        return (total / targets).float()
