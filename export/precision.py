"""Writing the graph in the fastest of the wanted precisions that passes the gate."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import torch

from isotrope.contract.manifest import INT8_BF16
from isotrope.contract.probes import Probes
from isotrope.encoder.model import Encoder, NotFiniteError
from isotrope.encoder.network import Network
from isotrope.export import gate
from isotrope.export.artifact import Artifact
from isotrope.export.gate import Embed, Floors, Gate, Vectors
from isotrope.export.int8 import Calibration
from isotrope.export.options import ExportError, ExportOptions
from isotrope.export.outliers import with_outliers_apart
from isotrope.export.traceable import in_half
from isotrope.serving.embedder import Blank

log = logging.getLogger(__name__)

_FEWEST_TEXTS_FOR_8_BITS = 64
# Past half, int8 would gain too little.
_SHARES_IN_FLOAT = (0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)


@dataclass(frozen=True)
class Evidence:
    """The user's data that an export is checked on."""

    texts: Sequence[str] = ()  # distinct, in random order
    task: Callable[[Embed], float] | None = None


def write_gated(
    encoder: Encoder, artifact: Artifact, options: ExportOptions, probes: Probes, evidence: Evidence
) -> dict[str, float]:
    """Returns the precisions that the graph may be run in, as the manifest records them."""
    if options.eight_bits and len(evidence.texts) < _FEWEST_TEXTS_FOR_8_BITS:
        raise ExportError(
            f"--precision {options.precision} needs --calibration data with "
            f"{_FEWEST_TEXTS_FOR_8_BITS} or more different texts, not {len(evidence.texts)}"
        )
    if options.precision == "int8":
        return dict.fromkeys(
            _write_int8(encoder, artifact, probes, evidence), gate.EIGHT_BITS.lowest
        )
    checks = Gate(encoder.embed, probes, evidence.texts, evidence.task)
    reduced = {"auto": gate.AUTO, "fp8": gate.EIGHT_BITS}.get(options.precision, gate.FLOAT)
    for precision in options.precisions:
        floors = gate.FP32 if precision == "fp32" else reduced
        shortfall = _write_float(encoder, artifact, precision, checks, floors)
        if shortfall is None:
            # OpenVINO runs one graph in either, so a CPU without bf16 can serve it too.
            either = artifact.runtime == "openvino" and options.precision == "auto"
            return {precision: floors.lowest} | ({"fp32": gate.FP32.lowest} if either else {})
        if precision != options.precisions[-1]:
            log.info("Passing over %s: %s", precision, shortfall)
    if precision == "fp32":
        raise ExportError(f"the exported graph does not reproduce PyTorch: {shortfall}")
    raise ExportError(f"{precision} is refused: {shortfall}; use --precision auto")


def _write_float(
    encoder: Encoder, artifact: Artifact, precision: str, checks: Gate, floors: Floors
) -> str | None:
    network = encoder.network
    chosen_at_load = artifact.runtime == "openvino" and precision == "bf16"
    runs_here = not chosen_at_load or _openvino_has_bf16()
    simulated: Embed | None = None
    if not runs_here:
        simulated = partial(encoder.embed, dtype=torch.bfloat16)
    elif precision == "fp16" and artifact.runtime != "torch":
        # On a CPU the ONNX runtimes compute fp16 in fp32, and would hide an overflow.
        simulated = _in_pytorch(encoder, in_half(network, precision))
    if simulated and (shortfall := _check(checks, simulated, f"PyTorch in {precision}", floors)):
        return shortfall
    log.info("Tracing %s for %s in %s", encoder.name, artifact.runtime, precision)
    half = "fp16" if precision == "fp8" else precision  # for all but fp8's own products
    artifact.write(network if chosen_at_load or precision == "fp32" else in_half(network, half))
    run_in = precision if runs_here else "fp32"
    return _check(checks, artifact.open(run_in), f"The graph in {run_in}", floors)


def _openvino_has_bf16() -> bool:
    from isotrope.serving.openvino_engine import has_bf16  # an export for a GPU needs no OpenVINO

    return has_bf16()


def _write_int8(
    encoder: Encoder, artifact: Artifact, probes: Probes, evidence: Evidence
) -> list[str]:
    """Calibrate on half of the texts, and judge on the other half. Returns how it may be run."""
    seen, unseen = evidence.texts[::2], evidence.texts[1::2]
    log.info("Calibrating int8 on %d texts", len(seen))
    if artifact.runtime == "openvino":  # our backend never serves the graph's vector of a blank
        own = ~Blank.of(probes, encoder.tokenizer).among(
            encoder.tokenizer.with_rules(max_windows=1)(probes.texts)
        )
        probes = Probes(list(compress(probes.texts, own)), probes.vectors[own])
    texts = [*probes.texts, *seen]
    calibration = Calibration(with_outliers_apart(encoder, texts), texts)
    checks = Gate(encoder.embed, probes, unseen, evidence.task)
    layers = calibration.worst_first
    # With room to spare, as under `auto`, until only the last choice is left.
    roomy = replace(gate.EIGHT_BITS, lowest=0.985, mean=0.992)
    counts = sorted({round(share * len(layers)) for share in _SHARES_IN_FLOAT})
    for count in counts:
        floors = gate.EIGHT_BITS if count == counts[-1] else roomy
        network = calibration.network(in_float=layers[:count])
        label = f"int8 with {count} of {len(layers)} layers in float"
        simulated = checks.measure(_in_pytorch(encoder, network), with_task=False)
        if shortfall := simulated.shortfall(floors):
            log.info("Passing over %s: %s", label, shortfall)
            continue
        log.info("Tracing %s for %s in %s", encoder.name, artifact.runtime, label)
        artifact.write(network)
        if shortfall := _check(checks, artifact.open("int8"), "The graph", gate.EIGHT_BITS):
            continue
        if not (artifact.runtime == "openvino" and _openvino_has_bf16()):
            return ["int8"]
        if not _check(checks, artifact.open(INT8_BF16), "With bf16", gate.EIGHT_BITS):
            return [INT8_BF16, "int8"]
        if count == counts[-1]:  # until then, another layer in float costs less than fp32 between
            return ["int8"]
    raise ExportError(f"{label} is refused: {shortfall}; use --precision auto")


def _check(checks: Gate, embed: Embed, label: str, floors: Floors) -> str | None:
    fidelity = checks.measure(embed)
    log.info("%s: %s", label, fidelity)
    return fidelity.shortfall(floors)


def _in_pytorch(encoder: Encoder, network: Network) -> Embed:
    def embed(texts: Sequence[str]) -> Vectors:
        try:
            return replace(encoder, network=network).embed(texts)
        except NotFiniteError:
            return np.full((len(texts), encoder.dimension), np.nan, dtype=np.float32)

    return embed
