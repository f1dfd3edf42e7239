"""The state of a bulk run, on disk: the rows to write, and the vectors that it has so far.

Vectors are found by a digest of their text. So a run resumes, and follows changed data, in one way.
They are appended to a flat file, and SQLite holds their offsets.
"""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from isotrope.corpus import DataError
from isotrope.corpus.base import Document

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
DIGEST_BYTES = 16

_KEPT, _SCRATCH = "vectors.sqlite", "rows.sqlite"
_VECTOR_FILE = "vectors.f32"
_ROWS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 2**23
_CACHE_KIB = 128 * 1024


class Row(NamedTuple):
    id: str
    digest: bytes
    text: str
    offset: int | None  # of its vector in the vector file, if this run has it
    earlier: int | None  # its row in the file that is being replaced


_Item = TypeVar("_Item", Row, Document)


class Ledger:
    def __init__(
        self, database: sqlite3.Connection, vector_file: BinaryIO, folder: Path, kind: str
    ) -> None:
        self._database, self.folder = database, folder
        self._vector_file = vector_file
        self._kind = int.from_bytes(_digest(kind)[:7], "little")
        self.rows = 0

    def read(self, documents: Iterable[Document], on_progress: Callable[[int], object]) -> int:
        """Returns how many rows were repeats."""
        read, run = 0, self._database
        with run:
            for block in _blocks(documents):
                rows = [(key, _digest(text), text) for _, key, text in block]
                added = run.executemany(
                    "INSERT OR IGNORE INTO rows VALUES (?, ?, ?)", rows
                ).rowcount
                if added < len(rows):
                    self._refuse_reused_ids(block)
                read, self.rows = read + len(rows), self.rows + added
                on_progress(len(rows))
        return read - self.rows

    def learn_earlier(self, digests: Iterable[bytes]) -> None:
        with self._database as run:
            run.executemany("INSERT OR IGNORE INTO earlier VALUES (?, ?)", zip(digests, count()))

    def share_of_earlier_kept(self) -> float:
        kept = "SELECT count(DISTINCT digest) FROM rows JOIN earlier USING (digest)"
        query = f"SELECT 1.0 * ({kept}) / (SELECT count(*) FROM earlier)"
        return float(self._database.execute(query).fetchone()[0] or 0)

    def blocks(self, reuse_earlier: bool) -> Iterator[list[Row]]:
        """In the order of the data. Row ids count from 1 with no gap."""
        query = """
            SELECT id, rows.digest, text, offset, place FROM rows LEFT JOIN earlier USING (digest)
            LEFT JOIN offsets ON kind = ? AND offsets.digest = rows.digest
            WHERE rows.rowid > ? ORDER BY rows.rowid"""
        if not reuse_earlier:
            with self._database as run:
                run.execute("DELETE FROM earlier")
        done = 0
        while done < self.rows:
            with closing(self._database.execute(query, (self._kind, done))) as found:
                block = next(_blocks(map(Row._make, found)))
            done += len(block)
            yield block

    def remember(self, digests: Sequence[bytes], vectors: NDArray[np.float32]) -> None:
        """Store the row of `vectors` for each of `digests`."""
        if not digests:
            return
        start = self._vector_file.seek(0, os.SEEK_END)
        self._vector_file.write(vectors.astype("<f4", copy=False).data)
        _sync_file(self._vector_file)
        rows = zip(digests, count(start, vectors[0].nbytes))
        with self._database as run:
            run.executemany(f"INSERT OR IGNORE INTO offsets VALUES ({self._kind}, ?, ?)", rows)

    def read_vectors(self, offsets: Iterable[int], dimension: int) -> NDArray[np.float32]:
        """Return the stored vectors at `offsets`, as [N, dimension]."""
        descriptor = self._vector_file.fileno()
        content = b"".join(os.pread(descriptor, 4 * dimension, offset) for offset in offsets)
        return np.frombuffer(content, "<f4").reshape(-1, dimension)

    def _refuse_reused_ids(self, block: list[Document]) -> None:
        for where, key, text in block:
            (first,) = self._database.execute(
                "SELECT text FROM rows WHERE id = ?", (key,)
            ).fetchone()
            if first != text:
                raise DataError(f"{where}: the id {key!r} already belongs to another text")


@contextmanager
def open_ledger(out: Path, kind: str) -> Iterator[Ledger]:
    """In `OUT.unfinished`, which stays only if there is a run to resume.

    `kind` names the space, prompt and width. Vectors of another kind are kept, and not used.
    """
    folder = out.with_name(f"{out.name}.unfinished")
    made = [folder, *(parent for parent in out.parents if not parent.exists())]
    if folder.exists() and not (folder / _KEPT).exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not from `isotrope embed`; move it, or change --out")
    folder.mkdir(parents=True, exist_ok=True)
    resumable, owned = True, False
    try:
        with closing(sqlite3.connect(folder / _KEPT, timeout=0)) as database:
            _lock(database, out)
            owned = True
            _prepare(database, folder)
            try:
                with (folder / _VECTOR_FILE).open("a+b") as vector_file:
                    yield Ledger(database, vector_file, folder, kind)
                resumable = False
            except BaseException:
                with suppress(sqlite3.Error):
                    resumable = bool(database.execute("SELECT 1 FROM offsets LIMIT 1").fetchone())
                raise
    except sqlite3.Error as error:
        raise OSError(f"cannot write to {folder}: {error}") from None
    finally:
        if owned:
            if resumable:
                log.warning("The vectors so far are in %s, and the same command resumes", folder)
            _clear(folder, resumable)
            with suppress(OSError):
                for each in made:
                    each.rmdir()


def _lock(database: sqlite3.Connection, out: Path) -> None:
    try:
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
    except sqlite3.OperationalError as error:
        if "locked" not in str(error):
            raise
        raise FileExistsError(f"another run is embedding into {out}") from None


def _prepare(database: sqlite3.Connection, folder: Path) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise FileExistsError(f"{folder} is from a newer Isotrope; upgrade Isotrope")
    (folder / _SCRATCH).unlink(missing_ok=True)
    database.execute("ATTACH ? AS scratch", (str(folder / _SCRATCH),))
    # A power cut may lose the last vectors, which are then embedded again.
    database.executescript(f"""
        PRAGMA main.journal_mode = WAL; PRAGMA main.synchronous = NORMAL;
        PRAGMA wal_autocheckpoint = 32768;
        PRAGMA scratch.journal_mode = OFF; PRAGMA scratch.synchronous = OFF;
        PRAGMA main.cache_size = -{_CACHE_KIB}; PRAGMA scratch.cache_size = -{_CACHE_KIB};
        CREATE TABLE IF NOT EXISTS offsets (
            kind INTEGER, digest BLOB, offset INTEGER, PRIMARY KEY (kind, digest)) WITHOUT ROWID;
        CREATE TABLE scratch.rows (id TEXT UNIQUE, digest BLOB, text TEXT);
        CREATE TABLE scratch.earlier (digest BLOB PRIMARY KEY, place INTEGER) WITHOUT ROWID""")
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'vectors'").fetchone():
        _migrate_version_1(database, folder)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    (last_offset,) = database.execute("SELECT coalesce(max(offset), -1) FROM offsets").fetchone()
    vector_path = folder / _VECTOR_FILE
    # The file was deleted or cut short, so its vectors are embedded again.
    if last_offset >= (vector_path.stat().st_size if vector_path.exists() else 0):
        with database:
            database.execute("DELETE FROM offsets")


def _migrate_version_1(database: sqlite3.Connection, folder: Path) -> None:
    """Version 1 has each vector in the table `vectors`. The move is one transaction."""
    with database, (folder / _VECTOR_FILE).open("ab") as vector_file:
        database.execute("BEGIN")
        for kind, digest, vector in database.execute("SELECT kind, digest, vector FROM vectors"):
            row = kind, digest, vector_file.tell()
            database.execute("INSERT OR IGNORE INTO offsets VALUES (?, ?, ?)", row)
            vector_file.write(vector)
        _sync_file(vector_file)
        database.execute("DROP TABLE vectors")


def _sync_file(file: BinaryIO) -> None:
    """A vector must reach the disk before its offset does."""
    file.flush()
    os.fsync(file.fileno())


def _clear(folder: Path, resumable: bool) -> None:
    # The database goes last, since it marks the directory as ours.
    resume_patterns = () if resumable else (_VECTOR_FILE, f"{_KEPT}*")
    for pattern in (f"{_SCRATCH}*", "draft.*", *resume_patterns):
        for path in folder.glob(pattern):
            path.unlink()


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=DIGEST_BYTES).digest()


def _blocks(rows: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Bounded in rows and in characters."""
    block, size = [], 0
    for row in rows:
        block.append(row)
        size += len(row[2])
        if len(block) == _ROWS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield block
            block, size = [], 0
    if block:
        yield block
