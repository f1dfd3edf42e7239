import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.client import AsyncClient, Client, InvalidInputError
from isotrope.client.cache import Cache


@pytest.fixture
def sent(client):
    """How many texts the server has embedded since this was last called."""
    counts = [client.statistics().texts]

    def since():
        counts.append(client.statistics().texts)
        return counts[-1] - counts[-2]

    return since


@given(st.lists(st.integers(0, 9)), st.integers(0, 5))
def test_it_keeps_those_that_were_used_last(keys, size):
    cache = Cache(size)
    for key in keys:
        if cache.get(key) is None:
            cache.put(key, key)
    expected = list(dict.fromkeys(reversed(keys)))[:size]
    assert {key for key in range(10) if cache.get(key) is not None} == set(expected)


def test_duplicates_are_sent_once(client, sent):
    result = client.embed_with_details(["a", "bb", "a", "a", "bb"])
    assert (sent(), result.tokens.tolist()) == (2, [3, 4, 3, 3, 4])
    np.testing.assert_array_equal(result.vectors, result.vectors[[0, 1, 0, 0, 1]])


def test_a_hit_is_by_prompt_and_safe_from_the_callers_edits(server, sent):
    with Client(server.url, cache_size=3) as client:
        first = client.embed_with_details(["a", "a " * 99])
        expected = first.vectors.copy()
        first.vectors[:] = 0
        again = client.embed_with_details(["new", "a", "a " * 99])
        assert (sent(), again.truncated.tolist()) == (3, [False, False, True])
        np.testing.assert_array_equal(again.vectors[1:], expected)
        assert client.embed(["a"], prompt="query")[0] @ expected[0] < 0.999


def test_hot_queries_outlast_the_cache(server, sent, tmp_path):
    (tmp_path / "hot.txt").write_bytes("\ufeff订单\r\n\r\npay \r\npay".encode())
    with Client(server.url, cache_size=1) as client:
        assert client.precompute(tmp_path / "hot.txt", prompt="query") == 2
        client.embed(["b", "c"])
        assert sent() == 4
        client.embed(["pay", "订单"], prompt="query")
        assert sent() == 0


def test_top_k_uses_both_prompts_and_is_cached(server, client, sent, tiny_model, reference):
    documents = ["order", "pay", "网关", "zz zz"]
    query = reference(tiny_model, "pay", prompt_name="query")
    cosines = reference(tiny_model, documents, prompt_name="document") @ query
    hits = client.top_k("pay", documents, k=3)
    assert [hit.place for hit in hits] == np.argsort(-cosines)[:3].tolist()
    assert (client.top_k("pay", iter(documents), k=3), sent()) == (hits, 5)
    assert client.top_k("pay", documents[::-1], k=3)[0].place == 3 - hits[0].place
    awaited = asyncio.run(AsyncClient(server.url).similarity("pay", "order"))
    assert [client.similarity("pay", "order"), awaited] == pytest.approx([cosines[0]] * 2, abs=5e-3)
    with pytest.raises(InvalidInputError, match="list of strings"):
        client.top_k("pay", "order")
