"""Models side by side: the rows that the terminal and the report share, and the terminal's text."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from isotrope.evaluation.figures import Figure
from isotrope.evaluation.metrics import METRICS, TITLES, full_label, shown
from isotrope.evaluation.results import Evaluation

_LINE = 100


class Cell(NamedTuple):
    value: str = ""
    interval: str = ""
    sign: int = 0  # 1 for a clear gain, and −1 for a clear loss


class Row(NamedTuple):
    label: str
    cells: list[Cell]  # one for each model, then the last model's change if it has any


def headings(models: Mapping[str, Evaluation]) -> list[str]:
    *_, last = models.values()
    return [*models, *(["Change"] if last.changes else [])]


def sections(models: Mapping[str, Evaluation]) -> dict[str, list[Row]]:
    *_, last = models.values()
    found: defaultdict[str, list[Row]] = defaultdict(list)
    for name, metric in METRICS.items():
        figures = [model.figures.get(name) for model in models.values()]
        if any(figures):
            cells = [_cell(name, figure) if figure else Cell("–") for figure in figures]
            if last.changes:
                change = last.changes.get(name)
                cells.append(_cell(name, change, signed=True) if change else Cell())
            found[TITLES[name.partition(".")[0]]].append(Row(metric.label, cells))
    return found


def omissions(models: Mapping[str, Evaluation]) -> list[str]:
    """One sentence for each reason."""
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for model in models.values():
        for name, reason in model.left_out.items():
            by_reason[reason][full_label(name)] = None
    return [f"{'; '.join(labels)}: {reason}." for reason, labels in by_reason.items()]


def format_scores(models: Mapping[str, Evaluation]) -> str:
    """The table, what was left out, and the verdict on the last model."""
    table = [["", *headings(models)]]
    for title, rows in sections(models).items():
        table.append([title, *[""] * len(rows[0].cells)])
        table += [[f"  {label}", *map(_joined, cells)] for label, cells in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if left_out := omissions(models):
        lines += ["", "Left out", *map(_indented, left_out)]
    *_, (name, last) = models.items()
    lines += ["", f"Verdict on {name}", _indented(last.verdict.headline)]
    return "\n".join([*lines, *map(_indented, last.verdict.paragraphs)])


def _cell(name: str, figure: Figure, signed: bool = False) -> Cell:
    ends = [shown(name, end, signed).removesuffix("%") for end in figure.interval or ()]
    sign = figure.sign * METRICS[name].better if signed else 0
    return Cell(shown(name, figure.value, signed), " to ".join(ends), sign)


def _joined(cell: Cell) -> str:
    return f"{cell.value} ({cell.interval})" if cell.interval else cell.value


def _indented(text: str) -> str:
    return textwrap.fill(
        text, _LINE, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
