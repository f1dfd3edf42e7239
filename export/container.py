"""One version of a model as an image on NVIDIA's Triton, and a Compose file that runs it."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from isotrope.contract.engine import CPU_ENGINES, EngineSettings
from isotrope.contract.layout import CONFIG_FILE, DEPLOY_FOLDER, RESPONSE_CACHE_BYTES, WARMUP_FOLDER
from isotrope.contract.tensors import MAX_TEXT_BYTES
from isotrope.encoder.compiled_tokenizer import PACKAGE_DIRECTORY, REQUIREMENT
from isotrope.export.runtime import packaged
from isotrope.export.targets import CONTAINERS, CONTAINERS_WITH_TOKENIZERS_V1
from isotrope.export.triton_config import ENGINE_CACHE, Plan, parameters_of
from isotrope.serving.scheduling import UNDER_BATCH_POLICY

PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
USER = 1000  # NVIDIA's image has this user, triton-server
HARDENED_SERVICE = {
    "read_only": True,
    "tmpfs": ["/tmp"],
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges:true"],
    "restart": "unless-stopped",
    "stop_grace_period": "40s",
}

_LIVENESS_SCRIPT = "/opt/isotrope/liveness.py"
_DEFAULT_CORES = 4


def instance_mib(graph_bytes: int) -> int:
    """An instance holds the weights as it read them, and compiled twice; a small model, thrice."""
    return 1024 + math.ceil(3 * graph_bytes / 2**20)


@dataclass(frozen=True)
class Container:
    plan: Plan
    configs: Sequence[ModelConfig]  # the model's, then its steps'
    graph_bytes: int

    @property
    def name(self) -> str:
        """The model's name as a DNS label. Names that differ stay different."""
        name = self.plan.options.name
        if re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name):
            return name
        digest = hashlib.sha256(name.encode()).hexdigest()[:6]
        return f"m-{re.sub('[^a-z0-9]+', '-', name.lower())[:30].strip('-')}-{digest}"

    @property
    def image(self) -> str:
        repository = self.plan.options.image or f"isotrope-{self.name}"
        return f"{repository}:{self.plan.space}-v{self.plan.version}"

    @property
    def command(self) -> list[str]:
        """With the load API off: whoever can load a model can run any code."""
        command = ["tritonserver", "--model-repository=/models", "--model-control-mode=none"]
        command += ["--disable-auto-complete-config"]
        command += [f"--{service}-port={port}" for service, port in PORTS.items()]
        if self.plan.options.response_cache:
            command.append(f"--cache-config=local,size={RESPONSE_CACHE_BYTES}")
        return [*UNDER_BATCH_POLICY, *command]

    @property
    def stubs(self) -> int:
        """Python processes, with one GPU."""
        return sum(c.instance_group[0].count for c in self.configs if c.backend == "python")

    @property
    def liveness_command(self) -> list[str]:
        return ["python3", _LIVENESS_SCRIPT, str(PORTS["http"]), str(self.stubs)]

    @property
    def shared_memory_mib(self) -> int:
        """Room for the largest batch of the largest texts in every stub. Only use costs."""
        return self.stubs * (self.plan.max_texts * MAX_TEXT_BYTES // 2**20 + 64)

    @property
    def core_count(self) -> int:
        """The CPU request. Beside a GPU: one core for each instance, and one for Triton itself."""
        options = self.plan.options
        if not options.hardware.gpu:
            return _DEFAULT_CORES
        core_count = options.instance_count + 1
        return core_count if options.backend == "python" else max(_DEFAULT_CORES, core_count)

    @property
    def memory_mib(self) -> int:
        """A request, not a limit."""
        return 1024 + self.plan.options.instance_count * instance_mib(self.graph_bytes)

    @property
    def writable_folders(self) -> dict[str, str]:
        cache = {"engine-cache": ENGINE_CACHE} if self.plan.options.tensorrt else {}
        return {"tmp": "/tmp", **cache}

    def requirements(self) -> str:
        """Complete, for `pip install --no-deps`: what these declare beyond it is never imported."""
        options = self.plan.options
        # The stub needs NumPy 1. The tokenizer's file is read by the release that wrote it.
        pins = f"numpy==1.26.4\ntokenizers=={metadata.version('tokenizers')}\n"
        if options.backend == "python":
            engine = EngineSettings.of(parameters_of(self.configs[0])).engine
            libraries = CPU_ENGINES[1:] if engine == "auto" else (engine,)
            for library in (options.runtime,) if options.hardware.gpu else libraries:
                file = f"requirements/{library}-{options.container_tag}.txt"
                pins += packaged("export", file).decode()
        return pins

    def dockerfile(self) -> str:
        front, *steps = self.configs
        version = f"{front.name}/{self.plan.version}"
        deploy = f"{version}/{DEPLOY_FOLDER}"
        copies = {version: version, f"{version}/{CONFIG_FILE}": f"{front.name}/{CONFIG_FILE}"}
        if front.model_warmup:
            copies[f"{front.name}/{WARMUP_FOLDER}"] = f"{front.name}/{WARMUP_FOLDER}"
        copies |= {step.name: step.name for step in steps}
        copy = f"COPY --chown={USER}:{USER}"
        lines = [
            "# From the repository's folder:",
            f"#   docker build -f {deploy}/Dockerfile -t {self.image} .",
            f"FROM nvcr.io/nvidia/tritonserver:{self.plan.options.container_tag}-py3",
            f"COPY {deploy}/requirements.txt /opt/isotrope/requirements.txt",
            "RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-deps \\",
            "    --ignore-installed -r /opt/isotrope/requirements.txt",
        ]
        if self.plan.options.container_tag in CONTAINERS_WITH_TOKENIZERS_V1:
            python = f"python{CONTAINERS[self.plan.options.container_tag]}"
            directory = f"/usr/local/lib/{python}/dist-packages/{PACKAGE_DIRECTORY}"
            lines[-1] += " \\\n    && python3 -m pip install --no-cache-dir --no-deps"
            lines[-1] += f" \\\n    --target {directory} {REQUIREMENT}"
        if self.plan.options.tensorrt:
            lines[-1] += f" \\\n    && install -d -o {USER} -g {USER} {ENGINE_CACHE}"
        lines += [
            f"{copy} {deploy}/liveness.py {_LIVENESS_SCRIPT}",
            *(f"{copy} {source} /models/{target}" for source, target in copies.items()),
            "ENV HOME=/tmp ORT_DISABLE_TELEMETRY=1 PYTHONDONTWRITEBYTECODE=1",
            "ENV OMP_WAIT_POLICY=PASSIVE",  # instances share cores, so idle threads must not spin
            f"USER {USER}:{USER}",
            f"CMD {json.dumps(self.command)}",
        ]
        return "\n".join(lines) + "\n"

    def compose(self) -> dict[str, Any]:
        options = self.plan.options
        dockerfile = f"{options.name}/{self.plan.version}/{DEPLOY_FOLDER}/Dockerfile"
        service: dict[str, Any] = {
            "image": self.image,
            "build": {"context": "../../..", "dockerfile": dockerfile},
            "ports": [f"127.0.0.1:{port}:{port}" for port in PORTS.values()],
            "shm_size": f"{self.shared_memory_mib}m",
            **HARDENED_SERVICE,
            "healthcheck": {"test": ["CMD", *self.liveness_command], "start_period": "10m"},
        }
        project = {"name": f"isotrope-{self.name}", "services": {self.name: service}}
        if options.hardware.gpu:
            gpu = {"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}
            service["deploy"] = {"resources": {"reservations": {"devices": [gpu]}}}
        if options.tensorrt:
            service["volumes"] = [f"engine-cache:{ENGINE_CACHE}"]
            project["volumes"] = {"engine-cache": {}}
        return project
