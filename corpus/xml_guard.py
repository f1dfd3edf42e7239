"""Refusing XML bombs. Each needs a DOCTYPE, which no spreadsheet or graph has use for."""

from contextlib import suppress
from pathlib import Path
from typing import IO
from xml.parsers import expat

from isotrope.corpus.base import DataError

_PROLOG_BYTES = 2**16


def refuse_doctype(path: Path, stream: IO[bytes]) -> None:
    elements: list[str] = []

    def refuse(*_: object) -> None:
        raise DataError(f"{path} has an XML DOCTYPE, which can expand without limit; remove it")

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = refuse
    parser.StartElementHandler = lambda name, _: elements.append(name)
    prolog = stream.read(_PROLOG_BYTES)
    with suppress(expat.ExpatError):  # whoever parses it says what is wrong
        parser.Parse(prolog)
        if not elements and len(prolog) == _PROLOG_BYTES:
            raise DataError(f"{path} has no XML element in its first {_PROLOG_BYTES:,} bytes")
