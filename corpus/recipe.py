"""Which training rows to make from the data."""

from dataclasses import dataclass

POSITIVES = (
    "aliases",
    "descriptions",
    "relations",
    "mentions",
    "neighbours",
    "synonyms",
    "perturbations",
)


@dataclass(frozen=True)
class Recipe:
    positives: tuple[str, ...] | None = None  # None: what suits the data
    siblings: int = 0  # the most graph siblings that a row gets as explicit negatives
    seed: int = 0

    def __post_init__(self) -> None:
        if self.positives is not None and not (
            self.positives and set(self.positives) <= set(POSITIVES)
        ):
            raise ValueError(
                f"positives={self.positives!r}; choose one or more of {', '.join(POSITIVES)}"
            )
        if self.siblings < 0:
            raise ValueError(f"siblings={self.siblings}; use 0 or more")


AUTOMATIC = Recipe()
