"""The folder in which an unfinished run keeps its checkpoint and logs."""

import fcntl
import hashlib
import logging
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from isotrope.corpus import Examples
from isotrope.encoder.model import Encoder
from isotrope.training.config import TrainConfig
from isotrope.training.journal import LOGS_FOLDER

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CHECKPOINT, _DRAFT = "checkpoint.pt", "checkpoint.draft"
# These change how a step is computed and not what it computes, so a run may resume with others.
_MAY_CHANGE = {"checkpoint_minutes", "chunk_size", "gradient_checkpointing", "cuda_graphs"}


def weights_digest(encoder: Encoder) -> str:
    digest = hashlib.sha256()
    for name, weight in encoder.network.named_parameters():
        if ".pooler." not in name:  # which is unused, and random if the base has none
            digest.update(weight.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def identity_of(encoder: Encoder, examples: Examples, config: TrainConfig) -> dict[str, str]:
    """What must be the same for a run to be resumed."""
    data = hashlib.sha256()
    for text in chain(examples.anchors, examples.positives, *filter(None, examples.negatives)):
        data.update(text.encode() + b"\0")
    stated = config.model_dump(exclude=_MAY_CHANGE, exclude_defaults=True)
    settings = {f"setting {name}": repr(value) for name, value in stated.items()}
    return {"base": weights_digest(encoder), "data": data.hexdigest(), **settings}


class RunFolder:
    def __init__(self, path: Path, discard_another: bool = False) -> None:
        self.path = path
        self.logs = path / LOGS_FOLDER
        self._discard_another = discard_another

    def load(self, identity: dict[str, str]) -> dict[str, Any] | None:
        """The state of this same run, if it was interrupted."""
        file = self.path / _CHECKPOINT
        if not file.exists():
            return None
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
            problem = _difference(stored, identity)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            problem = "a checkpoint that cannot be read"
        if problem is None:
            return dict(stored["state"])
        if not self._discard_another:
            raise FileExistsError(f"{self.path} holds {problem}; pass --overwrite to start afresh")
        self.clear()
        return None

    def save(self, identity: dict[str, str], state: dict[str, Any]) -> None:
        """The last checkpoint stays whole until the next is wholly on disk."""
        with (self.path / _DRAFT).open("wb") as file:
            torch.save(
                {"format_version": FORMAT_VERSION, "identity": identity, "state": state}, file
            )
            file.flush()
            os.fsync(file.fileno())
        (self.path / _DRAFT).replace(self.path / _CHECKPOINT)

    def clear(self) -> None:
        for name in (_CHECKPOINT, _DRAFT):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.logs, ignore_errors=True)


def _difference(stored: dict[str, Any], identity: dict[str, str]) -> str | None:
    if stored.get("format_version") != FORMAT_VERSION:
        return "a checkpoint of a newer Isotrope"
    earlier = stored["identity"]
    differing = sorted(
        key for key in {*earlier, *identity} if earlier.get(key) != identity.get(key)
    )
    return f"an unfinished run that differs in its {', '.join(differing)}" if differing else None


@contextmanager
def run_folder(out: Path, discard_another: bool) -> Iterator[RunFolder]:
    """`OUT.unfinished`, for this process alone. It stays only if there is a run to resume."""
    out = out.resolve()
    folder = RunFolder(out.with_name(f"{out.name}.unfinished"), discard_another)
    new_parents = [parent for parent in out.parents if not parent.exists()]
    folder.path.mkdir(parents=True, exist_ok=True)
    if foreign := set(os.listdir(folder.path)) - {_CHECKPOINT, _DRAFT, LOGS_FOLDER}:  # noqa: PTH208
        raise FileExistsError(
            f"{folder.path} holds {min(foreign)}; move it, or choose another --out"
        )
    lock = os.open(folder.path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another run is training into {out}") from None
        try:
            yield folder
            folder.clear()
        finally:
            if not (folder.path / _CHECKPOINT).exists():
                folder.clear()
                with suppress(OSError):  # something else has been put there
                    for made in (folder.path, *new_parents):
                        made.rmdir()
    finally:
        os.close(lock)
