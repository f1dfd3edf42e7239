"""How the `python` backend runs its graph. `isotrope tune` chooses these."""

from dataclasses import dataclass

from isotrope.contract.parameters import Parameters

CPU_ENGINES = ("auto", "openvino", "onnxruntime")
TOKEN_BUDGETS = {"cpu": 1024, "cuda": 16_384}

_POSSIBLE_BUDGETS = range(16, 2**17 + 1)


class UnsupportedPrecisionError(NotImplementedError):
    """The engine or the hardware lacks a precision, so the next one in the manifest is used."""


@dataclass(frozen=True)
class EngineSettings(Parameters):
    engine: str = CPU_ENGINES[0]  # a GPU's is selected at load
    token_budget: int | None = None  # of a forward pass; on a CPU, for each of its threads

    def __post_init__(self) -> None:
        if self.engine not in CPU_ENGINES:
            raise ValueError(f"the engine {self.engine} is not one of {', '.join(CPU_ENGINES)}")
        if self.token_budget is not None and self.token_budget not in _POSSIBLE_BUDGETS:
            raise ValueError(f"token_budget={self.token_budget!r} must be 16 to 131072")
