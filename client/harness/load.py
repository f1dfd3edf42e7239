"""Loads, and sending one. A request goes out once, with none of the SDK's retries or caches."""

import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from isotrope.client.errors import ClientError, DeadlineError

MAX_CONCURRENCY = 4096
MAX_REQUEST_SIZE = 65_536
MAX_RATE = 100_000

_TIMER_SLACK_S = 0.002
_PAUSE_AFTER_ERROR_S = 0.05  # or a caller that is refused at once would spin

# Starts a request of so many texts. Later, on any thread, it passes on their tokens or an error.
Send = Callable[[int, Callable[[int | ClientError], object]], None]


class NotSentError(ClientError):
    """The load generator could not keep to the rate."""


@dataclass(frozen=True)
class Load:
    """A closed loop of `concurrency` callers or, with `rate`, arrivals that wait for nothing."""

    request_size: int  # texts
    concurrency: int | None = None
    seconds: float = 5.0
    rate: float | None = None  # requests a second

    def __post_init__(self) -> None:
        if not 1 <= self.request_size <= MAX_REQUEST_SIZE:
            raise ValueError(f"--request-size {self.request_size} must be 1 to {MAX_REQUEST_SIZE}")
        if self.rate is None and not 1 <= (self.concurrency or 0) <= MAX_CONCURRENCY:
            raise ValueError(f"--concurrency {self.concurrency} must be 1 to {MAX_CONCURRENCY}")
        if self.rate is not None and not 0 < self.rate <= MAX_RATE:
            raise ValueError(f"--rate {self.rate} must be above 0, and at most {MAX_RATE}")
        if not 0 < self.seconds < math.inf:
            raise ValueError(f"--seconds {self.seconds} must be positive")

    def __str__(self) -> str:
        pace = f"× {self.concurrency}" if self.rate is None else f"at {self.rate:g}/s"
        return f"{self.request_size} {pace}"


@dataclass
class Run:
    seconds: float = 0.0  # until the last request was answered
    latencies_s: list[float] = field(default_factory=list)  # of the answered requests
    tokens: int = 0
    errors: dict[str, int] = field(default_factory=dict)  # by their classes' names
    first_error: ClientError | None = None

    def fail(self, error: ClientError, count: int = 1) -> None:
        self.first_error = self.first_error or error
        name = type(error).__name__
        self.errors[name] = self.errors.get(name, 0) + count


def drive(send: Send, load: Load, timeout_s: float) -> Run:
    """Send for the load's time, then wait up to `timeout_s` for the answers."""
    return _Driver(send, load).run(timeout_s)


class _Driver:
    def __init__(self, send: Send, load: Load) -> None:
        self._send, self._load, self._run = send, load, Run()
        self._changed = threading.Condition()
        self._open = 0  # requests in flight
        self._refused: queue.SimpleQueue[float] = queue.SimpleQueue()  # when each may go on
        self._started = time.perf_counter()
        self._end = self._started + load.seconds

    def run(self, timeout_s: float) -> Run:
        try:
            if self._load.rate is None:
                self._keep_callers_going(self._load.concurrency or 1)
            else:
                self._keep_rate(self._load.rate)
        finally:
            self._end = 0.0  # after Ctrl-C too, no caller goes on
        with self._changed:
            if not self._changed.wait_for(lambda: not self._open, timeout_s):
                self._run.fail(DeadlineError(f"no answer in {timeout_s:g} s"), self._open)
            self._run.seconds = time.perf_counter() - self._started
            finished, self._run = self._run, Run()  # late answers do not count
        return finished

    def _keep_callers_going(self, callers: int) -> None:
        for _ in range(callers):
            self._start()
        while (left_s := self._end - time.perf_counter()) > 0:
            try:
                _sleep_until(self._refused.get(timeout=left_s))
            except queue.Empty:
                return
            self._start()

    def _keep_rate(self, rate: float) -> None:
        """Lateness counts as latency, or a stall would hide the requests that it held up."""
        arrivals = math.ceil(self._load.seconds * rate)
        for number in range(arrivals):
            late_s = _sleep_until(self._started + number / rate)
            if late_s > self._load.seconds or self._open >= MAX_CONCURRENCY:
                with self._changed:
                    self._run.fail(NotSentError(f"this machine cannot send {rate:g} a second"))
            else:
                self._start(max(0.0, late_s - _TIMER_SLACK_S))
        _sleep_until(self._end)

    def _start(self, late_s: float = 0.0) -> None:
        with self._changed:
            self._open += 1
        self._send(self._load.request_size, partial(self._finish, time.perf_counter() - late_s))

    def _finish(self, sent: float, result: int | ClientError) -> None:
        """The next request goes out from the transport's thread, which saves waking another."""
        now = time.perf_counter()
        if self._load.rate is None and now < self._end:
            if isinstance(result, ClientError):
                self._refused.put(now + _PAUSE_AFTER_ERROR_S)
            else:
                self._start()
        with self._changed:
            if isinstance(result, ClientError):
                self._run.fail(result)
            else:
                self._run.latencies_s.append(now - sent)
                self._run.tokens += result
            self._open -= 1
            if not self._open:
                self._changed.notify()


def _sleep_until(moment: float) -> float:
    """Returns how far past it the clock is."""
    if (wait_s := moment - time.perf_counter()) > 0:
        time.sleep(wait_s)
    return time.perf_counter() - moment
