"""What a served model says about itself, in the parameters of its Triton config."""

from dataclasses import dataclass

from isotrope.contract.parameters import Parameters


@dataclass(frozen=True)
class Traits(Parameters):
    prompts: tuple[str, ...] = ("query", "document")  # every model answers to these two names
    asymmetric: bool = True  # whether those two are stated. If not, both sides take the default
    matryoshka: tuple[int, ...] = ()  # the widths that its vectors were trained to be cut to
    holdout: float | None = None  # the share of its data that training by Isotrope left unseen
    request_size: int = 64  # texts that a client should send in one request of a large call

    @property
    def retrieval_prompts(self) -> tuple[str | None, str | None]:
        """Their names, for queries and for documents."""
        return ("query", "document") if self.asymmetric else (None, None)
