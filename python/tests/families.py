"""The built-in families and frozen weights under plans from their configs, beside one device."""

from functools import partial
from pathlib import Path

import shardwright
import torch
import transformers
from cases import TIED
from compare import assert_same_step, assert_same_weights, pair

import models

FIXTURES = Path(__file__).parents[2] / "models/tests/fixtures/families"
NAMES = [
    "deepseek_v2",
    "deepseek_v3",
    "gemma2",
    "gemma3",
    "glm4_moe",
    "gpt_oss",
    "mixtral",
    "olmo2",
    "olmoe",
    "phi3",
    "qwen3_moe",
]


def a_family_trains_like_one_device(name):
    config = transformers.AutoConfig.from_pretrained(FIXTURES / name).get_text_config()
    batch = models.padded(4, 12, seed=0, vocabulary=config.vocab_size)
    build = partial(
        transformers.AutoModelForCausalLM.from_config, config, dtype=torch.float32, experts_implementation="eager"
    )
    for options in ({"recipe": "fsdp"}, {"mesh": "tp=2", "recipe": "tp"}):
        assert_same_step(*pair(build, **options), batch, tolerance=2e-4)


def an_adapter_trains_like_one_device_and_the_rest_stays_frozen():
    import peft

    def build():
        return peft.get_peft_model(TIED(), peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))

    batch = models.padded(4, 12, seed=0)
    for options in (
        {"recipe": "fsdp", "accumulate": 2},
        {"recipe": "ddp", "recompute": "full"},
        {"mesh": "tp=2", "recipe": "tp"},
    ):
        model, reference = pair(build, **options)
        for _ in range(2):
            assert_same_step(model, reference, batch)
            for one in (model, reference):
                torch.optim.SGD(one.parameters(), lr=0.1).step()
        assert_same_weights(model, reference, 2e-5)


def frozen_weights_have_no_state():
    def build():
        model = models.language()
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
        return model

    batch = models.padded(4, 12, seed=0)
    trained = sum(weight.numel() for weight in build().parameters() if weight.requires_grad)
    for sizes in ({"batch": 4, "seq": 12}, {"example_inputs": batch}):
        plan = shardwright.plan(build(), train=True, recipe="ddp", **sizes)
        assert plan.report["training"]["optimizer_bytes"] == 8 * trained
    assert_same_step(*pair(build, recipe="fsdp"), batch)


WORK = {f"family_{name}": partial(a_family_trains_like_one_device, name) for name in NAMES}
WORK |= {
    one.__name__: one
    for one in (an_adapter_trains_like_one_device_and_the_rest_stays_frozen, frozen_weights_have_no_state)
}
