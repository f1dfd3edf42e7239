"""Time and peak memory from a cold start to the first training step, on generated graphs.

python benchmarks/scale.py --entities 100000 1000000
"""

import argparse
import csv
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_RELATIONS = ("is_a", "part_of", "depends_on", "owned_by", "located_in")
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class _FirstStep(BaseException):
    """Ends the run, once there is nothing more to measure."""


def known_words(base: str) -> list[str]:
    """Random letters would take three times the tokens of real text, and the step's memory too."""
    from transformers import AutoTokenizer

    pieces = (piece.lstrip("▁Ġ") for piece in AutoTokenizer.from_pretrained(base).get_vocab())
    return sorted({piece for piece in pieces if len(piece) > 3 and piece.isalpha()})


def write_graph(
    folder: Path, vocabulary: list[str], entities: int, edges: int, aliased: float, types: int = 1
) -> None:
    """Names of three words, descriptions of twelve, and edges that favour a few hubs."""
    chance = random.Random(0)

    def phrase(words: int) -> str:
        return " ".join(chance.choices(vocabulary, k=words))

    with (folder / "entities.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "name", "description", "aliases", "type"])
        for number in range(entities):
            alias = phrase(2) if chance.random() < aliased else ""
            writer.writerow([f"e{number}", phrase(3), phrase(12), alias, number % types])
    with (folder / "relations.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["source", "target", "relation"])
        for _ in range(edges):
            source, target = chance.randrange(entities), int(entities * chance.random() ** 3)
            writer.writerow([f"e{source}", f"e{target}", chance.choice(_RELATIONS)])


def first_step(folder: Path, base: str, started: float) -> tuple[float, int]:
    """Seconds since `started`, and peak bytes. It runs in a new process, so imports count."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from isotrope.workflows.train import train

    def stop(*_: object) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_RSS_UNIT
        raise _FirstStep(time.time() - started, peak)

    register_optimizer_step_post_hook(stop)
    try:
        train(folder, base=base, out=folder / "model", max_minutes=1)
    except _FirstStep as step:
        return step.args
    raise RuntimeError("training took no step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entities", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--edges-per-entity", type=int, default=5)
    parser.add_argument("--aliased", type=float, default=1.0, help="the share with an alias")
    parser.add_argument("--base", default="intfloat/e5-small-v2")
    options = parser.parse_args()
    vocabulary = known_words(options.base)
    for entities in options.entities:
        edges = entities * options.edges_per_entity
        with (
            tempfile.TemporaryDirectory() as name,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
        ):
            write_graph(Path(name), vocabulary, entities, edges, options.aliased)
            seconds, peak = child.submit(first_step, Path(name), options.base, time.time()).result()
        print(
            f"{entities:>10,} entities {edges:>10,} edges {seconds:7.1f} s {peak / 1e9:6.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
