"""Outputs that appear whole or not at all."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def check_parents(target: Path) -> Path:
    """Returns the nearest that exists."""
    nearest = next(parent for parent in target.resolve().parents if parent.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write {target}: {nearest} is a file")
    return nearest


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to write a file or folder at, which replaces `target` if the block succeeds.

    Enter it before long work, so that a place that cannot be written fails at once.
    """
    target = target.resolve()
    nearest = check_parents(target)
    # On the target's file system, so that the last step is a rename.
    with tempfile.TemporaryDirectory(prefix=".isotrope-", dir=nearest) as scratch:
        draft = Path(scratch, f"new{target.suffix}")
        yield draft
        target.parent.mkdir(parents=True, exist_ok=True)
        if draft.is_dir() and target.is_dir():
            target.rename(Path(scratch, "replaced"))
        draft.replace(target)


@contextmanager
def text_report(target: str | Path | None, suffix: str) -> Iterator[Callable[[str], object]]:
    """A function that records a report, which is saved to `target` if there is one."""
    if target is None:
        yield lambda report: None
        return
    path = Path(target)
    if path.is_dir() or (path.exists() and path.suffix.lower() != suffix):
        raise FileExistsError(f"{path} exists and is not a {suffix} file, so no report replaces it")
    with staged(path) as draft:
        yield lambda report: draft.write_text(report, encoding="utf-8", errors="replace")


@contextmanager
def json_report(target: str | Path | None) -> Iterator[Callable[[object], object]]:
    with text_report(target, ".json") as write:
        yield lambda report: write(json.dumps(report, indent=2) + "\n")
