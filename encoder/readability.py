"""Refusing data that a model's vocabulary cannot spell."""

import logging
import random
from collections.abc import Mapping, Sequence

from isotrope.encoder.model import Encoder
from isotrope.encoder.settings import ModelError

log = logging.getLogger(__name__)

MULTILINGUAL_BASE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_SAMPLE = 2000
# English BERT vocabularies hold a few hundred common Chinese characters, so a Chinese text is
# never wholly unknown to them.
_UNKNOWN_SHARE_OF_UNREADABLE_TEXT = 0.3


def check_readable(encoder: Encoder, source: str, columns: Mapping[str, Sequence[str]]) -> None:
    """Raise if the model cannot read half of any one kind of text, and warn above 2%."""
    unknown_id = encoder.source_tokenizer.unk_token_id
    special = encoder.source_tokenizer.num_special_tokens_to_add()
    for kind, texts in columns.items():
        if not texts:
            continue
        sample = random.Random(0).sample(texts, min(len(texts), _SAMPLE))
        unreadable = sum(
            ids.count(unknown_id) > _UNKNOWN_SHARE_OF_UNREADABLE_TEXT * (len(ids) - special)
            for ids in encoder.tokenizer(sample, [""] * len(sample)).ids
        ) / len(sample)
        message = (
            f"{encoder.name} cannot read {unreadable:.0%} of the {kind} in {source}, which turn "
            f"into unknown tokens; use a base made for their language, such as {MULTILINGUAL_BASE}"
        )
        if unreadable >= 0.5:
            raise ModelError(message)
        if unreadable > 0.02:
            log.warning(message)
