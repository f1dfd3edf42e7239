"""The choices of an export."""

import re
from dataclasses import dataclass

from isotrope.contract.layout import is_step
from isotrope.contract.tensors import DEFAULT_MODEL
from isotrope.export.targets import CONTAINERS, TARGETS, Target

MIN_DEFAULT_INSTANCES = 2  # with one, the batcher oversleeps more: see `serving.scheduling`
CHOICES = {
    "backend": ("python", "onnxruntime", "pytorch"),
    "target": tuple(TARGETS),
    "precision": ("auto", "fp32", "fp16", "bf16", "fp8", "int8"),
    "container": tuple(CONTAINERS),
}
_RANGES = {
    "execution_count": (1, 256),
    "max_windows": (1, 128),
    "max_length": (8, 2**20),
    "matryoshka": (2, 2**16),
}


class ExportError(ValueError):
    """An export that was refused. Nothing was written."""


def check_name(name: str) -> None:
    # It goes into paths, URLs, deployment files and the shell command that starts Triton's stub.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise ExportError(
            f"--name {name!r} must be 1 to 100 ASCII letters, digits, '_', '.' or '-', "
            "starting with a letter or digit"
        )
    if is_step(name):
        raise ExportError(f"--name {name} has the form that is kept for the steps of ensembles")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    name: str = DEFAULT_MODEL
    backend: str = "python"
    target: str = "cpu"
    precision: str = "auto"
    execution_count: int | None = None  # None: by the model and the target
    container: str | None = None  # None: the newest that the target runs
    max_length: int | None = None  # None: the model's
    max_windows: int = 1
    matryoshka: int | None = None  # the fewest dimensions that callers may ask for
    gateway: bool = False  # whether the deployment files include it
    response_cache: bool = False
    tensorrt: bool = False
    image: str | None = None  # without a tag. None: made from the name
    replace: bool = False  # whether the name may pass to another vector space

    def __post_init__(self) -> None:
        check_name(self.name)
        for option, choices in CHOICES.items():
            if (chosen := getattr(self, option)) not in (*choices, None):
                raise ExportError(f"--{option} {chosen} is not one of {', '.join(choices)}")
        for option, (low, high) in _RANGES.items():
            if (chosen := getattr(self, option)) is not None and not low <= chosen <= high:
                raise ExportError(f"--{option.replace('_', '-')} {chosen} must be {low} to {high}")
        if self.image and not re.fullmatch(
            r"([\w.-]+:\d+/)?[a-z0-9][a-z0-9._/-]*", self.image, re.A
        ):
            raise ExportError(f"--image {self.image!r} must be an image's name, without a tag")
        if conflict := self._conflict():
            raise ExportError(conflict)

    @property
    def hardware(self) -> Target:
        return TARGETS[self.target]

    @property
    def instance_count(self) -> int:
        return self.execution_count or MIN_DEFAULT_INSTANCES

    @property
    def container_tag(self) -> str:
        return self.container or self.hardware.container

    @property
    def runtime(self) -> str:
        """The library that runs the graph."""
        if self.backend == "python":
            return "torch" if self.hardware.gpu else "openvino"
        return "torch" if self.backend == "pytorch" else "onnxruntime"

    @property
    def eight_bits(self) -> bool:
        return self.precision in ("fp8", "int8")

    @property
    def precisions(self) -> list[str]:
        """Those to try, fastest first."""
        if self.precision != "auto":
            return [self.precision]
        if not self.hardware.gpu:
            # Only our own backend can see, at load, whether the CPU has bf16.
            return ["bf16", "fp32"] if self.backend == "python" else ["fp32"]
        bf16 = self.hardware.bf16 and self.runtime == "torch"
        return ["fp16", "bf16", "fp32"] if bf16 else ["fp16", "fp32"]

    def _conflict(self) -> str | None:
        if self.precision == "bf16" and not self.hardware.bf16:
            return f"--precision bf16 is missing from a {self.target}; use fp16"
        if self.precision == "bf16" and self.runtime == "onnxruntime":
            return "--precision bf16 lacks kernels in ONNX Runtime; use fp16, or another --backend"
        if self.precision == "int8" and (self.hardware.gpu or self.runtime == "torch"):
            return "--precision int8 needs --target cpu, and the python or onnxruntime backend"
        if self.precision == "fp8" and not (self.hardware.fp8 and self.backend == "python"):
            return "--precision fp8 needs --target l4 or h100, and the python backend"
        if self.target == "v100" and self.container_tag != "24.10":
            return f"--container {self.container} has no V100 support; 24.10 is the last with it"
        if self.tensorrt and not (self.backend == "onnxruntime" and self.hardware.gpu):
            return "--tensorrt needs --backend onnxruntime and a GPU's --target"
        if self.tensorrt and self.target == "v100":
            return (
                "--tensorrt has no V100 support after TensorRT 10.4, which the containers are past"
            )
        return None
