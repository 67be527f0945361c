"""`size`: the servers that take a load."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._plan import preformatted
from ._planning import as_flags, describe_for_serving

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig


class Deployment:
    """How many servers to start, and how each is split. It prints as its report. `size` and `Deployment.load` make one."""

    __module__ = "shardwright"

    def __init__(self, deployed: _native.Deployed) -> None:
        self._deployed = deployed
        self._text, report = deployed.report()
        self._report: dict[str, Any] = json.loads(report)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: str | os.PathLike[str] | None = None) -> Deployment:
        """Reads and checks a saved deployment. `model` says where its model is now, if that has moved."""
        return cls(_native.load_deployment(path, None if model is None else os.fspath(model)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file that `shardwright size -o` would."""
        self._deployed.save(path)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of `shardwright size --html`."""
        self._deployed.save_html(path)

    @property
    def report(self) -> dict[str, Any]:
        """All that `shardwright size --json` prints."""
        return self._report

    @property
    def best(self) -> dict[str, Any]:
        """The answer: its `gpus`, `replicas`, `degrees`, `tpot_seconds` and so on."""
        return dict(self._report["best"])

    @property
    def frontier(self) -> list[dict[str, Any]]:
        """The answers for other times per token, from the quickest on."""
        return list(self._report["frontier"])

    def export(self, to: Literal["vllm", "sglang"] | None = None) -> str:
        """The shell script that starts a server. `to` must be the deployment's own target, which is the default."""
        return self._deployed.export(to or self._report["target"])

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return preformatted(self._text)

    def __reduce__(self) -> tuple[Callable[[str], Deployment], tuple[str]]:
        return _from_json, (self._deployed.to_json(),)


def _from_json(text: str) -> Deployment:
    return Deployment(_native.deployment_from_json(text))


def size(
    model: str | os.PathLike[str] | PretrainedConfig | torch.nn.Module,
    *,
    cluster: str | os.PathLike[str],
    input_len: int,
    output_len: int,
    ttft: float | str | None = None,
    tpot: float | str | None = None,
    rate: float | None = None,
    concurrency: int | None = None,
    dp: int | None = None,
    tp: int | None = None,
    ep: int | None = None,
    pp: int | Literal["auto"] | None = None,
    disaggregate: bool | None = None,
    dtype: Literal["bf16", "f16"] | None = None,
    weight_dtype: Literal["bf16", "fp8", "int8", "int4", "mxfp4", "nvfp4"] | None = None,
    kv_dtype: Literal["bf16", "fp8"] | None = None,
    matmul_dtype: Literal["bf16", "fp8"] | None = None,
    expert_imbalance: float | None = None,
    memory: int | str | None = None,
    target: Literal["vllm", "sglang"] = "vllm",
    price: float | None = None,
) -> Deployment:
    """Finds the fewest GPUs for a `rate`, or the most throughput from the cluster, or predicts a `concurrency` on it.

    The keywords are the flags of `shardwright size`. `ttft` and `tpot` are seconds, or text such as "30ms".
    Raises `NoFitError`, with the best that can be had, if nothing meets them.
    """
    options = {
        "cluster": cluster,
        "input-len": input_len,
        "output-len": output_len,
        "ttft": _time(ttft),
        "tpot": _time(tpot),
        "rate": rate,
        "concurrency": concurrency,
        "dp": dp,
        "tp": tp,
        "ep": ep,
        "pp": pp,
        "disaggregate": disaggregate,
        "dtype": dtype,
        "weight-dtype": weight_dtype,
        "kv-dtype": kv_dtype,
        "matmul-dtype": matmul_dtype,
        "expert-imbalance": expert_imbalance,
        "memory": memory,
        "target": target,
        "price": price,
    }
    return Deployment(_native.size(*describe_for_serving(model), as_flags(options)))


def _time(limit: float | str | None) -> str | None:
    return limit if limit is None or isinstance(limit, str) else f"{limit}s"
