"""The dims along which a PyTorch call gives the right shard of its result when it is handed shards.

The call is made as the model wrote it, so a size that the model spells out rules its dim out. A function that is not
known here has none, and runs whole along `tp`.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

Split = list[int | None]
"""A dim, or none, for each tensor argument and then for the result."""

_POINTWISE = {
    *("to", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "detach", "rsub", "rdiv", "rpow", "truediv"),
    *("dropout", "gelu", "silu", "mish", "elu", "leaky_relu", "hardswish", "hardtanh", "relu6", "softplus"),
    *("masked_fill", "where"),
}
# With the position of `dim` among the arguments, and its default.
_ALONG_A_DIM = {
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "cumprod", "logcumsumexp"), (1, None)),
    **dict.fromkeys(("cat", "concat"), (1, 0)),
    **dict.fromkeys(("chunk", "split"), (2, 0)),
    **dict.fromkeys(("sort", "argsort"), (1, -1)),
    "normalize": (2, 1),
}
# Those of `_POINTWISE` or with PyTorch's tag that take only their first argument's elements.
_FIRST_ONLY = {"to", "type_as"}


@dataclass
class Call:
    """A call of a PyTorch function, named without its underscores, and one of its results."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    result: torch.Tensor

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def listed(self, name: str) -> list[Any]:
        """What follows the tensor, given one by one or as a sequence."""
        rest = self.args[1:] or (self.kwargs.get(name),)
        return list(rest[0] if isinstance(rest[0], tuple | list) else rest)


def splits(call: Call) -> list[Split]:
    name, dims = call.name, call.result.ndim
    if not call.tensors or dims == 0:
        return []
    if name in _POINTWISE or _is_tagged_pointwise(name):
        return _broadcast(call, range(dims))
    if name in _ALONG_A_DIM:
        dim = _dim(call)
        is_simple = dim is not None and all(tensor.ndim == dims for tensor in call.tensors)
        return _broadcast(call, [other for other in range(dims) if is_simple and other != dim])
    if name in ("matmul", "bmm") and min(tensor.ndim for tensor in call.tensors) >= 2:
        return _broadcast(call, range(dims - 2), trailing=2)
    if name == "scaled_dot_product_attention" and dims >= 3:
        heads = _broadcast(call, [dims - 3], trailing=2, grouped=True)
        return [split for split in heads if None not in split[:3]]
    if len(call.tensors) == 1:
        return [[source, target] for source, target in _moved(call) if call.tensors[0].shape[source] > 1]
    return []


def coupled(call: Call) -> set[int]:
    """The dims of the first argument along which elements affect each other, though the result has the dim too."""
    name, dims = call.name, call.tensors[0].ndim if call.tensors else 0
    everything = set(range(dims))
    if name in _ALONG_A_DIM and name not in ("cat", "concat"):
        dim = _dim(call)
        return everything if dim is None else {dim}
    if name in ("flip", "roll"):
        listed = call.listed("dims") if name == "flip" else call.argument(2, "dims", everything)
        return {dim % dims for dim in ([listed] if isinstance(listed, int) else listed)}
    if name in ("cat", "concat", "chunk", "split"):
        return {_dim(call) or 0}
    if name == "batch_norm":
        return everything - {1} if call.argument(5, "training") else set()
    if name == "multi_head_attention_forward":
        return everything - {1}
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return everything - {0 if call.args[-1] is True and dims == 3 else 1}
    if name in ("scaled_dot_product_attention", "tril", "triu"):
        return {dims - 2, dims - 1}
    if name in ("layer_norm", "rms_norm"):
        return set(range(dims - len(call.argument(1, "normalized_shape")), dims))
    return set()


@functools.cache
def _is_tagged_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _dim(call: Call) -> int | None:
    position, default = _ALONG_A_DIM[call.name]
    dim = call.argument(position, "dim", call.kwargs.get("axis", default))
    return dim % max(call.result.ndim, 1) if isinstance(dim, int) else None


def _broadcast(call: Call, dims: Any, trailing: int = 0, grouped: bool = False) -> list[Split]:
    """Splits of these dims of the result, which its arguments line up with from the end."""
    shape = call.result.shape
    used = call.tensors[:1] if call.name in _FIRST_ONLY else call.tensors
    if call.name not in _ALONG_A_DIM and not grouped:
        # A name such as `max` is pointwise with two tensors, and a reduction with one.
        try:
            if (
                torch.broadcast_shapes(*(one.shape[: one.ndim - trailing] for one in used))
                != shape[: len(shape) - trailing]
            ):
                return []
        except RuntimeError:
            return []
    found = []
    for dim in dims:
        own = [dim - len(shape) + tensor.ndim for tensor in used]
        split: Split = [at if at >= 0 and tensor.shape[at] > 1 else None for at, tensor in zip(own, used, strict=True)]
        if shape[dim] > 1:
            found.append([*split, *[None] * (len(call.tensors) - len(used)), dim])
    return found


def _moved(call: Call) -> list[tuple[int, int]]:
    """The dims of the one argument that lead a dim of the result, each with that dim."""
    name, source, target = call.name, call.tensors[0].shape, call.result.shape
    order = list(range(len(source)))
    if name == "transpose":
        a, b = call.argument(1, "dim0"), call.argument(2, "dim1")
        order[a], order[b] = order[b], order[a]
        return [(dim, place) for place, dim in enumerate(order)]
    if name == "permute":
        return [(dim % len(source), place) for place, dim in enumerate(call.listed("dims"))]
    if name == "getitem":
        index = list(call.args[1]) if isinstance(call.args[1], tuple) else [call.args[1]]
        if not all(isinstance(one, slice) or one is Ellipsis for one in index):
            return []
        gap = index.index(Ellipsis) if Ellipsis in index else len(index)
        index[gap : gap + 1] = [slice(None)] * (len(source) - sum(one is not Ellipsis for one in index))
        return [(dim, dim) for dim in order if index[dim] == slice(None)]
    if name in ("view", "reshape"):
        free = [place for place, size in enumerate(call.listed("shape")) if isinstance(size, int) and size == -1]
    elif name in ("flatten", "unsqueeze"):
        free = list(range(len(target)))
    else:
        return []
    starts = {math.prod(source[:dim]): dim for dim in order if source[dim] > 1}
    pairs = [(starts.get(math.prod(target[:place])), place) for place in free if target[place] > 1]
    return [(dim, place) for dim, place in pairs if dim is not None]
