"""From an encoder to a new version in a Triton repository."""

import shutil
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from isotrope.contract.layout import CONFIG_FILE, DEPLOY_FOLDER
from isotrope.contract.manifest import TOKENIZER_FILE, Manifest, graph_size
from isotrope.contract.traits import Traits
from isotrope.encoder.model import Encoder
from isotrope.export import gate, versions
from isotrope.export.artifact import Artifact
from isotrope.export.centring import centred_keys
from isotrope.export.deployment import write_deployment
from isotrope.export.options import ExportError, ExportOptions
from isotrope.export.precision import Evidence, write_gated
from isotrope.export.probes import make_probes, space_of
from isotrope.export.runtime import write_runtime
from isotrope.export.sizing import batch_limit, choose_instance_count
from isotrope.export.triton_config import Plan, model_configs, write_config


@dataclass(frozen=True)
class Exported:
    folder: Path  # of the new version
    manifest: Manifest


def export_encoder(
    encoder: Encoder,
    repository: Path,
    options: ExportOptions,
    evidence: Evidence,
    traits: Traits,
) -> Exported:
    """Build and check the version aside, then move it into place. `encoder` is on the CPU."""
    encoder = _as_served(encoder, options)
    model, space = repository / options.name, space_of(encoder)
    version = versions.next_version(model, space, options.replace)
    # Triton takes every folder of a repository for a model, hidden ones too, so the long work
    # is done elsewhere.
    with tempfile.TemporaryDirectory(prefix="isotrope-") as scratch:
        artifact = Artifact(encoder, options, Path(scratch, "graph"))
        instance_count = choose_instance_count(encoder, options, artifact.fused)
        options = replace(options, execution_count=instance_count)
        batch_limit(encoder, options, options.precisions[0], artifact.fused)  # fails before tracing
        probes = make_probes(encoder)
        with centred_keys(encoder, probes.texts):
            precisions = write_gated(encoder, artifact, options, probes, evidence)
        precision = next(iter(precisions))
        manifest = Manifest(
            space=space,
            dimension=encoder.dimension,
            backend=options.backend,
            target=options.target,
            packs=artifact.packs,
            text_rules=asdict(encoder.tokenizer.rules),
            cosine_floor=(gate.EIGHT_BITS if options.eight_bits else gate.FLOAT).lowest,
            precisions=precisions,
        )
        rows = batch_limit(encoder, options, precision, artifact.fused)
        plan = Plan(
            options, version, space, encoder.dimension, encoder.max_length, precision, rows, traits
        )
        built = Path(scratch, "repository")
        _assemble(built, plan, manifest, artifact.folder, encoder.tokenizer.tokenizer_json)
        probes.write(built / options.name / str(version))
        versions.next_version(model, space, options.replace)  # another export may have come first
        versions.install(built, model, version)
    return Exported(model / str(version), manifest)


def _as_served(encoder: Encoder, options: ExportOptions) -> Encoder:
    max_length = options.max_length or encoder.max_length
    if max_length > encoder.max_length:
        raise ExportError(
            f"--max-length {max_length} exceeds the {encoder.max_length} tokens that "
            f"{encoder.name} reads; for longer texts use --max-windows"
        )
    tokenizer = encoder.tokenizer.with_rules(max_length=max_length, max_windows=options.max_windows)
    return replace(encoder, tokenizer=tokenizer)


def _assemble(
    built: Path, plan: Plan, manifest: Manifest, graph: Path, tokenizer_json: str
) -> None:
    configs = model_configs(plan)
    folders = [built / config.name / str(plan.version) for config in configs]
    for config, folder in zip(configs, folders, strict=True):
        write_config(config, plan, folder.parent)
        folder.mkdir()
    front, *steps = folders
    reads_text, runs_graph = steps[:2] or (front, front)
    if steps:
        write_runtime(reads_text, "steps", "TokenizerStep")
    else:
        write_runtime(front, "backend", "EmbeddingModel")
    for merge in steps[2:]:
        write_runtime(merge, "steps", "MergeStep")
    for folder in {front, reads_text}:
        manifest.write(folder)
    (reads_text / TOKENIZER_FILE).write_text(tokenizer_json, encoding="utf-8")
    graph_bytes = graph_size(graph)
    for part in graph.iterdir():
        part.rename(runs_graph / part.name)
    shutil.copyfile(front.parent / CONFIG_FILE, front / CONFIG_FILE)
    write_deployment(front / DEPLOY_FOLDER, plan, configs, graph_bytes)
