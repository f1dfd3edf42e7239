"""What `evaluate` can measure: a model, a live Triton, or a file of vectors."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from isotrope.client import Client
from isotrope.contract.tensors import DEFAULT_MODEL
from isotrope.corpus import Corpus, DataError
from isotrope.evaluation.figures import LeftOutError
from isotrope.evaluation.geometry import Vectors
from isotrope.evaluation.sources import Embedder, Source
from isotrope.workflows.extras import needs_extra
from isotrope.workflows.progress import BRIEF, progress
from isotrope.workflows.stored_vectors import StoredVectors, open_vectors
from isotrope.workflows.vector_files import WRITERS

_URL = re.compile(r"(?P<address>\w+://[^/\s]+|[^/\s]+:\d+)(?:/(?P<model>.*))?")
_TEXTS_A_CALL = 4096

OnProgress = Callable[[int], object]
Prompts = tuple[str | None, str | None]  # their names, for queries and for documents


@dataclass(frozen=True)
class ModelOptions:
    """For models that run in this process."""

    prompts: dict[str, str] = field(default_factory=dict)  # for those that Isotrope did not train
    max_windows: int = 1
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Opened:
    make: Callable[[], Source]  # a source keeps its vectors, so each is made when its turn comes
    holdout: float | None  # that its training left unseen, if that is known


def is_vector_file(name: str) -> bool:
    return Path(name).suffix.lower() in WRITERS and not Path(name).is_dir()


def is_local_model(name: str) -> bool:
    return not is_vector_file(name) and (Path(name).exists() or not _URL.fullmatch(name))


def open_source(
    name: str, corpus: Corpus, others: list[Corpus], options: ModelOptions, stack: ExitStack
) -> Opened:
    """Whatever can be refused about `name` is refused here, before any long work."""
    if is_vector_file(name):
        stored = stack.enter_context(open_vectors(Path(name)))
        source = FileSource(stored, _rows_by_text(stored, corpus))
        return Opened(lambda: source, stored.holdout)
    if is_local_model(name):
        return _local(name, [corpus, *others], options)
    url = _URL.fullmatch(name)
    assert url is not None
    return _served(name, stack.enter_context(Client(url["address"], url["model"] or DEFAULT_MODEL)))


class FileSource(Source):
    embeds = False

    def __init__(self, stored: StoredVectors, rows: dict[str, int]) -> None:
        self._stored, self._rows = stored, rows

    def documents(self, texts: Sequence[str]) -> Vectors:
        try:
            return self._stored.take(np.array([self._rows[text] for text in texts]))
        except KeyError:
            raise LeftOutError("a vector file has only the texts of DATA") from None

    queries = documents


def _rows_by_text(stored: StoredVectors, corpus: Corpus) -> dict[str, int]:
    documents, ids = corpus.documents(), stored.ids()
    if ids is None:
        if stored.count != len(documents):
            raise DataError(
                f"{stored.path} has {stored.count:,} vectors and no ids, so it cannot be matched "
                f"to the {len(documents):,} texts of {corpus.source}"
            )
        return {text: row for row, text in enumerate(documents.values())}
    rows = {key: row for row, key in enumerate(ids)}
    if len(rows) < stored.count:
        twice = next(key for row, key in enumerate(ids) if rows[key] != row)
        raise DataError(f"{stored.path} has the id {twice!r} twice")
    if missing := [key for key in documents if key not in rows]:
        raise DataError(
            f"{stored.path} has no vector for {len(missing):,} ids of {corpus.source}, "
            f"such as {missing[0][:60]!r}"
        )
    return {text: rows[key] for key, text in documents.items()}


def _local(name: str, corpora: list[Corpus], options: ModelOptions) -> Opened:
    with needs_extra("train"):
        from isotrope.encoder.devices import fast_dtype
        from isotrope.encoder.model import Encoder
        from isotrope.encoder.readability import check_readable
        from isotrope.training.record import recorded_holdout

    encoder = Encoder.load(name, trust_remote_code=options.trust_remote_code)
    holdout = recorded_holdout(name)
    if holdout is None:
        encoder = encoder.with_prompts(options.prompts)
    for corpus in corpora:
        check_readable(encoder, corpus.source, corpus.columns())
    tokenizer = encoder.tokenizer.with_rules(max_windows=options.max_windows)
    encoder, dtype = replace(encoder, tokenizer=tokenizer), fast_dtype(encoder.device)

    def embed(prompt: str | None, texts: list[str], on_progress: OnProgress) -> Vectors:
        return encoder.embed(texts, prompt=prompt, dtype=dtype, on_progress=on_progress)

    return Opened(partial(_embedder, name, embed, tokenizer.retrieval_prompts()), holdout)


def _served(name: str, client: Client) -> Opened:
    served = client.describe()

    def embed(prompt: str | None, texts: list[str], on_progress: OnProgress) -> Vectors:
        vectors = np.empty((len(texts), served.dimension), dtype=np.float32)
        for first in range(0, len(texts), _TEXTS_A_CALL):
            block = slice(first, first + _TEXTS_A_CALL)
            vectors[block] = client.embed(texts[block], prompt=prompt, priority="bulk")
            on_progress(len(vectors[block]))
        return vectors

    return Opened(
        partial(_embedder, name, embed, served.traits.retrieval_prompts), served.traits.holdout
    )


def _embedder(
    name: str, embed: Callable[[str | None, list[str], OnProgress], Vectors], prompts: Prompts
) -> Source:
    def shown(prompt: str | None, texts: list[str]) -> Vectors:
        with progress(f"Embedding with {name}", total=len(texts), unit=" texts", **BRIEF) as bar:
            return embed(prompt, texts, bar.update)

    query, document = prompts
    return Embedder(partial(shown, document), None if query == document else partial(shown, query))
