"""Trains a Llama with PyTorch on gloo, in f32 with one thread a rank, and prints losses and times as JSON.

Every step takes all lines of the data, which must be equally long. The ranks share them equally under fully_shard. With
--first-stage-layers, two ranks are the stages of a 1F1B pipeline, and each line is a micro-batch.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoModelForCausalLM

# It leaves a step's gradients, and returns this rank's term of the loss.
ForwardBackward = Callable[[], torch.Tensor]


def mean_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def fully_sharded(model: Any, ids: torch.Tensor) -> ForwardBackward:
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    own = ids.chunk(ranks)[dist.get_rank()]

    def forward_backward() -> torch.Tensor:
        loss = mean_loss(model(own[:, :-1], use_cache=False).logits, own[:, 1:])
        torch.autograd.backward(loss)
        return loss.detach() / ranks

    return forward_backward


class Half(torch.nn.Module):
    """One of two stages. Both keep the embedding, which the head is tied to."""

    def __init__(self, model: Any, is_first: bool, cut: int) -> None:
        super().__init__()
        self.model = model
        self.is_first = is_first
        layers = model.model.layers
        model.model.layers = layers[:cut] if is_first else layers[cut:]
        if is_first:
            model.model.norm = torch.nn.Identity()

    def forward(self, x: torch.Tensor) -> Any:
        if self.is_first:
            return self.model.model(x, use_cache=False).last_hidden_state
        return self.model(inputs_embeds=x, use_cache=False).logits


def pipelined(model: Any, ids: torch.Tensor, cut: int) -> ForwardBackward:
    rank = dist.get_rank()
    stage = PipelineStage(Half(model, rank == 0, cut), rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, len(ids), loss_fn=mean_loss)

    def forward_backward() -> torch.Tensor:
        losses: list[torch.Tensor] = []
        if rank == 0:
            schedule.step(ids[:, :-1].contiguous())
        else:
            schedule.step(target=ids[:, 1:], losses=losses, return_outputs=False)
        dist.all_reduce(model.model.embed_tokens.weight.grad)
        return torch.stack(losses).detach().mean() if losses else torch.zeros(())

    return forward_backward


def train(rank: int, arguments: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=arguments.ranks)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    ids = torch.tensor([json.loads(line)["input_ids"] for line in arguments.data.read_text().splitlines()])
    cut = arguments.first_stage_layers
    forward_backward = fully_sharded(model, ids) if cut is None else pipelined(model, ids, cut)
    # The fused update is PyTorch's fastest on a CPU, and not its default.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=arguments.lr, fused=True)

    losses, seconds = [], []
    for _ in range(arguments.steps):
        dist.barrier()
        start = time.perf_counter()
        loss = forward_backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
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
    parser.add_argument("--first-stage-layers", type=int)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(train, (arguments, f"{folder}/store"), nprocs=arguments.ranks, start_method="fork")


if __name__ == "__main__":
    main()
