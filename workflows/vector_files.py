"""Writing vectors block by block, to Parquet or NumPy files."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

FORMAT_VERSION = 1
VERSION_KEY, HOLDOUT_KEY = "isotrope.format_version", "isotrope.holdout"

Append = Callable[[list[str], NDArray[np.float32]], object]  # ids and their vectors


@dataclass(frozen=True)
class Header:
    rows: int
    dimension: int
    space: str
    holdout: float | None = None  # that the model's training left unseen


@contextmanager
def _parquet_writer(path: Path, header: Header) -> Iterator[Append]:
    stated = {
        VERSION_KEY: FORMAT_VERSION,
        "isotrope.space": header.space,
        HOLDOUT_KEY: header.holdout,
    }
    schema = pa.schema(
        {"id": pa.string(), "embedding": pa.list_(pa.float32(), header.dimension)},
        metadata={key: str(value) for key, value in stated.items() if value is not None},
    )

    def append(ids: list[str], vectors: NDArray[np.float32]) -> None:
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), header.dimension)
        writer.write_table(pa.table([ids, column], schema=schema))

    # Vectors neither repeat nor compress, and no query filters on their components.
    options = {"use_dictionary": False, "compression": {"id": "snappy"}, "write_statistics": ["id"]}
    with pq.ParquetWriter(path, schema, **options) as writer:
        yield append


def begin_npy(file: BinaryIO, rows: int, dimension: int) -> None:
    described = {"descr": "<f4", "fortran_order": False, "shape": (rows, dimension)}
    np.lib.format.write_array_header_1_0(file, described)  # type: ignore[no-untyped-call]


@contextmanager
def _npy_writer(path: Path, header: Header) -> Iterator[Append]:
    with path.open("wb") as file:
        begin_npy(file, header.rows, header.dimension)
        yield lambda ids, vectors: file.write(vectors.data)


WRITERS: dict[str, Callable[[Path, Header], AbstractContextManager[Append]]] = {
    ".parquet": _parquet_writer,
    ".npy": _npy_writer,
}
