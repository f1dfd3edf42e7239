"""The `isotrope` command. Results go to standard output; progress and errors to standard error."""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from isotrope.workflows.arguments import build_parser

_MISSED_THRESHOLD = 3  # 1 is bad input, and 2 a bad command line


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    # Imported after parsing, like each workflow, so that --help is immediate.
    from isotrope.client import ClientError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does
    log = logging.getLogger("isotrope")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # cleans up as Ctrl-C
    try:
        return _run(arguments.pop("command"), arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ClientError, ModuleNotFoundError, OSError, ValueError) as error:
        if os.environ.get("ISOTROPE_TRACEBACK"):
            raise
        print("isotrope: error:", *str(error).splitlines(), file=sys.stderr)
        return 1


def _run(command: str, arguments: dict[str, Any]) -> int:
    reading = {n: arguments.pop(n) for n in ("columns", "encoding", "template") if n in arguments}
    if reading:
        from isotrope.corpus import ReadOptions

        arguments["reading"] = ReadOptions(dict(reading.pop("columns", ())), **reading)
    _gather_connection(arguments)
    if command == "export":  # searching the tracer's objects for cycles takes a quarter of it
        gc.set_threshold(100_000)
    workflow = getattr(import_module(f"isotrope.workflows.{command}"), command)
    if command == "evaluate":
        return _evaluate(partial(workflow, **arguments))
    result = workflow(**arguments)
    if command in ("serve", "gateway"):
        with result as server:
            server.wait()
    elif command in ("verify", "tune", "distill") and result:
        print(result)
    elif command == "bench":
        from isotrope.client.harness.table import format_measurements

        print(format_measurements(result))
    return 0


def _gather_connection(arguments: dict[str, Any]) -> None:
    from isotrope.client import Tls

    tls = {n.removeprefix("tls_"): arguments.pop(n) for n in [*arguments] if n.startswith("tls_")}
    if tls:
        arguments["tls"] = Tls(**tls)
    if "headers" in arguments:
        arguments["headers"] = {
            name: Path(value[1:]).read_text("utf-8-sig").strip() if value[:1] == "@" else value
            for name, value in arguments["headers"]
        }


def _evaluate(workflow: Callable[[], Any]) -> int:
    from isotrope.evaluation import ThresholdError, format_scores

    try:
        print(format_scores(workflow()))
    except ThresholdError as missed:
        print(format_scores(missed.evaluations), flush=True)
        print("isotrope: failed:", missed, file=sys.stderr)
        return _MISSED_THRESHOLD
    return 0
