"""Made-up entities and models with random weights, for timing where nothing can be fetched."""

import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import BertWordPieceTokenizer
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

VOCABULARY_SIZE = 30_522
# By model_type: BERT-base, ModernBERT-base, Qwen3-Embedding-0.6B, EmbeddingGemma and Llama 3.2 1B.
SHAPES: dict[str, dict[str, object]] = {
    "bert": {},
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3},
    "qwen3": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 32_768,
    },
    "gemma3_text": {
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 24,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "max_position_embeddings": 2048,
        "sliding_window": 512,
        "use_bidirectional_attention": True,
    },
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
}
TINY_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


def write_entities(folder: Path, count: int) -> None:
    """Of about 20 tokens and uneven, as WordNet's are, from the words of Python's own manual."""
    words, chance = re.findall("[a-z]+", " ".join(topics.values())), random.Random(0)

    def phrase(length: float) -> str:
        return " ".join(chance.choices(words, k=max(1, round(length))))

    rows = [
        {
            "id": number,
            "name": phrase(chance.uniform(1, 3)),
            "description": phrase(chance.gammavariate(3, 5)),
            "aliases": [phrase(3)],
        }
        for number in range(count)
    ]
    folder.mkdir()
    (folder / "entities.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")


def write_model(folder: Path, texts: list[str], model_type: str, tiny: bool) -> None:
    """Write `model_type` in its published or a `tiny` shape, with a tokenizer for `texts`."""
    trained = BertWordPieceTokenizer()
    trained.train_from_iterator(texts, vocab_size=VOCABULARY_SIZE, show_progress=False)
    tokenizer = BertWordPieceTokenizer(trained.get_vocab())  # which now adds [CLS] and [SEP]
    torch.manual_seed(0)
    shape = SHAPES[model_type] | (TINY_SHAPE if tiny else {})
    special_ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = AutoConfig.for_model(model_type, vocab_size=VOCABULARY_SIZE, **special_ids, **shape)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "pad", "unk")}
    file = str(folder / "tokenizer.json")
    PreTrainedTokenizerFast(
        tokenizer_file=file, model_max_length=config.max_position_embeddings, **special
    ).save_pretrained(folder)
