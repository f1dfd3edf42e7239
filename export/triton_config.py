"""Each model's `config.pbtxt` and warm-up files, built through Triton's own protobuf schema."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema
from tritonclient.utils import serialize_byte_tensor

from isotrope.contract import tensors
from isotrope.contract.layout import CONFIG_FILE, WARMUP_FOLDER, step_name
from isotrope.contract.manifest import ONNX_FILE, TORCHSCRIPT_FILE
from isotrope.contract.traits import Traits
from isotrope.export.options import ExportOptions

ENGINE_CACHE = "/var/cache/tensorrt"

_QUEUED_REQUESTS = 1024  # for each priority
_BULK_PATIENCE = 6  # times the interactive timeout
_WARMUP_TEXT = "订单网关 order gateway: takes each order and hands it to the payment service"

Fields = dict[str, Any]


def _tensor(name: str, kind: str, *dims: int) -> Fields:
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": dims}


_TEXT_INPUTS = [
    _tensor(tensors.TEXT, "STRING", 1),
    _tensor(tensors.PROMPT, "STRING", 1) | {"optional": True},
]
_TEXT_DETAILS = [
    _tensor(tensors.TOKENS, "INT32", 1),
    _tensor(tensors.TRUNCATED, "BOOL", 1),
    _tensor(tensors.SPACE, "STRING", 1),
]
_TOKEN_IDS = _tensor(tensors.TOKEN_IDS, "INT32", -1)
_ROW_DETAILS = [_tensor(tensors.LENGTHS, "INT32", 1), _tensor(tensors.SKIPS, "INT32", 1)]


@dataclass(frozen=True)
class Plan:
    """One version of a model, as Triton is to run it."""

    options: ExportOptions
    version: int
    space: str
    dimension: int
    max_length: int
    precision: str
    max_rows: int  # in one batch of the graph
    traits: Traits = field(default_factory=Traits)

    @property
    def max_texts(self) -> int:
        native = self.options.backend != "python"
        return self.max_rows // self.options.max_windows if native else self.max_rows

    def step(self, role: str) -> str:
        return step_name(self.options.name, self.version, role)


def model_configs(plan: Plan) -> list[schema.ModelConfig]:
    """The model that applications call, then any steps of its ensemble."""
    options = plan.options
    front: Fields = {
        "name": options.name,
        "max_batch_size": plan.max_texts,
        "input": _TEXT_INPUTS,
        "output": [_tensor(tensors.EMBEDDING, "FP32", plan.dimension), *_TEXT_DETAILS],
        "response_cache": {"enable": True} if options.response_cache else None,
    }
    if options.backend == "python":
        models: list[Fields] = [
            front | _compute(options) | {"backend": "python", "model_warmup": _text_warmup(32)}
        ]
    else:
        steps = [_tokenizer(plan), _encoder(plan)]
        if options.max_windows > 1:
            steps.append(_merge(plan))
        models = [front | _ensemble(plan, steps), *steps]
    traits = {key: {"string_value": value} for key, value in plan.traits.parameters().items()}
    models[0]["parameters"] = models[0].get("parameters", {}) | traits
    pinned = {"specific": {"versions": [plan.version]}}
    return [schema.ModelConfig(**fields, version_policy=pinned) for fields in models]


def parameters_of(config: schema.ModelConfig) -> dict[str, str]:
    return {key: value.string_value for key, value in config.parameters.items()}


def write_config(config: schema.ModelConfig, plan: Plan, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(text_format.MessageToString(config), encoding="utf-8")
    contents = {
        "text": serialize_byte_tensor(np.array([_WARMUP_TEXT.encode()], dtype=object)).item(),
        "shortest": (1).to_bytes(4, "little"),
        "longest": plan.max_length.to_bytes(4, "little"),
    }
    for warmup in config.model_warmup:
        for name in filter(None, (given.input_data_file for given in warmup.inputs.values())):
            (folder / WARMUP_FOLDER).mkdir(exist_ok=True)
            (folder / WARMUP_FOLDER / name).write_bytes(contents[name])


def _batching(options: ExportOptions, delay_us: int) -> Fields:
    def queue(timeout_s: int) -> Fields:
        return {
            "max_queue_size": _QUEUED_REQUESTS,
            "default_timeout_microseconds": timeout_s * 10**6,
            "allow_timeout_override": True,  # only to a shorter one
        }

    timeout_s = options.hardware.queue_timeout_s
    return {
        "max_queue_delay_microseconds": delay_us,
        "priority_levels": len(tensors.PRIORITIES),
        "default_priority_level": tensors.PRIORITIES["interactive"],
        "default_queue_policy": queue(timeout_s),
        "priority_queue_policy": {tensors.PRIORITIES["bulk"]: queue(_BULK_PATIENCE * timeout_s)},
    }


def _compute(options: ExportOptions, **parameters: str) -> Fields:
    """For the model that runs the graph."""
    # Triton ignores EXECUTION_COUNT. It is recorded for the people and tools that look for it.
    parameters["EXECUTION_COUNT"] = str(options.instance_count)
    kind = "KIND_GPU" if options.hardware.gpu else "KIND_CPU"
    return {
        "instance_group": [{"kind": kind, "count": options.instance_count}],
        "dynamic_batching": _batching(options, options.hardware.queue_delay_us),
        "parameters": {key: {"string_value": value} for key, value in parameters.items()},
    }


def _text_warmup(*sizes: int) -> list[Fields]:
    inputs = {tensors.TEXT: {"data_type": "TYPE_STRING", "dims": [1], "input_data_file": "text"}}
    return [{"name": f"batch_of_{n}", "batch_size": n, "inputs": inputs} for n in (1, *sizes)]


def _tokenizer(plan: Plan) -> Fields:
    return {
        "name": plan.step("tokenizer"),
        "backend": "python",
        "max_batch_size": plan.max_texts,
        "input": _TEXT_INPUTS,
        "output": [_TOKEN_IDS, *_ROW_DETAILS, _tensor(tensors.WINDOWS, "INT32", 1), *_TEXT_DETAILS],
        "instance_group": [{"kind": "KIND_CPU", "count": max(2, plan.options.instance_count)}],
        "dynamic_batching": _batching(plan.options, delay_us=0),
        "model_warmup": _text_warmup(),
    }


def _encoder(plan: Plan) -> Fields:
    options = plan.options

    def warmup(name: str, rows: int, length: int) -> Fields:
        zeros = {"data_type": "TYPE_INT32", "zero_data": True}
        inputs = {
            tensors.TOKEN_IDS: zeros | {"dims": [length]},
            tensors.LENGTHS: {"data_type": "TYPE_INT32", "dims": [1], "input_data_file": name},
            tensors.SKIPS: zeros | {"dims": [1]},
        }
        return {"name": name, "batch_size": rows, "inputs": inputs}

    fields: Fields = {
        "name": plan.step("encoder"),
        "backend": options.backend,
        "max_batch_size": plan.max_rows,
        "input": [_TOKEN_IDS | {"allow_ragged_batch": True}, *_ROW_DETAILS],
        "output": [_tensor(tensors.VECTORS, "FP32", plan.dimension)],
        # The largest batch shows at load that it fits, and sizes the allocator's arena once.
        "model_warmup": [
            warmup("longest", plan.max_rows, plan.max_length),
            warmup("shortest", 1, 1),
        ],
    }
    if options.backend == "pytorch":
        # The optimising executor would compile again for every new shape.
        compute = _compute(options, INFERENCE_MODE="true", DISABLE_OPTIMIZED_EXECUTION="true")
        return fields | compute | {"default_model_filename": TORCHSCRIPT_FILE}
    if options.tensorrt:
        parameters = {
            "precision_mode": plan.precision.upper(),
            "trt_engine_cache_enable": "true",
            # An engine holds its weights, and every export's graph has the same names.
            "trt_engine_cache_path": f"{ENGINE_CACHE}/{plan.space}-{plan.version}",
            "trt_layer_norm_fp32_fallback": "true",
        }
        accelerators = {
            "gpu_execution_accelerator": [{"name": "tensorrt", "parameters": parameters}]
        }
        fields["optimization"] = {"execution_accelerators": accelerators}
    return fields | _compute(options) | {"default_model_filename": ONNX_FILE}


def _merge(plan: Plan) -> Fields:
    """Not batched, since its inputs have different numbers of rows."""
    return {
        "name": plan.step("merge"),
        "backend": "python",
        "input": [
            _tensor(tensors.VECTORS, "FP32", -1, plan.dimension),
            _tensor(tensors.WINDOWS, "INT32", -1, 1),
        ],
        "output": [_tensor(tensors.EMBEDDING, "FP32", -1, plan.dimension)],
        "instance_group": [{"kind": "KIND_CPU", "count": 1}],
    }


def _ensemble(plan: Plan, steps: list[Fields]) -> Fields:
    """Tensors keep their names from step to step, and the last step's output is the embedding."""
    wanted = {tensor["name"] for step in steps for tensor in (*step["input"], *_TEXT_DETAILS)}
    wiring = [
        {
            "model_name": step["name"],
            "model_version": plan.version,
            "input_map": {tensor["name"]: tensor["name"] for tensor in step["input"]},
            "output_map": {t["name"]: t["name"] for t in step["output"] if t["name"] in wanted},
        }
        for step in steps
    ]
    wiring[-1]["output_map"] = {steps[-1]["output"][0]["name"]: tensors.EMBEDDING}
    return {"platform": "ensemble", "ensemble_scheduling": {"step": wiring}}
