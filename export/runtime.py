"""The copy of the serving code that makes a repository self-contained."""

from importlib.resources import files
from pathlib import Path

_MODULES = {
    "contract": "__init__ engine manifest parameters probes tensors",
    "encoder": """
        __init__ characters compiled_tokenizer flat flat_batch fused heads kernels packing pooling
        tokens""",
    "serving": """
        __init__ backend cores cpu_engine embedder fused_engine onnx_engine openvino_engine
        requests steps torch_engine""",
}
_ENTRY = '''\
"""Triton's entry point. It runs the serving code that was exported with this model."""

import sys
from pathlib import Path

# Triton puts this folder last on the path, where an installed Isotrope would win over it.
sys.path.insert(0, str(Path(__file__).with_name("runtime")))

from isotrope.serving.{module} import {model} as TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


def write_runtime(folder: Path, module: str, model: str) -> None:
    """A version keeps the code that it was checked with, whatever is installed later."""
    root = folder / "runtime" / "isotrope"
    paths = [f"{package}/{name}.py" for package in _MODULES for name in _MODULES[package].split()]
    architectures = files("isotrope.encoder.architectures").iterdir()
    paths += [f"encoder/architectures/{f.name}" for f in architectures if f.name.endswith(".py")]
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(packaged(*path.split("/", 1)))
    (root / "__init__.py").touch()  # so that no installed part of Isotrope joins this package
    (folder / "model.py").write_text(_ENTRY.format(module=module, model=model), encoding="utf-8")


def packaged(package: str, file: str) -> bytes:
    return (files(f"isotrope.{package}") / file).read_bytes()
