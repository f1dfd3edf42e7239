"""What `train` and `distill` share: the output folder, the ranks and the progress bar."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from isotrope.encoder.model import Encoder
from isotrope.training.checkpoints import RunFolder, run_folder
from isotrope.training.ranks import Ranks, joined_ranks
from isotrope.training.record import RECORD_FILE, recorded_holdout
from isotrope.workflows.outputs import check_parents, staged
from isotrope.workflows.progress import SHARE, progress


@dataclass(frozen=True)
class Workplace:
    out: Path
    overwrite: bool
    ranks: Ranks
    folder: RunFolder | None  # only the leading rank has one

    @contextmanager
    def progress_bar(self, title: str) -> Iterator[Callable[[float, str], None]]:
        with progress(title, total=1.0, bar_format=SHARE, disable=not self.ranks.leads) as bar:

            def on_progress(share: float, note: str) -> None:
                bar.set_postfix_str(note, refresh=False)
                bar.update(share - bar.n)

            yield on_progress

    @contextmanager
    def saving(self, encoder: Encoder) -> Iterator[Path]:
        """The model's folder, to add to before it takes the place of `out`."""
        assert self.folder is not None
        with staged(self.out) as draft:
            encoder.save(draft)
            yield draft
            shutil.copytree(self.folder.logs, draft / self.folder.logs.name)
            _check_output(self.out, self.overwrite)  # it may have been taken during the run


@contextmanager
def workplace(out: Path, overwrite: bool) -> Iterator[Workplace]:
    with ExitStack() as stack:
        ranks, folder = stack.enter_context(joined_ranks()), None
        if ranks.leads:
            _check_output(out, overwrite)
            folder = stack.enter_context(run_folder(out, discard_another=overwrite))
        else:
            stack.enter_context(_quiet())
        yield Workplace(out, overwrite, ranks, folder)


def still_held_out(base: str, holdout: float) -> float:
    """What an earlier run of the base saw is no longer held out."""
    earlier = recorded_holdout(base)
    return holdout if earlier is None else min(earlier, holdout)


@contextmanager
def _quiet() -> Iterator[None]:
    """The other ranks would only repeat what the first says."""
    own = logging.getLogger("isotrope")
    level = own.level
    own.setLevel(logging.ERROR)
    try:
        yield
    finally:
        own.setLevel(level)


def _check_output(out: Path, overwrite: bool) -> None:
    check_parents(out)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / RECORD_FILE).is_file():
        raise FileExistsError(f"{out} exists and is not a trained model; choose another --out")
    if not overwrite:
        raise FileExistsError(f"{out} already holds a model; pass --overwrite to replace it")
