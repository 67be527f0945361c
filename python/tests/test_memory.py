"""`peak_bytes` beside PyTorch's own tracker. The models have real widths, and most have few layers."""

import pytest
import shardwright
import tracker
import transformers

GIB = 2**30
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
EXPERTS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
LATENT = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 10944}
LATENT |= {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
LLAMA = ("llama", {**LLAMA_8B, "vocab_size": 128256})
FSDP = {"recipe": "fsdp", "accumulate": 1}

# A family with its sizes, the ranks, the batch, the sequence, and what is fixed. The rest of a size is transformers' default.
IN_EVERY_RUN = {
    "zero_3": (LLAMA, 8, 8, 8192, FSDP),
    "zero_1": (LLAMA, 8, 16, 2048, {"mesh": "dp=8", "zero": 1, "accumulate": 2}),
    "tp_and_recompute": (LLAMA, 8, 4, 4096, {"mesh": "dp=2,tp=4", "recipe": "fsdp+tp", "recompute": "full"}),
    "lora": (LLAMA, 2, 2, 4096, {"lora_rank": 16}),
}
BEFORE_A_RELEASE = {
    "default": (("llama", {**LLAMA[1], "num_hidden_layers": 32}), 8, 16, 8192, {}),
    "zero_0_tied": (("llama", {"hidden_size": 2048, "tie_word_embeddings": True}), 8, 8, 2048, {"recipe": "ddp"}),
    "zero_2": (LLAMA, 8, 16, 2048, {"mesh": "dp=8", "zero": 2, "accumulate": 2}),
    "recompute": (("llama", {}), 8, 32, 2048, {**FSDP, "recompute": "full"}),
    "few_tokens": (("llama", LLAMA_70B), 8, 8, 512, FSDP),
    "lora_sharded": (("llama", {}), 2, 8, 2048, {**FSDP, "lora_rank": 16, "recompute": "full"}),
    "qwen3_tp": (("qwen3", LLAMA_8B), 8, 2, 4096, {"mesh": "tp=8", "recipe": "tp", "accumulate": 1}),
    "qwen2": (("qwen2", LLAMA_8B), 8, 16, 4096, {}),
    "mistral_window": (("mistral", {}), 8, 8, 8192, FSDP),
    "gemma2": (("gemma2", {}), 8, 8, 4096, FSDP),
    "gemma3": (("gemma3_text", {}), 8, 8, 4096, {}),
    "phi3": (("phi3", {}), 8, 8, 4096, FSDP),
    "olmo2": (("olmo2", {}), 8, 8, 4096, FSDP),
    "mixtral": (("mixtral", {}), 8, 8, 4096, {}),
    "qwen3_moe": (("qwen3_moe", EXPERTS), 8, 8, 4096, FSDP),
    "deepseek_v2": (("deepseek_v2", LATENT), 8, 8, 4096, FSDP),
    "gpt_oss": (("gpt_oss", {"num_local_experts": 32}), 8, 8, 2048, FSDP),
}
CASES = IN_EVERY_RUN | {f"{name}_before_a_release": case for name, case in BEFORE_A_RELEASE.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_within_a_twentieth_of_the_trackers(name):
    (family, sizes), ranks, batch, seq, options = CASES[name]
    config = transformers.AutoConfig.for_model(
        family, **{"num_hidden_layers": 4, "max_position_embeddings": 8192, **sizes}
    )
    plan = shardwright.plan(config, cluster=f"h100:{ranks}", train=True, batch=batch, seq=seq, **options)
    tracked = tracker.peak(tracker.build(config, options.get("lora_rank")), plan, ranks, batch, seq)
    print(
        f"{name}: {plan.peak_bytes / GIB:.2f} GiB, which is {plan.peak_bytes / tracked['Total']:.3f} of the tracker's"
    )
    assert plan.peak_bytes == pytest.approx(tracked["Total"], rel=0.05), tracked
    # A process can use 73.6 GiB of an H100.
    assert tracked["Total"] < 73.6 * GIB
