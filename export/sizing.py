"""How many instances a model needs, and how many of its longest texts fit in a batch."""

import math
from dataclasses import replace

from isotrope.contract.engine import TOKEN_BUDGETS
from isotrope.encoder.model import Encoder
from isotrope.export.options import MIN_DEFAULT_INSTANCES, ExportError, ExportOptions
from isotrope.export.targets import CONTAINERS_WITH_TOKENIZERS_V1

# The rest is for the CUDA context, CUDA graphs, workspaces and what allocators hold on to.
_USABLE_SHARE = 0.7
_MASK_BYTES = 24  # for each pair of tokens: the masks, and the tensors that they are made from
# A CPU gains nothing from larger batches, and has to warm up with the largest.
_CPU_TOKENS_A_BATCH = 16_384
# The server's CPU time per token of an entity text, from benchmarks/host_path.py.
_HOST_SECONDS_PER_TOKEN = 1.0e-6
_HOST_SECONDS_PER_TOKEN_WITHOUT_TOKENIZERS_V1 = 4.2e-6
_ASSUMED_GPU_UTILIZATION = 0.5  # of `peak_tflops`


def choose_instance_count(encoder: Encoder, options: ExportOptions, fused: bool) -> int:
    """Return `--execution-count`, or else enough instances to keep the padding-free engine busy.

    An instance alternates between host work and GPU work, so one uses the GPU while the others
    prepare their batches.
    """
    if options.execution_count or not fused:
        return options.instance_count
    parameters = encoder.network.transformer.named_parameters()
    flop_per_token = 2 * sum(weight.numel() for name, weight in parameters if "embed" not in name)
    gpu_seconds = flop_per_token / (_ASSUMED_GPU_UTILIZATION * options.hardware.peak_tflops * 1e12)
    host_seconds = _HOST_SECONDS_PER_TOKEN_WITHOUT_TOKENIZERS_V1
    if options.container_tag in CONTAINERS_WITH_TOKENIZERS_V1:
        host_seconds = _HOST_SECONDS_PER_TOKEN
    count = min(1 + math.ceil(host_seconds / gpu_seconds), options.hardware.max_default_instances)
    while count > MIN_DEFAULT_INSTANCES:
        if _count_rows(encoder, replace(options, execution_count=count), "fp32", fused) >= 1:
            break
        count -= 1
    return count


def _count_rows(encoder: Encoder, options: ExportOptions, precision: str, fused: bool) -> int:
    """Return how many of the longest texts, or `fused` passes, fit in one instance's memory."""
    config, length = encoder.network.transformer.config, encoder.max_length
    value_bytes = 2 if precision in ("fp16", "bf16", "fp8") and options.hardware.gpu else 4
    weights = value_bytes * sum(weight.numel() for weight in encoder.network.parameters())
    inner = getattr(config, "intermediate_size", None) or 4 * encoder.width
    # One layer's worth of states, in and around attention and the feed-forward.
    token_bytes = value_bytes * (10 * encoder.width + 3 * inner)
    if fused:
        window = encoder.network.window or 0
        band_mask_bytes = 2 * window * value_bytes if window < length else 0
        row = max(length, TOKEN_BUDGETS["cuda"]) * (token_bytes + band_mask_bytes)
    else:
        row = length * token_bytes + _MASK_BYTES * length**2
    if options.runtime == "onnxruntime":
        # It alone holds whole score matrices, before and after the softmax.
        row += 2 * 4 * config.num_attention_heads * length**2
    memory = _USABLE_SHARE * options.hardware.memory_gib * 2**30 / options.instance_count
    return int((memory - weights) // row)


def batch_limit(
    encoder: Encoder, options: ExportOptions, precision: str, fused: bool = False
) -> int:
    """The rows, one for each window, that the model may be given at once."""
    rows = _count_rows(encoder, options, precision, fused)
    length = encoder.max_length
    # Our own backend cuts a batch by tokens. A native one takes all a request's windows at once.
    needed = 1 if options.backend == "python" else options.max_windows
    if rows < needed:
        raise ExportError(
            f"{options.instance_count} instances of {encoder.name}, each reading {needed} × "
            f"{length} tokens in {precision}, may not fit the {options.hardware.memory_gib} GiB of "
            f"--target {options.target}; lower --max-length, --max-windows or --execution-count"
        )
    if options.backend == "python":
        return options.hardware.max_batch_size
    if not options.hardware.gpu:
        rows = min(rows, _CPU_TOKENS_A_BATCH // length)
    return max(needed, min(rows, options.hardware.max_batch_size))
