"""Excel workbooks as a header and rows of cells."""

import logging
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from isotrope.corpus.base import DataError
from isotrope.corpus.grids import (
    EMPTY,
    ROWS_SEARCHED_FOR_HEADER,
    Grid,
    IsHeader,
    Locate,
    has_content,
    positions,
    unreadable,
)
from isotrope.corpus.rows import Row
from isotrope.corpus.xml_guard import refuse_doctype

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 2**30
MAX_PACKING_RATIO = 100
_ALWAYS_UNPACKED_BYTES = 2**23
_MAX_PARTS = 10_000
_MAX_ROWS = 2**20  # Excel's own limit
_MAX_COLUMNS = 1024

# What openpyxl lets out of a damaged file. XML's ParseError is a SyntaxError.
_DAMAGED = (BadZipFile, zlib.error, LookupError, OSError, RuntimeError, SyntaxError, TypeError)


class FormulaError:
    """A cell such as #N/A. It is an error only in a column that is read."""


def xlsx_grid(path: Path, encoding: str, is_header: IsHeader | None) -> Grid:
    """The first visible sheet that has the header."""
    with _workbook(path) as book:
        heads = {
            sheet.title: list(islice(_cells(path, sheet, _MAX_COLUMNS), ROWS_SEARCHED_FOR_HEADER))
            for sheet in book.worksheets
            if sheet.sheet_state == "visible"
        }
    heads = {title: head for title, head in heads.items() if head}
    if not heads:
        return EMPTY
    title, skipped, header = _find_header(heads, is_header)

    def rows(locate: Locate) -> Iterator[Row]:
        places = locate(header)
        if len(heads) > 1:
            log.warning("%s: reading the sheet %r, of %s", path, title, ", ".join(heads))
        with _workbook(path) as book:
            for number, cells in _cells(path, book[title], len(header)):
                if number > skipped and cells != header:
                    yield Row(path, number, {column: cells[p] for column, p in places.items()})

    return Grid(header, rows)


def _find_header(
    heads: dict[str, list[tuple[int, list[object]]]], is_header: IsHeader | None
) -> tuple[str, int, list[str]]:
    """The sheet, the header's row number, and its cells."""
    rows = [(title, n, _names(cells)) for title, head in heads.items() for n, cells in head]
    if is_header is None:
        first = rows[0][0]
        return first, 0, positions(max(len(names) for title, _, names in rows if title == first))
    return next((row for row in rows if is_header(row[2])), rows[0])


def _names(cells: list[object]) -> list[str]:
    width = max(place for place, cell in enumerate(cells, 1) if cell is not None)
    return ["" if cell is None else str(cell) for cell in cells[:width]]


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl  # slow to import

    try:
        _refuse_bombs(path)
        with path.open("rb") as file:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about styles and features that it leaves out
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                yield book
    except DataError:
        raise
    except (*_DAMAGED, ValueError) as error:
        raise unreadable(path, "xlsx", error) from None


def _refuse_bombs(path: Path) -> None:
    packed = path.stat().st_size
    limit = min(MAX_UNPACKED_BYTES, max(_ALWAYS_UNPACKED_BYTES, MAX_PACKING_RATIO * packed))
    with ZipFile(path) as archive:  # it never unpacks more than a part's stated size
        parts = archive.infolist()
        if (size := sum(part.file_size for part in parts)) > limit:
            raise DataError(
                f"{path} unpacks to {size:,} bytes, over the limit of {MAX_PACKING_RATIO} times "
                f"its size or {MAX_UNPACKED_BYTES:,} bytes; save it as CSV"
            )
        if len(parts) > _MAX_PARTS:
            raise DataError(f"{path} has {len(parts):,} parts, over the limit of {_MAX_PARTS:,}")
        for part in parts:
            with archive.open(part) as stream:
                refuse_doctype(path, stream)


def _cells(path: Path, sheet: Any, width: int) -> Iterator[tuple[int, list[object]]]:
    """Rows that are not blank, with their numbers."""
    sheet.reset_dimensions()  # many programs state them wrongly
    gap = None  # the one row object that openpyxl gives for every row that the file skips
    for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
        if number > _MAX_ROWS:
            raise DataError(f"{path} has a row beyond the limit of {_MAX_ROWS:,}")
        if row is not gap and has_content(cells := [_value(cell) for cell in row]):
            yield number, cells
        gap = row


def _value(cell: Any) -> object:
    value = cell.value
    if cell.data_type == "e":
        return FormulaError()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # 7 shown as 007
    return value
