"""Reads safetensors into a parallelized model. Names and shapes are checked before the model is touched."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from . import _adapters
from ._errors import refusal
from ._saving import INDEX, SINGLE, saved_tensors
from ._versions import require
from ._weights import is_of_transformers, local, share_of, skeleton, tensors, unsaved_buffers

_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def load(model: Any, source: str, device: str) -> None:
    model = getattr(model, "_orig_mod", model)
    path = _find(source)
    if (path / _adapters.WEIGHTS).exists() and (adapter := _adapters.adapter_tensors(model, saved_tensors(model))):
        _load_adapter(adapter, path / _adapters.WEIGHTS)
        return
    files = _files(path)
    twin = None
    if is_of_transformers(model):
        require("transformers", "load_pretrained")
        twin = skeleton(model)
    _check(model, source, dict(_converted(twin, files, _header)))
    if any(tensor.is_meta for tensor in tensors(model).values()):
        model.to_empty(device=device)

    targets = saved_tensors(model)
    filled: dict[torch.Tensor, str] = {}
    for name, whole in _converted(twin, files, _read):
        if name not in targets:
            continue
        target = targets[name]
        share = share_of(whole, target)
        if target in filled and not torch.equal(local(target), share):
            raise refusal(
                f"`{name}` and `{filled[target]}` are tied in the model, and differ in {source}",
                "make the model with tie_word_embeddings=False",
            )
        local(target).copy_(share)
        filled[target] = name
    if twin is not None and model.can_generate() and (path / "generation_config.json").exists():
        model.generation_config = type(model.generation_config).from_pretrained(path)


def _load_adapter(targets: dict[str, torch.Tensor], file: Path) -> None:
    if any(target.is_meta for target in targets.values()):
        raise refusal(f"{file.parent} has only an adapter", "load the base model on rank 0 before parallelize")
    stored = load_file(file)
    shapes = [{name: tensor.shape for name, tensor in tensors.items()} for tensors in (targets, stored)]
    if differing := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise refusal(
            f"the model's adapter and {file} differ in {_some(differing)}", f"make it from {_adapters.CONFIG} there"
        )
    for name, target in targets.items():
        local(target).copy_(share_of(stored[name], target))


def _find(source: str) -> Path:
    if os.path.exists(source):
        return Path(source)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise refusal(f"there is no {source}", "give a folder, a safetensors file or a Hugging Face name")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=["model*.safetensors", INDEX, "generation_config.json"]))


def _files(path: Path) -> dict[str, Path]:
    """The file of each stored tensor."""
    if path.is_file():
        paths = [path]
    elif (path / SINGLE).exists():
        paths = [path / SINGLE]
    elif (path / INDEX).exists():
        paths = [path / name for name in sorted(set(json.loads((path / INDEX).read_text())["weight_map"].values()))]
    elif (path / _adapters.CONFIG).exists():
        raise refusal(f"{path} has only an adapter", "add it to the model with peft before you plan")
    else:
        raise refusal(
            f"{path} has neither {SINGLE} nor {INDEX}",
            "load the model on rank 0 before parallelize; or call model.to_empty, and torch.distributed.checkpoint.load",
        )
    if (path / _adapters.CONFIG).exists():
        warnings.warn(f"the adapter in {path} is not applied", stacklevel=4)
    files: dict[str, Path] = {}
    for one in paths:
        with safe_open(one, "pt") as file:
            files.update(dict.fromkeys(file.keys(), one))
    return files


def _header(path: Path, key: str) -> torch.Tensor:
    """A tensor with no elements. A type that no plain weight has stands as int8."""
    with safe_open(path, "pt") as file:
        stored = file.get_slice(key)
        return torch.empty(stored.get_shape(), dtype=_TYPES.get(stored.get_dtype(), torch.int8), device="meta")


def _read(path: Path, key: str) -> torch.Tensor:
    # A file that stayed open would keep every page that was read of it.
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _converted(
    twin: Any, files: dict[str, Path], read: Callable[[Path, str], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The stored tensors as the model has them. transformers renames some, and joins others, such as experts."""
    if twin is None:
        yield from ((key, read(path, key)) for key, path in files.items())
        return
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(twin)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = twin.state_dict()
    joins: dict[str, Any] = {}
    for key in sorted(files, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, twin.base_model_prefix, state)
        if name not in state or pattern is None:
            yield name if name in state else key, read(files[key], key)
            continue
        if name not in joins:
            joins[name] = copy.deepcopy(by_pattern[pattern])
        joins[name].add_tensor(name, key, pattern, functools.partial(read, files[key], key))
    for first, join in joins.items():
        for name, made in join.convert(first, model=twin, config=twin.config).items():
            yield name, made[0] if isinstance(made, list) else made


def _check(model: nn.Module, source: str, stored: dict[str, torch.Tensor]) -> None:
    targets = saved_tensors(model)
    remake = "make the model from the checkpoint's config, with its class"
    for name, target in targets.items():
        if name in stored and target.is_floating_point() and not stored[name].is_floating_point():
            raise refusal(f"`{name}` is quantized in {source}", "load a checkpoint in float32, bfloat16 or float16")
        if name in stored and stored[name].shape != target.shape:
            shapes = f"{list(stored[name].shape)} in {source}, and {list(target.shape)} in the model"
            raise refusal(f"`{name}` is {shapes}", remake)
    found = {target for name, target in targets.items() if name in stored}
    if missing := [name for name, target in targets.items() if target not in found]:
        raise refusal(f"{source} lacks {_some(missing)}", f"{remake}; or load it on rank 0 before parallelize")
    if unknown := [name for name, value in unsaved_buffers(model).items() if value.is_meta]:
        raise refusal(
            f"no checkpoint has the buffer {_some(unknown)}, which is on the meta device",
            "give it its values before this call",
        )
    # Old checkpoints have rotary frequencies and positions, which transformers too passes over.
    known = [r"inv_freq$", r"position_ids$", *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    if unused := [name for name in stored if name not in targets and not re.search("|".join(known), name)]:
        warnings.warn(f"the model has no use for {_some(unused)} of {source}", stacklevel=4)


def _some(names: list[str]) -> str:
    return f"`{names[0]}`" + (f" and {len(names) - 1} more" if names[1:] else "")
