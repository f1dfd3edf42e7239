"""Latency against throughput, with a curve for each request size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from isotrope.client.harness.measurement import Measurement


def draw(measurements: Sequence[Measurement], file: Path) -> None:
    """Bars span the rounds. Points are labelled with their requests in flight, or their rate."""
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for number, size in enumerate(sorted({m.request_size for m in measurements})):
        for style, kind, paced in (("o-", "closed loop", False), ("s--", "fixed rate", True)):
            own = [m for m in measurements if m.request_size == size and bool(m.rate) == paced]
            own.sort(key=lambda m: m.rate or m.concurrency or 0)
            if not own:
                continue
            colour, points = f"C{number}", [(m.texts_per_s, m.p99_ms) for m in own]
            label = f"{size} a request, {kind}"
            axes.plot(*zip(*points, strict=True), style, color=colour, label=label, markersize=4)
            for m, point in zip(own, points, strict=True):
                axes.hlines(m.p99_ms, *m.texts_per_s_range, color=colour, alpha=0.3)
                axes.vlines(m.texts_per_s, *m.p99_ms_range, color=colour, alpha=0.3)
                note = f"{m.rate:g}/s" if m.rate else str(m.concurrency)
                axes.annotate(note, point, (4, 3), textcoords="offset points", fontsize=7)
    axes.set(xlabel="Texts a second", ylabel="p99 latency, ms", yscale="log", xlim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.grid(alpha=0.2)
    axes.legend(fontsize=8)
    figure.savefig(file, dpi=150)
