"""Export real models, and save what onnxruntime makes of seeded inputs: `python real_models.py FOLDER NAME...`.

Each gets a folder with `model.onnx`, `input.safetensors` and `output.safetensors`. What is there already is kept.
A name is `minilm-xenova`, or one of resnet18, distilgpt2, vit and smollm2 with `-dynamo` or `-legacy` for the exporter.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

LANGUAGE_MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# Other sizes than those of the export, and ones that neither 2 nor 3 ranks divide.
BATCH, TOKENS = 5, 23


def export(name: str, exporter: str, path: Path) -> None:
    import timm
    import torch
    import transformers

    class Logits(torch.nn.Module):
        """Tensor in, tensor out. It puts `m.` before every name."""

        def __init__(self, model: torch.nn.Module, **options: Any) -> None:
            super().__init__()
            self.m, self.options = model, options

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.m(x, **self.options).logits

    x, axes = torch.zeros(2, 3, 224, 224), {0: "batch"}
    if name in LANGUAGE_MODELS:
        causal = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODELS[name], dtype=torch.float32)
        model, x, axes = Logits(causal, use_cache=False), torch.randint(999, (2, 16)), {0: "batch", 1: "seq"}
    elif name == "vit":
        model = Logits(transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"))
    else:
        model = timm.create_model(f"{name}.a1_in1k", pretrained=True)
    dynamo = {"dynamic_shapes": (axes,), "verbose": False}
    options = dynamo if exporter == "dynamo" else {"dynamo": False, "dynamic_axes": {"x": axes}}
    torch.onnx.export(model.eval(), (x,), str(path), input_names=["x"], output_names=["logits"], **options)


def seeded_inputs(session: onnxruntime.InferenceSession) -> dict[str, np.ndarray]:
    random, inputs = np.random.default_rng(0), {}
    for given in session.get_inputs():
        if given.type == "tensor(float)":
            inputs[given.name] = random.standard_normal((BATCH, *given.shape[1:]), dtype=np.float32)
        elif given.name == "attention_mask":
            inputs[given.name] = (np.arange(TOKENS) < TOKENS - 4 * np.arange(BATCH)[:, None]).astype(np.int64)
        else:
            inputs[given.name] = random.integers(2 if given.name == "token_type_ids" else 30000, size=(BATCH, TOKENS))
    return inputs


def prepare(folder: Path) -> None:
    model = folder / "model.onnx"
    if (folder / "output.safetensors").exists():
        return
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        name, exporter = folder.name.split("-")
        if exporter == "xenova":
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), model)
        else:
            export(name, exporter, model)
    session = onnxruntime.InferenceSession(model)
    inputs = seeded_inputs(session)
    save_file(inputs, folder / "input.safetensors")
    names = [output.name for output in session.get_outputs()]
    save_file(dict(zip(names, session.run(None, inputs))), folder / "output.safetensors")


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    for asked in sys.argv[2:]:
        prepare(Path(sys.argv[1]) / asked)
