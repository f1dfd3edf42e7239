"""`isotrope export`"""

import logging
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isotrope.contract.traits import Traits
from isotrope.corpus import Corpus, DataError, ReadOptions, Split, read
from isotrope.evaluation import score
from isotrope.export.options import ExportOptions
from isotrope.workflows.extras import needs_extra

with needs_extra("export"):
    import onnxscript  # noqa: F401  (torch imports it only when tracing begins)
    import torch

    from isotrope.encoder.model import Encoder
    from isotrope.encoder.readability import check_readable
    from isotrope.export.gate import Embed
    from isotrope.export.precision import Evidence
    from isotrope.export.repository import Exported, export_encoder
    from isotrope.training.record import recorded_holdout, recorded_matryoshka

log = logging.getLogger(__name__)

_CHECKED_TEXTS = 512
_TASK_QUERIES, _TASK_CANDIDATES = 1000, 3000


def export(
    model: str | Path,
    *,
    out: str | Path,
    calibration: str | Path | Corpus | None = None,
    eval: str | Path | Corpus | None = None,
    reading: ReadOptions = ReadOptions(),
    trust_remote_code: bool = False,
    **options: Any,
) -> Exported:
    """Add `model` to the Triton repository `out`, as a new version, and make that the active one.

    `options` are the fields of `ExportOptions`. The graph is checked against PyTorch on built-in
    texts, on a sample of `calibration`, and by its linking score on `eval`.
    """
    chosen = ExportOptions(**options)
    if chosen.execution_count == 1:
        log.warning("With one instance, Triton can leave queued requests waiting for 500 ms")
    own, tested = (None if data is None else read(data, reading) for data in (calibration, eval))
    task = None if tested is None else _linking_task(tested, str(model))
    encoder = Encoder.load(model, torch.device("cpu"), trust_remote_code=trust_remote_code)
    corpora = [corpus for corpus in (own, tested) if corpus is not None]
    for corpus in corpora:
        check_readable(encoder, corpus.source, corpus.columns())
    if not corpora:
        log.info("Checking on built-in texts only; --calibration DATA adds your own")
    evidence = Evidence(_sample(corpora[0]) if corpora else (), task)
    exported = export_encoder(encoder, Path(out), chosen, evidence, _traits(encoder, chosen))
    log.info("Wrote %s, in the vector space %s", exported.folder, exported.manifest.space)
    return exported


def _traits(encoder: Encoder, options: ExportOptions) -> Traits:
    if (options.matryoshka or 0) > encoder.dimension:
        raise ValueError(f"--matryoshka exceeds the {encoder.dimension} dimensions of the model")
    widths = [options.matryoshka] if options.matryoshka else recorded_matryoshka(encoder.name)
    return Traits(
        prompts=tuple(encoder.tokenizer.rules.prompts),
        asymmetric=any(encoder.tokenizer.retrieval_prompts()),
        matryoshka=tuple(widths),
        holdout=recorded_holdout(encoder.name),
        request_size=options.hardware.request_size,
    )


def _sample(corpus: Corpus) -> list[str]:
    """Distinct texts, evenly from each kind."""
    chance = random.Random(0)
    kinds = [list(dict.fromkeys(texts)) for texts in corpus.columns().values() if texts]
    each = _CHECKED_TEXTS // len(kinds)
    texts = dict.fromkeys(t for kind in kinds for t in chance.sample(kind, min(each, len(kind))))
    return chance.sample(list(texts), len(texts))


def _linking_task(corpus: Corpus, model: str) -> Callable[[Embed], float]:
    """MRR, which moves with every rank. A trained model is asked what it held out, if anything."""
    task = corpus.linking(Split(recorded_holdout(model) or 1.0))
    task = task if task.queries else corpus.linking(Split(1.0))
    if not task.queries or len(task.candidates) < 2:
        raise DataError(f"--eval {corpus.source} has no aliases, descriptions or pairs to link")
    sample = task.sample(_TASK_QUERIES, _TASK_CANDIDATES)

    def mean_reciprocal_rank(embed: Embed) -> float:
        linking = score(sample, embed).linking
        assert linking is not None
        return linking.mrr

    return mean_reciprocal_rank
