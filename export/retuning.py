"""A served version again, with the same graph and other settings."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from isotrope.contract.engine import EngineSettings
from isotrope.contract.layout import CONFIG_FILE, DEPLOY_FOLDER, WARMUP_FOLDER
from isotrope.contract.manifest import MANIFEST_FILE, Manifest, graph_size
from isotrope.export import versions
from isotrope.export.deployment import read_choices, write_deployment
from isotrope.export.options import ExportError, ExportOptions
from isotrope.export.runtime import write_runtime
from isotrope.export.triton_config import Plan, parameters_of

_WRITTEN_ANEW = ("runtime", "model.py", CONFIG_FILE, DEPLOY_FOLDER)


@dataclass(frozen=True)
class Tuning:
    instances: int
    queue_delay_us: int
    engine: str
    token_budget: int | None  # None: by the hardware


class ActiveVersion:
    """Its config keeps any edits that were made by hand."""

    def __init__(self, model: Path, scratch: Path) -> None:
        self._model, self._scratch = model, scratch
        file = model / CONFIG_FILE
        if not file.is_file():
            raise ExportError(f"{model} is not a model; `isotrope export` writes one")
        try:
            self._config = text_format.Parse(file.read_text("utf-8-sig"), ModelConfig())
        except text_format.ParseError as error:
            raise ExportError(f"{file}: {error}") from None
        self.version = max(self._config.version_policy.specific.versions, default=0)
        self._folder = model / str(self.version)
        if not (self._folder / MANIFEST_FILE).is_file():
            raise ExportError(f"{file} does not name a version that Isotrope exported")
        self.manifest = Manifest.read(self._folder)
        if self.manifest.backend != "python":
            raise ExportError(
                f"{model} uses the {self.manifest.backend} backend, for which the embedded Triton "
                "has only a stand-in; tune a model with the python backend"
            )
        if len(self._config.instance_group) != 1:
            raise ExportError(f"{file} must have one instance_group to be tuned")
        self.graph_bytes = graph_size(self._folder)
        self._files = scratch / "files"  # on the scratch's file system, so that copies are links
        shutil.copytree(self._folder, self._files, ignore=shutil.ignore_patterns(*_WRITTEN_ANEW))

    @property
    def on_gpu(self) -> bool:
        (group,) = self._config.instance_group
        return bool(group.kind == group.KIND_GPU)

    @property
    def tuning(self) -> Tuning:
        settings = EngineSettings.of(parameters_of(self._config))
        return Tuning(
            self._config.instance_group[0].count,
            self._config.dynamic_batching.max_queue_delay_microseconds,
            settings.engine,
            settings.token_budget,
        )

    def write_trial(self, model: Path, tuning: Tuning) -> None:
        """With no cache, which would answer the texts that come round again."""
        config = self._tuned_config(model.name, self.version, tuning)
        config.ClearField("response_cache")
        self._write(model, self.version, config)

    def install(self, tuning: Tuning) -> int:
        """As a new version in the repository, and the active one. Returns its number."""
        name, manifest = self._model.name, self.manifest
        version = versions.next_version(self._model, manifest.space, replace=False)
        config, built = self._tuned_config(name, version, tuning), self._scratch / "repository"
        folder = self._write(built / name, version, config)
        options = ExportOptions(
            name=name,
            target=manifest.target,
            execution_count=tuning.instances,
            response_cache=config.response_cache.enable,
            **read_choices(self._folder / DEPLOY_FOLDER),
        )
        plan = Plan(
            *(options, version, manifest.space, manifest.dimension),
            max_length=manifest.text_rules["max_length"],
            precision=next(iter(manifest.precisions)),
            max_rows=config.max_batch_size,
        )
        write_deployment(folder / DEPLOY_FOLDER, plan, [config], self.graph_bytes)
        versions.install(built, self._model, version)
        return version

    def _tuned_config(self, name: str, version: int, tuning: Tuning) -> ModelConfig:
        config = ModelConfig()
        config.CopyFrom(self._config)
        config.name = name
        config.version_policy.specific.versions[:] = [version]
        config.instance_group[0].count = tuning.instances
        config.dynamic_batching.max_queue_delay_microseconds = tuning.queue_delay_us
        for key in EngineSettings.keys().values():
            config.parameters.pop(key, None)
        stated = EngineSettings(tuning.engine, tuning.token_budget).parameters()
        for key, value in (stated | {"EXECUTION_COUNT": str(tuning.instances)}).items():
            config.parameters[key].string_value = value
        return config

    def _write(self, model: Path, version: int, config: ModelConfig) -> Path:
        folder = model / str(version)
        shutil.copytree(self._files, folder, copy_function=os.link)
        write_runtime(folder, "backend", "EmbeddingModel")
        if config.model_warmup:
            shutil.copytree(self._model / WARMUP_FOLDER, model / WARMUP_FOLDER)
        for place in (model, folder):
            (place / CONFIG_FILE).write_text(text_format.MessageToString(config), encoding="utf-8")
        return folder
