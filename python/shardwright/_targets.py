"""How many targets a loss is the mean of, which is its weight among the micro-batches of a step.

The count is read from the loss's autograd graph. So it is the one that the model divided by, whatever that shifted,
ignored or weighted.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ._errors import refusal

_IGNORED = -100
# ATen's number for `reduction="sum"`.
_SUM = 2
_LINEAR = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "View", "Squeeze")

UNSPLIT = "plan with accumulate=1, on a mesh of `tp` alone"


@dataclass
class _Term:
    count: Any
    """The number that it has been divided by, if any."""
    is_sum: bool = False


def counts(model: torch.nn.Module, loss: torch.Tensor, part: Any, samples: int) -> torch.Tensor:
    """A count for each term of the loss. If the graph does not tell, each count that the loss might have."""
    terms = _terms(loss.grad_fn)
    found = [term.count for term in terms] if terms else _from_labels(model, part, samples)
    if any(count is None for count in found):
        raise refusal("the loss has a term that is a sum, which the plan would average", f"take the mean, or {UNSPLIT}")
    return torch.stack([torch.as_tensor(count, device=loss.device).detach().double().sum() for count in found])


def _terms(node: Any) -> list[_Term] | None:
    """None if a node hides its work, as compiled code does."""
    kind = type(node).__name__.rstrip("0123456789").removesuffix("Backward")
    if kind == "Sum" or getattr(node, "_saved_reduction", None) == _SUM:
        return [_Term(None, is_sum=True)]
    if kind == "Mean":
        return [_Term(node._saved_self_sym_numel)]
    if hasattr(node, "_saved_reduction"):
        return [_Term(node._saved_total_weight if kind.startswith("NllLoss") else node._saved_self.numel())]
    if kind not in _LINEAR:
        return None
    terms: list[_Term] = []
    for operand, _ in node.next_functions:
        inner = [] if operand is None else _terms(operand)
        if inner is None:
            return None
        terms += inner
    for term in terms:
        if kind == "Div" and term.is_sum:
            term.count = node._saved_other if term.count is None else term.count * node._saved_other
    return terms


def _from_labels(model: torch.nn.Module, part: Any, samples: int) -> list[Any]:
    named = part if isinstance(part, Mapping) else dict(enumerate(part if isinstance(part, tuple) else (part,)))
    if _has_causal_loss(model) and "labels" in named:
        return [(named.get("shift_labels", named["labels"][..., 1:]) != _IGNORED).sum()]
    found: list[Any] = [samples]
    for tensor in named.values():
        if isinstance(tensor, torch.Tensor) and tensor.ndim and tensor.dtype == torch.int64:
            found.append((tensor != _IGNORED).sum())
            found += [(tensor[..., 1:] != _IGNORED).sum()] if tensor.ndim > 1 else []
    return found


def _has_causal_loss(model: Any) -> bool:
    """Whether the model's loss is transformers' shared one for predicting the next token."""
    model = getattr(model, "_orig_mod", model)
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    if code is None or "loss_function" not in code.co_names:
        return False
    is_decoder = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return is_decoder and getattr(getattr(model, "loss_function", None), "__name__", "") == "ForCausalLMLoss"
