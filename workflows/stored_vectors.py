"""Reading any rows of a Parquet or NumPy vector file, without holding the file in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from isotrope.corpus import DataError
from isotrope.workflows.progress import progress
from isotrope.workflows.vector_files import FORMAT_VERSION, HOLDOUT_KEY, VERSION_KEY, begin_npy

_ROWS_MAPPED_AT_ONCE = 2**15
_ROWS_COPIED_AT_ONCE = 2**12
_WIDEST = 16_384
_VECTOR_COLUMNS = ("embedding", "vector")


@dataclass(frozen=True)
class StoredVectors:
    path: Path  # the user's file, for messages
    array: Path  # a .npy file with its vectors
    count: int
    holdout: float | None = None  # of the model that made them, where the file states it

    def ids(self) -> list[str] | None:
        names = [] if self.path == self.array else pq.read_schema(self.path).names
        if named := [name for name in names if name.strip().lower() == "id"]:
            return list(
                pq.read_table(self.path, columns=named[:1])[0].cast(pa.string()).to_pylist()
            )
        return None

    def as_stored(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Each stretch of the file is mapped anew, so that its pages are let go."""
        order = rows.argsort()
        edges = np.flatnonzero(np.diff(rows[order] // _ROWS_MAPPED_AT_ONCE)) + 1
        parts = [np.load(self.array, mmap_mode="r")[part] for part in np.split(rows[order], edges)]
        return np.concatenate(parts, dtype=np.float32).take(order.argsort(), axis=0)

    def take(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Unit rows."""
        vectors = self.as_stored(rows)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if len(bad := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
            raise DataError(
                f"{self.path}, row {rows[bad[0]] + 1}: the vector is zero or not finite"
            )
        vectors /= lengths
        return vectors


@contextmanager
def open_vectors(path: Path, copy: Path | None = None) -> Iterator[StoredVectors]:
    """`copy` is where a Parquet file's vectors may be put. By default, that is a temporary file."""
    if not path.is_file():
        raise DataError(f"{path} does not exist")
    with tempfile.TemporaryDirectory(prefix="isotrope-") as scratch:
        try:
            if path.suffix.lower() == ".npy":
                stored = _from_npy(path)
            else:
                stored = _from_parquet(path, copy or Path(scratch, "vectors.npy"))
        except DataError:
            raise
        except (ValueError, EOFError, pa.ArrowException) as error:
            raise DataError(f"cannot read {path} as vectors: {error}") from None
        yield stored


def _from_npy(path: Path) -> StoredVectors:
    array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call]
    _check_shape(path, array.shape)
    if array.dtype.kind not in "fi":
        raise DataError(f"{path} holds {array.dtype}, and not signed numbers")
    return StoredVectors(path, path, len(array))


def _from_parquet(path: Path, copy: Path) -> StoredVectors:
    """Parquet cannot give single rows, so the vectors are first copied to a plain array."""
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file, copy.open("wb") as out:
        schema, count = file.schema_arrow, file.metadata.num_rows
        stated = {key.decode(): value for key, value in (schema.metadata or {}).items()}
        if int(stated.get(VERSION_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
            raise DataError(f"{path} was written by a newer Isotrope; upgrade Isotrope")
        column, width = _vector_column(path, schema), 0
        with progress(f"Reading {path.name}", total=count, unit=" vectors") as bar:
            for batch in file.iter_batches(_ROWS_COPIED_AT_ONCE, columns=[column]):
                widths = pc.list_value_length(batch[column]).fill_null(0).to_numpy()
                if not width:
                    _check_shape(path, (count, width := int(widths.max())))
                    begin_npy(out, count, width)
                if len(odd := np.flatnonzero(widths != width)):
                    raise DataError(
                        f"{path}, row {bar.n + odd[0] + 1}: the vector has {widths[odd[0]]} "
                        f"values, and others have {width}"
                    )
                values = batch[column].flatten().to_numpy(zero_copy_only=False)
                out.write(values.astype("<f4", copy=False).data)
                bar.update(len(batch))
        _check_shape(path, (count, width))
    holdout = float(stated[HOLDOUT_KEY]) if HOLDOUT_KEY in stated else None
    return StoredVectors(path, copy, count, holdout)


def _vector_column(path: Path, schema: Any) -> str:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    found: list[str] = [
        field.name
        for field in schema
        if isinstance(field.type, lists) and pa.types.is_floating(field.type.value_type)
    ]
    found = [name for name in found if name.lower() in _VECTOR_COLUMNS] or found
    if len(found) != 1:
        raise DataError(
            f"{path} needs one column that holds lists of floats, or one named 'embedding'; "
            f"it has {', '.join(found) or 'none'}"
        )
    return found[0]


def _check_shape(path: Path, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] < 2 or not 2 <= shape[1] <= _WIDEST:
        raise DataError(
            f"{path} has the shape {shape}; it needs two or more rows of 2 to {_WIDEST:,} values"
        )
