"""`isotrope tune`"""

import logging
import math
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from isotrope.client.harness.capacity import Capacity, find_capacities
from isotrope.client.harness.load import Load
from isotrope.client.harness.measurement import Measurement
from isotrope.client.harness.target import open_target
from isotrope.contract.engine import CPU_ENGINES, TOKEN_BUDGETS
from isotrope.contract.tensors import DEFAULT_MODEL
from isotrope.corpus import Corpus, ReadOptions
from isotrope.export.options import check_name
from isotrope.serving.cores import usable_cores
from isotrope.serving.local import local_triton
from isotrope.serving.wheel import ServerError
from isotrope.workflows.bench import shuffled_texts
from isotrope.workflows.extras import needs_extra
from isotrope.workflows.outputs import json_report

with needs_extra("export"):
    import psutil

    from isotrope.export.container import instance_mib
    from isotrope.export.retuning import ActiveVersion, Tuning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    tuning: Tuning
    best: Measurement | None  # None if it could not be served
    gains: list[float]  # over the best so far, run by run
    won: bool


@dataclass(frozen=True)
class Tuned:
    version: int  # that is now active
    changed: bool
    tuning: Tuning
    before: Measurement
    after: Measurement
    trials: list[Trial]

    def __str__(self) -> str:
        now = f"{_describe(self.tuning)}: {_figures(self.after)}"
        if not self.changed:
            return f"Nothing was clearly faster than version {self.version}, with {now}"
        return f"Version {self.version} is active, with {now}. Before: {_figures(self.before)}"


def tune(
    repository: str | Path,
    *,
    texts: str | Path | Corpus,
    p99_ms: float = 250.0,
    request_size: int = 1,
    seconds: float = 1.5,
    name: str = DEFAULT_MODEL,
    json: str | Path | None = None,
    reading: ReadOptions = ReadOptions(),
) -> Tuned:
    """Find the settings that embed the most texts on this machine, with p99 under `p99_ms`.

    Each setting is varied in turn, side by side with the best so far. A winner that then beats
    the present settings again becomes a new, active version of the model.
    """
    check_name(name)
    if not 0 < p99_ms < math.inf:
        raise ValueError(f"--p99-ms {p99_ms} must be positive")
    load = Load(request_size, 1, seconds)
    with json_report(json) as record, tempfile.TemporaryDirectory(prefix="isotrope-") as scratch:
        active = ActiveVersion(Path(repository, name), Path(scratch))
        arena = _Arena(active, Path(scratch, "trial"), shuffled_texts(texts, reading), load, p99_ms)
        leader = present = active.tuning
        (before,) = arena.compare(present)
        log.info("Now, with %s: %s", _describe(present), _figures(before.best))
        trials = []
        for setting in ("engine", "instances", "token_budget", "queue_delay_us"):
            for value in _alternatives(setting, leader, active.on_gpu):
                trials.append(arena.challenge(leader, replace(leader, **{setting: value})))
                leader = trials[-1].tuning if trials[-1].won else leader
        after = before
        if leader != present:
            log.info("Checking the winner against the present settings")
            before, after = arena.compare(present, leader)
            leader, after = (leader, after) if after.beats(before) else (present, before)
        if not after.within:
            raise ValueError(
                f"nothing kept p99 under {p99_ms:g} ms; the nearest was {after.best.p99_ms:.1f}. "
                "Raise --p99-ms, lower --request-size, or serve a distilled or int8 model"
            )
        version = active.version if leader == present else active.install(leader)
        tuned = Tuned(version, leader != present, leader, before.best, after.best, trials)
        record(asdict(tuned))
    return tuned


def _alternatives(setting: str, leader: Tuning, on_gpu: bool) -> list[Any]:
    cores = usable_cores()
    budget = leader.token_budget or TOKEN_BUDGETS["cuda" if on_gpu else "cpu"]
    # Never one instance, with which Triton's batcher oversleeps more: see `serving.scheduling`.
    instances = {2, 3, 4, 6, 8} if on_gpu else {2, 4, cores // 4, cores // 2, cores} - {0, 1}
    tried: dict[str, Sequence[Any]] = {
        "engine": () if on_gpu else CPU_ENGINES,
        "instances": sorted(count for count in instances if count <= 256),
        "token_budget": sorted(
            {max(128, budget // 4), max(128, budget // 2), min(2 * budget, 2**16)}
        ),
        "queue_delay_us": (0, 100, 500, 2000) if on_gpu else (0, 1000, 5000),
    }
    return [value for value in tried[setting] if value != getattr(leader, setting)]


@dataclass
class _Arena:
    """Serves settings side by side in one Triton, and loads them in turns."""

    active: ActiveVersion
    folder: Path
    texts: list[str]
    first_load: Load
    limit_ms: float

    def compare(self, *tunings: Tuning) -> list[Capacity]:
        names = [f"trial{number}" for number in range(len(tunings))]
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            for name, tuning in zip(names, tunings, strict=True):
                self.active.write_trial(self.folder / name, tuning)
            url = stack.enter_context(local_triton(self.folder)).url
            targets = [stack.enter_context(open_target(url, n, lambda: self.texts)) for n in names]
            found = find_capacities(targets, self.first_load, self.limit_ms)
        self.first_load = replace(self.first_load, concurrency=found[0].best.concurrency)
        return found

    def challenge(self, leader: Tuning, challenger: Tuning) -> Trial:
        needed_mib = (leader.instances + challenger.instances) * instance_mib(
            self.active.graph_bytes
        )
        try:
            if needed_mib > psutil.virtual_memory().available / 2**20:
                raise ServerError(f"it may need {needed_mib:,} MiB beside the best so far")
            held, own = self.compare(leader, challenger)
        except ServerError as error:
            log.info("Passing over %s: %s", _describe(challenger), error)
            return Trial(challenger, None, [], won=False)
        won, gains = own.beats(held), own.gains_over(held)
        spread = f"{min(gains):.2f} to {max(gains):.2f} times the best so far"
        log.info("%s: %s%s", _describe(challenger), spread, ", which it replaces" * won)
        return Trial(challenger, own.best, gains, won)


def _describe(tuning: Tuning) -> str:
    engine = "" if tuning.engine == CPU_ENGINES[0] else f" of {tuning.engine}"
    return (
        f"{tuning.instances} instances{engine}, token budget {tuning.token_budget or 'as usual'}, "
        f"queue delay {tuning.queue_delay_us} us"
    )


def _figures(run: Measurement) -> str:
    return (
        f"{run.texts_per_s:,.0f} texts/s at p99 {run.p99_ms:.1f} ms ({run.concurrency} in flight)"
    )
