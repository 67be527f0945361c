"""Gives our commands to the argument parsers of vLLM and SGLang. It needs no GPU, and starts no server.

Each deployment of `deployments.txt` is sized and exported by the command. A shell runs its script with a stand-in for the
server. The engine must accept those words, and must then have the degrees of the deployment.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

STAND_INS = """vllm() { printf '%s\\0' "$@"; }; python3() { shift 2; vllm "$@"; }"""
VARIABLES = {"MODEL": "checkpoint", "NODE_RANK": "1", "HEAD": "localhost"}


def vllm(words: list[str]) -> dict[str, int]:
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    # The parser asks for a device only to show its defaults.
    platforms.current_platform = CpuPlatform()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve = ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    given = parser.parse_args(words)
    serve.validate(given)
    if given.quantization is not None:
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

        if given.quantization not in QUANTIZATION_METHODS:
            raise ValueError(f"vLLM has no quantization {given.quantization}")
    stage = given.data_parallel_size * given.tensor_parallel_size
    return {
        "dp": given.data_parallel_size,
        "tp": given.tensor_parallel_size,
        "pp": given.pipeline_parallel_size,
        "ep": stage if given.enable_expert_parallel else 1,
    }


def sglang(words: list[str]) -> dict[str, int]:
    from sglang.srt.server_args import prepare_server_args

    given = prepare_server_args(words)
    return {
        "dp": given.dp_size * given.attn_dp_size,
        "tp": given.tp_size // given.attn_dp_size,
        "pp": given.pp_size,
        "ep": given.ep_size,
    }


def check(command: str, flags: list[str], target: str, folder: Path) -> None:
    def output(*words: str, **variables: str) -> str:
        return subprocess.run(words, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout

    plan = str(folder / "plan.json")
    best = json.loads(output(command, "size", *flags, "--target", target, "--json", "-o", plan))["best"]
    script = output(command, "export", plan, "--to", target)
    pools = {"decode": best} | ({"prefill": best["prefill"]} if best["disaggregated"] else {})
    for name, pool in pools.items():
        words = output("sh", "-c", f"{STAND_INS}\n{script}", POOL=name, **VARIABLES).split("\0")[:-1]
        found = {"vllm": vllm, "sglang": sglang}[target](words) | {"cp": 1}
        if found != pool["degrees"]:
            raise ValueError(f"the engine has {found}, and the deployment has {pool['degrees']}")


def main(command: str) -> int:
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    lines = Path(__file__).with_name("deployments.txt").read_text().splitlines()
    refused = 0
    for line in (line for line in lines if line and not line.startswith("#")):
        for target in ("vllm", "sglang"):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    check(command, line.split(), target, Path(folder))
                    print(f"accepted by {target}: {line}", flush=True)
                except (Exception, SystemExit):  # noqa: BLE001  An engine refuses in any way, and argparse exits.
                    refused += 1
                    print(f"REFUSED by {target}: {line}\n{traceback.format_exc(limit=-2)}", flush=True)
    return 1 if refused else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
