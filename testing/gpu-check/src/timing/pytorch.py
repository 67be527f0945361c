"""Time attention and a Llama in eager PyTorch, with fused attention and a fused AdamW.

The one argument is the task, as JSON. It runs on the first GPU, or on the CPU if PyTorch has none, and says which.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.width = hidden // config["num_attention_heads"]
        shared = self.width * config["num_key_value_heads"]
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, n, bias=False) for n in (hidden, shared, shared, hidden))
        self.gate, self.up = (nn.Linear(hidden, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, hidden, bias=False)
        self.before, self.between = (nn.RMSNorm(hidden, config["rms_norm_eps"]) for _ in range(2))

    def forward(self, x: Tensor, turn: Callable[[Tensor], Tensor], cache: Tensor | None, start: int) -> Tensor:
        normed, end = self.before(x), start + x.shape[1]
        q, k, v = (f(normed).unflatten(2, (-1, self.width)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = turn(q), turn(k)
        if cache is not None:
            cache[0, :, :, start:end], cache[1, :, :, start:end] = k, v
            k, v = cache[:, :, :, :end]
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=start == 0, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.between(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config["vocab_size"], config["hidden_size"])
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.width = config["hidden_size"] // config["num_attention_heads"]
        self.frequencies = config["rope_theta"] ** (-torch.arange(0, self.width, 2) / self.width)

    def forward(self, ids: Tensor, caches: Tensor | None = None, start: int = 0) -> Tensor:
        """With a cache, the last token's logits alone."""
        angles = torch.arange(start, start + ids.shape[1])[:, None] * self.frequencies
        x, sine, cosine = self.embedding(ids), angles.sin(), angles.cos()

        def turn(heads: Tensor) -> Tensor:
            a, b = heads.chunk(2, -1)
            return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1).to(heads.dtype)

        for index, layer in enumerate(self.layers):
            x = layer(x, turn, None if caches is None else caches[index], start)
        return functional.linear(self.norm(x if caches is None else x[:, -1:]), self.embedding.weight)


def median(work: Callable[[int], Tensor], count: int) -> float:
    """Each result is fetched, as ours are, which waits for the GPU. The first warms up."""
    seconds = []
    for index in range(count):
        start = time.perf_counter()
        work(index).cpu()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def time_attention(sizes: list[int], width: int, decoding: int, dtype: torch.dtype, count: int) -> dict[str, float]:
    """With gradients, it is a step of SGD on master weights in f32, as ours is."""
    tokens, heads, kv_heads = sizes
    masters = [torch.randn(1, tokens, n, width, requires_grad=True) for n in (heads, kv_heads, kv_heads)]
    narrow = [master.detach().to(dtype) for master in masters]
    cached = [torch.randn(decoding, tokens, kv_heads, width, dtype=dtype) for _ in range(2)]
    query = torch.randn(decoding, 1, heads, width, dtype=dtype)
    optimizer = torch.optim.SGD(masters, fused=True)

    def attend(operands: list[Tensor]) -> Tensor:
        q, k, v = (operand.transpose(1, 2) for operand in operands)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True).mean()

    def step(_: int) -> Tensor:
        optimizer.zero_grad()
        loss = attend([master.to(dtype) for master in masters])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return {
        "forward": median(lambda _: attend(narrow), count),
        "with gradients": median(step, count),
        "decoding": median(lambda _: attend([query, *cached]), count),
    }


def time_llama(config: dict[str, Any], tokens: int, steps: int, dtype: torch.dtype, count: int) -> dict[str, float]:
    model, ids = Llama(config), torch.arange(tokens)[None] % 199
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(_: int) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype):
            loss = functional.cross_entropy(model(ids)[0], ids[0].roll(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    times = {"training step": median(step, count)}
    model.to(dtype)
    shape = (config["num_hidden_layers"], 2, 1, config["num_key_value_heads"], tokens + steps, model.width)
    caches = torch.zeros(shape, dtype=dtype)
    with torch.no_grad():
        times["prefill"] = median(lambda _: model(ids, caches), count)
        times["decode"] = median(lambda index: model(ids[:, :1], caches, tokens + index).argmax(-1), steps)
    return times


def main() -> None:
    task = json.loads(sys.argv[1])
    work, count = task["work"], 1 + task["repeats"]
    dtype = {"bf16": torch.bfloat16, "f16": torch.float16}[task["dtype"]]
    torch.set_default_device(DEVICE)
    times: dict[str, Any]
    if "llama" in work:
        times = time_llama(work["llama"], work["tokens"], work["steps"], dtype, count)
    else:
        sizes, decoding = work["attention"], work["decoding"]
        times = {str(width): time_attention(sizes, width, decoding, dtype, count) for width in work["widths"]}
    print(json.dumps({**times, "peer": f"eager PyTorch {torch.__version__} on {DEVICE}"}))


if __name__ == "__main__":
    main()
