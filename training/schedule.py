"""How far a run has come, the learning rate there, and what falls due."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Moment(NamedTuple):
    progress: float  # from 0 to 1
    epochs_done: float


@dataclass
class Schedule:
    """Ends after `steps` or `limit_s`, whichever is first, with the rate decayed either way."""

    steps: int
    warmup: float
    limit_s: float | None = None
    steps_done: int = 0
    elapsed_s: float = 0.0
    started_s: float = 0.0  # spent before the first step
    reserved_s: float = 0.0  # to be left after the last
    progress: float = 0.0
    _parts_begun: dict[str, int] = field(default_factory=dict)

    def tick(self, elapsed_s: float) -> None:
        """The loop reads the clock, so that every rank sees the same time."""
        self.elapsed_s = elapsed_s
        if not self.steps_done:
            self.started_s = elapsed_s
        by_time = 0.0
        if self.limit_s is not None:
            span_s = max(1e-9, self.limit_s - self.started_s - self.reserved_s)
            by_time = (elapsed_s - self.started_s) / span_s
        self.progress = min(1.0, max(self.progress, self.steps_done / self.steps, by_time))

    @property
    def rate_factor(self) -> float:
        """Linear up, then linear down, read mid-step so that the first step counts too."""
        progress = max(self.progress, (self.steps_done + 0.5) / self.steps)
        if progress < self.warmup:
            return progress / self.warmup
        return (1 - progress) / (1 - self.warmup)

    def part(self, parts: int) -> int:
        """Which of so many equal parts of the run this is, from 0."""
        return min(parts - 1, int(self.progress * parts))

    def begins_part(self, purpose: str, parts: int) -> bool:
        """True once for each part that the run enters."""
        before = self._parts_begun.get(purpose)
        self._parts_begun[purpose] = self.part(parts)
        return before != self.part(parts)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
