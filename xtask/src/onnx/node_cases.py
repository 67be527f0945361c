"""Write the ONNX standard's own node tests into a folder: `python node_cases.py FOLDER`.

Each case gets a folder with `model.onnx`, and with `input.safetensors` and `output.safetensors` if all its tensors
have a supported type. `cases.json` lists the ops and the tolerances of each. The cases of the installed onnx
are written once.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "bool": "BOOL",
}


def as_array(value: Any) -> np.ndarray | None:
    """A tensor of a supported type, or None for all else, such as a sequence."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    is_tensor = isinstance(value, np.ndarray | np.generic)
    return np.asarray(value) if is_tensor and value.dtype.name in TYPES else None


def save(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """The safetensors package knows no bfloat16 in NumPy."""
    header, data = {}, b""
    for name, array in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": TYPES[array.dtype.name], "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def main(folder: Path) -> None:
    cases = []
    for case in load_model_tests(kind="node"):
        graph, own = case.model.graph, folder / case.name
        own.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, own / "model.onnx")
        inputs, outputs = case.data_sets[0]
        for name, declared, given in [("input", graph.input, inputs), ("output", graph.output, outputs)]:
            arrays = {value.name: array for value, one in zip(declared, given) if (array := as_array(one)) is not None}
            if len(arrays) == len(declared):
                save(own / f"{name}.safetensors", arrays)
        ops = sorted({node.op_type if node.domain == "" else f"{node.domain}.{node.op_type}" for node in graph.node})
        cases.append({"name": case.name, "ops": ops, "rtol": case.rtol, "atol": case.atol})
    (folder / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    written_by = Path(sys.argv[1]) / "onnx-version"
    if not written_by.exists() or written_by.read_text() != onnx.__version__:
        main(written_by.parent)
        written_by.write_text(onnx.__version__)
