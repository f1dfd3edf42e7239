"""Running the `tritonserver` that NVIDIA ships inside the nvidia-pytriton wheel."""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import numpy as np


class ServerError(OSError):
    """Triton cannot start, or has stopped."""


def check_usable() -> None:
    _installed("pytriton")
    if int(np.__version__.partition(".")[0]) >= 2:
        # It would load the model, and die on the first request.
        raise ServerError(
            f"the embedded Triton needs NumPy 1, not {np.__version__}; "
            "install Isotrope with its 'serve' extra, on Python 3.10 to 3.12"
        )


def binary() -> Path:
    return _installed("pytriton/tritonserver/bin/tritonserver")


def caches() -> Path:
    return _installed("pytriton/tritonserver/caches")


def assemble_backends(folder: Path) -> None:
    """The wheel keeps a stub for each Python apart from the backend, which wants it alongside."""
    root = _installed("pytriton/tritonserver")
    python = folder / "python"
    python.mkdir(parents=True)
    for name in ("libtriton_python.so", "triton_python_backend_utils.py"):
        shutil.copy(root / "backends/python" / name, python)  # Triton refuses a link that leads out
    stubs = root / "python_backend_stubs" / sysconfig.get_python_version()
    stub = Path(shutil.copy(stubs / "triton_python_backend_stub", python))
    stub.chmod(0o755)
    # The wheel has no native backends. Python ones of the same names take their place.
    for backend, stand_in in (("onnxruntime", "OnnxStandIn"), ("pytorch", "TorchStandIn")):
        (folder / backend).mkdir()
        entry = f"from isotrope.serving.stand_ins import {stand_in} as TritonPythonModel\n"
        (folder / backend / "model.py").write_text(entry, encoding="utf-8")


def environment() -> dict[str, str]:
    """Makes the stub's embedded Python this one. It finds a virtual environment through PATH."""

    def prepended(name: str, *folders: object) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    libraries = sysconfig.get_config_var("LIBDIR"), _installed("nvidia_pytriton.libs")
    return {
        **os.environ,
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", *libraries),
        "PATH": prepended("PATH", Path(sys.executable).parent),
        "OMP_WAIT_POLICY": "PASSIVE",  # instances share cores, so idle threads must not spin
        "PYTHONHOME": sys.base_prefix,
        "PYTHONDONTWRITEBYTECODE": "1",  # serving leaves the repository as it was
    }


def _installed(path: str) -> Path:
    try:
        return Path(str(metadata.distribution("nvidia-pytriton").locate_file(path)))
    except metadata.PackageNotFoundError:
        raise ServerError(
            "nvidia-pytriton is missing; install Isotrope with its 'serve' extra"
        ) from None
