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
_LINEAR = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias")

UNSPLIT = "plan with accumulate=1, on a mesh of `tp` alone"


@dataclass
class _Term:
    count: Any
    """The number that it has been divided by, if any."""
    sum_node: Any = None
    """The sum, if the division is the caller's own."""


class _HiddenWorkError(Exception):
    """The graph has a node of compiled code, or of an autograd function written in Python."""


def counts(model: torch.nn.Module, loss: torch.Tensor, part: Any) -> torch.Tensor:
    """A count for each term of the loss. A term with no targets then gives gradients of 0, and not 0 / 0."""
    try:
        terms = _terms(loss.grad_fn)
    except _HiddenWorkError:
        terms = [_Term(_causal_targets(model, part))]
    if not terms:
        raise refusal("the loss has no gradient", "unfreeze some weights, and do not turn gradients off")
    if any(term.count is None for term in terms):
        raise refusal("the loss has a term that is a sum, which the plan would average", f"take the mean, or {UNSPLIT}")
    return torch.stack([_count(term, loss) for term in terms])


def _count(term: _Term, loss: torch.Tensor) -> torch.Tensor:
    count = torch.as_tensor(term.count, device=loss.device).detach().double().sum()
    if term.sum_node is None:
        return count
    # A divisor such as `mask.sum().clamp(min=1)` makes 1 of no targets.
    count = torch.where((count <= 1) & (loss.detach() == 0), 0, count)
    term.sum_node.register_prehook(lambda gradients: (torch.where(count > 0, gradients[0], 0),))
    return count


def _terms(node: Any) -> list[_Term]:
    if node is None:
        return []
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        raise _HiddenWorkError
    kind = _kind(node)
    if kind in ("Sum", "Mean") and node._saved_self_sym_sizes == ():
        return _terms(node.next_functions[0][0])
    if kind == "Sum" or getattr(node, "_saved_reduction", None) == _SUM:
        return [_Term(None, sum_node=node)]
    if kind == "Mean":
        if _kind(node.next_functions[0][0]) in ("Stack", "Unsqueeze") and len(node._saved_self_sym_sizes) == 1:
            raise refusal(
                "the loss is the mean of other losses, which may be those of samples or of the whole batch",
                f"add them up with `+` and divide, or {UNSPLIT}",
            )
        return [_Term(node._saved_self_sym_numel)]
    if hasattr(node, "_saved_reduction"):
        return [_Term(node._saved_total_weight if kind.startswith("NllLoss") else node._saved_self.numel())]
    if kind not in _LINEAR:
        raise refusal(f"the loss ends in `{kind}`, so it is no mean over the samples", f"return a mean, or {UNSPLIT}")
    terms = [term for operand, _ in node.next_functions for term in _terms(operand)]
    for term in terms:
        if kind == "Div" and term.sum_node is not None:
            term.count = node._saved_other if term.count is None else term.count * node._saved_other
    return terms


def _kind(node: Any) -> str:
    return type(node).__name__.rstrip("0123456789").removesuffix("Backward")


def _causal_targets(model: torch.nn.Module, part: Any) -> Any:
    if not (_has_causal_loss(model) and isinstance(part, Mapping) and "labels" in part):
        raise refusal(
            "cannot count the loss's targets, since it is in compiled code or in an autograd function",
            f"compile the layers and not the loss, or {UNSPLIT}",
        )
    return (part.get("shift_labels", part["labels"][..., 1:]) != part.get("ignore_index", _IGNORED)).sum()


def _has_causal_loss(model: Any) -> bool:
    """Whether the model's loss is transformers' shared one for predicting the next token."""
    model = getattr(model, "_orig_mod", model)
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    if code is None or "loss_function" not in code.co_names:
        return False
    is_decoder = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return is_decoder and getattr(getattr(model, "loss_function", None), "__name__", "") == "ForCausalLMLoss"
