"""What a student gains in speed over its teacher, and what it keeps, on texts that it never saw."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from isotrope.corpus import Linking
from isotrope.encoder.devices import fast_dtype
from isotrope.encoder.model import Encoder
from isotrope.evaluation.geometry import sample_of
from isotrope.evaluation.likeness import NEIGHBOURS, neighbour_recall
from isotrope.evaluation.linking import rank_answers
from isotrope.training.measuring import Measuring
from isotrope.training.ranks import Ranks

SCORE_TO_KEEP = 0.98

_QUERIES, _CANDIDATES = 3000, 10_000
_COMPARED_TEXTS = 2000
_TIMED_TEXTS, _TIMED_ROUNDS = 256, 3
_RESAMPLES = 1000


@dataclass(frozen=True)
class TaskScores:
    queries: int
    candidates: int
    teacher_mrr: float
    student_mrr: float
    kept: float
    kept_interval: tuple[float, float]  # 95%, by a paired bootstrap
    kept_on_teachers_index: float  # the student's queries against the teacher's candidates


@dataclass(frozen=True)
class Exam:
    teacher_layers: int
    student_layers: int
    speed_up: float
    mean_cosine: float | None  # None with no held-out text
    neighbour_recall: float | None
    task: TaskScores | None  # None with no held-out query

    def __str__(self) -> str:
        lines = [
            f"With {self.student_layers} of {self.teacher_layers} layers, the student is "
            f"{self.speed_up:.1f} times as fast as its teacher, in PyTorch on this machine."
        ]
        if self.mean_cosine is not None:
            lines.append(
                f"On unseen texts, its mean cosine to the teacher is {self.mean_cosine:.3f}."
            )
        if self.neighbour_recall is not None:
            lines.append(
                f"It finds {self.neighbour_recall:.0%} of the teacher's nearest neighbours."
            )
        if (task := self.task) is None:
            return "\n".join([*lines, "The data has no held-out queries, so no task was scored."])
        low, high = task.kept_interval
        return "\n".join(
            [
                *lines,
                f"It keeps {task.kept:.1%} ({low:.1%} to {high:.1%}) of the teacher's linking MRR: "
                f"{task.student_mrr:.3f} against {task.teacher_mrr:.3f}, for {task.queries:,} "
                f"queries among {task.candidates:,} candidates.",
                f"Against the teacher's stored vectors, its queries keep "
                f"{task.kept_on_teachers_index:.1%}.",
            ]
        )


def examine(
    teacher: Encoder,
    student: Encoder,
    task: Linking,
    unseen: Sequence[str],
    on_note: Callable[[str], object],
) -> Exam:
    """`unseen` are documents that the student was not trained on."""
    dtype = fast_dtype(teacher.device)
    both = [Measuring(encoder, dtype, Ranks(), on_note) for encoder in (teacher, student)]
    compared = list(sample_of(unseen, _COMPARED_TEXTS))
    exact, own = (each.documents(compared) for each in both)
    return Exam(
        teacher_layers=teacher.depth,
        student_layers=student.depth,
        speed_up=_speed_up(both, sample_of(task.candidates, _TIMED_TEXTS)),
        mean_cosine=float((exact * own).sum(axis=1).mean()) if compared else None,
        neighbour_recall=neighbour_recall(exact, own) if len(compared) > 3 * NEIGHBOURS else None,
        task=_scores(both, task.sample(_QUERIES, _CANDIDATES)) if task.queries else None,
    )


def _speed_up(both: Sequence[Measuring], texts: list[str]) -> float:
    def seconds(measuring: Measuring) -> float:
        started = time.perf_counter()
        measuring.documents(texts)
        return time.perf_counter() - started

    return median(seconds(both[0]) / seconds(both[1]) for _ in range(_TIMED_ROUNDS))


def _scores(both: Sequence[Measuring], task: Linking) -> TaskScores:
    (asked, stored), (own_asked, own_stored) = (
        (each.queries(task.queries), each.documents(task.candidates)) for each in both
    )
    teacher, student, mixed = (
        1 / rank_answers(*sides, task.answers)
        for sides in ((asked, stored), (own_asked, own_stored), (own_asked, stored))
    )
    draws = np.random.default_rng(0).integers(len(teacher), size=(_RESAMPLES, len(teacher)))
    low, high = np.percentile(student[draws].mean(1) / teacher[draws].mean(1), [2.5, 97.5]).tolist()
    return TaskScores(
        *(len(task.queries), len(task.candidates), float(teacher.mean()), float(student.mean())),
        kept=float(student.mean() / teacher.mean()),
        kept_interval=(low, high),
        kept_on_teachers_index=float(mixed.mean() / teacher.mean()),
    )
