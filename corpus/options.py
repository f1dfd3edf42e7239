"""How to read a user's files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from isotrope.corpus.base import DataError
from isotrope.corpus.template import check_template

_COLUMNS = {
    "entities": ("id", "name", "description", "aliases", "type"),
    "relations": ("source", "target", "relation", "description"),
    "pairs": ("anchor", "positive", "negative", "negatives", "score"),
    "texts": ("id", "text", "label"),
}


@dataclass(frozen=True)
class ReadOptions:
    # Our name for a column, to the file's header for it or its position counted from 1.
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    template: str | None = None  # None: the text that the source system embeds

    def __post_init__(self) -> None:
        for name, header in self.columns.items():
            if not any(_column(name, table) for table in _COLUMNS):
                known = dict.fromkeys(column for table in _COLUMNS.values() for column in table)
                raise ValueError(
                    f"--column {name}: the names are {', '.join(known)} and relations.description"
                )
            if not header.strip():
                raise ValueError(f"--column {name} needs a header or a position: {name}=HEADER")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is not a text encoding") from None
        if self.template is not None:
            check_template(self.template)

    def headers(self, table: str) -> dict[str, str]:
        """The part of `columns` that is about one kind of table, without prefixes."""
        return {c: h.strip() for name, h in self.columns.items() if (c := _column(name, table))}

    def allow_columns(self, path: Path, *tables: str) -> None:
        """Refuse a mapped column that belongs to none of `tables`."""
        for name in self.columns:
            if not any(_column(name, table) for table in tables):
                raise DataError(f"--column {name} does not apply to {path}")


DEFAULT_OPTIONS = ReadOptions()


def _column(name: str, table: str) -> str | None:
    if (name, table) == ("description", "relations"):  # unprefixed, it is the entity's
        return None
    column = name.removeprefix(f"{table}.")
    return column if column in _COLUMNS[table] else None
