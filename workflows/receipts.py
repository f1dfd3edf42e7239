"""A hidden file beside a vector file, which says what its vectors were made from.

It is a line of JSON, then a digest of each row's text, then the CRC-32 of the vector file.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from isotrope.workflows.ledger import DIGEST_BYTES

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Receipt:
    path: Path
    kind: str  # the space, prompt and width
    source: str

    def head(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, "kind": self.kind, "source": self.source}
        return json.dumps(fields).encode() + b"\n"

    def digests(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.readline()
            while len(digest := file.read(DIGEST_BYTES)) == DIGEST_BYTES:
                yield digest


def receipt_path(vectors: Path) -> Path:
    return vectors.with_name(f".{vectors.name}.isotrope")


def source_name(path: str | Path) -> str:
    """Tells two sources apart, and gives away neither's place."""
    return hashlib.sha256(bytes(Path(path).resolve())).hexdigest()[:16]


def checksum(vectors: Path) -> bytes:
    total = 0
    with vectors.open("rb") as file:
        for chunk in iter(partial(file.read, 2**22), b""):
            total = zlib.crc32(chunk, total)
    return total.to_bytes(4, "little")


def read_receipt(path: Path, vectors: Path) -> Receipt | None:
    """None unless it is there, and is of exactly these vectors."""
    try:
        with path.open("rb") as file:
            fields = json.loads(file.readline(2**16))
            file.seek(-4, 2)
            if fields["format_version"] == FORMAT_VERSION and file.read() == checksum(vectors):
                return Receipt(path, fields["kind"], fields["source"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    return None
