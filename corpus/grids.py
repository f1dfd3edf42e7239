"""CSV, JSONL and Parquet files as a header and rows of cells."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from isotrope.corpus.base import DataError, count_left_out
from isotrope.corpus.layouts import normalised
from isotrope.corpus.lines import MAX_LINE_CHARACTERS, read_lines
from isotrope.corpus.rows import Row

ROWS_SEARCHED_FOR_HEADER = 20
_RECORDS_SEARCHED_FOR_KEYS = 1000
_DELIMITERS = ",;\t"

Locate = Callable[[Sequence[str]], dict[str, int]]  # a header, to our columns' places in it
IsHeader = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Grid:
    header: list[str]  # empty in an empty file; the first row, where none is the header
    rows: Callable[[Locate], Iterator[Row]]  # those that are not blank


EMPTY = Grid([], lambda _: iter(()))


def positions(width: int) -> list[str]:
    """The header of a file that has none."""
    return [str(place) for place in range(1, width + 1)]


def has_content(cells: Sequence[object]) -> bool:
    return any(cell.strip() if isinstance(cell, str) else cell is not None for cell in cells)


def csv_grid(path: Path, encoding: str, is_header: IsHeader | None) -> Grid:
    """`is_header` is None for a file with no header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    head = list(islice(read_lines(path, encoding), ROWS_SEARCHED_FOR_HEADER))
    if not "".join(head).strip():
        return EMPTY
    skipped, delimiter, header = _find_header(head, is_header) if is_header else _find_width(head)
    width = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)

    def rows(locate: Locate) -> Iterator[Row]:
        places = list(locate(header).items())
        lines = islice(read_lines(path, encoding), skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = skipped + 1
        try:
            for cells in reader:
                if len(cells) != width:
                    if "".join(cells[width:]).strip():
                        raise Row(path, number, {}).error(
                            f"{len(cells)} cells under {width} columns; "
                            f"put quotes around text that holds {delimiter!r}"
                        )
                    cells = (cells + [""] * width)[:width]  # editors drop empty cells at the end
                if "".join(cells).strip() and cells != repeated:  # joined files repeat the header
                    yield Row(path, number, {column: cells[place] for column, place in places})
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise Row(path, number, {}).error(f"a quote is open or misplaced ({error})") from None

    repeated = header[:width] if is_header else None
    return Grid(header, rows)


def _find_header(head: list[str], is_header: IsHeader) -> tuple[int, str, list[str]]:
    """Its place, delimiter and cells. Spreadsheets put titles above it, and vary the comma."""
    for place, line in enumerate(head):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(cells):
                return place, delimiter, cells
    return 0, ",", next(filter(None, map(str.strip, head))).split(",")


def _find_width(head: list[str]) -> tuple[int, str, list[str]]:
    """With no header, the delimiter is the one that cuts most rows into the same number."""

    def agreement(delimiter: str) -> tuple[int, int, int]:
        rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        return count, _DELIMITERS.index(delimiter), width  # text holds commas more than tabs

    _, place, width = max(map(agreement, _DELIMITERS))
    return 0, _DELIMITERS[place], positions(width)


def jsonl_grid(path: Path, encoding: str, _: IsHeader | None) -> Grid:
    head = islice(_records(path, encoding), _RECORDS_SEARCHED_FOR_KEYS)
    header = {normalised(key): key for _, record in head for key in record}

    def rows(locate: Locate) -> Iterator[Row]:
        known: dict[tuple[str, ...], dict[str, int]] = {}  # records may differ in their keys
        for number, record in _records(path, encoding):
            keys, cells = tuple(record), list(record.values())
            if keys not in known:
                known[keys] = locate(keys)
            if has_content(cells):
                yield Row(path, number, {column: cells[p] for column, p in known[keys].items()})

    return Grid(list(header.values()), rows)


def _records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested")
            problem = f"not JSON ({reason}); write one object a line"
            raise Row(path, number, {}).error(problem) from None
        if not isinstance(record, dict):
            raise Row(path, number, {}).error("not a JSON object; write one object a line")
        yield number, record


def parquet_grid(path: Path, encoding: str, _: IsHeader | None) -> Grid:
    # Imported here because it takes longer than reading most text files does.
    import pyarrow as pa
    import pyarrow.parquet as pq

    def rows(locate: Locate) -> Iterator[Row]:
        names = {column: header[place] for column, place in locate(header).items()}
        empty = 0
        try:
            with pq.ParquetFile(path) as file:
                batches = file.iter_batches(8192, columns=list(set(names.values())))
                columns = ([b[name].to_pylist() for name in names.values()] for b in batches)
                records = chain.from_iterable(zip(*batch, strict=True) for batch in columns)
                for number, cells in enumerate(records, 1):
                    if has_content(cells):
                        yield Row(path, number, dict(zip(names, cells, strict=True)))
                    else:
                        empty += 1
        except (pa.ArrowException, OSError) as error:
            raise unreadable(path, "Parquet", error) from None
        count_left_out(path, empty, "empty rows")

    try:
        header: list[str] = pq.read_schema(path).names
    except (pa.ArrowException, OSError) as error:
        raise unreadable(path, "Parquet", error) from None
    return Grid(header, rows)


def unreadable(path: Path, kind: str, error: Exception) -> DataError:
    return DataError(f"{path} cannot be read as {kind}: {error}")
