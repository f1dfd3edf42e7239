"""Which replica gets a request, when it is tried again, and when to give up. No I/O.

An operation is a generator. It yields what its shell is to do, and is sent what came of it.
"""

import math
import random
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from isotrope.client.endpoints import Endpoint
from isotrope.client.errors import (
    ClientError,
    DeadlineError,
    ModelNotFoundError,
    OverloadedError,
    SpaceMismatchError,
    UnavailableError,
)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0
_REST_S = 1.0  # for a replica that failed, while another can be used
_SILENT_SHARE = 1 / 3  # of the deadline, after which another replica is asked as well
_ANOTHER_MAY_DO = UnavailableError, ModelNotFoundError, SpaceMismatchError
_chance = random.SystemRandom()  # not seeded by the caller, nor the same in forked workers


@dataclass(eq=False)
class Replica:
    endpoint: Endpoint
    pending: set["Send"] = field(default_factory=set)  # kept by the shell
    resting_until: float = 0.0


@dataclass(eq=False)
class _Job:
    request: Any
    accept: Callable[[Any], object]
    started: float
    due: float = 0.0  # when it is next sent
    rounds: int = 0
    asked: dict[Replica, ClientError | None] = field(default_factory=dict)  # in this round
    last_error: ClientError | None = None


@dataclass(eq=False)
class Send:
    replica: Replica
    method: str
    job: _Job
    timeout_s: float


class Outcome(NamedTuple):
    send: Send
    reply: Any  # or a ClientError


_Result = TypeVar("_Result")
# A float is the longest time to wait for an outcome.
Operation = Generator[Send | float, Outcome | None, _Result]
Exchange = tuple[Any, Callable[[Any], object]]  # a request, and what takes its reply


@dataclass
class Dispatcher:
    replicas: list[Replica]
    timeout_s: float
    connect_timeout_s: float
    connected: bool = False  # whether any replica has ever answered
    clock: Callable[[], float] = time.monotonic

    def run(
        self,
        method: str,
        exchanges: Iterable[Exchange],
        patient: bool = False,
        requests_in_flight: int = 8,
    ) -> Operation[None]:
        """Each reply is accepted once. A `patient` request waits out an overload.

        `requests_in_flight` is the limit for each replica.
        """
        waiting, jobs = iter(exchanges), list[_Job]()
        while True:
            room = requests_in_flight * len(self.replicas) - len(jobs)
            jobs += [_Job(*exchange, self.clock()) for exchange in islice(waiting, room)]
            if not jobs:
                return
            now = self.clock()
            for job in jobs:
                if job.due <= now < job.started + self.timeout_s:
                    yield self._send(job, method, now)
            wake = min(jobs[0].started + self.timeout_s, *(job.due for job in jobs))
            outcome = yield max(0.0, wake - now)
            if outcome is None:
                # Only with no reply in hand, so that a caller who was busy loses none.
                if self.clock() >= jobs[0].started + self.timeout_s:
                    raise self._too_late(jobs[0])
            elif outcome.send.job in jobs and self._settle(outcome, patient):
                jobs.remove(outcome.send.job)

    def _send(self, job: _Job, method: str, now: float) -> Send:
        untried = [replica for replica in self.replicas if replica not in job.asked]
        replica = untried[0]
        job.due = math.inf
        if len(untried) > 1:
            _chance.shuffle(untried)
            replica = min(untried, key=lambda each: (each.resting_until > now, len(each.pending)))
            job.due = now + _SILENT_SHARE * self.timeout_s
        job.asked[replica] = None
        return Send(replica, method, job, job.started + self.timeout_s - now)

    def _settle(self, outcome: Outcome, patient: bool) -> bool:
        """Whether the job is done. If not, it is set to be sent again, or this raises."""
        (send, reply), job = outcome, outcome.send.job
        try:
            if isinstance(reply, ClientError):
                raise reply
            job.accept(reply)
        except _ANOTHER_MAY_DO as error:
            job.asked[send.replica] = job.last_error = error
        else:
            self.connected = True
            return True
        now = self.clock()
        if not isinstance(job.last_error, OverloadedError):
            send.replica.resting_until = now + _REST_S
        if len(job.asked) < len(self.replicas):
            job.due = now
        elif all(job.asked.values()):
            self._raise_unless_waiting_helps(job, patient, now)
            job.due = now + _chance.uniform(
                0, min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2**job.rounds)
            )
            job.rounds, job.asked = min(job.rounds + 1, 20), {}
        return False

    def _raise_unless_waiting_helps(self, job: _Job, patient: bool, now: float) -> None:
        errors = list(filter(None, job.asked.values()))
        overloads = [error for error in errors if isinstance(error, OverloadedError)]
        if overloads and not patient:
            raise overloads[0]  # asking again would add to the load
        # A server that is stopping or starting forgets its models. One that has never answered
        # is more likely a wrong address.
        passing = (UnavailableError, ModelNotFoundError) if self.connected else UnavailableError
        lasting = [error for error in errors if not isinstance(error, passing)]
        out_of_time = not self.connected and now >= job.started + self.connect_timeout_s
        if len(lasting) == len(errors) or out_of_time:
            raise (lasting or errors)[0]

    def _too_late(self, job: _Job) -> ClientError:
        silent = [replica.endpoint.url for replica, error in job.asked.items() if error is None]
        if job.last_error and not (silent and job.rounds == 0):
            return job.last_error
        where = ", ".join(silent or [self.replicas[0].endpoint.url])
        return DeadlineError(f"{where}: no answer in {self.timeout_s:g} s")
