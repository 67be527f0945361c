"""Runs a module on tensors with no elements, and notes each PyTorch call that it makes."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from ._splits import Call, Split, coupled, splits


@dataclass
class Value:
    """An input, a parameter, a constant, or a result of the function `op`. Values are known by their places."""

    op: str
    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_gradient: bool
    operands: list[int] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)
    coupled: set[int] = field(default_factory=set)
    flops: int = 0
    saved: set[int] = field(default_factory=set)
    is_view: bool = False
    overwrites: list[str] = field(default_factory=list)
    """The modules whose outputs it changes in place."""
    is_module: bool = False
    """Whether the call is all the work of an nn.Linear or an nn.Embedding."""
    adds_up: bool = False
    """Whether it is a sum, or a loss that is told to sum."""
    number: float = 1.0
    """Its second argument, if that is a plain number."""


@dataclass
class Recording:
    values: list[Value] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


def record(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], batch: tuple[int, int], train: bool
) -> Recording:
    """`batch` is the first dim of the example's tensors, and the one to run with. The module itself is not touched."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    twin = _twin(module, fake)
    if not (train and twin.training):
        twin.train(train)
    if hasattr(config := getattr(twin, "config", None), "use_cache"):
        setattr(config, "use_cache", False)  # noqa: B010
    for experts in filter(_is_experts, twin.modules()):
        experts.forward = functools.partial(_one_expert, experts)
    recorder = _Recorder(twin)

    def given(tensor: torch.Tensor) -> torch.Tensor:
        is_batched = tensor.shape[:1] == batch[:1]
        own = torch.empty((batch[1], *tensor.shape[1:]) if is_batched else tensor.shape, dtype=tensor.dtype)
        count = sum(value.op == "input" for value in recorder.recording.values)
        recorder.add(own, "input" if is_batched else "constant", f"input{count}")
        return own

    with _quiet(), fake, torch.set_grad_enabled(train):
        args, kwargs = tree_map_only(torch.Tensor, given, (args, kwargs))
        with recorder.flops, torch.autograd.graph.saved_tensors_hooks(recorder.save, lambda saved: saved), recorder:
            returned = twin(*args, **kwargs)
        recorder.recording.outputs = list(dict.fromkeys(map(recorder.place, _tensors(returned, objects=True))))
    counts = Counter(recorder.recording.calls)
    for value in recorder.recording.values:
        value.is_module &= counts[value.path] == 1
    return recorder.recording


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a traceback for an error that it also raises, and the caller may have another batch to try."""
    log = logging.getLogger(FakeTensorMode.__module__)
    log.disabled, before = True, log.disabled
    try:
        yield
    finally:
        log.disabled = before


def _twin(module: nn.Module, fake: FakeTensorMode) -> nn.Module:
    """A copy whose tensors take no memory, so that nothing that the forward pass stores reaches the original."""
    held = [value for one in module.modules() for value in vars(one).values() if isinstance(value, torch.Tensor)]
    twins: dict[int, Any] = {}
    with fake:
        for tensor in (*module.parameters(), *module.buffers(), *held):
            twin = torch.empty(tensor.shape, dtype=tensor.dtype)
            twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    return copy.deepcopy(module, twins)


def _is_experts(module: nn.Module) -> bool:
    """Whether it has the interface that transformers gives to the experts of all its models."""
    return all(hasattr(module, name) for name in ("num_experts", "has_gate", "has_bias", "is_transposed", "down_proj"))


def _one_expert(experts: Any, tokens: torch.Tensor, _chosen: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Does the work of experts, on all their weights, as if each token had chosen the first every time.

    The real code sorts the tokens by expert and back again, which a trace cannot tell from mixing them.
    """

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(experts, name)[0]
        bias = getattr(experts, f"{name}_bias")[0] if experts.has_bias else None
        return nn.functional.linear(x, weight.T if experts.is_transposed else weight, bias)

    copies = tokens.unsqueeze(1).repeat(1, scores.shape[-1], 1)
    wide = project(copies, "gate_up_proj" if experts.has_gate else "up_proj")
    active = experts._apply_gate(wide) if experts.has_gate else experts.act_fn(wide)
    return (project(active, "down_proj") * scores.unsqueeze(-1)).sum(1).to(tokens.dtype)


def _tensors(tree: object, objects: bool = False) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple) and not isinstance(tree, _Shape):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tensors(item, objects)
    elif objects and hasattr(tree, "__dict__") and not isinstance(tree, nn.Module | type):
        yield from _tensors(vars(tree))


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Shape(tuple[int, ...]):
    """Stands for a tensor's shape, and tells which of its lengths the model looks at."""

    read: Callable[[range], None]

    def whole(self) -> torch.Size:
        return self[:]

    def __getitem__(self, index: Any) -> Any:
        dims = range(len(self))[index]
        self.read(dims if isinstance(dims, range) else range(dims, dims + 1))
        return (
            torch.Size(tuple.__getitem__(self, index)) if isinstance(index, slice) else tuple.__getitem__(self, index)
        )

    def __iter__(self) -> Iterator[int]:
        return iter(self.whole())

    def __eq__(self, other: object) -> bool:
        return self.whole() == (other.whole() if isinstance(other, _Shape) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.whole())

    def __add__(self, other: Any) -> Any:
        return self.whole() + tuple(other)

    def __radd__(self, other: Any) -> Any:
        return other + self.whole()

    def numel(self) -> int:
        return self.whole().numel()


def _plain(argument: Any) -> Any:
    return argument.whole() if isinstance(argument, _Shape) else argument


class _Recorder(TorchFunctionMode):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.recording = Recording()
        self.flops = FlopCounterMode(display=False)
        # The tensors are kept alive, so that no other takes their ids.
        self._places: dict[int, tuple[torch.Tensor, int]] = {}
        self._sizes: dict[int, Value] = {}
        self._saved: list[torch.Tensor] = []
        self._returned_by: dict[int, list[str]] = {}
        self._stack: list[tuple[str, nn.Module, tuple[Any, ...]]] = []
        for name, weight in root.named_parameters():
            self.add(weight, "parameter", name)
        self._styleable = {module for module in root.modules() if module is not root and _takes_a_style(module)}
        for path, module in root.named_modules():
            self._watch(path, module)

    def _watch(self, path: str, module: nn.Module) -> None:
        def enter(_: nn.Module, args: tuple[Any, ...]) -> None:
            self._stack.append((path, module, args))
            self.recording.calls.append(path)

        def leave(_module: nn.Module, _args: object, returned: object) -> None:
            self._stack.pop()
            with torch._C.DisableTorchFunction():
                for tensor in _tensors(returned):
                    self._returned_by.setdefault(_storage(tensor), []).append(path)

        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave, always_call=True)

    def add(self, tensor: torch.Tensor, op: str, path: str) -> Value:
        self._places[id(tensor)] = (tensor, len(self.recording.values))
        self.recording.values.append(Value(op, path, tuple(tensor.shape), tensor.dtype, tensor.requires_grad))
        return self.recording.values[-1]

    def place(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._places:
            self.add(tensor, "constant", "")
        return self._places[id(tensor)][1]

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        self._saved.append(tensor)
        return tensor

    def _read(self, place: int, dims: range) -> None:
        """A rank would see its shard's length, so a dim whose length is looked at must be whole. A `size` says so."""
        if place not in self._sizes:
            of, path = self.recording.values[place], self._stack[-1][0] if self._stack else ""
            ways: list[Split] = [[dim, dim] for dim in range(len(of.shape))]
            self._sizes[place] = Value("size", path, of.shape, of.dtype, False, [place], ways, is_view=True)
            self.recording.values.append(self._sizes[place])
        self._sizes[place].splits = [split for split in self._sizes[place].splits if split[0] not in dims]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        args, kwargs = tuple(map(_plain, args)), {key: _plain(value) for key, value in (kwargs or {}).items()}
        name = str(getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "function")).strip("_")
        tensors = list(_tensors((args, kwargs)))
        operands = [self.place(tensor) for tensor in tensors]
        self._saved, flops = [], self.flops.get_total_flops()
        versions = [tensor._version for tensor in tensors]
        returned = func(*args, **kwargs)
        if name in ("shape", "size", "numel", "nelement", "stride") and tensors:
            return self._measured(operands[0], returned, name == "size", [*args[1:], *kwargs.values()])
        flops = self.flops.get_total_flops() - flops
        if name == "scaled_dot_product_attention":
            flops = 4 * tensors[0].numel() * tensors[1].shape[-2] // (2 if kwargs.get("is_causal") else 1)
        changed = [tensor for tensor, version in zip(tensors, versions, strict=True) if tensor._version != version]
        for result in [args[0]] if name == "setitem" else list(_tensors(returned)):
            is_in_place = any(result is tensor for tensor in changed)
            if is_in_place or not any(result is tensor for tensor in tensors):
                self._note(Call(name, args, kwargs, tensors, result), operands, flops, is_in_place)
                flops = 0
        return returned

    def _measured(self, place: int, returned: Any, is_size: bool, dims: list[Any]) -> Any:
        everything = range(len(self.recording.values[place].shape))
        if isinstance(returned, torch.Size):
            shape = _Shape(returned)
            shape.read = lambda read: self._read(place, read)
            return shape
        self._read(place, range(everything[dims[0]], everything[dims[0]] + 1) if is_size else everything)
        return returned

    def _note(self, call: Call, operands: list[int], flops: int, is_in_place: bool) -> None:
        path, module, given = self._stack[-1] if self._stack else ("", None, ())
        first, result = call.tensors[0] if call.tensors else None, call.result
        value = self.add(result, call.name, path)
        value.operands, value.splits, value.coupled, value.flops = operands, splits(call), coupled(call), flops
        value.adds_up = call.name == "sum" or call.kwargs.get("reduction") == "sum"
        if isinstance(number := call.argument(1, "other"), int | float):
            value.number = number
        if isinstance(module, nn.SyncBatchNorm):
            value.coupled = set()
        value.is_module = module in self._styleable and len(given) == 1 and given[0] is first
        if is_in_place:
            value.overwrites = list(self._returned_by.get(_storage(result), []))
        elif first is not None and _storage(first) == _storage(result):
            value.is_view = (first.numel(), first.dtype) == (result.numel(), result.dtype) and len(operands) == 1
        storages = [_storage(tensor) for tensor in (*call.tensors, result)]
        for saved in self._saved:
            if _storage(saved) in storages:
                value.saved.add(storages.index(_storage(saved)))
            elif saved.numel() >= result.numel():
                # Such as a mask or indices, for which the result stands in.
                value.saved.add(len(operands))


def _takes_a_style(module: nn.Module) -> bool:
    """Whether it does nothing but its one function, on weights of its own."""
    is_stock = type(module).forward in (nn.Linear.forward, nn.Embedding.forward) and "forward" not in vars(module)
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    is_special = getattr(module, "max_norm", None) is not None or getattr(module, "sparse", False)
    return is_stock and "weight" in module._parameters and not (has_hooks or is_special or list(module.children()))
