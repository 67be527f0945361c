"""Loading and saving parallelized models. `ranks.py` runs these on every rank."""

import json
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import shardwright
import torch
import torch.distributed as dist
from cases import BIASED, TIED
from compare import Refused, assert_same_step, assert_same_weights, pair
from safetensors.torch import save_file
from torch.distributed import checkpoint
from torch.testing import assert_close

import models


def on_meta(build, **options):
    with torch.device("meta"):
        model = build()
    return shardwright.parallelize(model, shardwright.plan(model, batch=4, seq=12, **options))


def published(build, folder):
    torch.manual_seed(0)
    model = build()
    model.generation_config.max_new_tokens = 3
    if dist.get_rank() == 0:
        model.save_pretrained(folder, max_shard_size="100KB")
    dist.barrier()
    return model


def round_trip(build, folder, **options):
    reference = published(build, folder)
    model = on_meta(build, **options)
    shardwright.load_pretrained(model, folder)
    assert_same_weights(model, reference)
    batch = models.padded(4, 9, seed=0)
    if options.get("train"):
        assert_same_step(model, reference, batch)
    else:
        assert not model.training
        assert_close(model(**batch).logits, reference(**batch).logits)
    # Over the files that are there.
    shardwright.save_pretrained(model, folder)
    saved = type(reference).from_pretrained(folder)
    assert_same_weights(saved, reference)
    assert saved.generation_config.max_new_tokens == 3 and saved.config.architectures == ["LlamaForCausalLM"]
    assert saved.config.use_cache
    index = json.loads(Path(folder, "model.safetensors.index.json").read_text())
    others = {"config.json", "generation_config.json", "model.safetensors.index.json"}
    assert {path.name for path in Path(folder).iterdir()} == {*index["weight_map"].values(), *others}
    dist.barrier()


def a_folder_is_loaded_and_saved():
    round_trip(TIED, "tied", train=True, recipe="tp")
    round_trip(BIASED, "uneven", train=True, recipe="fsdp", recompute="full")
    round_trip(TIED, "served", recipe="tp", styles={"model.embed_tokens": "replicate", "lm_head": "replicate"})


def a_folder_is_loaded_and_saved_on_two_axes():
    round_trip(BIASED, "both", train=True, mesh="dp=2,tp=2", recipe="fsdp+tp", styles={"lm_head": "colwise"})


def no_rank_holds_more_than_a_layer_on_the_way():
    from shardwright import _loading

    deep = partial(TIED, num_hidden_layers=4)
    reference = published(deep, "deep")
    model = on_meta(deep, train=True, recipe="fsdp")
    alive, peaks = [], []

    def watched(function):
        def call(*arguments):
            tensor = function(*arguments)
            alive.append((weakref.ref(tensor.untyped_storage()), tensor.nbytes))
            peaks.append(sum(size for storage, size in alive if storage() is not None))
            return tensor

        return call

    kind = torch.distributed.tensor.DTensor
    with mock.patch.object(_loading, "_read", watched(_loading._read)):
        shardwright.load_pretrained(model, "deep")
    with mock.patch.object(kind, "full_tensor", watched(kind.full_tensor)):
        shardwright.save_pretrained(model, "deep")
    assert len(peaks) == 2 * len(list(reference.parameters()))
    assert max(peaks) <= sum(weight.nbytes for weight in reference.model.layers[0].parameters())


def only_rank_0_needs_the_weights():
    torch.manual_seed(0)
    reference = TIED()
    plan = shardwright.plan(reference, train=True, batch=4, seq=12, recipe="tp")
    torch.manual_seed(0)
    with torch.device(["cpu", "meta"][dist.get_rank()]):
        model = TIED().train(dist.get_rank() == 1)
    model.generation_config.max_new_tokens = 3 + dist.get_rank()
    assert_same_step(shardwright.parallelize(model, plan), reference, models.padded(4, 9, seed=0))
    assert not model.training and model.generation_config.max_new_tokens == 3
    with Refused(match=r"call shardwright.save_pretrained\(model"):
        model.save_pretrained("shards")
    with torch.device(["meta", "cpu"][dist.get_rank()]):
        model = TIED()
    with Refused(match="is on the meta device on rank 0"):
        shardwright.parallelize(model, plan)


def to_empty_restores_rotary_frequencies():
    torch.manual_seed(0)
    reference = TIED()
    checkpoint.save(reference.state_dict(), checkpoint_id="rotary")
    model = on_meta(TIED, train=True, recipe="tp").to_empty(device="cpu")
    checkpoint.load(model.state_dict(), checkpoint_id="rotary")
    assert_same_step(model, reference, models.padded(4, 9, seed=0))


def any_module_is_saved_and_loaded():
    torch.manual_seed(0)
    x = models.images()
    model, reference = pair(models.Net, x, recipe="fsdp")
    shardwright.save_pretrained(model, "net", torch.bfloat16)
    with torch.device("meta"):
        empty = models.Net()
        empty.register_buffer("table", torch.ones(3), persistent=False)
    shardwright.parallelize(empty, shardwright.plan(empty, x, mesh="tp=2", param_memory=35_000))
    with Refused(match="no checkpoint has the buffer `table`"):
        shardwright.load_pretrained(empty, "net")
    empty.table = torch.ones(3)
    shardwright.load_pretrained(empty, "net")
    assert_close(empty(x), reference.bfloat16().float()(x))
    assert empty.table.tolist() == [1, 1, 1]


def an_adapter_is_trained_saved_and_loaded():
    import peft

    def lora():
        return peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)

    def wrapped():
        return peft.get_peft_model(TIED(), lora())

    def added():
        model = TIED()
        model.add_adapter(lora())
        return model

    batch = models.padded(4, 9, seed=0)
    for build in (wrapped, added):
        model, reference = pair(build, batch, mesh="dp=2", zero=3)
        assert_same_step(model, reference, batch)
        shardwright.save_pretrained(model, folder := build.__name__)
        assert {path.name for path in Path(folder).iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
        torch.manual_seed(0)
        assert_close(peft.PeftModel.from_pretrained(TIED(), folder)(**batch).loss, reference(**batch).loss)
        torch.optim.SGD(model.parameters(), lr=1).step()
        shardwright.load_pretrained(model, folder)
        assert_same_weights(model, reference)
    with Refused(match="has only an adapter"):
        shardwright.load_pretrained(on_meta(TIED, train=True, recipe="tp"), folder)


def a_model_within_a_module_gets_its_buffers():
    ids = models.tokens()

    def build():
        return models.Scored(TIED(), lambda output: output.logits.square().mean())

    model, reference = pair(build, ids, mesh="dp=2")
    shardwright.save_pretrained(model, "within")
    with torch.device("meta"):
        empty = build()
    shardwright.parallelize(empty, shardwright.plan(empty, ids, train=True, mesh="dp=2"))
    with Refused(match="fill it with shardwright.load_pretrained"):
        shardwright.forward_backward(empty, ids)
    shardwright.load_pretrained(empty, "within")
    assert_same_weights(empty, reference)


def a_checkpoint_that_does_not_suit_is_refused_on_every_rank():
    torch.manual_seed(0)
    reference = TIED()
    state = {name: weight.detach() for name, weight in reference.named_parameters()}
    model = on_meta(TIED, train=True, recipe="tp")
    norm, file = "model.norm.weight", f"changed{dist.get_rank()}.safetensors"
    with Refused(match="the model is on the meta device"):
        shardwright.save_pretrained(model, "nothing")
    for changed, fault in [
        ({name: weight for name, weight in state.items() if name != norm}, f"lacks `{norm}`"),
        ({**state, norm: torch.ones(3)}, r"is \[3\] in .*, and \[64\] in the model"),
        ({**state, norm: state[norm].to(torch.float8_e4m3fn)}, "is quantized"),
        ({**state, "lm_head.weight": torch.ones(120, 64)}, "are tied in the model, and differ"),
    ]:
        save_file(changed if dist.get_rank() else state, file)
        with Refused(match=fault):
            shardwright.load_pretrained(model, file)
    save_file({"extra": torch.ones(1), **{name.removeprefix("model."): one for name, one in state.items()}}, file)
    with pytest.warns(UserWarning, match="no use for `extra`"):
        shardwright.load_pretrained(model, file)
    assert_same_weights(model, reference)
    with pytest.raises(shardwright.ShardwrightError, match="cannot write"):
        shardwright.save_pretrained(model, f"{file}/folder")


ON_TWO = [
    a_folder_is_loaded_and_saved,
    no_rank_holds_more_than_a_layer_on_the_way,
    only_rank_0_needs_the_weights,
    to_empty_restores_rotary_frequencies,
    any_module_is_saved_and_loaded,
    an_adapter_is_trained_saved_and_loaded,
    a_model_within_a_module_gets_its_buffers,
    a_checkpoint_that_does_not_suit_is_refused_on_every_rank,
]
ON_FOUR = [a_folder_is_loaded_and_saved_on_two_axes]
