"""`isotrope evaluate`"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from isotrope.corpus import Corpus, DataError, ReadOptions, Split, Texts, read
from isotrope.evaluation import Evaluation, ThresholdError
from isotrope.evaluation.geometry import SAMPLE, sample_places
from isotrope.evaluation.thresholds import Bounds, thresholds
from isotrope.evaluation.verdict import compared
from isotrope.workflows.extras import needs_extra
from isotrope.workflows.outputs import json_report, text_report

with needs_extra("evaluate"):
    from isotrope.evaluation.report import render_report
    from isotrope.evaluation.sources import Source, Whitened
    from isotrope.evaluation.suite import run_suite
    from isotrope.evaluation.tasks import EVERYTHING, Tasks
    from isotrope.workflows import sources
    from isotrope.workflows.progress import ELAPSED, progress
    from isotrope.workflows.stored_vectors import open_vectors

log = logging.getLogger(__name__)

Data = str | Path | Corpus
_MOST_WINDOWS = 64


def evaluate(
    model: str | Path,
    data: Data | None = None,
    *,
    against: str | Path | Sequence[str | Path] | None = None,
    whiten: bool = False,
    all_queries: bool = False,
    holdout: float | None = None,
    candidates: Data | None = None,
    zero_shot: Data | None = None,
    at_least: Bounds = (),
    at_most: Bounds = (),
    json: str | Path | None = None,
    report: str | Path | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    max_windows: int = 1,
    reading: ReadOptions = ReadOptions(),
    trust_remote_code: bool = False,
) -> dict[str, Evaluation]:
    """Every measure that the data allows, by model name, with `model` last.

    Each model is a name or folder, a Triton's `host:port[/name]`, or a vector file. Tasks ask only
    what training held out; pass `all_queries` for data that no model saw. A missed bound of
    `at_least` or `at_most` raises `ThresholdError`, after `json` and `report` are written.
    """
    others = [against] if isinstance(against, str | Path) else list(against or ())
    names = [*dict.fromkeys(str(other) for other in others if str(other) != str(model)), str(model)]
    bounds = thresholds(at_least, at_most)
    if len(names) < 2 and any(bound.relative for bound in bounds):
        raise ValueError("a bound that ends in x needs another model, as --against")
    if holdout is not None and (all_queries or not 0 < holdout <= 1):
        raise ValueError("--holdout is a share above 0 and up to 1, and excludes --all-queries")
    if json and report and Path(json).resolve() == Path(report).resolve():
        raise ValueError("--json and --report name the same file")
    prompts = {"query": query_prompt, "document": document_prompt}
    options = _model_options(names, prompts, max_windows, trust_remote_code)

    with ExitStack() as stack:
        record = stack.enter_context(json_report(json))
        write_page = stack.enter_context(text_report(report, ".html"))
        if data is None:
            tasks, opened = _files_alone(names, stack, candidates or zero_shot)
        else:
            corpus = read(data, reading)
            pool, unseen = (
                each and _read_beside(each, reading) for each in (candidates, zero_shot)
            )
            more = [each for each in (pool, unseen) if each]
            opened = {n: sources.open_source(n, corpus, more, options, stack) for n in names}
            shares = [holdout, *(each.holdout for each in opened.values())]
            tasks = Tasks(corpus, EVERYTHING, pool or None, unseen or None)
            tasks = tasks if all_queries else _held_out(tasks, shares)
        if len(tasks.sample) < 2:
            raise DataError(f"{tasks.corpus.source} needs at least two different texts to compare")
        results = _measure(opened, tasks, whiten)
        record({name: each.as_json() for name, each in results.items()})
        if report:
            write_page(
                render_report(results, _about(tasks) if data else "A sample of the vectors.")
            )
    missed = [bound.failure(results[names[-1]], results[names[0]]) for bound in bounds]
    if failures := list(filter(None, missed)):
        raise ThresholdError(failures, results)
    return results


def _model_options(
    names: list[str], prompts: dict[str, str | None], max_windows: int, trust_remote_code: bool
) -> sources.ModelOptions:
    stated = {name: text for name, text in prompts.items() if text is not None}
    if not 1 <= max_windows <= _MOST_WINDOWS:
        raise ValueError(f"--max-windows {max_windows} must be from 1 to {_MOST_WINDOWS}")
    if (stated or max_windows > 1) and not any(map(sources.is_local_model, names)):
        raise ValueError("prompts and --max-windows cannot change a server or a vector file")
    return sources.ModelOptions(stated, max_windows, trust_remote_code)


def _read_beside(data: Data, reading: ReadOptions) -> Corpus:
    """It has columns of its own, so only the encoding carries over."""
    return read(data, ReadOptions(encoding=reading.encoding))


def _files_alone(
    names: list[str], stack: ExitStack, more_data: Data | None
) -> tuple[Tasks, dict[str, sources.Opened]]:
    """Numbers stand in for the texts of a sample."""
    if more_data or not all(map(sources.is_vector_file, names)):
        raise ValueError("DATA is missing; only the geometry of a vector file needs none")
    files = {name: stack.enter_context(open_vectors(Path(name))) for name in names}
    keys = list(map(str, range(min(SAMPLE, *(file.count for file in files.values())))))
    opened = {}
    for name, file in files.items():
        rows = dict(zip(keys, sample_places(file.count, len(keys)), strict=True))
        opened[name] = sources.Opened(partial(sources.FileSource, file, rows), None)
    return Tasks(Texts(names[-1], {key: key for key in keys}), EVERYTHING), opened


def _held_out(everything: Tasks, shares: list[float | None]) -> Tasks:
    """An untrained model gets the default split too, so that separate runs can be compared."""
    known = [share for share in shares if share is not None]
    tasks = replace(everything, split=Split(min(known)) if known else Split())
    if not known and not tasks.can_ask:
        return everything
    if not isinstance(tasks.corpus, Texts):
        log.info("Asking the held-out %s; --all-queries asks all", f"{tasks.split.holdout:.0%}")
    return tasks


def _measure(
    opened: dict[str, sources.Opened], tasks: Tasks, whiten: bool
) -> dict[str, Evaluation]:
    first, last = next(iter(opened)), next(reversed(opened))
    results = {}

    def measure(name: str, source: Source) -> None:
        with progress(f"Measuring {name}", bar_format=ELAPSED) as bar:

            def on_stage(stage: str) -> None:
                bar.set_postfix_str(stage, refresh=False)
                bar.update()

            results[name] = run_suite(source, tasks, on_stage)

    for name, each in opened.items():
        measure(name, source := each.make())
        if whiten and name == first:
            measure(f"{name}, whitened", Whitened(source, tasks.sample))
    subject = results.pop(last)
    return results | {last: subject if first == last else compared(subject, results[first], first)}


def _about(tasks: Tasks) -> str:
    asked = "all" if tasks.split == EVERYTHING else f"the held-out {tasks.split.holdout:.0%}"
    name = Path(tasks.corpus.source).resolve().name
    return f"{name} has {tasks.corpus.summary()}. The tasks ask {asked} of it."
