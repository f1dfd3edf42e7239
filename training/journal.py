"""A run's figures, step by step, as JSONL and for TensorBoard."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

LOGS_FOLDER = "logs"
_LOG_FILE = "log.jsonl"

Write = Callable[[int, Mapping[str, float]], None]


@contextmanager
def journal(folder: Path, resumed_at: int | None) -> Iterator[Write]:
    """What an interrupted run wrote after its last checkpoint is dropped."""
    folder.mkdir(exist_ok=True)
    path = folder / _LOG_FILE
    kept_bytes = 0
    if resumed_at is not None and path.exists():
        whole = (
            line for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")
        )
        kept_bytes = sum(len(line) for line in whole if json.loads(line)["step"] <= resumed_at)
    board = SummaryWriter(folder, purge_step=0 if resumed_at is None else resumed_at + 1)
    with closing(board), path.open("a", encoding="utf-8", buffering=1) as lines:
        lines.truncate(kept_bytes)

        def write(step: int, figures: Mapping[str, float]) -> None:
            print(json.dumps({"step": step, **figures}), file=lines)
            for name, value in figures.items():
                board.add_scalar(name, value, step)

        yield write
