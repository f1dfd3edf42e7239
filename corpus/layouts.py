"""Which of a file's headers stand for which of our columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Layout:
    table: str  # the kind of table, as in `--column relations.source=From`
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    # Regular expressions for the headers that also mean a column, where its own name is absent.
    also: Mapping[str, str] = field(default_factory=dict)
    # Another program's export has columns of its own, and may repeat a header.
    exported: bool = False
    ruled_out_by: tuple[str, ...] = ()  # headers that show a table to be of another kind

    @property
    def columns(self) -> tuple[str, ...]:
        return self.required + self.optional

    def locate(self, header: Sequence[str], mapped: Mapping[str, str]) -> dict[str, int]:
        """The place of each column that `header` has."""
        names = list(enumerate(map(normalised, header)))
        if self.table == "relations":  # beside nodes' properties, relationships' come last
            names.reverse()
        taken = set(map(normalised, mapped.values()))
        free = [(place, name) for place, name in names if name not in taken]
        places = {}
        for column in self.columns:
            if column in mapped:
                patterns, among = [self._exactly(mapped[column])], names
            else:
                patterns, among = [self._exactly(column), self.also.get(column, "(?!)")], free
            found = [p for pattern in patterns for p, name in among if re.fullmatch(pattern, name)]
            if found:
                places[column] = found[0]
        return places

    def fits(self, header: Sequence[str], mapped: Mapping[str, str]) -> bool:
        if any(normalised(name) in self.ruled_out_by for name in header):
            return False
        return self.locate(header, mapped).keys() >= {*self.required, *mapped}

    def _exactly(self, name: str) -> str:
        return re.escape(normalised(name)) + ("(:.*)?" if self.exported else "")  # `name:string`


def normalised(header: str) -> str:
    return " ".join(header.lower().split())
