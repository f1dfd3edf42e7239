"""Each image's package list, alone in a new environment of that image's Python, on real Triton."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from isotrope.client import Client
from isotrope.corpus import read
from isotrope.encoder.compiled_tokenizer import PACKAGE_DIRECTORY, REQUIREMENT
from isotrope.export.targets import CONTAINERS, CONTAINERS_WITH_TOKENIZERS_V1
from isotrope.serving import wheel
from isotrope.workflows.demo import ONTOLOGY
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.verify import verify

pytestmark = pytest.mark.container

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# What 24.10 has inside its native backends. The stand-ins need it as Python packages.
NATIVE_24_10 = {
    "onnxruntime": "onnxruntime==1.19.2\n",
    "pytorch": (Path(__file__).parents[2] / "export/requirements/torch-24.10.txt").read_text(),
}


@pytest.fixture
def use_environment(request, monkeypatch):
    def use(tag, requirements, with_stand_ins):
        version = CONTAINERS[tag]
        digest = hashlib.sha256(requirements.encode()).hexdigest()[:12]
        folder = request.config.cache.mkdir(f"python{version}-{digest}")
        python = folder / "bin/python"
        if not (folder / "complete").exists():
            subprocess.run([f"python{version}", "-m", "venv", folder], check=True)
            install = [python, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
            subprocess.run([*install, *requirements.split()], check=True)
            (folder / "complete").touch()
        tokenizers_v1 = folder / f"lib/python{version}/site-packages" / PACKAGE_DIRECTORY
        if tag in CONTAINERS_WITH_TOKENIZERS_V1 and not tokenizers_v1.exists():
            install = [python, "-m", "pip", "install", "-q", "--no-deps", "--target", tokenizers_v1]
            subprocess.run([*install, REQUIREMENT], check=True)
        stand_ins = folder / f"lib/python{version}/site-packages/stand_ins.pth"
        stand_ins.write_text(str(Path(wheel.__file__).parents[2]) if with_stand_ins else "")
        ask = "import sys, sysconfig; print(sys.base_prefix, sysconfig.get_config_var('LIBDIR'))"
        home, libraries = subprocess.check_output([python, "-c", ask], text=True).split()
        environment = wheel.environment() | {"PYTHONHOME": home}
        environment["PATH"] = os.pathsep.join([str(python.parent), os.defpath])
        environment["LD_LIBRARY_PATH"] += os.pathsep + libraries
        monkeypatch.setattr(wheel, "environment", lambda: environment)
        monkeypatch.setattr(wheel.sysconfig, "get_python_version", lambda: version)

    return use


@pytest.mark.parametrize(
    ("tag", "backend", "target", "precision"),
    [
        ("26.07", "python", "cpu", "auto"),
        ("26.07", "python", "h100", "auto"),
        ("24.10", "python", "cpu", "int8"),
        ("24.10", "python", "v100", "auto"),
        ("24.10", "onnxruntime", "cpu", "int8"),
        ("24.10", "onnxruntime", "v100", "auto"),
        ("24.10", "pytorch", "v100", "auto"),
    ],
)
def test_an_images_packages_serve_the_model(
    use_environment, bake, move_to_cpu, tmp_path, tag, backend, target, precision
):
    options = {"backend": backend, "target": target, "precision": precision, "container": tag}
    if backend == "pytorch":
        options["max_length"] = 16  # a GPU's warm-up batch takes minutes in fp16 on a CPU
    data = read(ONTOLOGY) if precision == "int8" else None
    version = export(MODEL, out=tmp_path / "repo", calibration=data, execution_count=1, **options)
    deploy = version.folder / "deploy"
    models = bake(tmp_path / "repo", deploy / "Dockerfile", tmp_path / "image")
    move_to_cpu(models)
    requirements = (deploy / "requirements.txt").read_text() + NATIVE_24_10.get(backend, "")
    use_environment(tag, requirements, with_stand_ins=backend != "python")
    with serve(models) as server, Client(server.url) as client:
        assert verify(models, url=server.url).version == 1
        assert client.embed(["订单网关"]).shape == (1, 384)
        uses_v1 = "with tokenizers 1.x" in server.log_file.read_text()
        assert uses_v1 == (tag in CONTAINERS_WITH_TOKENIZERS_V1)
        for stub in psutil.Process(server.process.pid).children():
            loaded = " ".join(region.path for region in stub.memory_maps())
            assert f"python{CONTAINERS[tag]}-" in loaded
            assert (
                f"{sys.prefix}/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages/numpy"
                not in loaded
            )


@pytest.mark.parametrize(
    ("kind", "backend"), [(k, b) for k in ("modernbert", "qwen3", "mpnet") for b in NATIVE_24_10]
)
def test_other_architectures_load_in_24_10s_runtimes(
    make_model, use_environment, tmp_path, kind, backend
):
    version = export(make_model(kind), out=tmp_path, backend=backend, container="24.10")
    requirements = (version.folder / "deploy/requirements.txt").read_text()
    use_environment("24.10", requirements + NATIVE_24_10[backend], with_stand_ins=True)
    with serve(tmp_path) as server:
        assert verify(tmp_path, url=server.url).lowest_cosine > 0.9999


@pytest.mark.parametrize(("tag", "target"), [("26.07", "l4"), ("24.10", "v100")])
def test_padding_free_architectures_run_on_each_images_torch(
    make_model, use_environment, move_to_cpu, tmp_path, tag, target
):
    names = ("bert", "modernbert", "qwen3", "gemma3_text")
    for name in names:
        version = export(
            make_model(name), out=tmp_path, name=name, target=target, execution_count=1
        )
    move_to_cpu(tmp_path)
    requirements = (version.folder / "deploy/requirements.txt").read_text()
    use_environment(tag, requirements, with_stand_ins=False)
    with serve(tmp_path) as server:
        for name in names:
            assert verify(tmp_path, url=server.url, model=name).lowest_cosine > 0.9998
