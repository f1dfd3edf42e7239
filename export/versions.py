"""Adding a version to a repository, and choosing the one that is served."""

import shutil
import tempfile
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from isotrope.contract.layout import CONFIG_FILE, WARMUP_FOLDER, version_folders
from isotrope.contract.manifest import MANIFEST_FILE, Manifest
from isotrope.export.options import ExportError


def next_version(model: Path, space: str, replace: bool) -> int:
    """The number that an export to this model's folder gets, if it may go ahead."""
    nearest = next(path for path in model.absolute().parents if path.exists())
    if not nearest.is_dir():
        raise ExportError(f"{nearest} is a file, so it cannot hold a repository")
    if _other_spaces(model, space) and not replace:
        raise ExportError(
            f"{model} holds another vector space, and stored vectors would no longer match; "
            "choose a new --name, or pass --replace"
        )
    return max(version_folders(model), default=0) + 1


def install(built: Path, model: Path, version: int) -> None:
    """Move a version from the repository `built` to `model`'s, and activate it.

    Every part appears by a rename, and nothing refers to a part before it is there.
    """
    repository = model.parent
    outdated = _other_spaces(model, Manifest.read(built / model.name / str(version)).space)
    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".isotrope-", dir=repository) as scratch:
        staged = Path(shutil.move(built, Path(scratch, "new")))  # to the same file system
        for step in sorted(staged.iterdir()):
            if step.name != model.name:
                step.rename(repository / step.name)
        own = staged / model.name
        if not any(model.glob("*")):
            own.rename(model)
            return
        (own / str(version)).rename(model / str(version))
        if (own / WARMUP_FOLDER).exists() and not (model / WARMUP_FOLDER).exists():
            (own / WARMUP_FOLDER).rename(model / WARMUP_FOLDER)
    activate(model, version)
    for old in outdated:
        for folder in version_folders(model)[old]:
            shutil.rmtree(folder)


def activate(model: Path, version: int) -> None:
    """Make `version` the served one. The outgoing version keeps any edits made to its config."""
    incoming = model / str(version) / CONFIG_FILE
    if not incoming.is_file():
        known = ", ".join(map(str, sorted(version_folders(model)))) or "none"
        raise ExportError(f"{model} has no version {version}; it has {known}")
    current = model / CONFIG_FILE
    try:
        config = text_format.Parse(current.read_bytes(), ModelConfig(), allow_unknown_field=True)
    except (FileNotFoundError, text_format.ParseError):
        config = ModelConfig()  # a broken config is a reason to roll back
    for outgoing in config.version_policy.specific.versions:
        if (model / str(outgoing)).is_dir():
            _copy_atomically(current, model / str(outgoing) / CONFIG_FILE)
    _copy_atomically(incoming, current)


def _copy_atomically(source: Path, target: Path) -> None:
    if not target.exists() or target.read_bytes() != source.read_bytes():
        Path(shutil.copyfile(source, target.with_suffix(".new"))).replace(target)


def _other_spaces(model: Path, space: str) -> list[int]:
    """The versions that belong to a space other than this one."""
    entries = list(model.iterdir()) if model.exists() else []
    versions = [entry for entry in entries if entry.name.isdecimal()]
    if entries and not (versions and all((v / MANIFEST_FILE).is_file() for v in versions)):
        raise ExportError(f"{model} exists and was not written by Isotrope; choose another --name")
    return [int(version.name) for version in versions if Manifest.read(version).space != space]
