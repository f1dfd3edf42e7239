"""Each CPU backend and precision through Triton: speed, and cosine to fp32 on unseen texts."""

import argparse
import random
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from timing import compare, through_triton
from wordnet import read_nouns

from isotrope.client import Client
from isotrope.corpus import Graph
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

VARIANTS = (
    "python-auto",
    "python-fp32",
    "python-int8",
    "onnxruntime-fp32",
    "onnxruntime-int8",
    "pytorch-fp32",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=2048, help="in each of four rounds")
    options = parser.parse_args()
    nouns = read_nouns(options.wordnet)
    random.Random(0).shuffle(nouns)
    calibration, unseen = Graph("WordNet", nouns[:5000], []), iter(nouns[5000:])
    rounds = [[[next(unseen).text for _ in range(options.texts)]] for _ in range(4)]
    with ExitStack() as stack:
        repository = stack.enter_context(tempfile.TemporaryDirectory())
        for name in VARIANTS:
            backend, precision = name.split("-")
            chosen = {"name": name, "backend": backend, "precision": precision}
            export(options.model, out=repository, calibration=calibration, **chosen)
        url = stack.enter_context(serve(repository)).url
        clients = {name: stack.enter_context(Client(url, name)) for name in VARIANTS}
        contenders = {name: partial(through_triton, client) for name, client in clients.items()}
        compare(contenders, rounds, exact="python-fp32")


if __name__ == "__main__":
    main()
