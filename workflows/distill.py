"""`isotrope distill`"""

import logging
from dataclasses import asdict
from pathlib import Path

from isotrope.corpus import Corpus, DataError, ReadOptions, Split, read
from isotrope.workflows.extras import needs_extra

with needs_extra("train"):
    from isotrope.encoder.model import Encoder
    from isotrope.encoder.readability import check_readable
    from isotrope.training.card import write_card
    from isotrope.training.config import load_config
    from isotrope.training.exam import SCORE_TO_KEEP, Exam, examine
    from isotrope.training.lessons import lessons
    from isotrope.training.loop import fit
    from isotrope.training.record import recorded_matryoshka, write_record
    from isotrope.training.teacher import cut_student
    from isotrope.workflows.progress import ELAPSED, progress
    from isotrope.workflows.runs import still_held_out, workplace

log = logging.getLogger(__name__)

_LONGEST_TEXT = 512
_RATE_BY_WIDTH = 0.5  # the learning rate is this over the width


def distill(
    data: str | Path | Corpus,
    *,
    teacher: str | Path,
    out: str | Path,
    layers: int | None = None,
    epochs: int = 3,
    max_minutes: float | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    reading: ReadOptions = ReadOptions(),
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Exam | None:
    """Train a copy of `teacher` with fewer `layers` to give its vectors for the texts of `data`.

    It is saved as the model folder `out`, and resumes and overwrites as `train` does.
    Under `torchrun`, the ranks after the first return None.
    """
    stated = {"epochs": epochs, "max_minutes": max_minutes, "max_steps": max_steps, "seed": seed}
    holdout = still_held_out(str(teacher), load_config(None, **stated).holdout)
    with workplace(Path(out), overwrite) as place:
        corpus = read(data, reading)
        task, split = corpus.linking(Split(holdout)), Split(holdout)
        pairs = corpus.examples(split)
        queries, documents = corpus.visible_texts(split, pairs)
        if not task.queries:  # then the corpus holds nothing out by itself
            queries, documents = (
                [t for t in s if not split.holds_out(t)] for s in (queries, documents)
            )
        if min(len(queries), len(documents)) < 2:
            raise DataError(f"{corpus.source} has too few texts to distil on")
        whole = Encoder.load(teacher, trust_remote_code=trust_remote_code)
        check_readable(whole, corpus.source, corpus.columns())
        usual = max(min(2, whole.depth - 1), round(whole.depth / 3))
        student = cut_student(whole, usual if layers is None else layers)
        config = load_config(
            None,
            **stated,
            holdout=holdout,
            batch_size=64,
            max_length=min(_LONGEST_TEXT, whole.max_length),
            learning_rate=_RATE_BY_WIDTH / max(256, whole.width),
            warmup=0.05,
            matryoshka=recorded_matryoshka(str(teacher)),  # a faithful student is cut as well
        )
        with place.progress_bar(f"Distilling on {len(queries) + len(documents):,} texts") as show:
            run = fit(
                *(student, lessons(queries, documents, pairs, seed), config),
                teacher=whole,
                folder=place.folder,
                ranks=place.ranks,
                on_progress=show,
            )
        if not place.ranks.leads:
            return None
        seen = {*queries, *documents}
        with progress("Comparing with the teacher", bar_format=ELAPSED) as bar:

            def note(text: str) -> None:
                bar.set_postfix_str(text, refresh=False)
                bar.update(0)

            exam = examine(
                whole, student, task, [t for t in task.candidates if t not in seen], note
            )
        with place.saving(student) as draft:
            write_record(draft, str(teacher), holdout, run, distillation=asdict(exam))
            write_card(draft, str(teacher), corpus.source, corpus.summary(), run, str(exam))
    log.info("Distilled for %s steps, and saved %s", f"{run.steps:,}", out)
    if exam.task and exam.task.kept < SCORE_TO_KEEP:
        log.warning("The student keeps under 98% of the score; try more --layers or --epochs")
    return exam
