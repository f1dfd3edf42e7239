"""`isotrope train`"""

import logging
from pathlib import Path

from isotrope.corpus import Corpus, DataError, Examples, Linking, ReadOptions, Recipe, read
from isotrope.workflows.extras import needs_extra

with needs_extra("train"):
    from isotrope.encoder.model import Encoder
    from isotrope.encoder.readability import check_readable
    from isotrope.training.card import verdict, write_card
    from isotrope.training.config import TrainConfig, load_config
    from isotrope.training.loop import TrainingRun, fit
    from isotrope.training.record import write_record
    from isotrope.training.validation import set_aside
    from isotrope.workflows.runs import still_held_out, workplace

log = logging.getLogger(__name__)


def train(
    data: str | Path | Corpus,
    *,
    base: str | Path,
    out: str | Path,
    config: str | Path | None = None,
    reading: ReadOptions = ReadOptions(),
    overwrite: bool = False,
    trust_remote_code: bool = False,
    **settings: object,
) -> TrainingRun:
    """Fine-tune `base` on `data`, and save it as the model folder `out`.

    `settings` are fields of `TrainConfig`, and win over those in the TOML file `config`.
    An interrupted run goes on from its last checkpoint when it is started again.
    `overwrite` lets the result replace a model that Isotrope trained, or the checkpoint of
    another run, and nothing else. Under `torchrun`, only the first rank writes.
    """
    chosen = load_config(None if config is None else Path(config), **settings)
    with workplace(Path(out), overwrite) as place:
        corpus = read(data, reading)
        examples, validation = _divide(corpus, chosen)
        encoder = _as_configured(Encoder.load(base, trust_remote_code=trust_remote_code), chosen)
        check_readable(encoder, corpus.source, corpus.columns())
        source, summary = corpus.source, corpus.summary()
        del corpus  # a large graph's edges take as much memory as the training does
        holdout = still_held_out(str(base), chosen.holdout)
        with place.progress_bar(f"Training on {len(examples):,} pairs") as on_progress:
            run = fit(
                *(encoder, examples, chosen),
                validation=validation,
                folder=place.folder,
                ranks=place.ranks,
                on_progress=on_progress,
            )
        if not place.ranks.leads:
            return run
        with place.saving(encoder) as draft:
            write_record(draft, str(base), holdout, run)
            write_card(draft, str(base), source, summary, run)
            if run.prototypes:
                run.prototypes.save(draft)
    log.info(
        f"Trained for {run.steps:,} steps in {run.dtype}, at {run.pairs / run.seconds:,.0f} "
        f"pairs a second, and saved {out}"
    )
    worse = run.validation and run.validation.best_mrr < run.validation.base_mrr
    log.log(logging.WARNING if worse else logging.INFO, verdict(run))
    return run


def _divide(corpus: Corpus, config: TrainConfig) -> tuple[Examples, Linking | None]:
    unseen, validation = set_aside(corpus, config)
    positives = None if config.positives is None else tuple(config.positives)
    examples = corpus.examples(unseen, Recipe(positives, config.siblings, config.seed))
    if len(examples) < 2:
        raise DataError(f"{corpus.source} gives {len(examples)} examples; training needs 2 or more")
    return examples, validation


def _as_configured(encoder: Encoder, config: TrainConfig) -> Encoder:
    stated = {"query": config.query_prompt, "document": config.document_prompt}
    prompts = {name: text for name, text in stated.items() if text is not None}
    return encoder.with_prompts(prompts).with_heads(
        layer_fusion=config.layer_fusion,
        dimension_gate=config.dimension_gate,
        character_fusion=config.character_fusion,
    )
