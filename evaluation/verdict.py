"""The figures in plain words: what is wrong, what to do, and where to cut similarities off."""

import math
from dataclasses import replace

import numpy as np

from isotrope.evaluation.figures import Figures
from isotrope.evaluation.geometry import Geometry
from isotrope.evaluation.metrics import METRICS, full_label, shown
from isotrope.evaluation.ranking import Cosines
from isotrope.evaluation.results import Evaluation, Sights, Verdict

LIGHTRAG_CUT_OFF = 0.2

_CONE_FROM = 0.5  # the median cosine of random pairs
# An effective rank is low under this many directions, and this share of those possible.
_LOW_RANK, _LOW_RANK_SHARE = 20, 0.2
# The first of these that was measured stands for the task, which goes well from this value.
_GOOD = {"similarity.spearman": 0.7, "linking.mrr": 0.6, "types.knn": 0.8}
_ENOUGH_TO_JUDGE = 30
_MATCHES_KEPT = 0.95
_STRANGERS_PASSED = 0.01

_FINE_TUNE = "Fine-tune on this data with `isotrope train`"
_HEADLINES_AND_REMEDIES = {
    "healthy": ("The vectors are well spread", "The geometry needs no remedy."),
    "weak": (
        "The vectors are well spread, but often rank the wrong answer first",
        "Collapse is not the cause. Read the worst errors in the report, then train on more "
        "pairs like them, or start from a larger base.",
    ),
    "cone": (
        "The vectors lie in a narrow cone",
        "A cone alone harms no ranking, but it defeats fixed cut-offs. Use the one below, or "
        "spread the space with `isotrope train`.",
    ),
    "weak cone": (
        "The vectors lie in a narrow cone, and often rank the wrong answer first",
        f"{_FINE_TUNE}. The directions are there, so spreading them alone gains little: "
        "--whiten shows how much.",
    ),
    "low rank": (
        "The vectors have really lost rank",
        "No cut-off or whitening brings lost directions back. Check the pooling, then train from "
        "the base with more varied pairs, a lower learning_rate or orthogonal_weight = 1.",
    ),
}


def main_task(figures: Figures) -> str | None:
    return next((name for name in _GOOD if name in figures), None)


def diagnose(geometry: Geometry, figures: Figures, sights: Sights) -> Verdict:
    possible = len(sights.spectrum)
    low_rank = geometry.effective_rank < min(_LOW_RANK, _LOW_RANK_SHARE * possible)
    cone = geometry.cosine_median > _CONE_FROM
    task = main_task(figures)
    judged = task is not None and (figures[task].count or 0) >= _ENOUGH_TO_JUDGE
    weak = task is not None and judged and figures[task].value < _GOOD[task]
    diagnosis = "low rank" if low_rank else [["healthy", "weak"], ["cone", "weak cone"]][cone][weak]
    headline, remedy = _HEADLINES_AND_REMEDIES[diagnosis]
    if judged and not weak:
        ending = ", but still do this task" if low_rank else ", but still rank well"
        headline += ", and rank well" if diagnosis == "healthy" else ending
    findings = [
        f"Random pairs have cosines from {geometry.cosine_low:.2f} to {geometry.cosine_high:.2f}. "
        f"The variance fills about {geometry.effective_rank:.0f} of {possible:,} possible "
        f"directions, so rank is {'lost' if low_rank else 'not lost'}."
    ]
    if task is None:
        findings.append("No task could be scored, so this says nothing about ranking.")
    else:
        findings.append(
            f"{full_label(task)} is {shown(task, figures[task].value)} on {figures[task].count:,} "
            + (
                f"items, where {_GOOD[task]} counts as good."
                if judged
                else "items: too few to judge."
            )
        )
    return Verdict(diagnosis, f"{headline}.", findings, remedy, *_cut_off(sights))


def compared(after: Evaluation, before: Evaluation, before_name: str) -> Evaluation:
    """`after`, with its changes from `before` and what they mean."""
    changes = {
        name: figure - before.figures[name]
        for name, figure in after.figures.items()
        if name in before.figures and METRICS[name].better
    }
    task = main_task(changes)
    if task is None:
        finding = f"No task was scored for both, so nothing shows that it beats {before_name}."
    else:
        judged = (changes[task].count or 0) >= _ENOUGH_TO_JUDGE
        opening = ["not clearly better or worse than", "better than", "WORSE than"]
        low, high = (shown(task, end, signed=True) for end in changes[task].interval or ())
        finding = (
            f"It is {opening[changes[task].sign * judged]} {before_name}: {full_label(task)} "
            f"changes by {shown(task, changes[task].value, signed=True)} ({low} to {high})."
        )
    if worse := [name for name, change in changes.items() if change.sign < 0 and name != task]:
        finding += f" It is clearly worse at: {'; '.join(map(full_label, worse))}."
    advice = after.verdict.cut_off_advice
    advice += f" With {before_name}, it keeps {_kept(before.sights, LIGHTRAG_CUT_OFF)}."
    verdict = replace(
        after.verdict, findings=[finding, *after.verdict.findings], cut_off_advice=advice
    )
    return replace(after, changes=changes, verdict=verdict)


def _cut_off(sights: Sights) -> tuple[float, str]:
    """Rounded to the side that keeps its promise."""
    if len(sights.true_cosines) >= _ENOUGH_TO_JUDGE:
        exact = float(np.quantile(sights.true_cosines, 1 - _MATCHES_KEPT, method="lower"))
        value, basis = math.floor(1000 * exact) / 1000, ""
    else:
        exact = float(np.quantile(sights.random_cosines, 1 - _STRANGERS_PASSED, method="higher"))
        value, basis = math.ceil(1000 * exact) / 1000, " With too few true matches, it is a guess."
    return value, (
        f"Cut similarities off at {value:.3f}, which keeps {_kept(sights, value)}.{basis} "
        f"LightRAG's default of {LIGHTRAG_CUT_OFF} keeps {_kept(sights, LIGHTRAG_CUT_OFF)}."
    )


def _kept(sights: Sights, cut_off: float) -> str:
    def share(cosines: Cosines) -> str:
        return f"{(cosines >= cut_off).mean():.1%}"

    true = f"{share(sights.true_cosines)} of true matches and " if len(sights.true_cosines) else ""
    return f"{true}{share(sights.random_cosines)} of random pairs"
