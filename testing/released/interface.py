"""Checks that the released flags, JSON fields and Python names are all still there, in the same shape.

    python interface.py check COMMAND FILE...    fails if a line of a FILE no longer holds
    python interface.py list COMMAND             prints the lines that hold for this COMMAND

COMMAND is the `shardwright` program, and the Python package is the one that `import shardwright` finds.
Each line is one promise. Additions break none, unless callers must now give something that they did not have to.
"""

import importlib
import inspect
import json
import re
import shlex
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = Path(__file__).resolve().parents[2] / "models/tests/fixtures/llama3"
SMALL = "MODEL --ranks 2 --batch 2 --seq 8"
# Between them, these print every optional field. Later ones read what earlier ones wrote.
RUNS = [
    f"plan {SMALL} --recipe tp --style model.layers.*.mlp.up_proj=rowwise -o plan.json",
    f"plan {SMALL} --train --print-after zero",
    f"plan {SMALL} --train --zero 3 -o train.json",
    f"plan {SMALL} --train --recipe ddp --recompute full -o other.json",
    f"plan {SMALL} --mesh tp=2 --target torch -o torch.json",
    "plan llama-3.1-8b --cluster h100:2 --mesh tp=2 --memory 8GiB -o memory.json",
    "plan llama-3.1-8b --cluster h100:2 --mesh tp=2 --param-memory 7.6GiB -o weights.json",
    "explain plan.json --why model.layers.*.mlp.up_proj --against torch.json",
    "explain train.json --why model.norm --against other.json",
    "explain memory.json --why model.layers.*.mlp.up_proj",
    "explain weights.json --why model.layers.*.mlp.up_proj",
    "export torch.json --to torch",
    f"verify {SMALL}",
    "generate MODEL --ranks 2 --prompt shards --max-new-tokens 2",
    "run MODEL --ranks 2 --input in.safetensors --output out.safetensors",
    f"partition {SMALL} -o parts",
    "train MODEL --ranks 2 --data data.jsonl --steps 1",
    "cost all-reduce --bytes 1MiB --cluster h100:8",
    "calibrate --ranks 1",
]
# These fail, with the exit status beside them.
FAILING_RUNS = {"plan no-such-preset": 2, f"plan {SMALL} --memory 1KiB": 1, f"verify {SMALL} --memory 1KiB": 1}
# The objects whose keys are data, such as the names of weights, and not fields.
MAPS = {"files", "layouts", "outputs", "placements", "recompute", "zero"}
FLAG = re.compile(r"^ {2,6}(?:(-\w), )?(--[\w-]+)(?: (<[^>]+>(?:\.\.\.)?))?", re.MULTILINE)


def flags(program: str) -> Iterator[str]:
    """Each command's flags and positional arguments, from its help."""

    def help_of(*words: str) -> str:
        return subprocess.run([program, *words, "-h"], capture_output=True, text=True, check=True).stdout

    for short, long, _ in FLAG.findall(help_of()):
        yield f"flag shardwright {long}"
        if short:
            yield f"flag shardwright {short} is {long}"
    listed = help_of().split("Commands:")[1].split("\n\n")[0]
    for command in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        if command == "help":
            continue
        text = help_of(command)
        for short, long, value in FLAG.findall(text):
            takes = "" if not value else " VALUE..." if value.endswith("...") else " VALUE"
            yield f"flag {command} {long}{takes}"
            if short:
                yield f"flag {command} {short} is {long}"
            for choice in value.strip("<>.").split("|") if "|" in value else []:
                yield f"flag {command} {long} takes {choice}"
        usage = text.split("Usage: ")[1].split("\n")[0]
        for required in re.findall(r"(--[\w-]+) <", usage):
            yield f"needs {command} {required}"
        positionals = re.findall(r"<[^>]+>", re.sub(r"--[\w-]+ <[^>]+>", "", usage))
        yield f"flag {command} has {len(positionals)} required positional arguments"


def shapes(path: str, value: Any) -> Iterator[str]:
    """The path and the type of all that a JSON value holds. A null says only that its field is there."""
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    yield path if value is None else f"{path}: {names[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from shapes(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from shapes(f"{path}.*" if path.rsplit(".", 1)[-1] in MAPS else f"{path}.{key}", item)


def json_fields(program: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
        header = json.dumps({"input_ids": {"dtype": "I32", "shape": [1, 2], "data_offsets": [0, 8]}}).encode()
        (folder / "in.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<2i", 1, 2))
        for line in [*RUNS, *FAILING_RUNS]:
            words = [str(MODEL) if word == "MODEL" else word for word in shlex.split(line)]
            ran = subprocess.run([program, *words, "--json"], cwd=folder, capture_output=True, text=True, check=False)
            if ran.returncode != FAILING_RUNS.get(line, 0):
                print(f"`shardwright {line}` ended with {ran.returncode}: {ran.stderr}", file=sys.stderr)
                yield f"needs other arguments than `{line}`"
                continue
            yield from shapes(f"json {words[0]} ", json.loads(ran.stdout))


def parameters(name: str, function: Any) -> Iterator[str]:
    yield f"python {name} is a function"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield f"python {name} takes any arguments from {place} on"
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"python {name} takes {parameter.name} at {place}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"python {name} takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            yield f"needs {name} {parameter.name}"
        else:
            yield f"python {name} has the default {parameter.name}={parameter.default!r}"


def python_names() -> Iterator[str]:
    package = importlib.import_module("shardwright")
    for name in package.__all__:
        value = getattr(package, name)
        if inspect.isfunction(value):
            yield from parameters(name, value)
        elif inspect.isclass(value):
            yield from (f"python {name} is a {base.__name__}" for base in value.__mro__)
            for member, inner in inspect.getmembers(value):
                if member.startswith("__") and member != "__init__" and inspect.isfunction(inner):
                    yield f"python {name} has {member}"
                elif member.startswith("_"):
                    continue
                elif isinstance(inner, property):
                    yield f"python {name}.{member} is a property"
                elif inspect.isfunction(inner) or inspect.ismethod(inner):
                    yield from parameters(f"{name}.{member}", inner)
        else:
            yield f"python {name} is a {type(value).__name__}"


def broken(released: set[str], current: set[str]) -> list[str]:
    """The promises that no longer hold, and whatever a released command or function newly needs."""
    # A field that was null may now have a value.
    fields = {line.rsplit(": ", 1)[0] for line in current if line.startswith("json ")}
    gone = [f"gone or changed: {line}" for line in released - current - fields if not line.startswith("needs ")]
    known = {line.split()[1] for line in released} | {"other"}
    new = [line for line in current - released if line.startswith("needs ")]
    needed = [line for line in new if line.split()[1] in known]
    return sorted(gone) + sorted(f"newly {line}" for line in needed)


def main(task: str, program: str, *files: str) -> int:
    program = str(Path(program).resolve())
    current = {*flags(program), *json_fields(program), *python_names()}
    if task == "list":
        print("\n".join(sorted(current)))
        return 0
    released = {line for file in files for line in Path(file).read_text().splitlines()}
    faults = broken(released, current)
    print("\n".join(faults) or f"all {len(released)} promises of flags, JSON fields and Python names hold")
    return 1 if faults or not released else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
