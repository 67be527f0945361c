"""Finds the fastest way to shard a model over devices, and applies it in PyTorch.

    plan = shardwright.plan(model, cluster="h100:64", train=True, batch=64, seq=8192)
    model = shardwright.parallelize(model, plan)

Planning a model by its name needs no PyTorch.
"""

from ._errors import BadInputError, NoFitError, ShardwrightError
from ._native import __version__
from ._parallel import clip_grad_norm_, device_mesh, micro_batches, parallelize
from ._plan import Plan
from ._planning import plan

__all__ = [
    "BadInputError",
    "NoFitError",
    "Plan",
    "ShardwrightError",
    "__version__",
    "clip_grad_norm_",
    "device_mesh",
    "micro_batches",
    "parallelize",
    "plan",
]
