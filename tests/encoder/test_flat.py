import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.encoder.flat import FlatPacker, list_buckets
from isotrope.encoder.tokens import Tokens


@given(
    st.lists(st.integers(1, 100) | st.integers(1, 1500), max_size=80),
    st.sampled_from([16, 200, 1100, 8000]),
)
def test_every_text_is_packed_once_and_in_order(lengths, token_budget):
    texts = [[index + 1] * length for index, length in enumerate(lengths)]
    actual = []
    for bucket, text_count, inputs in FlatPacker(1500, token_budget, None)(
        Tokens.from_lists(texts)
    ):
        token_ids, positions, offsets, pooled_spans = bucket.split_inputs(inputs)
        assert bucket.token_count <= token_budget or text_count == 1
        assert (np.diff([0, *pooled_spans, bucket.token_count]) >= 0).all()
        assert np.diff(offsets).max() <= bucket.max_length
        for start, end in pooled_spans.reshape(-1, 2)[:text_count]:
            assert positions[start:end].tolist() == list(range(end - start))
            actual.append(token_ids[start:end].tolist())
    assert actual == texts


@pytest.mark.parametrize("token_budget", [16, 4096, 16_384, 131_072])
def test_buckets_do_not_grow_with_the_context_length(token_budget):
    buckets = list_buckets(32_768, token_budget)
    assert len(buckets) == len(list_buckets(1_000_000, token_budget)) <= 82
    assert max(bucket.token_count for bucket in buckets) == token_budget
