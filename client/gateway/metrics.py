"""The gateway's counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from isotrope.client.protocol import Embeddings

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        prefix = "isotrope_gateway"
        self.requests = Counter(f"{prefix}_requests", "By status", ["status"], registry=registry)
        self.pending = Gauge(f"{prefix}_pending_requests", "Admitted", registry=registry)
        self._seconds = Histogram(
            f"{prefix}_request_seconds", "Of answered requests", buckets=_SECONDS, registry=registry
        )
        self._texts, self._tokens, self._truncated = (
            Counter(f"{prefix}_{name}", meaning, ["model"], registry=registry)
            for name, meaning in (
                ("texts", "Embedded"),
                ("tokens", "Read by the model"),
                ("truncated_texts", "Longer than the model reads"),
            )
        )

    def answered(self, model: str, result: Embeddings, seconds: float) -> None:
        self.requests.labels(200).inc()
        self._seconds.observe(seconds)
        self._texts.labels(model).inc(len(result.tokens))
        self._tokens.labels(model).inc(int(result.tokens.sum()))
        self._truncated.labels(model).inc(int(result.truncated.sum()))
