import queue
import time

import numpy as np
import pytest
import torch
import transformers
import tritonclient.grpc as triton

from isotrope.client import Client
from isotrope.encoder.model import Encoder
from isotrope.export.options import ExportError, ExportOptions
from isotrope.export.sizing import batch_limit, choose_instance_count
from isotrope.export.targets import TARGETS
from isotrope.export.triton_config import Plan, model_configs
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_has_a_bounded_queue_priorities_and_warm_up(backend, target):
    options = ExportOptions(backend=backend, target=target, execution_count=3)
    front, *steps = model_configs(Plan(options, 7, "space", 384, 256, "fp32", 64))
    graph = steps[1] if steps else front
    (group,) = graph.instance_group
    assert (group.count, graph.parameters["EXECUTION_COUNT"].string_value) == (3, "3")
    assert group.Kind.Name(group.kind) == ("KIND_CPU" if target == "cpu" else "KIND_GPU")
    for model in steps or [front]:
        batching = model.dynamic_batching
        assert (batching.priority_levels, batching.default_priority_level) == (2, 1)
        for policy in (batching.default_queue_policy, batching.priority_queue_policy[2]):
            assert policy.max_queue_size > 0
            assert policy.default_timeout_microseconds > 0
        assert model.model_warmup
    assert [step.model_version for step in front.ensemble_scheduling.step] == [7] * len(steps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "--name"),
        ({"name": 'a"b'}, "--name"),
        ({"name": "embed_v1_encoder"}, "steps of ensembles"),
        ({"image": "a\nRUN x"}, "--image"),
        ({"image": "team/embed:latest"}, "without a tag"),
        ({"execution_count": 0}, "--execution-count 0"),
        ({"target": "tpu"}, "--target tpu"),
        *(({"target": t, "precision": "bf16"}, "use fp16") for t in ("t4", "v100", "2080ti")),
        ({"backend": "onnxruntime", "precision": "bf16"}, "lacks kernels"),
        ({"target": "l4", "precision": "int8"}, "needs --target cpu"),
        ({"target": "v100", "container": "26.07"}, "24.10 is the last"),
        ({"target": "l4", "tensorrt": True}, "needs --backend onnxruntime"),
        ({"target": "v100", "backend": "onnxruntime", "tensorrt": True}, "no V100 support"),
    ],
)
def test_options_that_cannot_work_are_named(options, message):
    with pytest.raises(ExportError, match=message):
        ExportOptions(**options)


def test_by_default_no_bounded_queue_has_a_lone_instance(backend):
    configs = model_configs(Plan(ExportOptions(backend=backend), 1, "space", 384, 256, "fp32", 64))
    assert min(c.instance_group[0].count for c in configs if c.HasField("dynamic_batching")) >= 2


def test_native_batches_are_sized_for_the_longest_texts(tiny_model):
    short = Encoder.load(tiny_model, torch.device("cpu"))
    long = Encoder(**vars(short) | {"tokenizer": short.tokenizer.with_rules(max_length=4096)})

    def limit(target, count):
        options = ExportOptions(backend="onnxruntime", target=target, execution_count=count)
        return batch_limit(long, options, "fp16")

    scores = 2 * 4096**2 * 4  # heads, tokens squared, bytes
    assert 1 <= limit("t4", 4) < limit("t4", 1) < limit("h100", 1) < 79 * 2**30 / scores
    with pytest.raises(ExportError, match="lower --max-length"):
        limit("2080ti", 64)


@pytest.fixture(scope="module")
def with_options(tiny_model, move_to_cpu, tmp_path_factory):
    repository = tmp_path_factory.mktemp("options")
    common = {"out": repository, "max_windows": 4, "response_cache": True, "execution_count": 1}
    export(tiny_model, name="python", **common)
    export(tiny_model, name="pytorch", backend="pytorch", **common)
    export(
        tiny_model, name="onnxruntime", backend="onnxruntime", target="t4", tensorrt=True, **common
    )
    move_to_cpu(repository)
    with serve(repository) as server:
        yield server.url


def test_windows_let_the_end_of_a_long_text_count(with_options, backend, tiny_model, reference):
    start, end = "a " * 70, "z " * 70  # 94 tokens fit a window, so 140 need two
    texts = ["short", start + end, start + "z " * 24 + "b " * 46, "c " * 999]
    with Client(with_options, backend) as client:
        result = client.embed_with_details(texts * 30)
    windows = reference(tiny_model, [start + "z " * 24, "a " * 24 + end]).sum(axis=0)
    assert result.vectors[1] @ windows / np.linalg.norm(windows) >= 0.999
    assert result.vectors[1] @ result.vectors[2] < 0.999
    assert result.vectors[-4] @ reference(tiny_model, "short") >= 0.999
    assert result.tokens[:4].tolist() == [7, 2 * 96, 2 * 96, 4 * 96]
    assert result.truncated[:4].tolist() == [False, False, False, True]


def test_the_response_cache_answers_repeats_and_tells_prompts_apart(with_options, backend):
    with (
        Client(with_options, backend) as client,
        triton.InferenceServerClient(with_options) as plain,
    ):

        def hits():
            return (
                plain.get_inference_statistics(backend)
                .model_stats[0]
                .inference_stats.cache_hit.count
            )

        before = hits()
        first, again, asked = (
            client.embed(["cached"], prompt=p) for p in ("document", "document", "query")
        )
        assert hits() == before + 1
    assert (first == again).all()
    assert (first != asked).any()


def test_interactive_requests_overtake_bulk_and_a_full_queue_refuses(holdable):
    def send(priority, rows):
        text = triton.InferInput("text", [rows, 1], "BYTES")
        text.set_data_from_numpy(np.full((rows, 1), b"a " * 94, dtype=object))
        plain.async_infer(
            "embed", [text], lambda result, error: replies.put((priority, error)), priority=priority
        )

    replies, (repository, held) = queue.Queue(), holdable
    with serve(repository) as server, triton.InferenceServerClient(server.url) as plain:
        with held():
            for _ in range(1200):
                send(2, 8)
            _, refusal = replies.get(timeout=60)
            send(1, 1)
            time.sleep(1.5)  # for it to arrive, and longer than Triton waits for a dead instance
        answered = [p for p, error in (replies.get(timeout=60) for _ in range(1200)) if not error]
    assert "Exceeds maximum queue size" in refusal.message()
    assert answered.index(1) < len(answered) / 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "h100"}, 4),
        ({"target": "h100", "container": "24.10"}, 8),
        ({"target": "h100", "execution_count": 3}, 3),
        ({"target": "a100"}, 2),
        ({"target": "t4"}, 2),
        ({"target": "v100"}, 3),
    ],
)
def test_instance_count_of_bert_base_covers_the_host_time(tiny_model, options, expected):
    encoder = Encoder.load(tiny_model, torch.device("cpu"))
    with torch.device("meta"):
        encoder.network.transformer = transformers.BertModel(transformers.BertConfig())
    assert choose_instance_count(encoder, ExportOptions(**options), fused=True) == expected
