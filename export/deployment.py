"""The files that put one version into a container, on one host or in a cluster."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from tritonclient.grpc.model_config_pb2 import ModelConfig

from isotrope.export import cluster, gateway
from isotrope.export.container import Container
from isotrope.export.runtime import packaged
from isotrope.export.targets import CONTAINERS
from isotrope.export.triton_config import Plan


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True  # people edit these files, and expect a change to stay in its place


def write_deployment(
    folder: Path, plan: Plan, configs: Sequence[ModelConfig], graph_bytes: int
) -> None:
    container = Container(plan, configs, graph_bytes)
    files = {
        "Dockerfile": container.dockerfile(),
        "requirements.txt": container.requirements(),
        "liveness.py": packaged("serving", "liveness.py").decode(),
    }
    compose = container.compose()
    if plan.options.gateway:
        compose["services"][f"{container.name}-gateway"] = gateway.compose_service(container)
    for name, documents in (
        ("compose.yaml", [compose]),
        ("kubernetes.yaml", cluster.kubernetes(container)),
        ("kserve.yaml", cluster.kserve(container)),
    ):
        files[name] = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False)
    folder.mkdir()
    if plan.options.gateway:
        gateway.write_image(folder / gateway.FOLDER, container)
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")


def read_choices(folder: Path) -> dict[str, Any]:
    """The fields of `ExportOptions` that only a version's deployment files hold."""
    dockerfile = folder / "Dockerfile"
    text = dockerfile.read_text(encoding="utf-8") if dockerfile.exists() else ""
    found = {
        "container": re.search(rf"tritonserver:({'|'.join(CONTAINERS)})-py3", text),
        "image": re.search(r"docker build .* -t (\S+):", text),
    }
    stated = {name: match[1] for name, match in found.items() if match}
    return stated | {"gateway": (folder / gateway.FOLDER).exists()}
