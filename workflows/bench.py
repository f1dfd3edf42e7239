"""`isotrope bench`"""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from isotrope.client.harness import perf_analyzer as analyzer
from isotrope.client.harness.hardware import Hardware, find_metrics
from isotrope.client.harness.load import Load
from isotrope.client.harness.measurement import Measurement, measure
from isotrope.client.harness.target import open_target
from isotrope.contract.tensors import DEFAULT_MODEL
from isotrope.corpus import Corpus, ReadOptions, read
from isotrope.workflows.extras import needs_extra
from isotrope.workflows.outputs import json_report, staged, text_report

with needs_extra("data"):
    from isotrope.workflows.progress import progress

log = logging.getLogger(__name__)

_USUAL_SHAPES = ((32, 16), (1, 64), (1, 1))  # bulk, many callers, one caller
_SWEPT_SIZES, _SWEPT_CONCURRENCIES = (1, 8, 32), (1, 4, 16, 64)
_SWEPT_SHARES = (0.5, 0.8)  # of the highest rate that the closed loops reached
_MOST_ROUNDS = 100
_AGREEMENT = 0.1

_Value = TypeVar("_Value")


def bench(
    *,
    url: str,
    texts: str | Path | Corpus,
    model: str = DEFAULT_MODEL,
    request_size: int | Sequence[int] | None = None,
    concurrency: int | Sequence[int] | None = None,
    rate: float | Sequence[float] | None = None,
    sweep: bool = False,
    seconds: float = Load.seconds,
    rounds: int = 3,
    metrics_url: str | None = None,
    perf_analyzer: str | None = None,
    perf_input: str | Path | None = None,
    json: str | Path | None = None,
    plot: str | Path | None = None,
    reading: ReadOptions = ReadOptions(),
    **connection: Any,
) -> list[Measurement]:
    """Measure a server on shuffled real texts.

    The loads are each `request_size` at each `concurrency` and `rate`; with none of them, three
    usual ones. `sweep` takes a grid for those that are not given. `perf_analyzer` is that program,
    to run under the same loads.
    """
    if not 1 <= rounds <= _MOST_ROUNDS:
        raise ValueError(f"--rounds {rounds} must be 1 to {_MOST_ROUNDS}")
    loads = _loads(_listed(request_size), _listed(concurrency), _listed(rate), sweep, seconds)
    with ExitStack() as stack:
        record, draw = stack.enter_context(json_report(json)), stack.enter_context(_plotter(plot))
        keep_input = stack.enter_context(text_report(perf_input, ".json"))
        target = stack.enter_context(
            open_target(url, model, partial(shuffled_texts, texts, reading), **connection)
        )
        program = perf_analyzer and analyzer.find_program(perf_analyzer, target, loads)
        metrics = find_metrics(metrics_url, target.endpoints[0])

        def run(title: str, chosen: list[Load]) -> list[Measurement]:
            with progress(title, total=rounds * len(chosen), unit=" runs") as bar:
                if not program:
                    return measure(target, chosen, rounds, metrics, bar.update)
                # Load by load, so that both tools see the machine in the same state.
                return [
                    replace(own, perf_analyzer=analyzer.run(program, target, load))
                    for load in chosen
                    for own in measure(target, [load], rounds, metrics, bar.update)
                ]

        measurements = run("Benchmarking", loads)
        if sweep and rate is None:
            measurements += run("At fixed rates", _below_capacity(measurements, seconds))
        hardware = Hardware.of(target.served.instances, metrics)
        log.info("%s", hardware)
        record(
            {
                "model": model,
                "rounds": rounds,
                "hardware": asdict(hardware),
                "measurements": list(map(asdict, measurements)),
            }
        )
        draw(measurements)
        keep_input(analyzer.input_data(target.texts))
    for each in measurements:
        _warn_of_doubts(each)
    return measurements


def shuffled_texts(data: str | Path | Corpus, reading: ReadOptions) -> list[str]:
    texts = list(read(data, reading).documents().values())
    random.Random(0).shuffle(texts)
    return texts


def _listed(given: _Value | Sequence[_Value] | None) -> Sequence[_Value]:
    return () if given is None else given if isinstance(given, Sequence) else (given,)


def _loads(
    sizes: Sequence[int],
    concurrencies: Sequence[int],
    rates: Sequence[float],
    sweep: bool,
    seconds: float,
) -> list[Load]:
    if sweep:
        sizes, concurrencies = sizes or _SWEPT_SIZES, concurrencies or _SWEPT_CONCURRENCIES
    if not (sizes or concurrencies or rates):
        return [Load(*shape, seconds) for shape in _USUAL_SHAPES]
    paces = [*((n, None) for n in concurrencies), *((None, r) for r in rates)] or [(1, None)]
    return [Load(size, n, seconds, rate) for size in sizes or (1,) for n, rate in paces]


def _below_capacity(closed: Sequence[Measurement], seconds: float) -> list[Load]:
    capacities: dict[int, float] = {}
    for each in sorted(closed, key=lambda m: (m.request_size, m.texts_per_s)):
        capacities[each.request_size] = each.texts_per_s / each.request_size
    return [
        Load(size, None, seconds, float(f"{share * capacity:.2g}"))
        for size, capacity in capacities.items()
        for share in _SWEPT_SHARES
    ]


@contextmanager
def _plotter(target: str | Path | None) -> Iterator[Callable[[list[Measurement]], object]]:
    if target is None:
        yield lambda measurements: None
        return
    if Path(target).suffix.lower() not in (".png", ".svg") or Path(target).is_dir():
        raise ValueError(f"--plot {target} must be a file that ends in .png or .svg")
    with needs_extra("evaluate"):
        from isotrope.client.harness.plot import draw
    with staged(Path(target)) as draft:
        yield partial(draw, file=draft)


def _warn_of_doubts(own: Measurement) -> None:
    if own.errors:
        log.warning("%s: %s", own.load, ", ".join(f"{n:,} {k}" for k, n in own.errors.items()))
    if own.cache_hits:
        log.warning("%s: Triton's cache answered %d requests", own.load, own.cache_hits)
    if own.perf_analyzer and abs(own.perf_analyzer.texts_per_s / own.texts_per_s - 1) > _AGREEMENT:
        log.warning(
            "%s: perf_analyzer differs by over 10%%. The machine may be drifting, or the callers "
            "taking the server's cores",
            own.load,
        )
