"""A plan, and what can be made of it."""

from __future__ import annotations

import html
import json
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal

from . import _native
from ._versions import shortfall


class Plan:
    """How to split a model across devices. It prints as its report. `plan` and `Plan.load` make one."""

    __module__ = "shardwright"

    def __init__(self, planned: _native.Planned) -> None:
        self._planned = planned
        self._text, report = planned.report()
        self._report: dict[str, Any] = json.loads(report)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: str | os.PathLike[str] | None = None) -> Plan:
        """Reads and checks a plan file. `model` says where its model is now, if that has moved."""
        return cls(_native.load(path, None if model is None else os.fspath(model)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan file that `shardwright plan -o` would."""
        self._planned.save(path)

    @property
    def report(self) -> dict[str, Any]:
        """All that `shardwright plan --json` prints."""
        return self._report

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis, major first."""
        return {axis["name"]: axis["size"] for axis in self._report["mesh"]}

    @property
    def degrees(self) -> dict[str, int]:
        """`dp`, `cp`, `tp`, `ep` and `pp`, by what the axes really do."""
        return dict(self._report["degrees"])

    @property
    def step_seconds(self) -> float:
        """The predicted time of a step."""
        return float(self._report["step_seconds"])

    @property
    def peak_bytes(self) -> int:
        """The predicted memory of the fullest rank."""
        return int(self._report["peak_bytes"])

    @property
    def collectives(self) -> dict[str, int]:
        """How many of each kind a forward pass makes; in training, a micro-batch and all that happens once a step."""
        return dict(self._report["collectives"])

    @property
    def placements(self) -> dict[str, list[str]]:
        """How each weight is stored, with an entry for each axis, as in `["R", "S0"]`."""
        return dict(self._report["placements"])

    def explain(self) -> str:
        """Where the time and the memory go."""
        return self._planned.explain()

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of `shardwright explain --html`."""
        self._planned.save_html(path)

    def export(self, to: Literal["torch", "transformers", "jax", "megatron", "torchtitan"]) -> str:
        """The text that `shardwright export` writes. Raises `BadInputError` if the plan cannot be expressed there."""
        if to == "transformers" and (fault := shortfall("transformers", "a tp_plan")):
            warnings.warn(fault, stacklevel=2)
        return self._planned.export(to)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return preformatted(self._text)

    def __reduce__(self) -> tuple[Callable[[str], Plan], tuple[str]]:
        return _from_json, (self._planned.to_json(),)


def _from_json(text: str) -> Plan:
    return Plan(_native.from_json(text))


def preformatted(text: str) -> str:
    """A report as a notebook shows it."""
    return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(text)}</pre>'
