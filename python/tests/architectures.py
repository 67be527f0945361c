"""transformers' architectures as tiny traced models, beside one device.

Each trains along `tp` and along `dp`. The ZeRO stage, recompute, the plan with a compiled layer, and a plan for
inference take turns among them. Before a release, each also runs under every plan of `SWEEP`.
"""

import copy
import re
import warnings
from dataclasses import dataclass, field

import shardwright
import torch
import torch.distributed as dist
import transformers
from compare import SLOW_DEVICES, assert_same_step, assert_same_weights
from torch.distributed.fsdp import FSDPModule

import models

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64, "pad_token_id": 2}
DECODER = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 4, "head_dim": 8}
GROUPED = {**DECODER, "num_key_value_heads": 2}
ENCODER = {**SIZES, "intermediate_size": 48}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "pad_token_id": 2, "decoder_start_token_id": 2}
BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 2), ("ffn_dim", 48)]}


@dataclass
class Architecture:
    name: str
    config: dict = field(default_factory=dict)

    def build(self):
        kind = getattr(transformers, self.name)
        config = kind.config_class(**{"bos_token_id": 0, "eos_token_id": 1, **self.config})
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        config.initializer_range = 0.1
        torch.manual_seed(0)
        return kind(config).train()

    def batch(self, length):
        batch = models.padded(4, length, seed=length, vocabulary=64)
        if self.name.endswith("SequenceClassification"):
            batch["labels"] = torch.tensor([1, 0, 0, 1])
        if self.name.endswith("ImageClassification"):
            torch.manual_seed(length)
            return {"pixel_values": models.images(), "labels": torch.tensor([1, 0, 0, 1])}
        return batch


ALL = [
    Architecture("LlamaForCausalLM", {**GROUPED, "tie_word_embeddings": True}),
    Architecture("MistralForCausalLM", {**DECODER, "sliding_window": 5}),
    Architecture("Qwen2ForCausalLM", DECODER),
    Architecture("Qwen3ForCausalLM", DECODER),
    Architecture("GemmaForCausalLM", DECODER),
    Architecture("Gemma3ForCausalLM", {**GROUPED, "sliding_window": 5}),
    Architecture("PhiForCausalLM", ENCODER),
    Architecture("Phi3ForCausalLM", ENCODER),
    Architecture("Olmo2ForCausalLM", DECODER),
    Architecture("CohereForCausalLM", DECODER),
    Architecture("Starcoder2ForCausalLM", GROUPED),
    Architecture("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}),
    Architecture("Qwen3MoeForCausalLM", {**DECODER, **EXPERTS}),
    Architecture("GPT2LMHeadModel", SIZES),
    Architecture("GPTNeoXForCausalLM", ENCODER),
    Architecture("OPTForCausalLM", {**SIZES, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    Architecture("BloomForCausalLM", SIZES),
    Architecture("BertForMaskedLM", ENCODER),
    Architecture("RobertaForSequenceClassification", ENCODER),
    Architecture("DistilBertForMaskedLM", {**SIZES, "hidden_dim": 48}),
    Architecture("T5ForConditionalGeneration", {**SEQ2SEQ, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}),
    Architecture("BartForConditionalGeneration", {**SEQ2SEQ, **BART}),
    Architecture("ViTForImageClassification", {**ENCODER, "image_size": 8, "patch_size": 4}),
]


def check(architecture):
    reference = architecture.build()
    example, other = architecture.batch(16), architecture.batch(7)
    turn = ALL.index(architecture)
    along_tp = {"mesh": "tp=2", "cluster": SLOW_DEVICES, "dtype": "f32"}
    along_dp = {
        "mesh": "dp=2",
        "zero": [3, 1, 3, 2][turn % 4],
        "accumulate": 2,
        "recompute": ["none", "full"][turn % 2],
    }
    options = [along_tp, along_dp]
    plans = [None, None]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        dist.all_gather_object(plans, shardwright.plan(reference, example, train=True, **options[dist.get_rank()]))
    split, sharded = (shardwright.parallelize(copy.deepcopy(reference), plan) for plan in plans)

    assert "wiseParallel(" in plans[0].export("torch"), plans[0]
    assert all(isinstance(layer, FSDPModule) for layer in layers(sharded)), plans[1].export("torch")
    assert_same_step(sharded, reference, other)
    assert_same_step(split, reference, example)
    assert_same_step(split, reference, other)
    compiled = sharded if turn % 3 == 1 else split
    layers(compiled)[0].compile(backend="aot_eager")
    assert_same_step(compiled, reference, other)
    torch.compiler.reset()
    if turn % 3 == 2:
        served = shardwright.parallelize(copy.deepcopy(reference), shardwright.plan(reference, example, **along_tp))
        torch.testing.assert_close(served(**other).logits, reference(**other).logits, atol=2e-5, rtol=2e-4)

    # Whatever its names and ties, a checkpoint goes to transformers and comes back under another plan.
    shardwright.save_pretrained(split, architecture.name)
    assert_same_weights(type(reference).from_pretrained(architecture.name), reference)
    with torch.device("meta"):
        empty = type(reference)(reference.config)
    shardwright.load_pretrained(shardwright.parallelize(empty, plans[1]), architecture.name)
    assert_same_weights(empty, reference)


SEARCHED = {"ranks": 2, "train": True}
# On these devices the search splits whatever it can.
SPLIT = {"cluster": SLOW_DEVICES, "dtype": "f32"}
SWEEP = {
    "no constraints": SEARCHED,
    **{f"ZeRO {stage}": {"mesh": "dp=2", "train": True, "zero": stage} for stage in range(4)},
    "full recompute": {**SPLIT, "mesh": "tp=2", "train": True, "recompute": "full"},
    "accumulation": {**SPLIT, "train": True, "accumulate": 2},
    "inference": {"ranks": 2},
    "inference, split": {**SPLIT, "mesh": "tp=2"},
}


def sweep(architecture):
    reference = architecture.build()
    example, other = architecture.batch(16), architecture.batch(7)
    # Each rank makes half of the plans.
    names = list(SWEEP)[dist.get_rank() :: 2]
    halves = [None, None]
    dist.all_gather_object(halves, {name: shardwright.plan(reference, example, **SWEEP[name]) for name in names})
    for name, plan in (halves[0] | halves[1]).items():
        try:
            model = shardwright.parallelize(copy.deepcopy(reference), plan)
            assert_same = assert_same_step if SWEEP[name].get("train") else assert_same_logits
            assert_same(model, reference, example)
            assert_same(model, reference, other)
        except Exception as error:
            raise AssertionError(f"under the plan for {name}:\n{plan}") from error


@torch.no_grad()
def assert_same_logits(model, reference, batch):
    for part in shardwright.micro_batches(model, {**batch, "expected": reference(**batch).logits}):
        expected = part.pop("expected")
        torch.testing.assert_close(model(**part).logits, expected, atol=2e-5, rtol=2e-4)


def layers(model):
    return [module for name, module in model.named_modules() if re.fullmatch(r"\D+\.\d+", name)]
