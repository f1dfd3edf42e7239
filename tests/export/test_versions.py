import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from isotrope.client import Client, SpaceMismatchError
from isotrope.export import sizing, versions
from isotrope.export.options import ExportError
from isotrope.workflows.activate import activate
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.verify import VerificationError, verify


@pytest.fixture
def repository(tiny_repository, tmp_path):
    return Path(shutil.copytree(tiny_repository, tmp_path / "repository"))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_rolling_forward_and_back_under_load_loses_no_request(
    repository, tiny_model, reference, monkeypatch
):
    monkeypatch.setattr(sizing, "_CPU_TOKENS_A_BATCH", 8 * 96)  # later versions take only 8 texts
    texts = [f"text {n}" for n in range(20)]
    expected, first_version = reference(tiny_model, texts), files_in(repository / "embed/1")
    done = threading.Event()

    def call(url):
        calls = 0
        with Client(url) as client:
            while not done.wait(0.02):
                assert (client.embed(texts) * expected).sum(axis=1).min() >= 0.999
                calls += 1
        return calls

    def wait_for(url, version):
        deadline = time.monotonic() + 120
        while verify(repository, url=url).version != version:
            assert time.monotonic() < deadline
            time.sleep(0.2)

    with serve(repository, watch=True) as server, ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call, server.url) for _ in range(4)]
        try:
            for version, backend in ((2, "onnxruntime"), (3, "pytorch")):
                export(tiny_model, out=repository, backend=backend)
                wait_for(server.url, version)
            for version in (2, 1, 3):
                activate(repository, version=version)
                wait_for(server.url, version)
        finally:
            done.set()
        assert min(caller.result() for caller in callers) > 20
    assert files_in(repository / "embed/1") == first_version


def test_a_name_is_one_vector_space(make_model, tiny_model, repository):
    old = export(tiny_model, out=repository, backend="pytorch")
    other, before = make_model(seed=1), files_in(repository)
    for model, options in ((other, {}), (tiny_model, {"max_windows": 2})):
        with pytest.raises(ExportError, match="another vector space"):
            export(model, out=repository, **options)
    assert files_in(repository) == before
    export(other, out=repository, target="t4", execution_count=1, replace=True)
    assert [path.name for path in repository.iterdir()] == ["embed"]
    assert [path.name for path in repository.glob("embed/[0-9]")] == ["3"]
    config = repository / "embed/config.pbtxt"
    config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU"))
    with (
        serve(repository) as server,
        Client(server.url, space=old.manifest.space) as client,
        pytest.raises(SpaceMismatchError),
    ):
        client.embed(["x"])


def test_an_interrupted_export_leaves_the_served_version_and_the_next_one_works(
    tiny_model, repository, monkeypatch
):
    config = repository / "embed/config.pbtxt"
    config.write_text(edited := config.read_text() + "# tuned by hand\n")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(versions, "activate", interrupt)
        with pytest.raises(KeyboardInterrupt):
            export(tiny_model, out=repository, backend="pytorch")
    assert config.read_text() == edited
    assert export(tiny_model, out=repository, backend="pytorch").folder.name == "3"
    activate(repository, version=1)
    assert config.read_text() == edited
    with serve(repository) as server:
        assert verify(repository, url=server.url).version == 1
        assert "_encoder" not in server.log_file.read_text(errors="replace")


def test_a_folder_that_isotrope_did_not_write_is_never_replaced(tiny_model, tmp_path):
    (tmp_path / "embed/1").mkdir(parents=True)
    with pytest.raises(ExportError, match="not written by Isotrope"):
        export(tiny_model, out=tmp_path, replace=True)


def test_verify_passes_every_backend(backends_repository, backends_server, backend):
    assert verify(backends_repository, url=backends_server.url, model=backend).lowest_cosine > 0.999


def test_verify_catches_other_vectors_and_another_space(repository, server, edit_json):
    probes = repository / "embed/1/probes.json"
    edit_json(probes, vectors=json.loads(probes.read_bytes())["vectors"][::-1])
    with pytest.raises(VerificationError, match=r"below 0\.999"):
        verify(repository, url=server.url)
    edit_json(repository / "embed/1/manifest.json", space="other")
    with pytest.raises(VerificationError, match="holds other"):
        verify(repository, url=server.url)
