"""A batch as a collator gives it: a tensor, a tuple or list of arguments, or a dict of keyword arguments."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._applied import from_all_ranks
from ._errors import refusal

# The elements of a tensor that the ranks compare.
_SAMPLE = 4096
# Where the sequences of a packed row start, as FlashAttention takes them. Their length counts no samples.
_BOUNDARIES = "cu_seq"


def size_of(batch: Any) -> int:
    """The number of samples. A tensor with no dims, or with a first dim of 1, is for all of them."""
    lengths = {name: len(tensor) for name, tensor in _tensors(batch, "batch") if tensor.ndim}
    boundaries = [name for name in lengths if _BOUNDARIES in name]
    lengths = {name: length for name, length in lengths.items() if name not in boundaries}
    size = next((length for length in lengths.values() if length != 1), 1)
    if not lengths or size == 0:
        raise refusal("the batch has no samples", "give tensors whose first dim counts them")
    if odd := [name for name, length in lengths.items() if length not in (1, size)]:
        raise refusal(
            f"{odd[0]} has {lengths[odd[0]]} rows, in a batch of {size}",
            "give tensors whose first dim counts the samples",
        )
    if boundaries and size != 1:
        raise refusal(f"{boundaries[0]} cannot be split among micro-batches", "pack the batch into one row, or pad it")
    return size


def part_of(batch: Any, rows: slice, size: int, device: str) -> Any:
    """Some of the samples, on the device. Within the batch, a list of its size has an item for each sample."""

    def cut(item: Any, rows: slice) -> Any:
        if isinstance(item, torch.Tensor):
            return (item[rows] if item.ndim and len(item) == size else item).to(device)
        if isinstance(item, Mapping):
            return {key: cut(value, rows) for key, value in item.items()}
        if isinstance(item, tuple):
            parts = [cut(value, rows) for value in item]
            return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
        if isinstance(item, list):
            return [cut(value, slice(None)) for value in (item[rows] if len(item) == size else item)]
        return item

    return cut(tuple(batch) if isinstance(batch, list) else batch, rows)


def check_is_shared(batch: Any) -> None:
    """Each rank takes its share of one batch, and under `tp` they join their results for the same samples."""
    summary = []
    for name, tensor in _tensors(batch, "batch"):
        sample = tensor.flatten()[:: tensor.numel() // _SAMPLE + 1]
        summary.append((name, tuple(tensor.shape), sample.tolist()))
    digests = from_all_ranks(zlib.crc32(repr(sorted(summary)).encode()))
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise refusal(
            f"rank {others[0]} has another batch than rank 0",
            "give every rank the step's whole batch: seed the loaders alike, and use no distributed sampler",
        )


def _tensors(item: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield name, item
    elif isinstance(item, Mapping):
        for key, value in item.items():
            yield from _tensors(value, f"{name}[{key!r}]")
    elif isinstance(item, tuple) or (isinstance(item, list) and name == "batch"):
        for index, value in enumerate(item):
            yield from _tensors(value, f"{name}[{index}]")
