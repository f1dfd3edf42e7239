import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.encoder.packing import FILLER, Packer
from isotrope.encoder.tokens import Tokens


def tokens(texts):
    return Tokens.from_lists(texts, [len(text) // 2 for text in texts])


@given(st.lists(st.integers(1, 150), max_size=80), st.integers(1, 2000), st.booleans())
def test_every_text_comes_back_once_and_whole(lengths, budget, shares_rows):
    texts = [[1000 * n + i for i in range(length)] for n, length in enumerate(lengths)]
    seen = []
    for pack in Packer(150, budget, shares_rows)(tokens(texts)):
        rows, width = pack.token_ids.shape
        assert width <= 150
        assert rows == 1 or rows * width <= budget
        assert shares_rows or rows == len(pack.order)
        assert (pack.segments != FILLER).sum() == sum(lengths[place] for place in pack.order)
        for segment, place in enumerate(pack.order):
            row, column = divmod(pack.starts[segment], width)
            span = slice(column, column + lengths[place])
            assert pack.token_ids[row, span].tolist() == texts[place]
            assert (pack.segments[row, span] == segment).all()
            assert pack.skips[segment] == lengths[place] // 2
        seen += pack.order
    assert sorted(seen) == list(range(len(texts)))


@pytest.mark.parametrize(("shortest", "longest"), [(3, 8), (5, 60), (38, 42), (100, 256)])
def test_little_of_a_batch_is_padding(shortest, longest):
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, 128)
    packs = Packer(256, 1024)(tokens([[1] * length for length in lengths]))
    assert lengths.sum() / sum(pack.token_ids.size for pack in packs) > 0.88


def test_map_restores_order_across_sorting_windows():
    texts = [[n] * (1 + n % 7) for n in range(20_000)]
    found = Packer(64, 4096).map(
        lambda pack: pack.token_ids.ravel()[pack.starts, None], tokens(texts), 1
    )
    assert found.ravel().tolist() == list(range(20_000))


@pytest.mark.parametrize("text", [[], [1] * 9])
def test_a_text_that_fits_no_row_is_refused(text):
    with pytest.raises(ValueError, match="1 to 8 tokens"):
        list(Packer(8, 64)(tokens([text])))
