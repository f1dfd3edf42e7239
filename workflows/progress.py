"""Progress bars, on standard error."""

import sys
from typing import Any

from tqdm import tqdm

SHARE = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
ELAPSED = "{desc}: {elapsed}{postfix}"
BRIEF = {"delay": 1, "leave": False}  # for a part of a longer job


def progress(description: str, **options: object) -> Any:
    interval_s = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every redraw
    return tqdm(desc=description, mininterval=interval_s, miniters=0, dynamic_ncols=True, **options)
