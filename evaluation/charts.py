"""The report's pictures, as SVG. No user's text is drawn in them: the page has the legends."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from isotrope.evaluation.geometry import Vectors
from isotrope.evaluation.results import Evaluation, Sights

TRUE, RANDOM, OTHER = "#0072b2", "#d55e00", "#c4c9d0"
TYPE_COLOURS = [
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#6a3d9a", "#8c6d31", "#222222", "#b2c21e"),
]
_EARLIER_COLOURS, _LAST_COLOUR = ("#e69f00", "#7a828c", "#cc79a7", "#009e73"), "#0072b2"
_STYLE = {
    "svg.hashsalt": "isotrope",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def model_colours(count: int) -> list[str]:
    return [*(_EARLIER_COLOURS * count)[: count - 1], _LAST_COLOUR]


def histogram(model: Evaluation, lowest: float) -> str:
    """Each shape is scaled to its own peak. Every model has the same axis, from `lowest`."""
    edges = np.linspace(lowest, 1, 121)
    with _chart("Cosine", "", height=2.1) as (axes, picture):
        sights = model.sights
        for cosines, colour in ((sights.random_cosines, RANDOM), (sights.true_cosines, TRUE)):
            if len(cosines):
                counts = np.histogram(cosines.clip(lowest, 1), edges)[0]
                axes.stairs(counts / counts.max(), edges, fill=True, color=colour, alpha=0.6)
        axes.axvline(model.verdict.cut_off, color="#222222", linestyle="--", linewidth=1)
        axes.set(xlim=(lowest, 1.01), yticks=[])
        axes.spines["left"].set_visible(False)
        return picture()


def spectra(models: Sequence[Evaluation]) -> str:
    with _chart("Direction", "Share of the variance") as (axes, picture):
        for model, colour in zip(models, model_colours(len(models)), strict=True):
            shares = model.sights.spectrum.clip(min=1e-7)
            axes.semilogy(np.arange(len(shares)) + 1, shares, color=colour)
        return picture()


def plane(models: Sequence[Evaluation]) -> str:
    """Of the models that have true pairs."""
    with _chart("Uniformity (lower is better)", "Alignment (lower is better)") as (axes, picture):
        for model, colour in zip(models, model_colours(len(models)), strict=True):
            if model.linking:
                point = model.geometry.uniformity, model.linking.alignment
                axes.scatter(*point, s=70, color=colour, clip_on=False)
                note = f"MRR {model.linking.mrr:.3f}"
                axes.annotate(note, point, xytext=(0, 8), textcoords="offset points", ha="center")
        axes.set(xlim=(-4.3, 0.3), ylim=(0, 1.2 * axes.get_ylim()[1] + 0.01))
        return picture()


def type_map(sights: Sights, colours: dict[str, str]) -> str:
    points = _flattened(sights.mapped)
    each = np.array([colours.get(name, OTHER if colours else TRUE) for name in sights.mapped_types])
    order = np.argsort(each != OTHER, kind="stable")
    with _chart("", "", height=3.4) as (axes, picture):
        axes.scatter(points[order, 0], points[order, 1], c=each[order].tolist(), s=9, linewidths=0)
        axes.set_axis_off()
        return picture()


def _flattened(vectors: Vectors) -> Vectors:
    """[N, 2]. t-SNE needs a few distinct points."""
    if len(np.unique(vectors.round(5), axis=0)) < 4:
        return np.column_stack([vectors @ vectors[0], vectors @ vectors[-1]])
    perplexity = min(30, (len(vectors) - 1) / 3)
    layout = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
    return layout.fit_transform(vectors)  # type: ignore[no-any-return]


@contextmanager
def _chart(x: str, y: str, height: float = 2.8) -> Iterator[tuple[Axes, Callable[[], str]]]:
    """Axes, and a function that gives them as a data URL."""

    def picture() -> str:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    with matplotlib.style.context(_STYLE, after_reset=True):
        figure = Figure(figsize=(5, height), layout="constrained")
        yield figure.add_subplot(xlabel=x, ylabel=y), picture
