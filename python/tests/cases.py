"""The plans that are applied under torchrun, by the number of ranks."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import models


@dataclass
class Case:
    model: Callable
    options: dict
    batch: Callable = models.tokens
    traced: bool = False
    code: tuple = ()
    """What the exported code must hold, so that the case tests what it is named for."""
    absent: tuple = ()
    tolerance: float = 2e-4
    counts: bool = True
    """CommDebugMode cannot watch a backward pass through an op in place."""


TIED = partial(models.language, tie_word_embeddings=True, pad_token_id=2)
BIASED = partial(models.language, attention_bias=True, mlp_bias=True, vocab_size=121)
SEQUENCE = {"...input_layernorm": "sequence_parallel", "...post_attention_layernorm": "sequence_parallel"}
GATED = {"blocks.*.up": "colwise", "blocks.*.gate": "colwise", "blocks.*.down": "rowwise"}
TP, FSDP = ("ColwiseParallel(", "RowwiseParallel("), ("fully_shard",)


def train(**options):
    return {"train": True, "accumulate": 1, **options}


def smollm2(ranks):
    # Three KV heads can be dealt to three ranks, and not to two.
    heads = ('q_proj": ColwiseParallel()',)
    split = {"code": TP + heads} if ranks == 3 else {"code": TP, "absent": heads}
    batch = partial(models.tokens, ranks, 12)
    return {
        "smollm2_tp": Case(models.smollm2, train(recipe="tp"), batch, tolerance=2e-3, **split),
        "smollm2_fsdp": Case(models.smollm2, train(recipe="fsdp"), batch, code=("stage 3",), tolerance=2e-3),
    }


def traced(model, batch, options, **more):
    return Case(model, options, batch, traced=True, **more)


def drawn(seed):
    """A few random styles, around which the search must make all else fit."""
    dice = random.Random(seed)
    modules = ["model.embed_tokens", "lm_head", *(f"model.layers.{{}}.{name}_proj" for name in ("mlp.up", "mlp.down"))]
    modules += [f"model.layers.{{}}.self_attn.{name}_proj" for name in "qko"]
    kinds = ["colwise", "rowwise", "colwise(output=R)", "replicate@tp"]
    styles = {name.format(dice.choice("01*")): dice.choice(kinds) for name in dice.sample(modules, 3)}
    for name, style in styles.items():
        if style == "colwise" and name.endswith(("embed_tokens", "o_proj", "down_proj")):
            styles[name] = "colwise(output=R)"
    options = train(recompute=dice.choice(["none", "full"])) if seed % 3 else {}
    return Case(partial(models.language, mlp_bias=True), {"mesh": "tp=2", "styles": styles, **options})


CASES = {
    2: {
        **smollm2(2),
        "tp_inference": Case(TIED, {"recipe": "tp"}, code=(*TP, '"lm_head": ')),
        "fsdp_inference": Case(TIED, {"recipe": "fsdp"}, code=FSDP),
        "some_weights_sharded": Case(models.language, {"mesh": "dp=2", "param_memory": 250_000}, code=("whole",)),
        "biases_and_an_odd_vocabulary": Case(BIASED, train(recipe="tp", styles={"lm_head": "colwise"}), code=TP),
        "sequence_parallel": Case(TIED, train(recipe="tp", styles=SEQUENCE, recompute="full"), code=("SequenceP",)),
        "qwen3": Case(partial(models.language, "Qwen3"), train(recipe="tp"), code=("sequence_dim=2",)),
        "gpt2": Case(models.gpt2, train(mesh="tp=2", styles={"lm_head": "colwise(output=R)"}), code=TP),
        **{f"zero{n}": Case(TIED, train(mesh="dp=2", zero=n, accumulate=2), code=FSDP) for n in range(4)},
        "bf16": Case(TIED, train(recipe="fsdp", dtype="bf16"), code=("MixedPrecision",), tolerance=0.1),
        "searched_for_gpus": Case(TIED, {"train": True, "cluster": "h100:2", "dtype": "f32"}),
        "traced_transformer": traced(
            partial(models.language, "Gemma", num_key_value_heads=4),
            models.tokens,
            {"mesh": "tp=2", "styles": {"...[qkv]_proj": "colwise", "...o_proj": "rowwise"}},
            code=('q_proj": ColwiseParallel()',),
        ),
        "net_tp": traced(models.Net, models.images, train(mesh="tp=2", styles=GATED), code=TP),
        "net_fsdp": traced(models.Net, models.images, train(recipe="fsdp", recompute="full"), code=("checkpoint",)),
        "mlp_under_a_budget": traced(models.mlp, models.rows, {"mesh": "tp=2", "param_memory": 16_000}, code=TP),
        "awkward": traced(models.Awkward, models.rows, train(mesh="tp=2", param_memory=22_000), code=("Parallel(",)),
        "awkward_fsdp": traced(models.Awkward, models.rows, train(recipe="fsdp"), absent=("twins",)),
        "hostile": traced(models.Hostile, models.rows, train(mesh="tp=2", param_memory=10_500), code=TP),
        **{f"drawn{seed}": drawn(seed) for seed in range(8)},
    },
    3: {
        **smollm2(3),
        "mlp_before_a_release": traced(models.mlp, models.rows, train(mesh="tp=3", param_memory=11_500), code=TP),
    },
    4: {
        "tp": Case(TIED, train(mesh="dp=2,tp=2", recipe="tp"), code=(*TP, "_whole")),
        "fsdp": Case(TIED, train(mesh="rep=2,dp=2", zero=3), code=('mesh["rep", "dp"]',)),
        "replicated_twice": Case(TIED, train(mesh="rep=2,dp=2", zero=0), code=("(4, 1)",)),
        "both": Case(TIED, train(mesh="dp=2,tp=2", recipe="fsdp+tp"), code=(*TP, "stage 3")),
        "both_in_inference": Case(TIED, {"mesh": "dp=2,tp=2", "recipe": "fsdp+tp"}, code=TP + FSDP),
        "everything": Case(
            BIASED,
            train(
                mesh="dp=2,tp=2",
                recipe="fsdp+tp",
                styles={**SEQUENCE, "lm_head": "colwise(output=R)", "model.embed_tokens": "rowwise(output=S1)"},
                recompute="full",
                accumulate=2,
            ),
            code=(*TP, "SequenceP", "checkpoint", "stage 3"),
        ),
        "in_place": traced(
            models.in_place,
            models.sequences,
            train(mesh="dp=2,tp=2", styles={"0": "colwise", "2": "rowwise"}, zero=3),
            code=("torch.clone",),
            counts=False,
        ),
        "net": traced(models.Net, models.images, train(mesh="dp=2,tp=2", styles=GATED, zero=3), code=TP + FSDP),
    },
}
