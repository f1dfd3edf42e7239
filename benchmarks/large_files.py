"""Time and peak memory of `isotrope embed` and `isotrope evaluate` on generated files."""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scale import known_words, write_graph
from transformers import AutoTokenizer, BertConfig, BertModel

from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.vector_files import WRITERS, Header

VOCABULARY = "sentence-transformers/all-MiniLM-L6-v2"
# ru_maxrss would count this process too, from before the child's exec.
_MEASURED = """import sys; from isotrope.workflows.cli import main
status = main(); print(open('/proc/self/status').read()); sys.exit(status)"""


def report(title: str, *words: object) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-c", _MEASURED, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", done.stdout)
    sent = "".join(re.findall(r"; \S+ were embedded", done.stderr))
    seconds, gigabytes = time.perf_counter() - started, int(peak_kib) * 1024 / 1e9
    print(f"{title:48}{seconds:7.1f} s {gigabytes:6.2f} GB{sent}", flush=True)


def embedding(folder: Path, sizes: list[int]) -> None:
    """With a tiny random model, so that the client is most of the work."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    BertModel(BertConfig(num_hidden_layers=1, **shape)).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(VOCABULARY).save_pretrained(folder / "model")
    export(folder / "model", out=folder / "repo")
    words, chance, table = known_words(VOCABULARY), random.Random(0), folder / "entities.csv"
    with serve(folder / "repo") as server:
        for size in sizes:
            with table.open("w") as file:
                file.write("id,name\n")
                file.writelines(
                    f"e{n},{' '.join(chance.choices(words, k=3))}\n" for n in range(size)
                )
            command = "embed", table, "--url", server.url, "--out", folder / f"{size}.parquet"
            report(f"{size:,} rows", *command)
            with table.open("a") as file:
                file.writelines(f"new{n},new {n}\n" for n in range(size // 100))
            report("  again, with 1% more", *command)


def evaluation(folder: Path, sizes: list[int], width: int = 768) -> None:
    """Vectors scattered about 20 centres in a cone, alone and then with a graph that has types."""
    chance = np.random.default_rng(0)
    centres = (chance.normal(size=(20, width)) / 2 + 2).astype(np.float32)
    for size in sizes:
        write_graph(folder, known_words(VOCABULARY), size, edges=2 * size, aliased=0.5, types=20)
        for suffix, writer in WRITERS.items():
            with writer(
                path := folder / f"vectors{suffix}", Header(size, width, "random")
            ) as append:
                for rows in np.array_split(np.arange(size), 1 + size // 10_000):
                    noise = chance.standard_normal((len(rows), width), dtype=np.float32)
                    append([f"e{row}" for row in rows], centres[rows % 20] + noise)
            report(f"{size:,} × {width} in {suffix}", "evaluate", path)
            report(
                "  with the graph and a report",
                "evaluate",
                path,
                folder,
                "--report",
                folder / "r.html",
            )
            path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["embed", "evaluate"])
    parser.add_argument("sizes", type=int, nargs="+", help="numbers of rows")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (embedding if options.command == "embed" else evaluation)(Path(folder), options.sizes)


if __name__ == "__main__":
    main()
