"""peft's adapters, which are saved and loaded apart from their frozen model, in peft's own format."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# A file's names are those of a `PeftModel`, even if transformers' `add_adapter` made the adapter.
_PREFIX = "base_model.model."


def adapter_tensors(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of the model's tensors that make its one adapter, by their names in a file. None, if more is trained."""
    configs = getattr(model, "peft_config", None) or {}
    if len(configs) != 1:
        return {}
    import peft

    # peft would gather the real tensors, and only their new names are wanted.
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    originals = {stand_ins[name]: tensor for name, tensor in state.items()}
    (adapter,) = configs
    chosen = peft.get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    if not all(stand_in in originals for stand_in in chosen.values()):
        return {}
    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX
    tensors = {prefix + name: originals[stand_in] for name, stand_in in chosen.items()}
    trained = {weight for weight in model.parameters() if weight.requires_grad}
    return tensors if trained <= set(tensors.values()) else {}


def save_config(model: Any, folder: Path) -> None:
    (config,) = model.peft_config.values()
    config = copy.copy(config)
    config.inference_mode = True
    config.save_pretrained(str(folder))
