"""The gateway as an image of its own, which runs beside Triton."""

import json
import re
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import Any

from isotrope.export.container import HARDENED_SERVICE, PORTS, USER, Container

PORT = 8080
FOLDER = "gateway"

_KEY = "ISOTROPE_API_KEY"
_PACKAGES = ("contract", "client", "client/gateway")
_LOADING_S = 1800  # for Triton's first answer
_ENTRY = '''\
"""The gateway for one model and space: `python main.py TRITON_URL [HOST PORT]`."""

import logging
import signal
import sys

from isotrope.client import AsyncClient
from isotrope.client.gateway.server import running_gateway

logging.basicConfig(level=logging.INFO, format="%(message)s")
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
url, *address = sys.argv[1:]
host, port = address or ("0.0.0.0", {port})
client = AsyncClient(url, {name}, space={space}, connect_timeout_s={loading_s})
with running_gateway(client, host, int(port)) as gateway:
    gateway.wait()
'''
_DOCKERFILE = f"""\
FROM python:3.12-slim
WORKDIR /opt/gateway
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY . .
USER {USER}:{USER}
ENTRYPOINT ["python", "main.py"]
"""


def write_image(folder: Path, container: Container) -> None:
    """It holds a copy of the SDK, so building it needs no Isotrope."""
    for package in _PACKAGES:
        top, _, inner = package.partition("/")
        (folder / "isotrope" / package).mkdir(parents=True)
        for file in files(f"isotrope.{top}").joinpath(inner or ".").iterdir():
            if file.name.endswith(".py"):
                (folder / "isotrope" / package / file.name).write_bytes(file.read_bytes())
    name, space = map(json.dumps, (container.plan.options.name, container.plan.space))
    needed = (
        re.fullmatch(r'([^;]+)(;.*extra == "gateway")?', r)
        for r in metadata.requires("isotrope") or ()
    )
    contents = {
        "isotrope/__init__.py": "",
        "main.py": _ENTRY.format(name=name, space=space, port=PORT, loading_s=_LOADING_S),
        "requirements.txt": "".join(f"{each[1]}\n" for each in needed if each),
        "Dockerfile": _DOCKERFILE,
    }
    for path, content in contents.items():
        (folder / path).write_text(content, encoding="utf-8")


def compose_service(container: Container) -> dict[str, Any]:
    return {
        "image": _image(container),
        "build": {"context": FOLDER},
        "command": [f"{container.name}:{PORTS['grpc']}"],
        "environment": {_KEY: f"${{{_KEY}:?set it to the key that callers must send}}"},
        "ports": [f"127.0.0.1:{PORT}:{PORT}"],
        "depends_on": [container.name],
        **HARDENED_SERVICE,
    }


def sidecar(container: Container) -> dict[str, Any]:
    """The key comes from a Secret that the user makes."""
    secret = {"name": f"{container.name}-gateway", "key": "api-key"}
    return {
        "name": "gateway",
        "image": _image(container),
        "args": [f"127.0.0.1:{PORTS['grpc']}"],
        "env": [{"name": _KEY, "valueFrom": {"secretKeyRef": secret}}],
        "ports": [{"name": "gateway", "containerPort": PORT}],
        "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
        "readinessProbe": {"httpGet": {"path": "/ready", "port": PORT}, "timeoutSeconds": 5},
    }


def _image(container: Container) -> str:
    return f"{container.image}-gateway"
