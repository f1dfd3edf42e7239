"""What Triton's native ONNX Runtime and PyTorch backends demand of a config and its graph."""

from collections.abc import Mapping, Sequence
from typing import Any

Config = Mapping[str, Any]  # a model's config, as JSON

_ONNX_TYPES = {
    "TYPE_FP16": "tensor(float16)",
    "TYPE_FP32": "tensor(float)",
    "TYPE_INT32": "tensor(int32)",
    "TYPE_INT64": "tensor(int64)",
}
_TENSORRT_KEYS = {
    "max_workspace_size_bytes",
    "precision_mode",
    "trt_engine_cache_enable",
    "trt_engine_cache_path",
    "trt_layer_norm_fp32_fallback",
    "trt_profile_max_shapes",
    "trt_profile_min_shapes",
    "trt_profile_opt_shapes",
    "trt_timing_cache_enable",
    "trt_timing_cache_path",
}


class LoadError(ValueError):
    """The native backend would refuse this model."""


def check_onnx(config: Config, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """`inputs` and `outputs` are as an ONNX Runtime session describes them."""
    _check_input_count(config, len(inputs))
    for kind, provided in (("input", inputs), ("output", outputs)):
        by_name = {tensor.name: tensor for tensor in provided}
        for stated in config[kind]:
            name = stated["name"]
            if name not in by_name:
                raise LoadError(f"the graph has no {kind} '{name}'")
            if stated.get("optional"):
                raise LoadError(f"the optional input '{name}' cannot be batched")
            if _ONNX_TYPES.get(stated["data_type"]) != by_name[name].type:
                raise LoadError(f"'{name}' is {by_name[name].type}, not {stated['data_type']}")
            shape = [size if isinstance(size, int) else -1 for size in by_name[name].shape]
            ragged = stated.get("allow_ragged_batch", False)
            expected = [-1] if ragged else [-1, *map(int, stated["dims"])]
            if kind == "input" and len(shape) == len(expected):  # a free axis takes any size
                shape = [
                    want if size == -1 else size for size, want in zip(shape, expected, strict=True)
                ]
            if shape != expected:
                raise LoadError(f"'{name}' has the shape {shape}, not {expected}")
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    for accelerator in accelerators.get("gpu_execution_accelerator", []):
        if accelerator["name"] not in ("cuda", "tensorrt"):
            raise LoadError(f"unknown accelerator '{accelerator['name']}'")
        if accelerator["name"] == "tensorrt" and (
            unknown := accelerator["parameters"].keys() - _TENSORRT_KEYS
        ):
            raise LoadError(f"unknown TensorRT parameter '{min(unknown)}'")


def check_torchscript(config: Config, schema: Any) -> None:
    """`schema` is that of the module's `forward`."""
    arguments = schema.arguments[1:]  # after self
    _check_input_count(config, len(arguments))
    for value in (*arguments, *schema.returns):
        if str(value.type) != "Tensor":
            raise LoadError(f"forward must take and return tensors, not {value.type}")
    if len(config["output"]) != 1:
        raise LoadError(f"the config expects {len(config['output'])} outputs; forward gives 1")


def _check_input_count(config: Config, provided: int) -> None:
    expected = len(config["input"]) + len(config.get("batch_input", []))
    if provided != expected:
        raise LoadError(f"the config expects {expected} inputs; the graph takes {provided}")
