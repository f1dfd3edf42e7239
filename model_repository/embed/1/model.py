"""Triton's entry point. It runs the serving code that was exported with this model."""

import sys
from pathlib import Path

# Triton puts this folder last on the path, where an installed Isotrope would win over it.
sys.path.insert(0, str(Path(__file__).with_name("runtime")))

from isotrope.serving.backend import EmbeddingModel as TritonPythonModel

__all__ = ["TritonPythonModel"]
