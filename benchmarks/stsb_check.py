"""The evaluator against published STS-B scores of untrained BERT, pooled as those were."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from isotrope.corpus import read
from isotrope.workflows.evaluate import evaluate

MODEL = "google-bert/bert-base-uncased"
PUBLISHED = {"first-last average": 59.04, "CLS": 20.29}  # in the README of text2vec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path, help="the test.jsonl that public_data.py wrote")
    corpus = read(parser.parse_args().test)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

    by_length = defaultdict(list)  # so that no batch needs padding
    for text in corpus.documents():
        by_length[len(tokenizer(text).input_ids)].append(text)
    pooled = {name: {} for name in PUBLISHED}
    for texts in by_length.values():
        with torch.no_grad():
            out = model(**tokenizer(texts, return_tensors="pt"), output_hidden_states=True)
        first, last = out.hidden_states[1], out.hidden_states[-1]
        for name, vectors in zip(PUBLISHED, ((first + last).mean(dim=1), last[:, 0]), strict=True):
            pooled[name].update(zip(texts, vectors.tolist(), strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "vectors.npy")
        for name, published in PUBLISHED.items():
            np.save(path, [pooled[name][text] for text in corpus.documents()])
            figures = evaluate(path, corpus, all_queries=True)[str(path)].figures
            print(
                f"{name}: {100 * figures['similarity.spearman'].value:.2f}; published {published}"
            )


if __name__ == "__main__":
    main()
