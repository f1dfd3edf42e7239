"""Running loads in turns, and what each came to."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from isotrope.client.harness.hardware import Gauges, sampled
from isotrope.client.harness.load import Load, Run, drive
from isotrope.client.harness.perf_analyzer import PerfResult
from isotrope.client.harness.target import Target, Work

_WARM_UP_SHARE = 0.2


@dataclass(frozen=True)
class Measurement:
    """Over all of a load's rounds. A range is the lowest and the highest round."""

    request_size: int
    concurrency: int | None
    rate: float | None
    requests: int  # that were answered
    errors: dict[str, int]
    seconds: float
    texts_per_s: float
    texts_per_s_range: tuple[float, float]
    tokens_per_s: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    p99_ms_range: tuple[float, float]
    # By Triton's statistics, which count other callers too. The times are means for a request.
    mean_batch_size: float
    queue_ms: float
    compute_ms: float
    cache_hits: int
    # By Triton's metrics, if they could be read.
    cpu_utilisation: float | None
    gpu_utilisation: float | None
    gpu_memory_gib: float | None
    perf_analyzer: PerfResult | None = None

    @property
    def load(self) -> Load:
        return Load(self.request_size, self.concurrency, rate=self.rate)


class Round(NamedTuple):
    run: Run
    work: Work
    gauges: Gauges


def measure(
    target: Target,
    loads: Sequence[Load],
    rounds: int = 1,
    metrics_url: str | None = None,
    on_round: Callable[[], object] = lambda: None,
) -> list[Measurement]:
    """The loads take turns, so that a machine that drifts affects them all alike."""
    done: list[list[Round]] = [[] for _ in loads]
    for _ in range(rounds):
        for load, own in zip(loads, done, strict=True):
            warm_up = replace(load, seconds=load.seconds * _WARM_UP_SHARE)
            drive(target.send, warm_up, target.timeout_s)
            before = target.work()
            with sampled(metrics_url) as gauges:
                run = drive(target.send, load, target.timeout_s)
            if run.first_error and not run.latencies_s:
                raise run.first_error
            own.append(Round(run, target.work().plus(before, sign=-1), gauges))
            on_round()
    return list(map(summarise, loads, done))


def summarise(load: Load, rounds: Sequence[Round]) -> Measurement:
    runs, work = [each.run for each in rounds], Work()
    for each in rounds:
        work = work.plus(each.work)
    latencies_ms = [1000 * np.array(run.latencies_s) for run in runs]
    p50, p95, p99 = np.percentile(np.concatenate(latencies_ms), [50, 95, 99]).tolist()
    tails = [float(np.percentile(own, 99)) for own in latencies_ms]
    rates = [len(run.latencies_s) * load.request_size / run.seconds for run in runs]
    requests, seconds = sum(map(len, latencies_ms)), sum(run.seconds for run in runs)

    def gauge(name: str, unit: float = 1) -> float | None:
        samples = [value for each in rounds for value in each.gauges.get(name, ())]
        return fmean(samples) / unit if samples else None

    return Measurement(
        request_size=load.request_size,
        concurrency=load.concurrency,
        rate=load.rate,
        requests=requests,
        errors=dict(sum((Counter(run.errors) for run in runs), Counter())),
        seconds=seconds,
        texts_per_s=requests * load.request_size / seconds,
        texts_per_s_range=(min(rates), max(rates)),
        tokens_per_s=sum(run.tokens for run in runs) / seconds,
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        p99_ms_range=(min(tails), max(tails)),
        mean_batch_size=work.rows / max(1, work.batches),
        queue_ms=1000 * work.queue_s / max(1, work.requests),
        compute_ms=1000 * work.compute_s / max(1, work.requests),
        cache_hits=work.cache_hits,
        cpu_utilisation=gauge("cpu_utilization"),
        gpu_utilisation=gauge("gpu_utilization"),
        gpu_memory_gib=gauge("gpu_memory_used_bytes", 2**30),
    )
