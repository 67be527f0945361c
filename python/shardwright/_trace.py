"""Describes any module for the planner.

The module is recorded at two sizes of batch. The dims that differ are the batch, so the description holds for any size.
What follows from neither an input nor the batch is no node: constants are dropped, and a call on weights alone is
folded into its users in the same layer. Other layers read its result, so that each layer's weights stay its own.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._errors import refusal
from ._names import layer_of
from ._record import Recording, Value, _tensors, record
from ._splits import Split

_SMALL, _LARGE = 2, 3
# What may be done to a sum over the batch, such that the ranks' mean of the result is the result of the ranks' mean.
_LINEAR = {"add", "sub", "rsub", "neg", "to", "float", "clone", "detach"}
_SCALING = {"mul", "div", "truediv"}


@dataclass
class Trace:
    fields: dict[str, Any]
    """What `models/src/trace.rs` reads."""
    mixes_samples: bool
    """Whether micro-batches would give another result than the whole batch."""
    summed_loss: str | None
    """If the loss grows with the batch, a sentence that says so."""


def describe(module: nn.Module, example: Any, train: bool) -> Trace:
    name = type(module).__name__
    args = () if isinstance(example, Mapping) else tuple(example) if isinstance(example, tuple | list) else (example,)
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    batch = next((len(tensor) for tensor in _tensors((args, kwargs)) if tensor.ndim), 0)
    if batch == 0:
        raise refusal("the example inputs have no tensor with a batch", "give one whose first dim counts samples")
    if any(hasattr(weight, "device_mesh") for weight in module.parameters()):
        raise refusal(f"{name} is already parallelized", "plan before parallelize")
    try:
        small, large = (record(module, args, kwargs, (batch, size), train) for size in (_SMALL, _LARGE))
        scales = _outline(small) == _outline(large)
    except Exception:  # noqa: BLE001  A module may object to another batch in any way.
        scales = False
    if not scales:
        try:
            small = large = record(module, args, kwargs, (batch, batch), train)
        except Exception as error:
            cause = (str(error).strip().splitlines() or [""])[0]
            raise refusal(
                f"cannot trace {name}: {type(error).__name__}: {cause}",
                "it must run on the example inputs, and its shapes and branches must not depend on their elements",
            ) from error
        warnings.warn(f"{name} does not run alike on every size of batch, so no plan splits it", stacklevel=4)
    graph = _Graph(small, large, train)
    outputs = graph.finish(train)
    if graph.mixer is not None:
        warnings.warn(f"{graph.mixer} mixes the samples of a batch, so no plan splits it", stacklevel=4)
    elif graph.summed_loss is not None:
        warnings.warn(f"{graph.summed_loss}, so no plan splits it; a mean would allow that", stacklevel=4)
    version = 2 if any(node.get("is_frozen") for node in graph.nodes) else 1
    header = {"format": "shardwright-trace", "version": version, "batch": batch if scales else None}
    fields = {**header, "calls": small.calls, "nodes": graph.nodes, "outputs": outputs}
    # It joins the ranks' samples, but not those of different micro-batches.
    syncs = any(isinstance(one, nn.SyncBatchNorm) and (one.training or not module.training) for one in module.modules())
    return Trace(fields, bool(graph.mixer or graph.summed_loss or syncs), graph.summed_loss)


def _module(path: str) -> str:
    return f"`{path}`" if path else "the root module"


def _leaving_their_layer(recording: Recording) -> set[int]:
    values = recording.values
    return {one for value in values for one in value.operands if layer_of(values[one].path) != layer_of(value.path)}


def _outline(recording: Recording) -> list[Any]:
    return [recording.outputs, [(one.op, one.path, one.operands, len(one.shape)) for one in recording.values]]


class _Graph:
    def __init__(self, small: Recording, large: Recording, train: bool) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.mixer: str | None = None
        self.summed_loss: str | None = None
        self._small, self._large = small, large
        self._train = train
        self._leaving = _leaving_their_layer(small)
        # By a value's place: its node, and if it has none, the parameters that it is made of.
        self._node: dict[int, int] = {}
        self._weights: dict[int, list[int]] = {}
        # The reductions over the batch and what is made of them, each with the factor by which it grows from the small
        # batch to the large. That is 1 for a mean.
        self._sums: dict[int, float] = {}
        for place, value in enumerate(small.values):
            if value.op == "parameter":
                self._weights[place] = [place]
            elif value.op == "input":
                self._node[place] = self._add(self._typed(place))
            elif value.op != "constant" and math.prod(value.shape) > 0:
                self._call(place, value)

    def finish(self, train: bool) -> list[int]:
        """The outputs. In training the first is the module's loss, or else stands for one."""
        places = [place for place in self._small.outputs if self._is_computed(place)]
        if not places:
            raise refusal("the module returns no tensor that depends on its inputs", "return one")
        outputs = [self._returned(self._node[place]) for place in places]
        if not train:
            return outputs
        trained = [self._node[place] for place in places if self._small.values[place].has_gradient]
        if not trained:
            raise refusal("no output of the module has a gradient", "unfreeze some weights, or plan without train")
        for place in places:
            if self._small.values[place].has_gradient and not self._small.values[place].shape:
                return list(dict.fromkeys([self._loss(place), *outputs]))
        dims = [self.nodes[node]["batch_dim"] for node in trained]
        splits: list[Split] = [[*dims, None]] if any(dim is not None for dim in dims) else []
        function = _function(splits, bool(splits), saved=list(range(len(trained))), has_gradient=True)
        loss: dict[str, Any] = {"op": "loss", "path": "", "dtype": "float", "shape": [], "batch_dim": None}
        return [self._add({**loss, "operands": trained, "function": function}), *outputs]

    def _loss(self, place: int) -> int:
        """Ranks average their gradients, which is right only for a mean. Any other loss ends in a node that mixes."""
        node = self._node[place]
        if math.isclose(self._sums.get(place, 1.0), 1.0):
            return node
        self.summed_loss = f"the loss in {_module(self._small.values[place].path)} is a sum over the batch"
        function = _function([], False, has_gradient=True)
        return self._add({**self.nodes[node], "op": "sum", "operands": [node], "function": function})

    def _growth(self, place: int, value: Value) -> float:
        read = [self._sums[one] for one in value.operands if one in self._sums]
        if not read:
            return _LARGE / _SMALL if value.adds_up else 1.0
        if not all(math.isclose(growth, read[0]) for growth in read):
            return math.nan
        other = self._large.values[place].number
        if value.op in _SCALING and value.number and other:
            return read[0] * (other / value.number if value.op == "mul" else value.number / other)
        return read[0]

    def _is_computed(self, place: int) -> bool:
        return place in self._node and place not in self._weights

    def _add(self, node: dict[str, Any]) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _returned(self, node: int) -> int:
        """A graph's output can stay split only along its first dim."""
        own = self.nodes[node]
        if not own["batch_dim"]:
            return node
        function = _function([[own["batch_dim"], 0]], True, is_view=True)
        flat = {"op": "return", "path": "", "shape": [math.prod(own["shape"])], "batch_dim": 0}
        return self._add({**own, **flat, "operands": [node], "function": function})

    def _varying(self, place: int) -> list[int]:
        shapes = zip(self._small.values[place].shape, self._large.values[place].shape, strict=True)
        return [dim for dim, (small, large) in enumerate(shapes) if small != large]

    def _batch_dim(self, place: int) -> int | None:
        small, large = self._small.values[place].shape, self._large.values[place].shape
        dims = self._varying(place)
        return dims[0] if len(dims) == 1 and small[dims[0]] * _LARGE == large[dims[0]] * _SMALL else None

    def _typed(self, place: int) -> dict[str, Any]:
        value, dim = self._small.values[place], self._batch_dim(place)
        shape = [length // _SMALL if other == dim else length for other, length in enumerate(value.shape)]
        kind = "bool" if value.dtype == torch.bool else "integer"
        kind = "float" if value.dtype.is_floating_point or value.dtype.is_complex else kind
        return {"op": value.op, "path": value.path, "dtype": kind, "shape": shape, "batch_dim": dim}

    def _parameter(self, place: int) -> int:
        if place not in self._node:
            is_frozen = self._train and not self._small.values[place].has_gradient
            self._node[place] = self._add(self._typed(place) | ({"is_frozen": True} if is_frozen else {}))
        return self._node[place]

    def _call(self, place: int, value: Value) -> None:
        node, computed = self._typed(place), [one for one in value.operands if self._is_computed(one)]
        weights = list(dict.fromkeys(weight for one in value.operands for weight in self._weights.get(one, [])))
        needs_node = (node["batch_dim"] is not None or place in self._leaving) and value.op != "size"
        if not computed and not (weights and needs_node):
            self._weights.update({place: weights} if weights else {})
            return
        if value.is_module and computed and self._is_plain_module(place, value):
            operands = [self._node[computed[0]], *map(self._parameter, value.operands[1:])]
            self._node[place] = self._add({**node, "operands": operands[::-1] if value.op == "embedding" else operands})
            return
        operands = [self._node[one] for one in computed] + [self._parameter(weight) for weight in weights]
        function = self._function(place, value, [self._is_computed(one) for one in value.operands], len(weights))
        self._node[place] = self._add({**node, "operands": operands, "function": function})

    def _is_plain_module(self, place: int, value: Value) -> bool:
        reads_weights = all(self._small.values[one].op == "parameter" for one in value.operands[1:])
        is_regular = all(self._varying(one) in ([], [self._batch_dim(one)]) for one in (value.operands[0], place))
        keeps_batch = self._batch_dim(place) == self._batch_dim(value.operands[0])
        return (
            reads_weights
            and is_regular
            and keeps_batch
            and len(value.shape) > 1
            and value.operands[0] not in self._sums
        )

    def _function(self, place: int, value: Value, is_computed: list[bool], weights: int) -> dict[str, Any]:
        kept = [index for index, is_node in enumerate(is_computed) if is_node]
        tensors = [*(value.operands[index] for index in kept), place]

        def narrowed(entries: list[Any]) -> list[Any]:
            """From an entry for each node that it reads and for the result, to one for each operand too."""
            return [*entries[:-1], *[None] * weights, entries[-1]]

        batch = [self._batch_dim(one) for one in tensors]
        has_batch = any(dim is not None for dim in batch)
        reads_sums = [one in self._sums for one in value.operands]
        is_linear = value.op in _LINEAR or (value.op in _SCALING and reads_sums[0] and len(kept) == 1)
        is_linear = is_linear and not value.shape and not weights
        is_irregular = any(self._varying(one) and dim is None for one, dim in zip(tensors, batch, strict=True))
        is_coupled = bool(value.operands) and self._batch_dim(value.operands[0]) in value.coupled
        is_sum = has_batch and not value.shape and value.dtype.is_floating_point and _averages(value.op)
        is_batched = has_batch and not (is_irregular or is_coupled) and (batch[-1] is not None or is_sum)
        if (has_batch and not is_batched) or (any(reads_sums) and not is_linear):
            self.mixer = self.mixer or f"`{value.op}` in {_module(value.path)}"
        if is_sum or any(reads_sums):
            self._sums[place] = self._growth(place, value)

        ways = [narrowed(batch)] if is_batched else []
        for split in value.splits:
            own = [*(split[index] for index in kept), split[-1]]
            # A constant or a weight is whole on every rank, so it must broadcast along the dim.
            is_shared = all(dim is None or is_node for dim, is_node in zip(split, is_computed, strict=False))
            cuts_batch = any(dim in self._varying(one) for dim, one in zip(own, tensors, strict=True))
            if is_shared and not cuts_batch and any(dim is not None for dim in own[:-1]):
                ways.append(narrowed(own))
        last = len(kept) + weights
        saved = {kept.index(index) for index in value.saved if index in kept}
        saved |= {last} if len(value.operands) in value.saved else set()
        saved |= set(range(len(kept), last)) if value.saved else set()
        flops = self._large.values[place].flops - value.flops if self._large is not self._small else value.flops
        is_view = value.is_view and kept == [0] and bool(value.shape) and bool(self._small.values[tensors[0]].shape)
        is_view = is_view and (batch[0] is None) == (batch[1] is None)
        function = _function(ways, is_batched, max(flops, 0), sorted(saved), is_view, is_linear, value.has_gradient)
        return {**function, "overwrites": value.overwrites}


def _averages(op: str) -> bool:
    """Whether a function that makes one number of a batch is a loss, of which each rank may take its own."""
    return op in ("mean", "sum") or op.endswith(("loss", "entropy", "entropy_with_logits", "kl_div"))


def _function(
    splits: list[Split],
    is_batched: bool,
    flops: int = 0,
    saved: list[int] | None = None,
    is_view: bool = False,
    is_linear: bool = False,
    has_gradient: bool = False,
) -> dict[str, Any]:
    flags = {"is_batched": is_batched, "is_view": is_view, "is_linear": is_linear, "has_gradient": has_gradient}
    return {"splits": splits, "flops": flops, "saved": saved or [], "overwrites": [], **flags}
