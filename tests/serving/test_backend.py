"""The served model on every backend, called with plain tritonclient and HTTP."""

import json
import urllib.request

import numpy as np
import pytest
import tritonclient.grpc as triton


@pytest.fixture
def plain(backends_server):
    with triton.InferenceServerClient(backends_server.url) as connected:
        yield connected


def inputs(**columns):
    return [
        triton.InferInput(name, [len(rows), 1], "BYTES").set_data_from_numpy(
            np.array(rows, dtype=object).reshape(-1, 1)
        )
        for name, rows in columns.items()
    ]


def test_each_row_may_name_its_own_prompt(plain, backend, tiny_model, reference):
    result = plain.infer(backend, inputs(text=[b"pay"] * 2, prompt=[b"query", b"document"]))
    expected = [reference(tiny_model, "pay", prompt_name=name) for name in ("query", "document")]
    assert (result.as_numpy("embedding") * expected).sum(axis=1).min() >= 0.999
    assert result.as_numpy("tokens").ravel().tolist() == [12, 13]


def test_only_the_outputs_asked_for_come_back(plain, backend):
    asked = [triton.InferRequestedOutput("embedding")]
    reply = plain.infer(backend, inputs(text=[b"pay"]), outputs=asked).get_response()
    assert [output.name for output in reply.outputs] == ["embedding"]


def test_an_oversized_text_is_refused(plain, backend):
    with pytest.raises(triton.InferenceServerException, match="text 1 has 16,777,217 bytes"):
        plain.infer(backend, inputs(text=[b"fine", b"x" * (2**24 + 1)]))


def test_json_over_http(backends_server, backend, client):
    text = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["订单网关"]}
    url = f"http://127.0.0.1:{backends_server.http_port}/v2/models/{backend}/infer"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, json.dumps({"inputs": [text]}).encode()) as reply:
        outputs = {output["name"]: output["data"] for output in json.load(reply)["outputs"]}
    assert outputs["embedding"] @ client.embed(["订单网关"])[0] >= 0.999
    assert outputs["space"] == [client.space]
