"""Requests and replies of one served model. Nothing here does I/O."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from isotrope.client.errors import (
    ClientError,
    InvalidInputError,
    ModelNotFoundError,
    SpaceMismatchError,
)
from isotrope.client.wire import Outputs
from isotrope.contract import tensors
from isotrope.contract.traits import Traits

_REQUEST_BYTES_PER_TEXT = 512  # of `request_size`; a request of longer texts has fewer
_MIN_REQUESTS_IN_FLIGHT = 8
_OUTPUTS = (tensors.EMBEDDING, tensors.TOKENS, tensors.TRUNCATED, tensors.SPACE)


@dataclass(frozen=True)
class Embeddings:
    vectors: NDArray[np.float32]  # [N, D], unit rows
    tokens: NDArray[np.int32]  # [N]
    truncated: NDArray[np.bool_]  # [N]

    @classmethod
    def empty(cls, count: int, dimension: int) -> "Embeddings":
        vectors = np.empty((count, dimension), dtype=np.float32)
        return cls(vectors, np.empty(count, dtype=np.int32), np.empty(count, dtype=bool))

    def take(self, rows: list[int]) -> "Embeddings":
        return Embeddings(self.vectors[rows], self.tokens[rows], self.truncated[rows])

    def shortened(self, width: int) -> "Embeddings":
        if width == self.vectors.shape[1]:
            return self
        cut = self.vectors[:, :width]
        return replace(self, vectors=cut / np.linalg.norm(cut, axis=1, keepdims=True))


@dataclass(frozen=True)
class Statistics:
    """Triton's counts for the model since it was loaded."""

    texts: int
    batches: int
    requests: int
    cache_hits: int
    queue_s: float  # summed over the requests
    compute_s: float


@dataclass(frozen=True)
class ServedModel:
    dimension: int
    traits: Traits
    versions: list[int]  # that the server is set to answer with
    max_texts: int  # in a request
    # The native backends want texts of like length together. Our own packs a mix better.
    pads_attention: bool
    steps: list[str]  # the models of its ensemble, if it is one
    instances: str  # in words
    requests_in_flight: int  # for one call to keep every instance of one replica busy

    @classmethod
    def of(cls, config: Any) -> "ServedModel":
        dims = {output.name: output.dims for output in config.output}
        if not set(_OUTPUTS) <= set(dims):
            raise ModelNotFoundError(f"the model {config.name} was not exported by Isotrope")
        instance_count = sum(
            group.count * max(1, len(group.gpus)) for group in config.instance_group
        )
        return cls(
            dimension=dims[tensors.EMBEDDING][0],
            traits=Traits.of({name: each.string_value for name, each in config.parameters.items()}),
            versions=list(config.version_policy.specific.versions),
            max_texts=config.max_batch_size,
            pads_attention=config.platform == "ensemble",
            steps=[step.model_name for step in config.ensemble_scheduling.step],
            instances=" and ".join(map(_describe_group, config.instance_group)) or "an ensemble",
            requests_in_flight=max(_MIN_REQUESTS_IN_FLIGHT, 2 * instance_count),
        )

    def width(self, dimensions: int | None) -> int:
        """Cutting other vectors short would lose accuracy without a sign."""
        narrowest = min(self.traits.matryoshka, default=self.dimension)
        if dimensions is None or (
            type(dimensions) is int and narrowest <= dimensions <= self.dimension
        ):
            return dimensions or self.dimension
        allowed = f"{narrowest} to {self.dimension}"
        if narrowest == self.dimension:
            allowed = f"{self.dimension}, since the model was not trained with matryoshka"
        raise InvalidInputError(f"dimensions={dimensions!r:.20} must be {allowed}")

    def split_rows(
        self, texts: list[bytes], rows: Sequence[int], max_texts: int
    ) -> Iterator[tuple[Sequence[int], list[bytes]]]:
        """Yield the row indices and the texts of each request, for these `rows` of `texts`."""
        if self.pads_attention:
            rows = sorted(rows, key=lambda row: len(texts[row]))
        max_bytes = _REQUEST_BYTES_PER_TEXT * self.traits.request_size
        first = 0
        while first < len(rows):
            request_texts = list(map(texts.__getitem__, rows[first : first + max_texts]))
            if sum(map(len, request_texts)) > max_bytes:
                sizes = list(accumulate(map(len, request_texts)))
                del request_texts[bisect_left(sizes, max_bytes) + 1 :]
            yield rows[first : first + len(request_texts)], request_texts
            first += len(request_texts)


class SpacePin:
    """Holds to the space that it is given, or else to the first that it sees."""

    def __init__(self, space: str | None) -> None:
        self._held = {"space": space} if space else {}  # `setdefault` is atomic, with no lock

    @property
    def space(self) -> str | None:
        return self._held.get("space")

    def check(self, served: str) -> None:
        if served != self._held.setdefault("space", served):
            raise SpaceMismatchError(
                f"the server gives vectors in the space {served}, not {self.space}; "
                "they cannot be compared"
            )


def encode_texts(texts: Iterable[str]) -> list[bytes]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InvalidInputError("texts must be a list of strings; pass [text] for one")
    texts = list(texts)
    try:
        encoded = list(map(str.encode, texts))
    except TypeError:
        index = next(index for index, text in enumerate(texts) if not isinstance(text, str))
        raise InvalidInputError(
            f"texts[{index}] is {type(texts[index]).__name__}, not str"
        ) from None
    except UnicodeEncodeError as error:
        index = next(index for index, text in enumerate(texts) if text is error.object)
        raise InvalidInputError(f"texts[{index}] holds half of a surrogate pair") from None
    if (size := max(map(len, encoded), default=0)) > tensors.MAX_TEXT_BYTES:
        index = list(map(len, encoded)).index(size)
        raise InvalidInputError(
            f"texts[{index}] has {size:,} bytes; the limit is {tensors.MAX_TEXT_BYTES:,}"
        )
    return encoded


def framed(items: Iterable[bytes]) -> bytes:
    """As a BYTES tensor."""
    return b"".join([len(item).to_bytes(4, "little") + item for item in items])


def infer_request(
    model: str, texts: list[bytes], prompt: str | None, priority: str, timeout_s: float
) -> Any:
    columns = {tensors.TEXT: framed(texts)}
    if prompt is not None:
        columns[tensors.PROMPT] = framed([prompt.encode()]) * len(texts)
    # With no output named, Triton returns them all.
    request = service_pb2.ModelInferRequest(model_name=model)
    request.parameters["priority"].int64_param = tensors.PRIORITIES[priority]
    # So that the server drops from its queue what nobody waits for any more.
    request.parameters["timeout"].int64_param = round(timeout_s * 1e6)
    for name, column in columns.items():
        request.inputs.add(name=name, datatype="BYTES", shape=(len(texts), 1))
        request.raw_input_contents.append(column)
    return request


def store(result: Embeddings, rows: Sequence[int], pin: SpacePin, raw: Outputs) -> None:
    vectors = np.frombuffer(raw[tensors.EMBEDDING], dtype="<f4").reshape(len(rows), -1)
    if vectors.shape[1] != result.vectors.shape[1]:
        raise SpaceMismatchError(
            f"the server gives {vectors.shape[1]} dimensions, not {result.vectors.shape[1]}"
        )
    spaces = raw[tensors.SPACE]
    pin.check(str(spaces[4 : 4 + int.from_bytes(spaces[:4], "little")], "utf-8"))
    index: Any = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    result.vectors[index] = vectors
    if not np.isfinite(np.einsum("nd->", result.vectors[index])):  # the copy is aligned, so faster
        raise ClientError("the model gave a vector that is not finite")
    result.tokens[index] = np.frombuffer(raw[tensors.TOKENS], dtype="<i4")
    result.truncated[index] = np.frombuffer(raw[tensors.TRUNCATED], dtype=bool)


def read_statistics(reply: Any) -> Statistics:
    versions = reply.model_stats
    times = [version.inference_stats for version in versions]
    computing = [
        part for t in times for part in (t.compute_input, t.compute_infer, t.compute_output)
    ]
    return Statistics(
        texts=sum(version.inference_count for version in versions),
        batches=sum(version.execution_count for version in versions),
        requests=sum(own.success.count for own in times),
        cache_hits=sum(own.cache_hit.count for own in times),
        queue_s=sum(own.queue.ns for own in times) / 1e9,
        compute_s=sum(part.ns for part in computing) / 1e9,
    )


def _describe_group(group: Any) -> str:
    where = f"each of {len(group.gpus)} GPUs" if group.gpus else "the CPU"
    return f"{group.count} instances on {where}"
