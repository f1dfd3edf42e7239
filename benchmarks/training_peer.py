"""sentence-transformers' own trainer on a file of pairs, in the peer's Python.

It prints one JSON line. The heavy imports are late, so that Isotrope's side can share this file.
"""

import argparse
import json
import math
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

LEARNING_RATE = 1e-4
WARMUP = 0.1  # share of the run in which the learning rate rises


def peak_megabytes() -> float:
    """What CUDA has reserved if the process used it, and otherwise the resident set."""
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


class Clock:
    """Ends a run after `steps` or `seconds`, with the linear schedule fitted into either."""

    def __init__(self, steps: int, seconds: float) -> None:
        self._steps = steps
        self._seconds = seconds
        self.started = time.perf_counter()
        self.step_ends: list[float] = []  # in seconds since the start

    @property
    def progress(self) -> float:
        elapsed = self.step_ends[-1] if self.step_ends else 0.0
        return min(1.0, max(len(self.step_ends) / self._steps, elapsed / self._seconds))

    def rate_factor(self, step: int) -> float:
        return min(self.progress / WARMUP, (1 - self.progress) / (1 - WARMUP))


def steady_rate(step_ends: list[float], discarded: int, batch_size: int) -> float:
    """Pairs a second, after the first `discarded` steps, or after one in a run that short."""
    steady = step_ends[discarded - 1 :] if len(step_ends) > discarded else step_ends
    return (len(steady) - 1) * batch_size / (steady[-1] - steady[0] or math.nan)


def load_model(options: argparse.Namespace) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    attention = {"attn_implementation": options.attention} if options.attention else {}
    model = SentenceTransformer(options.model, model_kwargs={"dtype": torch.float32, **attention})
    if options.dropout is not None:
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = options.dropout
            elif isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = options.dropout
    return model


def train(model: Any, options: argparse.Namespace, scratch: str) -> list[float]:
    """The end of each step, in seconds since the start."""
    import torch
    from datasets import Dataset  # type: ignore[import-not-found]
    from sentence_transformers import (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from transformers import TrainerCallback

    on_cuda = torch.cuda.is_available()
    clock = Clock(options.steps, options.seconds)

    class Timing(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            clock.started = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if on_cuda:
                torch.cuda.synchronize()
            clock.step_ends.append(time.perf_counter() - clock.started)
            control.should_training_stop = clock.progress == 1

    # On a GPU it would otherwise wait for the tokenizer. On a CPU no core is free for that.
    workers = 4 * on_cuda if options.workers is None else options.workers
    arguments = SentenceTransformerTrainingArguments(
        output_dir=scratch,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        batch_sampler="no_duplicates" if options.no_duplicates else "batch_sampler",
        bf16=True,
        use_cpu=not on_cuda,
        dataloader_drop_last=True,
        dataloader_num_workers=workers,
        dataloader_persistent_workers=workers > 0,
        dataloader_pin_memory=on_cuda,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    with options.pairs.open(encoding="utf-8") as lines:
        pairs = Dataset.from_list([json.loads(line) for line in lines])
    SentenceTransformerTrainer(
        model=model,
        args=arguments,
        train_dataset=pairs,
        loss=MultipleNegativesRankingLoss(model),
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate_factor)),
        callbacks=[Timing()],
    ).train()
    return clock.step_ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="JSON lines with `anchor` and `positive`")
    parser.add_argument("--model", required=True)
    end = parser.add_mutually_exclusive_group(required=True)
    end.add_argument("--steps", type=int, default=10**9)
    end.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--discarded-steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--max-length", type=int, default=64)
    parser.add_argument("--dropout", type=float, help="default: the model's own")
    parser.add_argument("--attention", help="transformers' attn_implementation")
    parser.add_argument("--workers", type=int, help="that load data; default: 4 on CUDA, else 0")
    parser.add_argument("--no-duplicates", action="store_true", help="no text twice in a batch")
    parser.add_argument("--save", help="a folder for the trained model")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    answers, sys.stdout = sys.stdout, sys.stderr
    model = load_model(options)
    served_length, model.max_seq_length = model.max_seq_length, options.max_length
    with tempfile.TemporaryDirectory() as scratch:
        step_ends = train(model, options, scratch)
    result = {
        "pairs": len(step_ends) * options.batch_size,
        "seconds": step_ends[-1],
        "pairs_a_second": steady_rate(step_ends, options.discarded_steps, options.batch_size),
        "peak_megabytes": peak_megabytes(),
    }
    if options.save:
        model.max_seq_length = served_length
        model.save(options.save, create_model_card=False)
    print(json.dumps(result), file=answers)


if __name__ == "__main__":
    main()
