"""The model card: what a model was trained on, how, and what it scored."""

import json
from pathlib import Path

from isotrope.training.loop import TrainingRun


def verdict(run: TrainingRun) -> str:
    scores = run.validation
    if scores is None:
        return "This run had no validation queries, so nothing shows that it beats its base."
    change = (
        f"Validation MRR went from {scores.base_mrr:.3f} to {scores.best_mrr:.3f} "
        f"({scores.queries:,} queries, {scores.candidates:,} candidates), "
        f"at step {scores.best_step:,} of {run.steps:,}."
    )
    if scores.best_mrr < scores.base_mrr:
        return f"This model is WORSE than its base: keep using the base. {change}"
    return change


def write_card(
    folder: Path, base: str, data: str, summary: str, run: TrainingRun, exam: str | None = None
) -> None:
    """`exam` is a distilled model's.

    Names and prompts are the user's text, so they stand only in JSON, in indented blocks.
    """
    hub_name = None if Path(base).exists() else base
    sources = {"base": hub_name or Path(base).resolve().name, "data": Path(data).resolve().name}
    settings = run.config.model_dump(exclude_defaults=True)
    lines = [
        "---",
        *([f"base_model: {json.dumps(hub_name)}"] if hub_name else []),
        "pipeline_tag: sentence-similarity",
        "tags: [isotrope]",
        "---",
        "",
        f"# A text encoder {'distilled' if exam else 'fine-tuned'} by Isotrope",
        "",
        "## Data",
        "",
        *_block(sources),
        "",
        f"The data has {summary}. The run saw {run.pairs:,} pairs in {run.steps:,} steps and "
        f"{run.seconds / 60:.1f} minutes, and held out {run.config.holdout:.0%} for testing.",
        "",
        "## Scores",
        "",
        exam or verdict(run),
        *(f"\nWarning: {warning}." for warning in run.warnings),
        "",
        "## Settings",
        "",
        "Those not listed are at their defaults; `isotrope.json` has them all.",
        "",
        *_block(settings),
    ]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _block(fields: object) -> list[str]:
    return [f"    {line}" for line in json.dumps(fields, indent=2, ensure_ascii=False).splitlines()]
