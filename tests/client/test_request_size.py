"""The SDK sizes its requests by the served model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.client import Client, ServedModel
from isotrope.export.options import ExportOptions
from isotrope.export.triton_config import Plan, model_configs
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve


def build_config(**options):
    return model_configs(Plan(ExportOptions(**options), 1, "space", 8, 64, "fp32", 128))[0]


@pytest.mark.parametrize(("target", "expected_requests"), [("cpu", 16), ("l4", 4), ("h100", 2)])
def test_a_gpu_model_gets_full_batches(
    tiny_model, move_to_cpu, tmp_path, target, expected_requests
):
    export(tiny_model, out=tmp_path, target=target, execution_count=2)
    move_to_cpu(tmp_path)
    with serve(tmp_path) as server, Client(server.url) as client:
        warmup_requests = client.statistics().requests
        client.embed([f"text {index}" for index in range(1024)])
        assert client.statistics().requests - warmup_requests == expected_requests


def test_requests_in_flight_cover_every_instance_of_every_gpu():
    assert ServedModel.of(build_config()).requests_in_flight == 8
    config = build_config(target="h100", execution_count=3)
    config.instance_group[0].gpus[:] = range(4)
    assert ServedModel.of(config).requests_in_flight == 24


@given(st.lists(st.sampled_from([0, 9, 20_000, 50_000])), st.sampled_from(["python", "pytorch"]))
def test_every_row_is_sent_once_in_bounded_requests(sizes, backend):
    texts = [bytes(size) for size in sizes]
    served = ServedModel.of(build_config(backend=backend))
    sent_rows = []
    for rows, request_texts in served.split_rows(texts, range(len(texts)), 5):
        assert request_texts == [texts[row] for row in rows]
        assert len(rows) <= 5
        assert sum(map(len, request_texts[:-1])) < 32_768
        sent_rows += rows
    assert sorted(sent_rows) == list(range(len(texts)))
