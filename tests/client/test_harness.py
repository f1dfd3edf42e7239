"""The harness's own logic. `test_bench.py` runs it on Triton."""

from collections import deque
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.client import OverloadedError
from isotrope.client.harness import hardware
from isotrope.client.harness.capacity import Capacity, next_concurrency
from isotrope.client.harness.hardware import Hardware, parse_gauges
from isotrope.client.harness.load import Load, Run, drive
from isotrope.client.harness.measurement import Round, summarise
from isotrope.client.harness.table import format_measurements
from isotrope.client.harness.target import Work

GPU_METRICS = """\
# HELP nv_gpu_utilization GPU utilization rate [0.0 - 1.0)
nv_gpu_utilization{gpu_uuid="GPU-a"} 0.5
nv_gpu_utilization{gpu_uuid="GPU-b"} 1
nv_gpu_memory_total_bytes{gpu_uuid="GPU-a"} 8.589934592e+10
nv_inference_count{model="embed",version="1"} 7
"""


class Clock:
    """Moves only when someone sleeps, so that a busy machine changes nothing."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("isotrope.client.harness.load.time", simulated := Clock())
    return simulated


def test_a_closed_loop_keeps_exactly_its_callers_in_flight(clock):
    waiting, sent = deque(), []

    def send(size, done):
        waiting.append(done)
        sent.append((size, len(waiting)))
        if len(sent) == 5:
            while waiting:
                clock.sleep(1)
                waiting.popleft()(7)

    run = drive(send, Load(3, 5, seconds=10), 30)
    assert sent == [(3, 1), (3, 2), (3, 3), (3, 4)] + [(3, 5)] * 10
    assert run.latencies_s == [1, 2, 3, 4] + [5] * 10
    assert (run.tokens, run.seconds) == (7 * 14, 14)


def test_a_fixed_rate_does_not_wait_for_answers(clock):
    sent = {}
    run = drive(lambda size, done: sent.update({clock.now: done}), Load(1, seconds=5, rate=4), 0)
    assert list(sent) == [number / 4 for number in range(20)]
    assert run.errors == {"DeadlineError": 20}
    sent[0](5)
    assert run.latencies_s == []


@pytest.mark.parametrize(
    ("stall_s", "latencies_s", "errors"),
    [(2.5, [2.5, 1.5, 0.5, 0], {}), (6.5, [6.5, 3.5], {"NotSentError": 2})],
)
def test_a_stall_is_charged_to_the_requests_that_it_held_up(clock, stall_s, latencies_s, errors):
    stalls = [stall_s]

    def send(size, done):
        clock.sleep(stalls.pop() if stalls else 0)
        done(1)

    run = drive(send, Load(1, seconds=4, rate=1), 30)
    assert (run.latencies_s, run.errors) == (pytest.approx(latencies_s, abs=0.003), errors)


def test_a_refused_caller_pauses_and_goes_on(clock):
    run = drive(lambda size, done: done(OverloadedError("full")), Load(1, 2, 0.99), 30)
    assert run.errors == {"OverloadedError": 2 * 20 + 1}  # every 50 ms; the last pause overruns


def test_rounds_are_pooled_and_their_range_is_kept():
    work = Work(requests=4, rows=40, batches=2, queue_s=0.02, compute_s=0.04)
    rounds = [
        Round(Run(1.0, [0.01] * 2, 30, {"OverloadedError": 1}), work, {"gpu_utilization": [0.5]}),
        Round(Run(1.0, [0.03] * 6, 90, {"OverloadedError": 2}), work, {"gpu_utilization": [1.0]}),
    ]
    own = summarise(Load(10, 4), rounds)
    assert (own.texts_per_s, own.texts_per_s_range, own.tokens_per_s) == (40, (20, 60), 60)
    assert (own.p50_ms, own.p99_ms_range, own.errors) == (30, (10, 30), {"OverloadedError": 3})
    assert (own.mean_batch_size, own.queue_ms, own.compute_ms) == (20, 5, 10)
    heads, row = format_measurements([own]).splitlines()
    assert (heads.split()[-2:], row.split()[-1]) == (["ms", "GPU"], "75%")


def test_gpus_are_read_from_tritons_metrics(monkeypatch):
    gauges = parse_gauges(GPU_METRICS)
    assert gauges == {"gpu_utilization": [0.5, 1], "gpu_memory_total_bytes": [80 * 2**30]}
    monkeypatch.setattr(hardware, "read_gauges", lambda url: gauges)
    assert "a GPU with 80.0 GiB" in str(Hardware.of("2 instances", None))


def run_of(texts_per_s, p99_ms, concurrency=1, errors=()):
    return SimpleNamespace(**locals())


@pytest.mark.parametrize(
    ("own", "wins"),
    [
        ([run_of(110, 9)] * 3, True),
        ([run_of(104, 9)] * 3, False),
        ([run_of(150, 9), run_of(150, 9), run_of(99, 9)], False),
        ([run_of(150, 20)] * 3, False),
        ([run_of(150, 9, errors={"OverloadedError": 1})] * 3, False),
    ],
)
def test_only_a_clear_and_steady_gain_within_the_limit_wins(own, wins):
    assert Capacity(10, own).beats(Capacity(10, [run_of(100, 10)] * 3)) is wins


@given(st.floats(0.5, 5), st.floats(0, 10), st.floats(40, 200), st.integers(1, 512))
def test_the_search_ends_near_the_limit(ms_a_caller, idle_ms, limit_ms, callers):
    runs = []
    for _ in range(4):
        runs.append(run_of(callers, idle_ms + ms_a_caller * callers, callers))
        callers = next_concurrency(runs[-1], limit_ms)
    assert Capacity(limit_ms, runs).within[0].p99_ms > 0.65 * limit_ms
