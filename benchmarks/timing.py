"""Timing contenders in turns. Every round has new texts, the same for all of them."""

import statistics
import time
from collections.abc import Callable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from isotrope.client import Client

Calls = list[list[str]]
Result = tuple[float, NDArray[np.float32]]  # seconds, and a vector for each text


def through_triton(client: Client, calls: Calls) -> Result:
    started = time.perf_counter()
    results = [client.embed(call) for call in calls]
    return time.perf_counter() - started, np.concatenate(results)


def compare(
    contenders: dict[str, Callable[[Calls], Result]],
    rounds: list[Calls],
    exact: str | Callable[[list[str]], NDArray[np.float32]],
) -> None:
    """Print each one's speed, and its cosines to `exact`: one of them, or a function of texts.

    The first round only warms up.
    """
    names = list(contenders)
    rates: dict[str, list[float]] = {name: [] for name in names}
    cosines: dict[str, list[float]] = {name: [] for name in names}
    for number, calls in enumerate(rounds):
        turn = number % len(names)
        results = {name: contenders[name](calls) for name in names[turn:] + names[:turn]}
        expected = results[exact][1] if isinstance(exact, str) else exact([*chain(*calls)])
        for name, (seconds, vectors) in results.items():
            cosines[name] += (vectors * expected).sum(axis=1).tolist()
            if number:
                rates[name].append(len(vectors) / seconds)
    for name, own in rates.items():
        median = statistics.median(own)
        print(
            f"  {name:32}{median:9,.1f} texts/s ({min(own):,.1f} to {max(own):,.1f})"
            f"   cosine {min(cosines[name]):.5f} lowest, {statistics.mean(cosines[name]):.5f} mean"
            f"   {names[0]} is {statistics.median(rates[names[0]]) / median:.2f}x",
            flush=True,
        )
