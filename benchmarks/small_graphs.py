"""Tuning on a graph: the gain on held-out entities, and passage retrieval kept."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from passages import read_passages

from isotrope.corpus import Graph, Linking, Split, read
from isotrope.encoder.devices import fast_dtype
from isotrope.encoder.model import Encoder
from isotrope.encoder.readability import MULTILINGUAL_BASE
from isotrope.evaluation import score
from isotrope.workflows.train import train


def reciprocal_ranks(model: str | Path, tasks: dict[str, Linking]) -> dict[str, float]:
    encoder = Encoder.load(model)
    embed = partial(encoder.embed, dtype=fast_dtype(encoder.device))
    scores = {name: score(task, embed).linking for name, task in tasks.items()}
    return {name: linking.mrr for name, linking in scores.items() if linking}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path)
    parser.add_argument("--passages", type=Path, help="CMRC 2018's JSON file, or MedQuAD's zip")
    parser.add_argument("--model", default=MULTILINGUAL_BASE)
    parser.add_argument("--settings", type=json.loads, default={}, help="for training, as JSON")
    options = parser.parse_args()
    graph = read(options.graph)
    if not isinstance(graph, Graph):
        parser.error(f"{options.graph} is not a graph")
    tasks = {"linking": graph.linking(Split()), "naming": graph.naming(Split())}
    if options.passages:
        tasks["passages"] = read_passages(options.passages)
    before = reciprocal_ranks(options.model, tasks)
    with tempfile.TemporaryDirectory() as out:
        run = train(graph, base=options.model, out=out, **options.settings)
        after = reciprocal_ranks(out, tasks)
    print(f"{run.steps} steps in {run.seconds:.0f} s; {run.validation}")
    for name, base in before.items():
        sizes = f"{len(tasks[name].queries):,} queries, {len(tasks[name].candidates):,} candidates"
        print(f"{name:10}MRR {base:.3f} to {after[name]:.3f}, {after[name] / base:.1%} ({sizes})")


if __name__ == "__main__":
    main()
