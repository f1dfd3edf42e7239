"""Bare texts: one a line, or a table's `text` column."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from isotrope.corpus.base import DataError, Document, Examples, Linking, Split, count_left_out
from isotrope.corpus.flat import FlatCorpus
from isotrope.corpus.layouts import Layout
from isotrope.corpus.lines import read_lines
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.rows import Row
from isotrope.corpus.tables import Table

TEXTS = Layout("texts", ("text",), ("id",))


@dataclass(frozen=True)
class Texts(FlatCorpus):
    source: str
    lines: dict[str, str]  # by line number, or by a table's ids

    def summary(self) -> str:
        return f"{len(self.lines):,} texts"

    def documents(self) -> dict[str, str]:
        return self.lines

    def linking(self, split: Split) -> Linking:
        return Linking.of([], self.lines.values(), [])

    def _hidden(self, split: Split) -> set[str]:
        """With nothing to ask, nothing is held out."""
        return set()

    def _rows(self, hidden: set[str], chance: Random) -> Examples:
        """Each text against itself, under dropout."""
        examples = Examples()
        for text in dict.fromkeys(self.lines.values()):
            examples.add(text, text)
            examples.groups.append((text,))
        return examples


def read_texts(path: Path, options: ReadOptions) -> Texts:
    return Texts(str(path), {key: text for _, key, text in line_documents(path, options)})


def line_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    options.allow_columns(path)
    count = last = 0
    for number, line in enumerate(map(str.strip, read_lines(path, options.encoding)), 1):
        if line:
            count, last = count + 1, number
            yield path, str(number), line
    if not count:
        raise DataError(f"{path} has no text")
    count_left_out(path, last - count, "blank lines")


def read_text_table(table: Table) -> Texts:
    return Texts(str(table.path), {key: row.required("text") for key, row in rows_by_id(table)})


def rows_by_id(table: Table) -> Iterator[tuple[str, Row]]:
    seen: dict[str, str] = {}
    read = 0
    for row, key, text in table_documents(table):
        read += 1
        if seen.setdefault(key, text) != text:
            raise row.error(f"the id {key!r} already belongs to another text")
        yield key, row
    count_left_out(table.path, read - len(seen), "repeated rows")


def table_documents(table: Table) -> Iterator[tuple[Row, str, str]]:
    """The rows that have a text, each with its id or else its place counted from 1."""
    read = empty = 0
    for read, row in enumerate(table.rows, 1):
        if not (text := row.optional("text")):
            empty += 1
            continue
        yield row, row.required("id") if "id" in table.headers else str(read), text
    if read == empty:
        raise DataError(f"{table.path} has no text")
    count_left_out(table.path, empty, "rows with no text")
