import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrope.corpus import Split, read
from isotrope.evaluation import ThresholdError, measure_geometry
from isotrope.workflows import stored_vectors
from isotrope.workflows.embed import embed
from isotrope.workflows.evaluate import evaluate
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.train import train

VECTORS = np.random.default_rng(0).normal(size=(60, 8)).astype(np.float32)
UNIT = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
IDS = [f"{side}{n}" for n in range(30) for side in "ap"]


@pytest.fixture
def pairs(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("anchor,positive\n" + "".join(f"a{n},p{n}\n" for n in range(30)))
    return path


def test_a_server_scores_as_its_model_does(run, tiny_model, graph_folder, backends_server, backend):
    url = f"{backends_server.url}/{backend}"
    local, served = evaluate(url, graph_folder, against=tiny_model, all_queries=True).values()
    assert served.linking.margin == pytest.approx(local.linking.margin, abs=1e-3)
    assert served.linking.alignment == pytest.approx(local.linking.alignment, rel=0.02)  # prompts
    assert served.linking.mrr == pytest.approx(local.linking.mrr, abs=0.02)


def test_the_held_out_share_follows_a_model_to_its_server_and_vectors(tiny_model, pairs, tmp_path):
    train(pairs, base=tiny_model, out=tmp_path / "m", holdout=0.5, epochs=1)
    export(tmp_path / "m", out=tmp_path / "repo")
    with serve(tmp_path / "repo") as server:
        embed(pairs, url=server.url, out=tmp_path / "v.parquet")
        results = [evaluate(each, pairs) for each in (server.url, tmp_path / "v.parquet")]
    results.append(evaluate(tmp_path / "m", pairs, holdout=0.9))
    expected = len(read(pairs).linking(Split(0.5)).queries)
    assert [e.linking.queries for each in results for e in each.values()] == [expected] * 3


def test_prompts_reach_only_models_that_record_none(make_model, tiny_model, pairs, tmp_path):
    prompts = {"query_prompt": "查 query: ", "document_prompt": "passage: "}
    bare, tuned = make_model(), tmp_path / "tuned"
    train(pairs, base=bare, out=tuned, epochs=1)

    def margins(*models, **options):
        results = evaluate(models[-1], pairs, against=models[:-1], all_queries=True, **options)
        return [each.linking.margin for each in results.values()]

    plain, prompted = margins(bare, tiny_model, tuned), margins(bare, tuned, **prompts)
    assert prompted == plain[1:] != plain[::2]


def test_windows_read_past_the_models_length(tiny_model, tmp_path):
    path, filler = tmp_path / "long.csv", "a " * 520
    rows = (f"{filler}{letter * 90},{letter * 90}\n" for letter in "bcdefghijklm")
    path.write_text("anchor,positive\n" + "".join(rows))
    cut, whole = (
        evaluate(tiny_model, path, all_queries=True, max_windows=n)[str(tiny_model)]
        for n in (1, 16)
    )
    assert cut.figures["slices.long"].count == 12
    assert abs(cut.linking.margin) < 1e-3 < whole.linking.margin


@pytest.mark.parametrize(
    "write",
    [
        lambda: np.save("v.npy", VECTORS.astype(">f8") * 7),
        lambda: np.save("v.npy", np.asfortranarray(VECTORS)),
        lambda: pq.write_table(pa.table({"values": list(VECTORS)}), "v.parquet"),
        lambda: pq.write_table(
            pa.table({"ID": IDS[::-1], "other": list(-UNIT), "vector": VECTORS[::-1].tolist()}),
            "v.parquet",
            row_group_size=7,
        ),
    ],
)
def test_vector_files_as_other_programs_write_them(run, pairs, write, monkeypatch):
    monkeypatch.setattr(stored_vectors, "_ROWS_MAPPED_AT_ONCE", 16)
    write()
    (path,) = Path().glob("v.*")
    (alone,), (linked,) = evaluate(path).values(), evaluate(path, pairs, all_queries=True).values()
    assert alone.geometry.uniformity == pytest.approx(measure_geometry(UNIT).uniformity, abs=1e-5)
    assert linked.linking.alignment == pytest.approx(np.square(UNIT[::2] - UNIT[1::2]).sum() / 30)
    assert linked.left_out["slices.typos"] == "a vector file cannot embed queries"


def test_a_vector_file_needs_no_torch(run):
    np.save("v.npy", VECTORS)
    code = (
        "import sys; from isotrope.workflows.cli import main\n"
        "assert main(['evaluate', 'v.npy', '--report', 'r.html']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert "No task could be scored" in Path("r.html").read_text("utf-8")


def test_a_missed_threshold_fails_after_the_results_are_written(run, pairs):
    np.save("good.npy", VECTORS[::2].repeat(2, axis=0))
    np.save("bad.npy", VECTORS)
    gate = [pairs, "--all-queries", "--whiten", "--at-least", "linking.mrr=0.98x"]
    assert run("evaluate", "good.npy", "--against", "bad.npy", *gate)[0] == 0
    status, table, said = run(
        "evaluate", "bad.npy", *gate, "--against", "good.npy", "--json", "s.json"
    )
    written = json.loads(Path("s.json").read_text())
    assert (status, list(written)) == (3, ["good.npy", "good.npy, whitened", "bad.npy"])
    assert written["bad.npy"]["changes"]["linking.mrr"]["interval"][1] < 0
    assert "WORSE than good.npy" in table
    assert said.endswith("below 0.98\n")
    with pytest.raises(ThresholdError, match="not measured"):
        evaluate("good.npy", at_most={"linking.alignment": 1})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("{model}", "DATA is missing"),
        ("absent.npy", "absent.npy does not exist"),
        ("junk.npy", "cannot read junk.npy"),
        ("junk.parquet", "cannot read junk.parquet"),
        ("flat.npy", "the shape (8,)"),
        ("zero.npy", "row 4: the vector is zero"),
        ("ragged.parquet", "row 2: the vector has 0 values"),
        ("texts.parquet", "lists of floats"),
        ("short.npy pairs.csv", "59 vectors and no ids"),
        ("short.parquet pairs.csv", "no vector for 1 ids of pairs.csv, such as 'a0'"),
        ("twice.parquet pairs.csv", "the id 'a0' twice"),
        ("short.npy --at-least mrr=0.5", "try linking.mrr or zero_shot.mrr"),
        ("short.npy --at-least linking.mrr=nan", "needs a bound"),
        ("short.npy --at-least linking.acc_at_1=60", "write 60%"),
        ("short.npy --at-least linking.mrr=1x", "needs another model"),
        ("short.npy --query-prompt q", "cannot change a server or a vector file"),
        ("short.npy --report pairs.csv", "pairs.csv exists and is not a .html"),
        ("{model} pairs.csv --holdout 10", "--holdout is a share"),
        ("ftp://{url} pairs.csv", "must be a gRPC host:port"),
        ("{url}/other pairs.csv", "unknown model"),
    ],
)
def test_bad_input_is_named(run, tiny_model, server, pairs, command, message):
    for name in ("junk.npy", "junk.parquet"):
        Path(name).write_text("1,2\n3,4\n")
    np.save("flat.npy", VECTORS[0])
    np.save("zero.npy", VECTORS * (np.arange(60) != 3)[:, None])
    np.save("short.npy", VECTORS[1:])
    tables = {
        "ragged": {"embedding": [[1.0, 2.0], None]},
        "texts": {"id": IDS},
        "short": {"id": IDS[1:], "embedding": list(VECTORS[1:])},
        "twice": {"id": [*IDS[:-1], "a0"], "embedding": list(VECTORS)},
    }
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), f"{name}.parquet")
    words = (word.format(model=tiny_model, url=server.url) for word in command.split())
    status, printed, said = run("evaluate", *words, "--json", "s.json")
    assert (status, printed, Path("s.json").exists()) == (1, "", False)
    assert message in said.splitlines()[-1]
