"""Paths of modules and weights."""

import re


def layer_of(path: str) -> str | None:
    """A path up to its first numbered segment, as the planner cuts it: `model.layers.3.mlp` is in `model.layers.3`."""
    found = re.match(r"(?:[^.]*\.)*?\d+(?=\.|$)", path)
    return found[0] if found else None
