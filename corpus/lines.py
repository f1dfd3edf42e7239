"""Text files, line by line."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from isotrope.corpus.base import DataError

MAX_LINE_CHARACTERS = 16 * 2**20


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines with their endings, which are all turned into a line feed."""
    remedy = "name its encoding with --encoding (such as gbk or utf-16), or save it as UTF-8"
    problem = f"not {encoding.upper()} text; {remedy}"
    with path.open(encoding=encoding) as file:
        try:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{path}, line {number}: over the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters a line"
                    )
                if "\0" in line:
                    raise DataError(f"{path}, line {number}: a NUL character, so this is {problem}")
                yield line.removeprefix("\ufeff")  # joined files have one at each start
        except UnicodeError:
            raise DataError(f"{path} is {problem}") from None
