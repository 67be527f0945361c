"""Loads and saves the weights of a parallelized model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ._applied import applied_to, failing_together

if TYPE_CHECKING:
    import torch


def load_pretrained(model: torch.nn.Module, source: str | os.PathLike[str]) -> None:
    """Fills a parallelized model, which may be on the meta device. Every rank must call it, before it makes an optimizer.

    `source` is a Hugging Face name, a folder of safetensors, or one such file. Each rank reads one weight at a time,
    and keeps its share. Buffers that checkpoints lack, such as rotary frequencies, are made from the model's config.
    Under a plan for inference, the model is then in eval mode. A folder with just an adapter fills a peft model's.
    """
    applied = applied_to(model)
    with failing_together(f"load {os.fspath(source)}"):
        from ._loading import load

        load(model, os.fspath(source), applied.mesh.device_type)
    if applied.accumulation is None:
        model.eval()


def save_pretrained(model: torch.nn.Module, folder: str | os.PathLike[str], dtype: torch.dtype | None = None) -> None:
    """Writes a parallelized model as a folder that transformers loads. Every rank must call it.

    Rank 0 writes a file for each layer, so it holds one at a time. Weights are saved in `dtype`, or else as they are
    held, which in training is float32. A module that is not of transformers gets no config. Of a peft model, only the
    adapter is saved, in peft's format.
    """
    applied = applied_to(model)
    from ._saving import save
    from ._transformers import caching_again

    with caching_again(applied.cached_configs):
        save(model, Path(folder), dtype)
