"""A table in any format, as rows whose cells go by our column names."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from isotrope.corpus.base import DataError
from isotrope.corpus.grids import Grid, IsHeader, csv_grid, jsonl_grid, parquet_grid
from isotrope.corpus.layouts import Layout, normalised
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.rows import Row
from isotrope.corpus.xlsx import xlsx_grid

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Path, str, IsHeader | None], Grid]] = {
    ".csv": csv_grid,
    ".tsv": csv_grid,
    ".jsonl": jsonl_grid,
    ".parquet": parquet_grid,
    ".xlsx": xlsx_grid,
}


class EmptyTableError(DataError):
    pass


class MissingColumnsError(DataError):
    pass


@dataclass(frozen=True)
class Table:
    path: Path
    layout: Layout
    headers: dict[str, str]  # the file's own header for each of our columns that it has
    mapped: dict[str, str]  # those that the user named
    rows: Iterator[Row]


def read_table(path: Path, options: ReadOptions, *layouts: Layout) -> Table:
    """The first of `layouts` that the file has, with every mapped column."""
    mapped = {layout: options.headers(layout.table) for layout in layouts}
    most = max(map(len, mapped.values()))
    usable = [c for c in layouts if len(mapped[c].keys() & set(c.columns)) == most]
    if not usable:
        raise MissingColumnsError(f"{path}: no kind of table has {', '.join(options.columns)}")

    def fitting(header: Sequence[str]) -> Layout | None:
        return next((layout for layout in usable if layout.fits(header, mapped[layout])), None)

    asked = mapped[usable[0]]
    headerless = bool(asked) and all(map(str.isdecimal, asked.values()))
    is_header = None if headerless else lambda header: fitting(header) is not None
    grid = READERS[path.suffix.lower()](path, options.encoding, is_header)
    if not grid.header:
        raise EmptyTableError(f"{path} has no rows")
    if (layout := fitting(grid.header)) is None:
        raise _missing_columns(path, usable, asked, grid.header)

    def locate(header: Sequence[str]) -> dict[str, int]:
        names = Counter(filter(None, map(normalised, header)))
        if not layout.exported and (twice := [name for name in names if names[name] > 1]):
            raise DataError(f"{path} has the column '{twice[0]}' twice")
        return layout.locate(header, mapped[layout])

    places, rows = locate(grid.header), grid.rows(locate)
    if (first := next(rows, None)) is None:
        raise EmptyTableError(f"{path} has no rows")
    unused = [name.strip() for p, name in enumerate(grid.header) if p not in places.values()]
    if any(unused) and not layout.exported:
        log.warning("%s: not using the columns %s", path, ", ".join(filter(None, unused)))
    headers = {column: grid.header[place] for column, place in places.items()}
    return Table(path, layout, headers, mapped[layout], chain([first], rows))


def has_table(path: Path, options: ReadOptions, layout: Layout) -> bool:
    """Whether the file, or one of its sheets, has a header that fits."""
    fits = partial(layout.fits, mapped=options.headers(layout.table))
    return fits(READERS[path.suffix.lower()](path, options.encoding, fits).header)


def table_in(folder: Path, *stems: str) -> Path | None:
    """The table with the first of `stems` that the folder has."""
    tables = sorted(path for path in folder.iterdir() if path.suffix.lower() in READERS)
    for stem in stems:
        found = [path for path in tables if path.stem.lower() == stem]
        saved = [path for path in found if path.suffix.lower() != ".xlsx"] or found
        if len(saved) > 1:
            raise DataError(f"{folder} has both {saved[0].name} and {saved[1].name}; keep one")
        if len(found) > 1:
            log.warning("%s: reading %s, and not the workbook beside it", folder, saved[0].name)
        if saved:
            return saved[0]
    return None


def _missing_columns(
    path: Path, layouts: list[Layout], mapped: dict[str, str], header: list[str]
) -> DataError:
    found = repr(",".join(header)[:120])
    for column, name in mapped.items():
        if column not in layouts[0].locate(header, mapped):
            return MissingColumnsError(
                f"{path} has no column {name!r} for --column {column}; it has {found}"
            )
    own = [layout for layout in layouts if not layout.exported] or layouts
    least = [c for c in own if not any(set(other.required) < set(c.required) for other in own)]
    least.sort(key=lambda layout: len(layout.required))
    wanted = ", or ".join(dict.fromkeys(" and ".join(layout.required) for layout in least))
    example = least[-1].required[-1]
    return MissingColumnsError(
        f"{path} needs the columns {wanted}; it has {found}. Name yours as in "
        f"--column {example}=HEADER or, if it has no header, --column {example}=1"
    )
