"""Measurements as a table for a terminal."""

from collections.abc import Callable, Sequence

from isotrope.client.harness.measurement import Measurement

_Cell = Callable[[Measurement], str | None]


def _share(value: float | None) -> str | None:
    return None if value is None else f"{value:.0%}"


def _perf_analyzer(own: Measurement) -> str | None:
    if own.perf_analyzer is None:
        return None
    rate = own.perf_analyzer.texts_per_s
    return f"{rate:,.0f} ({rate / own.texts_per_s - 1:+.0%})"


_COLUMNS: dict[str, _Cell] = {
    "Load": lambda m: str(m.load),
    "Texts/s": lambda m: f"{m.texts_per_s:,.0f}",
    "Range": lambda m: "{:,.0f}-{:,.0f}".format(*m.texts_per_s_range),
    "Tokens/s": lambda m: f"{m.tokens_per_s:,.0f}",
    "p50 ms": lambda m: f"{m.p50_ms:.1f}",
    "p95 ms": lambda m: f"{m.p95_ms:.1f}",
    "p99 ms": lambda m: f"{m.p99_ms:.1f}",
    "Errors": lambda m: f"{sum(m.errors.values()):,}",
    "Mean batch": lambda m: f"{m.mean_batch_size:.1f}",
    "Queue ms": lambda m: f"{m.queue_ms:.1f}",
    "Compute ms": lambda m: f"{m.compute_ms:.1f}",
    "CPU": lambda m: _share(m.cpu_utilisation),
    "GPU": lambda m: _share(m.gpu_utilisation),
    "perf_analyzer": _perf_analyzer,
}


def format_measurements(measurements: Sequence[Measurement]) -> str:
    """A column that nothing was measured for is left out."""
    columns = []
    for head, cell in _COLUMNS.items():
        cells = list(map(cell, measurements))
        if any(cells):
            texts = [head, *(text or "" for text in cells)]
            columns.append([text.rjust(max(map(len, texts))) for text in texts])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))
