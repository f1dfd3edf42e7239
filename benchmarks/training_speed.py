"""Pairs a second and peak memory in training, beside sentence-transformers' own trainer.

Both sides inherit the environment, and with it any MALLOC_ settings.
"""

import json
import math
import random
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from training_peer import LEARNING_RATE, peak_megabytes, steady_rate
from training_setup import OURS, PEER, common_parser, read_data, train_peer, write_pairs

from isotrope.corpus import Split

Report = dict[str, float]


def train_ours(pairs: Path, model: str, discarded_steps: int, **settings: Any) -> Report:
    # Imported in the child alone, because a process inherits the peak memory of its parent.
    from isotrope.workflows.train import train

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "model")
        train(pairs, base=model, out=out, validation=0.0, holdout=0.0, **settings)
        lines = (out / "logs/log.jsonl").read_text(encoding="utf-8").splitlines()
    step_ends = [entry["seconds"] for entry in map(json.loads, lines) if "loss" in entry]
    if len(step_ends) != settings["max_steps"]:
        raise RuntimeError(f"the log holds {len(step_ends)} steps, not {settings['max_steps']}")
    return {
        "pairs_a_second": steady_rate(step_ends, discarded_steps, settings["batch_size"]),
        "peak_megabytes": peak_megabytes(),
    }


def in_new_process(run: Callable[[], Report]) -> Report:
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(run).result()


def print_summary(reports: dict[str, list[Report]]) -> None:
    rates = {name: [report["pairs_a_second"] for report in own] for name, own in reports.items()}
    for name, own in rates.items():
        median = statistics.median(own)
        peak = max(report["peak_megabytes"] for report in reports[name])
        print(
            f"{name:32}{median:8,.1f} pairs/s ({min(own):,.1f} to {max(own):,.1f})"
            f"   peak {peak:,.0f} MB   {OURS} is {statistics.median(rates[OURS]) / median:.2f}x"
        )


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--max-length", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=12, help="that are timed in each run")
    parser.add_argument("--discarded-steps", type=int, default=4, help="that come before them")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-attention", nargs="+", default=["sdpa", "eager"])
    options = parser.parse_args()
    if min(options.steps, options.discarded_steps, options.rounds) < 1:
        parser.error("--steps, --discarded-steps and --rounds must be 1 or more")
    examples = read_data(options.data).examples(Split())
    distinct = list(dict.fromkeys(zip(examples.anchors, examples.positives, strict=True)))
    steps = options.discarded_steps + options.steps
    batches = min(steps, len(distinct) // options.batch_size)
    if not batches:
        parser.error(f"the data gives {len(distinct)} pairs, which is less than one batch")
    same = ("model", "batch_size", "max_length", "dropout", "discarded_steps")
    shared = {name: getattr(options, name) for name in same}
    with tempfile.TemporaryDirectory() as scratch:
        pairs = Path(scratch, "pairs.jsonl")
        ours = {"max_steps": steps, "epochs": math.ceil(steps / batches), **shared}
        contenders: dict[str, Callable[[], Report]] = {
            OURS: partial(
                in_new_process, partial(train_ours, pairs, learning_rate=LEARNING_RATE, **ours)
            )
        }
        for attention in options.peer_attention:
            contenders[f"{PEER}, {attention}"] = partial(
                train_peer, options.peer_python, pairs, steps=steps, attention=attention, **shared
            )
        names = list(contenders)
        reports: dict[str, list[Report]] = {name: [] for name in names}
        for number in range(options.rounds):
            write_pairs(pairs, random.Random(number).sample(distinct, batches * options.batch_size))
            turn = number % len(names)
            for name in names[turn:] + names[:turn]:
                reports[name].append(contenders[name]())
                rate = reports[name][-1]["pairs_a_second"]
                print(f"round {number + 1}: {name}, {rate:,.1f} pairs/s", flush=True)
    print_summary(reports)


if __name__ == "__main__":
    main()
