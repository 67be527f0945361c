"""`plan`: from Python's objects to a model's description and the flags of the command line."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._devices import local_gpus, processes
from ._errors import BadInputError, refusal
from ._plan import Plan
from ._versions import require

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig


def plan(
    model: str | os.PathLike[str] | PretrainedConfig | torch.nn.Module,
    example_inputs: torch.Tensor | tuple[Any, ...] | Mapping[str, Any] | None = None,
    *,
    ranks: int | None = None,
    cluster: str | os.PathLike[str] | None = None,
    mesh: str | Mapping[str, int] | None = None,
    dp: int | None = None,
    cp: int | None = None,
    tp: int | None = None,
    ep: int | None = None,
    pp: int | Literal["auto"] | None = None,
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble"] | None = None,
    virtual_stages: int | None = None,
    sequence_parallel: bool | None = None,
    cp_comm: Literal["ring", "all-gather", "all-to-all"] | None = None,
    batch: int | None = None,
    seq: int | None = None,
    max_new_tokens: int | None = None,
    dims: Mapping[str, int] | None = None,
    dtype: str | torch.dtype | None = None,
    weight_dtype: Literal["bf16", "fp8", "int8", "int4", "mxfp4", "nvfp4"] | None = None,
    kv_dtype: Literal["bf16", "fp8"] | None = None,
    matmul_dtype: Literal["bf16", "fp8"] | None = None,
    expert_imbalance: float | None = None,
    memory: int | str | None = None,
    param_memory: int | str | None = None,
    train: bool = False,
    zero: int | str | None = None,
    recompute: Literal["none", "selective", "full", "auto"] | None = None,
    accumulate: int | None = None,
    micro_batch: int | None = None,
    optimizer: Literal["adamw", "sgd"] | None = None,
    lora_rank: int | None = None,
    overlap: bool | None = None,
    state_dtype: Literal["f32", "bf16"] | None = None,
    recipe: Literal["ddp", "fsdp", "tp", "fsdp+tp"] | None = None,
    hints: str | os.PathLike[str] | None = None,
    styles: Mapping[str, object] | None = None,
    marks: Mapping[str, str | tuple[Any, ...]] | None = None,
    time_limit: float | None = None,
    target: Literal["torch", "native", "megatron", "torchtitan"] | None = None,
    tokens: float | str | None = None,
    price: float | None = None,
) -> Plan:
    """Finds the fastest plan. It reads no weights and needs no GPU, releases the GIL, and obeys Ctrl-C.

    `model` is a Hugging Face name, a preset or a path; a transformers config or causal language model, also on the meta
    device; or any `nn.Module` with `example_inputs`. Those are a tensor, a tuple of arguments or a dict of keyword
    arguments, and the first dim of each tensor is the batch.

    The keywords are the flags of `shardwright plan`. `styles` and `marks` map patterns to what `--style` and `--mark`
    take, or to PyTorch's styles and to tuples. Hints apply in the order `hints` (a file), `styles`, `marks`.

    `target` is "torch" unless the model has no PyTorch modules, as an ONNX file has none, or is the name of one with
    experts or quantised weights. In training, a module's weights that need no gradient are frozen, and it may be peft's.

    With neither `cluster` nor `ranks`, it plans for this host's GPUs, or for its CPU if it has none or the process group
    is gloo's. Under torchrun there is a rank for each process. `ranks` counts CPU ranks.
    """
    described = _describe(model, example_inputs, train, seq)
    gpus = local_gpus() if ranks is None and cluster is None else None
    if ranks is None and cluster is None and mesh is None:
        ranks = processes()
    if described.summed_loss and (accumulate not in (None, 1) or micro_batch is not None):
        keyword = "accumulate" if micro_batch is None else "micro_batch"
        raise refusal(f"{described.summed_loss}, so micro-batches would change it", f"drop {keyword}, or take the mean")
    if train and described.mixes_samples and accumulate is None and micro_batch is None:
        accumulate = 1
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{axis}={size}" for axis, size in mesh.items())
    options = {
        "ranks": ranks,
        "cluster": cluster,
        "mesh": mesh,
        "dp": dp,
        "cp": cp,
        "tp": tp,
        "ep": ep,
        "pp": pp,
        "schedule": schedule,
        "virtual-stages": virtual_stages,
        "sequence-parallel": sequence_parallel,
        "cp-comm": cp_comm,
        "batch": batch,
        "seq": seq,
        "max-new-tokens": max_new_tokens,
        "dtype": described.dtype if dtype is None else dtype,
        "weight-dtype": weight_dtype,
        "kv-dtype": kv_dtype,
        "matmul-dtype": matmul_dtype,
        "expert-imbalance": expert_imbalance,
        "memory": memory,
        "param-memory": param_memory,
        "zero": zero,
        "recompute": recompute,
        "accumulate": accumulate,
        "micro-batch": micro_batch,
        "optimizer": optimizer,
        "lora-rank": lora_rank,
        "overlap": overlap,
        "state-dtype": state_dtype,
        "recipe": recipe,
        "hints": hints,
        "time-limit": time_limit,
        "target": target,
        "tokens": tokens,
        "price": price,
    }
    flags = as_flags(options)
    for flag, pairs in (("dim", dims), ("style", styles), ("mark", marks)):
        if not isinstance(pairs, Mapping | None):
            raise TypeError(f"{flag}s must be a dict, not {type(pairs).__name__}")
        flags += [f"--{flag}={key}={value}" for key, value in (pairs or {}).items()]
    try:
        return Plan(_native.plan(described.name, described.text, flags + ["--train"] * bool(train), gpus))
    except BadInputError as error:
        # An error that starts with the name is about the config.
        if described.text is not None and example_inputs is None and str(error).startswith(f"{described.name}: "):
            error.args = (f"{error}\n  help: to plan a model that is not built in, {_TRACE}",)
        raise


def as_flags(options: Mapping[str, object]) -> list[str]:
    """The options that are set, as the command takes them."""
    return [f"--{flag}={_text(value)}" for flag, value in options.items() if value is not None]


def describe_for_serving(model: Any) -> tuple[str, str | None]:
    """A language model's name, and its config unless it opens by that name."""
    described = _describe(model, None, False, None)
    return described.name, described.text


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing: an object cannot be of a class whose module was never imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


@dataclass
class _Described:
    name: str
    text: str | None = None
    """A config or a trace, unless the model opens by its name."""
    dtype: str | None = None
    """The type that its weights call for."""
    mixes_samples: bool = False
    summed_loss: str | None = None


def _describe(model: Any, example_inputs: Any, train: bool, seq: int | None) -> _Described:
    if not _is_a(model, "torch.nn", "Module"):
        if example_inputs is not None:
            raise refusal("example inputs apply only to an nn.Module", "drop them, and give batch= and seq=")
        if isinstance(model, str | os.PathLike):
            return _Described(os.fspath(model))
        if _is_a(model, "transformers", "PretrainedConfig"):
            return _Described(_name(model, model), _config(model, {}))
        raise TypeError(f"the model must be a name, a path, a transformers config or an nn.Module, not {type(model)}")

    types = [str(weight.dtype) for weight in model.parameters() if weight.is_floating_point()]
    if odd := set(types) - {"torch.float32", "torch.bfloat16", "torch.float16"}:
        raise refusal(f"the module has weights of {min(odd)}", "convert them to float32, bfloat16 or float16")
    # In training, f32 weights are the masters, and leave the compute type to the device.
    dtype = next((one for one in types if not train or one != "torch.float32"), None)
    config = getattr(model, "config", None)
    if example_inputs is not None:
        if seq is not None:
            raise refusal("seq conflicts with example inputs, whose shapes give all but the batch", "drop it")
        require("torch", "tracing a module")
        from ._trace import describe

        trace = describe(model, example_inputs, train)
        return _Described(_name(model, config), json.dumps(trace.fields), dtype, trace.mixes_samples, trace.summed_loss)
    model = model.get_base_model() if train and _is_a(model, "peft", "PeftModel") else model
    name = type(model).__name__
    if not (_is_a(model, "transformers", "PreTrainedModel") and name.endswith(("ForCausalLM", "LMHeadModel"))):
        raise refusal(f"{name} is no causal language model of transformers, so it must be traced", _TRACE)
    return _Described(_name(model, config), _config(config, _tuning(model) if train else {}), dtype)


_TRACE = "give example inputs, as in shardwright.plan(model, (x,))"


def _name(model: object, config: object) -> str:
    return str(getattr(config, "name_or_path", "") or type(model).__name__)


def _tuning(model: Any) -> dict[str, Any]:
    """The weights that are frozen, and the rank of each LoRA adapter. Nothing, if all weights are trained."""
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
    if any(list(layer.lora_A) != ["default"] or layer.use_dora["default"] for layer in layers.values()):
        raise refusal("only one plain LoRA adapter named `default`, on linear layers, is built in", _TRACE)
    adapters = {name: layer.r["default"] for name, layer in layers.items()}
    return {"frozen": frozen, "adapters": adapters} if frozen or adapters else {}


def _config(config: Any, tuning: dict[str, Any]) -> str:
    fields = json.loads(config.to_json_string(use_diff=False))
    # It names the class that the weights were saved from, which need not be the one at hand.
    fields.pop("architectures", None)
    return json.dumps(fields | ({"shardwright_tuning": tuning} if tuning else {}))
