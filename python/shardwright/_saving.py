"""Writes a parallelized model as safetensors, a layer at a time. The files take their places once all are written."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

from . import _adapters
from ._applied import failing_together
from ._errors import refusal
from ._names import layer_of
from ._versions import require
from ._weights import is_of_transformers, skeleton

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def saved_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """What a checkpoint holds, by the names that it had before any module was compiled."""
    state = model.state_dict(keep_vars=True)
    return {name.replace("_orig_mod.", ""): one for name, one in state.items() if isinstance(one, torch.Tensor)}


def save(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    model = getattr(model, "_orig_mod", model)
    adapter = _adapters.adapter_tensors(model, saved_tensors(model))
    layers = [adapter] if adapter else _layers(model)
    writes = dist.get_rank() == 0
    work = f"write {folder}"
    with contextlib.ExitStack() as cleanup:
        with failing_together(work):
            if any(tensor.is_meta for layer in layers for tensor in layer.values()):
                raise refusal("the model is on the meta device", "fill it with shardwright.load_pretrained first")
            if writes:
                folder.mkdir(parents=True, exist_ok=True)
                draft = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".saving-")))
                writer = _AdapterWriter(model, draft) if adapter else _Writer(model, draft, len(layers))
        for layer in layers:
            gathered = {}
            for name, tensor in layer.items():
                whole = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()
                if writes:
                    gathered[name] = whole.to("cpu", dtype if isinstance(tensor, nn.Parameter) else None)
            with failing_together(work):
                if writes:
                    writer.add(gathered)
        with failing_together(work):
            if writes:
                writer.finish(dtype or next(model.parameters()).dtype)
                writer.move_to(folder)
                cleanup.close()


def _layers(model: nn.Module) -> list[dict[str, torch.Tensor]]:
    """The tensors of each layer and of each other module. A tied one has the name that transformers ties from."""
    state = saved_tensors(model)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    names: dict[torch.Tensor, str] = {}
    for name in sorted(state, key=lambda name: name in ties):
        names.setdefault(state[name], name)
    layers: dict[str, dict[str, torch.Tensor]] = {}
    for tensor, name in names.items():
        layers.setdefault(layer_of(name) or name.rpartition(".")[0], {})[name] = tensor
    return list(layers.values())


class _Writer:
    def __init__(self, model: Any, folder: Path, files: int) -> None:
        self._model = model
        self._folder = folder
        self._names = (f"model-{number:05}-of-{files:05}.safetensors" for number in range(1, files + 1))
        self._file_of: dict[str, str] = {}
        self._bytes = 0
        self._twin = None
        if is_of_transformers(model):
            require("transformers", "save_pretrained")
            self._twin = skeleton(model)
            known = self._twin.state_dict()
            if unknown := [name for name in saved_tensors(model) if name not in known]:
                _warn_of_format(f"{type(self._twin).__name__} has no `{unknown[0]}`")
        elif hasattr(model, "peft_config"):
            _warn_of_format("the model has several adapters, or trains more than its adapter")

    def add(self, layer: dict[str, torch.Tensor]) -> None:
        if self._twin is not None:
            from transformers.core_model_loading import revert_weight_conversion

            # To the names and shapes of the family's published checkpoints, which other programs expect.
            layer = revert_weight_conversion(self._twin, layer)
        file = next(self._names)
        save_file({name: one.contiguous() for name, one in layer.items()}, self._folder / file, {"format": "pt"})
        self._file_of.update(dict.fromkeys(layer, file))
        self._bytes += sum(tensor.nbytes for tensor in layer.values())

    def finish(self, dtype: torch.dtype) -> None:
        index = {"metadata": {"total_size": self._bytes}, "weight_map": self._file_of}
        (self._folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
        if self._twin is not None:
            config = self._twin.config
            config.architectures = [type(self._twin).__name__]
            config.dtype = dtype
            config.save_pretrained(self._folder)
            if self._model.can_generate():
                self._model.generation_config.save_pretrained(self._folder)

    def move_to(self, folder: Path) -> None:
        """The old index goes first and the new one comes last, so that no mix of two models can be loaded."""
        if (folder / _adapters.CONFIG).exists():
            warnings.warn(f"{folder} also holds an adapter, which transformers will apply", stacklevel=4)
        (folder / INDEX).unlink(missing_ok=True)
        for old in folder.iterdir():
            if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", old.name):
                old.unlink()
        for new in sorted(self._folder.iterdir(), key=lambda path: path.name == INDEX):
            new.replace(folder / new.name)


def _warn_of_format(cause: str) -> None:
    warnings.warn(f"{cause}, so only shardwright.load_pretrained will load the saved weights in full", stacklevel=5)


class _AdapterWriter:
    def __init__(self, model: Any, folder: Path) -> None:
        self._model = model
        self._folder = folder

    def add(self, adapter: dict[str, torch.Tensor]) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in adapter.items()}
        save_file(tensors, self._folder / _adapters.WEIGHTS, {"format": "pt"})

    def finish(self, _dtype: torch.dtype) -> None:
        _adapters.save_config(self._model, self._folder)

    def move_to(self, folder: Path) -> None:
        """The old config goes first and the new one comes last, so that no mix of two adapters can be loaded."""
        (folder / _adapters.CONFIG).unlink(missing_ok=True)
        for name in (_adapters.WEIGHTS, _adapters.CONFIG):
            (self._folder / name).replace(folder / name)
