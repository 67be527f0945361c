"""Gives our exports to Megatron's own argument checks and to torchtitan's config classes. It needs no GPU.

Each plan of `plans.txt` is made and exported by the command. The framework must accept it, and must then have the
degrees and the batch of the plan.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

# What a user adds to Megatron's flags.
USERS_FLAGS = "--mock-data --tokenizer-type NullTokenizer --train-iters 10 --lr 1e-4"
# The version of Transformer Engine that Megatron is told of. That package cannot be imported without a GPU.
TRANSFORMER_ENGINE = "2.19.0"
# Its kernels, of which Megatron checks only that they are there.
KERNELS = {
    "models.common.embeddings.rope_utils": ["fused_apply_rotary_pos_emb"],
    "transformer.moe.moe_utils": [
        "fused_permute",
        "fused_permute_with_probs",
        "fused_sort_chunks_by_index",
        "fused_sort_chunks_by_index_with_probs",
        "fused_unpermute",
    ],
}


def megatron(text: str, ranks: int, preset: str) -> dict[str, int]:
    from megatron.training import argument_utils, arguments
    from packaging.version import Version

    flags = " ".join(line for line in text.splitlines() if not line.startswith("#"))
    queues = text.partition("CUDA_DEVICE_MAX_CONNECTIONS=")[2].split()[0]
    major = {"a100-80g": 8, "b200": 10, "gb200": 10}.get(preset, 9)
    with (
        mock.patch.dict(os.environ, WORLD_SIZE=str(ranks), CUDA_DEVICE_MAX_CONNECTIONS=queues),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *shlex.split(f"{flags} {USERS_FLAGS}")]),
        mock.patch.object(arguments, "get_device_arch_version", return_value=major),
        mock.patch("torch.cuda.get_device_capability", return_value=(major, 0)),
        mock.patch("megatron.core.utils.get_te_version", return_value=Version(TRANSFORMER_ENGINE)),
        contextlib.ExitStack() as stack,
    ):
        for module, names in KERNELS.items():
            stack.enter_context(mock.patch.multiple(f"megatron.core.{module}", **dict.fromkeys(names, mock.DEFAULT)))
        given = arguments.validate_args(arguments.parse_args())
        config = argument_utils.core_transformer_config_from_args(given)
    return {
        "dp": given.data_parallel_size,
        "tp": config.tensor_model_parallel_size,
        "cp": config.context_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "ep": config.expert_model_parallel_size,
        "tokens": given.global_batch_size * given.seq_length,
    }


def torchtitan(text: str, ranks: int, preset: str) -> dict[str, int]:
    module: dict[str, Any] = {}
    exec(text, module)  # noqa: S102  It is what the command has just exported.
    with mock.patch.dict(os.environ, WORLD_SIZE=str(ranks)):
        config = module["recipe"]()
    degrees = config.parallelism
    return {
        "dp": degrees.data_parallel_replicate_degree * degrees.data_parallel_shard_degree,
        "tp": degrees.tensor_parallel_degree,
        "cp": degrees.context_parallel_degree,
        "pp": degrees.pipeline_parallel_degree,
        "ep": degrees.expert_parallel_degree,
        "tokens": config.training.num_tokens_per_train_step,
    }


def check(command: str, words: list[str], folder: Path) -> None:
    def output(*words: str) -> str:
        return subprocess.run([command, *words], stdout=subprocess.PIPE, text=True, check=True).stdout

    def value(flag: str) -> str:
        return words[words.index(flag) + 1]

    plan = str(folder / "plan.json")
    report = json.loads(output("plan", *words, "--train", "--json", "-o", plan))
    preset, ranks = value("--cluster").split(":")[:2]
    accept = {"megatron": megatron, "torchtitan": torchtitan}[value("--target")]
    text = output("export", plan, "--to", value("--target"))
    with contextlib.redirect_stdout(io.StringIO()):
        found = accept(text, int(ranks), preset)
    planned = report["degrees"] | {"tokens": int(value("--batch")) * int(value("--seq"))}
    if found != planned:
        raise ValueError(f"the framework has {found}, and the plan has {planned}")


def main(command: str) -> int:
    lines = Path(__file__).with_name("plans.txt").read_text().splitlines()
    refused = 0
    for line in (line for line in lines if line and not line.startswith("#")):
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(command, line.split(), Path(folder))
                print(f"accepted: {line}", flush=True)
            except (Exception, SystemExit):  # noqa: BLE001  A framework refuses in any way, and argparse exits.
                refused += 1
                print(f"REFUSED: {line}\n{traceback.format_exc(limit=-2)}", flush=True)
    return 1 if refused else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
