"""Finds the fastest way to shard a model over devices, and applies it in PyTorch.

    plan = shardwright.plan(model, cluster="h100:64", train=True, batch=64, seq=8192)
    model = shardwright.parallelize(model, plan)
    loss = shardwright.forward_backward(model, batch)

Planning a model by its name needs no PyTorch.
"""

from ._checkpoint import load_pretrained, save_pretrained
from ._deployment import Deployment, size
from ._errors import BadInputError, NoFitError, ShardwrightError
from ._native import __version__
from ._parallel import device_mesh, parallelize
from ._plan import Plan
from ._planning import plan
from ._step import clip_grad_norm_, forward_backward, micro_batches

__all__ = [
    "BadInputError",
    "Deployment",
    "NoFitError",
    "Plan",
    "ShardwrightError",
    "__version__",
    "clip_grad_norm_",
    "device_mesh",
    "forward_backward",
    "load_pretrained",
    "micro_batches",
    "parallelize",
    "plan",
    "save_pretrained",
    "size",
]
