"""Saves a seeded mixture of experts, and prints transformers' greedy tokens and its times on two threads as JSON."""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def generate(model: Any, prompt: list[int], steps: int) -> tuple[list[int], list[float]]:
    """The tokens, and the milliseconds that each took."""
    ids, cache = prompt, None
    tokens, times = [], []
    for _ in range(steps + 1):
        start = time.perf_counter()
        result = model(torch.tensor([ids]), past_key_values=cache, logits_to_keep=1)
        ids, cache = [int(result.logits[0, -1].argmax())], result.past_key_values
        times.append(1e3 * (time.perf_counter() - start))
        tokens += ids
    return tokens, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder")
    for name in ["prefill", "decode", "repeats"]:
        parser.add_argument(name, type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    model: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**arguments.config), dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    # With small embeddings, attention makes all tokens alike, and they choose the same few experts.
    model.get_input_embeddings().weight.normal_()
    model.save_pretrained(arguments.folder)
    del model

    prompt = [(37 * index + 11) % 1000 + 100 for index in range(arguments.prefill)]
    model = AutoModelForCausalLM.from_pretrained(arguments.folder, dtype=torch.float32)
    modes = {}
    for mode in ["eager", "grouped_mm"]:
        model.set_experts_implementation(mode)
        tokens, _ = generate(model, prompt, arguments.decode)
        runs = [generate(model, prompt, arguments.decode)[1] for _ in range(arguments.repeats)]
        modes[mode] = {
            "prefill_ms": statistics.median(times[0] for times in runs),
            "decode_ms_per_token": statistics.median(step for times in runs for step in times[1:]),
        }
    print(json.dumps({"tokens": tokens, "modes": modes}))


if __name__ == "__main__":
    main()
