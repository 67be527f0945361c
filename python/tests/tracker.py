"""What PyTorch's own memory tracker finds in a step under a plan. The tensors and the other ranks are fake."""

from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import masking_utils

CPU = torch.device("cpu")
SDPA = F.scaled_dot_product_attention


def build(config, lora_rank=None):
    """A model without storage."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if lora_rank is None:
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))


def _with_fake_storage(model):
    twins = {
        weight: torch.nn.Parameter(torch.empty(weight.shape), weight.requires_grad) for weight in model.parameters()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, twins[weight])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return model.train()


def _attention(queries, keys, values, *others, **options):
    """A GPU's fused kernels take values that are narrower than the keys. The CPU's would write out all the scores."""
    width = values.shape[-1]
    if width == keys.shape[-1]:
        return SDPA(queries, keys, values, *others, **options)
    return SDPA(queries[..., :width], keys[..., :width], values, *others, **options)


def _step(model, code, mesh, batch):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    # This is AdamW's default on a GPU. A first step makes its moments.
    optimizer = torch.optim.AdamW(trained, foreach=True)
    for weight in trained:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    if isinstance(model, FSDPModule):
        tracker = FSDPMemTracker(model, optimizer)
        tracker.track_inputs((batch,))
    else:
        tracker = MemTracker()
        tracker.track_external(model, optimizer, batch)
    with tracker:
        for (ids,) in code["micro_batches"](model, mesh, batch):
            model(input_ids=ids, labels=ids).loss.backward()
            tracker.reset_mod_stats()
        optimizer.step()
    return tracker.get_tracker_snapshot("peak")[CPU]


def peak(model, plan, ranks, batch, seq):
    """The bytes of each kind that rank 0 holds at its peak, and their `Total`."""
    code = {}
    exec(plan.export("torch"), code)
    join = DeviceMesh._concatenate

    def join_real_meshes(meshes):
        with unset_fake_temporarily():
            return join(meshes)

    with ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        mesh = code["make_mesh"]("cpu")
        stack.enter_context(mock.patch.object(DeviceMesh, "_concatenate", staticmethod(join_real_meshes)))
        # Real tokens without padding need no mask, which transformers cannot see of fake ones.
        stack.enter_context(mock.patch.object(masking_utils, "is_tracing", lambda *_: False))
        stack.enter_context(mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None))
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", _attention))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model = code["parallelize"](_with_fake_storage(model), mesh)
        return _step(model, code, mesh, torch.zeros(batch, seq, dtype=torch.long))
