"""Times ResNet-18 and MiniLM in onnxruntime or PyTorch on 2 threads, and prints each case's milliseconds as JSON.

A case is a file of inputs, FOLDER/NETWORK_BATCH.safetensors, and its output is written beside it under the peer's name.
Each peer imports just what it needs, so that no other library's threads compete with it.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

THREADS = 2
Inputs = dict[str, Any]
Pass = Callable[[], Any]


def minilm_file() -> str:
    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def resnet() -> Any:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def resnet_file(folder: Path) -> str:
    path = folder / "resnet18.onnx"
    if not path.exists():
        import torch

        example, axes = (torch.zeros(1, 3, 224, 224),), {"input": {0: "batch"}}
        torch.onnx.export(resnet(), example, path, input_names=["input"], dynamic_axes=axes, dynamo=False)
    return str(path)


def in_onnxruntime(is_minilm: bool, inputs: Inputs, folder: Path) -> Iterator[Pass]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    path = minilm_file() if is_minilm else resnet_file(folder)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    yield lambda: session.run(None, inputs)[0]


def in_pytorch(is_minilm: bool, inputs: Inputs, _: Path) -> Iterator[Pass]:
    """The eager model, and for the ResNet also its faster layout of channels last."""
    import torch
    from transformers import AutoModel

    torch.set_num_threads(THREADS)
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    model: Any = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval() if is_minilm else resnet()
    with torch.inference_mode():
        if is_minilm:
            yield lambda: model(**tensors).last_hidden_state.numpy()
            return
        yield lambda: model(tensors["input"]).numpy()
        model.to(memory_format=torch.channels_last)
        images = tensors["input"].contiguous(memory_format=torch.channels_last)
        yield lambda: model(images).numpy()


def measure(arguments: argparse.Namespace, case: Path) -> float:
    """The median milliseconds of the peer's fastest way to run a case."""
    ways = in_onnxruntime if arguments.peer == "onnxruntime" else in_pytorch
    medians = []
    for forward in ways(case.stem.startswith("MiniLM"), load_file(case), arguments.folder):
        save_file({"output": forward()}, case.with_suffix(f".{arguments.peer}"))
        seconds: list[float] = []
        while len(seconds) < arguments.passes or sum(seconds) < arguments.seconds:
            start = time.perf_counter()
            forward()
            seconds.append(time.perf_counter() - start)
        medians.append(1e3 * statistics.median_high(seconds))
    return min(medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["onnxruntime", "PyTorch"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passes", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    arguments = parser.parse_args()
    cases = sorted(arguments.folder.glob("*.safetensors"))
    print(json.dumps({case.stem: measure(arguments, case) for case in cases}))


if __name__ == "__main__":
    main()
