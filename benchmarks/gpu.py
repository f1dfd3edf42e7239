"""Everything that needs a GPU, with no network: the CUDA tests, then both comparisons."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from random_weights import SHAPES, write_entities, write_model

from isotrope.corpus import read
from isotrope.export.targets import TARGETS

HERE = Path(__file__).parent
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
PARTS = ("tests", "embedding", "training")


def nearest_target() -> str:
    capability = torch.cuda.get_device_capability()
    oldest = {(9, 0): "h100", (8, 9): "l4", (8, 6): "a10", (8, 0): "a100", (7, 5): "t4"}
    return next((name for least, name in oldest.items() if capability >= least), "v100")


def cuda_test_files() -> list[Path]:
    """Others import what a GPU machine may lack, and would stop pytest before it ran any."""
    files = sorted(HERE.parent.glob("tests/**/test_*.py"))
    return [file for file in files if "mark.cuda" in file.read_text(encoding="utf-8")]


def build_commands(
    options: argparse.Namespace, data: str, models: dict[str, str]
) -> dict[str, list[str | Path]]:
    """Return Python's arguments for each step. Training uses the first of `models`."""
    commands: dict[str, list[str | Path]] = {}
    if "tests" in options.parts:
        commands["tests"] = ["-m", "pytest", "-q", "-m", "cuda", *cuda_test_files()]
    if "embedding" in options.parts:
        target = options.target or ("h100" if options.rehearse else nearest_target())
        flags = ["--target", target, "--server-python", options.server_python]
        flags += ["--rehearse"] if options.rehearse else []
        for name, model in models.items():
            script = HERE / "gpu_embedding.py"
            commands[f"embedding, {name}"] = [script, data, "--model", model, *flags]
    if "training" in options.parts:
        flags = ["--data", data, "--model", next(iter(models.values()))]
        flags += ["--peer-python", options.peer_python, "--peer-attention", "sdpa"]
        if options.rehearse:
            flags += ["--batch-size=8", "--steps=2", "--discarded-steps=1", "--rounds=1"]
        else:
            flags += ["--batch-size=256", "--steps=40", "--discarded-steps=10"]
        commands["training"] = [HERE / "training_speed.py", *flags]
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: each of --architectures, with random weights")
    parser.add_argument("--architectures", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--data", help="a graph with aliases; default: 80,000 made-up entities")
    parser.add_argument("--target", choices=TARGETS, help="default: the nearest to this GPU")
    parser.add_argument("--server-python", default=sys.executable, help="one with NumPy 1")
    parser.add_argument("--peer-python", default=sys.executable, help="one with `datasets`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rehearse", action="store_true", help="the same steps, tiny, on a CPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU")
    with tempfile.TemporaryDirectory() as scratch:
        data = options.data or f"{scratch}/graph"
        if not options.data:
            write_entities(Path(data), 80_000)
        models = {options.model: options.model}
        if not options.model:
            print("Random weights: speeds hold, and cosines say little of a real model")
            texts = list(read(data).documents().values())
            models = {name: f"{scratch}/{name}" for name in options.architectures}
            for name, model in models.items():
                write_model(Path(model), texts, name, tiny=options.rehearse)
        failed = []
        for name, command in build_commands(options, data, models).items():
            print(f"\n== {name}", flush=True)
            if subprocess.run([sys.executable, *command], env=os.environ | OFFLINE).returncode:
                failed.append(name)  # and the others still run
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nAll parts ran")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
