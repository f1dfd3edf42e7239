"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from isotrope.corpus import Examples, Linking
from isotrope.encoder.devices import DTYPES
from isotrope.encoder.model import Encoder
from isotrope.training.checkpoints import RunFolder, identity_of, weights_digest
from isotrope.training.config import TrainConfig
from isotrope.training.defaults import Resolved, resolve
from isotrope.training.fast_layers import fast_layers
from isotrope.training.health import Health
from isotrope.training.journal import Write, journal
from isotrope.training.measuring import Measuring
from isotrope.training.momentum import STEADIER_MOMENTUM, MomentumEncoder
from isotrope.training.prototypes import NamedPrototypes
from isotrope.training.ranks import Ranks
from isotrope.training.rarity import rarity
from isotrope.training.schedule import Moment, Schedule
from isotrope.training.stages import Stages
from isotrope.training.trainer import Prepared, Trainer
from isotrope.training.validation import Validated, Validator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingRun:
    config: Resolved
    steps: int
    pairs: int
    seconds: float
    final_loss: float
    dtype: str
    validation: Validated | None
    warnings: list[str]
    prototypes: NamedPrototypes | None


def fit(
    encoder: Encoder,
    examples: Examples,
    config: TrainConfig,
    *,
    validation: Linking | None = None,
    teacher: Encoder | None = None,
    folder: RunFolder | None = None,
    ranks: Ranks = Ranks(),
    on_progress: Callable[[float, str], object] = lambda progress, note: None,
) -> TrainingRun:
    """Fine-tune `encoder` in place. Only the leading rank has a `folder`, to resume from.

    With a `teacher`, it learns that model's vectors of the examples' texts, and nothing else.
    """
    started, settings = time.monotonic(), resolve(config, encoder, examples)
    if settings.batch_size < ranks.count:
        raise ValueError(f"batch_size={settings.batch_size} is less than the {ranks.count} ranks")
    identity = identity_of(encoder, examples, config) if folder else {}
    if folder and teacher:
        identity["teacher"] = weights_digest(teacher)
    resumed = ranks.agree(folder.load(identity) if folder else None)
    encoder = replace(
        encoder, tokenizer=encoder.tokenizer.with_rules(max_length=settings.max_length)
    )
    follows = settings.queue_size or settings.prototypes
    follower = MomentumEncoder(encoder.network) if follows else None
    with _training_mode(encoder, settings), ExitStack() as stack:
        trainer = Trainer(encoder, examples, settings, ranks, follower, teacher)
        run = _Run(trainer, encoder, settings, validation, ranks, on_progress)
        for name, state in (resumed or {}).items():
            run.parts[name].load_state_dict(state)
        schedule = run.schedule
        if resumed:
            log.info("Resuming after step %d", schedule.steps_done)
            started, resumed = time.monotonic() - schedule.elapsed_s, None
        if folder:
            run.write = stack.enter_context(journal(folder.logs, schedule.steps_done or None))

        def checkpoint() -> None:
            if folder:
                folder.save(identity, {name: part.state_dict() for name, part in run.parts.items()})

        return run.to_the_end(lambda: ranks.agree(time.monotonic() - started), checkpoint)


@contextmanager
def _training_mode(encoder: Encoder, config: Resolved) -> Iterator[None]:
    network, transformer = encoder.network, encoder.network.transformer
    if config.gradient_checkpointing:
        # transformers renamed it within the releases that we support.
        enable = getattr(transformer, "activation_checkpointing_enable", None)
        (enable or transformer.gradient_checkpointing_enable)({"use_reentrant": False})
    with fast_layers(network, config.dropout, DTYPES[config.precision]):
        network.train()
        try:
            yield
        finally:
            network.eval().zero_grad()


class _Run:
    def __init__(
        self,
        trainer: Trainer,
        encoder: Encoder,
        config: Resolved,
        validation: Linking | None,
        ranks: Ranks,
        on_progress: Callable[[float, str], object],
    ) -> None:
        self._trainer, self._config, self._tokenizer = trainer, config, encoder.tokenizer
        steps = min(config.epochs * trainer.batches.steps_an_epoch, config.max_steps or 2**62)
        self.schedule = Schedule(
            steps, config.warmup, config.max_minutes and 60 * config.max_minutes
        )
        self._note: Callable[[str], object] = lambda note: on_progress(self.schedule.progress, note)
        measuring = Measuring(encoder, DTYPES[config.precision], ranks, self._note)
        self._stages = Stages(trainer, measuring, self.schedule, config)
        self._validator = None if validation is None else Validator(validation, measuring)
        self._health = Health(config)
        own = {"schedule": self.schedule, "validator": self._validator, "health": self._health}
        self.parts = {name: part for name, part in (trainer.parts() | own).items() if part}
        self.write: Write = lambda step, figures: None

    def to_the_end(self, clock: Callable[[], float], checkpoint: Callable[[], None]) -> TrainingRun:
        config, schedule = self._config, self.schedule
        saved_s, prepared = schedule.elapsed_s, None
        while True:
            if schedule.begins_part("validation", config.validations):
                self._validate(clock)
            if self._stages.advance():
                self._health.forget_losses()
                prepared = None
            schedule.tick(clock())
            loss, prepared = self._step(
                prepared or self._trainer.prepare(schedule.steps_done), clock
            )
            if schedule.progress == 1:
                return self._finish(loss, clock)
            if schedule.elapsed_s - saved_s >= 60 * config.checkpoint_minutes:
                checkpoint()
                saved_s = clock()

    def _step(self, prepared: Prepared, clock: Callable[[], float]) -> tuple[float, Prepared]:
        """Returns the loss, and the next step's batch."""
        trainer, config, schedule = self._trainer, self._config, self.schedule
        moment = Moment(schedule.progress, schedule.steps_done / trainer.batches.steps_an_epoch)
        steadier = STEADIER_MOMENTUM if "swing" in self._health.findings else 0
        rate_factor, momentum = schedule.rate_factor, max(config.momentum, steadier)
        pending = trainer.step(prepared, moment, rate_factor, self._stages.share, momentum)
        schedule.steps_done += 1
        following = trainer.prepare(schedule.steps_done)
        figures = dict(zip(pending, torch.stack(list(pending.values())).tolist(), strict=True))
        if config.precision == "fp16" and not math.isfinite(figures["gradient_norm"]):
            del figures["gradient_norm"]  # the scaler expects some overflows, and skips those steps
        if not all(map(math.isfinite, figures.values())):
            raise ValueError(
                f"training diverged at step {schedule.steps_done}; "
                "lower learning_rate or raise temperature"
            )
        if not trainer.imitates:
            self._health.watch(figures["contrastive"], figures["lowest_cosine"], prepared.batch)
        schedule.tick(clock())
        figures["learning_rate"] = config.learning_rate * rate_factor
        figures["temperature"] = trainer.objective.temperature.value(moment)
        self.write(schedule.steps_done, {"seconds": schedule.elapsed_s, **figures})
        self._note(f"loss {figures['loss']:.3f}")
        return figures["loss"], following

    def _validate(self, clock: Callable[[], float], last: bool = False) -> None:
        if self._validator is None:
            return
        began_s, step = clock(), self.schedule.steps_done
        scores = self._validator.check(step)
        self.schedule.reserved_s = clock() - began_s  # for the last one
        self.write(step, {"validation_mrr": float(scores.mean())})
        if last:
            queries, anchors = self._validator.task.queries, self._trainer.batches.examples.anchors
            self._health.review_rare_terms(scores, rarity(self._tokenizer, queries, anchors))

    def _finish(self, loss: float, clock: Callable[[], float]) -> TrainingRun:
        config, steps = self._config, self.schedule.steps_done
        if not self._trainer.imitates:
            self._health.review_progress()
        self._validate(clock, last=True)
        validated = self._validator.restore_best() if self._validator else None
        prototypes = self._stages.settle_prototypes()
        return TrainingRun(
            *(config, steps, steps * config.batch_size, clock(), loss),
            dtype=str(DTYPES[config.precision]).removeprefix("torch."),
            validation=validated,
            warnings=list(self._health.findings.values()),
            prototypes=prototypes,
        )
