import json
import shutil
from pathlib import Path

import pytest

from isotrope.client import Client
from isotrope.client.harness import capacity
from isotrope.export.options import ExportError
from isotrope.export.retuning import ActiveVersion, Tuning
from isotrope.workflows import tune
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.verify import verify


@pytest.fixture
def repository(tiny_repository, tmp_path):
    return shutil.copytree(tiny_repository, tmp_path / "repository")


def edit(config, old, new):
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_delay_past_the_limit_is_tuned_away(run, repository, graph_folder, monkeypatch):
    monkeypatch.setattr(capacity, "_RUNS", 1)
    tried = {"queue_delay_us": [0], "instances": [10**6]}
    monkeypatch.setattr(tune, "_alternatives", lambda setting, *_: tried.get(setting, []))
    config = repository / "embed/config.pbtxt"
    edit(config, "priority_levels", "max_queue_delay_microseconds: 1000000 priority_levels")
    edit(config, "max_queue_size: 1024", "max_queue_size: 777")
    limits = ["--p99-ms", 990, "--seconds", 0.05, "--json", "t.json"]
    status, printed, said = run("tune", repository, "--texts", graph_folder, *limits)
    report = json.loads(Path("t.json").read_text())
    assert (status, printed.split(",")[0]) == (0, "Version 2 is active")
    assert "Passing over 1000000 instances" in said
    assert [trial["won"] for trial in report["trials"]] == [False, True]
    assert report["before"]["p99_ms"] > 1000
    assert "max_queue_delay" not in config.read_text()
    assert "max_queue_size: 777" in config.read_text()
    assert "delay_microseconds: 1000000" in (repository / "embed/1/config.pbtxt").read_text()


def test_a_limit_that_nothing_meets_changes_nothing(repository, graph_folder, monkeypatch):
    monkeypatch.setattr(tune, "_alternatives", lambda *_: [])
    before = files_of(repository)
    with pytest.raises(ValueError, match=r"nothing kept p99 under 0\.001 ms"):
        tune.tune(repository, texts=graph_folder, p99_ms=0.001, seconds=0.02)
    assert files_of(repository) == before


def test_a_tuned_version_serves_and_deploys_as_it_was_tuned(tiny_model, tmp_path, reference):
    repository, tuning = tmp_path / "repository", Tuning(3, 100, "onnxruntime", 64)
    export(tiny_model, out=repository, container="24.10", image="team/embed", gateway=True)
    for place in ("a", "b"):
        (tmp_path / place).mkdir()
    assert ActiveVersion(repository / "embed", tmp_path / "a").install(tuning) == 2
    assert ActiveVersion(repository / "embed", tmp_path / "b").tuning == tuning
    old, new = (repository / f"embed/{n}/deploy" for n in (1, 2))
    assert (new / "Dockerfile").read_text() == (
        (old / "Dockerfile").read_text().replace("embed/1", "embed/2").replace("-v1", "-v2")
    )
    assert (new / "gateway").is_dir()
    assert (new / "requirements.txt").read_text().splitlines()[-1].startswith("onnxruntime==")
    texts = [f"text {n} " * (n % 9) for n in range(50)]
    with serve(repository) as server, Client(server.url) as client:
        assert verify(repository, url=server.url).version == 2
        assert (client.embed(texts) * reference(tiny_model, texts)).sum(axis=1).min() > 0.99999
        assert server.log_file.read_text().count("fp32 on cpu, by onnxruntime") == 3


def test_what_cannot_be_tuned_is_named(backends_repository, repository, tmp_path):
    with pytest.raises(ExportError, match="only a stand-in"):
        ActiveVersion(backends_repository / "pytorch", tmp_path)
    with pytest.raises(ExportError, match="is not a model"):
        ActiveVersion(repository / "absent", tmp_path)
    edit(repository / "embed/config.pbtxt", "count: 2", "cuont: 2")
    with pytest.raises(ExportError, match="cuont"):
        ActiveVersion(repository / "embed", tmp_path)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_every_setting_is_searched_but_never_one_instance(on_gpu):
    present = Tuning(2, 0, "auto", None)
    tried = {name: tune._alternatives(name, present, on_gpu) for name in vars(present)}
    assert tried.pop("engine") == ([] if on_gpu else ["openvino", "onnxruntime"])
    assert all(tried.values())
    assert min(tried["instances"]) > 2


def test_a_padding_free_model_is_tuned(
    make_model, move_to_cpu, graph_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(capacity, "_RUNS", 1)
    candidates = {"token_budget": [64], "queue_delay_us": [0]}
    monkeypatch.setattr(tune, "_alternatives", lambda setting, *_: candidates.get(setting, []))
    export(make_model("qwen3", pooling="lasttoken"), out=tmp_path, target="l4", execution_count=2)
    move_to_cpu(tmp_path)
    edit(tmp_path / "embed/config.pbtxt", "delay_microseconds: 500", "delay_microseconds: 1000000")
    tuned = tune.tune(tmp_path, texts=graph_folder, p99_ms=990, seconds=0.05)
    assert all(trial.best for trial in tuned.trials)
    with serve(tmp_path) as server:
        assert verify(tmp_path, url=server.url).version == tuned.version == 2
