"""One HTML page that needs no other file, no network and no script."""

from collections import Counter
from collections.abc import Mapping
from importlib.resources import files

import jinja2
import numpy as np

from isotrope.evaluation import charts, table
from isotrope.evaluation.results import Evaluation


def render_report(models: Mapping[str, Evaluation], about: str) -> str:
    """The verdict is on the last model. `about` says what the data is."""
    each = list(models.values())
    commonest = Counter(filter(None, each[-1].sights.mapped_types)).most_common()
    types = dict(zip((name for name, _ in commonest), charts.TYPE_COLOURS, strict=False))
    lows = (float(np.quantile(model.sights.random_cosines, 0.001)) for model in each)
    lowest = max(-1, min(0, *lows) - 0.05)
    pages = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = pages.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    return page.render(
        about=about,
        models=models,
        subject=list(models)[-1],
        histograms={name: charts.histogram(model, lowest) for name, model in models.items()},
        histogram_key={"True pairs": charts.TRUE, "Random pairs": charts.RANDOM},
        maps={name: charts.type_map(model.sights, types) for name, model in models.items()},
        type_key=types,
        spectra=charts.spectra(each),
        plane=charts.plane(each) if any(model.linking for model in each) else None,
        model_key=dict(zip(models, charts.model_colours(len(each)), strict=True)),
        headings=table.headings(models),
        sections=table.sections(models),
        omissions=table.omissions(models),
    )
