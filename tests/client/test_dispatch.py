"""Retries and failover, on a simulated clock."""

import heapq
import math
from itertools import count
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope import client as sdk
from isotrope.client.dispatch import Dispatcher, Outcome, Replica, Send
from isotrope.client.endpoints import parse_endpoints

SILENT = object()


class Simulation:
    """Each replica is a function from the time to an error, SILENT, or None for an answer."""

    def __init__(self, *behaviours, connected=True):
        urls = [f"replica:{n}" for n in range(len(behaviours))]
        replicas = list(map(Replica, parse_endpoints(urls, None, {})))
        self.behaviours = dict(zip(replicas, behaviours, strict=True))
        self.now, self.sent, self.accepted = 0.0, [], []
        self.dispatcher = Dispatcher(replicas, 30, 3, connected, lambda: self.now)

    def run(self, requests=1, patient=False):
        exchanges = ((n, self.accepted.append) for n in range(requests))
        operation, due, order = self.dispatcher.run("infer", exchanges, patient), [], count()
        outcome = None
        while True:
            try:
                step, outcome = operation.send(outcome), None
            except StopIteration:
                return sorted(self.accepted)
            if isinstance(step, Send):
                self.sent.append(self.now)
                kind = self.behaviours[step.replica](self.now)
                if kind is not SILENT:
                    reply = kind("failed") if kind else step.job.request
                    heapq.heappush(due, (self.now + 0.01, next(order), Outcome(step, reply)))
            elif due and due[0][0] <= self.now + step:
                self.now, _, outcome = heapq.heappop(due)
            else:
                self.now = math.nextafter(self.now + step, math.inf)


def always(kind):
    return lambda now: kind


@given(st.integers(), st.integers(0, 60))
def test_with_one_good_replica_every_request_is_answered_once(seed, requests):
    chance = Random(seed)
    faults = [None, SILENT, sdk.UnavailableError, sdk.OverloadedError, sdk.SpaceMismatchError]
    flaky = [lambda now: chance.choice(faults)] * 2
    assert Simulation(*flaky, always(None)).run(requests) == list(range(requests))


@pytest.mark.parametrize("kind", [sdk.UnavailableError, sdk.ModelNotFoundError])
def test_an_outage_is_ridden_out_with_growing_uneven_pauses(kind):
    runs = [Simulation(lambda now: kind if now < 20 else None) for _ in range(2)]
    assert [run.run() for run in runs] == [[0], [0]]
    assert runs[0].sent != runs[1].sent
    assert all(20 < len(run.sent) < 100 and run.now < 21.1 for run in runs)


@pytest.mark.parametrize(
    ("replicas", "connected", "patient", "raised", "seconds"),
    [
        ([sdk.InvalidInputError] * 2, True, True, sdk.InvalidInputError, 0.01),
        ([sdk.AuthenticationError], True, True, sdk.AuthenticationError, 0.01),
        ([sdk.SpaceMismatchError] * 2, True, True, sdk.SpaceMismatchError, 0.02),
        ([sdk.OverloadedError, sdk.UnavailableError], True, False, sdk.OverloadedError, 0.02),
        ([sdk.OverloadedError], True, True, sdk.OverloadedError, 30),
        ([sdk.ModelNotFoundError], False, False, sdk.ModelNotFoundError, 0.01),
        ([sdk.UnavailableError], False, False, sdk.UnavailableError, 3.5),
        ([sdk.UnavailableError], True, False, sdk.UnavailableError, 30),
        ([SILENT] * 2, True, False, sdk.DeadlineError, 30),
    ],
)
def test_it_waits_only_where_that_can_help(replicas, connected, patient, raised, seconds):
    simulation = Simulation(*map(always, replicas), connected=connected)
    with pytest.raises(raised):
        simulation.run(patient=patient)
    assert simulation.now == pytest.approx(seconds, rel=0.2)
