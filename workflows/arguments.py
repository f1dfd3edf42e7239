"""The command line's arguments. Each is named as its workflow's parameter is.

An argument that is not given is not passed, so defaults live with the workflows.
"""

import argparse
from functools import partial
from typing import NoReturn

from isotrope.export.options import CHOICES

_DATA = "a graph (a folder, .graphml or .obo), a table of pairs, entities or texts, or a .txt file"
_MODEL = "a Hugging Face name or a model folder"
_MEASURED = f"{_MODEL}, a Triton's gRPC HOST:PORT[/NAME], or a .parquet or .npy file of vectors"
_WINDOWS = "pool a long text over up to N windows"
_INSTANCES = "model instances that Triton runs side by side (default 2, or what a GPU needs)"
_NAME = "the model's name on Triton (default embed)"
_REPOSITORY = "a repository that export wrote"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="isotrope", description="From a knowledge graph to embeddings served by NVIDIA Triton."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("demo", "run every step on the Human Phenotype Ontology", _demo),
        ("train", "fine-tune an encoder with InfoNCE", _train),
        ("evaluate", "diagnose collapse, score tasks and write a report", _evaluate),
        ("distill", "train a shallower, faster copy of a model", _distill),
        ("export", "write a Triton model repository", _export),
        ("activate", "choose the version that a repository serves", _activate),
        ("verify", "check a live server against a repository's probes", _verify),
        ("serve", "run Triton on loopback until Ctrl-C", _serve),
        ("gateway", "serve OpenAI's embeddings API in front of Triton", _gateway),
        ("embed", "embed data through a server into a file", _embed),
        ("bench", "measure a server's throughput and latency", _bench),
        ("tune", "find the fastest serving settings for this machine", _tune),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # a later flag would change what an abbreviation means
        )
        add_arguments(command)
    return parser


def _demo(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--out", metavar="DIR", help="a new folder (default isotrope-demo)")
    add("--max-minutes", type=float, metavar="N", help="time for training (default 2.5)")
    add("--execution-count", type=int, metavar="N", help=_INSTANCES)


def _train(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", metavar="DATA", help=_DATA)
    add("--base", required=True, metavar="MODEL", help=_MODEL)
    add("--out", required=True, metavar="DIR", help="the model folder to write")
    add("--config", metavar="FILE", help="settings in TOML; flags win over them")
    add("--epochs", type=int, metavar="N", help="passes over the data (default 3)")
    add("--max-minutes", type=float, metavar="N", help="fit the schedule into this time")
    add("--batch-size", type=int, metavar="N", help="pairs a step (default 128)")
    add("--max-length", type=int, metavar="N", help="tokens a text, in training only (default 128)")
    add("--max-steps", type=int, metavar="N", help="fit the schedule into this many steps")
    add("--learning-rate", type=float, metavar="X", help="the peak (default: by model and batch)")
    add("--temperature", type=float, metavar="X", help="of the loss (default 0.05)")
    add("--mined-negatives", type=int, metavar="N", help="near misses for each pair (default 0)")
    add("--query-prompt", metavar="TEXT", help="put before queries, and saved with the model")
    add("--document-prompt", metavar="TEXT", help="put before documents, and saved likewise")
    add("--preset", metavar="GPU", help="a batch of 1,024 on a v100, t4 or 2080ti")
    add("--seed", type=int, metavar="N", help="default 0")
    add("--overwrite", action="store_true", help="replace a trained model or another's checkpoint")
    _reading(command)
    _remote_code(command)


def _evaluate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=_MEASURED)
    # With nargs="?", argparse would not find DATA after a flag.
    add("data", metavar="DATA", help=f"{_DATA}; optional for a vector file").required = False
    add("--against", action="append", metavar="MODEL", help="one to compare with; may be repeated")
    add("--whiten", action="store_true", help="also score the first of them, whitened")
    add("--all-queries", action="store_true", help="DATA is a test set: ask all of it")
    add("--holdout", type=float, metavar="SHARE", help="the unseen share, if no model records it")
    add("--candidates", metavar="DATA", help="more texts to rank among, or labelled examples")
    add("--zero-shot", metavar="DATA", help="also link all of a domain that was not trained on")
    add("--json", metavar="FILE", help="also write the scores here")
    add("--report", metavar="FILE.html", help="also write a page with charts")
    for side, example in (("least", "linking.mrr=0.6"), ("most", "geometry.uniformity=-3")):
        add(
            f"--at-{side}",
            action="append",
            type=partial(_assignment, form=example),
            metavar="METRIC=BOUND",
            help=f"or exit with status 3, as in {example}; 0.98x is relative to --against",
        )
    add("--query-prompt", metavar="TEXT", help="for models that Isotrope did not train")
    add("--document-prompt", metavar="TEXT", help="likewise")
    add("--max-windows", type=int, metavar="N", help=_WINDOWS)
    _reading(command)
    _remote_code(command)


def _export(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--out", required=True, metavar="REPO", help="a new or existing repository")
    add("--name", help=_NAME)
    add("--backend", choices=CHOICES["backend"], help="the Triton backend (default python)")
    add("--target", choices=CHOICES["target"], help="the hardware that will serve it (default cpu)")
    add("--precision", choices=CHOICES["precision"], help="auto is the fastest faithful float type")
    add("--calibration", metavar="DATA", help="your texts, to check on; 8 bits need them")
    add("--eval", metavar="DATA", help="demand 98%% of the fp32 linking score on this data")
    add("--execution-count", type=int, metavar="N", help=_INSTANCES)
    add("--max-length", type=int, metavar="N", help="read fewer tokens than the model can")
    add("--max-windows", type=int, metavar="N", help=_WINDOWS)
    add("--matryoshka", type=int, metavar="N", help="the model may be cut to N or more dimensions")
    add("--gateway", action="store_true", help="put the gateway in the deployment files")
    add("--response-cache", action="store_true", help="let Triton cache whole responses")
    add("--tensorrt", action="store_true", help="accelerate the onnxruntime backend")
    add("--container", choices=CHOICES["container"], help="NVIDIA's image (default: by target)")
    add("--image", help="the image's name in the deployment files, without a tag")
    add("--replace", action="store_true", help="let --name pass to another vector space")
    _reading(command)
    _remote_code(command)


def _activate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("repository", metavar="REPO", help=_REPOSITORY)
    add("--version", type=int, required=True, metavar="N", help="a version that REPO holds")
    add("--name", help=_NAME)


def _verify(command: argparse.ArgumentParser) -> None:
    command.add_argument("repository", metavar="REPO", help=_REPOSITORY)
    _server(command)


def _serve(command: argparse.ArgumentParser) -> None:
    command.add_argument("repository", metavar="REPO", help=_REPOSITORY)
    command.add_argument("--watch", action="store_true", help="follow exports and activations")
    for service, port in (("grpc", 8001), ("http", 8000), ("metrics", 8002)):
        help_text = f"default {port}; 0 is any free port"
        command.add_argument(
            f"--{service}-port", type=int, default=port, metavar="N", help=help_text
        )


def _embed(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", metavar="DATA", help=_DATA)
    _server(command)
    add("--out", required=True, metavar="PATH", help="a .parquet or .npy file")
    add("--prompt", metavar="NAME", help="one of the model's prompts")
    add("--dimensions", type=int, metavar="N", help="shorten a Matryoshka model's vectors")
    add("--overwrite", action="store_true", help="replace a file that was made from other data")
    _reading(command)


def _gateway(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _server(command)
    add("--host", help="default 127.0.0.1; any other needs the key ISOTROPE_API_KEY")
    add("--port", type=int, default=8080, metavar="N", help="default 8080; 0 is any free port")
    add("--allow-no-key", action="store_true", help="let anyone who reaches --host call it")
    add("--cache-size", type=int, metavar="N", help="vectors to keep in memory (default 0)")
    add("--hot-queries", metavar="FILE", help="texts, one a line, to embed at the start and keep")


def _bench(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _server(command)
    add("--texts", required=True, metavar="DATA", help=_DATA)
    add("--request-size", type=int, nargs="+", metavar="N", help="texts a request")
    add("--concurrency", type=int, nargs="+", metavar="N", help="requests in flight")
    add("--rate", type=float, nargs="+", metavar="N", help="requests a second, at fixed intervals")
    add("--sweep", action="store_true", help="take a grid for those three, where not given")
    add("--seconds", type=float, metavar="N", help="time under a load in each round (default 5)")
    add("--rounds", type=int, metavar="N", help="default 3")
    add("--metrics-url", metavar="URL", help="Triton's, for GPU use (default: its usual port)")
    help_text = "also run perf_analyzer under each load"
    add("--perf-analyzer", nargs="?", const="perf_analyzer", metavar="PROGRAM", help=help_text)
    add("--perf-input", metavar="FILE", help="also write the texts as its --input-data")
    add("--json", metavar="FILE", help="also write the measurements here")
    add("--plot", metavar="FILE", help="also draw latency against throughput, as .png or .svg")
    _reading(command)


def _tune(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("repository", metavar="REPO", help=_REPOSITORY)
    add("--texts", required=True, metavar="DATA", help=_DATA)
    add("--p99-ms", type=float, metavar="N", help="the latency to stay under (default 250)")
    add("--request-size", type=int, metavar="N", help="texts a request (default 1)")
    add("--seconds", type=float, metavar="N", help="the length of each run (default 1.5)")
    add("--name", help=_NAME)
    add("--json", metavar="FILE", help="also write the trials here")
    _reading(command)


def _distill(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", metavar="DATA", help=_DATA)
    add("--teacher", required=True, metavar="MODEL", help=_MODEL)
    add("--out", required=True, metavar="DIR", help="the model folder to write")
    add(
        "--layers", type=int, metavar="N", help="of the student (default: a third of the teacher's)"
    )
    add("--epochs", type=int, metavar="N", help="passes over the data (default 3)")
    add("--max-minutes", type=float, metavar="N", help="fit the schedule into this time")
    add("--max-steps", type=int, metavar="N", help="fit the schedule into this many steps")
    add("--seed", type=int, metavar="N", help="default 0")
    add("--overwrite", action="store_true", help="replace a trained model or another's checkpoint")
    _reading(command)
    _remote_code(command)


def _reading(command: argparse.ArgumentParser) -> None:
    """The fields of `ReadOptions`."""
    add = command.add_argument_group("reading DATA").add_argument
    add(
        "--column",
        dest="columns",
        action="append",
        type=_assignment,
        metavar="NAME=HEADER",
        help="the file's header, or position, for one of our columns; may be repeated",
    )
    add("--encoding", metavar="NAME", help="of text files, such as gbk (default utf-8)")
    add(
        "--template",
        type=lambda typed: typed.replace("\\n", "\n"),
        metavar="TEXT",
        help="an entity's text, as in '{name}: {description}'; \\n is a line break",
    )


def _assignment(text: str, form: str = "name=Title") -> tuple[str, str]:
    name, equals, header = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"it must have the form {form}")
    return name.strip().lower(), header


def _server(command: argparse.ArgumentParser) -> None:
    """The arguments of `Client`."""
    add = command.add_argument_group("the server").add_argument
    add(
        "--url", required=True, help="as in 127.0.0.1:8001 (gRPC) or http://…; commas part replicas"
    )
    add("--model", metavar="NAME", help=_NAME)
    add("--space", help="the vector space to insist on")
    for flag, meaning in (("timeout", "a request"), ("connect-timeout", "the first answer")):
        dest = f"{flag.replace('-', '_')}_s"
        add(f"--{flag}", dest=dest, type=float, metavar="SECONDS", help=f"to wait for {meaning}")
    add(
        "--header",
        dest="headers",
        action="append",
        type=partial(_assignment, form="name=value"),
        metavar="NAME=VALUE",
        help="to send; a VALUE of @FILE is read from that file",
    )
    for part in ("ca", "certificate", "key"):
        add(f"--tls-{part}", metavar="FILE", help="in PEM")


def _remote_code(command: argparse.ArgumentParser) -> None:
    help_text = "run the Python code that comes with the model"
    command.add_argument("--trust-remote-code", action="store_true", help=help_text)
