"""Writes a parallelized model as safetensors, a layer at a time. The files take their places once all are written."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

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
    layers = _layers(model)
    writes = dist.get_rank() == 0
    work = f"write {folder}"
    with contextlib.ExitStack() as cleanup:
        with failing_together(work):
            if any(tensor.is_meta for layer in layers for tensor in layer.values()):
                raise refusal("the model is on the meta device", "fill it with shardwright.load_pretrained first")
            if writes:
                folder.mkdir(parents=True, exist_ok=True)
                draft = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".saving-")))
                writer = _Writer(model, draft, len(layers))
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
                _move(draft, folder)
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


def _move(draft: Path, folder: Path) -> None:
    """The old index goes first and the new one comes last, so that no mix of two models can be loaded."""
    (folder / INDEX).unlink(missing_ok=True)
    for old in folder.iterdir():
        if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", old.name):
            old.unlink()
    for new in sorted(draft.iterdir(), key=lambda path: path.name == INDEX):
        new.replace(folder / new.name)
