import asyncio
import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import openai
import pytest
import urllib3
from langchain_core.vectorstores import InMemoryVectorStore
from prometheus_client.parser import text_string_to_metric_families

from isotrope.client import Client, InvalidInputError, SpaceMismatchError
from isotrope.client.gateway import api, app
from isotrope.client.langchain import IsotropeEmbeddings
from isotrope.serving.local import local_triton
from isotrope.workflows.export import export
from isotrope.workflows.gateway import gateway
from isotrope.workflows.train import train

KEY = {"authorization": "Bearer key"}
TEXTS = ["订单网关", "", "a " * 99]


@pytest.fixture(scope="module")
def url(server):
    with gateway(url=server.url, api_key="key") as running:
        yield running.url


def ask(url, path, body=None, headers=KEY):
    with urllib3.PoolManager(retries=False) as pool:
        return pool.request("POST" if body else "GET", url[:-3] + path, body=body, headers=headers)


@pytest.mark.parametrize("encoding", [openai.omit, None, "float"])
def test_the_openai_package(url, client, encoding):
    expected = client.embed_with_details(TEXTS, prompt="query")
    with openai.OpenAI(base_url=url, api_key="key") as remote:
        answer = remote.embeddings.create(
            model="embed:query", input=TEXTS, encoding_format=encoding, dimensions=32
        )
        assert [model.id for model in remote.models.list()] == [
            "embed",
            "embed:query",
            "embed:document",
        ]
        assert remote.models.retrieve("embed:query").id == answer.model
        with pytest.raises(openai.NotFoundError, match="there is embed"):
            remote.embeddings.create(model="text-embedding-3-small", input="a")
    np.testing.assert_allclose([row.embedding for row in answer.data], expected.vectors, atol=2e-3)
    assert [row.index for row in answer.data] == [0, 1, 2]
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == expected.tokens.sum()


def test_thousands_of_inputs_come_back_in_order(url, client):
    texts = list(map(str, range(2500)))
    rows = ask(url, "/v1/embeddings", json.dumps({"input": texts})).json()["data"]
    assert (np.array([row["embedding"] for row in rows]) * client.embed(texts)).sum(
        1
    ).min() > 0.9999


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [9906]}, 400, "token ids"),
        ({"input": ["a", None]}, 400, "input[1]"),
        ({"input": []}, 400, "one or more"),
        ({"input": "\ud83d"}, 400, "not JSON in UTF-8"),
        ({"input": ["a"] * 8193}, 400, "the limit is 8,192"),
        ({"input": "a", "dimensions": 8}, 400, "not trained with matryoshka"),
        ({"input": "a", "dimensions": "32"}, 400, "dimensions='32'"),
        ({"input": "a", "encoding_format": ["hex"]}, 400, "float or base64"),
        ({"input": "a", "model": ["embed"]}, 404, "no model"),
        (["a"], 400, "a JSON object"),
        (lambda: b"[" * 10**5, 400, "not JSON"),
        (lambda: iter([b" " * 2**20] * 17), 413, "over the limit"),
    ],
)
def test_a_bad_request_gets_openais_shape_of_error(url, body, status, message):
    answer = ask(url, "/v1/embeddings", body() if callable(body) else json.dumps(body))
    assert (answer.status, list(answer.json()["error"])) == (
        status,
        ["message", "type", "param", "code"],
    )
    assert message in answer.json()["error"]["message"]


def test_a_huge_body_is_refused_before_it_is_sent(url):
    head = "POST /v1/embeddings HTTP/1.1\r\nhost: a\r\nauthorization: Bearer key\r\n"
    with socket.create_connection(("127.0.0.1", urllib3.util.parse_url(url).port), 30) as caller:
        caller.sendall(f"{head}content-length: {api.MAX_BODY_BYTES + 1}\r\n\r\n".encode())
        assert caller.recv(99).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("header", ["", "Bearer ", "Bearer kéy", "Basic key", "Bearer key2"])
def test_the_api_needs_the_key_and_probes_do_not(url, header):
    paths = {"/v1/models": 401, "/health": 200, "/ready": 200, "/metrics": 200, "/v2": 404}
    headers = {"authorization": header}
    assert {path: ask(url, path, None, headers).status for path in paths} == paths
    assert ask(url, "/v1/embeddings", '{"input": "a"}', headers).status == 401


def test_metrics_count_truncations_and_an_overload_passes(server, monkeypatch):
    monkeypatch.setattr(app, "MAX_PENDING_TEXTS", 3)
    with gateway(url=server.url) as running:
        bodies = (json.dumps({"input": texts}) for texts in (TEXTS, TEXTS * 2, TEXTS))
        answers = [ask(running.url, "/v1/embeddings", body, {}) for body in bodies]
        families = text_string_to_metric_families(ask(running.url, "/metrics").data.decode())
    counts = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert [answer.status for answer in answers] == [200, 429, 200]
    assert (answers[0].headers["isotrope-truncated"], answers[1].headers["retry-after"]) == (
        "1",
        "1",
    )
    assert counts["isotrope_gateway_truncated_texts_total", "embed"] == 2
    assert counts["isotrope_gateway_requests_total", "429"] == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "0"])
def test_it_will_not_listen_beyond_loopback_without_a_key(server, host, monkeypatch):
    monkeypatch.setenv("ISOTROPE_API_KEY", " ")
    with pytest.raises(ValueError, match="--allow-no-key"), gateway(url=server.url, host=host):
        pass


def test_a_matryoshka_model_through_the_generated_image_until_triton_dies(
    tiny_model, graph_folder, tmp_path
):
    train(graph_folder, base=tiny_model, out=tmp_path / "m", max_steps=1, matryoshka=[8])
    image = export(tmp_path / "m", out=tmp_path / "repo", gateway=True).folder / "deploy/gateway"
    assert {"starlette", "tritonclient"} <= set(
        re.findall(r"^\w+", (image / "requirements.txt").read_text(), re.M)
    )
    with local_triton(tmp_path / "repo") as server, Client(server.url) as client:
        whole = client.embed(["pay"])[0]
        with pytest.raises(InvalidInputError, match="must be 8 to 32"):
            client.embed(["pay"], dimensions=4)
        command = [sys.executable, image / "main.py", server.url, "127.0.0.1", "0"]
        keyed = os.environ | {"ISOTROPE_API_KEY": "key"}
        with subprocess.Popen(command, env=keyed, stderr=subprocess.PIPE, text=True) as process:
            try:
                (url,) = re.findall(r"http\S+v1", process.stderr.readline())
                answer = ask(url, "/v1/embeddings", '{"input": "pay", "dimensions": 12}').json()
                server.process.kill()
                server.process.wait()
                probes = [ask(url, path).status for path in ("/health", "/ready")]
            finally:
                process.terminate()
    cut = whole[:12] / np.linalg.norm(whole[:12])
    np.testing.assert_allclose(answer["data"][0]["embedding"], cut, atol=1e-5)
    assert (probes, process.returncode) == ([200, 503], 0)


def test_langchain(server, client):
    model, texts = IsotropeEmbeddings(server.url), ["order", "pay", "网关"]
    store = InMemoryVectorStore.from_texts(texts, model)
    expected = [
        (texts[place], pytest.approx(cosine, abs=1e-3))
        for place, cosine in client.top_k("pay", texts)
    ]
    for found in (
        store.similarity_search_with_score("pay"),
        asyncio.run(store.asimilarity_search_with_score("pay")),
    ):
        assert [(document.page_content, score) for document, score in found] == expected
    assert asyncio.run(model.aembed_documents(texts)) == model.embed_documents(texts)
    with pytest.raises(SpaceMismatchError):
        IsotropeEmbeddings(server.url, space="other").embed_query("pay")
