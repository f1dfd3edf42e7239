"""Linking of held-out entities after the same training time, beside sentence-transformers."""

import tempfile
import time
from pathlib import Path

from training_setup import OURS, PEER, common_parser, read_data, train_peer, write_pairs
from wordnet import read_graph

from isotrope.corpus import Graph, Split
from isotrope.workflows.evaluate import evaluate
from isotrope.workflows.train import train

SPLIT = Split(0.1)


def alias_pairs(graph: Graph) -> list[tuple[str, str]]:
    """The training rows that pair an alias with its entity's text."""
    aliased = {(alias, entity.text) for entity in graph.entities for alias in entity.mentions}
    examples = graph.examples(SPLIT)
    return [row for row in zip(examples.anchors, examples.positives, strict=True) if row in aliased]


def print_scores(name: str, model: str | Path, graph: Graph, training: str = "") -> None:
    linking = evaluate(model, graph)[str(model)].linking
    assert linking is not None
    print(f"{name:24}Acc@1 {linking.acc_at_1:.3f}   MRR {linking.mrr:.3f}   {training}", flush=True)


def describe(pairs: float, seconds: float, started: float) -> str:
    whole = time.perf_counter() - started
    return f"{pairs:,.0f} pairs in {seconds:.0f} s ({whole:.0f} s with loading and saving)"


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--wordnet", type=Path, help="in place of --data: the folder of data.noun")
    parser.add_argument("--seconds", type=float, default=211)
    parser.add_argument(
        "--peer-duplicates",
        action="store_true",
        help="plain shuffling, not the no-duplicates sampler that is advised for its loss",
    )
    parser.add_argument("--peer-attention", default="eager", help="the faster one on a CPU")
    options = parser.parse_args()
    graph = read_graph(options.wordnet) if options.wordnet else read_data(options.data)
    if not isinstance(graph, Graph) or not (rows := alias_pairs(graph)):
        parser.error(f"{graph.source} is not a graph with aliases")
    task = graph.linking(SPLIT)
    print(f"{len(task.queries):,} held-out aliases against {len(task.candidates):,} entities")
    print_scores("untrained", options.model, graph)
    with tempfile.TemporaryDirectory() as scratch:
        pairs, theirs, ours = (Path(scratch, name) for name in ("pairs.jsonl", "theirs", "ours"))
        write_pairs(pairs, rows)
        flags = [] if options.peer_duplicates else ["--no-duplicates"]
        started = time.perf_counter()
        report = train_peer(
            options.peer_python,
            pairs,
            *flags,
            model=options.model,
            seconds=options.seconds,
            attention=options.peer_attention,
            save=theirs,
        )
        print_scores(PEER, theirs, graph, describe(report["pairs"], report["seconds"], started))
        started = time.perf_counter()
        run = train(graph, base=options.model, out=ours, max_minutes=options.seconds / 60)
        print_scores(OURS, ours, graph, describe(run.pairs, run.seconds, started))


if __name__ == "__main__":
    main()
