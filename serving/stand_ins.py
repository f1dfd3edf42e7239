"""Python backends that load and run `onnxruntime` and `pytorch` configs on the embedded Triton.

The scheduler and the runtime are the real ones. The load checks, the joining of requests and the
splitting of results follow the native backends' source. Each imports only its own runtime.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrope.serving.load_checks import check_onnx, check_torchscript
from isotrope.serving.requests import Instance, answer, array


class _StandIn:
    _run: Callable[[Sequence[NDArray[Any]]], NDArray[np.float32]]

    def initialize(self, args: dict[str, str]) -> None:
        own = Instance(args)
        arguments = self._load(own)
        stated = {tensor["name"]: tensor for tensor in own.config["input"]}
        # By name if every input is an argument; otherwise in the config's order.
        self._inputs = [
            stated[name] for name in (arguments if {*arguments} == {*stated} else stated)
        ]
        self._output = own.config["output"][0]["name"]

    def _load(self, own: Instance) -> list[str]:
        """Check the graph, set `_run`, and return the names of its arguments."""
        raise NotImplementedError

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        joined = []
        for stated in self._inputs:
            parts = [array(request, stated["name"]) for request in requests]
            joined.append(np.concatenate(parts, axis=None if stated["allow_ragged_batch"] else 0))
        results = np.split(self._run(joined), np.cumsum([len(part) for part in parts])[:-1])
        return [answer(r, {self._output: own}) for r, own in zip(requests, results, strict=True)]


class OnnxStandIn(_StandIn):
    def _load(self, own: Instance) -> list[str]:
        from isotrope.serving.onnx_engine import OnnxEngine

        engine = OnnxEngine(own.folder / own.config["default_model_filename"], own.threads)
        inputs = engine.session.get_inputs()
        check_onnx(own.config, inputs, engine.session.get_outputs())
        self._run = engine.run
        return [tensor.name for tensor in inputs]


class TorchStandIn(_StandIn):
    def _load(self, own: Instance) -> list[str]:
        from isotrope.serving.torch_engine import TorchEngine

        engine = TorchEngine(own.folder / own.config["default_model_filename"], own.device)
        schema = engine.module.forward.schema
        check_torchscript(own.config, schema)
        self._run = engine.run
        return [argument.name for argument in schema.arguments[1:]]
