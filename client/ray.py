"""Embedding a Ray Data dataset against several Triton replicas."""

from typing import Any

import pyarrow as pa

from isotrope.client.clients import Client

_TEXTS_A_BATCH = 4096


def embed_dataset(
    dataset: Any,
    client: Client,
    *,
    column: str = "text",
    prompt: str | None = None,
    dimensions: int | None = None,
    workers: int = 2,
    **options: Any,
) -> Any:
    """`dataset` with the column `embedding` added. `options` go to Ray's `map_batches`.

    Each worker gets a copy of `client`, so all of them hold to one space.
    """
    from ray.data import ActorPoolStrategy

    asked = {"prompt": prompt, "dimensions": dimensions, "priority": "bulk"}
    client.embed([""], **asked)  # type: ignore[arg-type]  # pins the space before it is copied
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(client, column, asked),
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=workers),
        # A worker mostly waits for Triton, and whole cores would leave none for reading.
        **{"batch_size": _TEXTS_A_BATCH, "num_cpus": 0.25, **options},
    )


class _Worker:
    def __init__(self, client: Client, column: str, asked: dict[str, Any]) -> None:
        self._client, self._column, self._asked = client, column, asked

    def __call__(self, batch: Any) -> Any:
        vectors = self._client.embed(batch[self._column].to_pylist(), **self._asked)
        embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        kept = [name for name in batch.column_names if name != "embedding"]
        return batch.select(kept).append_column("embedding", embeddings)
