"""Encoder, pooling and normalisation as one TorchScript module, for any device."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from isotrope.contract.manifest import TORCHSCRIPT_FILE
from isotrope.export.options import ExportError
from isotrope.export.traceable import Traceable, quiet_tracer


def write_torchscript(traceable: Traceable, folder: Path) -> None:
    with quiet_tracer(), torch.no_grad():
        try:
            traced = torch.jit.trace(traceable.module.eval(), traceable.inputs, check_trace=False)
        except (IndexError, RuntimeError, TypeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ExportError(
                f"this architecture cannot be traced to TorchScript: {reason}"
            ) from error
        # One flat graph, with the weights as constants, which loading moves to the device.
        frozen = torch.jit.freeze(traced, optimize_numerics=False)
        _follow_the_inputs_device(frozen.graph)
        saved = io.BytesIO()
        torch.jit.save(frozen, saved)
    _copy_without_stack_traces(saved, folder / TORCHSCRIPT_FILE)


def _follow_the_inputs_device(graph: Any) -> None:
    """Tracing records each `device=x.device` as the device that it happened to run on."""
    device = graph.create("prim::device", [list(graph.inputs())[1]])
    device.output().setType(torch._C.DeviceObjType.get())
    graph.prependNode(device)
    for constant in graph.findAllNodes("prim::Constant"):
        if constant.output().type().kind() == "DeviceObjType":
            constant.output().replaceAllUsesWith(device.output())
            constant.destroy()


def _copy_without_stack_traces(saved: io.BytesIO, path: Path) -> None:
    """They hold the exporting machine's paths, and the loader does without them."""
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                copy.writestr(name, source.read(name))
