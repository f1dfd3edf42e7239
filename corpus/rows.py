"""One row of a table, and its cells as texts or lists of texts."""

import ast
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

from isotrope.corpus.base import DataError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# As JSON, Python and NumPy print a list of strings. NumPy puts no commas between them.
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)*\]")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Row:
    path: Path
    number: int  # the line that it starts on; in Parquet and xlsx, its place counted from 1
    cells: dict[str, object]

    def __str__(self) -> str:
        unit = "row" if self.path.suffix.lower() in (".parquet", ".xlsx") else "line"
        return f"{self.path}, {unit} {self.number}"

    def error(self, problem: str) -> DataError:
        return DataError(f"{self}: {problem}")

    def required(self, column: str) -> str:
        if text := self.optional(column):
            return text
        raise self.error(f"'{column}' is empty")

    def optional(self, column: str) -> str:
        cell = self.cells.get(column, "")
        if isinstance(cell, str) and cell.isascii():  # most cells, so it is worth a short cut
            return cell.strip()
        return self._text(column, cell)

    def has_number(self, column: str) -> bool:
        return bool(_NUMBER.fullmatch(self._numeral(column)))

    def number_in(self, column: str) -> float:
        text = self._numeral(column) or self.required(column)
        if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(text.replace(",", "."))):
            raise self.error(f"'{column}' is {text[:60]!r}, which is not a number")
        return value

    def items(
        self, column: str, *, separator: str | None = "|", refuse: re.Pattern[str] | None = None
    ) -> tuple[str, ...]:
        """A list, a printed list, or texts with `separator` between them.

        A plain cell that matches `refuse` might be one text or several, and is an error.
        """
        cell = self.cells.get(column)
        if not isinstance(cell, list):
            if not (text := self._text(column, cell)):
                return ()
            cell = self._split(column, text, separator, refuse)
        texts = (self._text(column, item) for item in cell)
        return tuple(dict.fromkeys(filter(None, texts)))

    def _numeral(self, column: str) -> str:
        cell = self.cells.get(column)
        text = str(cell) if isinstance(cell, bool) else self.optional(column)
        return {"true": "1", "false": "0"}.get(text.lower(), text)

    def _split(
        self, column: str, cell: str, separator: str | None, refuse: re.Pattern[str] | None
    ) -> list[str]:
        if _PRINTED_LIST.fullmatch(cell):
            try:
                return [_unquote(item) for item in re.findall(_QUOTED, cell)]
            except (ValueError, SyntaxError):
                raise self.error(f"'{column}' is a list with a bad escape in it") from None
        if cell.startswith(('["', "['")):
            raise self.error(f"'{column}' starts as a list but is not a list of quoted texts")
        if refuse and "|" not in cell and refuse.search(cell):
            raise self.error(
                f"'{column}' is {cell[:60]!r}, which may be one text or several; "
                "separate them with | or write a JSON list"
            )
        return cell.split(separator) if separator else [cell]

    def _text(self, column: str, cell: object) -> str:
        if isinstance(cell, str):
            if not cell.isascii() and _SURROGATE.search(cell):
                raise self.error(f"'{column}' holds half of a Unicode surrogate pair")
            return cell.strip()
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        if isinstance(cell, int | float) and not isinstance(cell, bool):
            return str(cell).removesuffix(".0")  # pandas turns a column of ids into floats
        raise self.error(f"'{column}' must be text, not {type(cell).__name__}")


def _unquote(item: str) -> str:
    return str(json.loads(item) if item.startswith('"') else ast.literal_eval(item))
