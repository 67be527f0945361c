"""What `parallelize` leaves on a model, and how its ranks stay in step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ._errors import BadInputError, ShardwrightError, refusal

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

ATTRIBUTE = "_shardwright"

Item = TypeVar("Item")


@dataclass
class Applied:
    mesh: DeviceMesh
    micro_batches: Callable[..., Iterator[tuple[torch.Tensor, ...]]]
    """The exported function."""
    accumulation: int | None
    """The micro-batches of a step, if the plan is for training."""
    cached_configs: list[Any]
    """The configs of transformers that had `use_cache` on before recompute turned it off."""
    has_stale_gradients: bool = False

    @property
    def replicas(self) -> int:
        """In training, the number of parts into which the ranks split a micro-batch."""
        copies = self.mesh["tp"].size() if "tp" in (self.mesh.mesh_dim_names or ()) else 1
        return int(self.mesh.size() // copies)


def applied_to(model: torch.nn.Module) -> Applied:
    applied = getattr(model, ATTRIBUTE, None)
    if not isinstance(applied, Applied):
        raise refusal("the model has no plan", "call shardwright.parallelize(model, plan) first")
    return applied


def from_all_ranks(own: Item) -> list[Item]:
    import torch.distributed as dist

    items: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(items, own)
    return items


def from_first_rank(own: Item) -> Item:
    import torch.distributed as dist

    items = [own]
    dist.broadcast_object_list(items, src=0)
    return items[0]


@contextlib.contextmanager
def failing_together(work: str) -> Iterator[None]:
    """An error on one rank is raised on all, which would otherwise wait for it. The block must make no collective."""
    cause = None
    fault: ShardwrightError | None = None
    try:
        yield
    except BadInputError as error:
        fault = error
    except Exception as error:  # noqa: BLE001  It is raised below.
        cause = error
        fault = ShardwrightError(f"cannot {work}: {error}")
    for first in filter(None, from_all_ranks(fault)):
        raise fault or first from cause
