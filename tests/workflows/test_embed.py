"""Bulk runs that are killed, starved of disk, or given changed data."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from isotrope.corpus import DataError
from isotrope.workflows import ledger
from isotrope.workflows.embed import embed
from isotrope.workflows.receipts import receipt_path

ROWS = {f"e{n}": f"name {n}" for n in range(3000)}
# Small blocks, and a kill -9 at the nth call of a function.
RUN = """if True:
    import os, pathlib, sys
    from isotrope.workflows import cli, ledger
    ledger._ROWS_AT_ONCE, calls = 100, []
    owner, name, last = eval(sys.argv[1])
    real = getattr(owner, name)
    def dying(*arguments):
        calls.append(1)
        return os.kill(os.getpid(), 9) if len(calls) == last else real(*arguments)
    setattr(owner, name, dying)
    sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.fixture(params=["v.parquet", "v.npy"])
def out(request, run, monkeypatch):
    monkeypatch.setattr(ledger, "_ROWS_AT_ONCE", 700)
    return Path(request.param)


def save(rows, name="entities.csv"):
    Path(name).write_text("id,name\n" + "".join(f"{key},{text}\n" for key, text in rows.items()))
    return name


@pytest.fixture
def holds(client):
    def check(out, rows):
        if out.suffix == ".npy":
            vectors = np.load(out)
        else:
            table = pq.read_table(out)
            assert (table.column_names, table["id"].to_pylist()) == (
                ["id", "embedding"],
                list(rows),
            )
            vectors = np.array(table["embedding"].to_pylist())
        np.testing.assert_allclose(vectors, client.embed(rows.values()), atol=4e-3)
        assert not Path(f"{out}.unfinished").exists()

    return check


def apart(server, out, kill_at, **options):
    command = ["embed", save(ROWS), "--url", server.url, "--out", out]
    return subprocess.run(
        [sys.executable, "-c", RUN, kill_at, *command], capture_output=True, **options
    )


@pytest.mark.parametrize(
    ("kill_at", "left"),
    [("ledger.Ledger, 'remember', 11", 2000), ("pathlib.Path, 'replace', 2", 0)],
)
def test_it_resumes_after_a_kill(server, out, holds, kill_at, left):
    assert apart(server, out, kill_at).returncode == -9
    assert out.exists() == (left == 0)
    assert embed("entities.csv", url=server.url, out=out).embedded == left
    holds(out, ROWS)


def test_an_unfinished_run_lends_nothing_to_another_prompt(server, out):
    apart(server, out, "ledger.Ledger, 'remember', 11")
    assert embed("entities.csv", url=server.url, out=out, prompt="query").embedded == len(ROWS)


def test_it_resumes_after_a_full_disk(server, out, holds):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (360_000, 360_000))

    done = apart(server, out, "os, 'getcwd', 0", preexec_fn=limit)
    assert (done.returncode, out.exists()) == (1, False)
    assert b"the same command resumes" in done.stderr
    assert 0 < embed("entities.csv", url=server.url, out=out).embedded < len(ROWS)
    holds(out, ROWS)


@pytest.mark.parametrize("name", ["entities.csv", "moved.csv"])
def test_only_what_changed_is_embedded(server, out, holds, name):
    embed(save(ROWS), url=server.url, out=out)
    changed = {"new": "订单", **dict(reversed(list(ROWS.items())[10:])), "e50": "renamed"}
    assert embed(save(changed, name), url=server.url, out=out).embedded == 2
    holds(out, changed)


def test_a_new_space_embeds_everything_again(server, out):
    embed(save(ROWS), url=server.url, out=out)
    receipt, space = receipt_path(out), embed("entities.csv", url=server.url, out=out).space
    receipt.write_bytes(receipt.read_bytes().replace(space.encode(), b"an earlier space"))
    assert embed("entities.csv", url=server.url, out=out).embedded == len(ROWS)


@pytest.mark.parametrize("other", ["data", "prompt", "file"])
def test_vectors_of_another_origin_are_replaced_only_when_asked(server, out, other):
    data, options = save(ROWS), {"url": server.url, "out": out}
    embed(data, **options)
    if other == "data":
        data = save({"e1": "name 1", "x": "unrelated"}, "other.csv")
    elif other == "prompt":
        options["prompt"] = "query"
    else:
        out.write_bytes(out.read_bytes()[:-1] + b"!")
    before = out.read_bytes()
    with pytest.raises(FileExistsError, match="--overwrite"):
        embed(data, **options)
    assert out.read_bytes() == before
    assert embed(data, **options, overwrite=True).embedded == (1 if other == "data" else len(ROWS))


def test_repeated_rows_count_once_and_a_reused_id_is_an_error(server, out, holds):
    Path("t.csv").write_text("id,text\n1,a\n2,a\n1,a\n3,b\n")
    embed("t.csv", url=server.url, out=out)
    holds(out, {"1": "a", "2": "a", "3": "b"})
    Path("t.csv").write_text("id,text\n1,a\n1,b\n")
    with pytest.raises(DataError, match="line 3: the id '1' already belongs"):
        embed("t.csv", url=server.url, out=out)
    holds(out, {"1": "a", "2": "a", "3": "b"})


def test_a_second_run_leaves_the_first_alone(server, out):
    with ledger.open_ledger(out.resolve(), "kind") as first:
        with pytest.raises(FileExistsError, match="another run"):
            embed(save(ROWS), url=server.url, out=out)
        assert (first.folder / "rows.sqlite").exists()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 1000)])
def test_a_damaged_vector_file_is_embedded_again(server, out, holds, damage):
    apart(server, out, "ledger.Ledger, 'remember', 11")
    damage(Path(f"{out}.unfinished/vectors.f32"))
    assert embed("entities.csv", url=server.url, out=out).embedded == len(ROWS)
    holds(out, ROWS)


def test_a_partly_written_vector_does_not_shift_later_ones(server, out, holds):
    apart(server, out, "ledger.Ledger, 'remember', 11")
    with Path(f"{out}.unfinished/vectors.f32").open("ab") as vector_file:
        vector_file.write(b"partial")
    apart(server, out, "ledger.Ledger, 'remember', 21")
    assert embed("entities.csv", url=server.url, out=out).embedded == 1000
    holds(out, ROWS)
