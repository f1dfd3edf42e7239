"""Isotrope through Triton and the SDK, beside sentence-transformers in its own process."""

import argparse
import json
import logging
import random
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from passages import read_passages
from timing import Calls, Result, compare, through_triton
from wordnet import read_nouns

from isotrope.client import Client
from isotrope.corpus import Entity, Graph
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

OURS, DEFAULT, OPENVINO = "Isotrope", "sentence-transformers, default", "its OpenVINO backend"
OPENVINO_INT8 = "the same, static int8"
DEFAULT_BATCH_SIZE = 32
TRIED_BATCH_SIZES = (8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Workload:
    calls: int
    texts_a_call: int
    make_text: Callable[[Iterator[Entity]], str]

    def draw(self, entities: Iterator[Entity], share: float) -> Calls:
        bulk = self.calls == 1
        size = range(round(self.texts_a_call * (share if bulk else 1)))
        calls = range(1 if bulk else round(self.calls * share))
        return [[self.make_text(entities) for _ in size] for _ in calls]


WORKLOADS = {
    "entities": Workload(1, 2048, lambda entities: next(entities).text),
    "names": Workload(1, 4096, lambda entities: next(entities).name),
    "passages": Workload(1, 128, lambda entities: ". ".join(e.text for e in islice(entities, 18))),
    "calls-of-16": Workload(64, 16, lambda entities: next(entities).text),
    "calls-of-1": Workload(512, 1, lambda entities: next(entities).text),
}


@contextmanager
def peer(python: str, model: str, backend: str) -> Iterator[Callable[..., Result]]:
    command = [python, str(Path(__file__).with_name("peer.py")), model, backend]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as own:

        def run(batch_size: int, calls: Calls, **more: object) -> Result:
            assert own.stdin is not None
            assert own.stdout is not None
            print(
                json.dumps({"calls": calls, "batch_size": batch_size, **more}),
                file=own.stdin,
                flush=True,
            )
            answer = json.loads(own.stdout.readline())
            return answer["seconds"], np.array(answer["vectors"], dtype=np.float32)

        yield run


def best_batch_size(run: Callable[[int, Calls], Result], calls: Calls) -> int:
    """The faster of two runs counts, since the first compiles kernels for its shapes."""
    if len(calls) == 1:
        calls = [calls[0][: max(128, len(calls[0]) // 4)]]
    calls = calls[:16]
    sizes = [size for size in TRIED_BATCH_SIZES if size <= len(calls[0])] or [1]
    return min(sizes, key=lambda size: min(run(size, calls)[0] for _ in range(2)))


def chinese_clauses(file: Path) -> list[Entity]:
    """Distinct sentences of the passages in a SQuAD-like file, cut to the length of entities."""
    passages = read_passages(file).candidates
    clauses = dict.fromkeys(c[:48] for p in passages for c in re.split("[。；，]", p) if len(c) > 8)
    return [Entity(str(number), clause) for number, clause in enumerate(clauses)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="the folder of data.noun, or CMRC's JSON file")
    parser.add_argument("--peer-python", required=True, help="a Python with the peer installed")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--student", help="a folder that `isotrope distill` made from the model")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--share", type=float, default=1.0, help="of the usual texts in a round")
    parser.add_argument("--rounds", type=int, choices=range(3, 9), default=5)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("isotrope").setLevel(logging.INFO)
    source = options.texts
    nouns = read_nouns(source) if source.is_dir() else chinese_clauses(source)
    random.Random(0).shuffle(nouns)
    calibration, nouns = Graph(str(source), nouns[:2000], []), nouns[2000:]
    ours = {OURS: (options.model, "auto"), f"{OURS}, int8": (options.model, "int8")}
    if options.student:
        ours[f"{OURS}, distilled int8"] = options.student, "int8"
    with ExitStack() as stack:
        repository = stack.enter_context(tempfile.TemporaryDirectory())
        for number, (model, precision) in enumerate(ours.values()):
            export(
                model,
                out=repository,
                name=f"m{number}",
                precision=precision,
                calibration=calibration,
            )
        url = stack.enter_context(serve(repository)).url
        clients = {
            name: stack.enter_context(Client(url, f"m{number}", deduplicate=False))
            for number, name in enumerate(ours)
        }
        start = partial(peer, options.peer_python, options.model)
        default = stack.enter_context(start("torch"))
        tuned = {name: stack.enter_context(start("openvino")) for name in (OPENVINO, OPENVINO_INT8)}
        for run in (default, *tuned.values()):
            run(1, [["loaded"]])
        tuned[OPENVINO_INT8](
            1, [["loaded"]], calibration=[e.text for e in calibration.entities[:300]]
        )
        for name in options.workloads:
            entities = iter(random.Random(name).sample(nouns, len(nouns)))
            draw = partial(WORKLOADS[name].draw, entities, options.share)
            tuning, *rounds = (draw() for _ in range(options.rounds + 2))
            sizes = {peer_name: best_batch_size(run, tuning) for peer_name, run in tuned.items()}
            tokens = clients[OURS].embed_with_details(t for call in tuning for t in call).tokens
            print(f"{name}: {tokens.mean():.0f} tokens a text; batch sizes {[*sizes.values()]}")
            contenders: dict[str, Callable[[Calls], Result]] = {
                **{own: partial(through_triton, client) for own, client in clients.items()},
                DEFAULT: partial(default, DEFAULT_BATCH_SIZE),
                **{own: partial(run, sizes[own]) for own, run in tuned.items()},
            }
            compare(contenders, rounds, exact=DEFAULT)


if __name__ == "__main__":
    main()
