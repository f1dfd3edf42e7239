import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from isotrope.corpus import read
from isotrope.encoder.model import Encoder
from isotrope.workflows import demo, train
from isotrope.workflows.arguments import build_parser
from isotrope.workflows.evaluate import evaluate


def test_training_cures_collapse_on_held_out_entities(run, tiny_model, graph_folder, reference):
    Path("c.toml").write_text("learning_rate = 3e-3\nepochs = 15\nholdout = 0.2")
    options = ["--config", "c.toml", "--batch-size", 64, "--max-length", 32]
    assert run("train", graph_folder, "--base", tiny_model, "--out", "a/tuned", *options)[0] == 0
    status, table, _ = run(
        "evaluate", "a/tuned", graph_folder, "--against", tiny_model, "--json", "s.json"
    )
    before, after = json.loads(Path("s.json").read_text()).values()
    assert status == 0
    assert f"{after['linking']['acc_at_1']:.1%}" in table
    assert 45 < before["linking"]["queries"] == after["linking"]["queries"] < 75
    assert after["linking"]["acc_at_1"] > before["linking"]["acc_at_1"] + 0.15
    assert after["geometry"]["uniformity"] < before["geometry"]["uniformity"] - 1

    encoder, texts = Encoder.load("a/tuned"), ["订单", "long " * 40]
    assert encoder.max_length == 96  # the training length is not the served one
    np.testing.assert_allclose(
        encoder.embed(texts), reference(Path("a/tuned").resolve(), texts), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "content", "links"),
    [
        (
            "p.csv",
            "anchor,positive,negatives\n"
            + "".join(f"a{n},p{n},{'n|' * (n % 3)}\n" for n in range(40)),
            True,
        ),
        (
            "o.obo",
            "".join(f'[Term]\nid: {n}\nname: t{n}\nsynonym: "s{n}" EXACT []\n' for n in range(40)),
            True,
        ),
        ("t.txt", "".join(f"text {n}\n" for n in range(40)), False),
    ],
    ids=["pairs", "obo", "txt"],
)
def test_every_command_takes_every_input(run, tiny_model, server, name, content, links):
    Path(name).write_text(content)
    assert run("train", name, "--base", tiny_model, "--out", "tuned")[0] == 0
    status, table, _ = run("evaluate", "tuned", name)
    assert (status, "Acc@1" in table, "no aliases" in table) == (0, links, not links)
    assert run("embed", name, "--url", server.url, "--out", "v.npy")[0] == 0
    assert len(np.load("v.npy")) == len(read(name).documents())
    load = ["--concurrency", 4, "--request-size", 3, "--seconds", 0.1, "--json", "b.json"]
    assert run("bench", "--url", server.url, "--texts", name, *load)[0] == 0
    (measured,) = json.loads(Path("b.json").read_text())["measurements"]
    assert measured["texts_per_s"] * measured["seconds"] == pytest.approx(3 * measured["requests"])
    assert 0 < measured["p50_ms"] <= measured["p99_ms"]
    assert 1 <= measured["mean_batch_size"] <= 13


def test_what_any_run_trained_on_is_never_asked(tiny_model, graph_folder, tmp_path):
    train.train(graph_folder, base=tiny_model, out=tmp_path / "a", holdout=0.0, epochs=1)
    train.train(graph_folder, base=tmp_path / "a", out=tmp_path / "b", epochs=1)
    (held_out,) = evaluate(tmp_path / "b", graph_folder).values()
    (everything,) = evaluate(tmp_path / "b", graph_folder, all_queries=True).values()
    assert held_out.linking is None
    assert everything.linking.queries == 300


def test_parquet_holds_ids_vectors_and_space(run, server, client):
    texts = [f"text {n}" for n in range(5000)] + ["long " * 99]
    Path("t.txt").write_text("\n".join(texts))
    status, _, said = run("embed", "t.txt", "--url", server.url, "--out", "v.parquet")
    table = pq.read_table("v.parquet")
    assert status == 0
    assert "1 texts were longer" in said
    assert table["id"].to_pylist() == [str(n + 1) for n in range(5001)]
    assert (np.array(table["embedding"].to_pylist()) * client.embed(texts)).sum(1).min() > 0.999
    assert table.schema.metadata[b"isotrope.space"].decode() == client.space


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent --base {model} --out o", "absent does not exist"),
        ("train bad.csv --base {model} --out o", "bad.csv, line 3: 'positive' is empty"),
        ("train {graph} --base {model} --out o --batch-size 1", "batch_size is 1"),
        ("train {graph} --base {model} --out o --max-length 999", "max_length=999"),
        ("train {graph} --base {model} --out o --config absent.toml", "absent.toml"),
        ("train {graph} --base {graph} --out o", "has no config.json"),
        ("train {graph} --base ./a/b/c --out o", "cannot load the model ./a/b/c"),
        ("train {graph} --base {model} --out . --overwrite", "is not a trained model"),
        ("train {graph} --base {model} --out bad.csv/o", "bad.csv is a file"),
        ("evaluate {model} {graph} --json bad.csv", "bad.csv exists"),
        ("export {model} --out o --execution-count 0", "--execution-count 0"),
        ("export {model} --out bad.csv", "bad.csv is a file"),
        ("export {model} --out o --target t4 --precision bf16", "missing from a t4"),
        ("export {model} --out o --precision int8", "needs --calibration"),
        ("export {model} --out o --max-length 97", "exceeds the 96 tokens"),
        ("activate . --version 1", "has no version 1"),
        ("verify . --url {url}", "there is no embed/1"),
        ("serve .", "not a model repository"),
        ("embed bad.csv --url {url} --out o/v.npy", "bad.csv, line 3"),
        ("embed {graph} --url {url} --out v.csv", "ends in .parquet or .npy"),
        ("embed {graph} --url {url} --out v.npy --model other", "unknown model"),
        ("bench --texts {graph} --url {url} --concurrency 0", "--concurrency 0"),
        ("demo --out .", "is not empty"),
        ("demo --execution-count 0", "--execution-count 0"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(
    run, tiny_model, graph_folder, server, command, message
):
    Path("bad.csv").write_text("anchor,positive\na,b\nc,\n")
    values = {"model": tiny_model, "graph": graph_folder, "url": server.url}
    status, printed, said = run(*(word.format(**values) for word in command.split()))
    assert (status, printed) == (1, "")
    assert said.splitlines()[-1].startswith("isotrope: error: ")
    assert message in said.splitlines()[-1]
    assert [path.name for path in Path().iterdir()] == ["bad.csv"]


def test_a_model_is_replaced_only_when_asked_and_only_by_a_whole_one(
    run, tiny_model, graph_folder, monkeypatch
):
    command = ["train", graph_folder, "--base", tiny_model, "--out", "tuned"]
    assert run(*command, "--epochs", 1)[0] == 0
    weights = Path("tuned/model.safetensors")
    first = weights.read_bytes()
    assert "pass --overwrite" in run(*command)[2]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train, "write_record", interrupt)
        assert run(*command, "--overwrite")[0] == 130
    assert weights.read_bytes() == first
    assert run(*command, "--overwrite")[0] == 0
    assert weights.read_bytes() != first
    assert [path.name for path in Path().iterdir()] == ["tuned"]


def test_the_demo_runs_every_step(run, tiny_model, graph_folder, monkeypatch):
    monkeypatch.setattr(demo, "BASE", str(tiny_model))
    monkeypatch.setattr(demo, "ONTOLOGY", graph_folder)
    monkeypatch.setattr(demo, "_MAX_TERMS_IN_FP32", 250)
    monkeypatch.setattr(demo, "fast_dtype", lambda device: demo.torch.float32)
    Path("isotrope-demo").mkdir()
    children = psutil.Process().children()
    status, printed, _ = run("demo", "--execution-count", 3)
    assert status == 0
    for said in ("Consortium", "before", "after", " -> ", "32 × 16", "serve isotrope-demo-2/"):
        assert said in printed
    assert "Consortium" in Path("isotrope-demo-2/report.html").read_text("utf-8")
    assert "the first 250 of the 300 terms" in printed
    assert len(demo.np.load("isotrope-demo-2/vectors.npy")) == 250
    assert "count: 3" in Path("isotrope-demo-2/model_repository/embed/config.pbtxt").read_text()
    assert psutil.Process().children() == children


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("package", "command", "extra"),
    [
        ("igraph", "evaluate m d", "evaluate"),
        ("uvicorn", "gateway --url u", "gateway"),
        ("torch", "train d --base m --out o", "train"),
        ("onnxscript", "export m --out o", "export"),
        ("pyarrow", "embed d --url u --out o", "data"),
        ("torch", "demo", "all"),
    ],
)
def test_a_missing_extra_is_named(package, command, extra):
    done = python(
        "import sys\n"
        "class Lacking:\n"
        "    def find_spec(name, *_):\n"
        f"        if name == {package!r}: raise ModuleNotFoundError(name=name)\n"
        "sys.meta_path.insert(0, Lacking)\n"
        f"from isotrope.workflows.cli import main; sys.exit(main({command.split()}))"
    )
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert f"'{extra}' extra" in done.stderr


def test_dependencies_send_no_telemetry(monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    done = python(
        "import os, isotrope.workflows.demo, huggingface_hub.constants as hub\n"
        "import isotrope.serving.openvino_engine\n"
        "from openvino.tools.ovc.telemetry_utils import tm\n"
        "print(hub.HF_HUB_DISABLE_TELEMETRY, tm.__name__, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert done.stdout.split() == ["True", "openvino.tools.ovc.telemetry_stub", "1"]


def test_a_typed_template_may_hold_a_line_break():
    typed = ["evaluate", "model", "data", "--template", r"{name}\n{description}"]
    assert build_parser().parse_args(typed).template == "{name}\n{description}"
