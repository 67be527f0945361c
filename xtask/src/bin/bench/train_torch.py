"""Trains a Llama with PyTorch's fully_shard on gloo, in f32 with one thread a rank, and prints losses and times as JSON.

Every step takes all lines of the data, which must be equally long, and the ranks share them equally.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM


def train(rank: int, arguments: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=arguments.ranks)
    mesh = init_device_mesh("cpu", (arguments.ranks,))
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    # The fused update is PyTorch's fastest on a CPU, and not its default.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=arguments.lr, fused=True)

    rows = [json.loads(line)["input_ids"] for line in arguments.data.read_text().splitlines()]
    ids = torch.tensor(rows).chunk(arguments.ranks)[rank]
    losses, seconds = [], []
    for _ in range(arguments.steps):
        dist.barrier()
        start = time.perf_counter()
        logits = model(ids[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        seconds.append(time.perf_counter() - start)
        losses.append(total.item() / arguments.ranks)
    if rank == 0:
        print(json.dumps({"losses": losses, "seconds": seconds}, allow_nan=False), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(train, (arguments, f"{folder}/store"), nprocs=arguments.ranks, start_method="fork")


if __name__ == "__main__":
    main()
