"""`isotrope embed`"""

import json
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.client import Client, Embeddings
from isotrope.contract.tensors import DEFAULT_MODEL
from isotrope.corpus import Corpus, ReadOptions, stream
from isotrope.corpus.base import count_left_out
from isotrope.workflows.extras import needs_extra
from isotrope.workflows.ledger import Ledger, Row, open_ledger
from isotrope.workflows.outputs import check_parents
from isotrope.workflows.receipts import Receipt, checksum, read_receipt, receipt_path, source_name

with needs_extra("data"):
    from isotrope.workflows.progress import progress
    from isotrope.workflows.stored_vectors import StoredVectors, open_vectors
    from isotrope.workflows.vector_files import WRITERS, Header

log = logging.getLogger(__name__)

_BLOCKS_IN_FLIGHT = 2  # so that the server has work while a block ends and is stored
_SAME_DATA_FROM = 0.5  # of the earlier texts, for data at another path


@dataclass(frozen=True)
class Written(Header):
    embedded: int = 0  # texts that this run sent
    truncated: int = 0  # of those


def embed(
    data: str | Path | Corpus,
    *,
    url: str | Sequence[str],
    out: str | Path,
    model: str = DEFAULT_MODEL,
    prompt: str | None = None,
    dimensions: int | None = None,
    reading: ReadOptions = ReadOptions(),
    overwrite: bool = False,
    **connection: Any,
) -> Written:
    """Embed every text of `data`, in order, into a `.parquet` or `.npy` file.

    The same call resumes an interrupted run, or brings the file up to date with changed data.
    `overwrite` replaces a file of other origin. `connection` holds options of `Client`.
    """
    out = Path(out)
    if out.suffix.lower() not in WRITERS or out.is_dir():
        raise ValueError(f"--out {out} must be a file that ends in {' or '.join(WRITERS)}")
    check_parents(out)
    shown, out = out, out.resolve()
    with ExitStack() as stack:
        # Left last, so that a call under way fails with the closed client and ends its thread.
        threads = stack.enter_context(ThreadPoolExecutor(_BLOCKS_IN_FLIGHT))
        client = stack.enter_context(Client(url, model, **{"timeout_s": 600, **connection}))
        send = partial(client.embed_with_details, prompt=prompt, dimensions=dimensions)
        width = send([""]).vectors.shape[1]  # fails before a long read would
        kind = json.dumps([client.space, prompt, width])
        ledger = stack.enter_context(open_ledger(out, kind))
        source = data.source if isinstance(data, Corpus) else data
        receipt = Receipt(ledger.folder / "draft.receipt", kind, source_name(source))
        earlier = _earlier_receipt(out, receipt)
        refusal = FileExistsError(f"{shown} holds other vectors; pass --overwrite to replace it")
        if out.exists() and not (overwrite or (earlier and _same_request(earlier, receipt))):
            raise refusal
        with progress("Reading", unit=" texts") as bar:
            count_left_out(source, ledger.read(stream(data, reading), bar.update), "repeated rows")
        stored = None
        if earlier:
            ledger.learn_earlier(earlier.digests())
            moved = earlier.source != receipt.source and not overwrite
            if moved and ledger.share_of_earlier_kept() < _SAME_DATA_FROM:
                raise refusal
            if earlier.kind == kind:
                stored = stack.enter_context(open_vectors(out, ledger.folder / "draft.earlier"))
            else:
                log.warning("%s is in another space, so every text is embedded again", shown)
        header = Written(ledger.rows, width, str(client.space), client.describe().traits.holdout)
        start = partial(threads.submit, send, priority="bulk")
        written = _write(out, header, receipt, ledger, stored, start)
    if written.truncated:
        log.warning(
            f"{written.truncated:,} texts were longer than the model reads, and were truncated"
        )
    log.info(
        f"Wrote {written.rows:,} vectors in the space {written.space} to {shown}; "
        f"{written.embedded:,} were embedded now"
    )
    return written


def _earlier_receipt(out: Path, new: Receipt) -> Receipt | None:
    if not out.exists():
        return None
    if read_receipt(new.path, out):  # a run was killed between its last two steps
        new.path.replace(receipt_path(out))
    return read_receipt(receipt_path(out), out)


def _same_request(earlier: Receipt, new: Receipt) -> bool:
    """A new space may have another width. Otherwise, only the data may differ."""
    (space, prompt, _), (new_space, new_prompt, _) = map(json.loads, (earlier.kind, new.kind))
    return earlier.kind == new.kind or (space != new_space and prompt == new_prompt)


Start = Callable[[list[str]], Future[Embeddings]]


def _write(
    out: Path,
    written: Written,
    receipt: Receipt,
    ledger: Ledger,
    earlier: StoredVectors | None,
    start: Start,
) -> Written:
    draft = ledger.folder / "draft.vectors"
    with (
        receipt.path.open("wb") as digests,
        WRITERS[out.suffix.lower()](draft, written) as append,
        progress("Embedding", total=written.rows, unit=" texts") as bar,
    ):
        digests.write(receipt.head())
        for block, new, result in _embedded(ledger.blocks(earlier is not None), start):
            ledger.remember([block[index].digest for index in new], result.vectors)
            vectors = result.vectors.astype("<f4", copy=False)
            if len(new) < len(block):
                vectors = np.empty((len(block), written.dimension), dtype="<f4")
                vectors[new] = result.vectors
                _fill_known(vectors, block, ledger, earlier)
            append([row.id for row in block], vectors)
            digests.write(b"".join(row.digest for row in block))
            cut = written.truncated + int(result.truncated.sum())
            written = replace(written, embedded=written.embedded + len(new), truncated=cut)
            bar.update(len(block))
    with receipt.path.open("ab") as digests, draft.open("rb") as vector_file:
        digests.write(checksum(draft))
        digests.flush()
        for file in (vector_file, digests):
            os.fsync(file.fileno())
    draft.replace(out)
    receipt.path.replace(receipt_path(out))
    return written


def _embedded(
    blocks: Iterable[list[Row]], start: Start
) -> Iterator[tuple[list[Row], list[int], Embeddings]]:
    """Each block, with the places in it that had no vector, and their new ones."""
    started: deque[tuple[list[Row], list[int], Future[Embeddings]]] = deque()
    for block in chain(blocks, [None] * _BLOCKS_IN_FLIGHT):
        if block is not None:
            new = [n for n, row in enumerate(block) if row.offset is None and row.earlier is None]
            started.append((block, new, start([block[place].text for place in new])))
        if started and (block is None or len(started) > _BLOCKS_IN_FLIGHT):
            ready, new, call = started.popleft()
            yield ready, new, call.result()


def _fill_known(
    vectors: Any, block: list[Row], ledger: Ledger, earlier: StoredVectors | None
) -> None:
    if offsets := {n: row.offset for n, row in enumerate(block) if row.offset is not None}:
        vectors[list(offsets)] = ledger.read_vectors(offsets.values(), vectors.shape[1])
    old = {n: row.earlier for n, row in enumerate(block) if row.earlier is not None}
    if earlier and old:
        vectors[list(old)] = earlier.as_stored(np.array(list(old.values())))
